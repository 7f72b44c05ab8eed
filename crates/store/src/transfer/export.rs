use std::io::{self, Write};

use xxhash_rust::xxh3::Xxh3Default;

use super::{CarriedBlob, Manifest, preamble};
use crate::artifacts;
use crate::error::Context;
use crate::files::{self, BATCH_BYTES, BATCH_PAGES};
use crate::node::{Entry, Index, checksum};
use crate::{Digest, Error, PAGE, PAGE_SIZE, Pin, Result};

/// The fastest ordinary level: memory images gain little from more.
const LEVEL: i32 = 1;
const WRITING: &str = "write the export";

struct ChecksumWriter<W> {
    out: W,
    sum: Xxh3Default,
}

impl<W: Write> Write for ChecksumWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out.write(bytes).inspect(|written| self.sum.update(&bytes[..*written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// Wraps what `body` writes in the preamble, the compression and the checksum.
pub(super) fn write_envelope(
    out: impl Write,
    format: u32,
    body: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let mut out = ChecksumWriter { out, sum: Xxh3Default::new() };
    out.write_all(&preamble(format.into())).doing(WRITING)?;
    let mut encoder = zstd::Encoder::new(out, LEVEL).doing(WRITING)?;
    body(&mut encoder)?;
    let ChecksumWriter { mut out, sum } = encoder.finish().doing(WRITING)?;
    out.write_all(&sum.digest128().to_le_bytes()).and_then(|()| out.flush()).doing(WRITING)
}

impl Pin {
    /// Writes the snapshot, whole and verified, with `meta` in place of its own, and those of its blobs that are in
    /// `blobs`. After a failure, what was written is no export that anyone would import.
    pub fn export(&self, out: impl Write, meta: String, blobs: &[Digest]) -> Result<()> {
        let (store, record, snapshot) = (self.store(), self.record(), self.snapshot());
        let mut carried: Vec<CarriedBlob> = Vec::new();
        for digest in blobs {
            if !snapshot.blobs.contains(digest) {
                return Err(Error::Invalid(format!("{} doesn't name blob {digest}", snapshot.id)));
            }
            if carried.iter().all(|blob| blob.digest != *digest) {
                carried.push(CarriedBlob { digest: *digest, bytes: store.blob_size(digest)? });
            }
        }
        let artifacts::Encoded { format, bytes: state } = artifacts::Encoded::new(&self.artifacts()?)?;
        let manifest = Manifest {
            name: snapshot.name.clone(),
            labels: snapshot.labels.clone(),
            meta,
            state_bytes: state.len() as u64,
            memory_bytes: record.memory.bytes,
            disk_bytes: record.disk.bytes,
            blobs: snapshot.blobs.clone(),
            carried,
        };
        let json = serde_json::to_vec(&manifest).doing(WRITING)?;
        let path = self.disk_path();
        let disk = files::open_stored(&path)?;
        write_envelope(out, format, |out| {
            out.write_all(&[&(json.len() as u64).to_le_bytes(), &json[..], &state].concat()).doing(WRITING)?;
            self.write_runs(out, record.memory, |_, entries, pages| store.0.layers.read(entries, pages))?;
            self.write_runs(out, record.disk, |first, entries, pages| {
                files::read_stored(&disk, pages, first * PAGE, &path)?;
                if pages.chunks(PAGE_SIZE).zip(entries).any(|(page, entry)| checksum(page) != entry.sum) {
                    return Err(Error::Damaged(format!("{} fails its checksum", path.display())));
                }
                Ok(())
            })?;
            let mut copy = |bytes: &[u8]| out.write_all(bytes).doing(WRITING);
            manifest.carried.iter().try_for_each(|blob| store.read_blob(&blob.digest, &mut copy))
        })
    }

    fn write_runs(
        &self,
        out: &mut dyn Write,
        index: Index,
        read: impl Fn(u64, &[Entry], &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut buffer = vec![0; BATCH_BYTES];
        index.for_each_run(&self.store().0.layers, BATCH_PAGES, |first, entries| {
            let pages = &mut buffer[..entries.len() * PAGE_SIZE];
            read(first, entries, pages)?;
            let head = [entries.len() as u64, first].map(u64::to_le_bytes);
            out.write_all(head.as_flattened()).and_then(|()| out.write_all(pages)).doing(WRITING)
        })?;
        out.write_all(&0_u64.to_le_bytes()).doing(WRITING)
    }
}
