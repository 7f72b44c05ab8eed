//! For the processes that handle untrusted input.

use std::{fs, os::unix::fs::chown, path::PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{Gid, Uid, geteuid, setgid, setgroups, setuid};
use sandtree_home::Home;

const NOBODY: u32 = 65_534;

/// Makes the folder `name` in the home the working one, and returns a path to it that does not lead through the home.
pub fn enter_folder(home: &Home, name: &str) -> Result<PathBuf> {
    let folder = home.root().join(name);
    fs::create_dir_all(&folder)
        .and_then(|()| std::env::set_current_dir(&folder))
        .with_context(|| format!("can't enter the {name}'s folder"))?;
    Ok("/proc/self/cwd".into())
}

/// Enters the folder, and gives up root. The home is closed to this process then, and the path is the one that leads past it.
pub fn drop_privileges(home: &Home, name: &str) -> Result<PathBuf> {
    let folder = enter_folder(home, name)?;
    if geteuid().is_root() {
        chown(&folder, Some(NOBODY), Some(NOBODY))?;
        let changed =
            setgroups(&[]).and_then(|()| setgid(Gid::from_raw(NOBODY))).and_then(|()| setuid(Uid::from_raw(NOBODY)));
        changed.with_context(|| format!("the {name} can't give up root"))?;
    }
    nix::sys::prctl::set_no_new_privs()?;
    Ok(folder)
}
