//! `sandtree run`.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use sandtree_client::Client;

use super::{CellArgs, languages, show::CellPrinter};
use crate::build;

const STDIN: &str = "/dev/stdin";

#[derive(clap::Args)]
#[command(
    after_help = "Exits with the code's own exit code, 1 for an error that it raised, 124 on a time-out, or 125 \
                        for\nSandtree's own failures and for output that was cut."
)]
pub struct Args {
    /// `-` is standard input
    file: PathBuf,
    #[command(flatten)]
    cell_args: CellArgs,
    /// Read standard input to its end, and give it to the code
    #[arg(short, long)]
    interactive: bool,
}

pub async fn run(client: &Client, Args { file, cell_args, interactive }: Args) -> Result<ExitCode> {
    let from_stdin = file == Path::new("-");
    ensure!(!(from_stdin && interactive), "standard input can be the code or its input, and not both");
    let language = cell_args.language.map_or_else(|| languages::of_file(&file), Ok)?;
    let code = String::from_utf8(build::read(if from_stdin { STDIN.as_ref() } else { &file })?);
    let code = code.ok().with_context(|| format!("{} is not UTF-8", file.display()))?;
    let cell = cell_args.cell(code.strip_prefix('\u{feff}').unwrap_or(&code).into(), language.name);
    let cell = if cell_args.sandbox.is_none() { cell.env("SANDTREE_SCRIPT", "1") } else { cell };
    let cell = if interactive { cell.stdin(build::read(STDIN.as_ref())?) } else { cell };
    let stem = file.file_stem().filter(|_| !from_stdin).map_or("cell".into(), |stem| stem.to_string_lossy());
    let printer = CellPrinter { folder: &cell_args.out, stem: &stem };
    cell_args
        .with_sandbox(client, language.template, async |sandbox, stops| {
            let end = printer.run(sandbox, cell, stops, &mut None).await?;
            // Or a file that the output was sent to would pass for whole.
            ensure!(!(end.stdout_truncated && end.exit_code == 0), "the code succeeded, but its output is not whole");
            Ok(u8::try_from(end.exit_code).unwrap_or(u8::MAX).into())
        })
        .await
}
