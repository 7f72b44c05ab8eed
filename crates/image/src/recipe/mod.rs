//! The recipes in `rootfs/`, whose README describes their files.

mod files;
mod packages;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};
use serde::Deserialize;

use self::packages::{DEBIAN, Distribution, UBUNTU};
use crate::{Cache, Image, Report, Sources};

static ROOTFS: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../../rootfs");

/// Packages, scripts and files that make an image, and what its template runs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Recipe {
    pub name: &'static str,
}

/// A recipe's `template.toml`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    extends: Option<String>,
    /// Zero is the daemon's default.
    pub memory_mib: u32,
    pub env: BTreeMap<String, String>,
    pub start: Vec<String>,
    pub ready: Vec<String>,
}

impl Recipe {
    pub const BASE: Self = Self { name: "base" };

    /// In order of name.
    pub fn all() -> impl Iterator<Item = Self> {
        let folders = ROOTFS.dirs().filter_map(|folder| Some(Self { name: folder.path().to_str()? }));
        folders.filter(|recipe| recipe.text("packages").is_some())
    }

    pub fn named(name: &str) -> Result<Self> {
        let known = || Self::all().map(|recipe| recipe.name).collect::<Vec<_>>().join(", ");
        Self::all().find(|recipe| recipe.name == name).with_context(|| format!("the recipes are: {}", known()))
    }

    pub fn settings(&self) -> Result<Settings> {
        toml::from_str(self.text("template.toml").unwrap_or_default())
            .with_context(|| format!("can't use rootfs/{}/template.toml", self.name))
    }

    /// Whether `description` is that of an image from this recipe.
    pub fn made(&self, description: &str) -> bool {
        [UBUNTU, DEBIAN].into_iter().any(|distribution| description == self.describe(distribution))
    }

    /// The parts of the recipe's image, the lowest first, from the cache if they are there.
    pub fn build(&self, cache: &Cache, sources: Sources, report: &dyn Report) -> Result<Vec<Image>> {
        let lineage = self.lineage()?;
        let joined = |file| lineage.iter().filter_map(|recipe| recipe.text(file)).collect::<Vec<_>>().join("\n");
        let order = packages::Order { name: self.name, packages: joined("packages"), setup: joined("setup.sh") };
        // Ubuntu has its browsers only as snaps, and no JupyterLab.
        let distribution = if *self == Self::BASE { order.choose(cache, sources, report)? } else { DEBIAN };
        let mut entries = vec![order.install(distribution, cache, report)?];
        if *self != Self::BASE {
            let own = lineage.iter().map(|recipe| format!("{}/files", recipe.name));
            let folders = ["interpreter".into()].into_iter().chain(own).filter_map(|path| ROOTFS.get_dir(path));
            entries.push(files::pack(folders, cache, report)?);
        }
        entries.iter().map(|entry| Image::in_entry(entry, self.describe(distribution), &joined("warm.sh"))).collect()
    }

    fn text(&self, file: &str) -> Option<&'static str> {
        ROOTFS.get_file(format!("{}/{file}", self.name))?.contents_utf8()
    }

    /// From `base` to this one.
    fn lineage(&self) -> Result<Vec<Self>> {
        if *self == Self::BASE {
            return Ok(vec![*self]);
        }
        let parent = Self::named(self.settings()?.extends.as_deref().unwrap_or(Self::BASE.name))?;
        Ok([parent.lineage()?, vec![*self]].concat())
    }

    fn describe(&self, distribution: Distribution) -> String {
        format!("recipe {} on {}", self.name, distribution.title)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_recipe_goes_back_to_base() {
        for recipe in Recipe::all() {
            assert_eq!(recipe.lineage().unwrap()[0], Recipe::BASE);
        }
        let lineage = Recipe::named("desktop").unwrap().lineage().unwrap();
        assert_eq!(lineage.iter().map(|recipe| recipe.name).collect::<Vec<_>>(), ["base", "python", "desktop"]);
        assert!(Recipe::named("interpreter").unwrap_err().to_string().contains("base, cpp, desktop"));
    }
}
