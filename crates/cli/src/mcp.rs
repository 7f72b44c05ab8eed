//! `sandtree mcp`.

use std::{
    env,
    fs::{DirBuilder, File, TryLockError},
    io::{self, Read, Write},
    os::unix::{ffi::OsStrExt, fs::DirBuilderExt},
    path::Path,
    process::ExitCode,
};

use anyhow::{Context, Result};
use sandtree_client::{Client, CreateOptions, Network, proto::NetworkPolicy};
use sandtree_gateway::mcp::{self, Delivery, Server, Workspace};
use sha2::{Digest, Sha256};

#[derive(clap::Args)]
pub struct Args {
    /// Work in this sandbox, and not in one of the client's own
    #[arg(long = "in", value_name = "ID", conflicts_with_all = ["template", "network"])]
    sandbox: Option<String>,
    /// The template of the client's sandbox
    #[arg(long, value_name = "NAME", default_value = "python")]
    template: String,
    /// What it can reach: none, open, or a list such as 'pypi.org,*.github.com'
    #[arg(long, value_name = "POLICY", default_value = "none")]
    network: Network,
}

pub async fn run(client: Client, Args { sandbox, template, network }: Args) -> Result<ExitCode> {
    let downloads = env::home_dir().context("this user has no home folder")?.join("Downloads/sandtree");
    let keys = sandtree_client::home()?.join("mcp");
    let open = move |program: &str| {
        if let Some(id) = &sandbox {
            return Ok(Workspace::given(client.clone(), id.clone()));
        }
        // With the network among these, a sandbox that was closed is never handed to a client that opens it.
        let NetworkPolicy { mode, allow, .. } = network.clone().into();
        let choices = serde_json::to_vec(&(program, &template, mode, allow))?;
        let digest = Sha256::new().chain_update(choices).chain_update(env::current_dir()?.as_os_str().as_bytes());
        let (key, lock) = take_key(&keys, &hex::encode(&digest.finalize()[..8]))
            .map_err(|error| io::Error::other(format!("can't use {}: {error}", keys.display())))?;
        // It is held until this process ends.
        std::mem::forget(lock);
        Ok(Workspace::own(client.clone(), key, CreateOptions::template(&template).network(network.clone())))
    };
    mcp::serve_stdio(Server::new(Delivery::Folder(downloads), open)).await?;
    Ok(ExitCode::SUCCESS)
}

/// The first of the keys kept under `name` that no other process has locked, or else a new one.
fn take_key(folder: &Path, name: &str) -> io::Result<(String, File)> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut number = 0;
    let mut file = loop {
        let file =
            File::options().read(true).append(true).create(true).open(folder.join(format!("{name}-{number}")))?;
        match file.try_lock() {
            Ok(()) => break file,
            Err(TryLockError::WouldBlock) => number += 1,
            Err(TryLockError::Error(error)) => return Err(error),
        }
    };
    let mut key = String::new();
    if file.read_to_string(&mut key)? == 0 {
        key = mcp::new_key();
        file.write_all(key.as_bytes())?;
        file.sync_data()?;
    }
    Ok((key, file))
}
