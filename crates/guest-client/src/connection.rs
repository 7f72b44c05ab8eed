//! Carries a link to one instance, over as many connections as it takes.

use std::{
    convert::Infallible,
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use prost::Message;
use sandtree_backend::{Dialer, Stream};
use tokio::{
    self,
    io::{AsyncRead, AsyncWrite},
    time::{sleep, timeout},
};
use tokio_util::{codec::LengthDelimitedCodec, task::AbortOnDropHandle};

use crate::{
    frames,
    link::Link,
    wire::{self, request, response},
};

/// How long to wait for the guest agent to ask for a connection. It does not ask where it had none to lose.
const REQUEST_LIMIT: Duration = Duration::from_millis(500);
/// For one attempt, from dialling to the Welcome.
const ATTEMPT_LIMIT: Duration = Duration::from_secs(5);
/// Any process in the guest can ask, so this bounds how often it makes us dial.
const REDIAL_GAP: Duration = Duration::from_millis(5);

/// What has just happened to the instance.
#[derive(Debug)]
pub enum Handshake {
    /// It has booted or been restored, and takes this identity, with the time and fresh entropy.
    New(wire::Identity),
    /// Its connection was cut. As for a new instance, dialling before the guest has seen the reset would get no answer.
    AfterCut,
    /// Nothing has.
    Again,
}

pub struct Connection {
    link: Arc<Link>,
    dialer: Arc<dyn Dialer>,
    task: AbortOnDropHandle<()>,
}

impl Connection {
    /// Thaws the workload and starts its clock. `dialed` is a stream on which nothing has been said yet.
    pub fn open(link: Arc<Link>, dialer: Arc<dyn Dialer>, hello: Handshake, stream: Option<Box<dyn Stream>>) -> Self {
        if let Handshake::New(_) = hello {
            link.welcome.send_replace(None);
        }
        link.set_running(true);
        let (carried, used) = (link.clone(), dialer.clone());
        let task = tokio::spawn(async move {
            tokio::join!(keep_connected(&carried, &*used, hello, stream), carried.heartbeat());
        });
        Self { link, dialer, task: AbortOnDropHandle::new(task) }
    }

    /// Stops the clock. Afterwards nothing reads from the guest or dials it.
    pub async fn close(self) {
        self.task.abort();
        // It can only have been cancelled.
        let _ = self.task.await;
        self.dialer.close_dropped();
        self.link.set_running(false);
    }
}

async fn keep_connected(link: &Link, dialer: &dyn Dialer, handshake: Handshake, mut dialed: Option<Box<dyn Stream>>) {
    let mut dial_now = dialed.is_some() || dialer.is_always_ready() || matches!(handshake, Handshake::Again);
    let identity = if let Handshake::New(identity) = handshake { Some(identity) } else { None };
    loop {
        if !dial_now {
            let _ = timeout(link.time_scale.scale(REQUEST_LIMIT), dialer.reconnect_requested()).await;
        }
        let attempt = async {
            let stream = match dialed.take() {
                Some(stream) => stream,
                None => timeout(link.time_scale.scale(ATTEMPT_LIMIT), dialer.dial()).await??,
            };
            converse(link, stream, identity.clone().filter(|_| link.welcome.borrow().is_none())).await
        };
        dial_now = tokio::select! {
            Err(error) = attempt => {
                tracing::debug!(%error, "lost a connection to a guest");
                false
            }
            // The agent has lost this connection, though nothing shows on our side.
            () = dialer.reconnect_requested() => true,
            () = link.redial.notified() => {
                tracing::warn!("a guest does not answer; dialling it again");
                true
            }
        };
        if dial_now { sleep(REDIAL_GAP).await } else { dialer.close_dropped() }
    }
}

fn hello(link: &Link, identity: Option<wire::Identity>) -> Bytes {
    let identity = identity.map(|identity| wire::Identity {
        now: Some(SystemTime::now().into()),
        entropy: Bytes::from_owner(rand::random::<[u8; 32]>()),
        ..identity
    });
    let hello = wire::Hello { version: wire::VERSION, identity, frozen: link.is_frozen() };
    wire::Request { id: 0, body: Some(request::Body::Hello(hello)) }.encode_to_vec().into()
}

pub async fn converse(
    link: &Link,
    stream: impl AsyncRead + AsyncWrite,
    identity: Option<wire::Identity>,
) -> io::Result<Infallible> {
    let (reader, writer) = tokio::io::split(stream);
    let codec = *LengthDelimitedCodec::builder().max_frame_length(wire::MAX_FRAME_BYTES);
    let (mut reader, mut writer) = (codec.new_read(reader), codec.new_write(writer));
    let hello = hello(link, identity);

    let send = async {
        writer.feed(hello).await?;
        let mut sent = 0;
        loop {
            while let Some((id, message)) = link.pending_after(sent) {
                writer.feed(message).await?;
                sent = id;
            }
            SinkExt::<Bytes>::flush(&mut writer).await?;
            link.queued.notified().await;
        }
    };
    let receive = async {
        let mut greeted = false;
        loop {
            let frame = match greeted {
                true => reader.next().await,
                false => timeout(link.time_scale.scale(ATTEMPT_LIMIT), reader.next()).await?,
            };
            let mut response = frames::decode_response(frame.ok_or(io::ErrorKind::UnexpectedEof)??.freeze())?;
            greeted = true;
            if let Some(response::Body::Welcome(welcome)) = response.body.take_if(|_| response.id == 0) {
                link.welcome.send_if_modified(|first| first.is_none() && first.replace(welcome).is_none());
            }
            link.deliver(response);
        }
    };
    tokio::select! {
        result = send => result,
        result = receive => result,
    }
}

#[cfg(test)]
mod tests {
    use sandtree_common::{Error, Reason, TimeScale};
    use tokio::io::{AsyncWriteExt, DuplexStream};
    use tokio_util::codec::Framed;

    use super::*;

    type Peer = Framed<DuplexStream, LengthDelimitedCodec>;

    fn connect(link: &Arc<Link>) -> (Peer, tokio::task::JoinHandle<io::Result<Infallible>>) {
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let link = link.clone();
        (
            Framed::new(theirs, LengthDelimitedCodec::new()),
            tokio::spawn(async move { converse(&link, ours, None).await }),
        )
    }

    async fn next_ids(peer: &mut Peer, count: usize) -> Vec<u64> {
        peer.take(count).map(|frame| wire::Request::decode(frame.unwrap().freeze()).unwrap().id).collect().await
    }

    async fn answer(peer: &mut Peer, id: u64, body: response::Body) {
        peer.send(Bytes::from(wire::Response { id, body: Some(body) }.encode_to_vec())).await.unwrap();
    }

    fn kill() -> request::Body {
        request::Body::Kill(wire::Kill { task: 1 })
    }

    #[tokio::test]
    async fn a_new_connection_repeats_just_the_requests_that_are_still_awaited() {
        let link = Link::new(TimeScale::Native);
        let [one, two, three, four] = [(); 4].map(|()| link.call(kill()));
        let (mut peer, connection) = connect(&link);
        assert_eq!(next_ids(&mut peer, 5).await, [0, 1, 2, 3, 4]);
        answer(&mut peer, 2, response::Body::Done(wire::Done {})).await;
        two.await.unwrap();
        drop((three, peer));
        connection.await.unwrap().unwrap_err();

        let (mut peer, _connection) = connect(&link);
        assert_eq!(next_ids(&mut peer, 3).await, [0, 1, 4]);
        link.end(Error::new(Reason::EpochEnded, "rolled back"));
        assert_eq!(one.await.unwrap_err().reason, Reason::EpochEnded);
        assert_eq!(four.await.unwrap_err().reason, Reason::EpochEnded);
        assert_eq!(link.call(kill()).await.unwrap_err().reason, Reason::EpochEnded);
        assert_eq!(link.pending_after(0), None);
    }

    #[tokio::test]
    async fn a_guest_cannot_claim_a_huge_frame_or_speak_for_the_daemon() {
        let link = Link::new(TimeScale::Native);
        let call = link.call(kill());
        let (mut peer, connection) = connect(&link);
        let lie = wire::Failure { reason: Reason::EpochEnded.into(), ..Default::default() };
        answer(&mut peer, 1, response::Body::Failure(lie)).await;
        assert_eq!(call.await.unwrap_err().reason, Reason::Internal);
        peer.get_mut().write_all(&u32::MAX.to_be_bytes()).await.unwrap();
        assert_eq!(connection.await.unwrap().unwrap_err().kind(), io::ErrorKind::InvalidData);
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_guest_fails_those_who_wait_on_it_until_it_speaks_again() {
        let link = Link::new(TimeScale::Native);
        let waiting = link.while_responsive(link.call(kill()));
        let error = tokio::select! {
            result = waiting => result.unwrap_err(),
            () = link.heartbeat() => unreachable!(),
        };
        assert_eq!(error.reason, Reason::GuestUnresponsive);
        link.deliver(wire::Response::default());
        assert!(!link.is_silent());
    }

    #[tokio::test(start_paused = true)]
    async fn an_unanswered_ping_casts_doubt_on_the_connection_before_the_guest_counts_as_silent() {
        let link = Link::new(TimeScale::Native);
        tokio::select! {
            result = link.while_responsive(link.call(kill())) => panic!("{result:?}"),
            () = link.heartbeat() => unreachable!(),
            () = link.redial.notified() => assert!(!link.is_silent()),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn running_time_stands_still_while_the_guest_does() {
        let link = Link::new(TimeScale::Native);
        link.set_running(true);
        let started = tokio::time::Instant::now();
        let pause = async {
            sleep(Duration::from_secs(3)).await;
            link.set_running(false);
            sleep(Duration::from_secs(100)).await;
            link.set_running(true);
        };
        tokio::join!(link.until(Duration::from_secs(5)), pause);
        assert_eq!(started.elapsed().as_secs(), 105);
    }
}
