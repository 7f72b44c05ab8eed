//! `sandtree run`, `repl` and `contexts`.

mod editor;
mod languages;
mod repl;
mod run;
mod show;

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use sandtree_client::{Client, CreateOptions, ExpiryAction, Network, Sandbox};

use crate::{args, build, failure, print, signals::StopSignals};

/// How long a sandbox of ours runs unused, as it does if this process sleeps or is killed.
const IDLE_TIME: Duration = Duration::from_secs(3600);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a file of code in a fresh sandbox, whose template follows from the file's extension
    Run(run::Args),
    /// Run code at a prompt, where :undo takes a cell back
    Repl(repl::Args),
    /// List, restart and remove the contexts that keep a sandbox's variables
    #[command(subcommand)]
    Contexts(Contexts),
}

#[derive(clap::Subcommand)]
pub enum Contexts {
    /// List the contexts
    Ls {
        id: String,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Drop a context's state, and end the cell that it is running
    Restart { id: String, name: String },
    /// End a context
    Rm { id: String, name: String },
}

/// Where code runs.
#[derive(clap::Args)]
struct CellArgs {
    /// python, javascript, typescript, bash, sql, go, rust, java or cpp
    #[arg(long, value_name = "NAME", value_parser = languages::named)]
    language: Option<&'static languages::Language>,
    /// Run in this sandbox, which stays, and not in a fresh one
    #[arg(long = "in", value_name = "ID", conflicts_with_all = ["template", "network", "memory"])]
    sandbox: Option<String>,
    /// The context, which is made if need be [default: the language's]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The fresh sandbox's template [default: the language's]
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// What the fresh sandbox can reach: none, open, or a list such as 'pypi.org,*.github.com' [default: none]
    #[arg(long, value_name = "POLICY")]
    network: Option<Network>,
    /// The fresh sandbox's memory
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    memory: Option<u32>,
    /// Interrupt the code after this long; 0 is never
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = args::seconds)]
    timeout: Duration,
    /// Set a variable
    #[arg(short, long, value_name = "K=V", value_parser = args::pair)]
    env: Vec<(String, String)>,
    /// The folder for plots and other pictures; no file in it is replaced
    #[arg(long, value_name = "DIR", default_value = ".")]
    out: std::path::PathBuf,
}

impl CellArgs {
    fn cell(&self, code: String, language: &str) -> sandtree_client::CodeOptions {
        let cell = sandtree_client::CodeOptions::new(code).language(language).timeout(self.timeout);
        let cell = cell.context(self.context.clone().unwrap_or_default());
        self.env.iter().fold(cell, |cell, (name, value)| cell.env(name, value))
    }

    /// Runs `work` in the named sandbox, or else in a fresh one that is removed afterwards.
    async fn with_sandbox(
        &self,
        client: &Client,
        template: &str,
        work: impl AsyncFnOnce(&Sandbox, &mut StopSignals) -> Result<ExitCode>,
    ) -> Result<ExitCode> {
        if let Some(id) = &self.sandbox {
            return work(&client.sandbox(id), &mut StopSignals::catch()?).await;
        }
        let template = self.template.as_deref().unwrap_or(template);
        build::prepare(client, template).await?;
        let options = CreateOptions::template(template).idle_time(IDLE_TIME, ExpiryAction::PauseThenDelete);
        let options = self.network.iter().cloned().fold(options, CreateOptions::network);
        // Before the create, so that no signal leaves the sandbox behind.
        let mut stops = StopSignals::catch()?;
        let sandbox = client.create(self.memory.into_iter().fold(options, CreateOptions::memory_mib)).await?;
        let ended = work(&sandbox, &mut stops).await;
        let removed = failure::ignore_not_found(sandbox.delete().await);
        ended.and_then(|code| Ok(removed.map(|()| code)?))
    }
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Run(args) => return run::run(client, args).await,
        Command::Repl(args) => return repl::run(client, args).await,
        Command::Contexts(Contexts::Ls { id, json }) => {
            let heads = ["NAME", "LANGUAGE", "STATE", "CELLS", "FOLDER"];
            print::listing(&client.sandbox(id).contexts().await?, json, heads, |it| {
                let state = if it.busy {
                    "busy"
                } else if it.pid == 0 {
                    "stopped"
                } else {
                    "idle"
                };
                [it.name.clone(), it.language.clone(), state.into(), it.execution_count.to_string(), it.cwd.clone()]
            })?;
        }
        Command::Contexts(Contexts::Restart { id, name }) => drop(client.sandbox(id).restart_context(&name).await?),
        Command::Contexts(Contexts::Rm { id, name }) => client.sandbox(id).delete_context(&name).await?,
    }
    Ok(ExitCode::SUCCESS)
}
