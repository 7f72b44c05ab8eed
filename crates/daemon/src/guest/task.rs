//! One piece of work in a guest: a command or a file call.

use std::sync::Arc;

use bytes::Bytes;

use super::{
    Link, unexpected,
    wire::{self, request::Body as Request, response::Body as Response},
};
use crate::error::Result;

/// Each method queues its request at once, so requests reach the guest in the order of the calls.
#[derive(Debug)]
pub struct Task {
    pub link: Arc<Link>,
    pub id: u64,
}

impl Task {
    /// The task stays in the guest, across daemon restarts too, until [`Self::release`].
    pub fn claim(link: Arc<Link>, id: u64) -> Self {
        link.claim(id);
        Self { link, id }
    }

    pub fn release(&self) {
        self.link.release(self.id);
    }

    /// Gives a command's process id.
    pub fn start(&self, user: String, work: wire::start::Work) -> impl Future<Output = Result<u32>> + Send + use<> {
        let answer = self.link.call(Request::Start(wire::Start { task: self.id, user, work: Some(work) }));
        async move {
            match answer.await? {
                Response::Started(started) => Ok(started.pid),
                _ => Err(unexpected()),
            }
        }
    }

    pub fn poll(
        &self,
        offsets: [u64; 2],
        restarts: u32,
    ) -> impl Future<Output = Result<wire::Progress>> + Send + use<> {
        let [stdout_offset, stderr_offset] = offsets;
        let answer =
            self.link.call(Request::Poll(wire::Poll { task: self.id, stdout_offset, stderr_offset, restarts }));
        async move {
            match answer.await? {
                Response::Progress(progress) => Ok(progress),
                _ => Err(unexpected()),
            }
        }
    }

    /// Gives the offset after `data`.
    pub fn write(&self, offset: u64, data: Bytes, close: bool) -> impl Future<Output = Result<u64>> + Send + use<> {
        let end = offset.saturating_add(data.len() as u64);
        let answer = self.link.call(Request::Write(wire::Write { task: self.id, offset, data, close }));
        async move {
            match answer.await? {
                Response::Written(written) if written.next_offset >= end => Ok(end),
                _ => Err(unexpected()),
            }
        }
    }

    pub fn kill(&self) {
        self.link.post(Request::Kill(wire::Kill { task: self.id }));
    }

    pub async fn signal(&self, signal: i32) -> Result<()> {
        let request = Request::Signal(wire::Signal { task: self.id, signal, nonce: rand::random() });
        self.link.promptly(self.link.call(request)).await.map(drop)
    }

    pub async fn resize(&self, size: sandtree_proto::v1::TerminalSize) -> Result<()> {
        let request = Request::Resize(wire::Resize { task: self.id, size: Some(size) });
        self.link.promptly(self.link.call(request)).await.map(drop)
    }
}
