//! Reads a tar entry's pax records.
//!
//! The tar crate splits records at line feeds, which file capabilities and names can hold, and puts no bound on
//! their size. So this captures the bytes that it reads between two entries.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    io::{self, Read},
};

use anyhow::{Context, Result, ensure};

const BLOCK: usize = 512;
const MAX_HEADER_BYTES: usize = 1 << 20;

pub type Records = BTreeMap<String, Vec<u8>>;

/// A tar stream whose headers are captured. Give the tar crate a reference to it.
pub struct PaxReader<R>(RefCell<State<R>>);

struct State<R> {
    input: R,
    /// How far into a block the stream is.
    offset: usize,
    captured: Option<Vec<u8>>,
}

impl<R: Read> PaxReader<R> {
    pub fn new(input: R) -> Self {
        Self(RefCell::new(State { input, offset: 0, captured: None }))
    }

    /// The next entry, with its records. The one before must have been read to its end.
    pub fn next<E>(&self, entries: &mut impl Iterator<Item = io::Result<E>>) -> Result<Option<(E, Records)>> {
        let padding = (BLOCK - self.0.borrow().offset) % BLOCK;
        self.0.borrow_mut().captured = Some(Vec::new());
        let entry = entries.next().transpose();
        let captured = self.0.borrow_mut().captured.take().unwrap_or_default();
        let (entry, headers) = (entry?, captured.get(padding..).unwrap_or_default());
        ensure!(!headers.is_empty(), "it is cut short");
        entry.map(|entry| Ok((entry, records(headers).context("it has a malformed pax header")?))).transpose()
    }
}

impl<R: Read> Read for &PaxReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut state = self.0.borrow_mut();
        let length = state.input.read(buffer)?;
        state.offset = (state.offset + length) % BLOCK;
        if let Some(captured) = &mut state.captured {
            captured.extend(&buffer[..length]);
            if captured.len() > MAX_HEADER_BYTES {
                return Err(io::Error::other("one file has over 1 MiB of headers"));
            }
        }
        Ok(length)
    }
}

/// `blocks` holds extension headers, each with its data, and then the entry's own header.
fn records(mut blocks: &[u8]) -> Option<Records> {
    loop {
        let header = tar::Header::from_byte_slice(blocks.get(..BLOCK)?);
        let kind = header.entry_type();
        if !(kind.is_pax_local_extensions() || kind.is_gnu_longname() || kind.is_gnu_longlink()) {
            return Some(Records::new());
        }
        let size = usize::try_from(header.entry_size().ok()?).ok()?;
        if kind.is_pax_local_extensions() {
            return parse(blocks[BLOCK..].get(..size)?);
        }
        blocks = blocks[BLOCK..].get(size.checked_next_multiple_of(BLOCK)?..)?;
    }
}

/// Each record is `LENGTH KEY=VALUE\n`, where the length counts all of it.
fn parse(mut data: &[u8]) -> Option<Records> {
    let mut records = Records::new();
    while data.first().is_some_and(|&byte| byte != 0) {
        let space = data.iter().position(|&byte| byte == b' ')?;
        let (record, rest) = data.split_at_checked(str::from_utf8(&data[..space]).ok()?.parse().ok()?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|&byte| byte == b'=')?;
        records.insert(String::from_utf8(pair[..equals].into()).ok()?, pair[equals + 1..].into());
        data = rest;
    }
    Some(records)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_ends_where_its_length_says() {
        let expected = Records::from([("a".into(), b"\n\n=".into()), ("b".into(), Vec::new())]);
        assert_eq!(parse(b"8 a=\n\n=\n5 b=\n"), Some(expected));
        for malformed in ["0 a=b\n", "99 a=b\n", "5 a=b\n", "x a=b\n", "5 ab\n", "6"] {
            assert_eq!(parse(malformed.as_bytes()), None, "{malformed:?}");
        }
    }
}
