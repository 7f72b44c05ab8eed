//! Has CRIU restore a container's processes.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsFd, unix::fs::PermissionsExt},
    process::Stdio,
    time::Duration,
};

use prost::Message;
use sandtree_common::{Error, Result, Step, TimeScale};

use crate::{
    cgroup_tree,
    cgroups::Cgroups,
    criu::{self, Criu, Failure, InheritedFd, Options},
    init::Init,
    mounts::{self, Root},
    saved::SavedProcesses,
    stage::{self, Stage},
    tmpfs::Scratch,
    user_namespace::IDS,
};

const RESTORE_LIMIT: Duration = Duration::from_secs(300);

/// As in CRIU's `userns.proto`.
#[derive(Clone, PartialEq, Message)]
struct IdRange {
    #[prost(uint32, required, tag = "1")]
    first: u32,
    #[prost(uint32, required, tag = "2")]
    first_on_host: u32,
    #[prost(uint32, required, tag = "3")]
    count: u32,
}

#[derive(Clone, PartialEq, Message)]
struct IdMaps {
    #[prost(message, repeated, tag = "1")]
    users: Vec<IdRange>,
    #[prost(message, repeated, tag = "2")]
    groups: Vec<IdRange>,
}

/// Gives the processes the new container's ids, so that forks share none. The other images have only the ids inside.
fn prepare_images(images: &Scratch, root: u32) -> io::Result<()> {
    let range = vec![IdRange { first: 0, first_on_host: root, count: IDS }];
    let maps = IdMaps { users: range.clone(), groups: range }.encode_to_vec();
    let mut rewritten = 0;
    for entry in fs::read_dir(images.path())? {
        let entry = entry?;
        // The container's root user reads them.
        fs::set_permissions(entry.path(), PermissionsExt::from_mode(0o644))?;
        if entry.file_name().as_encoded_bytes().starts_with(b"userns-") {
            // Two magic numbers, then the entry after its length.
            let mut image = fs::read(entry.path())?;
            image.truncate(8);
            image.extend(u32::try_from(maps.len()).map_err(io::Error::other)?.to_le_bytes());
            fs::write(entry.path(), [image, maps.clone()].concat())?;
            rewritten += 1;
        }
    }
    // Without one, the processes would be the host's own.
    if rewritten == 1 { Ok(()) } else { Err(io::Error::other("they have no user namespace")) }
}

pub fn spawn(stage: Stage, root: &Root, console: &File, cgroups: &Cgroups) -> Result<Criu> {
    let entrances = cgroups.entrances(false).step("open the container's cgroups")?;
    Criu::spawn(stage, &[root.upper.as_fd(), root.merged.as_fd(), console.as_fd()], Stdio::null(), entrances)
}

/// Leaves the workload frozen. `set_up` gets the first process when its namespaces exist, and before its sockets do.
pub fn restore<T>(
    criu: Criu,
    (saved, images): (&SavedProcesses, &Scratch),
    (cgroups, root): (&Cgroups, u32),
    time_scale: TimeScale,
    mut set_up: impl FnMut(&Init) -> Result<T>,
) -> Result<(Init, T)> {
    prepare_images(images, root).step("prepare the saved processes")?;
    cgroup_tree::create(cgroups, &saved.cgroups, root).step("make the commands' cgroups")?;
    let binds = mounts::binds(cgroups).into_iter();
    let options = Options {
        root: stage::path("root").to_string_lossy().into(),
        external: binds.map(|bind| format!("mnt[{}]:{}", bind.target, bind.source.display())).collect(),
        inherit_fd: saved.inherited.iter().zip(3..).map(|(key, fd)| InheritedFd { key: key.clone(), fd }).collect(),
        ..Options::default()
    };
    let mut started = None;
    let at_step = |step: &str, pid| match step {
        "setup-namespaces" => {
            let init = Init::open(pid).step("watch the guest agent")?;
            set_up(&init).map(|made| started = Some((init, made)))
        }
        "pre-resume" => {
            let agent = started.as_ref().map_or(0, |(init, _)| init.pid);
            cgroup_tree::populate(cgroups, &saved.cgroups, agent).step("move the processes to their cgroups")
        }
        _ => Ok(()),
    };
    match criu.run(criu::RESTORE, options, images, time_scale.scale(RESTORE_LIMIT), at_step) {
        Ok(()) => {}
        Err(Failure::Refused(errors)) => {
            let why = errors[..errors.len().min(2)].join("; ");
            return Err(Error::new(sandtree_common::Reason::ProcessNotSaved, why.replace(char::is_control, " ")));
        }
        Err(Failure::Host(error)) => return Err(error),
    }
    cgroup_tree::freeze_as_one(cgroups, &saved.cgroups)
        .and_then(|()| cgroups.finish_restore())
        .step("freeze the workload")?;
    started.ok_or_else(|| Error::internal("CRIU restored no namespace"))
}
