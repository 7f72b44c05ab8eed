//! The start of a container's agent. The host has mounted everything, and has set up the network and the limits.

use std::{
    io,
    os::fd::{FromRawFd, OwnedFd, RawFd},
    sync::Arc,
};

use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    stat::{Mode, umask},
};
use rustix::io::{FdFlags, fcntl_setfd};
use sandtree_proto::guest::v1::container::{MERGED_FD, UPPER_FD};

use super::base_system::{self, OPEN_FILES};
use crate::{
    cgroup::Workload,
    hostname::{DEFAULT_HOSTNAME, HostnameFiles},
    network,
    overlay::Overlay,
    sys::Context,
    system::{GuestSystem, Isolation},
    trust_store::TrustStore,
};

/// Unless `is_boot`, it takes the place of an agent that was idle at a snapshot, and changes none of that one's files.
pub fn start(is_boot: bool) -> io::Result<GuestSystem> {
    umask(Mode::from_bits_truncate(0o022));
    crate::files::staged::always_use_temporary_names();
// It would be called after its loader.
    nix::sys::prctl::set_name(c"init")?;
    let overlay = Arc::new(Overlay { upper: inherited(UPPER_FD)?, merged_at: (inherited(MERGED_FD)?, "..") });
    // Only the host could raise the hard limit.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES.0.min(most), OPEN_FILES.1.min(most)).context("limit open files")?;
    let hostname_files = HostnameFiles::mounted(overlay.clone(), is_boot);
    if is_boot {
        base_system::make_folders();
        network::name_the_gateway_as_resolver();
        hostname_files.set(DEFAULT_HOSTNAME);
    }
    let (trust_store, workload) = (TrustStore::new("/".into()), Workload::delegated()?);
    Ok(GuestSystem { overlay, hostname_files, trust_store, workload, isolation: Isolation::Container })
}

fn inherited(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the host has opened it for this process, and nothing else here uses it.
    let fd = unsafe { OwnedFd::from_raw_fd(fd) };
    fcntl_setfd(&fd, FdFlags::CLOEXEC).context("take over the root's folders").map(|()| fd)
}
