//! The recipes in `rootfs/`, whose README describes their files.

mod files;
mod packages;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};
use serde::Deserialize;

use self::packages::Packages;
use crate::{Cache, Distribution, Image, Report, Sources};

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
    needs_debian: bool,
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

    /// The distribution of an image from this recipe, or `None` if `description` is some other image's.
    pub fn distribution_of(&self, description: &str) -> Option<Distribution> {
        Distribution::ALL.into_iter().find(|&distribution| description == self.describe(distribution))
    }

    /// Whether [`Self::build`] has no packages to install.
    pub fn is_cached(&self, cache: &Cache, sources: Sources) -> bool {
        let cached = |distribution| self.packages(distribution).is_ok_and(|it| cache.get(&it.cache_key()).is_some());
        self.candidates(None, cache, sources).is_ok_and(|candidates| candidates.into_iter().any(cached))
    }

    /// The parts of the recipe's image, the lowest first, from the cache if they are there.
    /// `current` is the distribution of the template that they are to update.
    pub fn build(
        &self,
        current: Option<Distribution>,
        cache: &Cache,
        sources: Sources,
        report: &dyn Report,
    ) -> Result<Vec<Image>> {
        let install = |distribution| Ok((distribution, self.packages(distribution)?.install(cache, report)?));
        let (distribution, packages) = match self.candidates(current, cache, sources)?[..] {
            [first, second] => install(first).or_else(|error: anyhow::Error| {
                let error = format!("{error:#}");
                let reason = error.lines().find(|line| line.starts_with("E:")).or(error.lines().next());
                let (name, reason) = (self.name, reason.unwrap_or_default());
                report
                    .note(&format!("The image {name} will be {}, as {} failed. ({reason})", second.title, first.title));
                install(second)
            }),
            ref only => install(only[0]),
        }?;
        let mut entries = vec![packages];
        if *self != Self::BASE {
            let own = self.lineage()?.into_iter().map(|recipe| format!("{}/files", recipe.name));
            let folders = ["interpreter".into()].into_iter().chain(own).filter_map(|path| ROOTFS.get_dir(path));
            entries.push(files::pack(folders, cache, report)?);
        }
        let warm_script = self.joined("warm.sh")?;
        entries.iter().map(|entry| Image::in_entry(entry, self.describe(distribution), &warm_script)).collect()
    }

    /// The one distribution to build on, or the two to try in turn. A template keeps its distribution, so that an
    /// update changes no program's major version, and an archive that is down for a moment changes nothing.
    fn candidates(&self, current: Option<Distribution>, cache: &Cache, sources: Sources) -> Result<Vec<Distribution>> {
        for distribution in Distribution::ALL {
            if cache.bundled(&self.packages(distribution)?.cache_key()).is_some() {
                return Ok(vec![distribution]);
            }
        }
        Ok(match (sources, current) {
            _ if self.settings()?.needs_debian => vec![Distribution::DEBIAN],
            (_, Some(current)) => vec![current],
            (Sources::Fallback, None) => vec![Distribution::DEBIAN],
            (Sources::Upstream, None) => Distribution::ALL.into(),
        })
    }

    fn packages(&self, distribution: Distribution) -> Result<Packages> {
        let list = [self.joined("packages")?, self.joined(&format!("packages.{}", distribution.id))?].join("\n");
        Ok(Packages { recipe: self.name, distribution, list, setup: self.joined("setup.sh")? })
    }

    /// One file of each recipe, from `base` to this one.
    fn joined(&self, file: &str) -> Result<String> {
        Ok(self.lineage()?.iter().filter_map(|recipe| recipe.text(file)).collect::<Vec<_>>().join("\n"))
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
    fn every_recipe_but_the_desktop_tries_ubuntu_first_and_a_template_keeps_its_distribution() {
        let (cache, [ubuntu, debian]) = (Cache::at("/nonexistent"), Distribution::ALL);
        assert_eq!(ubuntu.title, "Ubuntu 24.04");
        assert_eq!(Recipe::named("desktop").unwrap().candidates(None, &cache, Sources::Upstream).unwrap(), [debian]);
        for recipe in Recipe::all().filter(|recipe| recipe.name != "desktop") {
            let candidates = |current, sources| recipe.candidates(current, &cache, sources).unwrap();
            assert_eq!(candidates(None, Sources::Upstream), [ubuntu, debian]);
            assert_eq!(candidates(None, Sources::Fallback), [debian]);
            for (current, sources) in [(ubuntu, Sources::Fallback), (debian, Sources::Upstream)] {
                assert_eq!(candidates(recipe.distribution_of(&recipe.describe(current)), sources), [current]);
            }
        }
    }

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
