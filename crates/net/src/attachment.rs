//! Serves one VM's namespace. While the guest sends nothing, this is one sleeping task.

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::oneshot,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Action, Egress, Error, Namespace,
    addresses::GUEST,
    dns::{QUERY_BYTES, Query},
    error::Denial,
    limits,
    namespace::{Queue, Sockets, Verdict, parse_queued},
    packet::{Packet, Protocol},
    stream::GuestStream,
};

/// An error such as a lack of descriptors would come again at once.
const RETRY_DELAY: Duration = Duration::from_millis(50);

/// Dropping it resets the VM's connections.
#[derive(Debug)]
pub struct Attachment {
    _task: AbortOnDropHandle<()>,
}

/// A connection's two ends, as the guest sees them.
type Ends = (SocketAddr, SocketAddr);

struct Proxy {
    egress: Arc<Egress>,
    queue: AsyncFd<Queue>,
    listener: TcpListener,
    /// From a connection's first packet until the listener has it.
    pending: Mutex<HashMap<Ends, oneshot::Sender<GuestStream>>>,
}

impl Egress {
    /// Lets a VM out under this policy. A namespace can be attached once.
    pub fn attach(self: &Arc<Self>, namespace: &Namespace) -> Result<Attachment, Error> {
        let register = || {
            let Sockets { listener, dns, queue } = namespace.take_sockets()?;
            dns.set_nonblocking(true)?;
            let proxy = Proxy {
                egress: self.clone(),
                // SAFETY: a queue keeps its one descriptor open until it is dropped.
                queue: unsafe { AsyncFd::register_with_interest(queue, Interest::READABLE) }?,
                listener: TcpListener::from_std(listener)?,
                pending: Mutex::default(),
            };
            io::Result::Ok((Arc::new(proxy), UdpSocket::from_std(dns)?))
        };
        let (proxy, dns) = register().map_err(Error::Sockets)?;
        let task = tokio::spawn(async move {
            tokio::join!(proxy.filter_packets(), proxy.accept_connections(), answer_queries(&proxy.egress, dns, GUEST));
        });
        Ok(Attachment { _task: AbortOnDropHandle::new(task) })
    }
}

impl Proxy {
    async fn filter_packets(self: &Arc<Self>) {
        let (mut connections, mut buffer) = (JoinSet::new(), [0; 512]);
        loop {
            self.egress.wait_for_rate_limit().await;
            let receive = |queue: &Queue| queue.receive(&mut buffer).map(parse_queued);
            let received = tokio::select! {
                received = self.queue.async_io(Interest::READABLE, receive) => received,
                Some(_) = connections.join_next() => continue,
            };
            self.egress.count_against_rate(limits::ATTEMPT_COST);
            match received {
                Ok(Some((id, packet))) => match self.check_packet(packet) {
                    Ok((Packet { from, to, .. }, guest)) => {
                        connections.spawn(self.clone().connect(id, from, to, guest));
                    }
                    Err(verdict) => self.queue.get_ref().set_verdict(id, verdict),
                },
                Ok(None) => {}
                // The kernel has dropped packets of a flood.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {}
                Err(_) => sleep(RETRY_DELAY).await,
            }
        }
    }

    /// Passes only the first packet of a new TCP connection.
    fn check_packet(&self, packet: Option<Packet>) -> Result<(Packet, oneshot::Receiver<GuestStream>), Verdict> {
        let packet @ Packet { protocol, from, to } = packet.ok_or(Verdict::Drop)?;
        let (action, why, verdict) = match protocol {
            _ if *from.ip() != GUEST => (Action::Send, "its source address is forged", Verdict::Drop),
            Protocol::Udp => (Action::Send, "it is UDP, and only TCP leaves a sandbox", Verdict::Refuse),
            // The kernel would answer a ping in the name of any address.
            Protocol::Other => (Action::Send, "only TCP leaves a sandbox", Verdict::Drop),
            Protocol::Tcp => {
                let mut pending = self.pending.lock();
                // The guest repeats itself while the server is slow.
                let Entry::Vacant(entry) = pending.entry((from.into(), to.into())) else { return Err(Verdict::Drop) };
                let (sender, receiver) = oneshot::channel();
                entry.insert(sender);
                return Ok((packet, receiver));
            }
        };
        self.egress.deny(action, &to, &Denial::refused(why));
        Err(verdict)
    }

    async fn connect(
        self: Arc<Self>,
        id: u32,
        from: SocketAddrV4,
        to: SocketAddrV4,
        guest: oneshot::Receiver<GuestStream>,
    ) {
        let forget = || self.pending.lock().remove(&(from.into(), to.into()));
        let Some(admitted) = self.egress.admit(to).await else {
            forget();
            return self.queue.get_ref().set_verdict(id, Verdict::Refuse);
        };
        self.queue.get_ref().set_verdict(id, Verdict::Admit);
        match timeout(limits::SETUP_TIMEOUT, guest).await {
            Ok(Ok(guest)) => admitted.serve(guest).await,
            _ => drop(forget()),
        }
    }

    async fn accept_connections(&self) {
        let hand_over = |(socket, from): (TcpStream, SocketAddr)| {
            let (to, guest) = (socket.local_addr()?, GuestStream::new(socket)?);
            if let Some(waiting) = self.pending.lock().remove(&(from, to)) {
                let _ = waiting.send(guest);
            }
            Ok(())
        };
        loop {
            if self.listener.accept().await.and_then(hand_over).is_err() {
                sleep(RETRY_DELAY).await;
            }
        }
    }
}

/// Answers only `guest`.
pub async fn answer_queries(egress: &Arc<Egress>, socket: UdpSocket, guest: Ipv4Addr) {
    let (socket, mut queries, mut buffer) = (Arc::new(socket), JoinSet::new(), [0; QUERY_BYTES]);
    loop {
        egress.wait_for_rate_limit().await;
        let received = tokio::select! {
            received = socket.recv_from(&mut buffer), if queries.len() < limits::QUERIES => received,
            Some(_) = queries.join_next() => continue,
        };
        egress.count_against_rate(limits::ATTEMPT_COST);
        let Ok((length, from)) = received else {
            sleep(RETRY_DELAY).await;
            continue;
        };
        if let Some(query) = Query::parse(&buffer[..length]).filter(|_| from.ip() == guest) {
            let (egress, socket) = (egress.clone(), socket.clone());
            queries.spawn(async move {
                let answer = egress.answer(&query).await;
                if let Some(reply) = query.reply(answer) {
                    let _ = socket.send_to(&reply, from).await;
                }
            });
        }
    }
}
