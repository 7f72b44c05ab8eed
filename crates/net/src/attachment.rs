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
    Action, Egress, Error, GUEST, Namespace,
    dns::{QUERY_BYTES, Query},
    limits,
    namespace::{Queue, Sockets, Verdict, parse_queued},
    outside::Denial,
    packet::{Packet, Protocol},
    stream::GuestStream,
};

/// An error such as a lack of descriptors would come again at once.
const AFTER_AN_ERROR: Duration = Duration::from_millis(50);

/// Dropping it resets the VM's connections.
#[derive(Debug)]
pub struct Attachment {
    _task: AbortOnDropHandle<()>,
}

/// A connection's two ends, as the guest sees them.
type Ends = (SocketAddr, SocketAddr);

struct Served {
    egress: Arc<Egress>,
    queue: AsyncFd<Queue>,
    listener: TcpListener,
    /// From a connection's first packet until the listener has it.
    opening: Mutex<HashMap<Ends, oneshot::Sender<GuestStream>>>,
}

impl Egress {
    /// Lets a VM out under this policy. A namespace can be attached once.
    pub fn attach(self: &Arc<Self>, namespace: &Namespace) -> Result<Attachment, Error> {
        let register = || {
            let Sockets { listener, dns, queue } = namespace.take_sockets()?;
            dns.set_nonblocking(true)?;
            let served = Served {
                egress: self.clone(),
                // SAFETY: a queue keeps its one descriptor open until it is dropped.
                queue: unsafe { AsyncFd::register_with_interest(queue, Interest::READABLE) }?,
                listener: TcpListener::from_std(listener)?,
                opening: Mutex::default(),
            };
            io::Result::Ok((Arc::new(served), UdpSocket::from_std(dns)?))
        };
        let (served, dns) = register().map_err(Error::Sockets)?;
        let task = tokio::spawn(async move {
            tokio::join!(
                served.judge_packets(),
                served.accept_connections(),
                answer_queries(&served.egress, dns, GUEST)
            );
        });
        Ok(Attachment { _task: AbortOnDropHandle::new(task) })
    }
}

impl Served {
    async fn judge_packets(self: &Arc<Self>) {
        let (mut connections, mut buffer) = (JoinSet::new(), [0; 512]);
        loop {
            self.egress.turn().await;
            let receive = |queue: &Queue| {
                Ok(parse_queued(queue.receive(&mut buffer)?).map(|(id, bytes)| (id, Packet::parse(bytes))))
            };
            let received = tokio::select! {
                received = self.queue.async_io(Interest::READABLE, receive) => received,
                Some(_) = connections.join_next() => continue,
            };
            self.egress.charge(limits::ATTEMPT_COST);
            match received {
                Ok(Some((id, packet))) => match self.screen(packet) {
                    Ok((Packet { from, to, .. }, guest)) => {
                        connections.spawn(self.clone().connect(id, from, to, guest));
                    }
                    Err(verdict) => self.queue.get_ref().judge(id, verdict),
                },
                Ok(None) => {}
                // The kernel has dropped packets of a flood.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {}
                Err(_) => sleep(AFTER_AN_ERROR).await,
            }
        }
    }

    /// Passes only the first packet of a new TCP connection.
    fn screen(&self, packet: Option<Packet>) -> Result<(Packet, oneshot::Receiver<GuestStream>), Verdict> {
        let packet @ Packet { protocol, from, to } = packet.ok_or(Verdict::Drop)?;
        let (action, why, verdict) = match protocol {
            _ if *from.ip() != GUEST => (Action::Send, "its source address is forged", Verdict::Drop),
            Protocol::Udp => (Action::Send, "it is UDP, and only TCP leaves a sandbox", Verdict::Refuse),
            // The kernel would answer a ping in the name of any address.
            Protocol::Other => (Action::Send, "only TCP leaves a sandbox", Verdict::Drop),
            Protocol::Tcp => {
                let mut opening = self.opening.lock();
                // The guest repeats itself while the server is slow.
                let Entry::Vacant(entry) = opening.entry((from.into(), to.into())) else { return Err(Verdict::Drop) };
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
        let forget = || self.opening.lock().remove(&(from.into(), to.into()));
        let Some(admitted) = self.egress.admit(to).await else {
            forget();
            return self.queue.get_ref().judge(id, Verdict::Refuse);
        };
        self.queue.get_ref().judge(id, Verdict::Admit);
        match timeout(limits::PATIENCE, guest).await {
            Ok(Ok(guest)) => admitted.serve(guest).await,
            _ => drop(forget()),
        }
    }

    async fn accept_connections(&self) {
        let hand_over = |(socket, from): (TcpStream, SocketAddr)| {
            let (to, guest) = (socket.local_addr()?, GuestStream::new(socket)?);
            if let Some(waiting) = self.opening.lock().remove(&(from, to)) {
                let _ = waiting.send(guest);
            }
            Ok(())
        };
        loop {
            if self.listener.accept().await.and_then(hand_over).is_err() {
                sleep(AFTER_AN_ERROR).await;
            }
        }
    }
}

/// Answers only `guest`.
pub async fn answer_queries(egress: &Arc<Egress>, socket: UdpSocket, guest: Ipv4Addr) {
    let (socket, mut queries, mut buffer) = (Arc::new(socket), JoinSet::new(), [0; QUERY_BYTES]);
    loop {
        egress.turn().await;
        let received = tokio::select! {
            received = socket.recv_from(&mut buffer), if queries.len() < limits::QUERIES => received,
            Some(_) = queries.join_next() => continue,
        };
        egress.charge(limits::ATTEMPT_COST);
        let Ok((length, from)) = received else {
            sleep(AFTER_AN_ERROR).await;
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
