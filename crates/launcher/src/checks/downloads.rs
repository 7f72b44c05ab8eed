//! Whether `up` can get what is neither in the cache nor in the bundle.

use std::{env, fs};

use anyhow::Result;
use nix::unistd::{User, geteuid};
use sandtree_home::{Engine, Home};
use sandtree_image::{
    Cache, ContainerTools, Debian, Distribution, Recipe, Sources, firecracker,
    tool::{self, Tool},
};

use super::{
    Check, Severity,
    folders::{Contents, folder_with_room},
    programs_among,
};
use crate::config::HostSettings;

/// What the next start has to download.
#[derive(Debug, Clone, Copy)]
pub(super) struct Downloads {
    sources: Sources,
    engine: Engine,
    firecracker: bool,
    kernel: bool,
    container_tools: bool,
    base: bool,
    /// They would only update a home that starts without them.
    are_optional: bool,
}

impl Downloads {
    pub fn needed(home: &Home, settings: &HostSettings, engine: Engine, cache: &Cache, sources: Sources) -> Self {
        let (has_vms, base) = (engine != Engine::Container, !Recipe::BASE.is_cached(cache, sources));
        let firecracker =
            has_vms && settings.firecracker_dir.is_none() && firecracker::cached(cache, sources).is_none();
        let (kernel, container_tools) =
            (has_vms && Debian::cached(cache).is_none(), !has_vms && ContainerTools::cached(cache).is_none());
        let has_earlier = if has_vms {
            !kernel || Debian::of_any_version(cache).is_some()
        } else {
            !container_tools || ContainerTools::of_any_version(cache).is_some()
        };
        let are_optional = home.has_state() && !firecracker && has_earlier;
        Self { sources, engine, firecracker, kernel, container_tools, base, are_optional }
    }

    fn needs_packages(self) -> bool {
        self.kernel || self.container_tools || self.base
    }

    fn programs(self) -> Vec<Tool> {
        let wanted: [(bool, &[Tool]); 5] = [
            (self.needs_packages(), &[tool::MMDEBSTRAP]),
            (self.kernel, &[tool::XZ]),
            (self.base, &[tool::SQFSTAR]),
            (self.firecracker && self.sources == Sources::Upstream, &[tool::CURL, tool::GZIP]),
            (self.firecracker && self.sources == Sources::Fallback, &[tool::PIP, tool::UNZIP]),
        ];
        wanted.into_iter().filter(|(is_wanted, _)| *is_wanted).flat_map(|(_, tools)| tools).copied().collect()
    }

    pub fn checks(self, cache: &Cache) -> Vec<Check> {
        if !(self.firecracker || self.needs_packages()) {
            return vec![Check::good("downloads", "none are needed to start")];
        }
        self.downgrade_optional_faults(vec![
            programs_among("downloads", &self.programs()),
            folder_with_room("cache", cache.root(), "SANDTREE_CACHE", Contents::Programs),
            folder_with_room("scratch folder", &env::temp_dir(), "TMPDIR", Contents::Programs),
            user_namespaces(),
        ])
    }

    /// These use the network.
    pub fn trials(self, cache: &Cache) -> Vec<Check> {
        let mut checks = Vec::new();
        if self.firecracker && self.sources == Sources::Upstream {
            let github = match (firecracker::check_download(), self.engine) {
                (Ok(()), _) => Check::good("GitHub", format!("has Firecracker {}", firecracker::RELEASE)),
                (Err(error), Engine::Native | Engine::Container) => Check::fault("GitHub", format!("{error:#}")),
                (Err(error), Engine::Emulated) => {
                    if firecracker::cached(cache, Sources::Fallback).is_none() {
                        checks.push(programs_among("downloads", &[tool::PIP, tool::UNZIP]));
                    }
                    Check::warning("GitHub", format!("{error:#}"))
                }
            };
            checks.push(github);
        }
        // Debian's has the kernel, and stands in for Ubuntu's.
        if self.needs_packages() {
            checks.push(match Distribution::DEBIAN.check_archive() {
                Ok(()) => Check::good("archive", "packages from Debian 13 arrive and are verified"),
                Err(error) => {
                    let fix = "set http_proxy, or install the bundle, which needs no internet";
                    Check::fault("archive", format!("can't get packages from Debian 13; {fix}\n{error:#}"))
                }
            });
        }
        self.downgrade_optional_faults(checks)
    }

    fn downgrade_optional_faults(self, mut checks: Vec<Check>) -> Vec<Check> {
        for check in checks.iter_mut().filter(|check| self.are_optional && check.severity == Severity::Fault) {
            check.severity = Severity::Warning;
        }
        checks
    }
}

/// Without root, mmdebstrap builds in a user namespace.
fn user_namespaces() -> Check {
    const SUBJECT: &str = "images";
    if geteuid().is_root() {
        return Check::good(SUBJECT, "built as root");
    }
    let uid = geteuid().to_string();
    let name = User::from_uid(geteuid()).ok().flatten().map_or(uid.clone(), |user| user.name);
    let lists = |file| {
        let ranges = fs::read_to_string(file).unwrap_or_default();
        ranges.lines().filter_map(|line| line.split(':').next()).any(|owner| owner == name || owner == uid)
    };
    // mmdebstrap itself is asked, since Ubuntu 24.04 allows it a namespace that it refuses to other programs.
    let can_unshare = || -> Result<_> {
        let mut mmdebstrap = tool::MMDEBSTRAP.command()?;
        mmdebstrap.args(["--unshare-helper", "true"]);
        tool::output(mmdebstrap)
    };
    let fix = if (Tool { program: "newuidmap", package: "uidmap" }).find().is_err() {
        "run `sudo apt-get install uidmap`".to_owned()
    } else if !lists("/etc/subuid") || !lists("/etc/subgid") {
        format!(
            "give {name} 65,536 unused ids, with `sudo usermod --add-subuids FIRST-LAST --add-subgids FIRST-LAST {name}`"
        )
    } else if can_unshare().is_err() {
        "this machine forbids them, so install the bundle, or give `up` a --rootfs".to_owned()
    } else {
        return Check::good(SUBJECT, "built without root, in a user namespace");
    };
    // Not a fault, since `up --rootfs` builds nothing.
    Check::warning(SUBJECT, format!("no image can be built without root or user namespaces: {fix}"))
}
