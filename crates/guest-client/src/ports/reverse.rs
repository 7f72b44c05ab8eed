//! Ports on a guest's loopback whose connections go to a client.
//!
//! A port belongs to the call that opened it, and each epoch gets a listener of its own for it. One that a snapshot
//! holds is a task that nobody has claimed, so every VM that is restored from that snapshot is told to drop it.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use sandtree_common::{Error, Reason, Result, bail, ensure};
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};

use super::Port;
use crate::{
    link::Link,
    task::Task,
    wire::{self, request::Body as Request, start::Work},
};

pub const MAX_REVERSE_PORTS: usize = 16;
/// Connections of one port that the client has not taken yet. More wait in the guest's kernel.
pub const MAX_WAITING: usize = 64;
const TAKE_LIMIT: Duration = Duration::from_secs(30);
/// After a guest had no room for another connection.
const RETRY: Duration = Duration::from_secs(1);

/// One sandbox's.
#[derive(Debug, Default)]
pub struct ReversePorts(Mutex<BTreeMap<Port, Open>>);

#[derive(Debug, Default)]
struct Open {
    /// The current epoch's, and those of the rollbacks that were tried in it.
    listeners: Vec<Task>,
    /// By connection id. Taking one drops its sender.
    waiting: HashMap<String, (Task, oneshot::Sender<()>)>,
}

impl Open {
    /// The request that starts the link's listener. Sending it again only repeats the answer.
    fn listen(&mut self, port: Port, link: &Arc<Link>) -> wire::Start {
        self.listeners.retain(|task| task.link.ended().is_none());
        let known = self.listeners.iter().find(|task| Arc::ptr_eq(&task.link, link)).map(|task| task.id);
        let task = known.unwrap_or_else(|| self.listeners.push_mut(Task::new(link.clone())).id);
        wire::Start { task, user: String::new(), work: Some(Work::Listen(wire::Listen { port: port.get().into() })) }
    }
}

impl ReversePorts {
    /// Has the ports open in a new epoch from its first moment. Call it before `link` has a VM.
    pub fn carry_to(&self, link: &Arc<Link>) {
        for (&port, open) in self.0.lock().iter_mut() {
            link.post(Request::Start(open.listen(port, link)));
        }
    }

    pub fn reserve(self: &Arc<Self>, port: Port) -> Result<ReversePort> {
        let mut ports = self.0.lock();
        ensure!(!ports.contains_key(&port), PortTaken, "port {port} is a reverse port of the sandbox already");
        if ports.len() == MAX_REVERSE_PORTS {
            bail!(LimitReached, "the sandbox has {MAX_REVERSE_PORTS} reverse ports already");
        }
        ports.insert(port, Open::default());
        Ok(ReversePort { ports: self.clone(), port })
    }

    pub fn take(&self, connection_id: &str) -> Result<(Port, Task)> {
        let taken =
            self.0.lock().iter_mut().find_map(|(&port, open)| Some((port, open.waiting.remove(connection_id)?.0)));
        let gone = || Error::new(Reason::ConnectionLost, "no such connection is waiting on a reverse port");
        taken.ok_or_else(gone)
    }
}

/// Dropping it closes the port. Connections that were taken go on.
pub struct ReversePort {
    ports: Arc<ReversePorts>,
    port: Port,
}

impl ReversePort {
    fn with<T>(&self, change: impl FnOnce(&mut Open) -> T) -> T {
        change(self.ports.0.lock().entry(self.port).or_default())
    }

    /// Gives the listener's task.
    pub async fn listen(&self, link: &Arc<Link>) -> Result<u64> {
        let start = self.with(|open| open.listen(self.port, link));
        let listener = start.task;
        link.call(Request::Start(start)).await.map(|_| listener)
    }

    /// Announces one epoch's connections by their ids, and says why that ended.
    ///
    /// It has no deadline and wakes nothing: an open port is no use of the sandbox, and a guest that hangs may be
    /// rolled back.
    pub async fn serve(&self, link: &Arc<Link>, announce: &mpsc::Sender<String>) -> Error {
        let Err(error) = self.announce_each(link, announce).await;
        self.with(|open| open.waiting.clear());
        error
    }

    async fn announce_each(&self, link: &Arc<Link>, announce: &mpsc::Sender<String>) -> Result<Infallible> {
        let listener = self.listen(link).await?;
        let mut waiting = FuturesUnordered::new();
        loop {
            if waiting.len() == MAX_WAITING {
                waiting.next().await;
            }
            let mut next = std::pin::pin!(async {
                let gone = |_| Error::invalid("the client has gone");
                Ok::<_, Error>((announce.reserve().await.map_err(gone)?, accept(link, listener).await?))
            });
            let (turn, task) = loop {
                tokio::select! {
                    next = &mut next => break next?,
                    Some(()) = waiting.next() => {}
                }
            };
            let (id, (sender, taken)) = (hex::encode(rand::random::<[u8; 16]>()), oneshot::channel());
            self.with(|open| open.waiting.insert(id.clone(), (task, sender)));
            turn.send(id.clone());
            let taken = timeout(TAKE_LIMIT, taken);
            waiting.push(async move {
                if taken.await.is_err() {
                    self.with(|open| open.waiting.remove(&id));
                }
            });
        }
    }
}

async fn accept(link: &Arc<Link>, listener: u64) -> Result<Task> {
    loop {
        let task = Task::new(link.clone());
        match task.start(String::new(), Work::Accept(wire::Accept { listener })).await {
            Err(Error { reason: Reason::GuestExhausted | Reason::LimitReached | Reason::ConnectionLost, .. }) => {
                sleep(RETRY).await;
            }
            accepted => return accepted.map(|_| task),
        }
    }
}

impl Drop for ReversePort {
    fn drop(&mut self) {
        self.ports.0.lock().remove(&self.port);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ports::port;

    #[test]
    fn a_sandbox_has_only_so_many_reverse_ports_and_each_once() {
        let ports = Arc::<ReversePorts>::default();
        let reserve = |number| ports.reserve(port(number).unwrap());
        let mut open: Vec<_> = (1..).take(MAX_REVERSE_PORTS).map(|number| reserve(number).unwrap()).collect();
        assert_eq!(reserve(1).err().unwrap().reason, Reason::PortTaken);
        assert_eq!(reserve(9000).err().unwrap().reason, Reason::LimitReached);
        open.remove(0);
        reserve(1).unwrap();
    }
}
