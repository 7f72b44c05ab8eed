//! Conversions between the protocol's types and the daemon's, where more than one service needs them.

use std::time::Duration;

use sandtree_proto::v1::{self, MAX_CHUNK_BYTES};
use sandtree_store::SnapshotRef;

use crate::{
    error::{Error, Reason, Result},
    limits,
    model::{Defaults, Size, SizeWish},
};

pub fn request_id(id: &str) -> Result<Option<&str>> {
    limits::check_size("the request id", id.len(), limits::REQUEST_ID_BYTES)?;
    Ok(Some(id).filter(|id| !id.is_empty()))
}

pub fn check_chunk(data: &[u8]) -> Result<()> {
    limits::check_size("a chunk of data", data.len(), MAX_CHUNK_BYTES)
}

/// Text that can be neither an id nor a name is the name of no snapshot.
pub fn snapshot_ref(text: &str) -> Result<SnapshotRef> {
    text.parse().map_err(|_| Error::new(Reason::SnapshotNotFound, format!("there is no snapshot {text:?}")))
}

/// Zero is none.
pub fn duration(what: &str, duration: prost_types::Duration) -> Result<Option<Duration>> {
    let checked = Duration::try_from(duration).ok().filter(|&duration| duration <= limits::DURATION);
    let checked =
        checked.ok_or_else(|| Error::invalid(format!("{what} must be 0 to {} s", limits::DURATION.as_secs())))?;
    Ok(Some(checked).filter(|duration| !duration.is_zero()))
}

pub fn from_duration(duration: Duration) -> Option<prost_types::Duration> {
    duration.try_into().ok()
}

pub fn size_wish(size: Option<v1::Size>) -> SizeWish {
    let size = size.unwrap_or_default();
    let named = |mib| Some(mib).filter(|&mib| mib != 0);
    SizeWish {
        cpus: Some(size.cpus).filter(|&cpus| cpus != 0.0),
        memory_mib: named(size.memory_mib),
        disk_mib: named(size.disk_mib),
    }
}

impl From<Size> for v1::Size {
    fn from(size: Size) -> Self {
        Self { cpus: size.cpus, memory_mib: size.memory_mib, disk_mib: size.disk_mib }
    }
}

impl From<Defaults> for v1::Defaults {
    fn from(defaults: Defaults) -> Self {
        let timeout = from_duration(defaults.timeout.unwrap_or_default());
        Self { user: defaults.user, cwd: defaults.cwd, env: defaults.env, timeout }
    }
}

/// Empty text is none.
pub fn optional<T: std::str::FromStr<Err = sandtree_store::Error>>(text: &str) -> Result<Option<T>> {
    Some(text).filter(|text| !text.is_empty()).map(str::parse).transpose().map_err(Error::from)
}

pub fn text(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}
