//! The distributions whose packages make the kernel and the images, and how mmdebstrap is run on them.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::Result;

use crate::{Quiet, Report, Sources, tool};

const DEADLINE: Duration = Duration::from_secs(3600);
/// Makes each of mmdebstrap's sources trust our keys, and only those.
const TRUST_OUR_KEYS: &str =
    r#"--setup-hook=sed -i -E "s|^deb (\[[^]]*\] )?|deb [signed-by=$SANDTREE_KEYS] |" "$1/etc/apt/sources.list""#;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Distribution {
    pub title: &'static str,
    /// As in `/etc/os-release`.
    pub(crate) id: &'static str,
    pub(crate) suite: &'static str,
    components: &'static str,
    keys: &'static str,
    /// Whether the date after which the archive's signed index no longer counts is heeded.
    index_expires: bool,
}

impl Distribution {
    pub const UBUNTU: Self = Self {
        title: "Ubuntu 24.04",
        id: "ubuntu",
        suite: "noble",
        components: "main,universe",
        keys: include_str!("../keys/ubuntu.asc"),
        index_expires: true,
    };
    pub const DEBIAN: Self = Self {
        title: "Debian 13",
        id: "debian",
        suite: "trixie",
        components: "main",
        keys: include_str!("../keys/debian.asc"),
        index_expires: true,
    };
    /// In order of preference.
    pub const ALL: [Self; 2] = [Self::UBUNTU, Self::DEBIAN];

    /// It has a CRIU that Debian 13 lacks. Its index lasts a week, and a package cache may hold an older one.
    pub(crate) fn debian_14(sources: Sources) -> Self {
        Self { title: "Debian 14", suite: "forky", index_expires: sources == Sources::Upstream, ..Self::DEBIAN }
    }

    /// Fails unless mmdebstrap can download and verify a package.
    pub fn check_archive(self) -> Result<()> {
        self.extract(&["netbase"], &tempfile::tempdir()?.path().join("tree"), &Quiet)
    }

    /// Unpacks packages and their dependencies into `tree`. None of their scripts run.
    pub(crate) fn extract(self, packages: &[&str], tree: &Path, report: &dyn Report) -> Result<()> {
        self.mmdebstrap(packages, tree, report, |command| {
            // The check refuses root this mode, in which packages' scripts would run on the host. This variant runs none.
            command.args(["--mode=chrootless", "--skip=check/chrootless", "--variant=extract", "--format=directory"]);
            command.stdout(Stdio::null());
        })
    }

    /// mmdebstrap knows each suite's mirrors, and uses a user namespace when it is not root.
    pub(crate) fn mmdebstrap(
        self,
        packages: &[&str],
        target: &Path,
        report: &dyn Report,
        configure: impl FnOnce(&mut Command),
    ) -> Result<()> {
        // apt reads the keys as a user of its own.
        let keys = tempfile::Builder::new().suffix(".asc").tempfile()?;
        fs::write(&keys, self.keys)?;
        fs::set_permissions(&keys, fs::Permissions::from_mode(0o644))?;

        let mut command = tool::MMDEBSTRAP.command()?;
        command.args(["--architectures=amd64", "--skip=check/signed-by", TRUST_OUR_KEYS]);
        command.args([r#"--aptopt=Acquire::Retries "3""#, r#"--aptopt=Acquire::http::Timeout "20""#]);
        command.args([format!("--components={}", self.components), format!("--include={}", packages.join(","))]);
        command.args((!self.index_expires).then_some(r#"--aptopt=Acquire::Check-Valid-Until "false""#));
        command.env("SANDTREE_KEYS", keys.path()).stdin(Stdio::null()).current_dir("/");
        configure(&mut command);
        command.arg(self.suite).arg(target);
        tool::run(command, DEADLINE, report)
    }
}
