//! DiffService.

use prost::Message;
use sandtree_common::Result;
use sandtree_guest_client::diff::{self, Change, Diff, ProcessChange};
use sandtree_proto::v1::{self, ChangeKind, MAX_CHUNK_BYTES};

use super::{Call, handler::Replies};

const PAGE_BYTES: usize = 256 << 10;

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

fn process_change(ProcessChange { started, pid, argv }: ProcessChange) -> v1::ProcessChange {
    v1::ProcessChange { kind: if started { ChangeKind::Added } else { ChangeKind::Removed }.into(), pid, argv }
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

pub async fn diff(call: Call, request: v1::DiffSnapshotsRequest) -> Result<Replies<v1::DiffSnapshotsResponse>> {
    let Diff { folder, files, processes } =
        call.context.diff(&request.from_snapshot, &request.to_snapshot, &request.path).await?;
    let files = pages(files.into_iter().map(move |change| file_change(&folder, change)))
        .map(|files| v1::DiffSnapshotsResponse { files, processes: Vec::new() });

    let processes = pages(processes.into_iter().map(process_change))
        .map(|processes| v1::DiffSnapshotsResponse { files: Vec::new(), processes });
    Ok(Replies::new(futures::stream::iter(files.chain(processes).map(Ok))))
}

pub async fn get_patch(call: Call, request: v1::GetPatchRequest) -> Result<Replies<v1::GetPatchResponse>> {
    let parts =
        call.context.patch(&request.from_snapshot, &request.to_snapshot, &request.path, request.track_all).await?;
    let chunks = parts.into_iter().flat_map(|mut part| {
        std::iter::from_fn(move || (!part.is_empty()).then(|| part.split_to(part.len().min(MAX_CHUNK_BYTES))))
    });
    Ok(Replies::new(futures::stream::iter(chunks.map(|data| Ok(v1::GetPatchResponse { data })))))
}
