//! Keeps the builders, the gateway and the agent running beside the daemon, outside any emulated host.

use std::{
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use crate::Home;

/// The subcommand with which this program must run the builder. It is to end when its standard input does.
pub const BUILDER_COMMAND: &str = "builder";
/// Likewise, for the process that builds recipes, for the gateway and for the agent.
pub const RECIPES_COMMAND: &str = "recipes-builder";
pub const GATEWAY_COMMAND: &str = "gateway";
pub const AGENT_COMMAND: &str = "agent-service";

/// For as long as this process lives. The home's address must have been published.
pub fn keep_companions(home: &Home) {
    for subcommand in [BUILDER_COMMAND, RECIPES_COMMAND, GATEWAY_COMMAND, AGENT_COMMAND] {
        keep(home, subcommand);
    }
}

fn keep(home: &Home, subcommand: &str) {
    // That path outlasts an upgrade, so the builder is always of the daemon's version.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("sandtree").arg(subcommand).env("SANDTREE_HOME", home.root()).stdin(Stdio::piped());
    thread::spawn(move || {
        let mut pause = Duration::from_millis(500);
        loop {
            // `wait` would close the pipe. The builder has said why it ended, if it could.
            let _ = command.spawn().and_then(|mut builder| (builder.stdin.take(), builder.wait()).1);
            thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_secs(8));
        }
    });
}
