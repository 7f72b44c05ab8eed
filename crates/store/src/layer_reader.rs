//! Reads pages and index nodes from any layer, through bounded caches. It never touches the catalog, and holds no lock
//! while it reads, so a pager waits for nobody's fsync.

use std::io::IoSliceMut;
use std::sync::Arc;

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use quick_cache::{sync, unsync};

use crate::files::{BATCH_PAGES, Layout};
use crate::layer::Layer;
use crate::node::{Entry, FANOUT, NODE_BYTES, Node, checksum, decode_node};
use crate::{Error, PAGE_SIZE, Result, to_usize};

/// 16 MiB, enough for the leaves of 4 GiB of memory.
const CACHED_NODES: usize = if cfg!(test) { 16 } else { 16_384 };
const MAX_OPEN_LAYERS: u64 = if cfg!(test) { 4 } else { 32_768 };

struct OpenLayerReader {
    cache: unsync::Cache<u64, Arc<Layer>>,
    /// Counts calls of `evict`.
    evictions: u64,
}

pub(crate) struct LayerReader {
    layout: Layout,
    open: Mutex<OpenLayerReader>,
    nodes: sync::Cache<u64, Arc<Node>>,
    zeros: Arc<Node>,
}

impl LayerReader {
    pub fn new(layout: Layout) -> Self {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
        let cache = unsync::Cache::new(to_usize((descriptors / 4).min(MAX_OPEN_LAYERS)));
        Self {
            layout,
            open: Mutex::new(OpenLayerReader { cache, evictions: 0 }),
            nodes: sync::Cache::new(CACHED_NODES),
            zeros: Arc::new([Entry::ZERO; FANOUT]),
        }
    }

    pub fn layer(&self, number: u64) -> Result<Arc<Layer>> {
        let evictions = {
            let open = self.open.lock();
            if let Some(layer) = open.cache.get(&number) {
                return Ok(layer.clone());
            }
            open.evictions
        };
        let layer = Arc::new(Layer::open(&self.layout, number)?);
        let mut open = self.open.lock();
        // A file that was replaced meanwhile reads correctly, but keeping it open would keep its space.
        if open.evictions == evictions {
            open.cache.insert(number, layer.clone());
        }
        Ok(layer)
    }

    /// Call after a layer's file was replaced or removed.
    pub fn evict(&self, number: u64) {
        let mut open = self.open.lock();
        let last_use = open.cache.remove(&number);
        open.evictions += 1;
        drop(open);
        // Closing a removed file frees its blocks, which is too slow to do under the lock.
        drop(last_use);
    }

    pub fn cache_node(&self, entry: Entry, node: Node) {
        self.nodes.insert(entry.place, Arc::new(node));
    }

    pub fn evict_node(&self, entry: Entry) {
        self.nodes.remove(&entry.place);
    }

    pub fn node(&self, entry: Entry) -> Result<Arc<Node>> {
        if entry.is_zero() {
            return Ok(self.zeros.clone());
        }
        if let Some(node) = self.nodes.get(&entry.place) {
            return Ok(node);
        }
        let layer = self.layer(entry.layer())?;
        let mut bytes = [0; NODE_BYTES];
        layer.read_at(&mut bytes, layer.node_at(entry.slot())?)?;
        verify(entry, &bytes, "index node")?;
        let node = Arc::new(decode_node(&bytes));
        self.nodes.insert(entry.place, node.clone());
        Ok(node)
    }

    /// Fills `buffer` with the pages that `entries` name, verified.
    pub fn read(&self, entries: &[Entry], buffer: &mut [u8]) -> Result<()> {
        self.read_unverified(entries, buffer)?;
        let pages = entries.iter().zip(buffer.chunks(PAGE_SIZE));
        pages.filter(|(entry, _)| !entry.is_zero()).try_for_each(|(entry, page)| verify(*entry, page, "page"))
    }

    /// A layer holds its pages in order, so nearby pages cost about one call per layer, however they interleave.
    pub fn read_unverified(&self, entries: &[Entry], buffer: &mut [u8]) -> Result<()> {
        let mut wanted = Vec::with_capacity(entries.len());
        for (entry, page) in entries.iter().zip(buffer.chunks_mut(PAGE_SIZE)) {
            if entry.is_zero() { page.fill(0) } else { wanted.push((*entry, page)) }
        }
        wanted.sort_unstable_by_key(|(entry, _)| entry.place);
        for run in wanted.chunk_by_mut(|(a, _), (b, _)| a.place + 1 == b.place) {
            for run in run.chunks_mut(BATCH_PAGES) {
                let first = run[0].0;
                let mut pages: Vec<_> = run.iter_mut().map(|(_, page)| IoSliceMut::new(page)).collect();
                self.layer(first.layer())?.read_pages(first.slot(), &mut pages)?;
            }
        }
        Ok(())
    }
}

fn verify(entry: Entry, bytes: &[u8], what: &str) -> Result<()> {
    if checksum(bytes) != entry.sum {
        return Err(Error::Damaged(format!("{what} {} of layer {} fails its checksum", entry.slot(), entry.layer())));
    }
    Ok(())
}
