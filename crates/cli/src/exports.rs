//! `sandtree env`.

use std::{path::Path, process::ExitCode, time::Duration};

use anyhow::{Result, bail};
use sandtree_client::{Client, Config, Role, TokenOptions, proto::SYSTEM_SOCKET};
use sandtree_home::{Home, Service};

use crate::{args, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the shell exports that point a client at this home's gateway or agent, with a new token
    Env {
        client: Api,
        /// How long the token works, such as 2h or 90d; 0 is as long as yours
        #[arg(long, value_name = "D", default_value = "7d", value_parser = args::duration)]
        lifetime: Duration,
    },
}

#[derive(Clone, clap::ValueEnum)]
pub enum Api {
    /// E2B's SDKs
    E2b,
    /// The gateway's URL and a token, for REST and for MCP over HTTP
    Http,
    /// The URL of the agent's jobs, and a token
    Agent,
}

pub async fn run(client: &Client, Command::Env { client: api, lifetime }: Command) -> Result<ExitCode> {
    exports(client, api, lifetime).await.map(|()| ExitCode::SUCCESS)
}

async fn exports(client: &Client, api: Api, lifetime: Duration) -> Result<()> {
    let home = Home::at(sandtree_client::home()?)?;
    let folder = if Config::from_home(home.root()).is_ok_and(|own| own.url == client.url()) {
        home.run_dir()
    } else if client.url().strip_prefix("unix://") == Some(SYSTEM_SOCKET) {
        Path::new(SYSTEM_SOCKET).with_file_name("")
    } else {
        bail!("only the daemon's own machine knows that address; run this there");
    };
    let url = if matches!(api, Api::Agent) { Service::AGENT } else { Service::GATEWAY }.url(&folder)?;
    let options = TokenOptions::default().role(Role::User).lifetime(lifetime).description("from `sandtree env`");
    let token = client.create_token(options).await?.secret;
    let key = sandtree_gateway::e2b_key(&token);
    let pairs = match api {
        Api::E2b => vec![("E2B_API_URL", &url), ("E2B_SANDBOX_URL", &url), ("E2B_API_KEY", &key)],
        Api::Http => vec![("SANDTREE_GATEWAY_URL", &url), ("SANDTREE_GATEWAY_TOKEN", &token)],
        Api::Agent => vec![("SANDTREE_AGENT_URL", &url), ("SANDTREE_AGENT_TOKEN", &token)],
    };
    pairs
        .iter()
        .try_for_each(|(name, value)| print::line(format_args!("export {name}='{}'", value.replace('\'', r"'\''"))))
}
