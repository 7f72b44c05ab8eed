//! Saves and restores the cgroups that a container has made for its commands. CRIU could, but it would take the host's
//! limits along, and read every file of every cgroup.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    fs, io,
    path::{Component, Path},
};

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use sandtree_common::on_own_thread;
use serde::{Deserialize, Serialize};

use crate::{
    cgroups::{self, Cgroups},
    init::inner_pid,
};

const SETTINGS: [&str; 5] = ["memory.max", "memory.high", "pids.max", "cpu.max", "cpu.weight"];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SavedCgroup {
    /// Below the workload's.
    path: OsString,
    /// As the container numbers them.
    pids: Vec<i32>,
    controllers: String,
    settings: BTreeMap<String, String>,
}

/// Of a frozen container, parents first.
pub fn save(cgroups: &Cgroups) -> io::Result<Vec<SavedCgroup>> {
    let workload = cgroups.workload();
    let save = |folder: &Path| {
        let path = folder.strip_prefix(&workload).map_err(io::Error::other)?;
        // CRIU has each process run some code, and would wait for ever.
        if cgroups::read(folder, "cgroup.freeze").trim() == "1" {
            return Err(io::Error::other(format!("the cgroup {path:?} is frozen")));
        }
        let settings = SETTINGS.map(|file| (file.to_owned(), cgroups::read(folder, file)));
        Ok(SavedCgroup {
            path: path.into(),
            pids: cgroups::pids_in(folder).into_iter().filter_map(inner_pid).collect(),
            controllers: cgroups::read(folder, "cgroup.subtree_control"),
            settings: settings.into_iter().filter(|(_, value)| !value.is_empty()).collect(),
        })
    };
    cgroups::tree(&workload).iter().skip(1).map(|folder| save(folder)).collect()
}

/// Makes them as the container's root user, who then owns them.
pub fn create(cgroups: &Cgroups, saved: &[SavedCgroup], root: u32) -> io::Result<()> {
    let create = || {
        setfsgid(Gid::from_raw(root));
        setfsuid(Uid::from_raw(root));
        for SavedCgroup { path, controllers, settings, .. } in saved {
            if !Path::new(path).components().all(|part| matches!(part, Component::Normal(_))) {
                return Err(io::Error::other(format!("{path:?} is no cgroup of the workload")));
            }
            let folder = cgroups.workload().join(path);
            fs::create_dir(&folder)?;
            for name in controllers.split_whitespace() {
                cgroups::set(&folder, "cgroup.subtree_control", format!("+{name}"))?;
            }
            for (file, value) in SETTINGS.iter().filter_map(|file| Some((file, settings.get(*file)?))) {
                cgroups::set(&folder, file, value)?;
            }
        }
        Ok(())
    };
    // Those ids are the thread's own.
    on_own_thread(create)
}

/// Moves each restored process to its cgroup, and freezes the workload until the guest agent thaws it.
pub fn populate(cgroups: &Cgroups, saved: &[SavedCgroup], agent: i32) -> io::Result<()> {
    let homes: HashMap<_, _> = saved.iter().flat_map(|it| it.pids.iter().map(|pid| (*pid, &it.path))).collect();
    let restored = cgroups.pids();
    cgroups.move_agent(agent)?;
    for (pid, inner) in restored.into_iter().filter(|&pid| pid != agent).filter_map(|pid| Some((pid, inner_pid(pid)?)))
    {
        match homes.get(&inner) {
            Some(path) => cgroups::set(&cgroups.workload().join(path), "cgroup.procs", pid)?,
            None => cgroups::set(&cgroups.top().join("agent"), "cgroup.procs", pid)?,
        }
    }
    // Not the workload's own cgroup yet, since CRIU is in that.
    let mut outermost = saved.iter().filter(|it| Path::new(&it.path).components().count() == 1);
    outermost.try_for_each(|it| cgroups::set(&cgroups.workload().join(&it.path), "cgroup.freeze", 1))
}

/// For after CRIU has ended: leaves the workload frozen as the guest agent would have, by its own cgroup alone.
pub fn freeze_as_one(cgroups: &Cgroups, saved: &[SavedCgroup]) -> io::Result<()> {
    cgroups::set(&cgroups.workload(), "cgroup.freeze", 1)?;
    // The guest agent runs again, and may have removed one that was empty.
    let thaw = |it: &SavedCgroup| cgroups::set(&cgroups.workload().join(&it.path), "cgroup.freeze", 0);
    saved.iter().map(thaw).for_each(drop);
    Ok(())
}
