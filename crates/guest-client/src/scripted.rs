//! An agent that says whatever it is told to, at the far end of the daemon's real link.

use std::sync::Arc;

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use prost::Message;
use sandtree_common::TimeScale;
use tokio::io::DuplexStream;
use tokio_util::{
    codec::{Framed, LengthDelimitedCodec},
    task::AbortOnDropHandle,
};

use crate::{
    link::Link,
    wire::{self, outcome, request::Body as Request, response::Body as Response},
};

pub struct Agent {
    pub link: Arc<Link>,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Agent {
    /// `converse` has the guest's end of the one connection that there will be.
    pub fn raw<F: Future<Output = ()> + Send + 'static>(converse: impl FnOnce(DuplexStream) -> F) -> Self {
        let (link, (ours, theirs)) = (Link::new(TimeScale::Native), tokio::io::duplex(64 << 10));
        link.set_running(true);
        let carried = link.clone();
        let daemon = tokio::spawn(async move {
            drop(tokio::join!(crate::connection::converse(&carried, ours, None), carried.heartbeat()))
        });
        Self { link, _tasks: [daemon, tokio::spawn(converse(theirs))].map(AbortOnDropHandle::new) }
    }

    /// `script` gives the answers that are due after each request, by their requests' ids.
    fn answering<A>(mut script: impl FnMut(u64, Request) -> A + Send + 'static) -> Self
    where
        A: IntoIterator<Item = (u64, Response), IntoIter: Send> + Send + 'static,
    {
        Self::raw(|stream| async move {
            let mut frames = Framed::new(stream, LengthDelimitedCodec::new());
            while let Some(Ok(frame)) = frames.next().await
                && let Ok(wire::Request { id, body: Some(request) }) = wire::Request::decode(frame)
            {
                for (id, body) in script(id, request) {
                    let _ = frames.send(Bytes::from(wire::Response { id, body: Some(body) }.encode_to_vec())).await;
                }
            }
        })
    }

    /// `None` leaves a request unanswered.
    pub fn new(mut script: impl FnMut(Request) -> Option<Response> + Send + 'static) -> Self {
        Self::answering(move |id, request| script(request).map(|answer| (id, answer)))
    }

    /// Answers each Poll with the next of `answers`, then with failures, and all else as an honest agent would.
    pub fn polling_from(mut answers: impl Iterator<Item = wire::Progress> + Send + 'static) -> Self {
        Self::new(move |request| match request {
            Request::Poll(_) => Some(answers.next().map_or(Response::Failure(Default::default()), Response::Progress)),
            other => honest_answer(&other),
        })
    }

    /// A server that sends `answer` once it has been sent something, and hangs up.
    pub fn serving(answer: Bytes) -> Self {
        Self::replying(std::iter::once(closing(answer.clone(), answer.len() as u64)))
    }

    /// As [`Self::polling_from`], but no Poll is answered before the first Write, or after the last of `answers`.
    pub fn replying(mut answers: impl Iterator<Item = wire::Progress> + Send + 'static) -> Self {
        let (mut poll, mut asked) = (None, false);
        Self::answering(move |id, request| {
            asked |= matches!(request, Request::Write(_));
            poll = poll.or(matches!(request, Request::Poll(_)).then_some(id));
            let progress = |id| Some((id, Response::Progress(answers.next()?)));
            honest_answer(&request)
                .map(|answer| (id, answer))
                .into_iter()
                .chain(poll.take_if(|_| asked).and_then(progress))
        })
    }
}

/// For a task that starts, takes its input, and never has any news.
pub fn honest_answer(request: &Request) -> Option<Response> {
    Some(match request {
        Request::Hello(_) => Response::Welcome(wire::Welcome { version: wire::VERSION, tasks: Vec::new() }),
        Request::Start(_) => Response::Started(wire::Started { pid: 2 }),
        Request::Write(write) => {
            Response::Written(wire::Written { next_offset: write.offset + write.data.len() as u64 })
        }
        Request::Poll(_) => return None,
        _ => Response::Done(wire::Done {}),
    })
}

pub fn ending(kind: outcome::Kind) -> wire::Progress {
    wire::Progress { outcome: Some(wire::Outcome { kind: Some(kind) }), ..Default::default() }
}

/// All of a task's output, and its success.
pub fn output(stdout: Bytes) -> wire::Progress {
    wire::Progress { stdout, ..ending(outcome::Kind::Done(wire::Done {})) }
}

/// A connection's last output, which makes `length` bytes in all.
pub fn closing(stdout: Bytes, length: u64) -> wire::Progress {
    wire::Progress { stderr: length.to_be_bytes().to_vec().into(), ..output(stdout) }
}
