//! Installs a recipe's packages on one distribution, and packs the result.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{Cache, Distribution, Report, cache, import, squash, tool, words};

const FINISH: &str = include_str!("../../../../rootfs/finish.sh");

pub struct Packages {
    pub recipe: &'static str,
    pub distribution: Distribution,
    pub list: String,
    pub setup: String,
}

impl Packages {
    pub fn cache_key(&self) -> String {
        let prefix = format!("image-{}-{}", self.recipe, self.distribution.suite);
        cache::for_this_version(&cache::key(&prefix, &[&self.list, &self.setup, FINISH, squash::OPTIONS]))
    }

    /// Returns the cache's entry.
    pub fn install(&self, cache: &Cache, report: &dyn Report) -> Result<PathBuf> {
        cache.entry(&self.cache_key(), report, |into| {
            tool::SQFSTAR.find()?;
            report.step(&format!("Building the image {} on {}", self.recipe, self.distribution.title));
            let tarball = into.join("root.tar");
            let output = fs::File::create(&tarball)?;
            let built = self.distribution.mmdebstrap(&words(&self.list), Path::new("-"), report, |command| {
                command.args(["--variant=apt", "--format=tar"]).stdout(output);
                // The scripts travel in the environment, as hooks may run as a user who can't read our files.
                command.env("SANDTREE_SETUP", &self.setup).env("SANDTREE_FINISH", FINISH);
                command.arg(r#"--customize-hook=chroot "$1" env -i PATH=/usr/sbin:/usr/bin http_proxy="${http_proxy-}" sh -c "$SANDTREE_SETUP""#);
                command.arg(r#"--customize-hook=sh -c "$SANDTREE_FINISH" finish "$1""#);
            });
            built.with_context(|| format!("can't build the image {}; `sandtree doctor` may know why", self.recipe))?;
            report.step("Packing the image");
            import::pack(fs::File::open(&tarball)?, into)?;
            Ok(fs::remove_file(tarball)?)
        })
    }
}
