//! Writing to the user: text that can't drive their terminal, and no panic when they stop reading.

use std::{
    fmt::Display,
    fs::File,
    io::{self, IsTerminal, Write},
    os::fd::AsFd,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::TryStreamExt;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use prost_types::Timestamp;

use crate::{json, table};

/// Whoever was reading our output has gone, as `head` does. That is no failure to report.
#[derive(Debug)]
pub struct OutputClosed;

impl Display for OutputClosed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the output was closed")
    }
}

impl std::error::Error for OutputClosed {}

fn write_all(stream: impl AsFd, mut data: &[u8]) -> Result<()> {
    // A descriptor of our own, because the standard streams buffer.
    let mut file = File::from(stream.as_fd().try_clone_to_owned()?);
    while !data.is_empty() {
        match file.write(data) {
            Ok(count) => data = &data[count..],
            Err(error) => match error.kind() {
                io::ErrorKind::Interrupted => {}
                // Some parents hand down non-blocking pipes.
                io::ErrorKind::WouldBlock => {
                    let _ = poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE);
                }
                io::ErrorKind::BrokenPipe => return Err(OutputClosed.into()),
                _ => return Err(error).context("can't write the output"),
            },
        }
    }
    Ok(())
}

/// A result, on standard output.
pub fn line(text: impl Display) -> Result<()> {
    self::text(format_args!("{text}\n"))
}

/// As [`line`], with no line end.
pub fn text(text: impl Display) -> Result<()> {
    write_all(io::stdout(), text.to_string().as_bytes())
}

/// A result as indented JSON.
pub fn json(value: &serde_json::Value) -> Result<()> {
    line(escape_json(&format!("{value:#}")))
}

/// Any message of the public protocol, as indented JSON.
pub fn message(message: &impl prost::Name) -> Result<()> {
    json(&json::message(message))
}

pub fn json_line(value: &serde_json::Value) -> String {
    escape_json(&value.to_string())
}

/// JSON must escape only the first 32 characters, and a terminal obeys more. The others occur only inside strings.
fn escape_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if character > ' ' && drives_terminal(character) {
            escaped += &format!("\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// A remark, on standard error. Its further lines are indented, so that none can pass for a remark of its own.
pub fn note(text: impl Display) {
    let lines: Vec<_> = text.to_string().lines().map(escape).collect();
    let _ = write_all(io::stderr(), format!("sandtree: {}\n", lines.join("\n  ")).as_bytes());
}

/// Bytes as they are. A slow reader holds up this future, but not the runtime.
pub async fn stdout(data: Bytes) -> Result<()> {
    tokio::task::spawn_blocking(move || write_all(io::stdout(), &data)).await?
}

pub async fn stderr(data: Bytes) -> Result<()> {
    tokio::task::spawn_blocking(move || write_all(io::stderr(), &data)).await?
}

/// Text that a guest wrote, on standard output: escaped for a terminal, and otherwise as it is.
pub async fn guest_text(mut chunks: sandtree_client::Stream<Bytes>) -> Result<()> {
    let mut escaper = io::stdout().is_terminal().then(Escaper::default);
    while let Some(chunk) = chunks.try_next().await? {
        stdout(match &mut escaper {
            Some(escaper) => escaper.push(&chunk).into(),
            None => chunk,
        })
        .await?;
    }
    stdout(escaper.map(Escaper::finish).unwrap_or_default().into()).await
}

fn drives_terminal(character: char) -> bool {
    let reorders =
        matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    character.is_control() || reorders
}

fn push_escaped(text: &mut String, character: char) {
    if drives_terminal(character) { text.extend(character.escape_default()) } else { text.push(character) }
}

/// One line with no control characters.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    text.chars().for_each(|character| push_escaped(&mut escaped, character));
    escaped
}

/// Escapes a stream of bytes, keeping its lines and tabs. A character may be split between two chunks.
#[derive(Default)]
pub struct Escaper(Vec<u8>);

impl Escaper {
    pub fn push(&mut self, data: &[u8]) -> String {
        let pending = [&std::mem::take(&mut self.0), data].concat();
        let (mut text, mut chunks) = (String::new(), pending.utf8_chunks().peekable());
        while let Some(chunk) = chunks.next() {
            for character in chunk.valid().chars() {
                match character {
                    '\n' | '\t' => text.push(character),
                    // A serial console ends its lines with both.
                    '\r' => {}
                    _ => push_escaped(&mut text, character),
                }
            }
            match chunks.peek() {
                Some(_) => text.push_str(&chunk.invalid().escape_ascii().to_string()),
                None => self.0 = chunk.invalid().into(),
            }
        }
        text
    }

    pub fn finish(self) -> String {
        self.0.escape_ascii().to_string()
    }
}

/// Prints items as a JSON array or as a table.
pub fn listing<T: prost::Name, const N: usize>(
    items: &[T],
    as_json: bool,
    heads: [&str; N],
    row: impl Fn(&T) -> [String; N],
) -> Result<()> {
    if as_json {
        return self::json(&items.iter().map(json::message).collect());
    }
    line(table(std::iter::once(heads.map(String::from)).chain(items.iter().map(row))))
}

pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let cell = |text: String| if text.is_empty() { "-".into() } else { escape(&text) };
    table::plain(&rows.into_iter().map(|row| row.map(cell)).collect::<Vec<_>>())
}

