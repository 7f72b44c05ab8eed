//! `sandtree bench`, which runs the program `sandtree-bench`.

use std::{
    env,
    ffi::OsString,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let program = env::current_exe()?.with_file_name("sandtree-bench");
    Err(Command::new(&program).args(args.arguments).exec()).with_context(|| {
        format!(
            "can't run {}; in Sandtree's source, `cargo install --path crates/bench` installs it",
            program.display()
        )
    })
}
