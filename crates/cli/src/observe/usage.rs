//! `sandtree usage`.

use anyhow::Result;
use indicatif::HumanBytes;
use sandtree_client::{Client, UsageFilter, proto::Holding};

use crate::print;

#[derive(clap::Args)]
pub struct Args {
    /// Every tenant's; for an admin
    #[arg(long)]
    all_tenants: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub async fn run(client: &Client, args: Args) -> Result<()> {
    let filter = if args.all_tenants { UsageFilter::default().all_tenants() } else { UsageFilter::default() };
    let heads = [
        "TENANT",
        "SANDBOXES",
        "MEMORY",
        "STORED",
        "RESERVED",
        "CHARGED",
        "HOURS",
        "CPU-HOURS",
        "GIB-HOURS",
        "CALLS",
        "SENT",
        "RECEIVED",
    ];
    let (bytes, hours) = (|bytes| HumanBytes(bytes).to_string(), |seconds: f64| format!("{:.3}", seconds / 3600.0));
    print::listing(&client.usage(filter).await?, args.json, heads, |usage| {
        [
            usage.tenant.clone(),
            holding(usage.sandboxes, |count| count.to_string()),
            holding(usage.memory_bytes, bytes),
            bytes(usage.stored_bytes.unwrap_or_default().used.saturating_sub(usage.reserved_bytes)),
            bytes(usage.reserved_bytes),
            holding(usage.stored_bytes, bytes),
            hours(usage.running_seconds),
            hours(usage.cpu_seconds),
            hours(usage.memory_gib_seconds),
            usage.calls.to_string(),
            bytes(usage.sent_bytes),
            bytes(usage.received_bytes),
        ]
    })
}

fn holding(holding: Option<Holding>, show: fn(u64) -> String) -> String {
    let Holding { used, quota } = holding.unwrap_or_default();
    quota.map_or_else(|| show(used), |quota| format!("{} of {}", show(used), show(quota)))
}
