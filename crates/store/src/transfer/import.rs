//! Reads an export. It is hostile input: every size in it is checked before it is used.

use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::time::SystemTime;

use xxhash_rust::xxh3::Xxh3Default;

use super::{MAGIC, MANIFEST_BYTES, Manifest, NEWEST_FORMAT, WINDOW_LOG, preamble};
use crate::artifacts::{self, Artifacts};
use crate::blobs::StagedBlob;
use crate::draft::{StagedSnapshot, check_size};
use crate::error::Context;
use crate::files::{BATCH_BYTES, BATCH_PAGES, TempFile};
use crate::layer::LayerWriter;
use crate::node::Index;
use crate::pack::Packer;
use crate::records::snapshots::{SnapshotAttributes, check_labels};
use crate::{Digest, Error, Labels, Name, PAGE, PAGE_SIZE, Pin, Request, Result, Snapshot, SnapshotId, Store};
use crate::{Tenant, limits, records, to_usize};

const SPACE_CHECK_BYTES: u64 = 16 << 20;
const READING: &str = "read the export";

#[derive(Clone, Copy, Debug)]
pub struct ImportOptions {
    /// Skips the memory and the artifacts, which leaves a snapshot that can only be booted cold.
    pub files_only: bool,
    /// The most that the export may hold, compressed or not. Holes and zero pages of memory and disk don't count.
    pub max_bytes: u64,
    /// Fails with [`Error::NoSpace`] when less than this is free.
    pub reserve_bytes: u64,
}

/// An export that has been read and verified, but is not yet in the store. Dropping it leaves nothing.
///
/// The public fields come from the export, so they are hostile too: check or replace them before committing.
pub struct Import {
    /// Who is to own the snapshot, and the blobs that it carries. This alone is not from the export.
    pub tenant: Tenant,
    pub name: Option<Name>,
    pub labels: Labels,
    pub meta: String,
    /// What the new snapshot will name: at first, just the blobs that the export carries. A carried blob that is taken
    /// out of this list is dropped, and any other that is put in must be in the store.
    pub blobs: Vec<Digest>,
    pub expires: Option<SystemTime>,
    /// Recorded in the same transaction.
    pub request: Option<Request>,
    id: SnapshotId,
    store: Store,
    named_blobs: Vec<Digest>,
    staged: Vec<StagedBlob>,
    layer: LayerWriter,
    memory: Index,
    artifacts: Artifacts,
    disk: TempFile,
    bytes: u64,
}

impl Import {
    /// The id that the snapshot will have. It is always a new one.
    pub fn id(&self) -> &SnapshotId {
        &self.id
    }

    /// All blobs that the exported snapshot named, carried or not.
    pub fn named_blobs(&self) -> &[Digest] {
        &self.named_blobs
    }

    /// 0 if there are only files.
    pub fn memory_len(&self) -> u64 {
        self.memory.bytes
    }

    /// About what it would add to its tenant's stored bytes.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn disk_len(&self) -> Result<u64> {
        Ok(self.disk.file.metadata().at("look at", &self.disk.path)?.len())
    }

    /// Adds the snapshot, as the root of a new tree, together with its blobs. It is durable when this returns.
    pub fn commit(self) -> Result<(Snapshot, Pin)> {
        let Self { id, tenant, name, labels, meta, blobs, expires, mut staged, store, .. } = self;
        staged.retain(|blob| blobs.contains(&blob.digest));
        let images: Vec<_> = staged.iter().map(|blob| blob.digest).collect();
        let attributes =
            SnapshotAttributes { id, tenant, name, labels, sandbox: None, implicit: false, expires, blobs, meta };
        let snapshot = StagedSnapshot {
            layer: self.layer,
            memory: self.memory,
            artifacts: artifacts::Encoded::new(&self.artifacts)?,
            disk: self.disk,
            disk_extents: None,
            parent: None,
        };
        let record = |db: &_| {
            images.iter().try_for_each(|image| records::tenants::add_image(db, &attributes.tenant, image))?;
            self.request.iter().try_for_each(|request| records::requests::put(db, request))
        };
        let pin = store.with_blobs(staged, |add_blobs| store.publish(snapshot, &attributes, add_blobs, record))?;
        Ok((pin.snapshot().clone(), pin))
    }
}

impl Store {
    /// Reads `source` to its end. A cut or altered export fails with [`Error::Damaged`], or with [`Error::Invalid`] if
    /// the alteration first shows as a broken limit.
    pub fn import(&self, source: impl Read, options: ImportOptions) -> Result<Import> {
        self.import_within(source, options, u64::MAX)
    }

