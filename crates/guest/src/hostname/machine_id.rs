//! `/etc/machine-id`, which differs in every sandbox.
//!
//! It is a link to a file in memory, so a restore writes nothing to the disk, and no diff shows it. A mount, as for
//! `/etc/hostname`, would break the many Dockerfiles that remove or replace the file.

use std::{
    cell::RefCell,
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use xxhash_rust::xxh3::xxh3_128;

use super::DEFAULT_HOSTNAME;
use crate::failure::log;

const MEMORY_PATH: &str = "dev/.sandtree/machine-id";
const ETC_PATH: &str = "etc/machine-id";
/// Where this is a file, D-Bus reads it first.
const DBUS_PATH: &str = "var/lib/dbus/machine-id";

pub struct MachineId {
    root: PathBuf,
    host_name: RefCell<String>,
}

impl MachineId {
    /// `host_name` is the one that the id is of already, or empty.
    pub fn new(root: PathBuf, host_name: String) -> Self {
        Self { root, host_name: RefCell::new(host_name) }
    }

    /// The id follows from the name, so a sandbox keeps it through rollbacks, pauses and boots.
    /// Best effort: on a full disk the sandbox must still start.
    pub fn set(&self, host_name: &str) {
        // A machine that is restored only to be read must show its snapshot's files.
        if host_name == DEFAULT_HOSTNAME && !self.host_name.borrow().is_empty() {
            return;
        }
        if self.host_name.replace(host_name.into()) != host_name
            && let Err(error) = self.write(host_name)
        {
            log(format_args!("set /{ETC_PATH}: {error}"));
        }
    }

    fn write(&self, host_name: &str) -> io::Result<()> {
        let file = self.root.join(MEMORY_PATH);
        file.parent().map_or(Ok(()), fs::create_dir_all)?;
        // The workload may have put anything there, such as a pipe.
        remove(&file)?;
        fs::write(&file, format!("{:032x}\n", xxh3_128(host_name.as_bytes())))?;
        link(&self.root.join(ETC_PATH), &file)?;
        let of_dbus = self.root.join(DBUS_PATH);
        if fs::symlink_metadata(&of_dbus).is_ok_and(|found| found.is_file()) { link(&of_dbus, &file) } else { Ok(()) }
    }
}

fn link(path: &Path, target: &Path) -> io::Result<()> {
    if fs::read_link(path).is_ok_and(|now| now == target) {
        return Ok(());
    }
    remove(path).and_then(|()| symlink(target, path))
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_has_its_own_id_even_where_the_image_or_the_workload_wrote_one() {
        let root = tempfile::tempdir().unwrap();
        let files = [ETC_PATH, DBUS_PATH].map(|name| root.path().join(name));
        let write_own = || {
            for file in &files {
                fs::create_dir_all(file.parent().unwrap()).unwrap();
                remove(file).and_then(|()| fs::write(file, "own")).unwrap();
            }
        };
        let read = || files.each_ref().map(|file| fs::read_to_string(file).unwrap());
        write_own();
        let id = MachineId::new(root.path().into(), String::new());
        id.set("sb-a");
        let [first, of_dbus] = read();
        assert!(first == of_dbus && first.len() == 33 && u128::from_str_radix(first.trim(), 16).is_ok(), "{first}");

        write_own();
        id.set("sb-a");
        id.set(DEFAULT_HOSTNAME);
        assert_eq!(read(), ["own", "own"], "neither a rollback nor a read changes a file");
        id.set("sb-b");
        let [second, of_dbus] = read();
        assert!(second == of_dbus && second.len() == 33 && second != first, "{second}");
        id.set("sb-a");
        assert_eq!(read()[0], first);
    }
}
