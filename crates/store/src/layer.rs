//! The layer file: a header, pages, index nodes, then either the artifacts or, once rewritten, a map of the slots left.

use std::fs::File;
use std::io::IoSliceMut;
use std::path::PathBuf;

use crate::artifacts::{self, Artifacts};
use crate::error::Context;
use crate::files::{self, BATCH_BYTES, Layout, TempFile};
use crate::node::{Entry, Index, NODE_BYTES, checksum};
use crate::{Error, PAGE, PAGE_SIZE, Result, to_usize};

const MAGIC: [u8; 8] = *b"SNDTLAYR";
const NEWEST_FORMAT: u32 = artifacts::NAMED;
const HEADER_WORDS: usize = 18;
const NODE: u64 = NODE_BYTES as u64;
/// Nodes beyond this wait in a file until the last page is written.
const NODES_IN_MEMORY: usize = if cfg!(test) { 4 * NODE_BYTES } else { 8 << 20 };

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Header {
    /// Says how the artifacts are encoded.
    pub format: u32,
    pub number: u64,
    /// The layer of the snapshot that this one was taken after, or 0.
    pub parent: u64,
    /// As first written. Slots keep their numbers for ever.
    pub page_slots: u64,
    pub node_slots: u64,
    /// In this file.
    pub pages: u64,
    pub nodes: u64,
    pub rewritten: bool,
    /// What follows the nodes.
    pub tail_bytes: u64,
    pub tail_sum: u64,
    pub memory: Index,
    pub disk: Index,
}

impl Header {
    pub fn nodes_at(&self) -> u64 {
        PAGE + self.pages * PAGE
    }

    pub fn tail_at(&self) -> u64 {
        self.nodes_at() + self.nodes * NODE
    }

    pub fn file_bytes(&self) -> u64 {
        self.tail_at() + self.tail_bytes
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        let words = [
            [self.format.into(), self.number, self.parent, self.page_slots],
            [self.node_slots, self.pages, self.nodes, self.rewritten.into()],
            [self.tail_bytes, self.tail_sum, self.memory.bytes, self.memory.root.place],
            [self.memory.root.sum, self.disk.bytes, self.disk.root.place, self.disk.root.sum],
        ];
        bytes.extend(words.as_flattened().iter().flat_map(|word| word.to_le_bytes()));
        bytes.extend(checksum(&bytes).to_le_bytes());
        bytes
    }

    fn decode(bytes: &[u8; HEADER_WORDS * 8], number: u64) -> Result<Self> {
        let word = |i: usize| u64::from_le_bytes(bytes.as_chunks().0[i]);
        let index = |i| Index { bytes: word(i), root: Entry { place: word(i + 1), sum: word(i + 2) } };
        // Later versions keep this checksum where it is, so that damage is never taken for a newer format.
        if bytes[..8] != MAGIC || checksum(&bytes[..bytes.len() - 8]) != word(HEADER_WORDS - 1) || word(2) != number {
            return Err(Error::Damaged(format!("layer {number} has a bad header")));
        }
        let format = u32::try_from(word(1)).unwrap_or(u32::MAX);
        if format > NEWEST_FORMAT {
            return Err(Error::NewerFormat { what: format!("layer {number}"), found: format, known: NEWEST_FORMAT });
        }
        Ok(Self {
            format,
            number,
            parent: word(3),
            page_slots: word(4),
            node_slots: word(5),
            pages: word(6),
            nodes: word(7),
            rewritten: word(8) != 0,
            tail_bytes: word(9),
            tail_sum: word(10),
            memory: index(11),
            disk: index(14),
        })
    }
}

/// An open layer. It stays readable after collection has replaced or removed its file.
pub(crate) struct Layer {
    pub header: Header,
    file: File,
    path: PathBuf,
    /// If rewritten: a bit for each slot in the file, pages first, and for each word the bits set before it.
    kept: Vec<(u64, u64)>,
}

