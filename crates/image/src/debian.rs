//! The kernel and the emulated host's programs, out of Debian 13's packages.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};

use crate::{Cache, Report, cache, cpio::Archive, elf, kernel, modules, tool, words};

pub(crate) const SUITE: &str = "trixie";
const PACKAGES: &str = include_str!("../../../kernels/packages");
const GUEST_MODULES: &str = include_str!("../../../kernels/guest-modules");
const HOST_MODULES: &str = include_str!("../../../kernels/host-modules");
/// Dynamically linked, and in /usr/sbin.
const PROGRAMS: &str = "mkfs.ext4 mkfs.xfs xfs_growfs";
const LOADER: &str = "lib/ld.so";

/// A cache entry.
#[derive(Debug, Clone)]
pub struct Debian {
    folder: PathBuf,
}

impl Debian {
    /// Downloads the packages, unless they are cached. apt checks their signatures; none of their scripts run.
    pub fn fetch(cache: &Cache, report: &dyn Report) -> Result<Self> {
        let name = cache::key("kernel", &[SUITE, PACKAGES, GUEST_MODULES, HOST_MODULES, PROGRAMS]);
        let folder = cache.entry(&name, report, |into| {
            report.step("Fetching the kernel from Debian 13");
            // Not in the cache, whose path may hold characters that apt's configuration can't.
            let scratch = tempfile::tempdir()?;
            let tree = scratch.path().join("tree");
            let mut command = tool::MMDEBSTRAP.command()?;
            command.args(["--mode=chrootless", "--variant=extract", "--format=directory", "--architectures=amd64"]);
            command.arg(r#"--aptopt=Acquire::Retries "3""#).arg(format!("--include={}", words(PACKAGES).join(",")));
            command.arg(SUITE).arg(&tree).stdin(Stdio::null()).stdout(Stdio::null());
            tool::run(command, Duration::from_secs(3600), report).context("can't fetch Debian 13's kernel")?;
            keep_kernel(&tree, into)?;
            keep_programs(&tree, into)
        })?;
        Ok(Self { folder })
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

    pub(crate) fn ubuntu_keyring(&self) -> PathBuf {
        self.folder.join("ubuntu-archive-keyring.gpg")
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
    keep("usr/share/keyrings/ubuntu-archive-keyring.gpg".as_ref(), "ubuntu-archive-keyring.gpg")?;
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
