//! `sandtree bundle`.

use std::path::PathBuf;

use anyhow::Result;
use sandtree_home::Home;
use sandtree_image::{ContainerTools, Recipe, Sources, bundle};

use crate::{config::Configuration, progress::Progress, system};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The folder to make. A `sandtree` in PREFIX/bin uses it as PREFIX/lib/sandtree/bundle
    folder: PathBuf,
    /// The recipes whose images it holds
    #[arg(value_parser = Recipe::named, default_values = ["base", "python"])]
    recipes: Vec<Recipe>,
}

pub fn run(home: &Home, options: &Options) -> Result<()> {
    let (settings, cache) = (Configuration::load(&home.config_file())?.host, system::cache(home)?);
    let progress = Progress::default();
    let firecracker = settings.firecracker(&cache, false, &progress)?;
    bundle::write(&options.folder, &firecracker, &options.recipes, &cache, Sources::from_env()?, &progress)?;
    progress.finish(&format!("The bundle is in {}.", options.folder.display()));
    Ok(())
}

pub fn prefetch(home: &Home, recipes: &[Recipe]) -> Result<()> {
    let (cache, sources, progress) = (system::cache(home)?, Sources::from_env()?, Progress::default());
    ContainerTools::fetch(&cache, sources, &progress)?;
    recipes.iter().try_for_each(|recipe| recipe.build(None, &cache, sources, &progress).map(drop))
}
