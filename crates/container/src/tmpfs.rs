//! A container's files in memory: `/dev` with `/dev/shm`, `/run` if the image asks for that, `/etc/hosts` and
//! `/etc/hostname`. The host mounts and saves them, so they need no CRIU, and share pages with earlier snapshots.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs::{self, File, Permissions},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::{MetadataExt, PermissionsExt, lchown, symlink},
    },
    path::{Component, Path, PathBuf},
};

use nix::mount::MsFlags;
use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags, makedev},
    mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags},
};
use sandtree_rootfs::{Folder, attributes, copy_content};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::user_namespace::IDS;

/// The folders that a snapshot holds. The host makes the others anew.
const SAVED: [&str; 3] = ["dev", "etc", "run"];
const MANIFEST: &str = "tmpfs.json";
/// With their major and minor numbers. None of them reaches anything of the host's.
const DEVICES: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];
const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// A tmpfs that is attached nowhere, and so ends with this, even if the daemon is killed.
#[derive(Debug)]
pub struct Scratch(pub OwnedFd);

impl Scratch {
    pub fn new(max_bytes: u64) -> io::Result<Self> {
        let context = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "size", max_bytes.to_string())?;
        mount::fsconfig_set_string(&context, "mode", "755")?;
        mount::fsconfig_create(&context)?;
        Ok(Self(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_NODEV)?))
    }

    pub fn path(&self) -> PathBuf { format!("/proc/self/fd/{}", self.0.as_raw_fd()).into() }

/// Freeing its pages takes a millisecond for each 8 MiB.
pub fn drop_in_background(self) {
let _ = std::thread::Builder::new().spawn(|| drop(self));
}
}

/// It may take half of the container's memory, as `/dev/shm` may in a VM.
pub fn mount(target: &Path, memory_bytes: u64) -> io::Result<()> {
    fs::create_dir(target)?;
    let options = format!("size={},nr_inodes=65536,mode=755", memory_bytes / 2);
    Ok(nix::mount::mount(Some("tmpfs"), target, Some("tmpfs"), MsFlags::MS_NOSUID, Some(&*options))?)
}

/// `root` is the host's id of the container's root user.
fn on_host(id: u32, root: u32) -> u32 {
    // The kernel shows an id that it can't map as this one.
    root + if id < IDS { id } else { IDS - 2 }
}

const ACCESS_LIST: &[u8] = b"system.posix_acl";
const CAPABILITIES: &[u8] = b"security.capability";

/// Changes the ids in an extended attribute. The host sees its own there, which the next container does not share.
fn map_ids(name: &[u8], value: &mut [u8], map: impl Fn(u32) -> u32) {
    match value.as_chunks_mut::<4>().0 {
        // After its version, pairs of a tag and an id. Tags 2 and 8 are for named users and groups.
        [_, entries @ ..] if name.starts_with(ACCESS_LIST) => {
            for [_, id] in entries.as_chunks_mut::<2>().0.iter_mut().filter(|[tag, _]| matches!(tag[0], 2 | 8)) {
                *id = map(u32::from_le_bytes(*id)).to_le_bytes();
            }
        }
        [_, _, _, _, _, root] if name == CAPABILITIES => *root = map(u32::from_le_bytes(*root)).to_le_bytes(),
        _ => {}
    }
}

fn hand_over(path: &Path, mode: Option<u32>, [uid, gid]: [u32; 2], root: u32) -> io::Result<()> {
    lchown(path, Some(on_host(uid, root)), Some(on_host(gid, root)))?;
    mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode & 0o7777)))
}

fn make_device(top: &Path, (name, major, minor): (&str, u32, u32), root: u32) -> io::Result<()> {
let path = top.join("dev").join(name);
rustix::fs::mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))?;
hand_over(&path, Some(0o666), [0, 0], root)
}

/// Neither crun nor a new guest agent starts without `/dev/null`, which the workload may have removed.
pub fn ensure_null(top: &Path, root: u32) -> io::Result<()> {
let path = top.join("dev/null");
match fs::symlink_metadata(&path).map(|found| FileType::from_raw_mode(found.mode())) {
Ok(FileType::CharacterDevice | FileType::RegularFile) => return Ok(()),
Ok(FileType::Directory) => fs::remove_dir_all(&path)?,
Ok(_) => fs::remove_file(&path)?,
Err(_) => {}
}
make_device(top, ("null", 1, 3), root)
}

/// The files of a container that boots.
pub fn populate(top: &Path, run: Option<&[Folder]>, root: u32) -> io::Result<()> {
    let make = |name: &Path, mode, owner| {
        fs::create_dir(top.join(name)).and_then(|()| hand_over(&top.join(name), Some(mode), owner, root))
    };
    let folders = [("etc", 0o755), ("dev", 0o755), ("dev/pts", 0o755), ("dev/shm", 0o1777), ("dev/mqueue", 0o1777)];
    folders
        .into_iter()
        .chain(run.map(|_| ("run", 0o755)))
        .try_for_each(|(name, mode)| make(name.as_ref(), mode, [0, 0]))?;
    for Folder { path, mode, uid, gid } in run.unwrap_or_default() {
        make(path.strip_prefix("/").unwrap_or(path), *mode, [*uid, *gid])?;
    }
    DEVICES.into_iter().try_for_each(|device| make_device(top, device, root))?;
    for (path, target) in LINKS.map(|(name, target)| (top.join("dev").join(name), target)) {
        symlink(target, &path).and_then(|()| hand_over(&path, None, [0, 0], root))?;
    }
    let mut files = ["etc/hosts", "etc/hostname"].into_iter().map(|name| top.join(name));
    files.try_for_each(|path| File::create(&path).and_then(|_| hand_over(&path, Some(0o644), [0, 0], root)))
}

