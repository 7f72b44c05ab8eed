//! SnapshotService.

use std::{
    io::{self, BufWriter},
    time::SystemTime,
};

use bytes::Bytes;
use futures::StreamExt;
use sandtree_common::{Result, bail, limits};
use sandtree_node::{ImportRequest, SnapshotInfo, SnapshotOptions, SnapshotQuery, model::SnapshotKind};
use sandtree_proto::{v1, v1::import_snapshot_request::Part as Sent};
use sandtree_store::SnapshotFilter;
use tokio::io::AsyncWriteExt;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::{
    Call,
    handler::{Replies, Requests},
    paging,
    upload::{self, Part, Upload, next_part},
    wire,
};

const PIPE_BYTES: usize = 512 << 10;

/// Gives up on a client that has stopped reading, which would hold its slot and its snapshot for ever.
struct WriterWithTimeout(tokio::io::DuplexStream);

impl io::Write for WriterWithTimeout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        tokio::runtime::Handle::current()
            .block_on(async { tokio::time::timeout(limits::TRANSFER_IDLE, self.0.write(bytes)).await? })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn encode(SnapshotInfo { snapshot, meta, commands_before, cold_only }: SnapshotInfo) -> v1::Snapshot {
    let kind = match meta.kind {
        SnapshotKind::Requested => v1::SnapshotKind::Requested,
        SnapshotKind::Template => v1::SnapshotKind::Template,
        SnapshotKind::Fork => v1::SnapshotKind::Fork,
        SnapshotKind::Pause => v1::SnapshotKind::Pause,
        SnapshotKind::Boot => v1::SnapshotKind::Boot,
        SnapshotKind::Automatic | SnapshotKind::Undone => v1::SnapshotKind::Automatic,
        SnapshotKind::Temporary => v1::SnapshotKind::Temporary,
    };

    v1::Snapshot {
        id: snapshot.id.to_string(),
        name: wire::text(&snapshot.name),
        parent_id: wire::text(&snapshot.parent),
        tree_id: snapshot.tree.to_string(),
        kind: kind.into(),
        sandbox_id: wire::text(&snapshot.sandbox),
        labels: snapshot.labels,
        memory_bytes: snapshot.memory_bytes,
        disk_bytes: snapshot.disk_bytes,
        create_time: Some(snapshot.created.into()),
        expire_time: snapshot.expires.map(Into::into),
        cold_only_reason: wire::text(&cold_only),
        commands: meta.history.after(commands_before),
        command_count: meta.history.total.saturating_sub(commands_before),
        git_commit: meta.git_commit,
        size: wire::from_size(meta.profile.size),
        template: meta.profile.template,
    }
}

pub async fn create(call: Call, request: v1::CreateSnapshotRequest) -> Result<v1::CreateSnapshotResponse> {
    let lifetime = wire::duration("the lifetime", request.lifetime.unwrap_or_default())?;
    if request.temporary && lifetime.is_some() {
        bail!(InvalidArgument, "a temporary snapshot goes with its sandbox, and takes no lifetime");
    }
    let mut options =
        SnapshotOptions::new(if request.temporary { SnapshotKind::Temporary } else { SnapshotKind::Requested });
    (options.name, options.labels) = (wire::optional(&request.name)?, request.labels);
    options.files_only = request.files_only;
    options.expires = lifetime.map(|lifetime| SystemTime::now() + lifetime);
    let snapshot = call.context.create_snapshot(&request.request_id, &request.sandbox_id, options).await?;
    Ok(v1::CreateSnapshotResponse { snapshot: Some(encode(snapshot)) })
}

pub async fn get(call: Call, request: v1::GetSnapshotRequest) -> Result<v1::GetSnapshotResponse> {
    Ok(v1::GetSnapshotResponse { snapshot: Some(encode(call.context.get_snapshot(&request.snapshot).await?)) })
}

pub async fn list(call: Call, request: v1::ListSnapshotsRequest) -> Result<v1::ListSnapshotsResponse> {
    let git_commit = request.git_commit.to_ascii_lowercase();
    if matches!(git_commit.len(), 1..4 | 65..) || !git_commit.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        bail!(InvalidArgument, "a git commit is 4 to 64 hex digits");
    }
    let (sandbox, tree) = (wire::optional(&request.sandbox_id)?, wire::optional(&request.tree_id)?);
    let (after, limit) = (paging::after(&request.page_token)?.unwrap_or(0), paging::rows(request.page_size));
    let filter = SnapshotFilter { labels: request.labels, sandbox, tree };
    let found = call.context.list_snapshots(SnapshotQuery { filter, git_commit, after, limit }).await?;
    let (snapshots, next_page_token) =
        paging::page(found.into_iter().map(|info| (info.snapshot.seq, encode(info))), request.page_size);
    Ok(v1::ListSnapshotsResponse { snapshots, next_page_token })
}

pub async fn delete(call: Call, request: v1::DeleteSnapshotRequest) -> Result<v1::DeleteSnapshotResponse> {
    call.context.delete_snapshot(request.snapshot).await.map(|()| v1::DeleteSnapshotResponse {})
}

pub async fn export(call: Call, request: v1::ExportSnapshotRequest) -> Result<Replies<v1::ExportSnapshotResponse>> {
    // When the client goes, so does the reader, and the next write fails.
    let (writer, reader) = tokio::io::duplex(PIPE_BYTES);
    let writer = BufWriter::with_capacity(PIPE_BYTES, WriterWithTimeout(writer));
    let export = call.context.export_snapshot(&request.snapshot, writer).await?;
    Ok(Replies::unfold((ReaderStream::with_capacity(reader, PIPE_BYTES), export), |(mut reader, export)| async move {
        match reader.next().await {
            Some(data) => Ok(Some((v1::ExportSnapshotResponse { data: data? }, (reader, export)))),
            None => export.await?.map(|()| None),
        }
    }))
}

pub async fn import(call: Call, mut parts: Requests<v1::ImportSnapshotRequest>) -> Result<v1::ImportSnapshotResponse> {
    let Some(Sent::Header(header)) = next_part(&mut parts).await?.part else { return Err(upload::out_of_order()) };
    let mut upload = Upload::new(parts, |message| match message.part? {
        Sent::Data(data) => Some(Part::Data(data)),
        Sent::TotalBytes(total) => Some(Part::TotalBytes(total)),
        Sent::Header(_) => None,
    });
    let (mut writer, reader) = tokio::io::duplex(PIPE_BYTES);
    let request = ImportRequest { name: wire::optional(&header.name)?, files_only: header.files_only };
    let feed = async move {
        // One chunk behind, so that an upload that breaks off is a cut export, whatever it had sent.
        let mut held = Bytes::new();
        loop {
            let next = upload.next().await?;
            // If the import has stopped reading, its own error says why.
            match (writer.write_all(&held).await, next) {
                (Ok(()), Some(data)) => held = data,
                _ => return Ok(()),
            }
        }
    };
    let ((), imported) = tokio::try_join!(feed, call.context.import_snapshot(SyncIoBridge::new(reader), request))?;
    Ok(v1::ImportSnapshotResponse { snapshot: Some(encode(imported)) })
}
