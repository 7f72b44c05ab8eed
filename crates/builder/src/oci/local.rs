//! An image on the caller's runner: an OCI layout, as a folder or an archive, or an archive from `docker save`.
//! Only the pieces that are needed are sent, unless the archive is compressed.

use std::{
    collections::BTreeMap,
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use sandtree_client::proto::SourceRange;
use sandtree_image::layer;
use serde::Deserialize;
use tempfile::NamedTempFile;

use super::{
    manifest::{self, Descriptor, Image, ImageSource, ManifestOrIndex, check_digest},
    reference::Reference,
};
use crate::{
    error, limits,
    source::{Source, check_document, normalize},
};

const MAX_MEMBERS: usize = 10_000;
const TAGS: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

pub struct LocalImage<'a> {
    source: &'a dyn Source,
    /// A compressed archive, made plain.
    plain: Option<NamedTempFile>,
    is_folder: bool,
    /// All of an archive's files, or those at the top of a folder.
    members: BTreeMap<PathBuf, SourceRange>,
}

/// The archive, for the tar crate to skip through.
struct Cursor<'a> {
    local: &'a LocalImage<'a>,
    offset: u64,
    size: u64,
    /// That crate holds a long name in memory, whatever its length.
    bytes_left: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, mut buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.size.saturating_sub(self.offset).min(buffer.len() as u64);
        self.bytes_left =
            self.bytes_left.checked_sub(length).ok_or_else(|| io::Error::other("its headers are too long"))?;
        let range = SourceRange { path: String::new(), offset: self.offset, length };
        self.local.read(range, &mut buffer).map_err(io::Error::other)?;
        self.offset += length;
        usize::try_from(length).map_err(io::Error::other)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(by) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.offset = self.offset.saturating_add_signed(by);
        Ok(self.offset)
    }
}

impl<'a> LocalImage<'a> {
    pub fn open(
        source: &'a dyn Source,
        scratch_file: impl Fn() -> Result<NamedTempFile>,
        check_cancelled: layer::CancelCheck,
    ) -> Result<Self> {
        let mut members = BTreeMap::new();
        source.list(vec![String::new()], &mut |entry| {
            members.insert(PathBuf::from(&entry.path), SourceRange { path: entry.path, offset: 0, length: entry.size });
            ensure!(members.len() <= MAX_MEMBERS, "it has over {MAX_MEMBERS} files");
            Ok(())
        })?;
        let archive = members.remove(Path::new(""));
        let mut local = Self { source, plain: None, is_folder: archive.is_none(), members };
        let Some(whole) = archive else { return Ok(local) };

        let mut size = whole.length;
        if layer::is_compressed(&source.read_document("", size.min(8))?) {
            ensure!(size <= limits::LAYER_BYTES, "it is larger than {} GiB", limits::LAYER_BYTES >> 30);
            let (mut compressed, mut plain) = (scratch_file()?, scratch_file()?);
            source.read(vec![whole], &mut compressed)?;
            size = layer::decompress(compressed.reopen()?, &mut plain, check_cancelled)?;
            local.plain = Some(plain);
        }
        local.members = local.index(size).context("it is not a whole tar archive")?;
        Ok(local)
    }

    fn index(&self, size: u64) -> Result<BTreeMap<PathBuf, SourceRange>> {
        let mut archive = tar::Archive::new(Cursor { local: self, offset: 0, size, bytes_left: 16 << 20 });
        let (mut members, mut links) = (BTreeMap::new(), Vec::new());
        for (count, entry) in archive.entries_with_seek()?.enumerate() {
            ensure!(count < MAX_MEMBERS, "it has over {MAX_MEMBERS} files");
            let entry = entry?;
            let (path, offset, length) = (normalize(entry.path()?), entry.raw_file_position(), entry.size());
            ensure!(offset.saturating_add(length) <= size, "it is cut short");
            match (entry.link_name()?, entry.header().entry_type().is_symlink()) {
                (Some(target), true) => links.push((normalize(path.with_file_name(&*target)), path)),
                (Some(target), false) => links.push((normalize(target), path)),
                (None, _) => drop(members.insert(path, SourceRange { path: String::new(), offset, length })),
            }
        }
        // Docker stores a layer once, and links to it.
        for (target, path) in links {
            if let Some(range) = members.get(&target).cloned() {
                members.insert(path, range);
            }
        }
        Ok(members)
    }