    /// As [`Self::import`], but stops with [`Error::OverQuota`] as soon as [`Import::bytes`] would pass `room_bytes`.
    pub fn import_within(&self, source: impl Read, options: ImportOptions, room_bytes: u64) -> Result<Import> {
        self.check_space(options.reserve_bytes)?;
        let mut body = Body::open(self, source, options)?;
        let manifest = body.manifest()?;
        let mut artifacts =
            artifacts::Encoded { format: body.format, bytes: body.bytes(manifest.state_bytes)? }.decode()?;
        let mut buffer = vec![0; BATCH_BYTES];

        let mut layer = LayerWriter::create(&self.0.layout, self.next_seq(), 0)?;
        let mut memory = Index::zeros(0);
        if options.files_only {
            artifacts.clear();
            body.runs(manifest.memory_bytes, |body, run| body.fill(pages_of(&mut buffer, &run)))?;
            (body.skipped, body.room_bytes) = (body.read, room_bytes);
        } else {
            body.room_bytes = room_bytes;
            let mut packer = Packer::new(&self.0.layers, Index::zeros(manifest.memory_bytes));
            body.runs(manifest.memory_bytes, |body, run| packer.add(run, &mut layer, |_, pages| body.fill(pages)))?;
            memory = packer.finish(&mut layer)?.0;
        }

        let disk = self.0.layout.temp_file()?;
        disk.set_len(manifest.disk_bytes)?;
        body.runs(manifest.disk_bytes, |body, run| {
            let pages = pages_of(&mut buffer, &run);
            body.fill(pages)?;
            disk.write_at(pages, run.start * PAGE)
        })?;

        let mut staged = Vec::new();
        for blob in &manifest.carried {
            let mut writer = self.blob_writer()?;
            for offset in (0..blob.bytes).step_by(BATCH_BYTES) {
                let part = &mut buffer[..to_usize(blob.bytes - offset).min(BATCH_BYTES)];
                body.fill(part)?;
                writer.append(part)?;
            }
            staged.push(writer.stage(None)?);
            if staged.last().is_some_and(|staged| staged.digest != blob.digest) {
                return Err(damaged("holds a blob that doesn't match its digest"));
            }
        }
        let bytes = body.read - body.skipped;
        body.finish()?;
        Ok(Import {
            tenant: Tenant::default(),
            name: manifest.name,
            labels: manifest.labels,
            meta: manifest.meta,
            blobs: manifest.carried.iter().map(|blob| blob.digest).collect(),
            expires: None,
            request: None,
            id: SnapshotId::random(),
            store: self.clone(),
            named_blobs: manifest.blobs,
            staged,
            layer,
            memory,
            artifacts,
            disk,
            bytes,
        })
    }
}

fn pages_of<'a>(buffer: &'a mut [u8], run: &Range<u64>) -> &'a mut [u8] {
    &mut buffer[..to_usize(run.end - run.start) * PAGE_SIZE]
}

fn damaged(what: &str) -> Error {
    Error::Damaged(format!("the export {what}"))
}

fn too_large(limit: u64) -> Error {
    Error::Invalid(format!("the export is larger than the limit of {limit} bytes"))
}

/// The compressed stream. It sums what the decoder consumes, so that even a change that decodes the same is noticed.
struct Source<R> {
    reader: BufReader<io::Take<R>>,
    sum: Xxh3Default,
    max_bytes: u64,
    failed: bool,
}

impl<R: Read> Source<R> {
    /// Tells a failure of the source from bad content.
    fn explain(&self, error: io::Error) -> Error {
        match error.kind() {
            _ if self.failed => Error::io(READING.into(), error),
            _ if self.reader.get_ref().limit() == 0 => too_large(self.max_bytes),
            io::ErrorKind::UnexpectedEof => damaged("is cut short"),
            _ => damaged(&format!("can't be decompressed: {error}")),
        }
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).map_err(|error| self.explain(error))?;
        Ok(bytes)
    }
}

impl<R: Read> BufRead for Source<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.reader.fill_buf().inspect_err(|error| self.failed |= error.kind() != io::ErrorKind::Interrupted)
    }

    fn consume(&mut self, count: usize) {
        self.sum.update(&self.reader.buffer()[..count]);
        self.reader.consume(count);
    }
}

impl<R: Read> Read for Source<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

