//! A network namespace and a tap for each VM.
//!
//! Forks keep their parent's MAC address, so every VM gets a namespace of its own with the same tap in it.
//! Namespaces have no name, and so no mount: one ends with the last process or descriptor that is in it.
//! This crate knows nothing of VMs or sandboxes.

mod tap;

use std::{
    fs::{self, File},
    io,
    os::fd::OwnedFd,
    thread,
};

use nix::sched::{CloneFlags, unshare};

/// The tap's name in every namespace. A restored VM opens it by this name.
pub const TAP_NAME: &str = "tap0";
/// The MAC address of every guest's network card.
pub const GUEST_MAC: &str = "06:00:00:00:00:02";
/// A restored guest still has this in its ARP cache, and stalls if the tap has another.
const TAP_MAC: [u8; 6] = [6, 0, 0, 0, 0, 1];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("could not make a network namespace")]
    Namespace(#[source] io::Error),
    #[error("could not make a tap device")]
    Tap(#[source] io::Error),
}

/// Makes a namespace whose only link to anything is a silent tap that `owner_uid` may open. Blocks.
pub fn isolated_namespace(owner_uid: u32) -> Result<OwnedFd, Error> {
    // A thread that has left its namespace must not go back to a pool.
    let thread = thread::Builder::new().name("namespace".into()).spawn(move || {
        let namespace = enter_new_namespace().map_err(Error::Namespace)?;
        tap::create(owner_uid).map_err(Error::Tap)?;
        Ok(namespace)
    });
    thread.map_err(Error::Namespace)?.join().map_err(|_| Error::Namespace(io::Error::other("its thread panicked")))?
}

fn enter_new_namespace() -> io::Result<OwnedFd> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    // IPv6 would announce itself on the tap, and Firecracker 1.12 can leave received packets out of a Diff.
    match fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1") {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    Ok(File::open("/proc/thread-self/ns/net")?.into())
}
