//! The archives that a build copies from. Each is a file with no name, which goes when nothing holds it.

use std::{collections::HashMap, path::PathBuf};

use axum::{
    body::Body,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
};
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::{io::AsyncWriteExt, time::Instant};

use super::Shared;
use crate::{
    failure::{Failure, Result},
    limits::{BUILD_TIME, UPLOAD_BYTES},
    request::content_length,
};

/// What an upload counts for at least, which bounds their number.
const LEAST_BYTES: u64 = 1 << 20;

struct Upload {
    tenant: String,
    hash: String,
    asked: Instant,
    bytes: u64,
    begun: bool,
    file: Option<std::fs::File>,
}

pub struct Uploads {
    folder: PathBuf,
    /// By the ticket in their URL.
    all: Mutex<HashMap<String, Upload>>,
}

impl Uploads {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, all: Mutex::default() }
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
            file: None,
        };
        self.all.lock().insert(ticket.clone(), upload);
        self.grow(&ticket, LEAST_BYTES).map(|()| ticket)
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

    /// One of the tenant's with that hash, and its ticket. It counts against the tenant until it is released.
    pub fn claim(&self, tenant: &str, hash: &str) -> Option<(String, std::fs::File)> {
        let mut all = self.all.lock();
        let mut own = all.iter_mut().filter(|(_, upload)| upload.tenant == tenant && upload.hash == hash);
        own.find_map(|(ticket, upload)| Some((ticket.clone(), upload.file.take()?)))
    }

    pub fn release(&self, ticket: &str) {
        self.all.lock().remove(ticket);
    }

    async fn store(&self, ticket: &str, expected_bytes: u64, body: Body) -> Result<()> {
        self.grow(ticket, expected_bytes.min(UPLOAD_BYTES + 1))?;
        let (mut file, mut body, mut bytes) =
            (tokio::fs::File::from(tempfile::tempfile_in(&self.folder)?), body.into_data_stream(), 0);
        while let Some(data) = tokio::time::timeout(BUILD_TIME, body.next()).await.map_err(|_| unknown())? {
            let data = data.map_err(Failure::invalid)?;
            bytes += data.len() as u64;
            self.grow(ticket, bytes)?;
            file.write_all(&data).await?;
        }
        file.flush().await?;
        let file = file.into_std().await;
        self.all.lock().get_mut(ticket).ok_or_else(unknown)?.file = Some(file);
        Ok(())
    }
}

fn unknown() -> Failure {
    Failure::not_found("this upload's URL has been used, or has expired")
}

pub async fn receive(State(face): Shared, Path(ticket): Path<String>, headers: HeaderMap, body: Body) -> Result<()> {
    let was_begun = face.uploads.all.lock().get_mut(&ticket).map(|upload| std::mem::replace(&mut upload.begun, true));
    if was_begun != Some(false) {
        return Err(unknown());
    }
    face.uploads.store(&ticket, content_length(&headers), body).await.inspect_err(|_| face.uploads.release(&ticket))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_upload_is_its_tenants_alone_and_counts_until_it_is_released() {
        let folder = tempfile::tempdir().unwrap();
        let uploads = Uploads::new(folder.path().into());
        let ticket = uploads.expect("a", "hash").unwrap();
        uploads.store(&ticket, 0, "data".into()).await.unwrap();
        assert!(uploads.claim("b", "hash").is_none());
        assert_eq!(uploads.claim("a", "hash").unwrap().1.metadata().unwrap().len(), 4);
        uploads.grow(&ticket, UPLOAD_BYTES).unwrap();
        assert!(uploads.expect("a", "more").is_err() && uploads.expect("b", "more").is_ok());
        uploads.release(&ticket);
        let ticket = uploads.expect("a", "more").unwrap();
        assert_eq!(uploads.store(&ticket, 100 << 30, "its start".into()).await.unwrap_err().status, 413);
    }
}