#[derive(Serialize, Deserialize)]
struct Entry {
    path: OsString,
    content: Content,
    mode: u32,
    owner: [u32; 2],
    modified: (i64, i64),
    attributes: Vec<(Vec<u8>, Vec<u8>)>,
}

#[derive(Serialize, Deserialize)]
enum Content {
    Folder,
    /// Its bytes are in a file that is named after its place in the list.
    File,
    /// Another name of the entry at this place.
    HardLink(usize),
    Link(OsString),
    /// A pipe, a socket or a device, with the device's number.
    Node(u64),
}

fn content_file(folder: &Path, place: usize) -> PathBuf {
    folder.join(format!("tmpfs-{place}"))
}

/// Copies the files of a frozen container into `folder`.
pub fn save(top: &Path, folder: &Path, root: u32) -> io::Result<()> {
    let (mut entries, mut first_names) = (Vec::new(), HashMap::new());
    let saved = SAVED.iter().map(|name| top.join(name)).filter(|path| path.exists());
    for found in saved.flat_map(|path| WalkDir::new(path).sort_by_file_name()) {
        let found = found?;
        let (path, metadata, place) = (found.path(), found.metadata()?, entries.len());
        let name = path.strip_prefix(top).map_err(io::Error::other)?;
        let content = match *first_names.entry(metadata.ino()).or_insert(place) {
            first if first != place => Content::HardLink(first),
            _ if metadata.is_dir() => Content::Folder,
            _ if metadata.is_symlink() => Content::Link(fs::read_link(path)?.into()),
            _ if metadata.is_file() => {
                copy_content(&File::open(path)?, &File::create_new(content_file(folder, place))?, metadata.len())?;
                Content::File
            }
            _ => Content::Node(metadata.rdev()),
        };
        let mut attributes = attributes::of_path(path)?;
        attributes.retain(|(name, _)| name.starts_with(b"user.") || name.starts_with(ACCESS_LIST) || name == CAPABILITIES);
attributes.iter_mut().for_each(|(name, value)| map_ids(name, value, |id| id.wrapping_sub(root)));
        let owner = [metadata.uid(), metadata.gid()].map(|id| id.wrapping_sub(root));
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        entries.push(Entry { path: name.into(), content, mode: metadata.mode(), owner, modified, attributes });
    }
    fs::write(folder.join(MANIFEST), serde_json::to_vec(&entries)?)
}

/// Undoes [`save`], into an empty tmpfs.
pub fn restore(top: &Path, folder: &Path, root: u32) -> io::Result<()> {
    let entries: Vec<Entry> = serde_json::from_slice(&fs::read(folder.join(MANIFEST))?)?;
    let mut folders = std::collections::HashSet::from([Path::new("")]);
    for (place, Entry { path: name, content, mode, owner, .. }) in entries.iter().enumerate() {
        let (name, malformed) = (Path::new(name), || io::Error::other(format!("the saved file {name:?} is malformed")));
        let is_plain = name.components().all(|part| matches!(part, Component::Normal(_)));
        if !is_plain || !name.parent().is_some_and(|parent| folders.contains(parent)) {
            return Err(malformed());
        }
        let (path, kind) = (top.join(name), FileType::from_raw_mode(*mode));
        let is_ours = |device| DEVICES.iter().any(|&(_, major, minor)| makedev(major, minor) == device);
        match *content {
            Content::Folder => {
                fs::create_dir(&path)?;
                folders.insert(name);
            }
            Content::File => {
                let source = File::open(content_file(folder, place))?;
                copy_content(&source, &File::create_new(&path)?, source.metadata()?.len())?;
            }
            Content::HardLink(first) => {
                fs::hard_link(top.join(&entries[..place].get(first).ok_or_else(malformed)?.path), &path)?;
                continue;
            }
            Content::Link(ref target) => symlink(target, &path)?,
            Content::Node(device) if kind != FileType::BlockDevice && (device == 0 || is_ours(device)) => {
                rustix::fs::mknodat(CWD, &path, kind, Mode::empty(), device)?;
            }
            Content::Node(_) => return Err(malformed()),
        }
        hand_over(&path, Some(*mode).filter(|_| !matches!(content, Content::Link(_))), *owner, root)?;
        
    }
    // Last, since a new file changes its folder's time, and inherits its access list.
for Entry { path, modified: (tv_sec, tv_nsec), attributes, .. } in entries.iter() {
for (name, mut value) in attributes.iter().cloned() {
map_ids(&name, &mut value, |id| on_host(id, root));
rustix::fs::lsetxattr(top.join(path), &name[..], &value, XattrFlags::empty())?; }

        let time = Timespec { tv_sec: *tv_sec, tv_nsec: *tv_nsec };
        let times = Timestamps { last_access: time, last_modification: time };
        rustix::fs::utimensat(CWD, top.join(path), &times, AtFlags::SYMLINK_NOFOLLOW)?;
    }
    Ok(())
}