    fn read(&self, range: SourceRange, out: &mut dyn Write) -> Result<()> {
        let Some(plain) = &self.plain else { return self.source.read(vec![range], out) };
        plain.as_file().seek(SeekFrom::Start(range.offset))?;
        Ok(io::copy(&mut plain.as_file().take(range.length), out).map(drop)?)
    }

    fn member(&self, path: &str) -> Result<SourceRange> {
        self.members.get(&normalize(path)).cloned().with_context(|| format!("it lacks {path:?}"))
    }

    fn document(&self, range: SourceRange) -> Result<Vec<u8>> {
        check_document("a manifest or a configuration", range.length)?;
        let mut bytes = Vec::new();
        self.read(range, &mut bytes).map(|()| bytes)
    }

    fn range_of(&self, which: &Descriptor) -> Result<SourceRange> {
        if self.is_docker() {
            return self.member(&which.digest);
        }
        let path = format!("blobs/sha256/{}", check_digest(&which.digest)?);
        if self.is_folder { Ok(SourceRange { path, offset: 0, length: which.size }) } else { self.member(&path) }
    }

    fn is_docker(&self) -> bool {
        !self.is_folder && self.members.contains_key(Path::new("manifest.json"))
    }

    pub fn resolve(&self, tag: &str) -> Result<Image> {
        if self.is_docker() {
            return self.resolve_docker(tag);
        }
        let Ok(index) = self.member("index.json") else {
            bail!(error::invalid("it is neither an OCI layout nor an archive from `docker save`"));
        };
        let mut index: ManifestOrIndex = manifest::parse(&self.document(index)?)?;
        let tags = |entry: &Descriptor| {
            TAGS.iter().filter_map(|key| entry.annotations.as_ref()?.get(*key).cloned()).collect::<Vec<_>>()
        };
        let entries = index.manifests.take().context("its index.json is no index")?;
        index.manifests = Some(choose(entries, tag, tags)?);
        manifest::resolve(self, index)
    }

    fn resolve_docker(&self, tag: &str) -> Result<Image> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Saved {
            config: String,
            repo_tags: Option<Vec<String>>,
            layers: Option<Vec<String>>,
        }
        let json = self.document(self.member("manifest.json")?)?;
        let all: Vec<Saved> = serde_json::from_slice(&json).context("its manifest.json is malformed")?;
        let mut chosen = choose(all, tag, |saved| saved.repo_tags.clone().unwrap_or_default())?;
        ensure!(chosen.len() == 1, "it holds {} images with no tag to tell them apart", chosen.len());
        let saved = chosen.remove(0);
        let describe =
            |path: String| Ok(Descriptor { size: self.member(&path)?.length, digest: path, ..Default::default() });
        let layers = saved.layers.into_iter().flatten().map(describe).collect::<Result<_>>()?;
        Image::new(&self.document(self.member(&saved.config)?)?, layers)
    }
}

/// The entries that have the tag. With no tag, all of them, if they are one image's.
fn choose<T>(mut entries: Vec<T>, tag: &str, tags: impl Fn(&T) -> Vec<String>) -> Result<Vec<T>> {
    let mut known: Vec<_> = entries.iter().map(&tags).collect();
    known.dedup();
    let (several, known) = (known.len() > 1, known.concat());
    if tag.is_empty() && several {
        bail!(error::invalid(format!("it holds several images; add one of {known:?} to its path, after a colon")));
    }
    let wanted = tag.parse::<Reference>().ok();
    let is_wanted = |name: &String| name == tag || wanted.is_some() && name.parse().ok() == wanted;
    entries.retain(|entry| tag.is_empty() || tags(entry).iter().any(is_wanted));
    if entries.is_empty() {
        bail!(error::no_image(format!("it has no image {tag:?}; its tags are {known:?}")));
    }
    Ok(entries)
}

impl ImageSource for LocalImage<'_> {
    fn manifest(&self, which: &Descriptor) -> Result<Vec<u8>> {
        self.document(self.range_of(which)?)
    }

    fn blob(&self, which: &Descriptor, out: &mut dyn Write) -> Result<()> {
        let range = self.range_of(which)?;
        ensure!(range.length == which.size, "{} has {} bytes, and not {}", which.digest, range.length, which.size);
        self.read(range, out)
    }
}
