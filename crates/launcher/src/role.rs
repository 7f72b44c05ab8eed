//! The processes that this program starts of itself, each as `sandtree host-role ROLE`.

use std::{ffi::OsStr, path::Path, process::Command};

use clap::ValueEnum;
use sandtree_home::Home;

pub const SUBCOMMAND: &str = "host-role";

/// All that the front inherits. A model's key may be in any variable, since `key_env` names it.
const FRONT_VARIABLES: [&str; 4] = ["HOME", "LD_LIBRARY_PATH", "RUST_BACKTRACE", "TMPDIR"];

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Role {
    NativeSupervisor,
    EmulatedSupervisor,
    /// `init.sh` starts it, inside the emulated host.
    EmulatedInit,
    Builder,
    RecipeBuilder,
    Front,
    AgentWorker,
}

impl Role {
    /// Runs `program` in this role, for `home`.
    pub fn command(self, program: impl AsRef<Path>, home: &Home) -> Command {
        let mut command = Command::new(program.as_ref());
        command.arg(SUBCOMMAND).args(self.to_possible_value().iter().map(|value| OsStr::new(value.get_name())));
        if self == Self::Front {
            let kept = FRONT_VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
            command.env_clear().envs(kept);
        }
        command.env("SANDTREE_HOME", home.root());
        command
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_front_inherits_no_variable_that_could_hold_a_models_key() {
        let folder = tempfile::tempdir().unwrap();
        // `sh` takes the subcommand for a script's name.
        std::fs::write(folder.path().join(SUBCOMMAND), "echo $1; export -p").unwrap();
        let home = Home::at(folder.path()).unwrap();
        let output = |role: Role| {
            let output = role.command("/bin/sh", &home).current_dir(&folder).output().unwrap();
            String::from_utf8_lossy(&output.stdout).into_owned()
        };
        let (front, worker) = (output(Role::Front), output(Role::AgentWorker));
        assert!(front.starts_with("front\n") && front.contains(" SANDTREE_HOME="));
        assert_eq!((front.contains(" PATH="), worker.contains(" PATH=")), (false, true));
    }
}
