//! `sandtree up`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use sandtree_home::{Engine, Home};
use sandtree_image::{Cache, Debian, Image, Recipe, Report, Settings, Sources};

use crate::{
    checks::{self, SHARED_KERNEL},
    config::{Configuration, EngineChoice},
    daemon::wait_until_ready,
    emulated,
    endpoint::Endpoint,
    engine::{Conditions, offer_to_move},
    fingerprint::Fingerprint,
    launch::Launch,
    lock::lock,
    moving::move_state,
    native,
    plan::Plan,
    progress::Progress,
    system, template,
};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// What runs the sandboxes. [default: `engine` in config.toml, or the one that the home has used, or auto]
    #[arg(long, value_enum)]
    engine: Option<EngineChoice>,
    /// First take over the state of the emulated host in this home, which may be the present one
    #[arg(long, value_name = "HOME")]
    move_from: Option<PathBuf>,
    /// Make the template from this root file system: a tarball (plain, gzip, xz or zstd) or an ext4 file
    #[arg(long, value_name = "FILE", group = "source")]
    rootfs: Option<PathBuf>,
    /// Make the template from this recipe, even if it was imported before
    #[arg(long, value_name = "NAME", group = "source", value_parser = Recipe::named)]
    recipe: Option<Recipe>,
    /// The template that --rootfs or --recipe makes [default: base, or the recipe's name]
    #[arg(long, value_name = "NAME", requires = "source")]
    template: Option<String>,
}

pub fn run(home: &Home, options: &Options) -> Result<()> {
    let progress = Progress::default();
    if let Some(daemon) = system::daemon_for(home) {
        ensure!(
            options.rootfs.is_none() && options.recipe.is_none(),
            "only root can change this machine's templates; use sudo"
        );
        progress.finish(&format!("Sandtree is already up: {}.", system::describe(daemon)?));
        return Ok(());
    }
    if let Some(from) = &options.move_from {
        // As in a new home, whatever the configuration says of the old state.
        let conditions = Conditions { stored_by: None, ..Conditions::gather(home, options.engine.unwrap_or_default()) };
        let (engine, reason) = conditions.choose()?;
        ensure!(engine != Engine::Emulated, "there is no other engine to move to, because {reason}");
        home.create().and_then(|()| move_state(&Home::at(from)?, home, &progress))?;
        home.set_local_engine(engine)?;
    }
    let (mut config, cache) = (Configuration::of(home)?, system::cache(home)?);
    config.host.engine =
        options.engine.or(options.move_from.as_ref().map(|_| EngineChoice::Auto)).unwrap_or(config.host.engine);
    if let Some((running, asked)) = home.running().zip(options.engine.and_then(EngineChoice::engine)) {
        ensure!(running == asked, "Sandtree is up on the {running} engine; stop it with `sandtree down` first");
    }
    let fingerprint = Fingerprint::of(home, &config)?;
    let to_start = home.running().is_none().then(|| checks::require(home, &config, &cache)).transpose()?;
    home.create()?;
    // First, so that a bad file starts nothing.
    let asked_for: Option<(Vec<Image>, Settings)> = match (&options.rootfs, &options.recipe) {
        (Some(file), _) => Some((vec![sandtree_image::import(&cache, file, &progress)?], Settings::default())),
        (None, Some(recipe)) => {
            Some((recipe.build(None, &cache, Sources::from_env()?, &progress)?, recipe.settings()?))
        }
        (None, None) => None,
    };

    let local = to_start.filter(|&engine| engine != Engine::Emulated);
    // The service gets no arguments.
    if let Some(engine) = local.filter(|_| options.engine.is_some()) {
        home.set_local_engine(engine)?;
    }
    let started_unit = local.is_some() && system::start_unit(home, &progress)?;
    let lock = lock(home, &progress)?;
    let started_here = home.running().is_none();
    let engine = match home.running() {
        Some(engine) => wait_until_ready(home, engine).map(|()| engine)?,
        None => fingerprint.record(home).and_then(|()| start(home, &config, &cache, &progress))?,
    };
    if let Some((parts, settings)) = asked_for {
        let name = options.template.as_deref().unwrap_or(options.recipe.unwrap_or(Recipe::BASE).name);
        template::put(home, name, &parts, settings, &progress)?;
    }
    template::ensure_base(home, &progress)?;
    drop(lock);
    if started_here {
        template::update_all(home, &progress);
    }

    let endpoints = [("gateway (E2B, MCP and REST)", Endpoint::gateway(&config)), ("agent", Endpoint::agent(&config))];
    for (name, endpoint) in endpoints.iter().filter(|_| started_here || started_unit) {
        if let Some(url) = endpoint.wait_until_ready(home)? {
            progress.note(&format!("The {name} is at {url}."));
        }
    }
    system::add_sudo_user_to_group(home, engine, &progress);
    let url = sandtree_client::Config::from_home(home.root())?.url;
    let already = if started_here || started_unit { "" } else { "already " };
    progress.finish(&format!("Sandtree is {already}up at {url}, on the {engine} engine."));
    // Last, where they are seen.
    if engine == Engine::Container {
        progress.note(SHARED_KERNEL);
    }
    offer_to_move(home, &config.host).inspect(|advice| progress.note(advice));
    fingerprint.warning(home).inspect(|warning| progress.note(&format!("{warning}.")));
    Ok(())
}

fn start(home: &Home, config: &Configuration, cache: &Cache, progress: &Progress) -> Result<Engine> {
    let plan = Plan::make(home, &config.host, cache, progress)?;
    let engine = plan.engine;
    progress.note(&format!("Engine: {engine}, because {}.", plan.reason));
    match engine {
        Engine::Native | Engine::Container => {
            native::start(home, &serde_json::to_vec(&Launch::native(home, config, &plan)?)?)?
        }
        Engine::Emulated => {
            progress.note("The emulated host is ten to fifty times slower than KVM, and is no security boundary.");
            emulated::start(home, plan, &Debian::fetch(cache, progress)?, config, progress)?;
        }
    }
    progress.step("Starting the daemon");
    if let Err(error) = wait_until_ready(home, engine) {
        // Left as it is, the next `up` would find it running, and ignore a corrected configuration.
        super::down::stop(home, engine, true, progress)?;
        return Err(error);
    }
    Ok(engine)
}
