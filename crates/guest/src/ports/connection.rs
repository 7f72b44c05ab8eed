//! Moves bytes between a task and a TCP socket.

use std::{io, sync::Arc};

use nix::sys::socket::{setsockopt, sockopt};
use sandtree_proto::guest::v1::{Done, MAX_TUNNEL_CHUNK_BYTES, outcome};
use tokio::{
    io::{AsyncWriteExt, Interest},
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
};

use crate::{
    failure::{Reason, Result, failure, os_failure},
    task::{STDERR, STDOUT, Task},
};

/// Readies `task` for the requests that follow, and returns the work to be done.
pub fn start<F: Future<Output = Result<TcpStream>>>(task: &Arc<Task>, open: F) -> impl Future<Output = ()> + use<F> {
    task.update(|state| state.input.answer_when_consumed());
    let task = task.clone();
    async move {
        let work = async { relay(&task, open.await?).await };
        let ended = tokio::select! {
            biased;
            () = task.stopped() => Err(failure(Reason::ConnectionLost, "the connection was abandoned")),
            ended = work => ended,
        };
        task.finish(ended.map_or_else(outcome::Kind::Failure, |()| outcome::Kind::Done(Done {})));
    }
}

async fn relay(task: &Task, mut socket: TcpStream) -> Result<()> {
    let lost = |error| os_failure(Reason::ConnectionLost, "the connection in the sandbox broke", error);
    socket.set_nodelay(true).map_err(lost)?;
    reset_on_close(&socket, true).map_err(lost)?;
    task.update(|state| state.started = Some(Ok(0)));
    let (reader, writer) = socket.split();
    // A server may answer and hang up without reading all that it was sent. Its answer must still arrive.
    let send = async { Ok(send(task, writer).await.inspect_err(|_| task.update(|state| state.input.abandon()))) };
    let (sent, ()) = tokio::try_join!(send, receive(task, reader)).map_err(lost)?;
    sent.map_err(lost)
}

/// So that the peer can't take a part of the input for the whole.
fn reset_on_close(socket: &TcpStream, reset: bool) -> io::Result<()> {
    Ok(setsockopt(socket, sockopt::Linger, &libc::linger { l_onoff: reset.into(), l_linger: 0 })?)
}

async fn send(task: &Task, mut writer: WriteHalf<'_>) -> io::Result<()> {
    loop {
        task.until(|state| !state.input.held().is_empty() || state.input.is_closed()).await;
        if task.read(|state| state.input.held().is_empty()) {
            reset_on_close(writer.as_ref(), false)?;
            return writer.shutdown().await;
        }
        writer.writable().await?;
        match task.update(|state| writer.try_write(state.input.held()).map(|count| state.input.consume(count))) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
    }
}

async fn receive(task: &Task, reader: ReadHalf<'_>) -> io::Result<()> {
    let (socket, max_bytes) = (reader.as_ref(), MAX_TUNNEL_CHUNK_BYTES / 2);
    loop {
        task.until(|state| state.outputs[STDOUT].has_capacity() && state.outputs[STDOUT].len() < max_bytes).await;
        let read = || task.update(|state| state.outputs[STDOUT].read_at_most(socket, max_bytes));
        if socket.async_io(Interest::READABLE, read).await? == 0 {
            break;
        }
    }
    task.update(|state| {
        let length = state.outputs[STDOUT].start() + state.outputs[STDOUT].len() as u64;
        state.outputs[STDERR].push(&length.to_be_bytes());
    });
    Ok(())
}
