//! Drives CRIU over its RPC, through which it asks the host to act at certain steps. The numbers of the fields are
//! those of CRIU's `rpc.proto`.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::net::UnixStream,
    },
    process::{Child, Stdio},
    time::Duration,
};

use prost::Message;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use sandtree_backend::wait_within;
use sandtree_common::{Error, Result, Step};

use crate::{
    stage::{self, Stage},
    tmpfs::Scratch,
};

pub const DUMP: i32 = 1;
pub const RESTORE: i32 = 2;
const NOTIFY: i32 = 6;
const LOG: &str = "criu.log";

#[derive(Clone, PartialEq, Message)]
pub struct InheritedFd {
    #[prost(string, required, tag = "1")]
    pub key: String,
    #[prost(int32, required, tag = "2")]
    pub fd: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Options {
    #[prost(int32, required, tag = "1")]
    pub images_dir_fd: i32,
    #[prost(int32, optional, tag = "2")]
    pub pid: Option<i32>,
    #[prost(bool, tag = "3")]
    pub leave_running: bool,
    #[prost(bool, tag = "5")]
    pub tcp_established: bool,
    #[prost(bool, tag = "8")]
    pub file_locks: bool,
    #[prost(int32, optional, tag = "9")]
    pub log_level: Option<i32>,
    #[prost(string, tag = "10")]
    pub log_file: String,
    #[prost(bool, tag = "12")]
    pub notify_scripts: bool,
    #[prost(string, tag = "13")]
    pub root: String,
    #[prost(int32, tag = "17")]
    pub work_dir_fd: i32,
    #[prost(bool, tag = "18")]
    pub link_remap: bool,
    #[prost(message, repeated, tag = "27")]
    pub inherit_fd: Vec<InheritedFd>,
    #[prost(int32, optional, tag = "34")]
    pub manage_cgroups_mode: Option<i32>,
    #[prost(uint32, tag = "35")]
    pub ghost_limit: u32,
    #[prost(string, repeated, tag = "36")]
    pub irmap_scan_paths: Vec<String>,
    #[prost(string, repeated, tag = "37")]
    pub external: Vec<String>,
    #[prost(uint32, tag = "38")]
    pub empty_ns: u32,
    #[prost(string, tag = "44")]
    pub freeze_cgroup: String,
    #[prost(bool, tag = "46")]
    pub tcp_skip_in_flight: bool,
    #[prost(int32, tag = "64")]
    pub network_lock: i32,
}

#[derive(Clone, PartialEq, Message)]
struct Request {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(message, optional, tag = "2")]
    options: Option<Options>,
    #[prost(bool, tag = "3")]
    notify_success: bool,
}

#[derive(Clone, PartialEq, Message)]
struct Notification {
    #[prost(string, tag = "1")]
    step: String,
    #[prost(int32, tag = "2")]
    pid: i32,
}

#[derive(Clone, PartialEq, Message)]
struct Response {
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(bool, tag = "2")]
    success: bool,
    #[prost(message, optional, tag = "5")]
    notification: Option<Notification>,
}

/// Why CRIU did not finish.
#[derive(Debug)]
pub enum Failure {
    /// With the errors in its log, the first of which is usually the cause.
    Refused(Vec<String>),
    Host(Error),
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Host(error.into())
    }
}

/// A process that waits for one request.
#[derive(Debug)]
pub struct Criu {
    child: Child,
    socket: UnixStream,
    /// The stage, which has its log.
    work_dir: File,
}

impl Drop for Criu {
    fn drop(&mut self) {
        // It has ended already, unless it was never asked to do anything.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Criu {
    /// It has `inherited` as its descriptors from 3 on, and keeps `held` open for as long as it runs.
    pub fn spawn(stage: Stage, inherited: &[BorrowedFd<'_>], held: Stdio, entrances: Vec<File>) -> Result<Self> {
        let start = || {
            let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
            let (mut command, work_dir) = (stage.command("criu"), File::open(stage::path(""))?);
            // Or the host's /etc/criu would change what it does.
            command.args(["--no-default-config", "swrk", &(3 + inherited.len()).to_string()]);
            command.stdin(held).stdout(Stdio::null()).stderr(Stdio::null());
            let child = stage.spawn(command, &[inherited, &[theirs.as_fd()]].concat(), entrances)?;
            io::Result::Ok(Self { child, socket: ours.into(), work_dir })
        };
        start().step("start CRIU")
    }

    /// Calls `at_step` with the name of each step that CRIU reports, and the id of the container's first process.
    pub fn run(
        mut self,
        kind: i32,
        options: Options,
        images: &Scratch,
        limit: Duration,
        at_step: impl FnMut(&str, i32) -> Result<()>,
    ) -> Result<(), Failure> {
        let options = Options {
            images_dir_fd: images.0.as_raw_fd(),
            work_dir_fd: self.work_dir.as_raw_fd(),
            log_file: LOG.into(),
            log_level: Some(if tracing::enabled!(tracing::Level::TRACE) { 4 } else { 1 }),
            notify_scripts: true,
            tcp_established: true,
            file_locks: true,
            link_remap: true,
            // The host sees to the cgroups, and to the network's links. These values say "ignore" and "skip".
            manage_cgroups_mode: Some(0),
            network_lock: 3,
            empty_ns: libc::CLONE_NEWNET.cast_unsigned(),
            ..options
        };
        let succeeded = self.converse(Request { kind, options: Some(options), notify_success: false }, limit, at_step);
        // That ends one that waits for us, and it lets the processes go as it ends.
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let ended = wait_within(&mut self.child, limit).step("wait for CRIU");
        let log = || {
            let text = fs::read(format!("/proc/self/fd/{}/{LOG}", self.work_dir.as_raw_fd())).unwrap_or_default();
            String::from_utf8_lossy(&text).into_owned()
        };
        tracing::trace!(log = log(), "CRIU has ended");
        if succeeded? {
            return Ok(ended.map(drop)?);
        }
        // It goes on after failing to raise its own limits. Lines are as in `(00.012) Error (criu/files.c:12): what`.
        let error_in = |line: &str| Some(line.split_once("Error (")?.1.split_once("): ")?.1.to_owned());
        let mut errors: Vec<_> =
            log().lines().filter_map(error_in).filter(|error| !error.starts_with("rlimit:")).collect();
        errors.extend(
            errors.is_empty().then(|| ended.map_or_else(|error| error.message, |how| format!("CRIU ended ({how})"))),
        );
        Err(Failure::Refused(errors))
    }

    fn converse(
        &mut self,
        mut request: Request,
        limit: Duration,
        mut at_step: impl FnMut(&str, i32) -> Result<()>,
    ) -> Result<bool> {
        self.socket.set_read_timeout(Some(limit))?;
        let mut buffer = vec![0; 16 << 10];
        loop {
            let length =
                match self.socket.write_all(&request.encode_to_vec()).and_then(|()| self.socket.read(&mut buffer)) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        return Err(Error::internal(format!("CRIU did not answer within {} s", limit.as_secs())));
                    }
                    // It has ended, and its log says why.
                    Err(_) | Ok(0) => return Ok(false),
                    Ok(length) => length,
                };
            let response = Response::decode(&buffer[..length]).map_err(io::Error::other).step("read CRIU's answer")?;
            let Some(Notification { step, pid }) = response.notification.filter(|_| response.kind == NOTIFY) else {
                return Ok(response.success);
            };
            at_step(&step, pid)?;
            request = Request { kind: NOTIFY, options: None, notify_success: true };
        }
    }
}
