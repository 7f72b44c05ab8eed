//! DiffService.

use futures::StreamExt;
use prost::Message;
use sandtree_proto::v1::{self, ChangeKind, MAX_CHUNK_BYTES, diff_service_server::DiffService};
use sandtree_store::Pin;
use tonic::{Request, Response};

use super::{Api, Call, Replies, Reply};
use crate::{
    access::Role,
    diff::{self, Change, ProcessChange},
    error::Result,
    limits, redact,
};

const PAGE_BYTES: usize = 256 << 10;

impl Call {
    async fn pin_both(&self, from: &str, to: &str, path: &str) -> Result<[Pin; 2]> {
        limits::check_text("the path", path, limits::PATH_BYTES)?;
        self.note.detail(format!("from {from} {path}").trim_end());
        Ok([self.pin(from).await?, self.pin(to).await?])
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn file_change(folder: &[u8], change: Change) -> v1::FileChange {
    let (kind, entry) = match change.entries {
        [None, to] => (ChangeKind::Added, to),
        [from, None] => (ChangeKind::Removed, from),
        [_, to] => (ChangeKind::Changed, to),
    };
    let file = entry.map(|entry| v1::FileInfo {
        path: text(&[folder, &change.path].concat()),
        kind: diff::kind(&entry).into(),
        size: entry.size,
        mode: entry.mode & 0o7777,
        uid: entry.uid,
        gid: entry.gid,
        owner: entry.owner,
        group: entry.group,
        modify_time: entry.modify_time,
        link_target: text(&entry.link_target),
        change_time: None,
    });
    v1::FileChange { kind: kind.into(), file }
}

fn process_change(role: Role, change: ProcessChange) -> v1::ProcessChange {
    let kind = if change.started { ChangeKind::Added } else { ChangeKind::Removed };
    let argv: Vec<_> = change.command_line.split(|&byte| byte == 0).map(text).collect();
    let argv = if role == Role::Viewer { redact::arguments(&argv) } else { argv };
    v1::ProcessChange { kind: kind.into(), pid: change.pid, argv }
}

/// Makes each page only when the client is ready for it.
fn pages<T: Message>(mut items: impl Iterator<Item = T>) -> impl Iterator<Item = Vec<T>> {
    std::iter::from_fn(move || {
        let (mut page, mut bytes) = (Vec::new(), 0);
        while bytes < PAGE_BYTES
            && let Some(item) = items.next()
        {
            bytes += item.encoded_len();
            page.push(item);
        }
        Some(page).filter(|page| !page.is_empty())
    })
}

#[tonic::async_trait]
impl DiffService for Api {
    type DiffSnapshotsStream = Replies<v1::DiffSnapshotsResponse>;

    async fn diff_snapshots(&self, request: Request<v1::DiffSnapshotsRequest>) -> Reply<Self::DiffSnapshotsStream> {
        let (api, v1::DiffSnapshotsRequest { from_snapshot, to_snapshot, path }) = self.call(request)?;
        let pins = api.pin_both(&from_snapshot, &to_snapshot, &path).await?;
        let folder = Some(path.as_str()).filter(|path| !path.is_empty());
        let diff::Diff { folder, files, processes } = diff::diff(&self.engine, &self.inspectors, pins, folder).await?;
        let files = pages(files.into_iter().map(move |change| file_change(&folder, change)))
            .map(|files| v1::DiffSnapshotsResponse { files, processes: Vec::new() });
        let role = api.caller.role;
        let processes = pages(processes.into_iter().map(move |change| process_change(role, change)))
            .map(|processes| v1::DiffSnapshotsResponse { files: Vec::new(), processes });
        Ok(Response::new(futures::stream::iter(files.chain(processes).map(Ok)).boxed()))
    }

    type GetPatchStream = Replies<v1::GetPatchResponse>;

    async fn get_patch(&self, request: Request<v1::GetPatchRequest>) -> Reply<Self::GetPatchStream> {
        let (api, v1::GetPatchRequest { from_snapshot, to_snapshot, path, track_all }) = self.call(request)?;
        let pins = api.pin_both(&from_snapshot, &to_snapshot, &path).await?;
        let parts = diff::patch(&self.engine, &self.inspectors, pins, &path, track_all).await?;
        let chunks = parts.into_iter().flat_map(|mut part| {
            std::iter::from_fn(move || (!part.is_empty()).then(|| part.split_to(part.len().min(MAX_CHUNK_BYTES))))
        });
        Ok(Response::new(futures::stream::iter(chunks.map(|data| v1::GetPatchResponse { data }).map(Ok)).boxed()))
    }
}
