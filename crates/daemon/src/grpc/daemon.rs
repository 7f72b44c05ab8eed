//! DaemonService.

use sandtree_proto::v1::{self, daemon_service_server::DaemonService};
use sandtree_store::{FsckReport, Store};
use tonic::{Request, Response};

use super::{Api, Reply, wire};
use crate::{
    error::{Error, detached},
    model::SnapshotKind,
    sandbox::{Order, SnapshotWish},
};

const MAX_DAMAGE: usize = 10_000;

fn describe(report: FsckReport) -> v1::CheckStoreResponse {
    use v1::damage::Subject;
    let damage = |subject, problem| v1::Damage { subject, name: String::new(), problem };
    let snapshots = report.snapshots.into_iter().map(|snapshot| {
        let note = if snapshot.deleted { " (it is deleted, but a sandbox still needs it)" } else { "" };
        let found = damage(Some(Subject::SnapshotId(snapshot.id.to_string())), snapshot.problems.join("; ") + note);
        v1::Damage { name: wire::text(&snapshot.name), ..found }
    });
    let catalog = report.catalog.into_iter().map(|problem| damage(None, problem));
    let files = report
        .blobs
        .into_iter()
        .map(|(digest, problem)| damage(Some(Subject::FileDigest(digest.to_string())), problem));
    let templates = report
        .templates
        .iter()
        .map(|name| damage(Some(Subject::Template(name.to_string())), "its image is damaged".into()));
    v1::CheckStoreResponse {
        checked_snapshots: report.checked_snapshots,
        checked_files: report.checked_blobs,
        damage: catalog.chain(files).chain(templates).chain(snapshots).take(MAX_DAMAGE).collect(),
    }
}

#[tonic::async_trait]
impl DaemonService for Api {
    async fn get_daemon(&self, _: Request<v1::GetDaemonRequest>) -> Reply<v1::GetDaemonResponse> {
        Ok(Response::new(v1::GetDaemonResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            emulated: self.emulated,
            firecracker_version: self.engine.runtime.vmm.release.to_string(),
            free_bytes: self.engine.with_store(Store::free_bytes).await?,
            reserve_bytes: self.engine.reserve_bytes(),
            default_size: Some(self.engine.default_size()?.into()),
        }))
    }

    async fn drain(&self, _: Request<v1::DrainRequest>) -> Reply<v1::DrainResponse> {
        let sandboxes = self.sandboxes.clone();
        let paused = detached(async move { sandboxes.drain().await }).await?;
        Ok(Response::new(v1::DrainResponse { paused_sandboxes: u32::try_from(paused).unwrap_or(u32::MAX) }))
    }

    async fn check_store(&self, request: Request<v1::CheckStoreRequest>) -> Reply<v1::CheckStoreResponse> {
        let slot = self.call(request)?.0.transfer_slot().await?;
        let report = self.engine.with_store(move |store| store.fsck().inspect(|_| drop(slot))).await?;
        Ok(Response::new(describe(report)))
    }

    async fn verify_snapshot(&self, request: Request<v1::VerifySnapshotRequest>) -> Reply<v1::VerifySnapshotResponse> {
        let (api, request) = self.call(request)?;
        let wish = SnapshotWish { verify: true, ..SnapshotWish::new(SnapshotKind::Requested) };
        let outcome = api.using(&request.sandbox_id)?.order(Order::Snapshot(wish)).await?;
        let verification = outcome.verification.ok_or_else(|| Error::internal("the snapshot was not verified"))?;
        Ok(Response::new(v1::VerifySnapshotResponse {
            snapshot: Some(api.describe_snapshot(outcome.head.snapshot().clone()).await?),
            compared_pages: verification.compared_pages,
            zeroed_pages: outcome.zeroed_pages,
            differing_pages: verification.differing_pages,
            differing_bytes: verification.differing_bytes,
        }))
    }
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
