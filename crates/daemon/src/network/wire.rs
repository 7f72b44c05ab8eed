//! Policies and side effects, to and from the protocol.

use std::time::SystemTime;

use sandtree_net::{Egress, Mode, Policy, Rule};
use sandtree_proto::v1::{self, NetworkMode};
use sandtree_store::Name;

use crate::error::{Error, Result};

pub fn policy_from_wire(policy: v1::NetworkPolicy) -> Result<Policy> {
    let mode = match NetworkMode::try_from(policy.mode) {
        Ok(NetworkMode::Unspecified | NetworkMode::None) => Mode::None,
        Ok(NetworkMode::AllowList) => Mode::AllowList,
        Ok(NetworkMode::Open) => Mode::Open,
        Err(_) => return Err(Error::invalid(format!("this daemon has no network mode {}", policy.mode))),
    };
    for name in &policy.secrets {
        name.parse::<Name>().map_err(|error| Error::from(error).context("a secret's name"))?;
    }
    Ok(Policy::new(mode, &policy.allow, policy.secrets)?)
}

pub fn policy_to_wire(policy: &Policy) -> v1::NetworkPolicy {
    let mode = match policy.mode() {
        Mode::None => NetworkMode::None,
        Mode::AllowList => NetworkMode::AllowList,
        Mode::Open => NetworkMode::Open,
    };
    let allow = policy.allow().iter().map(Rule::to_string).collect();
    v1::NetworkPolicy { mode: mode.into(), allow, secrets: policy.secrets().into() }
}

pub fn side_effects(egress: &Egress, since: SystemTime) -> v1::SideEffects {
    let found = egress.since(since);
    let connections = found.connections.into_iter().map(|effect| v1::SideEffect {
        host: effect.host,
        port: effect.port.into(),
        count: effect.count,
        last_time: Some(effect.last_time.into()),
    });
    v1::SideEffects { connections: connections.collect(), truncated: found.truncated }
}
