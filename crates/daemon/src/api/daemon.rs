//! DaemonService.

use sandtree_backend::{Capabilities, Features, Verification};
use sandtree_common::{Result, TimeScale};
use sandtree_node::{DiskReport, NodeInfo};
use sandtree_proto::v1;
use sandtree_store::{DiskUsage, FsckReport, TenantDiskUsage};

use super::{Call, snapshots, wire};

const MAX_DAMAGE: usize = 10_000;

fn describe(report: FsckReport) -> v1::CheckStoreResponse {
    use v1::damage::Subject::{FileDigest, SnapshotId, Template};
    let damage = |subject, problem| v1::Damage { subject, name: String::new(), problem };
    let snapshots = report.snapshots.into_iter().map(|snapshot| {
        let note = if snapshot.deleted { " (it is deleted, but a sandbox still needs it)" } else { "" };
        let found = damage(Some(SnapshotId(snapshot.id.to_string())), snapshot.problems.join("; ") + note);
        v1::Damage { name: wire::text(&snapshot.name), ..found }
    });
    let catalog = report.catalog.into_iter().map(|problem| damage(None, problem));
    let files = report.blobs.into_iter().map(|(digest, why)| damage(Some(FileDigest(digest.to_string())), why));
    let templates = report.templates.iter().map(|name| Some(Template(name.to_string())));
    let templates = templates.map(|subject| damage(subject, "its image is damaged".into()));
    v1::CheckStoreResponse {
        checked_snapshots: report.checked_snapshots,
        checked_files: report.checked_blobs,
        damage: catalog.chain(files).chain(templates).chain(snapshots).take(MAX_DAMAGE).collect(),
    }
}

pub async fn get_daemon(call: Call, _: v1::GetDaemonRequest) -> Result<v1::GetDaemonResponse> {
    let NodeInfo { capabilities, free_bytes, reserve_bytes, default_size, .. } = call.context.node_info().await?;
    let Capabilities { runtime, version, features, .. } = capabilities;
    let Features { shares_kernel, saves_every_process, limits_buffered_writes } = features;
    let backend = runtime.backend;
    Ok(v1::GetDaemonResponse {
        version: env!("CARGO_PKG_VERSION").into(),
        emulated: call.context.time_scale() == TimeScale::Emulated,
        firecracker_version: if shares_kernel { String::new() } else { version.clone() },
        capabilities: Some(v1::Capabilities {
            backend,
            version,
            shares_kernel,
            saves_every_process,
            limits_buffered_writes,
        }),
        free_bytes,
        reserve_bytes,
        default_size: wire::from_size(default_size),
    })
}

pub async fn drain(call: Call, _: v1::DrainRequest) -> Result<v1::DrainResponse> {
    Ok(v1::DrainResponse { paused_sandboxes: u32::try_from(call.context.drain().await?).unwrap_or(u32::MAX) })
}

pub async fn check_store(call: Call, _: v1::CheckStoreRequest) -> Result<v1::CheckStoreResponse> {
    call.context.check_store().await.map(describe)
}

pub async fn verify_snapshot(call: Call, request: v1::VerifySnapshotRequest) -> Result<v1::VerifySnapshotResponse> {
    let (snapshot, Verification { compared_pages, zeroed_pages, differing_pages, differing_bytes }) =
        call.context.verify_snapshot(&request.sandbox_id).await?;
    let snapshot = Some(snapshots::encode(snapshot));
    Ok(v1::VerifySnapshotResponse { snapshot, compared_pages, zeroed_pages, differing_pages, differing_bytes })
}

pub async fn get_disk_usage(call: Call, _: v1::GetDiskUsageRequest) -> Result<v1::GetDiskUsageResponse> {
    let DiskReport { store, output_bytes } = call.context.disk_usage().await?;
    let DiskUsage { total_bytes, free_bytes, runtime_bytes, cache_bytes, catalog_bytes, .. } = store;
    let (mut counted, mut tenants) = (free_bytes + runtime_bytes + cache_bytes + catalog_bytes, Vec::new());
    for (tenant, output_bytes) in output_bytes {
        let TenantDiskUsage { memory_bytes, disk_bytes, image_bytes, live_disk_bytes } =
            store.tenants.get(&tenant).copied().unwrap_or_default();
        counted += memory_bytes + disk_bytes + image_bytes + live_disk_bytes + output_bytes;
        let tenant = tenant.to_string();
        tenants.push(v1::TenantDiskUsage {
            tenant,
            memory_bytes,
            disk_bytes,
            image_bytes,
            live_disk_bytes,
            output_bytes,
        });
    }
    let other_bytes = total_bytes.saturating_sub(counted);
    Ok(v1::GetDiskUsageResponse {
        total_bytes,
        free_bytes,
        tenants,
        runtime_bytes,
        cache_bytes,
        catalog_bytes,
        other_bytes,
    })
}

pub async fn prune(call: Call, _: v1::PruneRequest) -> Result<v1::PruneResponse> {
    Ok(v1::PruneResponse { freed_bytes: call.context.prune().await? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_lists_only_the_first_damage() {
        let report = FsckReport { catalog: (0..=MAX_DAMAGE).map(|n| n.to_string()).collect(), ..FsckReport::default() };
        assert_eq!(describe(report).damage.pop().unwrap().problem, (MAX_DAMAGE - 1).to_string());
    }
}
