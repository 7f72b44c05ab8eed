//! `sandtree audit`.

use std::time::SystemTime;

use anyhow::Result;
use clap::{builder::NonEmptyStringValueParser, value_parser};
use futures::TryStreamExt;
use indicatif::HumanBytes;
use sandtree_client::{AuditFilter, AuditKind, AuditOutcome, Client, proto::AuditEntry};

use crate::{args, json, print};

#[derive(clap::Args)]
pub struct Args {
    /// Only this sandbox's, which need not exist any more
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    sandbox: Option<String>,
    /// call, command, transfer or connection; repeat it for several
    #[arg(long, value_delimiter = ',', value_parser = args::choice::<AuditKind>)]
    kind: Vec<AuditKind>,
    /// ok, refused, failed or abandoned; repeat it for several
    #[arg(long, value_delimiter = ',', value_parser = args::choice::<AuditOutcome>)]
    outcome: Vec<AuditOutcome>,
    /// Only this caller's: a token's id, jwt:SUBJECT or operator
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    subject: Option<String>,
    /// From this time, such as 2030-01-31T09:00:00Z, or this long ago, such as 10m
    #[arg(long, value_name = "WHEN", value_parser = args::time_or_ago)]
    since: Option<SystemTime>,
    /// Before this time, or this long ago
    #[arg(long, value_name = "WHEN", value_parser = args::time_or_ago)]
    until: Option<SystemTime>,
    /// Only the last N that match
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    last: Option<u32>,
    /// Every tenant's, and the calls that had no valid token; for an admin
    #[arg(long)]
    all_tenants: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

impl Args {
    fn filter(&self) -> AuditFilter {
        let mut filter = self.sandbox.iter().fold(AuditFilter::default(), AuditFilter::sandbox);
        filter = self.kind.iter().copied().fold(filter, AuditFilter::kind);
        filter = self.outcome.iter().copied().fold(filter, AuditFilter::outcome);
        filter = self.subject.iter().fold(filter, AuditFilter::subject);
        filter = self.since.into_iter().fold(filter, AuditFilter::since);
        filter = self.until.into_iter().fold(filter, AuditFilter::until);
        filter = self.last.into_iter().fold(filter, |filter, last| filter.newest_first().limit(last));
        if self.all_tenants { filter.all_tenants() } else { filter }
    }
}

/// The log can be larger than memory, so it is printed a page at a time.
pub async fn run(client: &Client, args: Args) -> Result<()> {
    let mut pages = client.audit_pages(args.filter());
    let mut printer = Printer { json: args.json, tenants: args.all_tenants, begun: false };
    let (mut newest, mut pushed_out) = (Vec::new(), (0, None));
    while let Some(page) = pages.try_next().await? {
        pushed_out = (page.pushed_out_entries, page.pushed_out_time);
        if args.last.is_some() { newest.extend(page.entries) } else { printer.page(&page.entries)? }
    }
    newest.reverse();
    printer.page(&newest)?;
    printer.finish()?;
    if let (count @ 1.., time) = pushed_out {
        let time = print::time(time);
        print::note(format_args!("to keep the log within its size, entries up to {time} were removed early: {count}"));
    }
    Ok(())
}

struct Printer {
    json: bool,
    tenants: bool,
    begun: bool,
}

impl Printer {
    fn page(&mut self, entries: &[AuditEntry]) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let begun = std::mem::replace(&mut self.begun, true);
        if self.json {
            let objects: Vec<_> = entries.iter().map(|entry| print::json_line(&json::message(entry))).collect();
            return print::text(format_args!("{}\n  {}", if begun { ',' } else { '[' }, objects.join(",\n  ")));
        }
        let table = self.table(entries);
        print::line(table.split_once('\n').filter(|_| begun).map_or(table.as_str(), |(_, rows)| rows))
    }

    fn finish(self) -> Result<()> {
        match (self.json, self.begun) {
            (true, true) => print::line("\n]"),
            (true, false) => print::line("[]"),
            (false, true) => Ok(()),
            (false, false) => print::line(self.table(&[])),
        }
    }

    fn table(&self, entries: &[AuditEntry]) -> String {
        let heads = ["TIME", "WHO", "SANDBOX", "KIND", "ACTION", "OUTCOME", "DETAIL"].map(String::from);
        let rows = entries.iter().map(|entry| {
            let who = [if self.tenants { entry.tenant.as_str() } else { "" }, &entry.subject];
            let outcome = match entry.kind() {
                AuditKind::Gap => format!("{} left out", entry.left_out),
                _ => json::word(entry.outcome()),
            };
            let result = if entry.result.eq_ignore_ascii_case(&outcome) { "" } else { entry.result.as_str() };
            let bytes = match entry.kind() {
                AuditKind::Transfer | AuditKind::Connection if entry.sent_bytes > 0 || entry.received_bytes > 0 => {
                    format!("(sent {}, received {})", HumanBytes(entry.sent_bytes), HumanBytes(entry.received_bytes))
                }
                _ => String::new(),
            };
            [
                print::time(entry.time),
                print::joined(&who, "/"),
                entry.sandbox_id.clone(),
                json::word(entry.kind()),
                entry.action.clone(),
                print::joined(&[&outcome, result], ": "),
                print::joined(&[&entry.target, &entry.detail, &bytes], " "),
            ]
        });
        print::table(std::iter::once(heads).chain(rows))
    }
}
