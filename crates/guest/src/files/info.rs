//! Describing files and listing folders.

use std::{
    collections::BinaryHeap,
    ffi::OsStr,
    fs::{self, Metadata},
    io,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::MetadataExt,
    },
    path::Path,
};

use prost::Message;
use sandtree_proto::{
    guest::v1::{Listing, file_work::List},
    v1::{FileInfo, FileKind},
};

use super::{context::FileContext, error::PathContext};
use crate::failure::Result;

const DEFAULT_PAGE_ENTRIES: usize = 1000;
const MAX_PAGE_ENTRIES: usize = 10_000;
/// Leaves room in the frame for the last output that may go with it.
const MAX_PAGE_BYTES: usize = 1 << 20;
const MAX_OWNER_BYTES: usize = 256;

pub fn stat(context: &FileContext, path: &Path, follow_links: bool) -> Result<FileInfo> {
    let metadata = if follow_links { fs::metadata(path) } else { fs::symlink_metadata(path) };
    Ok(describe(context, path, &metadata.at("look at", path)?))
}

pub fn describe(context: &FileContext, path: &Path, metadata: &Metadata) -> FileInfo {
    let kind = match metadata.file_type() {
        kind if kind.is_file() => FileKind::File,
        kind if kind.is_dir() => FileKind::Folder,
        kind if kind.is_symlink() => FileKind::Link,
        _ => FileKind::Other,
    };
    let target = if kind == FileKind::Link { fs::read_link(path).unwrap_or_default() } else { Default::default() };
    let time = |seconds, nanos| Some(prost_types::Timestamp { seconds, nanos: i32::try_from(nanos).unwrap_or(0) });
    FileInfo {
        path: path.to_string_lossy().into_owned(),
        kind: kind.into(),
        size: metadata.len(),
        mode: metadata.mode() & 0o7777,
        uid: metadata.uid(),
        gid: metadata.gid(),
        owner: owner_name(context.users.user_name(metadata.uid())),
        group: owner_name(context.users.group_name(metadata.gid())),
        modify_time: time(metadata.mtime(), metadata.mtime_nsec()),
        change_time: time(metadata.ctime(), metadata.ctime_nsec()),
        link_target: target.to_string_lossy().into_owned(),
    }
}

pub fn owner_name(name: Option<&str>) -> String {
    name.filter(|name| name.len() <= MAX_OWNER_BYTES).unwrap_or_default().to_owned()
}

/// Holds only one page of names, however large the folder.
pub fn list(context: &FileContext, folder: &Path, list: &List) -> io::Result<Listing> {
    let limit = if list.limit == 0 { DEFAULT_PAGE_ENTRIES } else { (list.limit as usize).min(MAX_PAGE_ENTRIES) };
    let mut first = BinaryHeap::new();
    let mut more = false;
    for entry in fs::read_dir(folder)? {
        context.check_stopped()?;
        let name = entry?.file_name().into_vec();
        if name[..] > list.after[..] {
            first.push(name);
        }
        if first.len() > limit {
            first.pop();
            more = true;
        }
    }
    let mut listing = Listing::default();
    let mut bytes = 0;
    for name in first.into_sorted_vec() {
        if bytes > MAX_PAGE_BYTES {
            return Ok(listing);
        }
        let path = folder.join(OsStr::from_bytes(&name));
        listing.cursor = name.into();
        let info = match fs::symlink_metadata(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            metadata => describe(context, &path, &metadata?),
        };
        bytes += info.encoded_len();
        listing.entries.push(info);
    }
    if !more {
        listing.cursor.clear();
    }
    Ok(listing)
}
