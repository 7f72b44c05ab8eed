//! `sandtree up`.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use sandtree_client::Code;
use sandtree_host::{Engine, Home, Plan, emulated, native};
use sandtree_image::{Cache, Image, Recipe, Report, Settings, Sources};

use super::{
    Configuration, agent, block_on, client, configuration, gateway, serve::Launch, service::Front, template, trusted,
};
use crate::progress::Progress;

const READY_DEADLINE: Duration = Duration::from_secs(300);

#[derive(Debug, clap::Args)]
pub struct Options {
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
    let config = configuration(home)?;
    let (cache, sources, progress) = (Cache::from_env()?, Sources::from_env()?, Progress::default());
    home.create()?;
    // First, so that a bad file starts nothing.
    let asked_for: Option<(Vec<Image>, Settings)> = match (&options.rootfs, &options.recipe) {
        (Some(file), _) => Some((vec![sandtree_image::import(&cache, file, &progress)?], Settings::default())),
        (None, Some(recipe)) => Some((recipe.build(&cache, sources, &progress)?, recipe.settings()?)),
        (None, None) => None,
    };

    let _lock = home.lock(&progress)?;
    let was_running = home.running();
    let engine = match was_running {
        Some(engine) => wait_until_ready(home, engine).map(|()| engine)?,
        None => start(home, &config, &cache, &progress)?,
    };

    let name = options.template.as_deref().unwrap_or(options.recipe.unwrap_or(Recipe::BASE).name);
    let replaces_base = asked_for.is_some() && name == template::BASE;
    if let Some((parts, settings)) = asked_for {
        template::put(home, name, &parts, settings, &progress)?;
    }
    if !replaces_base {
        template::ensure_base(home, was_running.is_none(), &progress, || {
            Recipe::BASE.build(&cache, sources, &progress)
        })?;
    }
    let url = sandtree_client::Config::from_home(home.root())?.url;
    let already = if was_running.is_some() { "already " } else { "" };
    let fronts = [("gateway (E2B, MCP and REST)", Front::gateway(&config)), ("agent", Front::agent(&config))];
    for (name, front) in fronts.iter().filter(|_| was_running.is_none()) {
        if let Some(url) = front.wait_until_ready(home)? {
            progress.note(&format!("The {name} is at {url}."));
        }
    }
    progress.finish(&format!("Sandtree is {already}up at {url}, on the {engine} engine."));
    Ok(())
}

fn start(home: &Home, config: &Configuration, cache: &Cache, progress: &Progress) -> Result<Engine> {
    gateway::check_ports(home, config)?;
    agent::check(home, config)?;
    let plan = Plan::make(home, &config.host, cache, progress)?;
    let engine = plan.engine;
    progress.note(&format!("Engine: {engine}, because {}.", plan.reason));
    match engine {
        Engine::Native => native::start(home, &serde_json::to_vec(&Launch::native(home, config, &plan)?)?)?,
        Engine::Emulated => {
            progress.note("The emulated host is ten to fifty times slower than KVM, and is no security boundary.");
            let launch = |port| Ok(serde_json::to_vec(&Launch::emulated(home, config, port)?)?);
            emulated::start(home, plan, config, launch, trusted(config), progress)?;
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

pub fn wait_until_ready(home: &Home, engine: Engine) -> Result<()> {
    let start = Instant::now();
    loop {
        let restarts = match engine {
            Engine::Emulated => emulated::ping(home)?,
            Engine::Native => native::restarts(home),
        };
        if block_on(is_ready(home))? {
            return Ok(());
        }
        if restarts.hopeless() || home.running().is_none() {
            bail!("the daemon fails as it starts{}", home.log_ends());
        }
        if start.elapsed() > READY_DEADLINE {
            bail!("the daemon is not ready after {} s{}", READY_DEADLINE.as_secs(), home.log_ends());
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// Asks once. The call with the token shows that the daemon on the port is this home's.
pub async fn is_ready(home: &Home) -> Result<bool> {
    let client = client(home)?;
    let ask = async { Ok::<_, sandtree_client::Error>(client.health().await? && client.daemon().await.map(|_| true)?) };
    match tokio::time::timeout(Duration::from_secs(10), ask).await {
        Ok(Err(error)) if error.code() == Code::Unauthenticated => Err(error.into()),
        answer => Ok(matches!(answer, Ok(Ok(true)))),
    }
}
