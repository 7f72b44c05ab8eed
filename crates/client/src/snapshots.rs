//! Looking into snapshots, comparing them, and moving them between daemons.

use std::path::Path;

use bytes::Bytes;
use prost::Message;

use crate::{
    Client, Error, Files, ImportOptions, Raw, Result, Stream,
    connection::call,
    error::required,
    limits::{MAX_DIFF_BYTES, MAX_LIST_ITEMS, MAX_PATCH_BYTES},
    proto::{self, import_snapshot_request::Part},
    transfer::{self, Destination, UploadMessages},
};

/// An export holds a machine's memory, and so its secrets.
const EXPORT_MODE: u32 = 0o600;

impl Client {
    /// A snapshot's files, by its id or name. They can be read, listed and downloaded, but not changed.
    pub fn snapshot_files(&self, snapshot: &str) -> Files {
        Files::new(self.0.clone(), proto::FileRef { snapshot: snapshot.into(), ..Default::default() })
    }

    /// The files and processes that differ, or with a `path` only the files in that folder. It refuses more than a
    /// million changes, or 256 MiB of them. The guest chose the paths and the command lines.
    pub async fn diff(&self, from: &str, to: &str, path: Option<&str>) -> Result<proto::DiffSnapshotsResponse> {
        let attempt = || async {
            let request = proto::DiffSnapshotsRequest {
                from_snapshot: from.into(),
                to_snapshot: to.into(),
                path: path.unwrap_or_default().into(),
            };
            let mut messages = self.0.check(self.raw().diffs().diff_snapshots(request).await)?.into_inner();
            let (mut all, mut bytes) = (proto::DiffSnapshotsResponse::default(), 0);
            while let Some(message) = self.0.check(messages.message().await)? {
                bytes += message.encoded_len();
                all.files.extend(message.files);
                all.processes.extend(message.processes);
                if bytes > MAX_DIFF_BYTES || all.files.len() + all.processes.len() > MAX_LIST_ITEMS {
                    return Err(Error::Refused("over a million changes or 256 MiB; compare one folder".into()));
                }
            }
            Ok(all)
        };
        self.0.retrying(attempt).await
    }

    /// A folder's changes as a patch for `git apply`, up to 64 GiB. With no folder, of the default one.
    pub async fn patch(&self, from: &str, to: &str, path: Option<&str>) -> Result<Stream<Bytes>> {
        self.get_patch(from, to, path, false).await
    }

    /// As [`patch`](Self::patch), but no `.gitignore` leaves out a file that `from` has, as if git tracked them all.
    pub async fn patch_tracking_all(&self, from: &str, to: &str, path: Option<&str>) -> Result<Stream<Bytes>> {
        self.get_patch(from, to, path, true).await
    }

    async fn get_patch(&self, from: &str, to: &str, path: Option<&str>, track_all: bool) -> Result<Stream<Bytes>> {
        let request = proto::GetPatchRequest {
            track_all,
            from_snapshot: from.into(),
            to_snapshot: to.into(),
            path: path.unwrap_or_default().into(),
        };
        let messages = call!(self.0, Idempotent, diffs.get_patch(request)).await?;
        Ok(transfer::limited(self.0.stream(messages, |message| message.data), MAX_PATCH_BYTES))
    }

    /// Writes a snapshot and its image to one file that only its owner can read. It is written whole or not at all,
    /// and its folder must exist.
    pub async fn export_snapshot(&self, snapshot: &str, file: &Path) -> Result<()> {
        let destination = Destination::check(file).await?;
        let attempt = || async {
            let request = proto::ExportSnapshotRequest { snapshot: snapshot.into() };
            let messages = self.0.check(self.raw().snapshots().export_snapshot(request).await)?.into_inner();
            destination.persist(self.0.stream(messages, |message| message.data), EXPORT_MODE).await
        };
        self.0.retrying(attempt).await
    }

    /// Adds an export as the root of a new tree. It is sent again only if it can't have arrived, since a repeat
    /// would add a second tree.
    pub async fn import_snapshot(&self, file: &Path, options: ImportOptions) -> Result<proto::Snapshot> {
        let ImportOptions { name, files_only } = options;
        let header = proto::ImportSnapshotHeader { name: name.unwrap_or_default(), files_only };
        let mut retry = self.0.retry();
        loop {
            let (reader, metadata) = transfer::open(file).await?;
            // A pipe can't be read twice.
            let is_file = metadata.is_file();
            let mut all_sent = false;
            let parts = UploadMessages {
                first: Some(proto::ImportSnapshotRequest { part: Some(Part::Header(header.clone())) }),
                data: |data| proto::ImportSnapshotRequest { part: Some(Part::Data(data)) },
                last: |total| {
                    all_sent = true;
                    proto::ImportSnapshotRequest { part: Some(Part::TotalBytes(total)) }
                },
            };
            let send = |raw: Raw, parts| async move { raw.snapshots().import_snapshot(parts).await };
            match transfer::upload(&self.0, parts, transfer::file_chunks(reader, file), send).await {
                Ok(response) => return required(response.snapshot),
                Err(error) if is_file && (!all_sent || error.had_no_effect()) => retry.after(error).await?,
                Err(error) => return Err(error),
            }
        }
    }

    /// Has the daemon read its whole store against the checksums. Damage is an answer, not an error.
    pub async fn check_store(&self) -> Result<proto::CheckStoreResponse> {
        call!(self.0, Idempotent, daemon.check_store(proto::CheckStoreRequest {})).await
    }

    /// For an admin: what takes the space of the store's file system.
    pub async fn disk_usage(&self) -> Result<proto::GetDiskUsageResponse> {
        call!(self.0, Idempotent, daemon.get_disk_usage(proto::GetDiskUsageRequest {})).await
    }

    /// For an admin: removes what can be made again, such as the cached templates that no sandbox uses.
    pub async fn prune(&self) -> Result<proto::PruneResponse> {
        call!(self.0, Idempotent, daemon.prune(proto::PruneRequest {})).await
    }
}
