//! `sandtree templates`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use sandtree_client::Client;

use crate::{build, failure, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make or replace a template, and print its name
    Build(Box<build::Args>),
    /// Write a template, with its image, to one file
    Export { template: String, file: PathBuf },
    /// Make or replace a template from such a file, or from a snapshot's export
    Import {
        template: String,
        file: PathBuf,
        /// Boot its files, and take none of its memory; for a file that you don't trust
        #[arg(long)]
        files_only: bool,
    },
    /// List the templates
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Let every tenant use a template; for an admin
    Share { template: String },
    /// Let only its own tenant use a template; for an admin
    Unshare { template: String },
    /// Keep N sandboxes of a template ready, for a faster create; for an admin
    Pool { template: String, n: u32 },
    /// Remove templates
    Rm {
        #[arg(required = true, value_name = "TEMPLATE")]
        names: Vec<String>,
    },
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Build(args) => build::run(client, *args).await?,
        Command::Export { template, file } => client.export_template(&template, &file).await?,
        Command::Import { template, file, files_only } => {
            print::line(client.import_template(&template, &file, files_only).await?.name)?;
        }
        Command::Ls { json } => {
            let heads = ["NAME", "TENANT", "CPUS", "MEMORY", "DISK", "SHARED", "POOL", "AGE", "DESCRIPTION"];
            print::listing(&client.templates().await?, json, heads, |template| {
                let size = template.size.unwrap_or_default();
                [
                    template.name.clone(),
                    template.tenant.clone(),
                    size.cpus.to_string(),
                    format!("{} MiB", size.memory_mib),
                    format!("{} MiB", size.disk_mib),
                    if template.shared { "yes" } else { "no" }.into(),
                    template.warm_pool.to_string(),
                    print::age(template.create_time),
                    template.description.clone(),
                ]
            })?;
        }
        Command::Share { template } => drop(client.share_template(&template, true).await?),
        Command::Unshare { template } => drop(client.share_template(&template, false).await?),
        Command::Pool { template, n } => drop(client.set_warm_pool(&template, n).await?),
        Command::Rm { names } => {
            let remove =
                async |name: &String| client.delete_template(name).await.context(format!("can't remove {name}"));
            return Ok(failure::for_each(&names, remove).await);
        }
    }
    Ok(ExitCode::SUCCESS)
}
