//! Git's patch format, for one file.

use std::ops::Range;

use bytes::Bytes;
use imara_diff::{Algorithm, Diff, Hunk, InternedInput};
use sha1::{Digest, Sha1};

pub const LINK_MODE: u32 = 0o120_000;
const CONTEXT_LINES: u32 = 3;
/// A file with more is sent as a binary one. That bounds the time and memory that comparing lines takes.
const MAX_TEXT_LINES: usize = 250_000;
const BINARY_LINE_BYTES: usize = 52;
const BASE85: &[u8; 85] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

pub struct Version {
    pub mode: u32,
    /// A link's are its target.
    pub bytes: Bytes,
}

pub fn write(output: &mut Vec<u8>, path: &[u8], from: Option<&Version>, to: Option<&Version>) {
    let mut line = |text: String| output.extend(text.bytes().chain(*b"\n"));
    let (old_name, new_name) = (quoted("a/", path), quoted("b/", path));
    let header = format!("diff --git {old_name} {new_name}");
    let mut same_mode = String::new();
    match (from, to) {
        (None, None) => return,
        (None, Some(to)) => line(format!("{header}\nnew file mode {:o}", to.mode)),
        (Some(from), None) => line(format!("{header}\ndeleted file mode {:o}", from.mode)),
        (Some(from), Some(to)) if from.mode == to.mode && from.bytes == to.bytes => return,
        (Some(from), Some(to)) if from.mode == to.mode => {
            line(header);
            same_mode = format!(" {:o}", to.mode);
        }
        // Git has no way to say that a file became a link.
        (Some(old), Some(new)) if old.mode == LINK_MODE || new.mode == LINK_MODE => {
            write(output, path, from, None);
            return write(output, path, None, to);
        }
        (Some(from), Some(to)) => {
            line(format!("{header}\nold mode {:o}\nnew mode {:o}", from.mode, to.mode));
            if from.bytes == to.bytes {
                return;
            }
        }
    }
    line(format!("index {}..{}{same_mode}", object_id(from), object_id(to)));
    let [old, new] = [from, to].map(|version| version.map_or(&[][..], |version| &version.bytes));
    if !is_text(old) || !is_text(new) {
        line("GIT binary patch".into());
        literal(output, new);
        // For `git apply -R`.
        literal(output, old);
    } else if old != new {
        line(format!("--- {}", if from.is_some() { &old_name } else { "/dev/null" }));
        line(format!("+++ {}", if to.is_some() { &new_name } else { "/dev/null" }));
        hunks(output, old, new);
    }
}

/// Git quotes no space, but reads a quoted one, and then needs no rule for where a name ends.
fn quoted(prefix: &str, path: &[u8]) -> String {
    let mut name = String::from(prefix);
    for &byte in path {
        match byte {
            b'"' | b'\\' => name.extend(['\\', char::from(byte)]),
            b' '..=b'~' => name.push(char::from(byte)),
            _ => name += &format!("\\{byte:03o}"),
        }
    }
    if name.contains([' ', '\\']) { format!("\"{name}\"") } else { name }
}

fn object_id(version: Option<&Version>) -> String {
    let Some(Version { bytes, .. }) = version else { return "0".repeat(40) };
    hex::encode(Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize())
}

fn is_text(bytes: &[u8]) -> bool {
    !bytes.contains(&0) && bytes.iter().filter(|&&byte| byte == b'\n').count() <= MAX_TEXT_LINES
}

fn literal(output: &mut Vec<u8>, bytes: &[u8]) {
    output.extend(format!("literal {}\n", bytes.len()).bytes());
    for line in miniz_oxide::deflate::compress_to_vec_zlib(bytes, 1).chunks(BINARY_LINE_BYTES) {
        // A to Z, then a to z, give the line's length.
        output.push(BASE85[9 + line.len()]);
        for group in line.chunks(4) {
            let number = u32::from_be_bytes(std::array::from_fn(|index| group.get(index).copied().unwrap_or(0)));
            output.extend([4, 3, 2, 1, 0].map(|place| BASE85[(number / 85_u32.pow(place) % 85) as usize]));
        }
        output.push(b'\n');
    }
    output.push(b'\n');
}

fn hunks(output: &mut Vec<u8>, old: &[u8], new: &[u8]) {
    let input = InternedInput::new(old, new);
    // Unlike the histogram algorithm, this one settles for a longer patch where the shortest would take too long.
    let mut diff = Diff::compute(Algorithm::Myers, &input);
    diff.postprocess_lines(&input);
    let edits: Vec<Hunk> = diff.hunks().collect();
    let old_lines = u32::try_from(input.before.len()).unwrap_or(u32::MAX);
    for edits in edits.chunk_by(|one, next| next.before.start - one.before.end <= 2 * CONTEXT_LINES) {
        let (first, last) = (&edits[0], &edits[edits.len() - 1]);
        let (lead, trail) = (first.before.start.min(CONTEXT_LINES), (old_lines - last.before.end).min(CONTEXT_LINES));
        let before = first.before.start - lead..last.before.end + trail;
        let after = first.after.start - lead..last.after.end + trail;
        output.extend(format!("@@ -{} +{} @@\n", span(&before), span(&after)).bytes());
        let mut lines = |sign: u8, range: Range<u32>| {
            let tokens = if sign == b'+' { &input.after } else { &input.before };
            for &token in &tokens[range.start as usize..range.end as usize] {
                let line = input.interner[token];
                output.push(sign);
                output.extend_from_slice(line);
                if !line.ends_with(b"\n") {
                    output.extend_from_slice(b"\n\\ No newline at end of file\n");
                }
            }
        };
        let mut next = before.start;
        for edit in edits {
            lines(b' ', next..edit.before.start);
            lines(b'-', edit.before.clone());
            lines(b'+', edit.after.clone());
            next = edit.before.end;
        }
        lines(b' ', next..before.end);
    }
}

/// Lines count from 1, and an empty span is named by the line before it.
fn span(lines: &Range<u32>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => format!("{}", lines.start + 1),
        count => format!("{},{count}", lines.start + 1),
    }
}
