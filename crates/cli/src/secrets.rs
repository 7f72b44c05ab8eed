//! `sandtree secrets`. A value never comes from an argument, where every user of the machine could read it.

use std::{
    env,
    fs::File,
    io::{self, BufRead, IsTerminal, Read},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result, anyhow, ensure};
use sandtree_client::{Client, proto};
use tokio::task::spawn_blocking;

use crate::{exec::TerminalMode, failure, print};

/// Far above the daemon's own limit, which it names itself. This one only stops an endless input.
const MAX_INPUT_BYTES: u64 = 64 << 10;
/// Linux drops what is typed beyond this, with the line end counted, and says nothing.
const TERMINAL_LINE_BYTES: usize = 4096;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create or replace a secret, with its value from standard input
    Put(Put),
    /// List the secrets, without their values
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Remove secrets; sandboxes that use them go on without
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(clap::Args)]
pub struct Put {
    name: String,
    /// A host whose requests carry it, such as api.github.com or '*.example.com:8443'; repeat it for several
    #[arg(long, required = true, value_delimiter = ',')]
    host: Vec<String>,
    /// The header to set
    #[arg(long, value_name = "NAME", default_value = "authorization")]
    header: String,
    /// Put "Bearer " in front of the value
    #[arg(long)]
    bearer: bool,
    /// Read the value from this file
    #[arg(long)]
    file: Option<PathBuf>,
    /// Read the value from this variable
    #[arg(long, value_name = "VARIABLE", conflicts_with = "file")]
    from_env: Option<String>,
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Put(put) => {
            let input = put.read().await?;
            let value = format!("{}{}", if put.bearer { "Bearer " } else { "" }, value(&input)?);
            let secret = proto::Secret { name: put.name, hosts: put.host, header: put.header, ..Default::default() };
            client.put_secret(secret, &value).await?;
        }
        Command::Ls { json } => {
            print::listing(&client.secrets().await?, json, ["NAME", "HEADER", "AGE", "HOSTS"], |secret| {
                [secret.name.clone(), secret.header.clone(), print::age(secret.update_time), secret.hosts.join(",")]
            })?;
        }
        Command::Rm { names } => {
            let remove = async |name: &String| client.delete_secret(name).await.context(format!("can't remove {name}"));
            return Ok(failure::for_each(&names, remove).await);
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Put {
    async fn read(&self) -> Result<Vec<u8>> {
        if let Some(name) = &self.from_env {
            // The message leaves the name out: it is the secret itself, if the user wrote `$KEY` for `KEY`.
            let value =
                env::var_os(name).context("the variable that --from-env names is not set; write it with no $")?;
            return Ok(value.into_encoded_bytes());
        }
        if let Some(path) = self.file.clone() {
            let failed = format!("can't read {}", path.display());
            return spawn_blocking(|| read_all(File::open(path)?)).await?.context(failed);
        }
        if !io::stdin().is_terminal() {
            return spawn_blocking(|| read_all(io::stdin())).await?.context("can't read standard input");
        }
        let _hidden = TerminalMode::no_echo()?;
        print::note(format_args!("type the value of {}, which isn't shown, and press Enter", self.name));
        let typed = spawn_blocking(|| {
            let mut line = Vec::new();
            io::stdin().lock().take(MAX_INPUT_BYTES + 1).read_until(b'\n', &mut line).map(|_| line)
        });
        let line = typed.await?.context("can't read the terminal")?;
        ensure!(line.len() < TERMINAL_LINE_BYTES, "a terminal cuts a line this long; use --file or --from-env");
        Ok(line)
    }
}

fn read_all(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes).map(|_| bytes)
}

/// Without what editors and `echo` add. No error quotes it.
fn value(input: &[u8]) -> Result<&str> {
    ensure!(input.len() as u64 <= MAX_INPUT_BYTES, "the value is over 64 KiB, which no header can hold");
    let text = str::from_utf8(input).map_err(|_| anyhow!("the value is not UTF-8"))?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text).trim_ascii();
    ensure!(!text.is_empty(), "the value is empty; give it on standard input, or with --file or --from-env");
    ensure!(!text.contains(char::is_control), "the value must be one line, with no control characters");
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_one_line_however_it_was_saved() {
        for saved in ["Bearer k3y", "Bearer k3y\n", "\u{feff}Bearer k3y\r\n", " Bearer k3y \n\n"] {
            assert_eq!(value(saved.as_bytes()).unwrap(), "Bearer k3y");
        }
        let endless = read_all(io::repeat(b'k')).unwrap();
        assert!(endless.len() as u64 == MAX_INPUT_BYTES + 1 && value(&endless[1..]).is_ok());
        for bad in [&b""[..], b"\n", b"k3y\nmore", b"k3y\0", b"\xff\xfek3y", &endless] {
            assert!(!value(bad).unwrap_err().to_string().contains("k3y"));
        }
    }
}
