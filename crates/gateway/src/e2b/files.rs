//! envd's `/files`, with a token or through a signed URL.

use std::{io, pin::Pin, sync::Arc, time::SystemTime};

use async_compression::tokio::bufread::GzipDecoder;
use axum::{
    Extension, Json,
    body::Body,
    extract::{DefaultBodyLimit, Query, Request, State},
    http::{StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
    routing::{MethodRouter, get},
};
use futures::{StreamExt, TryStreamExt, stream};
use sandtree_client::{ReadOptions, Sandbox, WriteOptions, proto::FileInfo};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncRead;
use tokio_util::io::StreamReader;

use super::{Api, Shared, Target};
use crate::{
    caller::{self, unauthorized},
    failure::{Failure, Result},
    request::{Form, content_length},
};

/// More than a form adds to its one file.
const FORM_OVERHEAD_BYTES: u64 = 16 << 10;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct FileQuery {
    path: String,
    username: String,
    signature: String,
    signature_expiration: Option<u64>,
}

/// The sandbox's disk is the limit of an upload.
pub fn routes() -> MethodRouter<Arc<Api>> {
    get(download).post(upload).layer(DefaultBodyLimit::disable())
}

/// To envd, a relative path starts from its user's home. With no user, ours is the sandbox's default folder.
pub fn resolve(path: &str, user: &str) -> String {
    let relative = if path == "~" { "" } else { path.strip_prefix("~/").unwrap_or(path) };
    match user {
        _ if path.starts_with('/') => path.into(),
        "" if relative.is_empty() => ".".into(),
        "" => relative.trim_start_matches('/').into(),
        "root" => format!("/root/{relative}"),
        _ => format!("/home/{user}/{relative}"),
    }
}

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

pub async fn check_signature(
    State(api): Shared,
    Query(query): Query<FileQuery>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let operation = if request.method().is_safe() { "read" } else { "write" };
    let before = format!("{}:{operation}:{}:", query.path, query.username);
    let after = query.signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
    let grant = api.grants.for_signature(&query.signature, &before, &after);
    let grant = grant.ok_or_else(|| unauthorized("the signature is wrong, or its sandbox has ended"))?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    if query.signature_expiration.is_some_and(|time| time < now) {
        return Err(unauthorized("the signature has expired"));
    }
    request.extensions_mut().insert(api.daemon.with_token(&grant.secret)?.sandbox(grant.sandbox));
    Ok(next.run(request).await)
}

async fn download(
    Extension(sandbox): Target,
    Query(FileQuery { path, username, .. }): Query<FileQuery>,
) -> Result<Response> {
    let mut chunks =
        sandbox.files().user(&username).read_stream(&resolve(&path, &username), ReadOptions::default()).await?;
    // An error can still have its status.
    let first = chunks.try_next().await?;
    // Never a page, since this origin is every sandbox's.
    let headers = [(header::CONTENT_TYPE, "application/octet-stream"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(stream::iter(first.map(Ok)).chain(chunks))).into_response())
}

async fn upload(
    Extension(sandbox): Target,
    Query(FileQuery { path, username, .. }): Query<FileQuery>,
    request: Request,
) -> Result<Json<Value>> {
    if request.headers().keys().any(|name| name.as_str().starts_with("x-metadata-")) {
        return Err(Failure::unsupported("metadata on files"));
    }
    let (files, headers) = (sandbox.files().user(&username), request.headers());
    let length = content_length(headers);
    let shown = |info: FileInfo| json!({"name": base_name(&info.path), "type": "file", "path": info.path});
    if !caller::header(headers, "content-type").is_some_and(|kind| kind.starts_with("multipart/")) {
        let is_packed = caller::header(headers, "content-encoding") == Some("gzip");
        let body = StreamReader::new(request.into_body().into_data_stream().map_err(io::Error::other));
        let data: Pin<Box<dyn AsyncRead + Send>> =
            if is_packed { Box::pin(GzipDecoder::new(body)) } else { Box::pin(body) };
        return Ok(Json(json!([shown(
            files.expecting_bytes(length).write_from(&resolve(&path, &username), data, WriteOptions::default()).await?
        )])));
    }
    // With a path, the form is one file.
    let file_bytes = if path.is_empty() { 0 } else { length.saturating_sub(FORM_OVERHEAD_BYTES) };
    if path.is_empty() {
        refuse_larger_than(&sandbox, length).await?;
    }
    let (mut form, mut written) = (Form::open(request).await?, Vec::new());
    while let Some(field) = form.next_part().await? {
        if field.name() == Some("file") {
            // A URL that was signed for one path writes no other.
            let path = resolve(if path.is_empty() { field.file_name().unwrap_or_default() } else { &path }, &username);
            let data = StreamReader::new(field.map_err(io::Error::other));
            written
                .push(shown(files.expecting_bytes(file_bytes).write_from(&path, data, WriteOptions::default()).await?));
        }
    }
    if written.is_empty() {
        return Err(Failure::invalid("the form has no field `file`"));
    }
    Ok(Json(written.into()))
}

/// A form doesn't give its files' sizes, and they may replace others or go to a file system in memory.
async fn refuse_larger_than(sandbox: &Sandbox, form_bytes: u64) -> Result<()> {
    let (size, mib) = (sandbox.info().await?.size.unwrap_or_default(), form_bytes >> 20);
    if mib > u64::from(size.disk_mib) + u64::from(size.memory_mib) {
        let message = format!("the upload has {mib} MiB, and the sandbox's disk has {} MiB", size.disk_mib);
        return Err(Failure::new(StatusCode::INSUFFICIENT_STORAGE, message));
    }
    Ok(())
}
