//! A sandbox's lifecycle and checkpoint policy, to and from the protocol.

use std::time::Duration;

use sandtree_proto::v1;

use super::wire;
use crate::{
    error::{Error, Result},
    limits,
    model::{CheckpointMode, CheckpointPolicy, Expiry, Lifecycle},
};

const DEFAULT_KEEP: usize = 10;

fn unknown(what: &str, number: i32) -> Error {
    Error::invalid(format!("this daemon doesn't know the {what} {number}"))
}

pub fn check_network(policy: v1::NetworkPolicy) -> Result<()> {
    v1::NetworkMode::try_from(policy.mode).map(drop).map_err(|_| unknown("network mode", policy.mode))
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

impl From<Lifecycle> for v1::Lifecycle {
    fn from(lifecycle: Lifecycle) -> Self {
        let split = |limit| match limit {
            None => (None, v1::ExpiryAction::Unspecified.into()),
            Some((time, Expiry::Pause)) => (wire::from_duration(time), v1::ExpiryAction::Pause.into()),
            Some((time, Expiry::Delete)) => (wire::from_duration(time), v1::ExpiryAction::Delete.into()),
        };
        let ((lifetime, after_lifetime), (idle_time, after_idle_time)) =
            (split(lifecycle.lifetime), split(lifecycle.idle_time));
        Self { lifetime, after_lifetime, idle_time, after_idle_time, no_wake: lifecycle.no_wake }
    }
}

pub fn checkpoints(given: v1::CheckpointPolicy) -> Result<CheckpointPolicy> {
    let mode = match v1::CheckpointMode::try_from(given.mode).map_err(|_| unknown("checkpoint mode", given.mode))? {
        v1::CheckpointMode::Unspecified => CheckpointMode::None,
        v1::CheckpointMode::BeforeCommand => CheckpointMode::BeforeCommand,
        v1::CheckpointMode::AfterSuccess => CheckpointMode::AfterSuccess,
    };
    match given.keep as usize {
        0 => Ok(CheckpointPolicy { mode, keep: DEFAULT_KEEP }),
        keep @ ..=limits::KEPT_SNAPSHOTS => Ok(CheckpointPolicy { mode, keep }),
        keep => {
            Err(Error::invalid(format!("{keep} checkpoints can't be kept: the most is {}", limits::KEPT_SNAPSHOTS)))
        }
    }
}

impl From<CheckpointPolicy> for v1::CheckpointPolicy {
    fn from(policy: CheckpointPolicy) -> Self {
        let mode = match policy.mode {
            CheckpointMode::None => v1::CheckpointMode::Unspecified,
            CheckpointMode::BeforeCommand => v1::CheckpointMode::BeforeCommand,
            CheckpointMode::AfterSuccess => v1::CheckpointMode::AfterSuccess,
        };
        Self { mode: mode.into(), keep: u32::try_from(policy.keep).unwrap_or(u32::MAX) }
    }
}
