//! Reads an ignore file as git does, for patches and for `sync`.

use ignore::gitignore::{Gitignore, GitignoreBuilder};

/// Git has these inside brackets, and the library doesn't.
const CLASSES: [(&str, &str); 9] = [
    ("[:alnum:]", "0-9A-Za-z"),
    ("[:alpha:]", "A-Za-z"),
    ("[:blank:]", " \t"),
    ("[:digit:]", "0-9"),
    ("[:lower:]", "a-z"),
    ("[:punct:]", ":-@!-/[-`{-~"),
    ("[:space:]", " \t-\r"),
    ("[:upper:]", "A-Z"),
    ("[:xdigit:]", "0-9A-Fa-f"),
];

pub fn compile(text: &str, ignore_case: bool) -> Result<Gitignore, ignore::Error> {
    let mut builder = GitignoreBuilder::new(".");
    builder.case_insensitive(ignore_case)?.allow_unclosed_class(false);
    for line in lines(text) {
        // As in git, a line that is no pattern matches nothing.
        let _ = builder.add_line(None, &for_library(line));
    }
    builder.build()
}

/// Without blank lines and comments.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.strip_prefix('\u{feff}').unwrap_or(text).split('\n');
    let lines = lines.map(|line| line.strip_suffix('\r').unwrap_or(line));
    lines.filter(|line| !line.trim_matches(' ').is_empty() && !line.starts_with('#'))
}

/// The library takes `{a,b}` for a choice, and git doesn't.
fn for_library(line: &str) -> String {
    let (mut plain, mut escaped) = (String::new(), false);
    for character in line.chars() {
        if matches!(character, '{' | '}') && !escaped {
            plain.push('\\');
        }
        plain.push(character);
        escaped = character == '\\' && !escaped;
    }
    CLASSES.iter().fold(plain, |line, (class, ranges)| line.replace(class, ranges))
}
