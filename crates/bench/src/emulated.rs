//! Runs the rows inside the emulated host.
//!
//! Progress comes out through a FIFO, on which a shell in there waits. Polling would disturb the measurements.

use std::{io, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use sandtree_home::{
    Home,
    emulated::{shell, shell_within},
};

use crate::{Options, Report, host::DaemonHost, report::say, rows, stop};

const LIMIT: Duration = Duration::from_secs(24 * 3600);

pub fn run_outside(home: &Home, options: &Options) -> Result<Report> {
    // JSON has no line break that could end the here-document.
    let plan = serde_json::to_string(&(DaemonHost::emulated(home)?, options))?;
    let is_inside = shell(home, "command -v sandtree-bench")?.exit_code == 0;
    ensure!(is_inside, "the emulated host was started before sandtree-bench was installed; run `down` and `up`");
    let folder = format!("/run/bench-{:016x}", rand::random::<u64>());
    let made = shell(home, &format!("mkdir {folder} && mkfifo {folder}/progress"))?;
    ensure!(made.exit_code == 0, "can't prepare the emulated host: {}", made.stderr.trim());
    // The reader sees the FIFO's end when this shell exits.
    let script = format!(
        "exec 3<>{folder}/progress\n\
         sandtree-bench --inside 2>&3 <<'PLAN' &\n{plan}\nPLAN\n\
         echo $! >{folder}/pid; wait $!; code=$?; rm -r {folder}; exit $code"
    );
    let (reader_home, read) = (home.clone(), format!("IFS= read -r line <{folder}/progress && printf %s \"$line\""));
    thread::spawn(move || {
        while let Some(line) = shell_within(&reader_home, &read, LIMIT).ok().filter(|line| line.exit_code == 0) {
            say(line.stdout);
        }
    });
    let output = thread::scope(|scope| {
        let inside = scope.spawn(|| shell_within(home, &script, LIMIT));
        let mut told = false;
        while !inside.is_finished() {
            if !told && stop::signal().is_some() {
                told = shell(home, &format!("kill $(cat {folder}/pid)"))?.exit_code == 0;
                say("Cleaning up, once the current operation has ended");
            }
            thread::sleep(Duration::from_millis(100));
        }
        inside.join().ok().context("the wait for the emulated host panicked")?
    })?;
    let report: Result<Report, String> = serde_json::from_str(&output.stdout)
        .with_context(|| format!("the benchmark ended with code {} in the emulated host", output.exit_code))?;
    report.map_err(anyhow::Error::msg)
}

/// `sandtree-bench --inside`: takes its plan from standard input, and writes its outcome to standard output.
pub fn run_inside() -> Result<()> {
    stop::catch()?;
    let (host, options): (DaemonHost, Options) = serde_json::from_reader(io::stdin().lock())?;
    let outcome = rows::run(&host, &options).map_err(|error| format!("{error:#}"));
    Ok(serde_json::to_writer(io::stdout().lock(), &outcome)?)
}
