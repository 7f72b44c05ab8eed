//! Limits on a VM's bandwidth, which Firecracker enforces.

use serde_json::{Value, json};

use crate::{Result, Vm, vm::DISK};

/// A second's worth may go at once: Firecracker refills a bucket only when it runs out, so an idle one holds twice its
/// size. The SDK's model of this has a misspelt field.
fn limiter(bytes_per_second: u64) -> Value {
    let refill_milliseconds = if bytes_per_second == 0 { 0 } else { 500 };
    json!({ "bandwidth": { "size": bytes_per_second / 2, "refill_time": refill_milliseconds } })
}

impl Vm {
    /// Limits a running VM's overlay disk, and its network card in each direction, in bytes a second. 0 is no limit.
    /// A snapshot keeps these.
    pub async fn limit_rates(&self, disk: u64, network: u64) -> Result<()> {
        self.api.patch(&format!("/drives/{DISK}"), &json!({ "drive_id": DISK, "rate_limiter": limiter(disk) })).await?;
        let card =
            json!({ "iface_id": "eth0", "rx_rate_limiter": limiter(network), "tx_rate_limiter": limiter(network) });
        self.api.patch("/network-interfaces/eth0", &card).await
    }
}
