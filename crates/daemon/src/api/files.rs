//! FileService.

use bytes::Bytes;
use sandtree_common::{Error, Result, bail, limits};
use sandtree_guest_client::{
    WatchEvents, unexpected,
    wire::{
        file_work::{self as work, Kind},
        outcome,
    },
};
use sandtree_node::{FileTransfer, RequestContext};
use sandtree_proto::v1::{self, upload_folder_request, write_file_request};

use super::{
    Call,
    handler::{Replies, Requests},
    paging,
    upload::{self, Part, Upload, next_part},
};

fn check_mode(mode: Option<u32>) -> Result<Option<u32>> {
    match mode {
        Some(mode) if mode > 0o7777 => Err(Error::invalid(format!("the mode {mode:#o} is above 0o7777"))),
        _ => Ok(mode),
    }
}

async fn start(context: &RequestContext, file: Option<v1::FileRef>, kind: Kind) -> Result<FileTransfer> {
    context.file_call(file.ok_or_else(|| Error::invalid("the request names no file"))?, kind).await
}

async fn info(context: &RequestContext, file: Option<v1::FileRef>, kind: Kind) -> Result<Option<v1::FileInfo>> {
    start(context, file, kind).await?.run(async |call| call.info().await.map(Some)).await
}

fn download(transfer: FileTransfer) -> Replies<Bytes> {
    Replies::unfold(transfer, |mut transfer| async move {
        Ok(transfer.run(async |call| call.read().await).await?.map(|data| (data, transfer)))
    })
}

/// Closes the task's input only once the client has vouched for its length.
async fn send<T: Send + 'static>(transfer: &mut FileTransfer, mut upload: Upload<T>) -> Result<()> {
    let mut held = Bytes::new();
    while let Some(data) = tokio::select! {
        data = upload.next() => data?,
        // A client with nothing to send just now would not hear of a rollback otherwise.
        why = transfer.call.cut_off() => return Err(why),
    } {
        // One chunk behind, so that the last travels with the close and a small file takes one request.
        let earlier = std::mem::replace(&mut held, data);
        if !earlier.is_empty() {
            transfer.run(async |call| call.write(earlier, false).await).await?;
        }
    }
    transfer.run(async |call| call.write(held, true).await).await
}

pub async fn read_file(call: Call, request: v1::ReadFileRequest) -> Result<Replies<v1::ReadFileResponse>> {
    let v1::ReadFileRequest { file, offset, length } = request;
    let transfer = start(&call.context, file, Kind::Read(work::Read { offset, length })).await?;
    Ok(download(transfer).map(|data| v1::ReadFileResponse { data }))
}

pub async fn write_file(call: Call, mut upload: Requests<v1::WriteFileRequest>) -> Result<v1::WriteFileResponse> {
    use write_file_request::Part as Sent;
    let Some(Sent::Header(header)) = next_part(&mut upload).await?.part else { return Err(upload::out_of_order()) };
    let replace = work::Replace { mode: check_mode(header.mode)?, expected_bytes: header.expected_bytes };
    let mut transfer = start(&call.context, header.file, Kind::Replace(replace)).await?;
    let part = |message: v1::WriteFileRequest| match message.part? {
        Sent::Data(data) => Some(Part::Data(data)),
        Sent::TotalBytes(total) => Some(Part::TotalBytes(total)),
        Sent::Header(_) => None,
    };
    send(&mut transfer, Upload::new(upload, part)).await?;
    Ok(v1::WriteFileResponse { info: transfer.run(async |call| call.info().await.map(Some)).await? })
}

pub async fn stat_file(call: Call, request: v1::StatFileRequest) -> Result<v1::StatFileResponse> {
    let v1::StatFileRequest { file, follow_links } = request;
    Ok(v1::StatFileResponse { info: info(&call.context, file, Kind::Stat(work::Stat { follow_links })).await? })
}

pub async fn list_folder(call: Call, request: v1::ListFolderRequest) -> Result<v1::ListFolderResponse> {
    limits::check_size("the page token", request.page_token.len(), limits::PATH_BYTES)?;
    let after = hex::decode(&request.page_token).map_err(|_| paging::bad_token())?.into();
    let mut transfer =
        start(&call.context, request.folder, Kind::List(work::List { after, limit: paging::size(request.page_size) }))
            .await?;
    let outcome::Kind::Listing(listing) = transfer.run(async |call| call.outcome().await).await? else {
        return Err(unexpected());
    };
    Ok(v1::ListFolderResponse { entries: listing.entries, next_page_token: hex::encode(listing.cursor) })
}

