//! `/etc/hosts`, `/etc/hostname` and the machine's id.
//!
//! Every fork has its own name. So that a restore writes nothing to the disk, the first two are bind mounts of
//! files in memory, as in a container. What the workload changes in `hosts` goes to the disk before each snapshot.

mod machine_id;

use std::{
    cell::RefCell,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use machine_id::MachineId;
use nix::mount::{MsFlags, mount};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use crate::{failure::log, overlay::Overlay, sys};

/// The name of a guest that has just booted, or that runs only to be read or snapshotted.
pub const DEFAULT_HOSTNAME: &str = "sandtree";
const MARKER: &[u8] = b" # set by Sandtree\n";
const MAX_HOSTS_BYTES: u64 = 16 << 20;

const HOSTS: &str = "/etc/hosts";
const HOSTNAME: &str = "/etc/hostname";

pub struct HostnameFiles {
    overlay: Arc<Overlay>,
    /// The files in memory.
    hosts: Option<File>,
    hostname: Option<File>,
    id: MachineId,
    /// The workload's own lines, as the disk has them.
    saved: RefCell<Vec<u8>>,
}

impl HostnameFiles {
    /// Best effort: a sandbox whose `/etc` is ruined must still boot.
    pub fn mount(overlay: Arc<Overlay>) -> Self {
        for path in [HOSTS, HOSTNAME] {
            if let Err(error) = bind_mount(path) {
                log(format_args!("set up {path}: {error}"));
            }
        }
        Self::mounted(overlay, true)
    }

    /// Unless they are `new`, the files in memory are as an earlier agent left them.
    pub fn mounted(overlay: Arc<Overlay>, new: bool) -> Self {
        let is_in_memory = |file: &File| rustix::fs::fstatfs(file).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC);
        let open = |path| sys::open_regular(Path::new(path), OFlags::RDWR).ok().filter(is_in_memory);
        let (hosts, hostname) = (open(HOSTS), open(HOSTNAME));
        let saved = covered_hosts(&overlay, OFlags::RDONLY).and_then(|file| workload_lines(&file)).unwrap_or_default();
        if let Some(hosts) = hosts.as_ref().filter(|_| new) {
            let _ = overwrite(hosts, &saved);
        }
        let name = hostname.as_ref().and_then(|file| sys::read_start(file, 256).ok()).unwrap_or_default();
        let id = MachineId::new("/".into(), String::from_utf8_lossy(name.trim_ascii()).into());
        Self { overlay, hosts, hostname, id, saved: RefCell::new(saved) }
    }

    pub fn set(&self, name: &str) {
        self.id.set(name);
        if let Some(hostname) = &self.hostname {
            let _ = overwrite(hostname, format!("{name}\n").as_bytes());
        }
        if let Some(hosts) = &self.hosts {
            let _ = workload_lines(hosts).and_then(|own| overwrite(hosts, &with_names(&own, name)));
        }
    }

    /// Keeps the workload's lines for a cold boot. On a full disk, the next snapshot tries again.
    pub fn save(&self) {
        if let Some(hosts) = &self.hosts
            && let Ok(own) = workload_lines(hosts)
            && own != *self.saved.borrow()
            && covered_hosts(&self.overlay, OFlags::WRONLY).and_then(|file| overwrite(&file, &own)).is_ok()
        {
            self.saved.replace(own);
        }
    }
}

fn bind_mount(target: &str) -> io::Result<()> {
    fs::create_dir_all("/dev/.sandtree")?;
    let source = target.replace("/etc", "/dev/.sandtree");
    for path in [&source, target] {
        sys::open_regular(Path::new(path), OFlags::RDONLY | OFlags::CREATE)?;
    }
    Ok(mount(Some(&*source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
}

/// The file on the disk, under the mount.
fn covered_hosts(overlay: &Overlay, access: OFlags) -> io::Result<File> {
    let flags = access | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(openat2(overlay.merged()?, HOSTS, flags, Mode::empty(), ResolveFlags::IN_ROOT)?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a regular file")) }
}

fn overwrite(file: &File, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, 0)?;
    file.set_len(bytes.len() as u64)
}

fn workload_lines(hosts: &File) -> io::Result<Vec<u8>> {
    let text = sys::read_start(hosts, MAX_HOSTS_BYTES + 1)?;
    if text.len() as u64 > MAX_HOSTS_BYTES { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(without_names(&text)) }
}

fn without_names(hosts: &[u8]) -> Vec<u8> {
    let lines = hosts.split_inclusive(|&byte| byte == b'\n');
    lines.filter(|line| !line.ends_with(MARKER)).collect::<Vec<_>>().concat()
}

/// Ours come first, so that the workload's last line needs no newline.
fn with_names(own: &[u8], name: &str) -> Vec<u8> {
    let ours = [b"127.0.0.1\tlocalhost", MARKER, b"::1\tlocalhost ip6-localhost ip6-loopback", MARKER];
    let lists_localhost = own.split(|&byte| byte == b'\n').any(|line| {
        let mut words = line.split(u8::is_ascii_whitespace).take_while(|word| !word.starts_with(b"#"));
        words.next() == Some(b"127.0.0.1") && words.any(|word| word == b"localhost")
    });
    let localhost = if lists_localhost { Vec::new() } else { ours.concat() };
    [&localhost[..], b"127.0.1.1\t", name.as_bytes(), MARKER, own].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_replaces_the_old_and_keeps_the_workloads_lines() {
        let own = b"# 127.0.0.1 localhost\n10.0.0.1 db";
        let renamed = with_names(&without_names(&with_names(own, "sb-old")), "sb-new");
        assert_eq!(without_names(&renamed), own);
        let text = String::from_utf8(renamed).unwrap();
        assert!(text.starts_with("127.0.0.1\tlocalhost") && text.contains("\tsb-new ") && !text.contains("sb-old"));
    }

    #[test]
    fn localhost_is_not_listed_twice() {
        let text = String::from_utf8(with_names(b"127.0.0.1 localhost\n", "sb-a")).unwrap();
        assert_eq!(text.matches("localhost").count(), 1);
    }
}
