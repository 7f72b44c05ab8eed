//! SnapshotService.

use std::{
    io::{self, BufWriter},
    time::SystemTime,
};

use futures::StreamExt;
use sandtree_proto::v1::{self, import_snapshot_request, snapshot_service_server::SnapshotService};
use sandtree_store::{Snapshot, SnapshotFilter, Store};
use tokio::io::AsyncWriteExt;
use tokio_util::io::{ReaderStream, SyncIoBridge};
use tonic::{Request, Response, Status, Streaming};

use super::{
    Api, Attempt, Call, Replies, Reply, paging, replies,
    upload::{Part, Upload, next_part, out_of_order},
    wire,
};
use crate::{
    access::{Caller, Sight},
    engine::Engine,
    error::{Error, Result, blocking, detached},
    limits,
    model::{self, SnapshotKind, SnapshotMeta},
    ops::{Event, EventKind},
    sandbox::{Order, SnapshotWish},
    sandboxes::Slot,
    transfer,
};

const PIPE_BYTES: usize = 512 << 10;

/// Gives up on a client that has stopped reading, which would hold its slot and its snapshot for ever.
struct Impatient(tokio::io::DuplexStream);

impl io::Write for Impatient {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        tokio::runtime::Handle::current()
            .block_on(async { tokio::time::timeout(limits::TRANSFER_IDLE, self.0.write(bytes)).await? })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Blocks.
fn describe(engine: &Engine, sight: &Sight, snapshot: &Snapshot) -> Result<v1::Snapshot> {
    let meta: SnapshotMeta = model::decode(&snapshot.meta)?;
    // The parent may have been collected just now.
    let parent = snapshot.parent.as_ref().and_then(|parent| engine.store.snapshot(parent).ok());
    let parent = parent.map(|parent| model::decode::<SnapshotMeta>(&parent.meta)).transpose()?;
    let before = parent.and_then(|parent| meta.history.shared_with(&parent.history)).unwrap_or(0);
    // Another sandbox's commands pass to this snapshot when that sandbox's own snapshots go.
    let before = if sight.is_for_one_sandbox() { before.max(meta.history.inherited) } else { before };
    let kind = match meta.kind {
        SnapshotKind::Requested => v1::SnapshotKind::Requested,
        SnapshotKind::Template => v1::SnapshotKind::Template,
        SnapshotKind::Fork => v1::SnapshotKind::Fork,
        SnapshotKind::Pause => v1::SnapshotKind::Pause,
        SnapshotKind::Boot => v1::SnapshotKind::Boot,
        SnapshotKind::Automatic | SnapshotKind::Undone => v1::SnapshotKind::Automatic,
        SnapshotKind::Temporary => v1::SnapshotKind::Temporary,
    };
    Ok(v1::Snapshot {
        id: snapshot.id.to_string(),
        name: wire::text(&snapshot.name),
        parent_id: wire::text(&sight.parent(&engine.store, snapshot)?),
        tree_id: snapshot.tree.to_string(),
        kind: kind.into(),
        sandbox_id: wire::text(&snapshot.sandbox),
        labels: snapshot.labels.clone(),
        memory_bytes: snapshot.memory_bytes,
        disk_bytes: snapshot.disk_bytes,
        create_time: Some(snapshot.created.into()),
        expire_time: snapshot.expires.map(Into::into),
        cold_only_reason: wire::text(&engine.runtime.to_restore(&meta).err()),
        commands: meta.history.after(before),
        command_count: meta.history.total.saturating_sub(before),
        git_commit: meta.git_commit,
        size: Some(meta.profile.size.into()),
        template: meta.profile.template,
    })
}

/// Blocks.
fn list(engine: &Engine, caller: &Caller, request: v1::ListSnapshotsRequest) -> Result<v1::ListSnapshotsResponse> {
    limits::check_labels(&request.labels)?;
    let commit = request.git_commit.to_ascii_lowercase();
    if matches!(commit.len(), 1..4 | 65..) || !commit.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return Err(Error::invalid("a git commit is 4 to 64 hex digits"));
    }
    let sandbox = wire::optional(&request.sandbox_id)?;
    if caller.sandbox.is_some() && sandbox.is_some() && caller.sandbox != sandbox {
        return Ok(v1::ListSnapshotsResponse::default());
    }
    let filter = SnapshotFilter {
        labels: request.labels,
        sandbox: sandbox.or_else(|| caller.sandbox.clone()),
        tree: wire::optional(&request.tree_id)?,
    };
    let (mut after, rows) = (paging::after(&request.page_token)?.unwrap_or(0), paging::rows(request.page_size));
    let mut found = Vec::new();
    while found.len() < rows {
        let batch = engine.store.snapshots(&caller.tenant, &filter, after, rows)?;
        let Some(last) = batch.last() else { break };
        after = last.seq;
        let has_commit = |snapshot: &Snapshot| {
            model::decode::<SnapshotMeta>(&snapshot.meta).is_ok_and(|meta| meta.git_commit.starts_with(&commit))
        };
        found.extend(batch.into_iter().filter(|snapshot| commit.is_empty() || has_commit(snapshot)));
    }
    let sight = caller.sight();
    let items = found.iter().map(|snapshot| Ok((snapshot.seq, describe(engine, &sight, snapshot)?)));
    let (snapshots, next_page_token) = paging::page(items, request.page_size)?;
    Ok(v1::ListSnapshotsResponse { snapshots, next_page_token })
}

