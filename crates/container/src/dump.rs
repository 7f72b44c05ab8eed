//! Has CRIU save a frozen container's processes.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    time::Duration,
};

use procfs::process::{MountInfo, Process};
use sandtree_common::{Error, Reason, Result, Step};
use sandtree_net::Veth;
use sandtree_proto::guest::v1::container::{MERGED_FD, UPPER_FD};
use sandtree_store::Digest;

use crate::{
    cgroup_tree, cgroups,
    criu::{self, Criu, Failure, Options},
    init::{Init, inner_pid, status, status_numbers},
    mounts::COVERS,
    saved::SavedProcesses,
    stage::Stage,
    start::Running,
    tmpfs::Scratch,
};

const DUMP_LIMIT: Duration = Duration::from_secs(300);
/// CRIU mounts these again itself.
const KERNELS_OWN: [&str; 3] = ["proc", "devpts", "mqueue"];

/// `what` is a process, or all of them.
pub fn not_saved(what: &str, why: impl std::fmt::Display) -> Error {
    let message = format!("{what} can't be saved: {why}; a snapshot of only the files would work");
    Error::new(Reason::ProcessNotSaved, message)
}

pub const ALL_PROCESSES: &str = "the sandbox's processes";

/// Writes CRIU's images. `while_stopped` runs once they are whole, and before CRIU removes the links that it has made
/// on the disk for them.
pub fn dump(
    container: &Running,
    images: &Scratch,
    shape: String,
    mut while_stopped: impl FnMut() -> Result<()>,
) -> Result<SavedProcesses> {
    let Running { host, id, init, veth, .. } = container;
    let cgroups = host.cgroups(*id);
    let saved_cgroups = cgroup_tree::save(&cgroups).map_err(|error| not_saved(ALL_PROCESSES, error))?;
    let inherited = inherited_keys(init).map_err(|error| not_saved("the guest agent", error))?;
    let options = Options {
        pid: Some(init.pid),
        leave_running: true,
        freeze_cgroup: cgroups.top().to_string_lossy().into(),
        external: [external_mounts(init).step("list the container's mounts")?, inherited[..2].into()].concat(),
        irmap_scan_paths: folders_to_search(init),
        // For deleted files that are still open. The images' tmpfs bounds them.
        ghost_limit: u32::MAX,
        // A connection that its server has not accepted yet is reset by a restore, and would otherwise fail the snapshot.
        tcp_skip_in_flight: true,
        ..Options::default()
    };
    let lock = container.lock_out_criu()?;
    let criu = Stage::enter(host, &container.programs, |stage| Criu::spawn(stage, &[], lock.into(), Vec::new()))?;

    // The whole container stays frozen. CRIU thaws that cgroup once it holds each process, and knows of no other.
    cgroups::set(&cgroups.workload(), "cgroup.freeze", 0).step("thaw the workload's own cgroup")?;
    // A packet could change a socket while CRIU reads it.
    let is_online = Veth::is_in_use(init.pid);
    if is_online {
        veth.take_down().step("stop the container's packets")?;
    }
    let at_step = |step: &str, _| if step == "post-dump" { while_stopped() } else { Ok(()) };
    let dumped = criu.run(criu::DUMP, options, images, host.time_scale.scale(DUMP_LIMIT), at_step);
    cgroups::set(&cgroups.workload(), "cgroup.freeze", 1).step("freeze the workload")?;
    if is_online {
        veth.bring_up().step("bring the container's link up")?;
    }
    match dumped {
        Ok(()) => Ok(SavedProcesses { inherited, cgroups: saved_cgroups, shape }),
        Err(Failure::Refused(errors)) => Err(blame(&errors, &cgroups.pids())),
        Err(Failure::Host(error)) => Err(error),
    }
}

/// Names the process that CRIU's errors are about. They have its id on the host.
fn blame(errors: &[String], pids: &[i32]) -> Error {
    let numbers = errors.iter().flat_map(|error| error.split(|c: char| !c.is_ascii_digit())).flat_map(str::parse);
    let process = numbers.filter(|pid| pids.contains(pid)).find_map(|pid| {
        let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
        Some(format!("process {} ({})", inner_pid(pid)?, String::from_utf8_lossy(name.trim_ascii_end()).escape_debug()))
    });
    not_saved(
        process.as_deref().unwrap_or(ALL_PROCESSES),
        errors[..errors.len().min(2)].join("; ").replace(char::is_control, " "),
    )
}

