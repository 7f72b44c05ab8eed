//! A guest's namespace, and the daemon's sockets in it.

mod queue;
mod routing;
mod tap;
mod veth;

use std::{
    fs::{self, File},
    io,
    net::{Ipv4Addr, SocketAddrV4, TcpListener, UdpSocket},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{FileExt, MetadataExt},
    },
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use nix::sched::{CloneFlags, setns, unshare};
use parking_lot::Mutex;
pub use queue::{Queue, Verdict, parse_queued};
use socket2::{Domain, Socket, Type};
pub use veth::Veth;

use crate::{
    Error,
    addresses::{GATEWAY, TAP_NAME},
};

/// No packet from the tap can have this address, so only an admitted connection reaches the listener.
const LISTENER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1);
const DNS: SocketAddrV4 = SocketAddrV4::new(GATEWAY, 53);
/// The link is short, and a guest that stops reading should hold little of the host's memory.
const BUFFER_BYTES: usize = 192 << 10;
const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

#[derive(Debug)]
pub struct Sockets {
    pub listener: TcpListener,
    pub dns: UdpSocket,
    pub queue: Queue,
}

#[derive(Debug)]
pub struct Namespace {
    handle: File,
    counters: File,
    sockets: Mutex<Option<Sockets>>,
}

impl Namespace {
    /// Makes a namespace whose only link is a tap that `owner_uid` may open. The tap sends nothing unasked. Blocks.
    pub fn new(owner_uid: u32) -> Result<Self, Error> {
        on_own_thread(move || {
            enter_new().map_err(Error::Namespace)?;
            tap::create(owner_uid).map_err(Error::Tap)?;
            routing::route().map_err(Error::Sockets)?;
            Self::of_thread()
        })
    }

    /// Makes a namespace for [`Veth::connect`]. Blocks.
    pub fn without_link() -> Result<Self, Error> {
        on_own_thread(|| enter_new().map_err(Error::Namespace).and_then(|()| Self::of_thread()))
    }

    /// Takes over the namespace of an earlier daemon's VM. Blocks.
    pub fn of_process(pid: u32) -> Result<Self, Error> {
        on_own_thread(move || {
            enter_that_of(pid).map_err(Error::Namespace)?;
            routing::route().map_err(Error::Sockets)?;
            Self::of_thread()
        })
    }

    fn of_thread() -> Result<Self, Error> {
        let (listener, dns) = (listen().map_err(Error::Sockets)?, bind_dns().map_err(Error::Sockets)?);
        let queue = open_queue().map_err(Error::Routing)?;
        Ok(Self {
            handle: File::open(OWN_NAMESPACE).map_err(Error::Namespace)?,
            counters: File::open("/proc/thread-self/net/dev").map_err(Error::Namespace)?,
            sockets: Mutex::new(Some(Sockets { listener, dns, queue })),
        })
    }

    /// How many packets the VM has ever read from the tap.
    pub fn delivered_packets(&self) -> io::Result<u64> {
        let mut table = [0; 4096];
        let length = self.counters.read_at(&mut table, 0)?;
        let table = String::from_utf8_lossy(&table[..length]);
        let row = table.lines().find_map(|line| line.trim_start().strip_prefix(TAP_NAME)?.strip_prefix(':'));
        // Eight columns for what it received, then the bytes and the packets that it sent.
        row.and_then(|row| row.split_whitespace().nth(9)?.parse().ok())
            .ok_or_else(|| io::Error::other("the kernel lists no counters for the tap"))
    }

    pub(crate) fn take_sockets(&self) -> io::Result<Sockets> {
        self.sockets.lock().take().ok_or_else(|| io::Error::other("the namespace has been attached before"))
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

/// A thread that has left its namespace must not go back to a pool.
fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("namespace".into()).spawn_scoped(scope, work);
        thread
            .map_err(Error::Namespace)?
            .join()
            .map_err(|_| Error::Namespace(io::Error::other("its thread panicked")))?
    })
}

fn enter_new() -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    disable_ipv6()?;
    // Each refused datagram gets its error, and not just one a second.
    fs::write("/proc/sys/net/ipv4/icmp_ratemask", "0")
}

/// For new links. IPv6 would announce itself on them, and Firecracker 1.12 can leave received packets out of a Diff.
fn disable_ipv6() -> io::Result<()> {
    match fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        written => written,
    }
}

/// Some kernels are built without nftables' own queue, but have that of iptables.
fn open_queue() -> io::Result<Queue> {
    static LACKS_OWN: AtomicBool = AtomicBool::new(false);
    if !LACKS_OWN.load(Ordering::Relaxed) {
        match Queue::open(&routing::rules(routing::queue())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => LACKS_OWN.store(true, Ordering::Relaxed),
            opened => return opened,
        }
    }
    Queue::open(&routing::rules(routing::iptables_queue()))
}

/// A container's link, and so the address, comes later.
fn bind_dns() -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    socket.set_freebind_v4(true)?;
    socket.bind(&DNS.into()).map(|()| socket.into())
}

fn enter_that_of(pid: u32) -> io::Result<()> {
    let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
    // Our routes would cut the host off.
    if namespace.metadata()?.ino() == fs::metadata(OWN_NAMESPACE)?.ino() {
        return Err(io::Error::other(format!("process {pid} is in the daemon's own namespace")));
    }
    Ok(setns(namespace, CloneFlags::CLONE_NEWNET)?)
}

fn listen() -> io::Result<TcpListener> {
    let listener = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
    listener.set_ip_transparent_v4(true)?;
    listener.set_reuse_address(true)?;
    listener.set_send_buffer_size(BUFFER_BYTES)?;
    listener.set_recv_buffer_size(BUFFER_BYTES)?;
    listener.bind(&LISTENER.into())?;
    listener.listen(libc::SOMAXCONN)?;
    Ok(listener.into())
}
