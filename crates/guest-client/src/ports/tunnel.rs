//! One TCP connection in a guest.

use std::sync::Arc;

use bytes::Bytes;
use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use sandtree_common::{Reason, Result};

use super::Port;
use crate::{
    errors::{guest_error, unexpected},
    link::Link,
    task::Task,
    wire::{self, outcome, start::Work},
};

/// The most that the daemon, and then the guest's agent, holds for a server that doesn't read.
pub(super) const PIECE_BYTES: usize = 128 << 10;

/// Whoever a connection is open for. It is dropped with the connection.
pub trait TunnelOwner: Send + Sync + 'static {
    /// Keeps the guest running during `work`.
    fn awake<'a>(&'a self, work: BoxFuture<'a, Result<()>>) -> BoxFuture<'a, Result<()>>;

    /// Data from the guest is about to be passed on.
    fn guest_sent(&self) {}
}

/// For a guest that is never paused.
impl TunnelOwner for () {
    fn awake<'a>(&'a self, work: BoxFuture<'a, Result<()>>) -> BoxFuture<'a, Result<()>> {
        work
    }
}

struct Connection {
    task: Task,
    owner: Box<dyn TunnelOwner>,
}

/// Dropping both halves before the sender has closed resets the connection.
pub struct Tunnel {
    pub sender: Sender,
    pub receiver: Receiver,
}

impl Tunnel {
    pub fn new(task: Task, owner: impl TunnelOwner) -> Self {
        let connection = Arc::new(Connection { task, owner: Box::new(owner) });
        Self {
            sender: Sender { connection: connection.clone(), sent: 0 },
            receiver: Receiver { connection, received: 0, length: Vec::new(), outcome: None },
        }
    }

    pub async fn connect(link: Arc<Link>, port: Port, owner: impl TunnelOwner) -> Result<Self> {
        let task = Task::new(link);
        let connected = task.start(String::new(), Work::Connect(wire::Connect { port: port.get().into() }));
        owner.awake(task.link.answered(connected.map_ok(drop)).boxed()).await?;
        Ok(Self::new(task, owner))
    }
}

pub struct Sender {
    connection: Arc<Connection>,
    sent: u64,
}

impl Sender {
    pub async fn send(&mut self, mut data: Bytes) -> Result<()> {
        while !data.is_empty() {
            self.queue(data.split_to(data.len().min(PIECE_BYTES)), false).await?;
        }
        Ok(())
    }

    pub async fn close(&mut self) -> Result<()> {
        self.queue(Bytes::new(), true).await
    }

    /// Sends at once, and gives the wait until the guest's socket has it.
    pub(super) fn queue(&mut self, piece: Bytes, close: bool) -> BoxFuture<'static, Result<()>> {
        let (connection, offset) = (self.connection.clone(), self.sent);
        self.sent += piece.len() as u64;
        let written = connection.task.write(offset, piece, close).map_ok(drop);
        async move {
            match connection.owner.awake(connection.task.link.while_responsive(written).boxed()).await {
                // The receiver tells of that, after what the peer sent before it hung up.
                Err(error) if error.reason == Reason::InputClosed => Ok(()),
                result => result,
            }
        }
        .boxed()
    }
}

/// Waiting here wakes no sandbox, or one with an open connection could not be paused.
pub struct Receiver {
    connection: Arc<Connection>,
    received: u64,
    /// The whole output's, as far as the guest has sent its eight bytes.
    length: Vec<u8>,
    outcome: Option<outcome::Kind>,
}

impl Receiver {
    /// Never empty. `None` once the peer has closed its side. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        while self.length() != Some(self.received) {
            if self.outcome.is_some() {
                return self.finish().await.and(Err(unexpected()));
            }
            let data = self.poll().await?;
            if !data.is_empty() {
                self.connection.owner.guest_sent();
                return Ok(Some(data));
            }
        }
        Ok(None)
    }

    /// After the peer has closed, waits until the guest has sent all that we did.
    pub async fn finish(&mut self) -> Result<()> {
        if self.outcome.is_none() {
            self.poll().await?;
        }
        match &self.outcome {
            Some(outcome::Kind::Done(_)) => Ok(()),
            Some(outcome::Kind::Failure(failure)) => Err(guest_error(failure.clone())),
            _ => Err(unexpected()),
        }
    }

    fn length(&self) -> Option<u64> {
        self.length.first_chunk().copied().map(u64::from_be_bytes)
    }

    async fn poll(&mut self) -> Result<Bytes> {
        let task = &self.connection.task;
        let progress = task.link.while_responsive(task.poll([self.received, self.length.len() as u64], 0)).await?;
        let (data, length) = (progress.stdout, progress.stderr);
        self.outcome = progress.outcome.and_then(|outcome| outcome.kind);
        let has_news = !data.is_empty() || !length.is_empty() || self.outcome.is_some();
        if !has_news || data.len() > wire::MAX_TUNNEL_CHUNK_BYTES || self.length.len() + length.len() > 8 {
            return Err(unexpected());
        }
        self.length.extend_from_slice(&length);
        self.received += data.len() as u64;
        if self.length().is_some_and(|length| length < self.received) {
            return Err(unexpected());
        }
        // A slice would keep its whole frame, which the guest can pad.
        Ok(Bytes::copy_from_slice(&data))
    }
}
