//! `sandtree templates`.

use std::process::ExitCode;

use anyhow::{Context, Result};
use sandtree_client::Client;

use crate::{failure, json, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the templates
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Remove templates
    Rm {
        #[arg(required = true, value_name = "TEMPLATE")]
        names: Vec<String>,
    },
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Ls { json } => {
            let heads = ["NAME", "CPUS", "MEMORY", "DISK", "AGE", "DESCRIPTION"];
            print::listing(&client.templates().await?, json, json::template, heads, |template| {
                let size = template.size.unwrap_or_default();
                [
                    template.name.clone(),
                    size.cpus.to_string(),
                    format!("{} MiB", size.memory_mib),
                    format!("{} MiB", size.disk_mib),
                    print::age(template.create_time),
                    template.description.clone(),
                ]
            })?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Rm { names } => {
            let remove =
                async |name: &String| client.delete_template(name).await.context(format!("can't remove {name}"));
            Ok(failure::for_each(&names, remove).await)
        }
    }
}
