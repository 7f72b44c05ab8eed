//! Immutable files by digest: images, and the programs and kernels that snapshots need.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::Connection;
use sha2::{Digest as _, Sha256};
use xxhash_rust::xxh3::Xxh3Default;

use crate::catalog::{Sql, count, int, now};
use crate::error::Context;
use crate::files::{self, BATCH_BYTES, FileVersion, TempFile};
use crate::{Digest, Durability, Error, Result, Store, durable, limits, to_usize};

/// An image is added before the template that names it.
pub(crate) const BLOB_GRACE: Duration = Duration::from_secs(3600);
/// Blobs are linked into the jails of many users, and some are programs.
const MODE: u32 = 0o555;
/// Runs of zeros this long become holes. A finer grain would only fragment the file.
const HOLE_BYTES: usize = 64 << 10;

/// Runs `insert` with (owner, position, digest) for each blob.
pub(crate) fn link(db: &Connection, insert: &str, owner: i64, blobs: &[Digest]) -> Result<()> {
    limits::check("the number of blobs", blobs.len(), limits::BLOBS)?;
    for (position, digest) in (0_i64..).zip(blobs) {
        size_and_sum(db, digest)?;
        db.run(insert, (owner, position, digest))?;
    }
    Ok(())
}

fn size_and_sum(db: &Connection, digest: &Digest) -> Result<(u64, u64)> {
    db.one("SELECT bytes, xxh3 FROM blobs WHERE digest = ?", [digest], |row| Ok((count(row, 0)?, count(row, 1)?)))?
        .ok_or_else(|| Error::not_found("blob", digest))
}

/// Keeps a blob from collection.
pub struct BlobPin {
    store: Store,
    digest: Digest,
}

impl BlobPin {
    fn new(store: &Store, digest: Digest) -> Self {
        *store.0.blobs.pins.lock().entry(digest).or_default() += 1;
        Self { store: store.clone(), digest }
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn path(&self) -> PathBuf {
        self.store.blob_path(&self.digest)
    }
}

impl Clone for BlobPin {
    fn clone(&self) -> Self {
        Self::new(&self.store, self.digest)
    }
}

impl Drop for BlobPin {
    fn drop(&mut self) {
        let mut pins = self.store.0.blobs.pins.lock();
        match pins.get_mut(&self.digest) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(pins.remove(&self.digest)),
        }
    }
}

impl std::fmt::Debug for BlobPin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("BlobPin").field(&self.digest).finish()
    }
}

/// Takes a blob in pieces of any size. Dropping it leaves nothing.
pub struct BlobWriter {
    store: Store,
    file: TempFile,
    waiting: Vec<u8>,
    written: u64,
    sha256: Sha256,
    xxh3: Box<Xxh3Default>,
}

/// A blob that is complete, but not yet in the store.
pub(crate) struct StagedBlob {
    file: TempFile,
    pub digest: Digest,
    bytes: u64,
    xxh3: u64,
}

impl BlobWriter {
    /// As [`Write::write_all`], with the store's errors.
    pub fn append(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(BATCH_BYTES - self.waiting.len()));
            self.waiting.extend_from_slice(now);
            bytes = later;
            if self.waiting.len() == BATCH_BYTES {
                self.write_waiting()?;
            }
        }
        Ok(())
    }

    fn write_waiting(&mut self) -> Result<()> {
        self.file.write_sparse(&self.waiting, self.written, HOLE_BYTES)?;
        self.sha256.update(&self.waiting);
        self.xxh3.update(&self.waiting);
        self.written += self.waiting.len() as u64;
        self.waiting.clear();
        Ok(())
    }

    /// Adds the blob, durably. Fails with [`Error::Invalid`] if its digest is not the expected one.
    pub fn commit(self, expected: Option<&Digest>) -> Result<BlobPin> {
        let store = self.store.clone();
        let staged = self.stage(expected)?;
        let pin = BlobPin::new(&store, staged.digest);
        store.with_blobs(vec![staged], |record| store.0.catalog.write(Durability::Synced, record))?;
        Ok(pin)
    }

    pub(crate) fn stage(mut self, expected: Option<&Digest>) -> Result<StagedBlob> {
        self.write_waiting()?;
        let digest = Digest(self.sha256.finalize().into());
        if let Some(expected) = expected.filter(|expected| **expected != digest) {
            return Err(Error::Invalid(format!("the blob's digest is {digest}, but {expected} was expected")));
        }
        self.file.set_len(self.written)?;
        self.file.set_mode(MODE)?;
        self.file.seal()?;
        self.file.sync()?;
        // A program can't be run while any process has it open for writing.
        self.file.file = File::open(&self.file.path).at("open", &self.file.path)?;
        Ok(StagedBlob { file: self.file, digest, bytes: self.written, xxh3: self.xxh3.digest() })
    }
}

