//! `sandtree network`, and what a rollback says of the outside.

use std::process::ExitCode;

use anyhow::Result;
use sandtree_client::{
    Client, Network, UpdateOptions,
    proto::{NetworkMode, NetworkPolicy, SideEffects},
};

use crate::{json, print};

#[derive(clap::Args)]
pub struct Args {
    id: String,
    /// none, open, or a list such as 'pypi.org,*.github.com:443,203.0.113.0/24'
    policy: Option<Network>,
    /// In place of its present secrets; repeat it for several
    #[arg(long, value_name = "NAME")]
    secret: Vec<String>,
    /// Take all of its secrets away
    #[arg(long, conflicts_with = "secret")]
    no_secrets: bool,
    /// Print the policy as a JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(client: &Client, args: Args) -> Result<ExitCode> {
    let sandbox = client.sandbox(args.id);
    let secrets = (args.no_secrets || !args.secret.is_empty()).then_some(args.secret);
    if args.policy.is_none() && secrets.is_none() {
        let now = sandbox.info().await?.network.unwrap_or_default();
        if args.json { print::message(&now) } else { print::line(describe(&now)) }?;
        return Ok(ExitCode::SUCCESS);
    }
    let options = args.policy.into_iter().fold(UpdateOptions::default(), UpdateOptions::network_rules);
    let changed = sandbox.update(secrets.into_iter().fold(options, UpdateOptions::secrets)).await?;
    if args.json {
        print::message(&changed.network.unwrap_or_default())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The first line is as `--network` takes it.
fn describe(policy: &NetworkPolicy) -> String {
    let reach = match policy.mode() {
        NetworkMode::AllowList if policy.allow.is_empty() => "none".into(),
        NetworkMode::AllowList => print::escape(&policy.allow.join(",")),
        _ => json::network_mode(policy),
    };
    if policy.secrets.is_empty() {
        reach
    } else {
        format!("{reach}\nsecrets: {}", print::escape(&policy.secrets.join(",")))
    }
}

pub fn report(effects: &SideEffects) {
    if effects.connections.is_empty() && !effects.truncated {
        return;
    }
    let mut text = String::from("since that snapshot the sandbox sent data outside, which a rollback can't take back:");
    for effect in &effects.connections {
        let host = print::escape(&effect.host);
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let (count, age) = (print::count(effect.count.into(), "connection"), print::age(effect.last_time));
        text += &format!("\n{host}:{}  {count}, last used {age} ago", effect.port);
    }
    if effects.truncated {
        text += "\nand perhaps more, which `sandtree audit --kind connection --sandbox ID` lists";
    }
    print::note(text);
}
