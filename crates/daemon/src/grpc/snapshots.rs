//! SnapshotService.

use sandtree_proto::v1::{self, snapshot_service_server::SnapshotService};
use sandtree_store::SnapshotFilter;
use tonic::{Request, Response};

use super::{Api, Attempt, Reply, paging, wire};
use crate::{
    error::{Error, Result},
    limits,
    model::SnapshotKind,
    sandbox::{Order, SnapshotWish},
};

impl Api {
    async fn snapshot(&self, name: &str) -> Result<v1::Snapshot> {
        let which = wire::snapshot_ref(name)?;
        wire::snapshot(&self.engine.with_store(move |store| store.snapshot(&which)).await?)
    }
}

/// Empty text is none.
fn optional<T: std::str::FromStr<Err = sandtree_store::Error>>(text: &str) -> Result<Option<T>> {
    Some(text).filter(|text| !text.is_empty()).map(str::parse).transpose().map_err(Error::from)
}

#[tonic::async_trait]
impl SnapshotService for Api {
    async fn create_snapshot(&self, request: Request<v1::CreateSnapshotRequest>) -> Reply<v1::CreateSnapshotResponse> {
        let request = request.into_inner();
        let sandbox = self.sandboxes.get(&request.sandbox_id)?;
        let wish = SnapshotWish {
            name: optional(&request.name)?,
            labels: request.labels,
            ..SnapshotWish::new(SnapshotKind::Requested)
        };
        let snapshot =
            self.once(format!("snapshot/{}", sandbox.id), &request.request_id, move |api, attempt| async move {
                match attempt {
                    Attempt::Repeat(id) => api.snapshot(&id).await,
                    Attempt::First(request) => wire::snapshot(
                        sandbox.order(Order::Snapshot(SnapshotWish { request, ..wish })).await?.head.snapshot(),
                    ),
                }
            });
        Ok(Response::new(v1::CreateSnapshotResponse { snapshot: Some(snapshot.await?) }))
    }

    async fn get_snapshot(&self, request: Request<v1::GetSnapshotRequest>) -> Reply<v1::GetSnapshotResponse> {
        Ok(Response::new(v1::GetSnapshotResponse { snapshot: Some(self.snapshot(&request.get_ref().snapshot).await?) }))
    }

    async fn list_snapshots(&self, request: Request<v1::ListSnapshotsRequest>) -> Reply<v1::ListSnapshotsResponse> {
        let request = request.into_inner();
        limits::check_labels(&request.labels)?;
        let filter = SnapshotFilter { labels: request.labels, sandbox: optional(&request.sandbox_id)?, tree: None };
        let (after, rows) = (paging::after(&request.page_token)?.unwrap_or(0), paging::rows(request.page_size));
        let found = self.engine.with_store(move |store| store.snapshots(&filter, after, rows)).await?;
        let items = found.iter().map(|snapshot| Ok((snapshot.seq, wire::snapshot(snapshot)?)));
        let (snapshots, next_page_token) = paging::page(items, request.page_size)?;
        Ok(Response::new(v1::ListSnapshotsResponse { snapshots, next_page_token }))
    }

    async fn delete_snapshot(&self, request: Request<v1::DeleteSnapshotRequest>) -> Reply<v1::DeleteSnapshotResponse> {
        let which = wire::snapshot_ref(&request.get_ref().snapshot)?;
        self.engine.with_store(move |store| store.delete_snapshot(&which)).await?;
        self.engine.garbage.notify_one();
        Ok(Response::new(v1::DeleteSnapshotResponse {}))
    }
}