impl Layer {
    pub fn open(layout: &Layout, number: u64) -> Result<Self> {
        let path = layout.layer(number);
        let file = files::open_stored(&path)?;
        let mut bytes = [0; HEADER_WORDS * 8];
        files::read_stored(&file, &mut bytes, 0, &path)?;
        let mut layer = Self { header: Header::decode(&bytes, number)?, file, path, kept: Vec::new() };
        if layer.header.rewritten {
            let mut before = 0;
            for word in layer.tail()?.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)) {
                layer.kept.push((word, before));
                before += u64::from(word.count_ones());
            }
        }
        Ok(layer)
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        files::read_stored(&self.file, buffer, offset, &self.path)
    }

    fn damaged(&self, what: &str) -> Error {
        Error::Damaged(format!("layer {} {what}", self.header.number))
    }

    fn tail(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; to_usize(self.header.tail_bytes)];
        self.read_at(&mut bytes, self.header.tail_at())?;
        if checksum(&bytes) != self.header.tail_sum {
            return Err(self.damaged("has a bad VM state or slot map"));
        }
        Ok(bytes)
    }

    pub fn artifacts(&self) -> Result<Artifacts> {
        if self.header.rewritten {
            return Err(self.damaged("has lost its VM state"));
        }
        artifacts::Encoded { format: self.header.format, bytes: self.tail()? }.decode()
    }

    /// How many slots lie before this one in the file. Nodes count on from the pages.
    fn rank(&self, bit: u64) -> Result<u64> {
        if !self.header.rewritten {
            return Ok(bit);
        }
        match self.kept.get(to_usize(bit / 64)) {
            Some((word, before)) if word >> (bit % 64) & 1 == 1 => {
                Ok(before + u64::from((word & ((1 << (bit % 64)) - 1)).count_ones()))
            }
            _ => Err(self.damaged("lacks a slot that is in use")),
        }
    }

    pub fn page_at(&self, slot: u64) -> Result<u64> {
        Ok(PAGE + self.rank(slot)? * PAGE)
    }

    pub fn node_at(&self, slot: u64) -> Result<u64> {
        Ok(self.header.nodes_at() + self.rank(self.header.page_slots + slot)?.saturating_sub(self.header.pages) * NODE)
    }

    /// Reads consecutive slots with one call, unverified.
    pub fn read_pages(&self, first_slot: u64, pages: &mut [IoSliceMut<'_>]) -> Result<()> {
        let offset = self.page_at(first_slot)?;
        let read = nix::sys::uio::preadv(&self.file, pages, offset.cast_signed());
        if read != Ok(pages.len() * PAGE_SIZE) {
            // Page by page, an interrupted read succeeds and a failed one names its cause.
            for (i, page) in (0..).zip(pages) {
                self.read_at(page, offset + i * PAGE)?;
            }
        }
        Ok(())
    }
}

pub(crate) struct LayerWriter {
    layout: Layout,
    file: TempFile,
    header: Header,
    nodes: Vec<u8>,
    spilled: Option<(TempFile, u64)>,
}

impl LayerWriter {
    /// Writes under the final name: until a row names it, the next start would remove it.
    pub fn create(layout: &Layout, number: u64, parent: u64) -> Result<Self> {
        let file = TempFile::create(layout.layer(number))?;
        let header = Header { number, parent, ..Header::default() };
        Ok(Self { layout: layout.clone(), file, header, nodes: Vec::new(), spilled: None })
    }

    pub fn number(&self) -> u64 {
        self.header.number
    }

    pub fn next_page_slot(&self) -> u64 {
        self.header.pages
    }

    pub fn add_pages(&mut self, pages: &[u8]) -> Result<()> {
        self.file.write_at(pages, self.header.nodes_at())?;
        self.header.pages += pages.len() as u64 / PAGE;
        Ok(())
    }

    /// One that has been added.
    pub fn read_page(&self, slot: u64, page: &mut [u8]) -> Result<()> {
        let offset = self.header.nodes_at() - (self.header.pages - slot) * PAGE;
        files::read_stored(&self.file.file, page, offset, &self.file.path)
    }

    pub fn add_node(&mut self, node: &[u8; NODE_BYTES]) -> Result<Entry> {
        if self.nodes.len() >= NODES_IN_MEMORY {
            let (file, len) = match self.spilled.take() {
                Some(spilled) => spilled,
                None => (self.layout.temp_file()?, 0),
            };
            file.write_at(&self.nodes, len)?;
            self.spilled = Some((file, len + self.nodes.len() as u64));
            self.nodes.clear();
        }
        self.nodes.extend_from_slice(node);
        self.header.nodes += 1;
        Ok(Entry::new(self.header.number, self.header.nodes - 1, checksum(node)))
    }

    /// The file is complete, but not yet durable.
    pub fn finish(mut self, artifacts: &artifacts::Encoded, memory: Index, disk: Index) -> Result<(TempFile, Header)> {
        let header = Header {
            format: artifacts.format,
            page_slots: self.header.pages,
            node_slots: self.header.nodes,
            tail_bytes: artifacts.bytes.len() as u64,
            tail_sum: checksum(&artifacts.bytes),
            memory,
            disk,
            ..self.header
        };
        let mut offset = header.nodes_at();
        if let Some((spilled, len)) = &self.spilled {
            let mut buffer = vec![0; BATCH_BYTES];
            for start in (0..*len).step_by(BATCH_BYTES) {
                let part = &mut buffer[..to_usize(len - start).min(BATCH_BYTES)];
                std::os::unix::fs::FileExt::read_exact_at(&spilled.file, part, start).at("read", &spilled.path)?;
                self.file.write_at(part, offset + start)?;
            }
            offset += len;
        }
        self.nodes.extend_from_slice(&artifacts.bytes);
        self.file.write_at(&self.nodes, offset)?;
        self.file.write_at(&header.encode(), 0)?;
        Ok((self.file, header))
    }
}
