//! `sandtree tenants`.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, builder::NonEmptyStringValueParser};
use indicatif::HumanBytes;
use sandtree_client::{
    Client,
    proto::{Quota, Tenant},
};

use crate::{failure, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the tenants, with their quotas
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Make a tenant; a quota that is left out is as config.toml says
    Create {
        name: String,
        #[command(flatten)]
        quota: QuotaArgs,
        /// Print the tenant as a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Change a tenant's quotas at once; one that is left out stays
    #[command(group(ArgGroup::new("change").required(true).multiple(true).args(
        ["reset", "sandboxes", "memory", "stored", "requests_per_second", "network", "model_tokens_per_day"]
    )))]
    Update {
        name: String,
        #[command(flatten)]
        quota: QuotaArgs,
        /// First return every quota to what config.toml says
        #[arg(long)]
        reset: bool,
        /// Print the tenant as a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Erase tenants, with their sandboxes, snapshots, templates, secrets, tokens and audit entries
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Don't ask first; needed where there is no terminal
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(clap::Args)]
pub struct QuotaArgs {
    /// The most sandboxes, paused ones included
    #[arg(long, value_name = "N")]
    sandboxes: Option<u32>,
    /// The most memory in running sandboxes
    #[arg(long, value_name = "MIB")]
    memory: Option<u64>,
    /// The most in snapshots, images, commands' output and sandboxes' disks
    #[arg(long, value_name = "MIB")]
    stored: Option<u64>,
    /// The most calls a second
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    requests_per_second: Option<u32>,
    /// The most that a sandbox can reach: none, open, or a list such as 'pypi.org,*.github.com:443'
    #[arg(long, value_name = "POLICY", value_parser = NonEmptyStringValueParser::new())]
    network: Option<String>,
    /// The most that its jobs spend on the operator's models
    #[arg(long, value_name = "N")]
    model_tokens_per_day: Option<u64>,
}

impl From<QuotaArgs> for Quota {
    fn from(args: QuotaArgs) -> Self {
        let QuotaArgs { sandboxes, memory, stored, requests_per_second, network, model_tokens_per_day } = args;
        Self { sandboxes, memory_mib: memory, stored_mib: stored, requests_per_second, network, model_tokens_per_day }
    }
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Ls { json } => list(&client.tenants().await?, json)?,
        Command::Create { name, quota, json } => show(client.create_tenant(&name, quota.into()).await?, json)?,
        Command::Update { name, quota, reset: false, json } => {
            show(client.update_tenant(&name, quota.into()).await?, json)?;
        }
        Command::Update { name, quota, reset: true, json } => {
            show(client.reset_tenant(&name, quota.into()).await?, json)?;
        }
        Command::Rm { names, yes } => {
            if !yes {
                confirm(&names)?;
            }
            let remove = async |name: &String| client.delete_tenant(name).await.context(format!("can't erase {name}"));
            return Ok(failure::for_each(&names, remove).await);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn confirm(names: &[String]) -> Result<()> {
    let warning = format!("this erases {} and all that is stored there, for good", names.join(", "));
    ensure!(io::stdin().is_terminal(), "{warning}; add --yes to do so");
    print::note(format_args!("{warning}. Go on? [y/N]"));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).context("can't read the answer")?;
    ensure!(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"), "nothing was erased");
    Ok(())
}

fn show(tenant: Tenant, json: bool) -> Result<()> {
    if json { print::message(&tenant) } else { list(&[tenant], false) }
}

fn list(tenants: &[Tenant], json: bool) -> Result<()> {
    let heads = ["NAME", "AGE", "SANDBOXES", "MEMORY", "STORED", "REQUESTS/S", "MODEL-TOKENS/DAY", "NETWORK"];
    let count = |count: Option<u64>| count.map(|count| count.to_string()).unwrap_or_default();
    let size =
        |mib: Option<u64>| mib.map(|mib| HumanBytes(mib.saturating_mul(1 << 20)).to_string()).unwrap_or_default();
    print::listing(tenants, json, heads, |tenant| {
        let quota = tenant.quota.clone().unwrap_or_default();
        [
            tenant.name.clone(),
            print::age(tenant.create_time),
            count(quota.sandboxes.map(u64::from)),
            size(quota.memory_mib),
            size(quota.stored_mib),
            count(quota.requests_per_second.map(u64::from)),
            count(quota.model_tokens_per_day),
            quota.network.unwrap_or_default(),
        ]
    })
}
