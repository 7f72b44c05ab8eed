//! `sandtree events`.

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use futures::TryStreamExt;
use sandtree_client::{Client, EventFilter, EventKind, proto::Event};

use crate::{args, json, print};

#[derive(clap::Args)]
pub struct Args {
    /// Only this sandbox's
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    sandbox: Option<String>,
    /// Only those of sandboxes with this label
    #[arg(long, value_name = "K=V", value_parser = args::pair)]
    label: Vec<(String, String)>,
    /// Such as sandbox_created or command_ended; repeat it for several
    #[arg(long, value_delimiter = ',', value_parser = args::choice::<EventKind>)]
    kind: Vec<EventKind>,
    /// Go on after the event that had this cursor in --json
    #[arg(long)]
    cursor: Option<String>,
    /// Every tenant's; for an admin
    #[arg(long)]
    all_tenants: bool,
    /// Print a JSON object per line
    #[arg(long)]
    json: bool,
}

pub async fn run(client: &Client, args: Args) -> Result<()> {
    let mut cursor = args.cursor.unwrap_or_default();
    let mut filter = EventFilter::default().sandbox(args.sandbox.unwrap_or_default()).cursor(&cursor);
    filter = args.label.into_iter().fold(filter, |filter, (key, value)| filter.label(key, value));
    filter = args.kind.into_iter().fold(filter, EventFilter::kind);
    let mut batches = client.events(if args.all_tenants { filter.all_tenants() } else { filter }).await?;
    print::note("watching for events");
    while let Some(batch) = batches.try_next().await? {
        if batch.missed {
            print::note("some events were missed here, because the daemon restarted or this reader fell behind");
        }
        let mut lines = String::new();
        for (event, number) in batch.events.iter().zip(1..) {
            // A cursor marks the end of a batch. Going on from an earlier line must repeat events, not skip them.
            let cursor = if number == batch.events.len() { &batch.cursor } else { &cursor };
            let line = if args.json { json_line(event, cursor) } else { line(event, args.all_tenants) };
            lines.extend([&line, "\n"]);
        }
        print::stdout(lines.into()).await?;
        cursor = batch.cursor;
    }
    Ok(())
}

fn json_line(event: &Event, cursor: &str) -> String {
    let mut object = json::message(event);
    object["cursor"] = cursor.into();
    print::json_line(&object)
}

fn line(event: &Event, with_tenant: bool) -> String {
    let (time, kind) = (print::time(event.time), format!("{:19}", json::word(event.kind())));
    let tenant = if with_tenant { event.tenant.as_str() } else { "" };
    print::escape(&print::joined(&[&time, &kind, tenant, &event.sandbox_id, &event.target, &event.detail], "  "))
}
