//! The builder's process: it gives up what it doesn't need, and ends with its parent.

use std::{fs, os::unix::fs::chown};

use anyhow::{Context, Result};
use nix::unistd::{Gid, Uid, geteuid, setgid, setgroups, setuid};
use sandtree_client::{Client, Config};
use sandtree_host::Home;

const NOBODY: u32 = 65_534;

pub fn run(home: &Home) -> Result<()> {
    let mut config = Config::from_home(home.root())?;
    config.token = sandtree_daemon::builder_token(&config.token);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    // Now, since it may read certificates in the home.
    let client = runtime.block_on(async { Client::new(config) })?;

    let folder = home.root().join("builder");
    fs::create_dir_all(&folder)
        .and_then(|()| std::env::set_current_dir(&folder))
        .context("can't enter the builder's folder")?;
    if geteuid().is_root() {
        chown(&folder, Some(NOBODY), Some(NOBODY))?;
        let changed =
            setgroups(&[]).and_then(|()| setgid(Gid::from_raw(NOBODY))).and_then(|()| setuid(Uid::from_raw(NOBODY)));
        changed.context("the builder can't give up root")?;
    }
    nix::sys::prctl::set_no_new_privs()?;
    super::end_with_parent();
    // The home is closed to it now, and this is the one path that leads past that.
    let Err(error) = runtime.block_on(sandtree_builder::serve(client, "/proc/self/cwd".into()));
    Err(error).context("can't use the builder's folder")
}
