//! E2B allows everything but what is denied, and we allow only what is named. So one denial can be expressed: all.

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use sandtree_client::{
    Network, UpdateOptions,
    proto::{NetworkMode, NetworkPolicy},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Shared, UnknownOptions};
use crate::{
    caller::Caller,
    failure::{Failure, Result},
};

const EVERYTHING: &str = "0.0.0.0/0";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Rules {
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    pub allow_public_traffic: Option<bool>,
    /// A tunnel reaches the guest's loopback in any case.
    expose_localhost_ports: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    pub internet: Option<bool>,
    #[serde(flatten)]
    rest: UnknownOptions,
}

impl Rules {
    pub fn policy(&self, usual: &Network) -> Result<NetworkPolicy> {
        self.rest.refuse()?;
        if self.expose_localhost_ports == Some(false) {
            return Err(Failure::unsupported("hiding the guest's loopback ports"));
        }
        let (usual, mut allow) = (NetworkPolicy::from(usual.clone()), self.allow_out.clone());
        if self.internet != Some(false) && !self.deny_out.iter().any(|range| range == EVERYTHING) {
            if !self.deny_out.is_empty() {
                return Err(Failure::unsupported("a list of denied addresses; deny all traffic, and allow some"));
            }
            if usual.mode() == NetworkMode::Open {
                return Ok(usual);
            }
            allow.extend(usual.allow);
        }
        let is_open = allow.iter().any(|rule| rule == EVERYTHING || rule == "*");
        Ok(if is_open {
            Network::open()
        } else if allow.is_empty() {
            Network::none()
        } else {
            Network::allow(allow)
        }
        .into())
    }
}

pub fn shown(policy: &NetworkPolicy, public: bool) -> Value {
    let denied: &[_] = if policy.mode() == NetworkMode::Open { &[] } else { &[EVERYTHING] };
    json!({"allowOut": policy.allow, "denyOut": denied, "allowPublicTraffic": public})
}

pub async fn update(
    State(api): Shared,
    caller: Caller,
    Path(id): Path<String>,
    Json(rules): Json<Rules>,
) -> Result<StatusCode> {
    let (policy, sandbox) = (rules.policy(&api.settings.network)?, caller.client.sandbox(id));
    sandbox.update(UpdateOptions::default().network_rules(policy)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_denial_is_lost_in_translation() {
        for (rules, usual, expected) in [
            (json!({}), "open", Some("open")),
            (json!({"allow_internet_access": true}), "none", Some("none")),
            (json!({"allow_internet_access": false}), "a.test", Some("none")),
            (json!({"allowOut": ["b.test"]}), "open", Some("open")),
            (json!({"allowOut": ["b.test"]}), "a.test", Some("b.test,a.test")),
            (json!({"allowOut": ["b.test"], "denyOut": [EVERYTHING, "192.0.2.1"]}), "open", Some("b.test")),
            (json!({"denyOut": ["192.0.2.1"]}), "open", None),
            (json!({"dnsServers": ["192.0.2.1"]}), "open", None),
        ] {
            let policy = serde_json::from_value::<Rules>(rules.clone()).unwrap().policy(&usual.parse().unwrap());
            assert_eq!(
                policy.ok(),
                expected.map(|text| text.parse::<Network>().unwrap().into()),
                "{rules} over {usual}"
            );
        }
    }
}
