//! What the agent does to the guest as a whole: setting its identity, and quiescing it for a snapshot.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    sync::Arc,
    time::Duration,
};

use nix::{sys::time::TimeSpec, time::ClockId};
use rustix::fs::{Mode, OFlags, openat};
use sandtree_proto::guest::v1::{Frozen, Identity};

use crate::{
    cgroup::Workload,
    failure::{Reason, Result, invalid, log, os_failure},
    git,
    hostname::HostnameFiles,
    network,
    overlay::Overlay,
    sys::{check, pids},
    trust_store::TrustStore,
};

/// A process that is stuck in the kernel never freezes. The snapshot is still sound without it.
const FREEZE_DEADLINE: Duration = Duration::from_secs(1);
const MAX_ENTROPY_BYTES: usize = 512;

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

pub struct GuestSystem {
    pub workload: Workload,
    pub overlay: Arc<Overlay>,
    pub hostname_files: HostnameFiles,
    pub trust_store: TrustStore,
    pub isolation: Isolation,
}

pub enum Isolation {
    Vm {
        random: File,
    },
    /// The clock and the random numbers are the host's, and the host sets the name and the limits.
    Container,
}

impl GuestSystem {
    pub fn set_identity(&self, identity: &Identity) -> Result<()> {
        let name = &identity.host_name;
        if name.len() > 64 || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
            return Err(invalid(format!("{name:?} is not a host name")));
        }
        if let Isolation::Vm { random } = &self.isolation {
            self.set_up_kernel(identity, random)?;
        }
        if !name.is_empty() {
            self.hostname_files.set(name);
        }
        self.trust_store.set(&identity.trusted_certificate);
        Ok(())
    }

    fn set_up_kernel(&self, identity: &Identity, random: &File) -> Result<()> {
        let failed = |what, error: io::Error| os_failure(Reason::Internal, what, error);
        if let Some(now) = &identity.now {
            let set = nix::time::clock_settime(ClockId::CLOCK_REALTIME, TimeSpec::new(now.seconds, now.nanos.into()));
            set.map_err(|errno| failed("set the clock", errno.into()))?;
        }
        if !identity.entropy.is_empty() {
            Self::reseed(random, &identity.entropy).map_err(|error| failed("reseed the kernel's generator", error))?;
        }
        if !identity.host_name.is_empty() {
            nix::unistd::sethostname(&identity.host_name).map_err(|errno| failed("set the host name", errno.into()))?;
        }
        if network::has_sent()
            && let Err(error) = network::abort_stale_connections()
        {
            log(format_args!("abort the snapshot's outside connections: {error}"));
        }
        self.workload.limit_processes(identity.max_processes).map_err(|error| failed("limit the processes", error))
    }

    /// Whether this is a container whose state is all in files: it has no other process, and no IPC object.
    pub fn has_only_files(&self) -> bool {
        let lists_nothing = |kind| match fs::read_to_string(format!("/proc/sysvipc/{kind}")) {
            Ok(table) => table.lines().count() <= 1,
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        };
        matches!(self.isolation, Isolation::Container)
            && pids().is_ok_and(|mut pids| pids.all(|pid| pid == 1))
            && ["shm", "sem", "msg"].into_iter().all(lists_nothing)
            && fs::read_dir("/dev/mqueue").is_ok_and(|mut queues| queues.next().is_none())
    }

    fn reseed(random: &File, entropy: &[u8]) -> io::Result<()> {
        #[repr(C)]
        struct PoolInfo {
            bits: u32,
            length: u32,
            bytes: [u8; MAX_ENTROPY_BYTES],
        }
        for part in entropy.chunks(MAX_ENTROPY_BYTES) {
            let length = u32::try_from(part.len()).map_err(io::Error::other)?;
            let mut info = PoolInfo { bits: length * 8, length, bytes: [0; MAX_ENTROPY_BYTES] };
            info.bytes[..part.len()].copy_from_slice(part);
            // SAFETY: `info` is laid out as `struct rand_pool_info`, and holds `length` bytes.
            check(unsafe { libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &raw const info) })?;
        }
        // SAFETY: this request takes no argument.
        check(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG, 0) }).map(drop)
    }

    /// A failure shows again in [`Self::finish_freeze`].
    pub async fn sync(&self) {
        self.hostname_files.save();
        let overlay = self.overlay.clone();
        // Linux reports a failed write once to each open file, so this must not use the one that `finish_freeze` does.
        let sync =
            move || rustix::fs::syncfs(openat(&overlay.upper, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?);
        let _ = tokio::task::spawn_blocking(sync).await;
    }

    /// Waits for a freeze to take hold, then puts the files on the disk.
    pub async fn finish_freeze(&self, working_folders: Vec<String>) -> Result<Frozen> {
        let _ = tokio::time::timeout(FREEZE_DEADLINE, self.workload.frozen()).await;
        self.hostname_files.save();
        let overlay = self.overlay.clone();
        let synced = tokio::task::spawn_blocking(move || {
            let commit = File::open("/").ok().and_then(|root| git::commit(root, &working_folders));
            (rustix::fs::syncfs(&overlay.upper), commit)
        });
        let (synced, commit) = synced.await.map_err(|error| os_failure(Reason::Internal, "sync the disk", error))?;
        match synced {
            Ok(()) => {}
            // An earlier write that found the disk full. What could be written has been, and memory holds the rest.
            Err(rustix::io::Errno::NOSPC) => log("the disk was too full for some writes"),
            Err(errno) => return Err(os_failure(Reason::FileError, "sync the disk", errno)),
        }
        Ok(Frozen { git_commit: commit.unwrap_or_default(), idle: false })
    }
}
