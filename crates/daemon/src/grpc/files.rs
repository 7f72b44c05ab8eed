//! FileService.

use std::sync::Arc;

use bytes::Bytes;
use sandtree_proto::v1::{self, file_service_server::FileService, upload_folder_request, write_file_request};
use tonic::{Request, Response, Status, Streaming};

use super::{
    Api, Call, Replies, Reply, paging, replies,
    upload::{Part, Upload, next_part, out_of_order},
};
use crate::{
    error::{Error, Result},
    files::FileCall,
    guest::{
        self,
        wire::{
            file_work::{self as work, Kind},
            outcome,
        },
    },
    inspectors::Inspector,
    limits,
    model::Defaults,
    sandbox::InUse,
};

/// Whose files a call works on. It keeps a sandbox awake, and a snapshot's VM running.
enum Owner {
    Sandbox(InUse),
    Snapshot(#[expect(dead_code, reason = "held, not read")] Arc<Inspector>),
}

struct Job {
    owner: Owner,
    work: FileCall,
}

fn check_mode(mode: Option<u32>) -> Result<Option<u32>> {
    match mode {
        Some(mode) if mode > 0o7777 => Err(Error::invalid(format!("the mode {mode:#o} is above 0o7777"))),
        _ => Ok(mode),
    }
}

fn path(defaults: &Defaults, given: &str) -> Result<String> {
    if given.is_empty() {
        return Err(Error::invalid("the path is empty; \".\" is the default folder"));
    }
    defaults.resolve(given)
}

impl Owner {
    async fn awake<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match self {
            Self::Sandbox(sandbox) => sandbox.awake(work).await,
            Self::Snapshot(_) => work.await,
        }
    }
}

impl Job {
    async fn info(self) -> Result<Option<v1::FileInfo>> {
        self.owner.awake(self.work.info()).await.map(Some)
    }

    async fn outcome(self) -> Result<outcome::Kind> {
        self.owner.awake(self.work.outcome()).await
    }

    fn download<T: Send + 'static>(self, message: fn(Bytes) -> T) -> Replies<T> {
        replies(self, move |mut job| async move {
            let data = job.owner.awake(job.work.read()).await?;
            Ok(data.map(|data| (message(data), job)))
        })
    }

    /// Closes the task's input only once the client has vouched for its length.
    async fn upload<T>(&mut self, mut upload: Upload<T>) -> std::result::Result<(), Status> {
        let mut held = Bytes::new();
        while let Some(data) = tokio::select! {
            data = upload.next() => data?,
            // A client with nothing to send just now would not hear of a rollback otherwise.
            why = self.work.cut_off() => return Err(why.into()),
        } {
            // One chunk behind, so that the last travels with the close and a small file takes one request.
            let earlier = std::mem::replace(&mut held, data);
            if !earlier.is_empty() {
                self.owner.awake(self.work.write(earlier, false)).await?;
            }
        }
        Ok(self.owner.awake(self.work.write(held, true)).await?)
    }
}

impl Call {
    async fn job(&self, file: Option<v1::FileRef>, kind: Kind) -> Result<Job> {
        let file = file.ok_or_else(|| Error::invalid("the request names no file"))?;
        self.note.detail(&file.path);
        let resolve =
            |defaults: &Defaults| Ok::<_, Error>((path(defaults, &file.path)?, defaults.user_or(file.user.clone())?));
        let (owner, link, (path, user)) = if file.snapshot.is_empty() {
            let sandbox = self.using(&file.sandbox_id)?;
            let resolved = resolve(&sandbox.view().meta.profile.defaults)?;
            let link = sandbox.woken().await?.commands.link.clone();
            (Owner::Sandbox(sandbox), link, resolved)
        } else {
            if !file.sandbox_id.is_empty()
                || !matches!(kind, Kind::Read(_) | Kind::Stat(_) | Kind::List(_) | Kind::Pack(_))
            {
                return Err(Error::invalid("a snapshot's files can only be read, and by a call that names no sandbox"));
            }
            let inspector = self.inspectors.open(self.pin(&file.snapshot).await?).await?;
            (Owner::Snapshot(inspector.clone()), inspector.link.clone(), resolve(&inspector.profile.defaults)?)
        };
        match &kind {
            Kind::Move(to) => self.note.detail(format!("{path} to {}", to.destination)),
            _ => self.note.detail(&path),
        }
        Ok(Job { work: FileCall::start(link, user, path, kind), owner })
    }
}

#[tonic::async_trait]
impl FileService for Api {
    type ReadFileStream = Replies<v1::ReadFileResponse>;

    async fn read_file(&self, request: Request<v1::ReadFileRequest>) -> Reply<Self::ReadFileStream> {
        let (api, v1::ReadFileRequest { file, offset, length }) = self.call(request)?;
        let job = api.job(file, Kind::Read(work::Read { offset, length })).await?;
        Ok(Response::new(job.download(|data| v1::ReadFileResponse { data })))
    }

    async fn write_file(&self, request: Request<Streaming<v1::WriteFileRequest>>) -> Reply<v1::WriteFileResponse> {
        use write_file_request::Part as Sent;
        let (api, mut upload) = self.call(request)?;
        let Some(Sent::Header(header)) = next_part(&mut upload).await?.part else { return Err(out_of_order()) };
        let replace = work::Replace { mode: check_mode(header.mode)?, expected_bytes: header.expected_bytes };
        let mut job = api.job(header.file, Kind::Replace(replace)).await?;
        let part = |message: v1::WriteFileRequest| match message.part? {
            Sent::Data(data) => Some(Part::Data(data)),
            Sent::TotalBytes(total) => Some(Part::TotalBytes(total)),
            Sent::Header(_) => None,
        };
        job.upload(Upload::new(upload, part)).await?;
        Ok(Response::new(v1::WriteFileResponse { info: job.info().await? }))
    }

