//! The limits on what clients send and hold, and the checks of plain values against them.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use crate::{bail, ensure, error::Result};

pub const MIN_CPUS: f64 = 0.1;
pub const MAX_CPUS: u8 = 32;
pub const MEMORY_STEP_MIB: u32 = 128;
pub const MAX_MEMORY_MIB: u32 = 64 << 10;
pub const MIN_DISK_MIB: u32 = 64;
pub const MAX_DISK_MIB: u32 = 1 << 20;
pub const IMAGE_BYTES: u64 = 64 << 30;
/// What an export may hold, uncompressed and less its holes.
pub const IMPORT_BYTES: u64 = 256 << 30;
/// One tenant's exports and imports at once.
pub const TRANSFERS: usize = 8;
/// One tenant's builds at once.
pub const BUILDS: usize = 32;
pub const BUILD: Duration = Duration::from_secs(12 * 3600);
pub const DOCKERFILE_BYTES: usize = 1 << 20;
pub const FORKS: u32 = 64;
/// How long a create or a fork may ask to wait for room.
pub const WAIT: Duration = Duration::from_secs(3600);
pub const WARM_POOL: u32 = 64;
/// A sandbox's own limits, where it has them.
pub const PROCESSES: RangeInclusive<u64> = 8..=1 << 22;
pub const BYTES_PER_SECOND: RangeInclusive<u64> = 64 << 10..=1 << 40;
/// One tenant's snapshots that are being read or compared at once.
pub const INSPECTORS: usize = 16;
/// One tenant's comparisons at once. Each may take some hundreds of MiB of memory, and a core.
pub const DIFFS: usize = 2;
/// Automatic snapshots that one sandbox keeps, and temporary ones.
pub const KEPT_SNAPSHOTS: usize = 1000;

/// Tunnels and previews' requests together, for one sandbox.
pub const TUNNELS: usize = 256;
/// How many of those may be previews'. Their visitors have no token, and must leave room for those who have.
pub const PREVIEW_REQUESTS: usize = 192;
pub const RUNNING_COMMANDS: usize = 512;
/// A sandbox keeps this many ended commands, and this much of their output.
pub const ENDED_COMMANDS: usize = 1000;
pub const ENDED_COMMAND_BYTES: u64 = 256 << 20;
/// All of a sandbox's output together, and that while its tenant is past its quota of stored bytes.
pub const SANDBOX_OUTPUT_BYTES: u64 = 1 << 30;
pub const OVER_QUOTA_OUTPUT_BYTES: u64 = 64 << 20;
/// A command's arguments and environment together.
pub const COMMAND_TEXT_BYTES: usize = 3 << 19;
/// Linux takes no longer argument or variable.
pub const ARGUMENT_BYTES: usize = (128 << 10) - 1;
/// A sandbox's or a template's environment.
pub const DEFAULT_ENV_BYTES: usize = 64 << 10;
/// A cell's code and input together.
pub const CELL_BYTES: usize = 1_000_000;
pub const SCREENSHOT_BYTES: usize = 16 << 20;
/// In one call to a desktop.
pub const INPUT_ACTIONS: usize = 100;
pub const TYPED_BYTES: usize = 10_000;
pub const CLICKS: u32 = 3;
pub const NOTCHES: u32 = 100;

pub const DURATION: Duration = Duration::from_secs(366 * 24 * 3600);

pub const PATH_BYTES: usize = 4095;
pub const USER_BYTES: usize = 256;
pub const REQUEST_ID_BYTES: usize = 128;
pub const DESCRIPTION_BYTES: usize = 4096;
pub const SCRIPT_BYTES: usize = 64 << 10;
pub const LABELS: usize = 64;
pub const LABEL_KEY_BYTES: usize = 128;
pub const LABEL_VALUE_BYTES: usize = 1024;

/// How long an upload may send nothing, and an export may go unread.
pub const TRANSFER_IDLE: Duration = Duration::from_secs(600);

pub type StringMap = BTreeMap<String, String>;

pub fn check_size(what: &str, bytes: usize, limit: usize) -> Result<()> {
    ensure!(bytes <= limit, InvalidArgument, "{what} has {bytes} bytes, and the most is {limit}");
    Ok(())
}

/// For text that ends up in a system call.
pub fn check_text(what: &str, text: &str, limit: usize) -> Result<()> {
    ensure!(!text.contains('\0'), InvalidArgument, "{what} has a NUL byte");
    check_size(what, text.len(), limit)
}

pub fn check_env(env: &StringMap, limit: usize) -> Result<()> {
    let mut bytes = 0;
    for (name, value) in env {
        if name.is_empty() || name.contains('=') {
            bail!(InvalidArgument, "{name:?} can't name an environment variable");
        }
        let pair = format!("{name}={value}");
        check_text(&format!("the environment variable {name:?}"), &pair, ARGUMENT_BYTES)?;
        bytes += pair.len() + 1;
    }
    check_size("the environment", bytes, limit)
}

pub fn check_labels(labels: &StringMap) -> Result<()> {
    ensure!(labels.len() <= LABELS, InvalidArgument, "there are {} labels, and the most is {LABELS}", labels.len());
    for (key, value) in labels {
        if key.is_empty() || key.contains('=') {
            bail!(InvalidArgument, "{key:?} can't be a label's key");
        }
        check_text("a label's key", key, LABEL_KEY_BYTES)?;
        check_text(&format!("the label {key:?}"), value, LABEL_VALUE_BYTES)?;
    }
    Ok(())
}

/// `added` over `base`.
pub fn merged(base: &StringMap, added: StringMap) -> StringMap {
    base.clone().into_iter().chain(added).collect()
}

/// Whether `labels` has all of `wanted`.
pub fn has_labels(labels: &StringMap, wanted: &StringMap) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}
