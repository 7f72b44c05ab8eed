//! A sandbox's files, or a snapshot's.

use std::{fmt, os::unix::fs::PermissionsExt, path::Path};

use bytes::Bytes;
use futures::{TryStreamExt, stream};
use tokio::io::AsyncRead;

use crate::{
    Error, ReadOptions, Result, Stream, WriteOptions,
    connection::{Connection, call, list},
    error::required,
    limits::{MAX_DOWNLOAD_BYTES, MAX_READ_BYTES},
    pack,
    proto::{self, FileInfo, upload_folder_request, write_file_request},
    transfer::{self, Destination, UploadMessages},
    unpack,
};

/// File calls on one sandbox or snapshot, as one user. A relative path starts from the default folder.
#[derive(Clone)]
pub struct Files {
    connection: Connection,
    /// All but the path.
    place: proto::FileRef,
    limit_bytes: Option<u64>,
    expected_bytes: u64,
}

impl Files {
    pub(crate) fn new(connection: Connection, place: proto::FileRef) -> Self {
        Self { connection, place, limit_bytes: None, expected_bytes: 0 }
    }

    /// Acts as this user. Empty is the sandbox's default.
    #[must_use]
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.place.user = user.into();
        self
    }

    /// The most that one read or download accepts from the guest. By default, 1 GiB for `read` and 64 GiB otherwise.
    #[must_use]
    pub fn limit_bytes(self, limit: u64) -> Self {
        Self { limit_bytes: Some(limit), ..self }
    }

    /// How much [`Self::write_from`] or [`Self::upload_archive`] will send, so that what can't fit on the sandbox's disk
    /// is refused at the start. The other uploads measure their own data.
    #[must_use]
    pub fn expecting_bytes(&self, expected_bytes: u64) -> Self {
        Self { expected_bytes, ..self.clone() }
    }

    fn at(&self, path: &str) -> Option<proto::FileRef> {
        Some(proto::FileRef { path: path.into(), ..self.place.clone() })
    }

    /// Describes a link itself, not what it points to.
    pub async fn stat(&self, path: &str) -> Result<FileInfo> {
        let request = proto::StatFileRequest { file: self.at(path), follow_links: false };
        required(call!(self.connection, Idempotent, files.stat_file(request)).await?.info)
    }

    /// Describes what a link points to.
    pub async fn stat_target(&self, path: &str) -> Result<FileInfo> {
        let request = proto::StatFileRequest { file: self.at(path), follow_links: true };
        required(call!(self.connection, Idempotent, files.stat_file(request)).await?.info)
    }

    /// One folder's entries, sorted by name. The guest chose their paths.
    pub async fn list(&self, path: &str) -> Result<Vec<FileInfo>> {
        let request = proto::ListFolderRequest { folder: self.at(path), ..Default::default() };
        list!(self.connection, files.list_folder(request).entries)
    }

    /// Makes parent folders too. A folder that exists is no error. The mode is 0755 by default.
    pub async fn make_folder(&self, path: &str, mode: Option<u32>) -> Result<FileInfo> {
        let request = proto::MakeFolderRequest { folder: self.at(path), mode };
        required(call!(self.connection, Idempotent, files.make_folder(request)).await?.info)
    }

    /// Replaces a file at the destination.
    pub async fn rename(&self, path: &str, destination: &str) -> Result<FileInfo> {
        let request = proto::MoveFileRequest { file: self.at(path), destination: destination.into() };
        required(call!(self.connection, NotIdempotent, files.move_file(request)).await?.info)
    }

    /// Removes a file, a link or an empty folder.
    pub async fn remove(&self, path: &str) -> Result<()> {
        self.remove_expecting(path, "").await
    }

    /// Removes a file whose content, or a link whose target, has this SHA-256 in hex. If it has another, or a program
    /// has it open for writing, it is renamed to `NAME.conflict-N` instead.
    pub async fn remove_expecting(&self, path: &str, sha256: &str) -> Result<()> {
        let request =
            proto::RemoveFileRequest { file: self.at(path), recursive: false, expected_sha256: sha256.into() };
        call!(self.connection, NotIdempotent, files.remove_file(request)).await.map(drop)
    }

    /// Removes a folder with all that is in it, or a file.
    pub async fn remove_all(&self, path: &str) -> Result<()> {
        let request = proto::RemoveFileRequest { file: self.at(path), recursive: true, ..Default::default() };
        call!(self.connection, NotIdempotent, files.remove_file(request)).await.map(drop)
    }

    pub async fn set_mode(&self, path: &str, mode: u32) -> Result<FileInfo> {
        let request = proto::SetFileAttributesRequest { file: self.at(path), mode: Some(mode), owner: String::new() };
        required(call!(self.connection, Idempotent, files.set_file_attributes(request)).await?.info)
    }

    /// `USER`, `USER:GROUP` or `:GROUP`, by name or number.
    pub async fn set_owner(&self, path: &str, owner: &str) -> Result<FileInfo> {
        let request = proto::SetFileAttributesRequest { file: self.at(path), mode: None, owner: owner.into() };
        required(call!(self.connection, Idempotent, files.set_file_attributes(request)).await?.info)
    }

    /// Answers when the watch is in place. A broken connection ends the stream with an error, since events were lost.
    pub async fn watch(&self, path: &str, recursive: bool) -> Result<Stream<Vec<proto::FileEvent>>> {
        let request = proto::WatchFolderRequest { folder: self.at(path), recursive };
        let mut messages = call!(self.connection, Idempotent, files.watch_folder(request)).await?;
        required(self.connection.check(messages.message().await)?)?;
        Ok(self.connection.stream(messages, |message| message.events))
    }

    /// A whole file, in memory.
    pub async fn read(&self, path: &str) -> Result<Vec<u8>> {
        let attempt = || async {
            let mut chunks = self.open(path, ReadOptions::default(), MAX_READ_BYTES).await?;
            let mut data = Vec::new();
            while let Some(chunk) = chunks.try_next().await? {
                data.extend_from_slice(&chunk);
            }
            Ok(data)
        };
        self.connection.retrying(attempt).await
    }

    /// A file or a range of it. A broken connection ends the stream with an error: the file may have changed since.
    pub async fn read_stream(&self, path: &str, options: ReadOptions) -> Result<Stream<Bytes>> {
        self.connection.retrying(|| self.open(path, options.clone(), MAX_DOWNLOAD_BYTES)).await
    }

    async fn open(&self, path: &str, options: ReadOptions, default_limit: u64) -> Result<Stream<Bytes>> {
        let request = proto::ReadFileRequest { file: self.at(path), offset: options.offset, length: options.length };
        let messages = self.connection.check(self.connection.raw().files().read_file(request).await)?.into_inner();
        Ok(self.limited(self.connection.stream(messages, |message| message.data), default_limit))
    }

    fn limited(&self, chunks: Stream<Bytes>, default_limit: u64) -> Stream<Bytes> {
        transfer::limited(chunks, self.limit_bytes.unwrap_or(default_limit))
    }

    /// Makes parent folders, follows links, and writes the file whole or not at all.
    pub async fn write(&self, path: &str, data: impl Into<Bytes>) -> Result<FileInfo> {
        self.write_with(path, data, WriteOptions::default()).await
    }

    pub async fn write_with(&self, path: &str, data: impl Into<Bytes>, options: WriteOptions) -> Result<FileInfo> {
        let data = data.into();
        let sized = self.expecting_bytes(data.len() as u64);
        self.connection.retrying(|| sized.send_file(path, stream::iter([Ok(data.clone())]), options.mode)).await
    }

    /// Writes all that `reader` gives. If it fails, nothing is written. There is no retry, as it can't be read twice.
    pub async fn write_from(&self, path: &str, reader: impl AsyncRead, options: WriteOptions) -> Result<FileInfo> {
        self.send_file(path, transfer::chunks(reader, Path::new("the data to upload")), options.mode).await
    }

    async fn send_file(
        &self,
        path: &str,
        chunks: impl futures::Stream<Item = Result<Bytes>>,
        mode: Option<u32>,
    ) -> Result<FileInfo> {
        use write_file_request::Part;
        let header = proto::WriteFileHeader { file: self.at(path), mode, expected_bytes: self.expected_bytes };
        let parts = UploadMessages {
            first: Some(proto::WriteFileRequest { part: Some(Part::Header(header)) }),
            data: |data| proto::WriteFileRequest { part: Some(Part::Data(data)) },
            last: |total| proto::WriteFileRequest { part: Some(Part::TotalBytes(total)) },
        };
        let send = |raw: crate::Raw, parts| async move { raw.files().write_file(parts).await };
        required(transfer::upload(&self.connection, parts, chunks, send).await?.info)
    }

    /// Copies a local file in, with its permission bits.
    pub async fn upload_file(&self, local: &Path, path: &str) -> Result<FileInfo> {
        let attempt = || async {
            let (file, metadata) = transfer::open(local).await?;
            if !metadata.is_file() {
                return Err(Error::Invalid(format!("{} is not a regular file", local.display())));
            }
            self.expecting_bytes(metadata.len())
                .send_file(path, transfer::file_chunks(file, local), Some(metadata.permissions().mode() & 0o777))
                .await
        };
        self.connection.retrying(attempt).await
    }

    /// Copies a file out, with its permission bits. It is written whole or not at all, and replaces a link at `local`
    /// without following it. The folder of `local` must exist.
    pub async fn download_file(&self, path: &str, local: &Path) -> Result<FileInfo> {
        let destination = Destination::check(local).await?;
        let info = self.stat_target(path).await?;
        let attempt = || async {
            destination.persist(self.open(path, ReadOptions::default(), MAX_DOWNLOAD_BYTES).await?, info.mode).await
        };
        self.connection.retrying(attempt).await?;
        Ok(info)
    }

    /// Copies a local folder's contents into `path`, which is made if need be, keeping links, modes and times.
    /// Pipes, sockets and devices are left out.
    pub async fn upload_folder(&self, local: &Path, path: &str) -> Result<()> {
        let sized = self.expecting_bytes(pack::size(local.to_owned()).await);
        self.connection.retrying(|| sized.send_archive(path, pack::folder(local.to_owned()), false)).await
    }

    /// Unpacks a tar archive into `path`. There is no retry, as it can't be read twice.
    pub async fn upload_archive(&self, archive: impl AsyncRead, path: &str) -> Result<()> {
        self.send_archive(path, transfer::chunks(archive, Path::new("the archive")), false).await
    }

    /// As [`Self::upload_archive`], with the user and group ids that the archive has. It takes the user root.
    pub async fn upload_archive_with_owners(&self, archive: impl AsyncRead, path: &str) -> Result<()> {
        self.send_archive(path, transfer::chunks(archive, Path::new("the archive")), true).await
    }

    async fn send_archive(
        &self,
        path: &str,
        chunks: impl futures::Stream<Item = Result<Bytes>>,
        keep_owners: bool,
    ) -> Result<()> {
        use upload_folder_request::Part;
        let parts = UploadMessages {
            first: Some(proto::UploadFolderRequest {
                part: self.at(path).map(Part::Folder),
                keep_owners,
                expected_bytes: self.expected_bytes,
            }),
            data: |data| proto::UploadFolderRequest { part: Some(Part::Data(data)), ..Default::default() },
            last: |total| proto::UploadFolderRequest { part: Some(Part::TotalBytes(total)), ..Default::default() },
        };
        let send = |raw: crate::Raw, parts| async move { raw.files().upload_folder(parts).await };
        transfer::upload(&self.connection, parts, chunks, send).await.map(drop)
    }

    /// Copies a folder's contents into `local`, which is made if need be, keeping links, modes and times.
    /// Whatever the guest sends, nothing outside `local` is touched, and no setuid bit or device is made.
    /// Each file is written whole; after an error, the files before it stay.
    pub async fn download_folder(&self, path: &str, local: &Path) -> Result<()> {
        self.connection.retrying(|| async { unpack::stream(self.open_archive(path, false).await?, local).await }).await
    }

    /// A folder's contents as a tar archive. The guest wrote it: treat it as hostile.
    pub async fn download_archive(&self, path: &str) -> Result<Stream<Bytes>> {
        self.connection.retrying(|| self.open_archive(path, false)).await
    }

    /// A tar archive of one regular file, which unlike [`Self::read`] has its capabilities. Links are followed.
    pub async fn download_file_archive(&self, path: &str) -> Result<Stream<Bytes>> {
        self.connection.retrying(|| self.open_archive(path, true)).await
    }

    async fn open_archive(&self, path: &str, allow_file: bool) -> Result<Stream<Bytes>> {
        let request = proto::DownloadFolderRequest { folder: self.at(path), allow_file };
        let messages = self.connection.check(self.connection.raw().files().download_folder(request).await)?;
        Ok(self.limited(self.connection.stream(messages.into_inner(), |message| message.data), MAX_DOWNLOAD_BYTES))
    }
}

impl fmt::Debug for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Files").field("place", &self.place).finish_non_exhaustive()
    }
}
