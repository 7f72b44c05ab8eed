//! Network policies, to and from the protocol.

use sandtree_common::{Error, Result, bail};
use sandtree_net::{Mode, Policy, Rule};
use sandtree_proto::v1::{self, NetworkMode};
use sandtree_store::Name;

pub fn policy_from_wire(policy: v1::NetworkPolicy) -> Result<Policy> {
    let mode = match NetworkMode::try_from(policy.mode) {
        Ok(NetworkMode::Unspecified | NetworkMode::None) => Mode::None,
        Ok(NetworkMode::AllowList) => Mode::AllowList,
        Ok(NetworkMode::Open) => Mode::Open,
        Err(_) => bail!(InvalidArgument, "this daemon has no network mode {}", policy.mode),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_comes_back_from_the_protocol_as_it_was() {
        let policy =
            serde_json::from_str(r#"{"mode": "allow_list", "allow": ["*.a.test:443"], "secrets": ["key"]}"#).unwrap();
        assert_eq!(policy_from_wire(policy_to_wire(&policy)).unwrap().to_string(), "allow *.a.test:443; secrets key");
    }
}
