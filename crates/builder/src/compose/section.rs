//! Reads the values of one mapping in a Compose file, and notices the keys that nothing read.

use std::{fmt::Display, rc::Rc, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};

use super::{
    variables::{Values, Variables, quoted},
    yaml::{Mapping, Node},
};

pub struct Section<'a> {
    /// Those that have not been read.
    entries: Mapping,
    /// The keys that lead here, each with its dot.
    prefix: String,
    variables: &'a Variables,
}

/// Digits, with at most one point.
fn decimal(text: &str) -> Option<f64> {
    text.parse().ok().filter(|_| text.len() <= 31 && text.bytes().all(|it| it.is_ascii_digit() || it == b'.'))
}

/// Drops the fraction. What is out of range becomes the nearest that is not.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "that is its job")]
pub fn saturating_u32(number: f64) -> u32 {
    number as u32
}

fn is_unset(node: &Node) -> bool {
    match node {
        Node::Null => true,
        Node::Text(text) => &**text == "false",
        Node::List(items) => items.is_empty(),
        Node::Mapping(entries) => entries.is_empty(),
    }
}

impl<'a> Section<'a> {
    /// `path` is empty for the whole file.
    pub fn new(node: Node, path: &str, variables: &'a Variables) -> Result<Self> {
        let entries = match node {
            Node::Null => Mapping::new(),
            Node::Mapping(entries) => Rc::unwrap_or_clone(entries),
            _ => bail!("{} must be a mapping", if path.is_empty() { "it" } else { path }),
        };
        Ok(Self { entries, prefix: if path.is_empty() { String::new() } else { format!("{path}.") }, variables })
    }

    pub fn error(&self, key: &str, problem: impl Display) -> anyhow::Error {
        anyhow!("{}{key} {problem}", self.prefix)
    }

    /// Refuses the keys that are set and were not read, apart from `ignored` and extensions.
    pub fn finish(self, ignored: &[&str]) -> Result<()> {
        let set = self.entries.iter().filter(|(_, value)| !is_unset(value)).map(|(key, _)| &**key);
        let refused = set.filter(|key| !ignored.contains(key) && !key.starts_with("x-"));
        let refused: Vec<_> = refused.take(100).map(|key| format!("{}{key}", self.prefix)).collect();
        ensure!(refused.is_empty(), "Sandtree does not support {}", refused.join(", "));
        Ok(())
    }

    pub fn keys(&self) -> Vec<String> {
        self.entries.keys().map(ToString::to_string).collect()
    }

    /// Looks at a value without reading it.
    pub fn peek(&self, key: &str) -> Option<&Node> {
        self.entries.get(key)
    }

    pub fn is_text(&self, key: &str) -> bool {
        matches!(self.peek(key), Some(Node::Text(_)))
    }

    pub fn has_value(&self, key: &str) -> bool {
        !matches!(self.peek(key), None | Some(Node::Null))
    }

    fn take(&mut self, key: &str) -> Node {
        self.entries.shift_remove(key).unwrap_or_default()
    }

    fn fill_in(&self, key: &str, node: &Node) -> Result<Option<String>> {
        match node {
            Node::Null => Ok(None),
            Node::Text(text) => self.variables.fill_in(text).map(Some),
            _ => Err(self.error(key, "must be text")),
        }
    }

    pub fn section(&mut self, key: &str) -> Result<Self> {
        Self::new(self.take(key), &format!("{}{key}", self.prefix), self.variables)
    }

    /// An empty one counts as none.
    pub fn text(&mut self, key: &str) -> Result<Option<String>> {
        let node = self.take(key);
        Ok(self.fill_in(key, &node)?.filter(|text| !text.is_empty()))
    }

    /// A list, or one alone.
    pub fn texts(&mut self, key: &str) -> Result<Vec<String>> {
        let items = match self.take(key) {
            Node::List(items) => items,
            one => [one].into(),
        };
        items.iter().filter_map(|item| self.fill_in(key, item).transpose()).collect()
    }

    fn parsed<T>(&mut self, key: &str, wanted: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let Some(text) = self.text(key)? else { return Ok(None) };
        let value = parse(&text.trim().to_ascii_lowercase());
        value.map(Some).ok_or_else(|| self.error(key, format!("is {wanted}, not {}", quoted(&text))))
    }

    pub fn flag(&mut self, key: &str) -> Result<bool> {
        let flag = self.parsed(key, "true or false", |text| match text {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" => Some(false),
            _ => None,
        });
        Ok(flag?.unwrap_or_default())
    }

    /// Zero counts as none, here and for sizes and times.
    pub fn number(&mut self, key: &str) -> Result<Option<f64>> {
        let number = self.parsed(key, "a number", |text| if text == "-1" { Some(-1.0) } else { decimal(text) });
        Ok(number?.filter(|number| *number != 0.0))
    }

    pub fn mebibytes(&mut self, key: &str) -> Result<Option<u32>> {
        let size = self.parsed(key, "a size such as 512m or 2g", |text| {
            let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
            let power = match unit.strip_suffix('b').unwrap_or(unit) {
                "" => -2,
                "k" | "ki" => -1,
                "m" | "mi" => 0,
                "g" | "gi" => 1,
                "t" | "ti" => 2,
                _ => return None,
            };
            Some(saturating_u32((decimal(number.trim_end())? * 1024f64.powi(power)).ceil()))
        });
        Ok(size?.filter(|size| *size != 0))
    }

    pub fn duration(&mut self, key: &str) -> Result<Option<Duration>> {
        let time = self.parsed(key, "a time such as 30s or 1m30s", |text| {
            humantime::parse_duration(&if text.starts_with('.') { format!("0{text}") } else { text.into() }).ok()
        });
        Ok(time?.filter(|time| !time.is_zero()))
    }

    /// A string is split into words, and runs under no shell.
    pub fn argv(&mut self, key: &str) -> Result<Option<Vec<String>>> {
        if !self.is_text(key) {
            return self.has_value(key).then(|| self.texts(key)).transpose();
        }
        // To Compose, a `#` starts no comment. No argument can hold a zero byte.
        let words = shlex::split(&self.text(key)?.unwrap_or_default().replace('#', "\0"));
        let words =
            words.ok_or_else(|| self.error(key, "can't be split into words: a quote or an escape has no end"))?;
        Ok(Some(words.iter().map(|word| word.replace('\0', "#")).collect()))
    }

    /// A mapping, or a list of NAME=VALUE. A name alone takes its variable's value, if there is one.
    pub fn pairs(&mut self, key: &str) -> Result<Values> {
        let mut given = Vec::new();
        if let Some(Node::Mapping(_)) = self.peek(key) {
            let section = self.section(key)?;
            for (name, value) in &section.entries {
                given.push((name.to_string(), section.fill_in(name, value)?));
            }
        } else {
            given.extend(self.texts(key)?.into_iter().map(|text| match text.split_once('=') {
                Some((name, value)) => (name.into(), Some(value.into())),
                None => (text, None),
            }));
        }
        let mut pairs = Values::new();
        for (name, value) in given {
            let value = if value.is_some() { value } else { self.variables.get(&name)? };
            pairs.extend(value.map(|value| (name, value)));
        }
        Ok(pairs)
    }
}
