//! Bounds the text that is recorded or shown to others, and takes out what looks like a credential.
//!
//! Text comes through here when it is stored, and again when it is shown, since an earlier release hid less.

mod find;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use find::NEXT_ARGUMENT;

const NAME_BYTES: usize = 300;
pub const DETAIL_BYTES: usize = 1024;
/// Of a command's arguments together, where they are a list.
const ARGUMENTS_BYTES: usize = 4096;
const HIDDEN: &str = "***";
const CUT: &str = "...";

fn cut(mut text: String, limit: usize) -> String {
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit.saturating_sub(CUT.len())));
        text.push_str(CUT);
    }
    text
}

/// Reads at most `most` bytes of `text`.
fn hidden(text: &str, most: usize) -> String {
    let read = &text[..text.floor_char_boundary(most)];
    let (mut clean, mut done) = (String::with_capacity(read.len()), 0);
    for found in find::credentials(read) {
        if found.start > done || clean.is_empty() {
            clean.extend([&read[done..found.start], HIDDEN]);
        }
        done = done.max(found.end);
    }
    clean.extend([&read[done..], if read.len() < text.len() { CUT } else { "" }]);
    clean
}

/// What is read past a limit lets a credential that straddles it be recognised.
fn to_read(limit: usize) -> usize {
    (4 * limit).min(ARGUMENTS_BYTES)
}

pub fn name(text: &str) -> String {
    cut(hidden(text, to_read(NAME_BYTES)), NAME_BYTES)
}

pub fn detail(text: &str) -> String {
    cut(hidden(text, to_read(DETAIL_BYTES)), DETAIL_BYTES)
}

fn arguments_within(argv: &[String], most: usize) -> Vec<String> {
    let mut joined = String::new();
    for argument in argv {
        if joined.len() > most {
            break;
        }
        joined.push(NEXT_ARGUMENT);
        joined.push_str(&argument[..argument.ceil_char_boundary(most)]);
    }
    hidden(&joined, most).split(NEXT_ARGUMENT).skip(1).map(String::from).collect()
}

pub fn arguments(argv: &[String]) -> Vec<String> {
    arguments_within(argv, ARGUMENTS_BYTES)
}

/// Keeps the names alone.
pub fn environment(env: &mut BTreeMap<String, String>) {
    env.values_mut().for_each(|value| *value = HIDDEN.into());
}

fn quoted(argv: &[String]) -> String {
    let is_plain = |letter: char| letter.is_alphanumeric() || "-_./:=,+@%".contains(letter);
    let quote = |word: &String| match !word.is_empty() && word.split(HIDDEN).flat_map(str::chars).all(is_plain) {
        true => word.clone(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    argv.iter().map(quote).collect::<Vec<_>>().join(" ")
}

/// The inverse of [`quoted`], for a line that may have been cut anywhere.
fn unquoted(line: &str) -> Vec<String> {
    let (mut argv, mut word, mut in_quotes, mut letters) = (Vec::new(), String::new(), false, line.chars());
    while let Some(letter) = letters.next() {
        match letter {
            '\'' => in_quotes = !in_quotes,
            '\\' if !in_quotes => word.extend(letters.next()),
            ' ' if !in_quotes => argv.push(std::mem::take(&mut word)),
            _ => word.push(letter),
        }
    }
    argv.push(word);
    argv
}

/// The arguments, quoted as for a shell, in at most `limit` bytes.
pub fn command_line(argv: &[String], limit: usize) -> String {
    cut(quoted(&arguments_within(argv, to_read(limit))), limit)
}

/// For a command line that this release or an earlier one stored. One with nothing to hide stays as it is.
pub fn stored_line(line: &str, limit: usize) -> String {
    let argv = unquoted(line);
    let clean = arguments(&argv);
    if clean == argv { line.into() } else { cut(quoted(&clean), limit) }
}
