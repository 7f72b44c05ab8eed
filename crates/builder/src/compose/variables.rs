//! Fills variables into a Compose file's values.

use std::{cell::Cell, collections::BTreeMap};

use anyhow::{Result, bail, ensure};

use crate::limits;

pub type Values = BTreeMap<String, String>;

pub struct Variables {
    pub values: Values,
    /// A variable that is not set has been looked up.
    pub missed: Cell<bool>,
    /// For all values together, since an alias can repeat one any number of times.
    bytes_left: Cell<usize>,
}

/// For a message.
pub fn quoted(text: &str) -> String {
    format!("'{}'", text[..text.floor_char_boundary(200)].escape_debug())
}

/// Splits off the variable's name that starts `text`, which may be empty.
fn split_name(text: &str) -> (&str, &str) {
    let end = text.find(|it: char| !it.is_ascii_alphanumeric() && it != '_').unwrap_or(text.len());
    text.split_at(if text.starts_with(|it: char| it.is_ascii_digit()) { 0 } else { end })
}

impl Variables {
    pub fn new(values: Values) -> Self {
        Self { values, missed: false.into(), bytes_left: limits::COMPOSE_BYTES.into() }
    }

    fn look_up(&self, name: &str) -> Option<&str> {
        let value = self.values.get(name);
        self.missed.update(|missed| missed || value.is_none());
        value.map(String::as_str)
    }

    fn check_room(&self, bytes: usize) -> Result<()> {
        ensure!(bytes <= self.bytes_left.get(), "its values come to over {} MiB", limits::COMPOSE_BYTES >> 20);
        Ok(())
    }

    fn count(&self, bytes: usize) -> Result<()> {
        self.check_room(bytes).map(|()| self.bytes_left.update(|left| left - bytes))
    }

    pub fn get(&self, name: &str) -> Result<Option<String>> {
        self.look_up(name).map(|value| self.count(value.len()).map(|()| value.into())).transpose()
    }

    /// `$NAME`, `${NAME}`, and `${NAME-default}`, `${NAME+other}` and `${NAME?error}`, which after a colon take empty
    /// as unset.
    pub fn fill_in(&self, text: &str) -> Result<String> {
        let mut out = String::new();
        self.expand(text, text, Some(&mut out), 0)?;
        self.count(out.len().max(text.len())).map(|()| out)
    }

    /// Reads `rest` to its end, or inside braces to their end, and gives what follows. With no `out`, the text is
    /// unused, and only checked.
    fn expand<'a>(
        &self,
        whole: &str,
        mut rest: &'a str,
        mut out: Option<&mut String>,
        depth: usize,
    ) -> Result<&'a str> {
        ensure!(depth <= limits::COMPOSE_DEPTH, "{} is nested over {} deep", quoted(whole), limits::COMPOSE_DEPTH);
        loop {
            let plain;
            (plain, rest) = rest.split_at(rest.find(|it| it == '$' || it == '}' && depth > 0).unwrap_or(rest.len()));
            self.write(&mut out, plain)?;
            let Some(after) = rest.strip_prefix('$') else {
                ensure!(depth == 0 || !rest.is_empty(), "{} has a ${{ with no }}", quoted(whole));
                return Ok(rest.strip_prefix('}').unwrap_or(rest));
            };
            let Some(braced) = after.strip_prefix('{') else {
                let (name, tail) = split_name(after);
                self.write(&mut out, if name.is_empty() { "$" } else { self.look_up(name).unwrap_or_default() })?;
                rest = if name.is_empty() { tail.strip_prefix('$').unwrap_or(tail) } else { tail };
                continue;
            };
            let (name, tail) = split_name(braced);
            let mut operators = ["}", "-", ":-", "+", ":+", "?", ":?"].into_iter();
            let Some(operator) = operators.find(|operator| !name.is_empty() && tail.starts_with(operator)) else {
                bail!("{} has a ${{ that is not followed by a variable's name", quoted(whole));
            };
            let value = self.look_up(name).filter(|value| !(operator.starts_with(':') && value.is_empty()));
            let word = &tail[operator.len()..];
            rest = match (operator.trim_start_matches(':'), value) {
                ("}", value) => self.write(&mut out, value.unwrap_or_default()).map(|()| word)?,
                ("-", None) | ("+", Some(_)) => self.expand(whole, word, out.as_deref_mut(), depth + 1)?,
                ("?", None) if out.is_some() => {
                    let mut message = String::new();
                    self.expand(whole, word, Some(&mut message), depth + 1)?;
                    bail!("the variable {name} is needed: {message}");
                }
                (_, value) => {
                    self.write(&mut out, value.unwrap_or_default())?;
                    self.expand(whole, word, None, depth + 1)?
                }
            };
        }
    }

    fn write(&self, out: &mut Option<&mut String>, text: &str) -> Result<()> {
        out.iter_mut().try_for_each(|out| self.check_room(out.len() + text.len()).map(|()| out.push_str(text)))
    }
}
