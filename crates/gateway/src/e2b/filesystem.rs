//! envd's calls about files, apart from their contents.

use axum::{
    Extension,
    body::Body,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::Response,
};
use futures::{StreamExt, stream};
use sandtree_client::{
    ErrorReason, Files,
    proto::{FileInfo, FileKind},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Shared, Target,
    connect::{self, Messages, streaming, unary},
    files::{base_name, resolve},
    watches,
};
use crate::{
    failure::{Failure, Result, unless},
    limits::LISTED_FILES,
};

/// Any of the calls.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FilesystemRequest {
    #[serde(alias = "source")]
    pub path: String,
    destination: String,
    depth: u32,
    pub recursive: bool,
    pub include_entry: bool,
    watcher_id: String,
}

pub async fn call(
    State(api): Shared,
    Extension(sandbox): Target,
    Path(method): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let (mut messages, user) = (Messages::new(&headers, body)?, connect::user(&headers));
    let mut asked: FilesystemRequest =
        if method == "WatchDir" { messages.first().await? } else { messages.whole().await? };
    asked.path = resolve(&asked.path, &user);
    let (files, path) = (sandbox.files().user(&user), &asked.path[..]);
    let info = match &method[..] {
        "Stat" => files.stat(path).await?,
        "MakeDir" => match unless(ErrorReason::FileNotFound, files.stat_target(path).await)? {
            Some(found) if found.kind() == FileKind::Folder => {
                return Err(Failure::new(StatusCode::CONFLICT, "the folder exists"));
            }
            Some(_) => return Err(Failure::invalid(format!("{path} exists, and is no folder"))),
            None => files.make_folder(path, None).await?,
        },
        "Move" => {
            let destination = resolve(&asked.destination, &user);
            if let Some((parent, _)) =
                destination.trim_end_matches('/').rsplit_once('/').filter(|(parent, _)| !parent.is_empty())
            {
                files.stat(path).await?;
                files.make_folder(parent, None).await?;
            }
            files.rename(path, &destination).await?
        }
        "Remove" => return unless(ErrorReason::FileNotFound, files.remove_all(path).await).and(unary(json!({}))),
        "ListDir" => return unary(json!({"entries": list(&files, path, asked.depth.max(1)).await?})),
        "WatchDir" => {
            let events = watches::events(files, &asked).await.map(|events| {
                let events = events.map(|event| event.map(|event| json!({ "filesystem": event })));
                stream::iter([Ok(json!({"start": {}}))]).chain(events)
            });
            return streaming(events, Some(json!({"keepalive": {}})));
        }
        "CreateWatcher" => {
            return unary(json!({"watcherId": api.watchers.add(sandbox.id(), watches::events(files, &asked).await?)?}));
        }
        "GetWatcherEvents" | "RemoveWatcher" => {
            // The gateway holds watchers, so this is what checks the token.
            sandbox.info().await?;
            let events = api.watchers.take(sandbox.id(), &asked.watcher_id, method == "RemoveWatcher")?;
            return unary(json!({ "events": events }));
        }
        _ => return Err(Failure::unsupported(format_args!("envd's method {method}"))),
    };
    unary(json!({"entry": entry(&files, &info).await}))
}

/// Depth first, in order of name.
async fn list(files: &Files, path: &str, depth: u32) -> Result<Vec<Value>> {
    let mut pending: Vec<_> = files.list(path).await?.into_iter().rev().map(|info| (info, 1)).collect();
    let mut entries = Vec::new();
    while let Some((info, level)) = pending.pop() {
        if entries.len() + pending.len() >= LISTED_FILES {
            return Err(Failure::invalid(format!("there are over {LISTED_FILES} entries; list less deeply")));
        }
        entries.push(entry(files, &info).await);
        if info.kind() == FileKind::Folder && level < depth {
            pending.extend(files.list(&info.path).await?.into_iter().rev().map(|info| (info, level + 1)));
        }
    }
    Ok(entries)
}

/// A link has the type of what it leads to, if that exists.
pub async fn entry(files: &Files, info: &FileInfo) -> Value {
    let is_link = info.kind() == FileKind::Link;
    let target = if is_link { files.stat_target(&info.path).await.ok() } else { None };
    let kind = match target.as_ref().unwrap_or(info).kind() {
        FileKind::Folder => "FILE_TYPE_DIRECTORY",
        FileKind::Link => "FILE_TYPE_SYMLINK",
        _ => "FILE_TYPE_FILE",
    };
    let first = if is_link {
        'L'
    } else if info.kind() == FileKind::Folder {
        'd'
    } else {
        '-'
    };
    let bits = "rwxrwxrwx".char_indices().map(|(at, letter)| if info.mode & (0o400 >> at) == 0 { '-' } else { letter });
    let named = |name: &str, id: u32| if name.is_empty() { id.to_string() } else { name.into() };
    json!({
        "name": base_name(&info.path), "path": info.path, "type": kind, "size": info.size.to_string(),
        "mode": info.mode & 0o777, "permissions": String::from_iter([first].into_iter().chain(bits)),
        "owner": named(&info.owner, info.uid), "group": named(&info.group, info.gid),
        "modifiedTime": info.modify_time.unwrap_or_default().to_string(),
        "isSymlink": is_link, "symlinkTarget": is_link.then_some(&info.link_target),
    })
}
