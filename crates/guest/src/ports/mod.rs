//! Tasks that are TCP connections, the listeners of reverse ports, and the list of what listens.

mod connection;
mod listing;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    rc::Rc,
    sync::Arc,
    task::Poll,
};

use sandtree_proto::{
    guest::v1::{Done, outcome},
    v1::ListPortsResponse,
};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::{Semaphore, oneshot},
};

use crate::{
    failure::{Reason, Result, failure, invalid, os_failure},
    task::Task,
};

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
const BACKLOG: u32 = 512;

struct Listener {
    id: u64,
    task: Arc<Task>,
    sockets: Vec<TcpListener>,
}

pub struct Ports {
    /// By port. Nothing else owns their sockets, so a port is free before the request after its Release is read.
    listeners: RefCell<BTreeMap<u16, Listener>>,
    /// Each listing takes a thread.
    listings: Semaphore,
}

impl Ports {
    pub fn new() -> Self {
        Self { listeners: RefCell::default(), listings: Semaphore::new(1) }
    }

    pub fn connect(&self, task: &Arc<Task>, port: u32) -> Result<impl Future<Output = ()> + use<>> {
        Ok(connection::start(task, dial(checked_port(port)?)))
    }

    pub fn listen(&self, id: u64, task: &Arc<Task>, port: u32) -> Result<()> {
        let (port, mut listeners) = (checked_port(port)?, self.listeners.borrow_mut());
        let sockets = match listeners.remove(&port) {
            Some(earlier) => {
                earlier.task.finish(outcome::Kind::Done(Done {}));
                earlier.sockets
            }
            None => bind(port)?,
        };
        listeners.insert(port, Listener { id, task: task.clone(), sockets });
        task.update(|state| {
            state.started = Some(Ok(0));
            state.input.abandon();
        });
        Ok(())
    }

    /// Closes the task's port, if it is a Listen.
    pub fn release(&self, id: u64) {
        for (_, listener) in self.listeners.borrow_mut().extract_if(.., |_, listener| listener.id == id) {
            listener.task.finish(outcome::Kind::Done(Done {}));
        }
    }

    pub fn accept(self: &Rc<Self>, task: &Arc<Task>, id: u64) -> Result<impl Future<Output = ()> + use<>> {
        let closed = || failure(Reason::PortClosed, "the reverse port has been closed");
        let listeners = self.listeners.borrow();
        let (&port, listener) = listeners.iter().find(|(_, listener)| listener.id == id).ok_or_else(closed)?;
        let (ports, listening) = (self.clone(), listener.task.clone());
        let next = std::future::poll_fn(move |context| {
            let listeners = ports.listeners.borrow();
            let sockets = listeners.get(&port).into_iter().flat_map(|listener| &listener.sockets);
            sockets.map(|socket| socket.poll_accept(context)).find(Poll::is_ready).unwrap_or(Poll::Pending)
        });
        Ok(connection::start(task, async move {
            tokio::select! {
                biased;
                () = listening.until(|state| state.outcome.is_some()) => Err(closed()),
                accepted = next => accepted
                    .map(|(socket, _)| socket)
                    .map_err(|error| os_failure(Reason::ConnectionLost, "accept a connection", error)),
            }
        }))
    }

    pub fn list(self: &Rc<Self>, task: &Arc<Task>) -> impl Future<Output = ()> + use<> {
        task.update(|state| {
            state.started = Some(Ok(0));
            state.input.abandon();
        });
        let (ports, task) = (self.clone(), task.clone());
        async move {
            tokio::select! {
                biased;
                () = task.stopped() => {}
                _permit = ports.listings.acquire() => task.finish(ports.list_on_thread().await.unwrap_or_else(outcome::Kind::Failure)),
            }
        }
    }

    /// On a thread, since it may look at every descriptor of every process.
    async fn list_on_thread(&self) -> Result<outcome::Kind> {
        let (sender, receiver) = oneshot::channel();
        std::thread::Builder::new()
            .spawn(move || drop(sender.send(listing::with_processes())))
            .map_err(|error| os_failure(Reason::GuestExhausted, "start a thread to list the ports", error))?;
        let listed = receiver.await.unwrap_or_else(|_| Err(io::Error::other("it panicked")));
        let mut ports = listed.map_err(|error| os_failure(Reason::Internal, "list the ports", error))?;
        for entry in ports.iter_mut().filter(|entry| entry.pid == std::process::id()) {
            entry.reverse = checked_port(entry.port).is_ok_and(|port| self.listeners.borrow().contains_key(&port));
        }
        Ok(outcome::Kind::Ports(ListPortsResponse { ports }))
    }
}

fn checked_port(port: u32) -> Result<u16> {
    u16::try_from(port).ok().filter(|&port| port != 0).ok_or_else(|| invalid(format!("{port} is not a TCP port")))
}

fn bind(port: u16) -> Result<Vec<TcpListener>> {
    let mut sockets = Vec::new();
    for address in LOOPBACK {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        let listening = socket.and_then(|socket| {
            socket.set_reuseaddr(true)?;
            socket.bind(SocketAddr::new(address, port))?;
            socket.listen(BACKLOG)
        });
        match listening {
            Ok(socket) => sockets.push(socket),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                return Err(failure(Reason::PortTaken, format!("a program in the sandbox is using port {port}")));
            }
            // The workload may have turned IPv6 off.
            Err(_) if address.is_ipv6() => {}
            Err(error) => return Err(os_failure(Reason::Internal, format_args!("listen on port {port}"), error)),
        }
    }
    Ok(sockets)
}

async fn dial(port: u16) -> Result<TcpStream> {
    // Looked up only if neither loopback address answers.
    let others = std::iter::once_with(|| listing::sockets().unwrap_or_default()).flatten();
    let others = others.map(|socket| socket.address).filter(|address| address.port() == port).map(|at| at.ip());
    for address in LOOPBACK.into_iter().chain(others.filter(|address| !address.is_unspecified())) {
        match TcpStream::connect((address, port)).await {
            // Where nothing listens, a socket that happens to get this port for its own connects to itself.
            Ok(socket) if socket.local_addr().ok() != socket.peer_addr().ok() => return Ok(socket),
            Ok(_) => {}
            Err(error) => {
                let failure = os_failure(Reason::PortClosed, format_args!("connect to port {port}"), error);
                if failure.reason() == Reason::GuestExhausted {
                    return Err(failure);
                }
            }
        }
    }
    Err(failure(Reason::PortClosed, format!("nothing in the sandbox listens on port {port}")))
}
