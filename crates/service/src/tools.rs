//! The work of the tools that models get, and what is said of it.

use std::time::Duration;

use sandtree_client::{CommandOptions, Execution, Files, Result, RunResult};

pub use crate::limits::{EDITED_BYTES, TOOL_TEXT_BYTES};

const DEFAULT_SECONDS: u32 = 120;

/// Keeps the start and the end, where commands say what they did and why they failed.
pub fn cut(text: &str, bytes: usize) -> String {
    if text.len() <= bytes {
        return text.into();
    }
    let (head, tail) = (text.floor_char_boundary(bytes / 2), text.ceil_char_boundary(text.len() - bytes / 2));
    format!("{}\n[{} bytes are cut here; ask for less, or search it]\n{}", &text[..head], tail - head, &text[tail..])
}

/// Those that have any text, each under its title if it has one.
pub fn sections<const N: usize>(parts: [(&str, &str); N]) -> String {
    let shown = parts.into_iter().filter(|(_, text)| !text.is_empty()).map(|(title, text)| match title {
        "" => text.trim_end_matches('\n').to_owned(),
        _ => format!("[{title}]\n{}", text.trim_end_matches('\n')),
    });
    Some(shown.collect::<Vec<_>>().join("\n")).filter(|text| !text.is_empty()).unwrap_or("[no output]".into())
}

pub fn timeout(seconds: Option<u32>) -> Duration {
    Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_SECONDS).into())
}

/// Models write for Bash, which not every image has.
pub fn shell(command: &str, seconds: Option<u32>) -> CommandOptions {
    let choice = r#"command -v bash >/dev/null && exec bash -c "$0"; exec sh -c "$0""#;
    CommandOptions::new(["sh", "-c", choice, command]).timeout(timeout(seconds)).allow_cut()
}

pub fn describe_run(ran: &RunResult) -> String {
    let end = match ran.exit_code() {
        0 => String::new(),
        _ if ran.timed_out() => "[killed at its time-out]".into(),
        _ if ran.out_of_memory() => "[killed for lack of memory]".into(),
        code => format!("[exit code {code}]"),
    };
    sections([("", &ran.stdout.text()), ("stderr", &ran.stderr.text()), ("", &end)])
}

pub fn describe_cell(ran: &Execution) -> String {
    let values: Vec<_> = ran.results.iter().map(|result| &result.text[..]).collect();
    let error = ran.end.error.as_ref().map(|it| format!("{}: {}\n{}", it.name, it.message, it.traceback));
    let lost = if ran.end.context_lost || ran.end.context_restarted { "[the earlier variables are gone]" } else { "" };
    let (values, error) = (values.join("\n"), error.unwrap_or_default());
    sections([("", &ran.stdout), ("stderr", &ran.stderr), ("", &values), ("error", &error), ("", lost)])
}

/// Each with its media type.
pub fn pictures(ran: &Execution) -> impl Iterator<Item = (&'static str, &[u8])> {
    ran.results.iter().filter_map(|result| {
        ["image/png", "image/jpeg"].into_iter().find_map(|kind| Some((kind, &result.formats.get(kind)?[..])))
    })
}

fn refusal<T>(message: String) -> Result<T> {
    Err(sandtree_client::Error::Invalid(message))
}

async fn read_text(files: &Files, path: &str) -> Result<String> {
    let bytes = files.clone().limit_bytes(EDITED_BYTES).read(path).await?;
    String::from_utf8(bytes).or_else(|_| refusal(format!("{path} is not UTF-8 text; use a command")))
}

/// Lines count from 1.
pub async fn read(files: &Files, path: &str, first_line: Option<usize>, count: Option<usize>) -> Result<String> {
    let text = read_text(files, path).await?;
    let lines = text.split_inclusive('\n').skip(first_line.unwrap_or(1).saturating_sub(1));
    Ok(lines.take(count.unwrap_or(usize::MAX)).collect())
}

pub async fn write(files: &Files, path: &str, content: String) -> Result<String> {
    let info = files.write(path, content).await?;
    Ok(format!("wrote {} bytes to {}", info.size, info.path))
}

pub async fn edit(files: &Files, path: &str, old: &str, new: &str) -> Result<String> {
    let text = read_text(files, path).await?;
    match (text.find(old), text.rfind(old)) {
        (None, _) => refusal(format!("{path} does not have that text")),
        (first, last) if first != last => refusal(format!("{path} has that text more than once; give more of it")),
        _ => Ok(format!("edited {}", files.write(path, text.replacen(old, new, 1)).await?.path)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_text_loses_its_middle_and_says_how_much() {
        assert_eq!(cut(&"a".repeat(100), 100).len(), 100);
        let shown = cut(&format!("<{}>", "é".repeat(50)), 100);
        assert!(shown.starts_with("<é") && shown.ends_with("é>") && shown.contains("é\n[4 bytes are cut"), "{shown}");
    }
}
