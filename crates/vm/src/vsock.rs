//! The host's end of a VM's vsock device, which Firecracker maps to Unix sockets.

use std::{io, sync::Arc};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{UnixListener, UnixStream},
};

use crate::jail::IoFolder;

pub const SOCKET: &str = "vsock";
/// `OK `, a 32-bit port and a newline.
const MAX_GREETING_BYTES: usize = 14;

#[derive(Debug, Clone)]
pub struct Vsock(pub(crate) Arc<IoFolder>);

impl Vsock {
    /// Connects to Firecracker. The stream reaches the guest after [`Self::dial`].
    pub async fn open(&self) -> io::Result<UnixStream> {
        self.0.connect(SOCKET).await
    }

    /// Puts `stream` through to a port of the guest. A snapshot can swallow the attempt, so give it a deadline.
    pub async fn dial(stream: &mut (impl AsyncRead + AsyncWrite + Unpin), port: u32) -> io::Result<()> {
        stream.write_all(format!("CONNECT {port}\n").as_bytes()).await?;
        // A byte at a time, since what follows the newline is the guest's.
        let mut greeting = Vec::new();
        while greeting.last() != Some(&b'\n') && greeting.len() < MAX_GREETING_BYTES {
            greeting.push(stream.read_u8().await?);
        }
        if greeting.starts_with(b"OK ") && greeting.ends_with(b"\n") {
            Ok(())
        } else {
            Err(io::Error::other("Firecracker did not accept the vsock connection"))
        }
    }

    /// Takes the guest's connections to a port of the host.
    pub fn listen(&self, port: u32) -> io::Result<UnixListener> {
        UnixListener::from_std(self.0.listen(&format!("{SOCKET}_{port}"))?)
    }
}