impl Call {
    pub(super) async fn describe_snapshot(&self, snapshot: Snapshot) -> Result<v1::Snapshot> {
        let (engine, sight) = (self.engine.clone(), self.caller.sight());
        blocking(move || describe(&engine, &sight, &snapshot)).await
    }

    pub(super) async fn transfer_slot(&self) -> Result<Slot> {
        self.transfers.take(&self.caller.tenant, std::future::ready(())).await
    }

    pub(super) async fn snapshot(&self, name: &str) -> Result<v1::Snapshot> {
        let (engine, sight) = (self.engine.clone(), self.caller.sight());
        self.with_snapshot(name, move |_, found| describe(&engine, &sight, &found)).await
    }

    async fn delete_snapshot(self, name: String) -> Result<()> {
        let (tenant, is_admin) = (self.caller.tenant.clone(), self.caller.is_admin());
        let delete = move |store: &Store, found: Snapshot| {
            if !is_admin && (found.tenant != tenant || store.has_readers(&found.id)?) {
                let id = found.id;
                return Err(Error::denied(format!("{id} is a shared template's root, which only an admin can delete")));
            }
            store.delete_snapshot(&found.id)?;
            Ok(found)
        };
        let deleted = self.with_snapshot(&name, delete).await?;
        self.engine.ops.event(Event::deletion_of(&deleted));
        let Snapshot { id, tenant, sandbox, .. } = deleted;
        // A template's root may be kept in any tenant, and its pool holds it too.
        let holders = if sandbox.is_some() { self.sandboxes.of(&tenant) } else { self.sandboxes.all() };
        if sandbox.is_none() {
            tokio::spawn(self.templates.clone().fit_pools());
        }
        for sandbox in holders.into_iter().filter(|sandbox| sandbox.view().meta.kept().contains(&id)) {
            // If this fails, the space comes back when the sandbox goes.
            let _ = sandbox.order(Order::LetGo(id.clone())).await;
        }
        self.engine.garbage.notify_one();
        Ok(())
    }
}

#[tonic::async_trait]
impl SnapshotService for Api {
    async fn create_snapshot(&self, request: Request<v1::CreateSnapshotRequest>) -> Reply<v1::CreateSnapshotResponse> {
        let (api, request) = self.call(request)?;
        let sandbox = api.using(&request.sandbox_id)?;
        let lifetime = wire::duration("the lifetime", request.lifetime.unwrap_or_default())?;
        if request.temporary && lifetime.is_some() {
            return Err(Error::invalid("a temporary snapshot goes with its sandbox, and takes no lifetime").into());
        }
        // The tenant's builds would take it for one of their steps.
        if api.caller.sandbox.is_some() && request.name.starts_with(v1::STEP_PREFIX) {
            let message = format!("a token for one sandbox can't give a name that starts with {}", v1::STEP_PREFIX);
            return Err(Error::denied(message).into());
        }
        let wish = SnapshotWish {
            name: wire::optional(&request.name)?,
            labels: request.labels,
            expires: lifetime.map(|lifetime| SystemTime::now() + lifetime),
            ..SnapshotWish::new(if request.temporary { SnapshotKind::Temporary } else { SnapshotKind::Requested })
        };
        let snapshot =
            api.once(format!("snapshot/{}", sandbox.id), &request.request_id, move |api, attempt| async move {
                match attempt {
                    Attempt::Repeat(id) => api.snapshot(&id).await,
                    Attempt::First(request) => {
                        let taken = sandbox
                            .order_within(Order::Snapshot(SnapshotWish { request, ..wish }), &api.caller.patience)
                            .await?;
                        api.note.target(taken.head.id().as_str());
                        api.describe_snapshot(taken.head.snapshot().clone()).await
                    }
                }
            });
        Ok(Response::new(v1::CreateSnapshotResponse { snapshot: Some(snapshot.await?) }))
    }

