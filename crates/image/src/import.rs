//! Makes an image out of a file that somebody else built.

use std::{
    fs::{self, File},
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};

use crate::{Cache, Quiet, Report, cache, layer, squash, tool};

const WARM: &str = include_str!("../../../rootfs/imported-warm.sh");
/// The files of an image's cache entry. The last is a flag.
const IMAGE: &str = "image.squashfs";
const SHA256: &str = "sha256";
const HAS_SHELL: &str = "has-shell";

/// A root file system that the daemon can store, and what its template needs.
#[derive(Debug, Clone)]
pub struct Image {
    pub path: PathBuf,
    /// `sha256:` and the hash of the file.
    pub digest: String,
    pub description: String,
    /// Leaves the guest with the account `user` and `/home/user`. An image with no shell has none, and only root.
    pub warm_script: Option<String>,
}

impl Image {
    pub(crate) fn in_entry(entry: &Path, description: String, warm_script: &str) -> Result<Self> {
        let sha256 = fs::read_to_string(entry.join(SHA256))
            .with_context(|| format!("the cache entry {} is damaged; delete it", entry.display()))?;
        let warm_script = entry.join(HAS_SHELL).exists().then(|| warm_script.into());
        Ok(Self { path: entry.join(IMAGE), digest: format!("sha256:{sha256}"), description, warm_script })
    }
}

enum Format {
    FileSystem,
    Tar,
    Zstd,
    Compressed(tool::Tool),
}

/// Converts a tarball (plain, gzip, xz or zstd). An ext4, squashfs or erofs file is used as it is, and never mounted.
pub fn import(cache: &Cache, file: &Path, report: &dyn Report) -> Result<Image> {
    import_file(cache, file, report).with_context(|| format!("can't import {}", file.display()))
}

fn import_file(cache: &Cache, file: &Path, report: &dyn Report) -> Result<Image> {
    let metadata = fs::metadata(file)?;
    ensure!(metadata.is_file(), "it is not a file; pack a folder with `tar -C FOLDER -cf FILE .`");
    ensure!(metadata.len() <= squash::MAX_BYTES, "it is larger than {} GiB", squash::MAX_BYTES >> 30);
    let format = detect(file, metadata.len())?;
    let name = file.file_name().unwrap_or_default().display();
    report.step(&format!("Reading {name}"));
    let (sha256, description) = (cache::sha256(file)?, format!("imported from {name}"));
    if let Format::FileSystem = format {
        return Ok(Image {
            path: file.into(),
            digest: format!("sha256:{sha256}"),
            description,
            warm_script: Some(WARM.into()),
        });
    }
    let key = cache::key("image-imported", &[&sha256, squash::OPTIONS, &layer::VERSION.to_string()]);
    let entry = cache.entry(&key, report, |into| {
        report.step("Packing the image");
        let input = File::open(file)?;
        match format {
            Format::Zstd => pack(zstd::Decoder::new(input)?, into),
            Format::Compressed(program) => pack_through(program, input, into),
            Format::Tar | Format::FileSystem => pack(input, into),
        }
    })?;
    Image::in_entry(&entry, description, WARM)
}

fn detect(file: &Path, length: u64) -> Result<Format> {
    let mut head = Vec::new();
    File::open(file)?.take(2048).read_to_end(&mut head)?;
    head.resize(2048, 0);
    let has = |at: usize, magic: &[u8]| head[at..].starts_with(magic);
    let number = |at: usize, size: usize| head[at..at + size].iter().rev().fold(0, |sum, &b| sum << 8 | u64::from(b));
    let file_system = |blocks: u64, block_bits: u64| {
        let size = u128::from(blocks) << block_bits.min(32);
        ensure!(size <= length.into(), "it is cut short: its file system has {size} bytes, and the file {length}");
        Ok(Format::FileSystem)
    };
    if has(257, b"ustar") {
        Ok(Format::Tar)
    } else if has(0, b"\x1f\x8b") {
        Ok(Format::Compressed(tool::GZIP))
    } else if has(0, b"\xfd7zXZ\0") {
        Ok(Format::Compressed(tool::XZ))
    } else if has(0, b"\x28\xb5\x2f\xfd") || has(1, b"\x2a\x4d\x18") {
        Ok(Format::Zstd)
    } else if has(0, b"hsqs") {
        file_system(number(40, 8), 0)
    } else if has(1024, b"\xe2\xe1\xf5\xe0") {
        file_system(number(1060, 4), number(1036, 1))
    } else if has(1080, b"\x53\xef") {
        file_system(number(1028, 4), 10 + number(1048, 4))
    } else if has(0, b"QFI\xfb") || has(510, b"\x55\xaa") {
        bail!("it is a whole disk; copy its root partition to a file of its own")
    } else {
        bail!("it is neither a tarball (plain, gzip, xz or zstd) nor an ext4, squashfs or erofs file system")
    }
}

fn pack_through(decompressor: tool::Tool, input: File, into: &Path) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    let mut command = decompressor.command()?;
    command.arg("-dc").stdin(input).stdout(writer);
    let unpacker = thread::spawn(|| tool::run(command, Duration::from_secs(3600), &Quiet));
    let packed = pack(reader, into);
    let unpacked = unpacker.join().ok().context("can't run the decompressor")?;
    packed.and(unpacked.context("the tarball is damaged"))
}

/// Fills an image's cache entry from a tar stream.
pub(crate) fn pack(mut tarball: impl Read, into: &Path) -> Result<()> {
    let mut head = Vec::new();
    tarball.by_ref().take(512).read_to_end(&mut head).context("the tarball is damaged")?;
    ensure!(head.get(257..262) == Some(b"ustar"), "it holds no tarball; if it is a file system, decompress it first");
    let paths = squash::convert(BufReader::with_capacity(1 << 20, head.chain(tarball)), &into.join(IMAGE))?;

    let has = |path: &str| paths.contains(Path::new(path));
    let has_program = |name: &&str| has(&format!("bin/{name}")) || has(&format!("usr/bin/{name}"));
    if has_program(&"sh") {
        // What else adding the account `user` takes.
        if ["mkdir", "chown"].iter().all(has_program) {
            fs::write(into.join(HAS_SHELL), "")?;
        }
    } else if has("oci-layout") || has("manifest.json") {
        bail!("it is a container image, not a root file system; `docker export` makes one");
    } else if let Some(shell) = paths.iter().find(|path| path.ends_with("bin/sh"))
        && let Some(top) = shell.iter().next()
        && paths.iter().all(|path| path.starts_with(top))
    {
        bail!("everything in it is under {top:?}; pack it with `tar -C FOLDER -cf FILE .`");
    }
    Ok(fs::write(into.join(SHA256), cache::sha256(&into.join(IMAGE))?)?)
}
