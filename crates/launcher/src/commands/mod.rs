//! The operator's commands: `up`, `down`, `doctor`, `serve` and `bundle`.

mod bundle;
mod doctor;
mod down;
mod serve;
mod up;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Result;
use sandtree_home::Home;
use sandtree_image::Recipe;

use crate::{
    emulated,
    launch::Launch,
    native,
    role::{self, Role},
    sidecars,
};

/// The commands that run a host, as opposed to those that use one.
#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Fetch and build what is missing, and start the daemon in the background
    Up(up::Options),
    /// Pause every sandbox, and stop the daemon
    Down {
        /// Stop even if sandboxes can't be paused, or the emulated host is frozen
        #[arg(long)]
        force: bool,
    },
    /// Check what Sandtree needs, and say how to fix what is missing
    Doctor {
        /// Also try a snapshot, a rollback and a fork on the running daemon
        #[arg(long)]
        vm: bool,
    },
    /// Run the daemon in the foreground, on this machine
    Serve {
        /// Take everything from a file that `up` wrote
        #[arg(long, hide = true)]
        launch: Option<PathBuf>,
    },
    /// Put Firecracker, the kernel, crun, CRIU and images into a new folder, for machines that have no internet
    Bundle(bundle::Options),
    /// Put crun, CRIU and these recipes' images into the cache, so that a start with no network finds them
    #[command(hide = true)]
    Prefetch {
        #[arg(value_parser = Recipe::named)]
        recipes: Vec<Recipe>,
    },
    /// Run a shell script as root in the emulated host
    #[command(hide = true)]
    HostShell { script: String },
    #[command(name = role::SUBCOMMAND, hide = true)]
    HostRole { role: Role },
}

/// Runs one command. Call it outside any tokio runtime.
pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Up(options) => up::run(&home()?, &options)?,
        Command::Down { force } => down::run(&home()?, force)?,
        Command::Doctor { vm } => return doctor::run(&home()?, vm),
        Command::Serve { launch: Some(file) } => Launch::read(&file)?.serve()?,
        Command::Serve { launch: None } => serve::run(&home()?)?,
        Command::Bundle(options) => bundle::run(&home()?, &options)?,
        Command::Prefetch { recipes } => bundle::prefetch(&home()?, &recipes)?,
        Command::HostShell { script } => return host_shell(&script),
        Command::HostRole { role } => run_role(role)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn run_role(role: Role) -> Result<()> {
    match role {
        Role::NativeSupervisor => native::run_supervisor(&home()?),
        Role::EmulatedSupervisor => emulated::supervisor::run(&home()?),
        Role::EmulatedInit => emulated::init::run(),
        Role::Builder => sidecars::builder::run(&home()?),
        Role::RecipeBuilder => sidecars::recipes::run(&home()?),
        Role::Front => sidecars::front::run(&home()?),
        Role::AgentWorker => sidecars::agent::run(&home()?),
    }
}

fn host_shell(script: &str) -> Result<ExitCode> {
    let output = sandtree_home::emulated::shell(&home()?, script)?;
    io::stdout().write_all(output.stdout.as_bytes())?;
    io::stderr().write_all(output.stderr.as_bytes())?;
    Ok(u8::try_from(output.exit_code).map_or(ExitCode::FAILURE, ExitCode::from))
}

fn home() -> Result<Home> {
    Home::at(sandtree_client::home()?)
}