    async fn get_snapshot(&self, request: Request<v1::GetSnapshotRequest>) -> Reply<v1::GetSnapshotResponse> {
        let (api, request) = self.call(request)?;
        Ok(Response::new(v1::GetSnapshotResponse { snapshot: Some(api.snapshot(&request.snapshot).await?) }))
    }

    async fn list_snapshots(&self, request: Request<v1::ListSnapshotsRequest>) -> Reply<v1::ListSnapshotsResponse> {
        let (api, request) = self.call(request)?;
        Ok(Response::new(blocking(move || list(&api.engine, &api.caller, request)).await?))
    }

    async fn delete_snapshot(&self, request: Request<v1::DeleteSnapshotRequest>) -> Reply<v1::DeleteSnapshotResponse> {
        let (api, request) = self.call(request)?;
        detached(api.delete_snapshot(request.snapshot)).await?;
        Ok(Response::new(v1::DeleteSnapshotResponse {}))
    }

    type ExportSnapshotStream = Replies<v1::ExportSnapshotResponse>;

    async fn export_snapshot(&self, request: Request<v1::ExportSnapshotRequest>) -> Reply<Self::ExportSnapshotStream> {
        let (api, request) = self.call(request)?;
        let snapshot = api.pin(&request.snapshot).await?;
        let (slot, (writer, reader)) = (api.transfer_slot().await?, tokio::io::duplex(PIPE_BYTES));
        let out = BufWriter::with_capacity(PIPE_BYTES, Impatient(writer));
        // When the client goes, so does the reader, and the next write fails.
        let engine = self.engine.clone();
        let export =
            tokio::task::spawn_blocking(move || transfer::export(&engine, &snapshot, out).inspect(|()| drop(slot)));
        Ok(Response::new(replies(
            (ReaderStream::with_capacity(reader, PIPE_BYTES), export),
            |(mut reader, export)| async move {
                match reader.next().await {
                    Some(data) => Ok(Some((v1::ExportSnapshotResponse { data: data? }, (reader, export)))),
                    None => export.await?.map(|()| None),
                }
            },
        )))
    }

    async fn import_snapshot(
        &self,
        request: Request<Streaming<v1::ImportSnapshotRequest>>,
    ) -> Reply<v1::ImportSnapshotResponse> {
        use import_snapshot_request::Part as Sent;
        let (api, mut messages) = self.call(request)?;
        let Some(Sent::Header(header)) = next_part(&mut messages).await?.part else { return Err(out_of_order()) };
        let mut upload = Upload::new(messages, |message| match message.part? {
            Sent::Data(data) => Some(Part::Data(data)),
            Sent::TotalBytes(total) => Some(Part::TotalBytes(total)),
            Sent::Header(_) => None,
        });
        let (tenant, storage) = (&api.caller.tenant, &self.sandboxes.storage);
        let room_bytes = storage.room_bytes(tenant).await?;
        // Firecracker trusts a state file, and only an admin may vouch for one.
        let files_only = header.files_only || !api.caller.is_admin();
        let wish =
            transfer::Wish { tenant: tenant.clone(), name: wire::optional(&header.name)?, files_only, room_bytes };
        let (engine, slot) = (self.engine.clone(), api.transfer_slot().await?);
        let (mut writer, reader) = tokio::io::duplex(PIPE_BYTES);
        let source = SyncIoBridge::new(reader);
        let import = blocking(move || transfer::read(&engine, source, wish).map(|import| (import, slot)));
        let feed = async move {
            // One chunk behind, so that an upload that breaks off is a cut export, whatever it had sent.
            let mut held = bytes::Bytes::new();
            loop {
                let next = upload.next().await?;
                // If the import has stopped reading, its own error says why.
                if writer.write_all(&held).await.is_err() {
                    return Ok(());
                }
                match next {
                    Some(data) => held = data,
                    None => return Ok::<_, Status>(()),
                }
            }
        };
        let (fed, imported) = tokio::join!(feed, import);
        fed?;
        let (import, slot) = imported?;
        let claim = storage.claim(tenant, import.bytes());
        let within_quota = claim.check().await;
        // Dropping an import removes files, so that happens off the async threads too.
        let snapshot = blocking(move || {
            let _held = (slot, claim);
            within_quota.and_then(|()| Ok(import.commit()?.0))
        })
        .await?;
        api.note.target(snapshot.id.as_str());
        self.engine.ops.event(Event::new(EventKind::SnapshotCreated, tenant.as_str(), "").target(snapshot.id.as_str()));
        Ok(Response::new(v1::ImportSnapshotResponse { snapshot: Some(api.describe_snapshot(snapshot).await?) }))
    }
}
