//! The archives that a build copies from. Each is a temporary file, which goes when nothing holds it.

use std::{collections::HashMap, fs, io, os::unix::fs::DirBuilderExt, path::PathBuf};

use axum::{
    body::Body,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
};
use futures::StreamExt;
use parking_lot::Mutex;
use tempfile::{NamedTempFile, TempDir, TempPath};
use tokio::{io::AsyncWriteExt, time::Instant};

use super::Shared;
use crate::{
    failure::{Failure, Result},
    limits::{BUILD_TIME, UPLOAD_BYTES},
    request::content_length,
};

/// What an upload counts for at least, which bounds their number.
const MIN_BYTES: u64 = 1 << 20;

struct Upload {
    tenant: String,
    hash: String,
    asked: Instant,
    bytes: u64,
    begun: bool,
    is_complete: bool,
    /// From its first byte, so that forgetting a stalled upload removes it.
    file: Option<TempPath>,
}

pub struct Uploads {
    folder: PathBuf,
    /// By the ticket in their URL.
    all: Mutex<HashMap<String, Upload>>,
}

/// One build's uploads, in a folder. They count against their tenant until this is dropped.
pub struct BuildContext<'a> {
    uploads: &'a Uploads,
    folder: TempDir,
    tickets: Vec<String>,
    /// The name of a file for each hash.
    archives: HashMap<String, String>,
}

impl BuildContext<'_> {
    pub fn folder(&self) -> &std::path::Path {
        self.folder.path()
    }

    /// The name in the folder of the upload with this hash.
    pub fn archive(&self, hash: &str) -> Option<&str> {
        self.archives.get(hash).map(String::as_str)
    }
}

impl Drop for BuildContext<'_> {
    fn drop(&mut self) {
        self.tickets.iter().for_each(|ticket| self.uploads.release(ticket));
    }
}

impl Uploads {
    /// Makes a folder of its own in `parent`, without what an earlier process left there.
    pub fn open(parent: PathBuf) -> io::Result<Self> {
        let folder = parent.join("e2b-uploads");
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::DirBuilder::new().mode(0o700).create(&folder)?;
        Ok(Self { folder, all: Mutex::default() })
    }

    /// A ticket for one upload.
    pub fn expect(&self, tenant: &str, hash: &str) -> Result<String> {
        let ticket = crate::new_id("upload");
        let upload = Upload {
            tenant: tenant.into(),
            hash: hash.into(),
            asked: Instant::now(),
            bytes: 0,
            begun: false,
            is_complete: false,
            file: None,
        };
        self.all.lock().insert(ticket.clone(), upload);
        self.grow(&ticket, MIN_BYTES).map(|()| ticket)
    }

