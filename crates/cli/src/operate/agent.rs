//! The agent's process: it reads the models' keys, takes its port, gives up what it doesn't need, and ends with its parent.

use anyhow::{Context, Result};
use sandtree_agent::{Agent, Staff};
use sandtree_client::{Client, Config};
use sandtree_host::Home;

use super::{Configuration, service::Front, unprivileged};

pub fn run(home: &Home) -> Result<()> {
    let config = super::configuration(home)?;
    let front = Front::agent(&config);
    let runtime = front.runtime()?;
    let _inside = runtime.enter();
    let daemon = Client::new(Config::from_home(home.root())?)?.with_token("")?;
    // SQLite opens files by their whole paths, which will be closed to this process.
    let agent = Agent::open(daemon, &config.agent, staff(home, &config)?, unprivileged::move_in(home, "agent")?, true)?;
    let (listener, tls) = front.open(home)?;
    drop(config);

    unprivileged::enter(home, "agent")?;
    let complain = |error| crate::print::note(format_args!("the agent: {error:#}"));
    let Err(error) = runtime.block_on(sandtree_agent::serve(listener, tls, agent, complain));
    Err(error).context("can't use the agent's folder")
}

fn staff(home: &Home, config: &Configuration) -> Result<Staff> {
    let staff = Staff::new(&config.agent, home.root())
        .with_context(|| format!("can't use [agent] in {}", home.config_file().display()))?;
    let quota = config.daemon.quota.clone();
    Ok(staff.with_quota(move |tenant| tenant.parse().map_or(Some(0), |tenant| quota.of(&tenant).model_tokens_per_day)))
}

pub fn check(home: &Home, config: &Configuration) -> Result<()> {
    config.agent.enabled.then(|| staff(home, config)).transpose()?;
    Front::agent(config).check_port(home)
}