impl Write for BlobWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map(|()| bytes.len()).map_err(|error| match error {
            Error::NoSpace(_) => io::Error::new(io::ErrorKind::StorageFull, error),
            _ => io::Error::other(error),
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Store {
    pub fn blob_writer(&self) -> Result<BlobWriter> {
        Ok(BlobWriter {
            store: self.clone(),
            file: self.0.layout.temp_file()?,
            waiting: Vec::new(),
            written: 0,
            sha256: Sha256::new(),
            xxh3: Box::default(),
        })
    }

    /// Copies a file in. To skip the work for a known digest, try [`Self::pin_blob`] first.
    pub fn add_blob_file(&self, path: &Path) -> Result<BlobPin> {
        let mut file = File::open(path).at("open", path)?;
        let mut writer = self.blob_writer()?;
        writer.waiting.reserve(BATCH_BYTES);
        while (&mut file).take(BATCH_BYTES as u64).read_to_end(&mut writer.waiting).at("read", path)? > 0 {
            writer.write_waiting()?;
        }
        writer.commit(None)
    }

    pub fn pin_blob(&self, digest: &Digest) -> Result<BlobPin> {
        // Collection holds the pins' lock while it removes rows, so a row that is seen after pinning stays.
        let pin = BlobPin::new(self, *digest);
        self.blob_size(digest).map(|_| pin)
    }

    /// Where the blob is, if the store has it. Hard-link it; never change its mode or owner.
    pub fn blob_path(&self, digest: &Digest) -> PathBuf {
        self.0.layout.blob(digest)
    }

    pub fn blob_size(&self, digest: &Digest) -> Result<u64> {
        Ok(self.0.catalog.read(|db| size_and_sum(db, digest))?.0)
    }

    /// Reads the whole blob, unless this process has done so and the file is unchanged. Adding a damaged blob again
    /// repairs it.
    pub fn verify_blob(&self, digest: &Digest) -> Result<()> {
        let known = self.0.blobs.verified.lock().get(digest).copied();
        if known.is_some()
            && known == File::open(self.blob_path(digest)).ok().and_then(|file| FileVersion::of(&file).ok())
        {
            return Ok(());
        }
        self.read_blob(digest, |_| Ok(()))
    }

    /// Verifies an image's parts, and gives the file that a VM is to read: a single part itself, or else a table and
    /// then each part. The parts must be held meanwhile. Hard-link it; never change its mode or owner.
    pub fn image_drive(&self, parts: &[Digest]) -> Result<PathBuf> {
        limits::check("the number of an image's parts", parts.len(), limits::IMAGE_PARTS)?;
        parts.iter().try_for_each(|part| self.verify_blob(part))?;
        if let [only] = parts {
            return Ok(self.blob_path(only));
        }
        self.0.drives.path(&self.0.layout, parts)
    }

    /// Passes the whole blob to `visit`, then fails if it was damaged.
    pub(crate) fn read_blob(&self, digest: &Digest, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let (bytes, expected) = self.0.catalog.read(|db| size_and_sum(db, digest))?;
        let path = self.blob_path(digest);
        let file = files::open_stored(&path)?;
        let version = FileVersion::of(&file)?;
        // SHA-256 vouched for the content once. Against accidents xxh3 is as good, and many times faster.
        let mut sum = Xxh3Default::new();
        let mut buffer = vec![0; to_usize(bytes).min(BATCH_BYTES)];
        for offset in (0..bytes).step_by(BATCH_BYTES) {
            let part = &mut buffer[..to_usize(bytes - offset).min(BATCH_BYTES)];
            files::read_stored(&file, part, offset, &path)?;
            sum.update(part);
            visit(part)?;
        }
        if version.len != bytes || sum.digest() != expected {
            self.0.blobs.verified.lock().remove(digest);
            return Err(Error::Damaged(format!("blob {digest} fails its checksum")));
        }
        self.0.blobs.verified.lock().insert(*digest, version);
        Ok(())
    }

    /// Puts the blobs' files in place and calls `commit`, which must run its argument in a synced transaction. If that
    /// fails, the new files go again.
    pub(crate) fn with_blobs<T>(
        &self,
        staged: Vec<StagedBlob>,
        commit: impl FnOnce(&dyn Fn(&Connection) -> Result<()>) -> Result<T>,
    ) -> Result<T> {
        if staged.is_empty() {
            return commit(&|_| Ok(()));
        }
        let _changing = self.0.blobs.changing.lock();
        let rows: Vec<_> = staged.iter().map(|blob| (blob.digest, int(blob.bytes), blob.xxh3.cast_signed())).collect();
        let mut added = Vec::new();
        for mut blob in staged {
            // An intact file stays, since running VMs share its page cache.
            match self.verify_blob(&blob.digest) {
                Ok(()) => {}
                Err(Error::NotFound { .. }) => {
                    blob.file.rename(self.blob_path(&blob.digest))?;
                    added.push((blob.digest, FileVersion::of(&blob.file.file)?, blob.file));
                }
                Err(_) => {
                    blob.file.rename(self.blob_path(&blob.digest))?;
                    blob.file.keep();
                }
            }
        }
        durable::sync_folder(&self.0.layout.blobs)?;
        let sql = "INSERT INTO blobs VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET added = excluded.added";
        let result = commit(&|db| rows.iter().try_for_each(|row| db.run(sql, (row.0, row.1, row.2, now())).map(drop)));
        for (digest, version, file) in added {
            if result.is_ok() {
                self.0.blobs.verified.lock().insert(digest, version);
            }
            if crate::catalog::may_have_committed(&result) {
                file.keep();
            }
        }
        result
    }
}
