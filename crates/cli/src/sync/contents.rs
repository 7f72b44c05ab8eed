//! Copies of files by their hash, for one round. A file is hashed as it is copied here, and only these copies are
//! sent on, so what is written is what was planned even if the file has changed again.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use sandtree_client::ReadOptions;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::{FolderPair, limits::MAX_ROUND_BYTES, tree::Side};

pub const MAX_FILE_BYTES: u64 = 1 << 30;

pub struct Contents {
    folder: PathBuf,
    bytes: std::cell::Cell<u64>,
}

pub fn hash(data: &[u8]) -> String {
    hex::encode(Sha256::digest(data))
}

impl Contents {
    pub fn new(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(&folder).with_context(|| format!("can't make {}", folder.display()))?;
        Ok(Self { folder, bytes: 0.into() })
    }

    /// Copies a file in, and gives its hash.
    pub async fn add(&self, pair: &FolderPair, side: Side, path: &str) -> Result<String> {
        let (mut copy, mut hasher) = (self.temporary()?, Sha256::new());
        let mut write = |data: &[u8]| {
            self.bytes.set(self.bytes.get() + data.len() as u64);
            ensure!(self.bytes.get() <= MAX_ROUND_BYTES, "one round moves at most 16 GiB");
            hasher.update(data);
            copy.write_all(data).with_context(|| format!("can't write in {}", self.folder.display()))
        };
        match side {
            Side::Local => {
                let (mut file, mut buffer) = (pair.root.open_file(path.as_ref())?, vec![0; 64 << 10]);
                while let count @ 1.. = file.read(&mut buffer)? {
                    write(&buffer[..count])?;
                    tokio::task::consume_budget().await;
                }
            }
            Side::Remote => {
                let mut chunks = pair.files.read_stream(&pair.remote_path(path), ReadOptions::default()).await?;
                while let Some(chunk) = chunks.try_next().await? {
                    write(&chunk)?;
                }
            }
        }
        let hash = hex::encode(hasher.finalize());
        copy.persist(self.folder.join(&hash))?;
        Ok(hash)
    }

    pub fn has(&self, hash: &str) -> bool {
        self.folder.join(hash).exists()
    }

    pub fn open(&self, hash: &str) -> io::Result<File> {
        File::open(self.folder.join(hash))
    }

    pub fn temporary(&self) -> Result<NamedTempFile> {
        NamedTempFile::new_in(&self.folder).with_context(|| format!("can't write in {}", self.folder.display()))
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}
