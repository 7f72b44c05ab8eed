//! The processes that run beside the daemon, outside any emulated host. Each is a client of it, and ends with its parent.

pub mod agent;
pub mod builder;
pub mod front;
pub mod recipes;
mod unprivileged;

use std::{io, os::unix::process::CommandExt, process::Stdio, thread, time::Duration};

use sandtree_client::{Client, Config};
use sandtree_home::Home;
use tokio::runtime::{Builder, Runtime};

use crate::role::Role;

/// For as long as this process lives. The home's address must have been published.
pub fn keep_running(home: &Home) {
    for role in [Role::Builder, Role::RecipeBuilder, Role::Front, Role::AgentWorker] {
        // That path outlasts an upgrade, so a sidecar is always of the daemon's version.
        let mut command = role.command("/proc/self/exe", home);
        command.arg0("sandtree").stdin(Stdio::piped());
        thread::spawn(move || {
            let mut pause = Duration::from_millis(500);
            loop {
                // `wait` would close the pipe. The sidecar has said why it ended, if it could.
                let _ = command.spawn().and_then(|mut sidecar| (sidecar.stdin.take(), sidecar.wait()).1);
                thread::sleep(pause);
                pause = (pause * 2).min(Duration::from_secs(8));
            }
        });
    }
}

/// The parent holds the other end of a sidecar's input, and writes nothing.
fn wait_for_parent_to_end() {
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
}

fn end_with_parent() {
    thread::spawn(|| {
        wait_for_parent_to_end();
        std::process::exit(0)
    });
}

/// With the token that the daemon accepts for this subject's calls alone. It may read certificates in the home, so call it
/// before giving up root, and inside a tokio runtime.
fn narrow_client(home: &Home, subject: &str) -> anyhow::Result<Client> {
    let mut config = Config::from_home(home.root())?;
    config.token = sandtree_daemon::derived_token(subject, &config.token);
    Ok(Client::new(config)?)
}

fn runtime() -> io::Result<Runtime> {
    Builder::new_multi_thread().worker_threads(2).enable_all().build()
}
