//! Quotes, escapes and variables in an instruction's words.

use std::{collections::BTreeMap, iter::Peekable, str::Chars};

use anyhow::{Result, bail, ensure};

use crate::limits;

pub type Variables = BTreeMap<String, String>;

/// Splits at white space outside quotes and `${...}`. The words keep their quotes.
pub fn split(text: &str, escape: char) -> Vec<String> {
    let (mut words, mut word, mut closing) = (Vec::new(), String::new(), None);
    let mut letters = text.chars();
    while let Some(letter) = letters.next() {
        if letter.is_whitespace() && closing.is_none() {
            words.push(std::mem::take(&mut word));
            continue;
        }
        let after_dollar = word.ends_with('$');
        word.push(letter);
        match (letter, closing) {
            _ if letter == escape && closing != Some('\'') => word.extend(letters.next()),
            ('"' | '\'', None) => closing = Some(letter),
            ('{', None) if after_dollar => closing = Some('}'),
            _ if closing == Some(letter) => closing = None,
            _ => {}
        }
    }
    words.into_iter().chain([word]).filter(|word| !word.is_empty()).collect()
}

pub struct Expander<'a> {
    pub variables: &'a Variables,
    pub escape: char,
}

impl Expander<'_> {
    /// Removes quotes, and fills in variables.
    pub fn word(&self, text: &str) -> Result<String> {
        self.until(&mut text.chars().peekable(), None, true, 0)
    }

    /// As a shell treats a here-document: quotes are plain text.
    pub fn document(&self, text: &str) -> Result<String> {
        self.until(&mut text.chars().peekable(), None, false, 0)
    }

    fn until(&self, letters: &mut Peekable<Chars>, end: Option<char>, quoting: bool, depth: u32) -> Result<String> {
        ensure!(depth < 16, "its quotes and variables are nested too deep");
        let mut out = String::new();
        loop {
            ensure!(out.len() <= limits::WORD_BYTES, "a word has over {} KiB", limits::WORD_BYTES >> 10);
            match letters.next() {
                found if found == end => return Ok(out),
                None => bail!("it lacks a closing {}", end.unwrap_or_default()),
                Some(letter) if letter == self.escape => {
                    let is_special = |next: &char| quoting || ['$', self.escape].contains(next) || Some(*next) == end;
                    out.push(letters.next_if(is_special).unwrap_or(letter));
                }
                Some('\'') if quoting => loop {
                    match letters.next() {
                        Some('\'') => break,
                        Some(letter) => out.push(letter),
                        None => bail!("it lacks a closing '"),
                    }
                },
                Some('"') if quoting => out += &self.until(letters, Some('"'), false, depth + 1)?,
                Some('$') => out += &self.variable(letters, depth)?,
                Some(letter) => out.push(letter),
            }
        }
    }

    /// Reads what follows a `$`.
    fn variable(&self, letters: &mut Peekable<Chars>, depth: u32) -> Result<String> {
        let braced = letters.next_if_eq(&'{').is_some();
        let name: String = std::iter::from_fn(|| letters.next_if(|it| it.is_alphanumeric() || *it == '_')).collect();
        let value = self.variables.get(&name).cloned();
        if !braced {
            return Ok(if name.is_empty() { "$".into() } else { value.unwrap_or_default() });
        }
        let empty_is_unset = letters.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(empty_is_unset && value.is_empty()));
        let operator = letters.next();
        if operator == Some('}') {
            return Ok(value.unwrap_or_default());
        }
        let other = self.until(letters, Some('}'), true, depth + 1)?;
        match (operator, value) {
            (Some('-' | '?'), Some(value)) => Ok(value),
            (Some('-'), None) | (Some('+'), Some(_)) => Ok(other),
            (Some('+'), None) => Ok(String::new()),
            (Some('?'), None) => bail!("{name} is not set: {other}"),
            _ => bail!("${{{name}{}...}} is not supported; only -, + and ? are", operator.unwrap_or_default()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(text: &str) -> Result<String> {
        let variables = [("A", "x y"), ("E", ""), ("L", &"l".repeat(limits::WORD_BYTES))];
        Expander { variables: &variables.map(|(name, value)| (name.into(), value.into())).into(), escape: '\\' }
            .word(text)
    }

    #[test]
    fn a_word_is_read_as_docker_reads_it() {
        assert_eq!(split(r#" a="b c"  'd\' e\ f ${G:-h i}"#, '\\'), [r#"a="b c""#, r"'d\'", r"e\ f", "${G:-h i}"]);
        for (text, expected) in [
            (r#"$A/${A}'$A'"$A'\"\n"\$A $U$"#, r#"x y/x y$Ax y'"\n$A $"#),
            ("${U:-${A}!} ${E:-d} ${E-d}. ${A:+s} ${E:+s}. ${E+s} ${A:?no}", "x y! d . s . s x y"),
        ] {
            assert_eq!(expand(text).unwrap(), expected);
        }
        assert!(expand("$L").is_ok());
        let nested = "${U:-".repeat(100);
        for (text, words) in [
            ("'a", "closing '"),
            ("${A", "closing }"),
            ("${U?why}", "why"),
            ("${A%y}", "${A%...}"),
            ("$L.", "128 KiB"),
            (&nested, "deep"),
        ] {
            assert!(expand(text).unwrap_err().to_string().contains(words), "{text}");
        }
    }
}