    async fn stat_file(&self, request: Request<v1::StatFileRequest>) -> Reply<v1::StatFileResponse> {
        let (api, v1::StatFileRequest { file, follow_links }) = self.call(request)?;
        let job = api.job(file, Kind::Stat(work::Stat { follow_links })).await?;
        Ok(Response::new(v1::StatFileResponse { info: job.info().await? }))
    }

    async fn list_folder(&self, request: Request<v1::ListFolderRequest>) -> Reply<v1::ListFolderResponse> {
        let (api, request) = self.call(request)?;
        limits::check_size("the page token", request.page_token.len(), limits::PATH_BYTES)?;
        let after = hex::decode(&request.page_token).map_err(|_| paging::bad_token())?.into();
        let job =
            api.job(request.folder, Kind::List(work::List { after, limit: paging::size(request.page_size) })).await?;
        let outcome::Kind::Listing(listing) = job.outcome().await? else { return Err(guest::unexpected().into()) };
        Ok(Response::new(v1::ListFolderResponse {
            entries: listing.entries,
            next_page_token: hex::encode(listing.cursor),
        }))
    }

    async fn make_folder(&self, request: Request<v1::MakeFolderRequest>) -> Reply<v1::MakeFolderResponse> {
        let (api, v1::MakeFolderRequest { folder, mode }) = self.call(request)?;
        let job = api.job(folder, Kind::MakeFolder(work::MakeFolder { mode: check_mode(mode)? })).await?;
        Ok(Response::new(v1::MakeFolderResponse { info: job.info().await? }))
    }

    async fn move_file(&self, request: Request<v1::MoveFileRequest>) -> Reply<v1::MoveFileResponse> {
        let (api, v1::MoveFileRequest { file, destination }) = self.call(request)?;
        let sandbox = api.sandbox(file.as_ref().map_or("", |file| &file.sandbox_id))?;
        let job = api
            .job(
                file,
                Kind::Move(work::Move { destination: path(&sandbox.view().meta.profile.defaults, &destination)? }),
            )
            .await?;
        Ok(Response::new(v1::MoveFileResponse { info: job.info().await? }))
    }

    async fn remove_file(&self, request: Request<v1::RemoveFileRequest>) -> Reply<v1::RemoveFileResponse> {
        let (api, v1::RemoveFileRequest { file, recursive, expected_sha256 }) = self.call(request)?;
        if !expected_sha256.is_empty() && hex::decode_to_slice(&expected_sha256, &mut [0; 32]).is_err() {
            return Err(Error::invalid("expected_sha256 must be 64 hex digits").into());
        }
        api.job(file, Kind::Remove(work::Remove { recursive, expected_sha256 })).await?.outcome().await?;
        Ok(Response::new(v1::RemoveFileResponse {}))
    }

    async fn set_file_attributes(
        &self,
        request: Request<v1::SetFileAttributesRequest>,
    ) -> Reply<v1::SetFileAttributesResponse> {
        let (api, v1::SetFileAttributesRequest { file, mode, owner }) = self.call(request)?;
        limits::check_text("the owner", &owner, limits::USER_BYTES)?;
        let job = api.job(file, Kind::SetAttributes(work::SetAttributes { mode: check_mode(mode)?, owner })).await?;
        Ok(Response::new(v1::SetFileAttributesResponse { info: job.info().await? }))
    }

    type DownloadFolderStream = Replies<v1::DownloadFolderResponse>;

    async fn download_folder(&self, request: Request<v1::DownloadFolderRequest>) -> Reply<Self::DownloadFolderStream> {
        let (api, request) = self.call(request)?;
        let job = api.job(request.folder, Kind::Pack(work::Pack { allow_file: request.allow_file })).await?;
        Ok(Response::new(job.download(|data| v1::DownloadFolderResponse { data })))
    }

    async fn upload_folder(
        &self,
        request: Request<Streaming<v1::UploadFolderRequest>>,
    ) -> Reply<v1::UploadFolderResponse> {
        use upload_folder_request::Part as Sent;
        let (api, mut upload) = self.call(request)?;
        let v1::UploadFolderRequest { part: Some(Sent::Folder(folder)), keep_owners, expected_bytes } =
            next_part(&mut upload).await?
        else {
            return Err(out_of_order());
        };
        let mut job = api.job(Some(folder), Kind::Unpack(work::Unpack { keep_owners, expected_bytes })).await?;
        let part = |message: v1::UploadFolderRequest| match message.part? {
            Sent::Data(data) => Some(Part::Data(data)),
            Sent::TotalBytes(total) => Some(Part::TotalBytes(total)),
            Sent::Folder(_) => None,
        };
        job.upload(Upload::new(upload, part)).await?;
        job.outcome().await?;
        Ok(Response::new(v1::UploadFolderResponse {}))
    }

    type WatchFolderStream = Replies<v1::WatchFolderResponse>;

    async fn watch_folder(&self, request: Request<v1::WatchFolderRequest>) -> Reply<Self::WatchFolderStream> {
        let (api, v1::WatchFolderRequest { folder, recursive }) = self.call(request)?;
        // A watch doesn't keep its sandbox awake: nothing changes in a paused one.
        let work = api.job(folder, Kind::Watch(work::Watch { recursive })).await?.work;
        Ok(Response::new(replies((work, guest::WatchEvents::default()), |(mut work, mut events)| async move {
            loop {
                if let Some(message) = events.take()? {
                    return Ok(Some((message, (work, events))));
                }
                match work.read_when_ready().await? {
                    Some(data) => events.push(&data),
                    None => return Ok(None),
                }
            }
        })))
    }
}
