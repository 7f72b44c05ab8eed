//! `sandtree df` and `sandtree prune`.

use std::{iter, process::ExitCode};

use anyhow::Result;
use indicatif::HumanBytes;
use sandtree_client::{
    Client,
    proto::{GetDiskUsageResponse, TenantDiskUsage},
};

use crate::print;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what takes the space of the store's file system
    Df {
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Remove what can be made again: unused cached templates, and the store's caches
    Prune {
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Df { json: true } => print::message(&client.disk_usage().await?)?,
        Command::Df { json: false } => print::line(tables(&client.disk_usage().await?))?,
        Command::Prune { json: true } => print::message(&client.prune().await?)?,
        Command::Prune { json: false } => print::line(format!("freed {}", size(client.prune().await?.freed_bytes)))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn size(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

fn parts(tenant: &TenantDiskUsage) -> [u64; 5] {
    [tenant.memory_bytes, tenant.disk_bytes, tenant.image_bytes, tenant.live_disk_bytes, tenant.output_bytes]
}

/// One of the tenants, and one of the whole file system.
fn tables(usage: &GetDiskUsageResponse) -> String {
    let heads = ["TENANT", "SNAPSHOT-MEMORY", "SNAPSHOT-DISKS", "IMAGES", "LIVE-DISKS", "OUTPUT", "TOTAL"];
    let row = |tenant: &TenantDiskUsage| {
        let [memory, disks, images, live_disks, output] = parts(tenant).map(size);
        [tenant.tenant.clone(), memory, disks, images, live_disks, output, size(parts(tenant).iter().sum())]
    };
    let tenants = print::table(iter::once(heads.map(String::from)).chain(usage.tenants.iter().map(row)));
    let whole = [
        ("TENANTS", usage.tenants.iter().flat_map(parts).sum()),
        ("RUNTIME", usage.runtime_bytes),
        ("CACHES", usage.cache_bytes),
        ("CATALOG", usage.catalog_bytes),
        ("OTHER", usage.other_bytes),
        ("FREE", usage.free_bytes),
        ("TOTAL", usage.total_bytes),
    ];
    format!("{tenants}\n\n{}", print::table([whole.map(|(head, _)| head.into()), whole.map(|(_, bytes)| size(bytes))]))
}
