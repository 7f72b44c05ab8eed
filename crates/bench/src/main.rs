//! The program that `sandtree bench` runs. It is apart from `sandtree`, so that building that takes less time.

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use sandtree_bench::{Measure, Options};
use sandtree_home::Home;

/// Measure this host's speed, beside Firecracker or a container runtime driven directly
#[derive(Debug, Parser)]
#[command(
    bin_name = "sandtree bench",
    after_help = "It needs this home's daemon, on an idle host with 5 GiB of memory and 12 GiB of disk free \
    (3 and 8 with --quick), and root unless the engine is emulated. The daemon must admit 100 sandboxes of 512 MiB, \
    or of 256 MiB on the container engine. \
    A missed target doesn't change the exit code."
)]
struct Args {
    #[command(flatten)]
    options: Options,
    /// Print the rows as JSON
    #[arg(long)]
    json: bool,
    /// Draw cost against depth into this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// How it starts itself in the emulated host
    #[arg(long, hide = true)]
    inside: bool,
}

fn main() -> ExitCode {
    run(Args::parse()).unwrap_or_else(|error| {
        eprintln!("sandtree: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(args: Args) -> Result<ExitCode> {
    if args.inside {
        return sandtree_bench::run_inside().map(|()| ExitCode::SUCCESS);
    }
    if let Some(file) = &args.plot {
        // Now, and not after half an hour.
        ensure!(args.options.wants(Measure::Depth), "--plot draws the measure `depth`, which --only leaves out");
        let in_folder = std::path::absolute(file)?.parent().is_some_and(|folder| folder.is_dir());
        ensure!(in_folder && !file.is_dir(), "--plot needs a file in a folder that exists, not {}", file.display());
    }
    let report = sandtree_bench::run(&Home::at(sandtree_client::home()?)?, &args.options);
    if let Some(signal) = sandtree_bench::stopped_by() {
        return Ok(ExitCode::from(u8::try_from(128 + signal)?));
    }
    let report = report?;
    let text = if args.json { serde_json::to_string_pretty(&report.rows)? + "\n" } else { report.table() };
    io::stdout().write_all(text.as_bytes())?;
    if report.emulated {
        eprintln!("These figures come from an emulated host, and can't be set beside figures from hardware.");
    }
    if let Some((file, svg)) = args.plot.zip(sandtree_bench::plot(&report)) {
        fs::write(&file, svg).with_context(|| format!("can't write {}", file.display()))?;
    }
    ensure!(report.failures.is_empty(), "{}", report.failures.join("\n"));
    Ok(ExitCode::SUCCESS)
}
