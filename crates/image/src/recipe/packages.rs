//! Installs a recipe's packages with mmdebstrap, on Ubuntu 24.04 or Debian 13.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};

use crate::{Cache, Debian, Report, Sources, cache, debian, import, squash, tool, words};

const FINISH: &str = include_str!("../../../../rootfs/finish.sh");

#[derive(Clone, Copy, PartialEq)]
pub struct Distribution {
    pub title: &'static str,
    suite: &'static str,
    components: &'static str,
}

pub const UBUNTU: Distribution = Distribution { title: "Ubuntu 24.04", suite: "noble", components: "main,universe" };
pub const DEBIAN: Distribution = Distribution { title: "Debian 13", suite: debian::SUITE, components: "main" };

pub struct Order {
    pub name: &'static str,
    pub packages: String,
    pub setup: String,
}

impl Order {
    /// Gives the cache's entry.
    pub fn install(&self, distribution: Distribution, cache: &Cache, report: &dyn Report) -> Result<PathBuf> {
        cache.entry(&self.key(distribution), report, |into| {
            tool::SQFSTAR.find()?;
            let scratch = scratch(cache, distribution, report)?;
            report.step(&format!("Building the image {} on {}", self.name, distribution.title));
            let tarball = into.join("root.tar");
            let mut command = mmdebstrap(distribution, scratch.path())?;
            command.arg(format!("--include={}", words(&self.packages).join(",")));
            // The scripts travel in the environment, as hooks may run as a user who can't read our files.
            command.env("SANDTREE_SETUP", &self.setup).env("SANDTREE_FINISH", FINISH);
            command.arg(r#"--customize-hook=chroot "$1" env -i PATH=/usr/sbin:/usr/bin http_proxy="${http_proxy-}" sh -c "$SANDTREE_SETUP""#);
            command.arg(r#"--customize-hook=sh -c "$SANDTREE_FINISH" finish "$1""#);
            command.args([distribution.suite, "-"]).stdout(fs::File::create(&tarball)?);
            tool::run(command, Duration::from_secs(3600), report)
                .with_context(|| format!("can't build the image {}; `sandtree doctor` may know why", self.name))?;
            report.step("Packing the image");
            import::pack(fs::File::open(&tarball)?, into)?;
            Ok(fs::remove_file(tarball)?)
        })
    }

    fn key(&self, distribution: Distribution) -> String {
        let prefix = format!("image-{}-{}", self.name, distribution.suite);
        cache::key(&prefix, &[&self.packages, &self.setup, FINISH, squash::OPTIONS])
    }

    pub fn choose(&self, cache: &Cache, sources: Sources, report: &dyn Report) -> Result<Distribution> {
        if sources == Sources::Fallback {
            report.note(&format!("The image {} is Debian 13, not Ubuntu 24.04, as SANDTREE_SOURCES asks.", self.name));
            return Ok(DEBIAN);
        }
        if cache.get(&self.key(UBUNTU)).is_some() {
            return Ok(UBUNTU);
        }
        let scratch = scratch(cache, UBUNTU, report)?;
        report.step("Looking for Ubuntu's archive");
        let mut probe = mmdebstrap(UBUNTU, scratch.path())?;
        probe.args(["--dry-run", r#"--aptopt=Acquire::http::Timeout "10""#, UBUNTU.suite, "/dev/null"]);
        probe.stdout(Stdio::null());
        let Err(error) = tool::run(probe, Duration::from_secs(300), report) else { return Ok(UBUNTU) };
        let error = error.to_string();
        let reason = error.lines().find(|line| line.starts_with("E:")).or(error.lines().next()).unwrap_or_default();
        report.note(&format!("Ubuntu's archive can't be used, so the image {} is Debian 13. ({reason})", self.name));
        Ok(DEBIAN)
    }
}

/// A folder for Ubuntu's keyring, which apt reads as a user of its own.
fn scratch(cache: &Cache, distribution: Distribution, report: &dyn Report) -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    if distribution == UBUNTU {
        let keyring = folder.path().join("ubuntu.gpg");
        fs::copy(Debian::fetch(cache, report)?.ubuntu_keyring(), &keyring)?;
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755))?;
        fs::set_permissions(keyring, fs::Permissions::from_mode(0o644))?;
    }
    Ok(folder)
}

/// mmdebstrap knows each suite's mirrors, and uses a user namespace when it is not root.
fn mmdebstrap(distribution: Distribution, scratch: &Path) -> Result<Command> {
    let mut command = tool::MMDEBSTRAP.command()?;
    command.args(["--variant=apt", "--format=tar", "--architectures=amd64", r#"--aptopt=Acquire::Retries "3""#]);
    command.arg(format!("--components={}", distribution.components)).stdin(Stdio::null()).current_dir("/");
    if distribution == UBUNTU {
        command.arg(format!("--keyring={}", scratch.join("ubuntu.gpg").display()));
    }
    Ok(command)
}
