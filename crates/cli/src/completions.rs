//! `sandtree completions`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;

pub fn run(cli: Command, shell: Shell) -> Result<ExitCode> {
    // The generator would offer hidden commands too.
    let visible = cli.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::new("sandtree").subcommands(visible), "sandtree", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
