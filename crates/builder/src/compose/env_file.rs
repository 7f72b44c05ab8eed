//! Files of variables: `.env`, and a service's `env_file`.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};

use super::variables::{Values, Variables};
use crate::limits;

const BLANKS: [char; 2] = [' ', '\t'];

enum Value {
    /// The line has only a name, which takes its variable's value.
    Inherited,
    Literal(String),
    WithVariables(String),
}

/// A line can use `known`, and those earlier lines that `known` lacks.
pub fn read(file_name: &str, bytes: &[u8], known: &mut Variables) -> Result<Values> {
    ensure!(bytes.len() <= limits::COMPOSE_BYTES, "{file_name} is larger than {} MiB", limits::COMPOSE_BYTES >> 20);
    let text = str::from_utf8(bytes).ok().with_context(|| format!("{file_name} is not UTF-8"))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let (mut found, mut added, mut rest) = (Values::new(), HashSet::new(), text.trim_start());
    while !rest.is_empty() {
        let line = || text[..text.len() - rest.len()].matches('\n').count() + 1;
        let (name, value, after) =
            assignment(rest).with_context(|| format!("line {} of {file_name} is not NAME=VALUE", line()))?;
        rest = after.trim_start();
        let value = match value {
            Value::Inherited if name.is_empty() => None,
            Value::Inherited => known.get(name)?,
            Value::Literal(value) => Some(value),
            Value::WithVariables(value) => Some(known.fill_in(&value)?),
        };
        let Some(value) = value else { continue };
        if added.contains(name) || !known.values.contains_key(name) {
            added.insert(name);
            known.values.insert(name.into(), value.clone());
        }
        found.insert(name.into(), value);
    }
    known.values.retain(|name, _| !added.contains(name.as_str()));
    Ok(found)
}

/// The name and the value that start `text`, and the following lines. A comment has an empty name.
fn assignment(text: &str) -> Option<(&str, Value, &str)> {
    let text =
        text.strip_prefix("export").filter(|it| it.starts_with(BLANKS)).unwrap_or(text).trim_start_matches(BLANKS);
    let (name, rest) =
        text.split_at(text.find(|it: char| it.is_whitespace() || "=#".contains(it)).unwrap_or(text.len()));
    let (value, rest) = match rest.trim_start_matches(BLANKS).strip_prefix('=') {
        Some(_) if name.is_empty() => return None,
        Some(rest) => value(rest)?,
        None => (Value::Inherited, rest),
    };
    let (end, rest) = rest.split_once('\n').unwrap_or((rest, ""));
    (end.trim().is_empty() || end.trim_start().starts_with('#')).then_some((name, value, rest))
}

/// The value that follows an `=`, and what follows that. A quoted one can span lines.
fn value(text: &str) -> Option<(Value, &str)> {
    let mut letters = text.trim_start_matches(BLANKS).chars();
    let Some(quote @ ('"' | '\'')) = letters.next() else {
        let line = text.lines().next().unwrap_or_default();
        let comment = line.match_indices('#').find(|(at, _)| line[..*at].ends_with(BLANKS));
        let (value, rest) = text.split_at(comment.map_or(line.len(), |(at, _)| at));
        return Some((Value::WithVariables(value.trim().into()), rest));
    };
    let mut value = String::new();
    loop {
        match letters.next()? {
            letter if letter == quote => break,
            '\\' => match (letters.next()?, quote) {
                (letter @ ('\\' | '\''), _) | (letter @ '"', '"') => value.push(letter),
                (letter, _) => match "abfnrtv".find(letter).filter(|_| quote == '"') {
                    Some(index) => value.push(b"\x07\x08\x0c\n\r\t\x0b"[index].into()),
                    None => value.extend(['\\', letter]),
                },
            },
            letter => value.push(letter),
        }
    }
    Some((if quote == '"' { Value::WithVariables(value) } else { Value::Literal(value) }, letters.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_text(text: &str) -> Result<Vec<String>> {
        let mut known = Variables::new([("SET".into(), "s".into())].into());
        let found = read("app.env", text.as_bytes(), &mut known)?;
        assert_eq!(known.values.len(), 1, "the next file does not see this one's lines");
        Ok(found.into_iter().map(|(name, value)| format!("{name}={value}")).collect())
    }

    #[test]
    fn quotes_comments_and_earlier_lines_are_read_as_compose_reads_them() {
        let text =
            "# a\n\nexport A = x y # b\nB=#c\nC= # d\nD=\"1\n\\t\\\"$A\\q\" # e\nE='$A\\n\\''\nUNSET\nSET=own\nF=$SET";
        let expected = ["A=x y", "B=#c", "C=", "D=1\n\t\"x y\\q", "E=$A\\n'", "F=s", "SET=own"];
        assert_eq!(read_text(text).unwrap(), expected);
        assert_eq!(read_text("SET\nA=1\nA=$A$A\nB=$A").unwrap(), ["A=11", "B=11", "SET=s"]);
        for line in ["two words", "=a", "A='open", "A=\"a\"b"] {
            let error = read_text(&format!("B=1\n\n{line}\n")).unwrap_err();
            assert_eq!(error.to_string(), "line 3 of app.env is not NAME=VALUE");
        }
    }
}
