//! `sandtree down`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandtree_home::{Engine, Home, emulated};
use sandtree_image::Report;

use crate::{
    daemon::{block_on, client, wait_until_ready, with_deadline},
    lock::lock,
    native,
    progress::Progress,
    system,
};

/// Every running sandbox is snapshotted within it.
const DRAIN_DEADLINE: Duration = Duration::from_secs(1800);
const FORCED_DRAIN_DEADLINE: Duration = Duration::from_secs(120);

pub fn run(home: &Home, force: bool) -> Result<()> {
    let progress = Progress::default();
    let _lock = home.running().map(|_| lock(home, &progress)).transpose()?;
    let Some(engine) = home.running() else {
        ensure!(system::daemon_for(home).is_none(), "only root can stop this machine's daemon; use sudo");
        ensure!(
            force || !native::has_sandboxes(home),
            "the daemon is not running, but its sandboxes are; to pause them, run `sandtree up` and then `sandtree down`"
        );
        progress.finish(&format!("Sandtree is not running in {}.", home.root().display()));
        return home.unpublish();
    };

    progress.step("Pausing the sandboxes");
    if engine == Engine::Emulated
        && let Err(frozen) = emulated::ping(home)
    {
        if !force {
            return Err(frozen);
        }
        emulated::power_cut(home)?;
        progress.finish("The emulated host was frozen, so its power was cut. Sandtree is down.");
        return home.unpublish();
    }
    let outcome = match drain(home, engine, force) {
        Ok(0) => String::new(),
        Ok(1) => " 1 sandbox was paused.".into(),
        Ok(count) => format!(" {count} sandboxes were paused."),
        Err(error) if force => {
            progress.note(&format!("Can't pause the sandboxes: {error:#}"));
            match engine {
                Engine::Native | Engine::Container => {
                    " Sandboxes that were running still are, for the next daemon to adopt.".into()
                }
                Engine::Emulated => " Sandboxes that were running are lost; their snapshots are not.".into(),
            }
        }
        Err(error) => {
            let advice = "can't pause the sandboxes, so nothing was stopped (`sandtree down --force` stops anyway)";
            return Err(error).context(advice);
        }
    };
    stop(home, engine, force, &progress)?;
    progress.finish(&format!("Sandtree is down.{outcome}"));
    Ok(())
}

fn drain(home: &Home, engine: Engine, force: bool) -> Result<u32> {
    // A daemon that has just died is on its way back.
    if !force {
        wait_until_ready(home, engine)?;
    }
    let deadline = if force { FORCED_DRAIN_DEADLINE } else { DRAIN_DEADLINE };
    block_on(with_deadline(home, deadline, async { Ok(client(home)?.drain().await?.paused_sandboxes) }))
}

/// Stops the daemon, and the emulated host with it, without pausing anything.
pub fn stop(home: &Home, engine: Engine, force: bool, report: &dyn Report) -> Result<()> {
    report.step("Stopping the daemon");
    match engine {
        Engine::Native | Engine::Container => native::stop(home, force)?,
        Engine::Emulated => match emulated::power_off(home) {
            Err(_) if force => {
                report.note("The emulated host did not power off, so its power was cut.");
                emulated::power_cut(home)?;
            }
            result => result?,
        },
    }
    home.unpublish()
}
