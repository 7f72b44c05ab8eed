//! `sandtree tokens`.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use sandtree_client::{Client, Role, TokenFilter, TokenOptions};

use crate::{args, failure, json, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token, and print it; it can't be shown again
    Create(Create),
    /// List the tokens that you manage
    Ls {
        /// Only this tenant's
        #[arg(long)]
        tenant: Option<String>,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// End tokens, their open calls, and the tokens that they made
    #[command(visible_alias = "rm")]
    Revoke {
        #[arg(required = true, value_name = "TOKEN_ID")]
        ids: Vec<String>,
    },
    /// Show who the daemon takes you for
    Whoami {
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
}

// An empty tenant or sandbox, as from a shell variable that is unset, would make a token with more rights than meant.
#[derive(clap::Args)]
pub struct Create {
    /// It is made if it doesn't exist [default: yours]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    tenant: Option<String>,
    /// viewer only reads, user works in its tenant, and admin operates the daemon
    #[arg(long, default_value = "user", value_parser = args::choice::<Role>)]
    role: Role,
    /// It works on this sandbox alone, and ends with it
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    sandbox: Option<String>,
    /// How long it works, such as 90s, 10m, 2h or 7d [default: as long as yours]
    #[arg(long, value_name = "D", value_parser = args::duration)]
    lifetime: Option<Duration>,
    /// What it is for
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// Print a JSON object, with the token as `secret`
    #[arg(long)]
    json: bool,
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Create(create) => create.run(client).await?,
        Command::Ls { tenant, json } => {
            let tokens = client.tokens(TokenFilter::default().tenant(tenant.unwrap_or_default())).await?;
            let heads = ["ID", "TENANT", "ROLE", "SANDBOX", "CREATOR", "AGE", "EXPIRES", "DESCRIPTION"];
            print::listing(&tokens, json, heads, |token| {
                [
                    token.id.clone(),
                    token.tenant.clone(),
                    json::word(token.role()),
                    token.sandbox_id.clone(),
                    token.creator.clone(),
                    print::age(token.create_time),
                    print::time_left(token.expire_time),
                    token.description.clone(),
                ]
            })?;
        }
        Command::Revoke { ids } => return Ok(failure::for_each(&ids, async |id| revoke(client, id).await).await),
        Command::Whoami { json: true } => print::message(&client.caller().await?)?,
        Command::Whoami { json: false } => {
            let caller = client.caller().await?;
            let (role, expires) = (json::word(caller.role()), print::time_left(caller.expire_time));
            print::line(print::table([
                ["SUBJECT", "TENANT", "ROLE", "SANDBOX", "EXPIRES"].map(String::from),
                [caller.subject, caller.tenant, role, caller.sandbox_id, expires],
            ]))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Create {
    async fn run(self, client: &Client) -> Result<()> {
        let options = TokenOptions::default()
            .tenant(self.tenant.unwrap_or_default())
            .role(self.role)
            .sandbox(self.sandbox.unwrap_or_default())
            .description(self.description.unwrap_or_default());
        let made = client.create_token(self.lifetime.into_iter().fold(options, TokenOptions::lifetime)).await?;
        if self.json {
            let mut object = json::message(&made.token);
            object["secret"] = made.secret.into();
            return print::json(&object);
        }
        print::line(&made.secret)?;
        let (token, role) = (&made.token, json::word(made.token.role()));
        print::note(format_args!("made {}, with the role {role} in the tenant {}", token.id, token.tenant));
        Ok(())
    }
}

async fn revoke(client: &Client, id: &str) -> Result<()> {
    // What is no id may be the token itself, which belongs in neither an error nor the audit log.
    anyhow::ensure!(id.starts_with("tk-"), "a token's id starts with tk-; `sandtree tokens ls` lists them");
    let revoked = client.revoke_token(id).await.context(format!("can't revoke {id}"))?.revoked_tokens;
    if revoked > 1 {
        print::note(format_args!("{} that {id} made went with it", print::count(u64::from(revoked) - 1, "token")));
    }
    Ok(())
}