    fn grow(&self, ticket: &str, bytes: u64) -> Result<()> {
        let mut all = self.all.lock();
        all.retain(|_, upload| upload.asked.elapsed() < BUILD_TIME);
        let upload = all.get_mut(ticket).ok_or_else(unknown)?;
        upload.bytes = upload.bytes.max(bytes);
        let tenant = upload.tenant.clone();
        if all.values().filter(|upload| upload.tenant == tenant).map(|upload| upload.bytes).sum::<u64>() > UPLOAD_BYTES
        {
            all.remove(ticket);
            return Err(Failure::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("a tenant's builds can upload {UPLOAD_BYTES} bytes"),
            ));
        }
        Ok(())
    }

    /// Takes one of the tenant's uploads for each hash that has one.
    pub fn take_for_build<'a>(&self, tenant: &str, hashes: impl Iterator<Item = &'a str>) -> Result<BuildContext<'_>> {
        let folder = TempDir::new_in(&self.folder)?;
        let mut context = BuildContext { uploads: self, folder, tickets: Vec::new(), archives: HashMap::new() };
        for hash in hashes {
            let Some((ticket, file)) = self.take(tenant, hash) else { continue };
            context.tickets.push(ticket.clone());
            file.persist(context.folder().join(&ticket)).map_err(io::Error::from)?;
            context.archives.insert(hash.into(), ticket);
        }
        Ok(context)
    }

    /// With its ticket.
    fn take(&self, tenant: &str, hash: &str) -> Option<(String, TempPath)> {
        let mut all = self.all.lock();
        let mut own =
            all.iter_mut().filter(|(_, upload)| upload.tenant == tenant && upload.hash == hash && upload.is_complete);
        own.find_map(|(ticket, upload)| Some((ticket.clone(), upload.file.take()?)))
    }

    pub fn erase(&self, is_deleted: impl Fn(&str) -> bool) {
        self.all.lock().retain(|_, upload| !is_deleted(&upload.tenant));
    }

    fn release(&self, ticket: &str) {
        self.all.lock().remove(ticket);
    }

    async fn store(&self, ticket: &str, expected_bytes: u64, body: Body) -> Result<()> {
        self.grow(ticket, expected_bytes.min(UPLOAD_BYTES + 1))?;
        let (file, path) = NamedTempFile::new_in(&self.folder)?.into_parts();
        self.all.lock().get_mut(ticket).ok_or_else(unknown)?.file = Some(path);
        let (mut file, mut body, mut bytes) = (tokio::fs::File::from(file), body.into_data_stream(), 0);
        while let Some(data) = tokio::time::timeout(BUILD_TIME, body.next()).await.map_err(|_| unknown())? {
            let data = data.map_err(Failure::invalid)?;
            bytes += data.len() as u64;
            self.grow(ticket, bytes)?;
            file.write_all(&data).await?;
        }
        file.flush().await?;
        self.all.lock().get_mut(ticket).ok_or_else(unknown)?.is_complete = true;
        Ok(())
    }
}

fn unknown() -> Failure {
    Failure::not_found("this upload's URL has been used, or has expired")
}

pub async fn receive(State(api): Shared, Path(ticket): Path<String>, headers: HeaderMap, body: Body) -> Result<()> {
    let was_begun = api.uploads.all.lock().get_mut(&ticket).map(|upload| std::mem::replace(&mut upload.begun, true));
    if was_begun != Some(false) {
        return Err(unknown());
    }
    api.uploads.store(&ticket, content_length(&headers), body).await.inspect_err(|_| api.uploads.release(&ticket))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_upload_is_its_tenants_alone_and_counts_until_it_is_released() {
        let folder = tempfile::tempdir().unwrap();
        let uploads = Uploads::open(folder.path().into()).unwrap();
        let ticket = uploads.expect("a", "hash").unwrap();
        uploads.store(&ticket, 0, "data".into()).await.unwrap();
        let take = |tenant| uploads.take_for_build(tenant, ["hash"].into_iter()).unwrap();
        assert!(take("b").archive("hash").is_none());
        let context = take("a");
        assert_eq!(context.folder().join(context.archive("hash").unwrap()).metadata().unwrap().len(), 4);
        uploads.grow(&ticket, UPLOAD_BYTES).unwrap();
        assert!(uploads.expect("a", "more").is_err() && uploads.expect("b", "more").is_ok());
        drop(context);
        assert_eq!(uploads.folder.read_dir().unwrap().count(), 0);
        let ticket = uploads.expect("a", "more").unwrap();
        assert_eq!(uploads.store(&ticket, 100 << 30, "its start".into()).await.unwrap_err().status, 413);
    }

    #[tokio::test]
    async fn a_stalled_upload_is_of_no_use_to_a_build_and_is_erased_with_its_tenant() {
        let folder = tempfile::tempdir().unwrap();
        let uploads = Uploads::open(folder.path().into()).unwrap();
        let [own, other] = ["a", "b"].map(|tenant| uploads.expect(tenant, "hash").unwrap());
        uploads.store(&other, 0, "data".into()).await.unwrap();
        let body = Body::from_stream(futures::stream::pending::<io::Result<&str>>());
        let mut stalled = std::pin::pin!(uploads.store(&own, 0, body));
        assert!(futures::poll!(&mut stalled).is_pending() && uploads.take("a", "hash").is_none());
        assert_eq!(uploads.folder.read_dir().unwrap().count(), 2);
        uploads.erase(|tenant| tenant == "a");
        assert_eq!(uploads.folder.read_dir().unwrap().count(), 1);
        assert!(uploads.take("b", "hash").is_some());
    }
}
