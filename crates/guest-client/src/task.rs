//! One piece of work in a guest: a command or a file call.

use std::sync::Arc;

use bytes::Bytes;
use sandtree_common::Result;

use crate::{
    errors::unexpected,
    link::Link,
    wire::{self, request::Body as Request, response::Body as Response},
};

/// Each method queues its request at once, so requests reach the guest in the order of the calls.
#[derive(Debug)]
pub struct Task {
    pub link: Arc<Link>,
    pub id: u64,
    release_on_drop: bool,
}

impl Task {
    /// Dropping it releases the task, which ends its work.
    pub fn new(link: Arc<Link>) -> Self {
        let mut task = Self::claim(link, rand::random::<u64>().max(1));
        task.release_on_drop = true;
        task
    }

    /// For a task that has been released.
    pub fn ended(link: Arc<Link>, id: u64) -> Self {
        Self { link, id, release_on_drop: false }
    }

    /// The task stays in the guest, across daemon restarts too, until [`Self::release`].
    pub fn claim(link: Arc<Link>, id: u64) -> Self {
        link.claim(id);
        Self::ended(link, id)
    }

    pub fn release(&self) {
        self.link.release(self.id);
    }

    /// Gives a command's process id.
    pub fn start(&self, user: String, work: wire::start::Work) -> impl Future<Output = Result<u32>> + Send + use<> {
        let start = Request::Start(wire::Start { task: self.id, user, work: Some(work) });
        let answer = self.link.check().map(|()| self.link.call(start));
        async move {
            match answer?.await? {
                Response::Started(started) => Ok(started.pid),
                _ => Err(unexpected()),
            }
        }
    }

    pub fn poll(&self, from: [u64; 2], restarts: u32) -> impl Future<Output = Result<wire::Progress>> + Send + use<> {
        let [stdout_offset, stderr_offset] = from;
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
        let write = Request::Write(wire::Write { task: self.id, offset, data, close });
        let answer = self.link.check().map(|()| self.link.call(write));
        async move {
            match answer?.await? {
                Response::Written(written) if written.next_offset >= end => Ok(end),
                _ => Err(unexpected()),
            }
        }
    }

    pub fn kill(&self) {
        self.link.post(Request::Kill(wire::Kill { task: self.id }));
    }

    pub async fn signal(&self, signal: i32) -> Result<()> {
        self.link.check()?;
        let request = Request::Signal(wire::Signal { task: self.id, signal, nonce: rand::random() });
        self.link.answered(self.link.call(request)).await.map(drop)
    }

    pub async fn resize(&self, size: sandtree_proto::v1::TerminalSize) -> Result<()> {
        self.link.check()?;
        let request = Request::Resize(wire::Resize { task: self.id, size: Some(size) });
        self.link.answered(self.link.call(request)).await.map(drop)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if self.release_on_drop {
            self.release();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use prost::Message;
    use sandtree_common::{Error, Reason, TimeScale};

    use super::*;
    use crate::commands::{CommandId, CommandSpec, Commands};

    /// What a guest that connected now would be asked.
    fn queued(link: &Link) -> Vec<Request> {
        let pending = std::iter::successors(link.pending_after(0), |(id, _)| link.pending_after(*id));
        pending.filter_map(|(_, message)| wire::Request::decode(message).unwrap().body).collect()
    }

    async fn until_start_is_queued(link: &Link, wanted: bool) {
        let wait = async {
            while queued(link).iter().any(|request| matches!(request, Request::Start(_))) != wanted {
                link.queued.notified().await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap();
    }

    #[tokio::test]
    async fn what_a_stalled_sandbox_refuses_never_reaches_its_guest() {
        let (temp, link) = (tempfile::tempdir().unwrap(), Link::new(TimeScale::Native));
        let commands = Commands::open(temp.path().into(), 1, link.clone(), Arc::new(()), false).await;
        let start =
            |id| commands.start("", CommandId(id), CommandSpec::default(), Default::default(), Bytes::new(), Ok);
        let caught = start(1).unwrap();
        until_start_is_queued(&link, true).await;
        let before = queued(&link);

        link.set_stalled(Some(Error::new(Reason::HostFull, "stalled")));
        let refusals = [
            start(2).map(drop),
            Task::claim(link.clone(), 3)
                .start(String::new(), wire::start::Work::File(Default::default()))
                .await
                .map(drop),
            caught.write(None, "input".into(), false).await.map(drop),
            Task::claim(link.clone(), 4).write(0, Bytes::new(), true).await.map(drop),
            caught.signal(15).await,
            caught.kill().await,
            caught.wait_until_started().await,
        ];
        assert_eq!(refusals.map(|refusal| refusal.unwrap_err().reason), [Reason::HostFull; 7]);
        assert_eq!((queued(&link), commands.all().len()), (before, 1));

        caught.cancel_start();
        until_start_is_queued(&link, false).await;
    }
}
