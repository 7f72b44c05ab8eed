//! The builder's process: it gives up what it doesn't need, and ends with its parent.

use anyhow::{Context, Result};
use sandtree_client::{Client, Config};
use sandtree_host::Home;

pub fn run(home: &Home) -> Result<()> {
    let mut config = Config::from_home(home.root())?;
    config.token = sandtree_daemon::builder_token(&config.token);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    // Now, since it may read certificates in the home.
    let client = runtime.block_on(async { Client::new(config) })?;

    let folder = super::unprivileged::enter(home, "builder")?;
    super::end_with_parent();
    let Err(error) = runtime.block_on(sandtree_builder::serve(client, folder));
    Err(error).context("can't use the builder's folder")
}