/// The decompressed stream.
struct Body<'a, R: Read> {
    store: &'a Store,
    decoder: zstd::Decoder<'static, Source<R>>,
    format: u32,
    options: ImportOptions,
    read: u64,
    /// The part of `read` that is not stored.
    skipped: u64,
    room_bytes: u64,
}

impl<'a, R: Read> Body<'a, R> {
    fn open(store: &'a Store, source: R, options: ImportOptions) -> Result<Self> {
        let reader = BufReader::with_capacity(256 << 10, source.take(options.max_bytes.saturating_add(1)));
        let mut source = Source { reader, sum: Xxh3Default::new(), max_bytes: options.max_bytes, failed: false };
        if source.array()? != MAGIC {
            return Err(Error::Invalid("this is not a Sandtree export".into()));
        }
        let version = u64::from_le_bytes(source.array()?);
        if version == 0 || !preamble(version).ends_with(&source.array::<8>()?) {
            return Err(damaged("has a bad header"));
        }
        let format = u32::try_from(version).unwrap_or(u32::MAX);
        if format > NEWEST_FORMAT {
            return Err(Error::NewerFormat { what: "the export".into(), found: format, known: NEWEST_FORMAT });
        }
        let mut decoder = zstd::Decoder::with_buffer(source).doing(READING)?.single_frame();
        decoder.window_log_max(WINDOW_LOG).doing(READING)?;
        Ok(Self { store, decoder, format, options, read: 0, skipped: 0, room_bytes: u64::MAX })
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        let before = self.read;
        self.read += buffer.len() as u64;
        if self.read > self.options.max_bytes {
            return Err(too_large(self.options.max_bytes));
        }
        if self.read - self.skipped > self.room_bytes {
            return Err(Error::OverQuota { room_bytes: self.room_bytes });
        }
        if before / SPACE_CHECK_BYTES != self.read / SPACE_CHECK_BYTES {
            self.store.check_space(self.options.reserve_bytes)?;
        }
        self.decoder.read_exact(buffer).map_err(|error| self.decoder.get_ref().explain(error))
    }

    fn word(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    /// `count` must have been checked.
    fn bytes(&mut self, count: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; to_usize(count)];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn manifest(&mut self) -> Result<Manifest> {
        let size = self.word()?;
        limits::check("the size of the export's manifest", size, MANIFEST_BYTES)?;
        // The parser's message may quote the input at any length, so only the place is passed on.
        let manifest: Manifest = serde_json::from_slice(&self.bytes(size)?)
            .map_err(|error| damaged(&format!("has a bad manifest, at column {}", error.column())))?;
        limits::check_meta(&manifest.meta)?;
        check_labels(&manifest.labels)?;
        limits::check("the size of the VM state", manifest.state_bytes, limits::STATE_BYTES as u64)?;
        limits::check("the number of blobs", manifest.blobs.len().max(manifest.carried.len()), limits::BLOBS)?;
        check_size("disk", manifest.disk_bytes, limits::DISK_BYTES)?;
        if manifest.memory_bytes != 0 {
            check_size("memory", manifest.memory_bytes, limits::MEMORY_BYTES)?;
        }
        let digests: std::collections::HashSet<_> = manifest.carried.iter().map(|blob| blob.digest).collect();
        if digests.len() != manifest.carried.len() {
            return Err(damaged("carries a blob twice"));
        }
        Ok(manifest)
    }

    /// Calls `take` to read each run of pages of something that has `bytes` in all.
    fn runs(&mut self, bytes: u64, mut take: impl FnMut(&mut Self, Range<u64>) -> Result<()>) -> Result<()> {
        let mut end = 0;
        while let count @ 1.. = self.word()? {
            let first = self.word()?;
            if count > BATCH_PAGES as u64 || first < end || first.saturating_add(count) > bytes / PAGE {
                return Err(damaged("has pages that are out of order or out of range"));
            }
            end = first + count;
            take(self, first..end)?;
        }
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        match self.decoder.read_exact(&mut [0]) {
            Ok(()) => return Err(damaged("holds more than its manifest says")),
            // If the frame is cut rather than ended, the checksum will be missing.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            Err(error) => return Err(self.decoder.get_ref().explain(error)),
        }
        let mut source = self.decoder.finish();
        if source.sum.digest128().to_le_bytes() != source.array()? {
            return Err(damaged("fails its checksum"));
        }
        match source.array::<1>() {
            Ok(_) => Err(damaged("goes on after its end")),
            Err(Error::Damaged(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }
}