fn inherited_keys(init: &Init) -> io::Result<[String; 3]> {
    let folder = |fd| {
        let info = fs::read_to_string(init.path(&format!("fdinfo/{fd}")))?;
        let mount = status_numbers(&info, "mnt_id").first().copied().ok_or(io::ErrorKind::InvalidData)?;
        io::Result::Ok(format!("file[{mount:x}:{:x}]", fs::metadata(init.path(&format!("fd/{fd}")))?.ino()))
    };
    Ok([folder(UPPER_FD)?, folder(MERGED_FD)?, fs::read_link(init.path("fd/2"))?.to_string_lossy().into()])
}

fn mounts(init: &Init) -> io::Result<impl Iterator<Item = MountInfo>> {
    Ok(Process::new(init.pid).and_then(|process| process.mountinfo()).map_err(io::Error::other)?.into_iter())
}

/// Those of [`COVERS`] that the workload has not moved.
pub fn covers_in_place(init: &Init) -> io::Result<Vec<String>> {
    let in_place = mounts(init)?.filter(|it| COVERS.contains(&&*it.root) && it.mount_point.as_os_str() == &*it.root);
    Ok(in_place.map(|it| it.root).collect())
}

/// Names each of the host's mounts after where it belongs.
fn external_mounts(init: &Init) -> io::Result<Vec<String>> {
    let external = mounts(init)?.filter(|it| it.mount_point.parent().is_some() && !KERNELS_OWN.contains(&&*it.fs_type));
    let name = |mount: MountInfo| {
        let at = mount.mount_point.display().to_string();
        format!("mnt[{at}]:{}", if COVERS.contains(&&*mount.root) { &mount.root } else { &at })
    };
    Ok(external.map(name).collect())
}

/// An overlay can't say which file an inotify watch is on, so CRIU searches these in order, if there is a watch.
fn folders_to_search(init: &Init) -> Vec<String> {
    let entries = fs::read_dir(init.path("root")).into_iter().flatten().flatten().take(1000);
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let mut folders: Vec<_> =
        names.filter(|name| name != "proc" && name != "sys").map(|name| format!("/{name}")).collect();
    folders.sort_by_key(|folder| ["/usr", "/var", "/opt", "/lib"].contains(&folder.as_str()));
    folders
}

/// Sums up which processes there are, how they are related, and the kinds of things that they hold open. Whether saved
/// processes can be restored depends on those, and hardly on what is in their memory.
pub fn shape(pids: &[i32]) -> String {
    let describe = |&pid: &i32| {
        let status = status(pid);
        let parent = status_numbers(&status, "PPid").first().copied().and_then(inner_pid);
        let ids = ["NSpid", "NSpgid", "NSsid"].map(|name| status_numbers(&status, name).get(1).copied());
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        let kinds: BTreeSet<_> = descriptors
            .map(|fd| fd.path())
            .chain([format!("/proc/{pid}/cwd").into()])
            .map(|path| kind_of(&path))
            .collect();
        format!("{ids:?} {parent:?} {:?} {kinds:?}", fs::read_link(format!("/proc/{pid}/exe")).ok())
    };
    Digest::of(format!("{:?}", pids.iter().map(describe).collect::<BTreeSet<_>>()).as_bytes()).hex()
}

fn kind_of(descriptor: &std::path::Path) -> String {
    let target = fs::read_link(descriptor).unwrap_or_default().to_string_lossy().into_owned();
    let mut protocol = [0; 32];
    match target.split_once(":[") {
        Some(("socket", _)) => {
            let length = rustix::fs::getxattr(descriptor, "system.sockprotoname", &mut protocol[..]).unwrap_or(0);
            String::from_utf8_lossy(&protocol[..length]).into()
        }
        Some(("pipe", _)) => "pipe".into(),
        // A file that has its name on the disk is always found again.
        _ if target.ends_with(" (deleted)")
            || !target.starts_with('/')
            || ["/proc/", "/sys/"].iter().any(|it| target.starts_with(it)) =>
        {
            target
        }
        _ => "file".into(),
    }
}

impl Running {
    /// Waits until an earlier daemon's CRIU has let the processes go. Another waits for the result to be dropped.
    pub fn lock_out_criu(&self) -> Result<File> {
        let (lock, started) = (File::create(self.host.folder(self.id).join("lock"))?, std::time::Instant::now());
        while lock.try_lock().is_err() {
            if started.elapsed() > self.host.time_scale.scale(DUMP_LIMIT) {
                return Err(Error::internal("an earlier CRIU still holds the sandbox's processes"));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(lock)
    }
}
