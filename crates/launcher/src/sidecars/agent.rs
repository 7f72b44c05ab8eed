//! The agent's worker runs the jobs, and is the only sidecar that reads the models' keys. It has no port: the front
//! passes it requests over a Unix socket.

use std::io::{self, Write};

use anyhow::{Context, Result};
use sandtree_agent::{Agent, Models};
use sandtree_daemon::ERASER;
use sandtree_home::Home;
use sandtree_service::tenants::Deletions;

use super::unprivileged;
use crate::{config::Configuration, endpoint::WorkerSocket};

pub fn run(home: &Home) -> Result<()> {
    let config = Configuration::of(home)?;
    if !config.agent.enabled {
        super::wait_for_parent_to_end();
        return Ok(());
    }
    super::end_with_parent();
    let runtime = super::runtime()?;
    let _inside = runtime.enter();
    let eraser = super::narrow_client(home, ERASER)?;
    let (daemon, deletions) = (eraser.with_token("")?, Deletions::watch(eraser));
    // SQLite opens files by their whole paths, which will be closed to this process.
    let folder = unprivileged::enter_folder(home, "agent")?;
    let agent = Agent::open(daemon, &config.agent, models(home, &config)?, folder, true)?;
    let listener =
        WorkerSocket::open(home).and_then(|socket| socket.bind()).context("can't make the agent's socket")?;
    drop(config);

    unprivileged::drop_privileges(home, "agent")?;
    let Err(error) = runtime.block_on(sandtree_agent::serve(listener, agent, deletions, log_error));
    Err(error).context("can't use the agent's folder")
}

fn log_error(error: anyhow::Error) {
    // It may quote a model or a guest.
    let _ = writeln!(io::stderr(), "sandtree: the agent: {}", format!("{error:#}").replace(char::is_control, " "));
}

fn models(home: &Home, config: &Configuration) -> Result<Models> {
    Models::new(&config.agent, home.root())
        .with_context(|| format!("can't use [agent] in {}", home.config_file().display()))
}

pub fn check_models(home: &Home, config: &Configuration) -> Result<()> {
    config.agent.enabled.then(|| models(home, config)).transpose().map(drop)
}
