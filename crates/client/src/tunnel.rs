//! One TCP connection with a program in a sandbox.

use std::{
    fmt, io,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use futures::{StreamExt, TryStreamExt};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::TcpStream,
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::PollSender;

use crate::{
    Error, Result, Stream,
    connection::Connection,
    proto::{
        TunnelRequest,
        tunnel_request::{self as request, open::Target},
        tunnel_response::Kind,
    },
    transfer::CHUNK_BYTES,
};

const QUEUED_WRITES: usize = 4;
const SOCKET_READ_BYTES: usize = 64 << 10;
/// How long the guest has to take the last bytes of a tunnel that was dropped.
const LINGER: Duration = Duration::from_secs(60);

/// A TCP connection with a program in a sandbox. It survives a snapshot and a pause, and a rollback ends it.
///
/// Shutting it down ends only our direction. Dropping it closes it as a socket does: what was written still arrives,
/// for as long as the runtime lives. A failed read wraps this crate's [`Error`], which says why.
pub struct Tunnel {
    /// Taken when the tunnel is consumed or dropped.
    call: Option<Call>,
    unread: Bytes,
}

struct Call {
    requests: PollSender<TunnelRequest>,
    responses: Stream<Option<Kind>>,
    we_closed: bool,
    guest_closed: bool,
}

fn message(kind: request::Kind) -> TunnelRequest {
    TunnelRequest { kind: Some(kind) }
}

fn close() -> TunnelRequest {
    message(request::Kind::Close(request::Close {}))
}

fn broken() -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, "the tunnel has ended")
}

fn cut_short() -> Error {
    Error::Protocol("a tunnel ended before the guest had closed it".into())
}

fn local(source: io::Error) -> Error {
    Error::Local { action: "the local connection broke".into(), source }
}

impl Tunnel {
    pub(crate) async fn open(connection: &Connection, sandbox_id: &str, target: Target) -> Result<Self> {
        let attempt = || async {
            let (sender, receiver) = mpsc::channel(QUEUED_WRITES);
            let open = request::Open { sandbox_id: sandbox_id.into(), target: Some(target.clone()) };
            // The queue is empty, and we hold its other end.
            let _ = sender.try_send(message(request::Kind::Open(open)));
            let response = connection.raw().ports().tunnel(ReceiverStream::new(receiver)).await;
            let mut responses = connection.stream(connection.check(response)?.into_inner(), |message| message.kind);
            let Some(Some(Kind::Opened(_))) = responses.try_next().await? else {
                return Err(Error::Protocol("it didn't say that the tunnel was open".into()));
            };
            Ok(Call { requests: PollSender::new(sender), responses, we_closed: false, guest_closed: false })
        };
        Ok(Self { call: Some(connection.retrying(attempt).await?), unread: Bytes::new() })
    }

    /// Ends the connection at once. The guest's program sees a reset, and may miss what was written last.
    pub fn reset(mut self) {
        self.call = None;
    }

    /// Joins the tunnel to a socket until both sides have closed and the guest has taken every byte. If either side
    /// fails, or this future is dropped, the other is reset, so that it can't take half of the data for all.
    pub async fn relay(mut self, socket: TcpStream) -> Result<()> {
        let mut socket = ResetOnDrop { socket, armed: true };
        socket.socket.set_nodelay(true).map_err(local)?;
        let Call { requests, mut responses, we_closed, mut guest_closed } = self.call.take().ok_or_else(cut_short)?;
        let (mut reader, mut writer) = socket.socket.split();
        // A send fails only when the call is over, and then the responses say why.
        let up = async {
            let Some(sender) = requests.get_ref().filter(|_| !we_closed) else { return Ok(()) };
            let mut buffer = BytesMut::new();
            loop {
                buffer.reserve(SOCKET_READ_BYTES);
                if reader.read_buf(&mut buffer).await.map_err(local)? == 0 {
                    let _ = sender.send(close()).await;
                    return Ok(());
                }
                if sender.send(message(request::Kind::Data(buffer.split().freeze()))).await.is_err() {
                    return Ok::<_, Error>(());
                }
            }
        };
        let down = async {
            writer.write_all(&self.unread).await.map_err(local)?;
            if guest_closed {
                writer.shutdown().await.map_err(local)?;
            }
            while let Some(response) = responses.try_next().await? {
                match response {
                    Some(Kind::Data(data)) => writer.write_all(&data).await.map_err(local)?,
                    Some(Kind::Closed(_)) => {
                        guest_closed = true;
                        writer.shutdown().await.map_err(local)?;
                    }
                    _ => {}
                }
            }
            if guest_closed { Ok(()) } else { Err(cut_short()) }
        };
        {
            let mut down = pin!(down);
            tokio::select! {
                ended = &mut down => ended?,
                sent = up => {
                    sent?;
                    down.await?;
                }
            }
        }
        socket.armed = false;
        Ok(())
    }
}

struct ResetOnDrop {
    socket: TcpStream,
    armed: bool,
}

impl Drop for ResetOnDrop {
    fn drop(&mut self) {
        if self.armed {
            let _ = self.socket.set_zero_linger();
        }
    }
}

impl Call {
    fn poll_close(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.we_closed {
            ready!(self.requests.poll_reserve(context)).map_err(|_| broken())?;
            self.requests.send_item(close()).map_err(|_| broken())?;
            self.we_closed = true;
        }
        Poll::Ready(Ok(()))
    }

    /// Ends early, and so resets the connection, if the guest sends data that nobody will read.
    async fn linger(mut self) {
        if std::future::poll_fn(|context| self.poll_close(context)).await.is_ok() {
            while let Some(Ok(None | Some(Kind::Closed(_)))) = self.responses.next().await {}
        }
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        while this.unread.is_empty() {
            let call = this.call.as_mut().ok_or_else(broken)?;
            if call.guest_closed {
                break;
            }
            match ready!(call.responses.poll_next_unpin(context)).unwrap_or_else(|| Err(cut_short())) {
                Ok(Some(Kind::Data(data))) => this.unread = data,
                Ok(Some(Kind::Closed(_))) => call.guest_closed = true,
                Ok(_) => {}
                Err(error) => return Poll::Ready(Err(io::Error::new(io::ErrorKind::ConnectionReset, error))),
            }
        }
        buffer.put_slice(&this.unread.split_to(this.unread.len().min(buffer.remaining())));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let call = self.call.as_mut().filter(|call| !call.we_closed).ok_or_else(broken)?;
        let data = &data[..data.len().min(CHUNK_BYTES)];
        if !data.is_empty() {
            ready!(call.requests.poll_reserve(context)).map_err(|_| broken())?;
            call.requests
                .send_item(message(request::Kind::Data(Bytes::copy_from_slice(data))))
                .map_err(|_| broken())?;
        }
        Poll::Ready(Ok(data.len()))
    }

    /// What was written is on its way already.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.call.as_mut().ok_or_else(broken)?.poll_close(context)
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        if let (Some(call), Ok(runtime)) = (self.call.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { tokio::time::timeout(LINGER, call.linger()).await });
        }
    }
}

impl fmt::Debug for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tunnel").finish_non_exhaustive()
    }
}
