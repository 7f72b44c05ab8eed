//! Limits on a VM's bandwidth, which Firecracker enforces.

use sandtree_backend::SandboxLimits;
use sandtree_common::Result;
use serde_json::{Value, json};

use crate::{jail::DISK, vm::Vm};

/// A second's worth may go at once: Firecracker refills a bucket only when it runs out, so an idle one holds twice its
/// size. The SDK's model of this has a misspelt field.
fn limiter(bytes_per_second: u64) -> Value {
    let refill_milliseconds = if bytes_per_second == 0 { 0 } else { 500 };
    json!({ "bandwidth": { "size": bytes_per_second / 2, "refill_time": refill_milliseconds } })
}

impl Vm {
    /// Limits a running VM's overlay disk, and its network card in each direction, in bytes a second. 0 is no limit.
    /// A snapshot keeps these, and `had_rates` says whether the VM may have brought some from one.
    pub async fn limit_rates(&self, limits: SandboxLimits, had_rates: bool) -> Result<()> {
        if !had_rates && !limits.has_rates() {
            return Ok(());
        }
        let (disk, network) = (limits.disk_bytes_per_second, limits.network_bytes_per_second);
        self.api.patch(&format!("/drives/{DISK}"), &json!({ "drive_id": DISK, "rate_limiter": limiter(disk) })).await?;
        let card =
            json!({ "iface_id": "eth0", "rx_rate_limiter": limiter(network), "tx_rate_limiter": limiter(network) });
        self.api.patch("/network-interfaces/eth0", &card).await
    }
}
