//! The kernel and the emulated host's programs, out of Debian 13's packages.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{Cache, Distribution, Report, cache, cpio::Archive, elf, kernel, modules, tool, words};

const PACKAGES: &str = include_str!("../../../kernels/packages");
const GUEST_MODULES: &str = include_str!("../../../kernels/guest-modules");
const HOST_MODULES: &str = include_str!("../../../kernels/host-modules");
/// Dynamically linked, and in /usr/sbin.
const PROGRAMS: &str = "e2fsck mkfs.ext4 mkfs.xfs resize2fs xfs_growfs";
const ENTRY: &str = "kernel";
const LOADER: &str = "lib/ld.so";

/// A cache entry.
#[derive(Debug, Clone)]
pub struct Debian {
    folder: PathBuf,
}

impl Debian {
    /// The kernel for this version of Sandtree, if it needs no download.
    pub fn cached(cache: &Cache) -> Option<Self> {
        cache.get(&key()).map(|folder| Self { folder })
    }

    /// The one that was fetched last, by whichever version of Sandtree.
    pub fn of_any_version(cache: &Cache) -> Option<Self> {
        cache.newest(&format!("{ENTRY}-")).map(|folder| Self { folder })
    }

    /// Downloads the packages, unless they are cached. If that fails after an upgrade, the earlier kernel is used, so
    /// that the daemon still starts.
    pub fn fetch(cache: &Cache, report: &dyn Report) -> Result<Self> {
        let fetched = cache.entry(&key(), report, |into| {
            report.step("Fetching the kernel from Debian 13");
            // Not in the cache, whose path may hold characters that apt's configuration can't.
            let scratch = tempfile::tempdir()?;
            let tree = scratch.path().join("tree");
            Distribution::DEBIAN.extract(&words(PACKAGES), &tree, report).context("can't fetch Debian 13's kernel")?;
            keep_kernel(&tree, into)?;
            keep_programs(&tree, into)
        });
        let folder = fetched.or_else(|error| {
            let Some(earlier) = Self::of_any_version(cache) else { return Err(error) };
            report.note(&format!("Sandboxes keep the kernel of an earlier version until the next start: {error:#}"));
            Ok(earlier.folder)
        })?;
        Ok(Self { folder })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// The compressed kernel, which QEMU boots.
    pub fn vmlinuz(&self) -> PathBuf {
        self.folder.join("vmlinuz")
    }

    pub(crate) fn vmlinux(&self) -> PathBuf {
        self.folder.join("vmlinux")
    }

    pub(crate) fn guest_modules(&self) -> PathBuf {
        self.folder.join("guest-modules")
    }

    /// Runs Debian 13's `mkfs.xfs` on this machine. Unlike the machine's own, it is known to match the kernel.
    pub fn mkfs_xfs(&self) -> Command {
        let mut command = Command::new(self.folder.join(LOADER));
        command.arg("--library-path").arg(self.folder.join("lib")).arg(self.folder.join("bin/mkfs.xfs"));
        command
    }

    /// Adds busybox, as `/bin/busybox` and `/bin/sh`.
    pub fn add_shell(&self, archive: &mut Archive) -> Result<()> {
        archive.symlink("/bin/sh", "busybox");
        archive.copy("/bin/busybox", 0o755, &self.folder.join("busybox"))
    }

    /// Adds the emulated host's modules, busybox and file system programs.
    pub fn add_host_files(&self, archive: &mut Archive) -> Result<()> {
        archive.copy_folder("/modules", 0o644, &self.folder.join("host-modules"))?;
        self.add_shell(archive)?;
        archive.copy("/etc/mke2fs.conf", 0o644, &self.folder.join("mke2fs.conf"))?;
        // The usual folders hold this machine's C library, for our own program. These need Debian 13's.
        archive.copy_folder("/debian/lib", 0o755, &self.folder.join("lib"))?;
        archive.copy_folder("/debian/bin", 0o755, &self.folder.join("bin"))?;
        for name in words(PROGRAMS) {
            let script =
                format!("#!/bin/sh\nexec /debian/{LOADER} --library-path /debian/lib /debian/bin/{name} \"$@\"\n");
            archive.file(&format!("/sbin/{name}"), 0o755, script);
        }
        Ok(())
    }
}

fn key() -> String {
    let inputs = [Distribution::DEBIAN.suite, PACKAGES, GUEST_MODULES, HOST_MODULES, PROGRAMS];
    cache::for_this_version(&cache::key(ENTRY, &inputs))
}

fn keep_kernel(tree: &Path, into: &Path) -> Result<()> {
    let modules =
        fs::read_dir(tree.join("usr/lib/modules"))?.next().context("the kernel's package has no modules")??;
    let vmlinuz = fs::read(tree.join(format!("boot/vmlinuz-{}", modules.file_name().display())))?;
    fs::write(into.join("vmlinuz"), &vmlinuz)?;
    fs::write(into.join("vmlinux"), kernel::extract(vmlinuz)?)?;
    modules::collect(&modules.path(), &words(GUEST_MODULES), &into.join("guest-modules"))?;
    modules::collect(&modules.path(), &words(HOST_MODULES), &into.join("host-modules"))
}

fn keep_programs(tree: &Path, into: &Path) -> Result<()> {
    let keep = |from: &Path, to: &str| {
        fs::copy(tree.join(from), into.join(to)).with_context(|| format!("Debian's packages lack {}", from.display()))
    };
    fs::create_dir(into.join("bin"))?;
    fs::create_dir(into.join("lib"))?;
    let libraries = tree.join("usr/lib/x86_64-linux-gnu");
    keep(&libraries.join("ld-linux-x86-64.so.2"), LOADER)?;
    keep("usr/bin/busybox".as_ref(), "busybox")?;
    keep("etc/mke2fs.conf".as_ref(), "mke2fs.conf")?;
    for name in words(PROGRAMS) {
        let program = format!("bin/{name}");
        keep(&Path::new("usr/sbin").join(name), &program)?;
        let mut list = Command::new(into.join(LOADER));
        list.arg("--library-path").arg(&libraries).arg("--list").arg(into.join(program));
        for (name, file) in elf::libraries(&tool::output(list)?)? {
            keep(&file, &format!("lib/{name}"))?;
        }
    }
    Ok(())
}
