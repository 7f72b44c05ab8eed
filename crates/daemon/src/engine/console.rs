//! Copies a VM's console into a bounded log.

use std::{sync::Arc, time::Duration};

use bytes::BytesMut;
use tokio::net::unix::pipe;

use crate::log::{Log, Shape};

pub const CONSOLE: Shape = Shape { head_bytes: 64 << 10, tail_bytes: 1 << 20 };
const READ_BYTES: usize = 64 << 10;
/// The serial port delivers a byte at a time, and a guest can flood it. Resting between reads bounds the cost.
const REST: Duration = Duration::from_millis(50);

/// Returns once the VM has ended and all that it said is in the log.
pub async fn copy(console: pipe::Receiver, log: Arc<Log>) {
    while console.readable().await.is_ok() {
        let mut buffer = BytesMut::with_capacity(READ_BYTES);
        match console.try_read_buf(&mut buffer) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => continue,
            Ok(1..) => log.append(buffer.freeze()).await,
            _ => return,
        }
        tokio::time::sleep(REST).await;
    }
}

/// Why a guest died, as far as its console says: the kernel's panic, after the agent's complaint if there is one.
pub async fn last_words(log: &Arc<Log>) -> String {
    let text = log.last_text(16 << 10).await;
    // Each change of the sandbox's state starts a line so, and what is before the last belongs to another VM.
    let lines = text.lines().rev().take_while(|line| !line.starts_with("sandtree: "));
    let mut telling: Vec<_> =
        lines.filter(|line| line.contains("Kernel panic") || line.contains("sandtree-guest")).take(2).collect();
    telling.reverse();
    telling.iter().map(|line| format!("; its console says {:?}", line.trim())).collect()
}
