//! The tables `[daemon.admission]` and `[daemon.quota]`.

use std::{collections::BTreeMap, num::NonZeroU32};

use sandtree_common::TimeScale;
use sandtree_net::Ceiling;
use sandtree_store::Tenant;
use serde::{Deserialize, Serialize};

const OVERCOMMIT: f64 = 2.0;

/// The emulated host is for trying things, and its sandboxes are mostly idle.
const EMULATED_OVERCOMMIT: f64 = 16.0;

/// The `[daemon.admission]` table.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AdmissionSettings {
    /// Running sandboxes' sizes add up to at most this many times the host's memory, less `reserved_mib`.
    pub overcommit: Option<f64>,
    /// Kept for the host. Nothing starts while less than half of it is free.
    pub reserved_mib: u32,
    /// How long a call with no deadline waits for room.
    pub wait_seconds: u32,
    /// The most calls that wait at once.
    pub max_waiting: u32,
}

impl Default for AdmissionSettings {
    fn default() -> Self {
        Self { overcommit: None, reserved_mib: 512, wait_seconds: 60, max_waiting: 256 }
    }
}

impl AdmissionSettings {
    pub fn check(&self) -> anyhow::Result<()> {
        let ratio = self.overcommit.unwrap_or(OVERCOMMIT);
        anyhow::ensure!((0.01..=1000.0).contains(&ratio), "`overcommit` is {ratio}, and must be 0.01 to 1000");
        Ok(())
    }

    /// The memory that running sandboxes' sizes may add up to.
    pub fn capacity_mib(&self, host_mib: u32, time_scale: TimeScale) -> u64 {
        let usual = if time_scale == TimeScale::Emulated { EMULATED_OVERCOMMIT } else { OVERCOMMIT };
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "positive, and far below 2^53")]
        let mib = (f64::from(host_mib.saturating_sub(self.reserved_mib)) * self.overcommit.unwrap_or(usual)) as u64;
        mib
    }
}

/// By default, for every tenant but the operator's own.
const MODEL_TOKENS_PER_DAY: u64 = 20_000_000;

/// What one tenant may have. `None` is no limit.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    /// Paused ones included.
    pub sandboxes: Option<u32>,
    /// Of its running sandboxes.
    pub memory_mib: Option<u64>,
    pub stored_mib: Option<u64>,
    pub requests_per_second: Option<NonZeroU32>,
    /// The most that the network policy of any of its sandboxes allows.
    pub network: Option<Ceiling>,
    /// What its jobs spend on the operator's models. The agent enforces it.
    pub model_tokens_per_day: Option<u64>,
}

/// Every tenant's [`Quota`], and the exceptions.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QuotaSettings {
    pub sandboxes: Option<u32>,
    pub memory_mib: Option<u64>,
    pub stored_mib: Option<u64>,
    pub requests_per_second: Option<NonZeroU32>,
    pub network: Option<Ceiling>,
    pub model_tokens_per_day: Option<u64>,
    pub tenants: BTreeMap<Tenant, Quota>,
}

impl Quota {
    /// This one, with `other`'s value where it has none.
    pub fn or(self, other: Self) -> Self {
        Self {
            sandboxes: self.sandboxes.or(other.sandboxes),
            memory_mib: self.memory_mib.or(other.memory_mib),
            stored_mib: self.stored_mib.or(other.stored_mib),
            requests_per_second: self.requests_per_second.or(other.requests_per_second),
            network: self.network.or(other.network),
            model_tokens_per_day: self.model_tokens_per_day.or(other.model_tokens_per_day),
        }
    }
}

impl QuotaSettings {
    pub fn of(&self, tenant: &Tenant) -> Quota {
        let Self { sandboxes, memory_mib, stored_mib, requests_per_second, .. } = *self;
        let usual_tokens = (*tenant != Tenant::default()).then_some(MODEL_TOKENS_PER_DAY);
        let (network, model_tokens_per_day) = (self.network.clone(), self.model_tokens_per_day.or(usual_tokens));
        let everyones = Quota { sandboxes, memory_mib, stored_mib, requests_per_second, network, model_tokens_per_day };
        self.tenants.get(tenant).cloned().unwrap_or_default().or(everyones)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_operators_tenant_has_no_quota_of_model_tokens_unless_one_is_set() {
        let set = json!({"model_tokens_per_day": 5, "tenants": {"acme": {"model_tokens_per_day": 0}}});
        for (settings, tokens) in [(json!({}), [None, Some(20_000_000)]), (set, [Some(5), Some(0)])] {
            let settings: QuotaSettings = serde_json::from_value(settings).unwrap();
            assert_eq!(
                ["default", "acme"].map(|name| settings.of(&name.parse().unwrap()).model_tokens_per_day),
                tokens
            );
        }
    }
}