pub async fn make_folder(call: Call, request: v1::MakeFolderRequest) -> Result<v1::MakeFolderResponse> {
    let v1::MakeFolderRequest { folder, mode } = request;
    Ok(v1::MakeFolderResponse {
        info: info(&call.context, folder, Kind::MakeFolder(work::MakeFolder { mode: check_mode(mode)? })).await?,
    })
}

pub async fn move_file(call: Call, request: v1::MoveFileRequest) -> Result<v1::MoveFileResponse> {
    let v1::MoveFileRequest { file, destination } = request;
    Ok(v1::MoveFileResponse { info: info(&call.context, file, Kind::Move(work::Move { destination })).await? })
}

pub async fn remove_file(call: Call, request: v1::RemoveFileRequest) -> Result<v1::RemoveFileResponse> {
    let v1::RemoveFileRequest { file, recursive, expected_sha256 } = request;
    if !expected_sha256.is_empty() && hex::decode_to_slice(&expected_sha256, &mut [0; 32]).is_err() {
        bail!(InvalidArgument, "expected_sha256 must be 64 hex digits");
    }
    let mut transfer = start(&call.context, file, Kind::Remove(work::Remove { recursive, expected_sha256 })).await?;
    transfer.run(async |call| call.outcome().await).await?;
    Ok(v1::RemoveFileResponse {})
}

pub async fn set_metadata(call: Call, request: v1::SetFileAttributesRequest) -> Result<v1::SetFileAttributesResponse> {
    let v1::SetFileAttributesRequest { file, mode, owner } = request;
    limits::check_text("the owner", &owner, limits::USER_BYTES)?;
    Ok(v1::SetFileAttributesResponse {
        info: info(&call.context, file, Kind::SetAttributes(work::SetAttributes { mode: check_mode(mode)?, owner }))
            .await?,
    })
}

pub async fn pack(call: Call, request: v1::DownloadFolderRequest) -> Result<Replies<v1::DownloadFolderResponse>> {
    let transfer =
        start(&call.context, request.folder, Kind::Pack(work::Pack { allow_file: request.allow_file })).await?;
    Ok(download(transfer).map(|data| v1::DownloadFolderResponse { data }))
}

pub async fn unpack(call: Call, mut upload: Requests<v1::UploadFolderRequest>) -> Result<v1::UploadFolderResponse> {
    use upload_folder_request::Part as Sent;
    let v1::UploadFolderRequest { part: Some(Sent::Folder(folder)), keep_owners, expected_bytes } =
        next_part(&mut upload).await?
    else {
        return Err(upload::out_of_order());
    };
    let mut transfer =
        start(&call.context, Some(folder), Kind::Unpack(work::Unpack { keep_owners, expected_bytes })).await?;
    let part = |message: v1::UploadFolderRequest| match message.part? {
        Sent::Data(data) => Some(Part::Data(data)),
        Sent::TotalBytes(total) => Some(Part::TotalBytes(total)),
        Sent::Folder(_) => None,
    };
    send(&mut transfer, Upload::new(upload, part)).await?;
    transfer.run(async |call| call.outcome().await).await?;
    Ok(v1::UploadFolderResponse {})
}

pub async fn watch_folder(call: Call, request: v1::WatchFolderRequest) -> Result<Replies<v1::WatchFolderResponse>> {
    let v1::WatchFolderRequest { folder, recursive } = request;
    // A watch doesn't keep its sandbox awake: nothing changes in a paused one.
    let work = start(&call.context, folder, Kind::Watch(work::Watch { recursive })).await?.call;
    Ok(Replies::unfold((work, WatchEvents::default()), |(mut work, mut events)| async move {
        loop {
            if let Some(message) = events.take()? {
                return Ok(Some((message, (work, events))));
            }
            match work.read_when_ready().await? {
                Some(data) => events.push(&data),
                None => return Ok(None),
            }
        }
    }))
}
