//! A container's root, and what is mounted on it.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::{chroot, lchown},
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags},
    mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree},
};
use sandtree_common::{Result, Step, on_own_thread};
use sandtree_proto::guest::v1::container::PROGRAMS;
use sandtree_rootfs::Folder;

use crate::{
    cgroups::Cgroups,
    images::Part,
    proc_files::IN_PROC,
    stage::{self, Stage},
};

/// Files in memory that cover files of the disk. The workload can move them, with their folder.
pub const COVERS: [&str; 2] = ["/etc/hosts", "/etc/hostname"];

/// Something of the host's that is mounted in a container.
#[derive(Debug)]
pub struct Bind {
    pub target: String,
    /// On the stage.
    pub source: PathBuf,
    pub writable: bool,
}

fn cgroup_on_stage(name: &str) -> PathBuf {
    stage::path(&format!("cgroup-{name}"))
}

/// Puts the sources of [`binds`] on the stage. `memory` is the container's tmpfs, and `agent` has the guest agent.
pub fn bind_sources(_: &Stage, cgroups: &Cgroups, memory: &Path, agent: &Path) -> io::Result<()> {
    stage::bind(memory, &stage::path("memory"))?;
    stage::bind_read_only(agent, &stage::path("agent"))?;
    cgroups.mounts().into_iter().try_for_each(|(name, source, _)| stage::bind(&source, &cgroup_on_stage(name)))
}

/// All that a container can have, parents first. `/run` and the covers depend on its files.
pub fn binds(cgroups: &Cgroups) -> Vec<Bind> {
    let in_memory =
        |target: String, writable| Bind { source: stage::path("memory").join(&target[1..]), target, writable };
    let of_cgroup = |(name, _, writable)| Bind {
        target: format!("/sys/fs/cgroup/{name}").trim_end_matches('/').into(),
        source: cgroup_on_stage(name),
        writable,
    };
    let mut binds: Vec<_> = ["/dev", "/run"].into_iter().chain(COVERS).map(|it| in_memory(it.into(), true)).collect();
    binds.extend(IN_PROC.map(|name| in_memory(format!("/proc/{name}"), false)));
    binds.extend([
        in_memory("/sys".into(), false),
        Bind { target: PROGRAMS.into(), source: stage::path("agent"), writable: false },
    ]);
    binds.extend(cgroups.mounts().into_iter().map(of_cgroup));
    binds
}

/// The overlay on the stage, as its guest agent inherits it.
#[derive(Debug)]
pub struct Root {
    pub upper: File,
    pub merged: File,
}

impl Root {
    /// On the stage, once the overlay has its mount points.
    pub fn open() -> Result<Self> {
        // Each is in a copy that is attached nowhere, so `..` leads nowhere else.
        let detached = |mount: &str, folder: &str| {
            let copy = open_tree(CWD, mount, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
            let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
            rustix::fs::openat2(copy, folder, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).map(File::from)
        };
        let open = || {
            stage::bind_read_only("disk/upper".as_ref(), "upper".as_ref())?;
            // The workload can neither move nor remove this folder, since it is a mount point.
            io::Result::Ok(Self { upper: detached("upper", ".")?, merged: detached("root", "proc")? })
        };
        open().step("open the overlay's folders")
    }
}

/// Has the ids on a detached mount be those of a user namespace, and attaches it.
fn attach_mapped(detached: OwnedFd, ids: &File, target: &Path) -> io::Result<()> {
    let userns_fd = ids.as_raw_fd().cast_unsigned().into();
    let attributes = libc::mount_attr { attr_set: libc::MOUNT_ATTR_IDMAP, attr_clr: 0, propagation: 0, userns_fd };
    let (fd, size) = (detached.as_raw_fd(), size_of::<libc::mount_attr>());
    // SAFETY: both descriptors are open, and the pointers are to a C string and a whole `mount_attr`.
    let set = unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), libc::AT_EMPTY_PATH, &raw const attributes, size)
    };
    nix::errno::Errno::result(set)?;
    fs::create_dir(target)?;
    Ok(move_mount(detached.as_fd(), "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// `disk` is mounted already. `ids` is from [`crate::user_namespace::for_mounts`].
pub fn assemble(_: &Stage, parts: &[Arc<Part>], disk: &Path, ids: &File) -> Result<()> {
    // Relative names, since all of them must fit in one page of the overlay's options.
    std::env::set_current_dir(stage::path(""))?;
    let names: Vec<_> = (0..parts.len()).rev().map(|number| number.to_string()).collect();
    for (part, name) in parts.iter().rev().zip(&names) {
        let mounted = part.mount()?;
        if name == &names[0] {
            let image_root = File::from(mounted.try_clone()?).metadata()?;
            sandtree_rootfs::prepare_disk(disk, &image_root).step("prepare the disk's upper and work folders")?;
        }
        attach_mapped(mounted, ids, name.as_ref()).step("map the image's ids, which needs Linux 6.2")?;
    }
    let copy = open_tree(CWD, disk, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC);
    copy.map_err(io::Error::from)
        .and_then(|copy| attach_mapped(copy, ids, "disk".as_ref()))
        .step("map the disk's ids")?;
    fs::create_dir("root")?;
    let (flags, options) = (MsFlags::MS_NOATIME | MsFlags::MS_NODEV, sandtree_rootfs::overlay_options(&names, "disk"));
    mount(Some("overlay"), "root", Some("overlay"), flags, Some(&*options)).step("mount the overlay")
}

/// What a container's files allow to be mounted on them.
#[derive(Debug)]
pub struct MountPoints {
    /// If `/run` is to be in memory, the folders to make there. Their ids are the container's.
    pub run: Option<Vec<Folder>>,
    pub covers: Vec<&'static str>,
}

/// Makes the folders and files to mount on. `root` is the host's id of the container's root user.
pub fn prepare_mount_points(_: &Stage, root: u32, is_boot: bool) -> io::Result<MountPoints> {
    let hand_over = |path: &str| lchown(path, Some(root), Some(root));
    let is = |path: &str, kind: fn(&fs::Metadata) -> bool| fs::symlink_metadata(path).is_ok_and(|found| kind(&found));
    let ensure_folder = |path: &str| {
        // A link could lead a mount anywhere.
        if !is(path, fs::Metadata::is_dir) {
            let _ = fs::remove_file(path);
            fs::create_dir(path).and_then(|()| hand_over(path))?;
        }
        io::Result::Ok(())
    };
    let prepare = || {
        // From inside, so that the files' links can't lead to the host's.
        unshare(CloneFlags::CLONE_FS)?;
        chroot(stage::path("root")).and_then(|()| std::env::set_current_dir("/"))?;
        ["/dev", "/proc", "/sys"].into_iter().try_for_each(ensure_folder)?;
        let mut run =
            is_boot.then(sandtree_rootfs::folders_for_run).flatten().filter(|_| ensure_folder("/run").is_ok());
        for Folder { uid, gid, .. } in run.iter_mut().flatten() {
            (*uid, *gid) = (uid.wrapping_sub(root), gid.wrapping_sub(root));
        }
        // Best effort: a sandbox whose `/etc` is ruined, or whose disk is full, must still start.
        if is_boot {
            let _ = fs::create_dir("/etc").and_then(|()| hand_over("/etc"));
            COVERS.into_iter().for_each(|path| drop(File::create_new(path).and_then(|_| hand_over(path))));
        }
        let covers =
            COVERS.into_iter().filter(|path| is("/etc", fs::Metadata::is_dir) && is(path, fs::Metadata::is_file));
        Ok(MountPoints { run, covers: covers.collect() })
    };
    on_own_thread(prepare)
}
