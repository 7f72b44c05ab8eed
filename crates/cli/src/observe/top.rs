//! `sandtree top`.

use std::{
    collections::HashMap,
    io::{self, IsTerminal},
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use sandtree_client::{
    Client, StatsFilter,
    proto::{ListSandboxStatsResponse as Reading, SandboxStats},
};

use crate::{args, exec, json, print};

/// Between the first two readings, which give the first rates.
const FIRST_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// Only this sandbox
    #[arg(long, value_name = "ID")]
    sandbox: Option<String>,
    /// Only those with this label
    #[arg(long, value_name = "K=V", value_parser = args::pair)]
    label: Vec<(String, String)>,
    /// Every tenant's; for an admin
    #[arg(long)]
    all_tenants: bool,
    /// How often a terminal is redrawn
    #[arg(long, value_name = "D", default_value = "2s", value_parser = args::duration)]
    interval: Duration,
    /// Print one table, even on a terminal
    #[arg(long)]
    once: bool,
    /// Print one reading, as a JSON array
    #[arg(long)]
    json: bool,
}

pub async fn run(client: &Client, args: Args) -> Result<()> {
    ensure!(args.interval >= Duration::from_millis(100), "--interval must be at least 0.1s");
    let mut filter = StatsFilter::default().sandbox(args.sandbox.unwrap_or_default());
    filter = args.label.into_iter().fold(filter, |filter, (key, value)| filter.label(key, value));
    filter = if args.all_tenants { filter.all_tenants() } else { filter };
    let mut before = client.stats(filter.clone()).await?;
    if args.json {
        return print::json(&before.stats.iter().map(json::message).collect());
    }
    let mut pause = args.interval.min(FIRST_INTERVAL);
    loop {
        tokio::time::sleep(pause).await;
        let now = client.stats(filter.clone()).await?;
        let table = table(&before, &now, args.all_tenants);
        if args.once || !io::stdout().is_terminal() {
            return print::line(table);
        }
        print::text(screen(&table, exec::terminal_size()))?;
        (before, pause) = (now, args.interval);
    }
}

fn cpu_time(stats: &SandboxStats) -> Duration {
    stats.cpu_time.and_then(|time| time.try_into().ok()).unwrap_or_default()
}

/// The busiest first.
fn table(before: &Reading, now: &Reading, with_tenants: bool) -> String {
    let time = |reading: &Reading| SystemTime::try_from(reading.time?).ok();
    let elapsed = time(now).zip(time(before)).and_then(|(now, before)| now.duration_since(before).ok());
    let earlier: HashMap<_, _> = before.stats.iter().map(|stats| (&stats.sandbox_id, cpu_time(stats))).collect();
    // There is none for a sandbox that is new, or whose count began again with a new VM.
    let percent = |stats: &SandboxStats| {
        let used = cpu_time(stats).checked_sub(*earlier.get(&stats.sandbox_id)?)?;
        Some(100.0 * used.div_duration_f64(elapsed.filter(|elapsed| !elapsed.is_zero())?))
    };
    let mut rows: Vec<_> = now.stats.iter().map(|stats| (percent(stats), stats)).collect();
    rows.sort_by(|(a, _), (b, _)| b.unwrap_or_default().total_cmp(&a.unwrap_or_default()));
    let heads = ["ID", "STATE", "CPU", "MEMORY", "DISK", "SENT", "RECEIVED", "TEMPLATE"].map(String::from);
    let mib = |used: u64, limit: u64| format!("{}/{} MiB", used >> 20, limit >> 20);
    let rows = rows.into_iter().map(|(percent, stats)| {
        [
            print::joined(&[if with_tenants { &stats.tenant } else { "" }, &stats.sandbox_id], "/"),
            json::word(stats.state()),
            percent.map(|percent| format!("{percent:.0}/{:.0}%", 100.0 * stats.cpus)).unwrap_or_default(),
            mib(stats.memory_bytes, stats.memory_limit_bytes),
            mib(stats.disk_bytes, stats.disk_limit_bytes),
            HumanBytes(stats.sent_bytes).to_string(),
            HumanBytes(stats.received_bytes).to_string(),
            stats.template.clone(),
        ]
    });
    print::table(std::iter::once(heads).chain(rows))
}

/// Draws over the last frame, and keeps within the terminal so that nothing scrolls.
fn screen(table: &str, (rows, columns): (u32, u32)) -> String {
    let (room, width) = ((rows as usize).max(3) - 1, (columns as usize).max(3) - 2);
    let mut lines: Vec<_> = table.lines().map(|line| print::cut(line, width)).collect();
    if lines.len() > room {
        let hidden = lines.split_off(room - 1).len();
        lines.push(format!("and {hidden} more"));
    }
    format!("\x1b[H{}\x1b[K\n\x1b[J", lines.join("\x1b[K\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(seconds: i64, cpu_seconds: &[(&str, i64)]) -> Reading {
        let stats = cpu_seconds.iter().map(|&(id, seconds)| SandboxStats {
            sandbox_id: id.into(),
            cpus: 2.0,
            cpu_time: Some(prost_types::Duration { seconds, nanos: 0 }),
            ..Default::default()
        });
        Reading {
            stats: stats.collect(),
            time: Some(prost_types::Timestamp { seconds, nanos: 0 }),
            ..Default::default()
        }
    }

    #[test]
    fn a_rate_needs_two_readings_of_one_vm_and_the_busiest_comes_first() {
        let before = reading(100, &[("calm", 5), ("rolled-back", 50), ("busy", 0)]);
        let now = reading(104, &[("calm", 6), ("rolled-back", 1), ("busy", 6), ("new", 9)]);
        let table = table(&before, &now, false);
        let rows = table.lines().skip(1).map(|row| row.split_whitespace().step_by(2).take(2).collect::<Vec<_>>());
        assert_eq!(
            rows.collect::<Vec<_>>(),
            [["busy", "150/200%"], ["calm", "25/200%"], ["rolled-back", "-"], ["new", "-"]]
        );
    }

    #[test]
    fn a_frame_fits_the_terminal() {
        let frame = screen("head\n123456789012345\nb\nc\nd", (4, 12)).replace("\x1b[K", "");
        assert_eq!(frame, "\x1b[Hhead\n1234567890…\nand 3 more\n\x1b[J");
    }
}
