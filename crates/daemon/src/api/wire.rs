//! Conversions between the protocol's types and the daemon's, where more than one service needs them.

use std::time::Duration;

use sandtree_backend::{Size, SizeOptions};
use sandtree_common::{Error, Result, limits};
use sandtree_node::model::Defaults;
use sandtree_proto::v1::{self, MAX_CHUNK_BYTES};

pub fn check_chunk(data: &[u8]) -> Result<()> {
    limits::check_size("a chunk of data", data.len(), MAX_CHUNK_BYTES)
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

pub fn size_options(size: Option<v1::Size>) -> SizeOptions {
    let size = size.unwrap_or_default();
    let named = |mib| Some(mib).filter(|&mib| mib != 0);
    SizeOptions {
        cpus: Some(size.cpus).filter(|&cpus| cpus != 0.0),
        memory_mib: named(size.memory_mib),
        disk_mib: named(size.disk_mib),
    }
}

/// Empty text is none.
pub fn optional<T: std::str::FromStr<Err = sandtree_store::Error>>(text: &str) -> Result<Option<T>> {
    Some(text).filter(|text| !text.is_empty()).map(str::parse).transpose().map_err(Error::from)
}

pub fn text(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

pub fn from_size(Size { cpus, memory_mib, disk_mib }: Size) -> Option<v1::Size> {
    Some(v1::Size { cpus, memory_mib, disk_mib })
}

pub fn from_defaults(Defaults { user, cwd, env, timeout }: Defaults) -> Option<v1::Defaults> {
    Some(v1::Defaults { user, cwd, env, timeout: from_duration(timeout.unwrap_or_default()) })
}
