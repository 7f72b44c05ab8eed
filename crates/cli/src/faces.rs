//! `sandtree env` and `sandtree mcp`.

use std::{path::Path, process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use sandtree_client::{Client, Config, CreateOptions, ExpiryAction, Network, Role, TokenOptions, proto::SYSTEM_SOCKET};
use sandtree_gateway::mcp::{self, Source, Workspace};
use sandtree_host::{Home, Service};

use crate::{print, signals::Stops};

/// How long a sandbox of ours stays unused, as it does if this process is killed.
const LEFT_FOR: Duration = Duration::from_secs(24 * 3600);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the shell exports that point a client at this home's gateway or agent, with a new token
    Env { client: Face },
    /// Serve the Model Context Protocol on standard input and output
    Mcp(Mcp),
}

#[derive(Clone, clap::ValueEnum)]
pub enum Face {
    /// E2B's SDKs
    E2b,
    /// The gateway's URL and a token, for REST and for MCP over HTTP
    Http,
    /// The URL of the agent's jobs, and a token
    Agent,
}

#[derive(clap::Args)]
pub struct Mcp {
    /// Work in this sandbox, which stays, and not in a fresh one
    #[arg(long = "in", value_name = "ID", conflicts_with_all = ["template", "network"])]
    sandbox: Option<String>,
    /// The fresh sandbox's template
    #[arg(long, value_name = "NAME", default_value = "python")]
    template: String,
    /// What it can reach: none, open, or a list such as 'pypi.org,*.github.com'
    #[arg(long, value_name = "POLICY", default_value = "none")]
    network: Network,
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Env { client: face } => exports(client, face).await?,
        Command::Mcp(Mcp { sandbox, template, network }) => {
            let options = CreateOptions::template(template).network(network).idle_time(LEFT_FOR, ExpiryAction::Delete);
            let source = sandbox.map_or_else(|| Source::New(options.into()), Source::Given);
            let (workspace, mut stops) = (Arc::new(Workspace::new(client.clone(), source)), Stops::catch()?);
            let served = tokio::select! {
                served = mcp::serve_stdio(workspace.clone()) => served,
                _ = stops.next() => Ok(()),
            };
            workspace.clear().await?;
            served?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn exports(client: &Client, face: Face) -> Result<()> {
    let home = Home::at(sandtree_client::home()?)?;
    let folder = if Config::from_home(home.root()).is_ok_and(|own| own.url == client.url()) {
        home.run_dir()
    } else if client.url().strip_prefix("unix://") == Some(SYSTEM_SOCKET) {
        Path::new(SYSTEM_SOCKET).with_file_name("")
    } else {
        bail!("only the daemon's own machine knows that address; run this there");
    };
    let url = if matches!(face, Face::Agent) { Service::AGENT } else { Service::GATEWAY }.url(&folder)?;
    let token =
        client.create_token(TokenOptions::default().role(Role::User).description("from `sandtree env`")).await?.secret;
    let pairs = match face {
        Face::E2b => vec![("E2B_API_URL", &url), ("E2B_SANDBOX_URL", &url), ("E2B_API_KEY", &token)],
        Face::Http => vec![("SANDTREE_GATEWAY_URL", &url), ("SANDTREE_GATEWAY_TOKEN", &token)],
        Face::Agent => vec![("SANDTREE_AGENT_URL", &url), ("SANDTREE_AGENT_TOKEN", &token)],
    };
    pairs
        .iter()
        .try_for_each(|(name, value)| print::line(format_args!("export {name}='{}'", value.replace('\'', r"'\''"))))
}
