//! A sandbox's lifecycle, checkpoint policy and limits, to and from the protocol.

use std::{ops::RangeInclusive, time::Duration};

use sandtree_backend::SandboxLimits;
use sandtree_common::{Error, Result, bail, limits};
use sandtree_node::model::{CheckpointMode, CheckpointPolicy, Expiry, Lifecycle};
use sandtree_proto::v1;

use super::wire;

fn unknown(what: &str, number: i32) -> Error {
    Error::invalid(format!("this daemon doesn't know the {what} {number}"))
}

fn limit(
    what: &str,
    time: Option<prost_types::Duration>,
    action: i32,
    default: Expiry,
) -> Result<Option<(Duration, Expiry)>> {
    let action = match v1::ExpiryAction::try_from(action).map_err(|_| unknown("expiry action", action))? {
        v1::ExpiryAction::Unspecified => default,
        v1::ExpiryAction::Pause => Expiry::Pause,
        v1::ExpiryAction::Delete => Expiry::Delete,
        v1::ExpiryAction::PauseThenDelete => Expiry::PauseThenDelete,
    };
    Ok(wire::duration(what, time.unwrap_or_default())?.map(|time| (time, action)))
}

pub fn lifecycle(given: v1::Lifecycle) -> Result<Lifecycle> {
    Ok(Lifecycle {
        lifetime: limit("the lifetime", given.lifetime, given.after_lifetime, Expiry::Delete)?,
        idle_time: limit("the idle time", given.idle_time, given.after_idle_time, Expiry::Pause)?,
        no_wake: given.no_wake,
    })
}

pub fn from_lifecycle(lifecycle: Lifecycle) -> v1::Lifecycle {
    let split = |limit| match limit {
        None => (None, v1::ExpiryAction::Unspecified.into()),
        Some((time, Expiry::Pause)) => (wire::from_duration(time), v1::ExpiryAction::Pause.into()),
        Some((time, Expiry::Delete)) => (wire::from_duration(time), v1::ExpiryAction::Delete.into()),
        Some((time, Expiry::PauseThenDelete)) => (wire::from_duration(time), v1::ExpiryAction::PauseThenDelete.into()),
    };
    let ((lifetime, after_lifetime), (idle_time, after_idle_time)) =
        (split(lifecycle.lifetime), split(lifecycle.idle_time));
    v1::Lifecycle { lifetime, after_lifetime, idle_time, after_idle_time, no_wake: lifecycle.no_wake }
}

pub fn checkpoints(given: v1::CheckpointPolicy) -> Result<CheckpointPolicy> {
    let mode = match v1::CheckpointMode::try_from(given.mode).map_err(|_| unknown("checkpoint mode", given.mode))? {
        v1::CheckpointMode::Unspecified => CheckpointMode::None,
        v1::CheckpointMode::BeforeCommand => CheckpointMode::BeforeCommand,
        v1::CheckpointMode::AfterSuccess => CheckpointMode::AfterSuccess,
    };
    match given.keep as usize {
        0 => Ok(CheckpointPolicy { mode, ..CheckpointPolicy::default() }),
        keep @ ..=limits::KEPT_SNAPSHOTS => Ok(CheckpointPolicy { mode, keep }),
        keep => bail!(InvalidArgument, "{keep} checkpoints can't be kept: the most is {}", limits::KEPT_SNAPSHOTS),
    }
}

pub fn from_checkpoints(policy: CheckpointPolicy) -> v1::CheckpointPolicy {
    let mode = match policy.mode {
        CheckpointMode::None => v1::CheckpointMode::Unspecified,
        CheckpointMode::BeforeCommand => v1::CheckpointMode::BeforeCommand,
        CheckpointMode::AfterSuccess => v1::CheckpointMode::AfterSuccess,
    };
    v1::CheckpointPolicy { mode: mode.into(), keep: u32::try_from(policy.keep).unwrap_or(u32::MAX) }
}

pub fn sandbox_limits(given: v1::Limits) -> Result<SandboxLimits> {
    let check = |what: &str, limit: u64, range: RangeInclusive<u64>| {
        if limit != 0 && !range.contains(&limit) {
            let (least, most) = range.into_inner();
            bail!(InvalidArgument, "a limit of {limit} {what} is impossible: choose {least} to {most}");
        }
        Ok(())
    };
    let v1::Limits { processes, disk_bytes_per_second, network_bytes_per_second } = given;
    check("processes", processes.into(), limits::PROCESSES)?;
    check("bytes a second for the disk", disk_bytes_per_second, limits::BYTES_PER_SECOND)?;
    check("bytes a second for the network", network_bytes_per_second, limits::BYTES_PER_SECOND)?;
    Ok(SandboxLimits { processes, disk_bytes_per_second, network_bytes_per_second })
}

pub fn from_limits(limits: SandboxLimits) -> v1::Limits {
    let SandboxLimits { processes, disk_bytes_per_second, network_bytes_per_second } = limits;
    v1::Limits { processes, disk_bytes_per_second, network_bytes_per_second }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_checkpoint_too_many_is_refused() {
        let kept = |keep| checkpoints(v1::CheckpointPolicy { mode: 0, keep }).ok().map(|policy| policy.keep);
        assert_eq!([0, 1000, 1001].map(kept), [Some(10), Some(1000), None]);
    }

    #[test]
    fn a_limit_just_outside_its_range_is_refused() {
        let taken = |processes, disk_bytes_per_second, network_bytes_per_second| {
            sandbox_limits(v1::Limits { processes, disk_bytes_per_second, network_bytes_per_second }).is_ok()
        };
        assert_eq!([0, 7, 8, 1 << 22, (1 << 22) + 1].map(|n| taken(n, 0, 0)), [true, false, true, true, false]);
        let rates = [65_535, 65_536, 1 << 40, (1 << 40) + 1];
        assert_eq!(rates.map(|rate| taken(0, rate, 0)), [false, true, true, false]);
        assert_eq!(rates.map(|rate| taken(0, 0, rate)), [false, true, true, false]);
    }
}
