//! The small named files that a backend needs beside memory and disk, and how layers and exports hold them.

use std::collections::BTreeMap;

use crate::{Error, Result, limits};

/// By name. A name is safe as a file name: up to 128 letters, digits and `._-`, with no `.` first.
pub type Artifacts = BTreeMap<String, Vec<u8>>;

/// Firecracker's state file, which is the only artifact of format 1. Alone and empty, it is read back as no artifact.
pub const VM_STATE: &str = "vmstate";

/// The format of a layer or an export that holds nothing, or the bytes of [`VM_STATE`].
const STATE_ONLY: u32 = 1;
/// The format of one that holds a list of names and contents, each after its length in 8 bytes.
pub(crate) const NAMED: u32 = 2;

pub(crate) struct Encoded {
    pub format: u32,
    pub bytes: Vec<u8>,
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let valid = (1..=limits::NAME_BYTES).contains(&name.len())
        && !name.starts_with('.')
        && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b));
    let rule = "an artifact's name has up to 128 letters, digits and `._-`, and doesn't start with `.`";
    if valid { Ok(()) } else { Err(Error::Invalid(rule.into())) }
}

impl Encoded {
    /// In the oldest format that can hold them.
    pub fn new(artifacts: &Artifacts) -> Result<Self> {
        limits::check("the number of artifacts", artifacts.len(), limits::ARTIFACTS)?;
        let format = if artifacts.keys().all(|name| name == VM_STATE) { STATE_ONLY } else { NAMED };
        let mut bytes = Vec::new();
        for (name, content) in artifacts {
            check_name(name)?;
            if format == NAMED {
                bytes.extend((name.len() as u64).to_le_bytes());
                bytes.extend(name.as_bytes());
                bytes.extend((content.len() as u64).to_le_bytes());
            }
            limits::check("the size of the VM state", bytes.len() + content.len(), limits::STATE_BYTES)?;
            bytes.extend(content);
        }
        Ok(Self { format, bytes })
    }

    /// The bytes may be hostile.
    pub fn decode(self) -> Result<Artifacts> {
        if self.format == STATE_ONLY {
            return Ok(Artifacts::from_iter((!self.bytes.is_empty()).then(|| (VM_STATE.into(), self.bytes))));
        }
        let (mut artifacts, mut rest) = (Artifacts::new(), &self.bytes[..]);
        while !rest.is_empty() {
            let name = take_field(&mut rest).and_then(|name| str::from_utf8(name).ok());
            let name = name.filter(|name| !artifacts.contains_key(*name));
            let (name, content) = name
                .zip(take_field(&mut rest))
                .ok_or_else(|| Error::Damaged("a list of artifacts is malformed".into()))?;
            check_name(name)?;
            artifacts.insert(name.into(), content.into());
            limits::check("the number of artifacts", artifacts.len(), limits::ARTIFACTS)?;
        }
        Ok(artifacts)
    }
}

fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u64::from_le_bytes(*bytes.split_off(..8)?.first_chunk()?);
    bytes.split_off(..usize::try_from(length).ok()?)
}
