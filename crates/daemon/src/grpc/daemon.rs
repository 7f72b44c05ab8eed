//! DaemonService.

use sandtree_proto::v1::{self, daemon_service_server::DaemonService};
use tonic::{Request, Response};

use super::{Api, Reply, wire};
use crate::{
    error::{Error, detached},
    model::SnapshotKind,
    sandbox::{Order, SnapshotWish},
};

#[tonic::async_trait]
impl DaemonService for Api {
    async fn get_daemon(&self, _: Request<v1::GetDaemonRequest>) -> Reply<v1::GetDaemonResponse> {
        Ok(Response::new(v1::GetDaemonResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            emulated: self.emulated,
            firecracker_version: self.engine.runtime.vmm.release.to_string(),
        }))
    }

    async fn drain(&self, _: Request<v1::DrainRequest>) -> Reply<v1::DrainResponse> {
        let sandboxes = self.sandboxes.clone();
        let paused = detached(async move { sandboxes.drain().await }).await?;
        Ok(Response::new(v1::DrainResponse { paused_sandboxes: u32::try_from(paused).unwrap_or(u32::MAX) }))
    }

    async fn audit_snapshot(&self, request: Request<v1::AuditSnapshotRequest>) -> Reply<v1::AuditSnapshotResponse> {
        let wish = SnapshotWish { audit: true, ..SnapshotWish::new(SnapshotKind::Requested) };
        let outcome = self.sandboxes.get(&request.get_ref().sandbox_id)?.order(Order::Snapshot(wish)).await?;
        let audit = outcome.audit.ok_or_else(|| Error::internal("the snapshot was not audited"))?;
        Ok(Response::new(v1::AuditSnapshotResponse {
            snapshot: Some(wire::snapshot(outcome.head.snapshot())?),
            compared_pages: audit.compared_pages,
            zeroed_pages: outcome.zeroed_pages,
            differing_pages: audit.differing_pages,
            differing_bytes: audit.differing_bytes,
        }))
    }
}
