//! A bundle holds all that a first start would download or build. It is a read-only cache.

use std::{fs, path::Path};

use anyhow::{Context, Result};

use crate::{Cache, ContainerTools, Debian, Recipe, Report, Sources, firecracker};

/// Makes the new folder `bundle` from the kernel, crun and CRIU, the recipes' images, and the Firecracker in `firecracker_dir`.
pub fn write(
    bundle: &Path,
    firecracker_dir: &Path,
    recipes: &[Recipe],
    cache: &Cache,
    sources: Sources,
    report: &dyn Report,
) -> Result<()> {
    fs::create_dir(bundle).with_context(|| format!("can't make the folder {}", bundle.display()))?;
    let mut entries = vec![Debian::fetch(cache, report)?.folder().to_owned()];
    entries.push(ContainerTools::fetch(cache, sources, report)?.folder().to_owned());
    for recipe in recipes {
        let parts = recipe.build(None, cache, sources, report)?;
        entries.extend(parts.iter().filter_map(|part| Some(part.path.parent()?.to_owned())));
    }
    report.step("Copying them into the bundle");
    for entry in entries {
        copy(&entry, &bundle.join(entry.file_name().context("a cache entry has no name")?))?;
    }
    let programs = bundle.join(firecracker::bundle_entry());
    fs::create_dir(&programs)?;
    firecracker::PROGRAMS.iter().try_for_each(|name| copy(&firecracker_dir.join(name), &programs.join(name)))
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    if !from.is_dir() {
        return fs::copy(from, to).map(drop).with_context(|| format!("can't copy {}", from.display()));
    }
    fs::create_dir_all(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy(&from.join(&name), &to.join(&name))
    })
}