/// In UTC, to the second.
pub fn time(time: Option<Timestamp>) -> String {
    time.map(|time| Timestamp { nanos: 0, ..time }.to_string()).unwrap_or_default()
}

/// How long ago, in its largest unit.
pub fn age(time: Option<Timestamp>) -> String {
    let Some(time) = time.and_then(|time| SystemTime::try_from(time).ok()) else { return String::new() };
    span(time.elapsed().unwrap_or_default())
}

/// How long from now, in its largest unit.
pub fn time_left(time: Option<Timestamp>) -> String {
    let Some(time) = time.and_then(|time| SystemTime::try_from(time).ok()) else { return String::new() };
    span(time.duration_since(SystemTime::now()).unwrap_or_default())
}

fn span(span: Duration) -> String {
    match span.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first `longest` characters, and a mark if there were more.
pub fn cut(text: &str, longest: usize) -> String {
    text.char_indices().nth(longest).map_or_else(|| text.into(), |(end, _)| format!("{}…", &text[..end]))
}

/// The parts that are not empty.
pub fn joined(parts: &[&str], separator: &str) -> String {
    parts.iter().copied().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(separator)
}

pub fn labels<'a>(labels: impl IntoIterator<Item = (&'a String, &'a String)>) -> String {
    labels.into_iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_can_neither_drive_the_terminal_nor_add_a_row() {
        let rows = [["A".into(), "B".into()], ["\x1b[2J\n".into(), "é\u{9b}\u{202e}".into()]];
        assert_eq!(table(rows), "A            B\n\\u{1b}[2J\\n  é\\u{9b}\\u{202e}");
    }

    #[test]
    fn json_cannot_drive_the_terminal_and_still_means_the_same() {
        let value = serde_json::json!({"\u{9b}": "é\x1b\x7f\\\u{202e}"});
        let line = json_line(&value);
        assert_eq!(line, r#"{"\u009b":"é\u001b\u007f\\\u202e"}"#);
        assert_eq!(serde_json::from_str::<serde_json::Value>(&line).unwrap(), value);
    }

    #[test]
    fn a_log_is_escaped_alike_wherever_it_is_cut() {
        let log = b"caf\xc3\xa9\r\n\x1b]0;x\x07\xc2\x9b\xff\tend\xe2\x82";
        for cut in 0..=log.len() {
            let mut escaper = Escaper::default();
            let text = escaper.push(&log[..cut]) + &escaper.push(&log[cut..]) + &escaper.finish();
            assert_eq!(text, "café\n\\u{1b}]0;x\\u{7}\\u{9b}\\xff\tend\\xe2\\x82", "cut at {cut}");
        }
    }
}
