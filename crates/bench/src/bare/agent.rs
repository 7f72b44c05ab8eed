//! The guest agent's protocol, straight over vsock, with as few round trips as it allows.

use std::{
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
};

use anyhow::{Result, bail, ensure};
use prost::Message;
use sandtree_proto::guest::v1::{self as wire, outcome, request::Body, response, start::Work};

use super::LIMIT;

/// Firecracker hangs up on a guest that takes 2 s to accept, as one may on a crowded emulated host.
const DIALS: usize = 10;

/// A stream to a port of the guest.
pub fn dial(vsock: &Path, port: u32) -> Result<BufReader<UnixStream>> {
    for _ in 0..DIALS {
        let mut stream = BufReader::new(UnixStream::connect(vsock)?);
        stream.get_ref().set_read_timeout(Some(LIMIT))?;
        stream.get_ref().set_write_timeout(Some(LIMIT))?;
        stream.get_mut().write_all(format!("CONNECT {port}\n").as_bytes())?;
        let mut greeting = String::new();
        stream.read_line(&mut greeting)?;
        if greeting.starts_with("OK ") {
            return Ok(stream);
        }
    }
    bail!("nothing listens on the guest's port {port}")
}

pub struct Agent {
    stream: BufReader<UnixStream>,
    /// Requests wait here to share a write with the next one whose answer is needed.
    outgoing: Vec<u8>,
    last_id: u64,
}

impl Agent {
    pub fn connect(vsock: &Path) -> Result<Self> {
        let mut agent = Self { stream: dial(vsock, wire::AGENT_PORT)?, outgoing: Vec::new(), last_id: 0 };
        agent.queue(Body::Hello(wire::Hello { version: wire::VERSION, ..Default::default() }))?;
        Ok(agent)
    }

    fn queue(&mut self, body: Body) -> Result<()> {
        self.last_id += 1;
        let request = wire::Request { id: self.last_id, body: Some(body) };
        self.outgoing.extend(u32::try_from(request.encoded_len())?.to_be_bytes());
        Ok(request.encode(&mut self.outgoing)?)
    }

    fn flush(&mut self) -> Result<()> {
        self.stream.get_mut().write_all(&self.outgoing)?;
        self.outgoing.clear();
        Ok(())
    }

    /// The answer to the last request. A failure of an earlier one is an error too.
    fn answer(&mut self) -> Result<Option<response::Body>> {
        self.flush()?;
        loop {
            let mut length = [0; 4];
            self.stream.read_exact(&mut length)?;
            let length = u32::from_be_bytes(length) as usize;
            ensure!(length <= wire::MAX_FRAME_BYTES, "the agent sent a frame of {length} bytes");
            let mut frame = vec![0; length];
            self.stream.read_exact(&mut frame)?;
            let response = wire::Response::decode(&*frame)?;
            match response.body {
                Some(response::Body::Failure(failure)) => bail!("the agent failed: {}", failure.message),
                body if response.id == self.last_id => return Ok(body),
                _ => {}
            }
        }
    }

    /// Returns once the agent holds this connection, which it must at a snapshot, or it would not ring afterwards.
    pub fn ping(&mut self) -> Result<()> {
        self.queue(Body::Release(wire::Release { task: 0 }))?;
        self.answer().map(drop)
    }

    /// Gives the output of a command, which must succeed.
    pub fn run(&mut self, user: &str, exec: wire::Exec) -> Result<String> {
        let task = rand::random();
        self.queue(Body::Start(wire::Start { task, user: user.into(), work: Some(Work::Exec(exec)) }))?;
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        loop {
            let (stdout_offset, stderr_offset) = (stdout.len() as u64, stderr.len() as u64);
            self.queue(Body::Poll(wire::Poll { task, stdout_offset, stderr_offset, restarts: 0 }))?;
            let Some(response::Body::Progress(progress)) = self.answer()? else { bail!("the agent sent no progress") };
            stdout.extend_from_slice(&progress.stdout);
            stderr.extend_from_slice(&progress.stderr);
            match progress.outcome.and_then(|outcome| outcome.kind) {
                None => {}
                Some(outcome::Kind::Exit(wire::Exit { code: 0, signal: 0, .. })) => break,
                Some(other) => bail!("a command ended as {other:?}: {}", String::from_utf8_lossy(&stderr).trim()),
            }
        }
        self.queue(Body::Release(wire::Release { task }))?;
        self.flush()?;
        Ok(String::from_utf8_lossy(&stdout).into())
    }
}
