//! The signals that ask this program to stop.

use std::process::ExitCode;

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// From the moment that this exists, these signals no longer end the process by themselves.
pub struct StopSignals(Vec<(i32, Signal)>);

impl StopSignals {
    pub fn catch() -> Result<Self> {
        let mut kinds = vec![SignalKind::interrupt(), SignalKind::terminate(), SignalKind::quit()];
        if !hangup_is_ignored() {
            kinds.push(SignalKind::hangup());
        }
        Ok(Self(kinds.into_iter().map(|kind| Ok((kind.as_raw_value(), signal(kind)?))).collect::<Result<_>>()?))
    }

    /// The next signal's number.
    pub async fn next(&mut self) -> i32 {
        std::future::poll_fn(|context| {
            let caught =
                self.0.iter_mut().find_map(|(number, signal)| signal.poll_recv(context).is_ready().then_some(*number));
            caught.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        })
        .await
    }
}

/// As it is under `nohup`, which catching it would undo.
fn hangup_is_ignored() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & 1 != 0)
}

/// As a shell reports a death by this signal.
pub fn exit_code(signal: i32) -> ExitCode {
    u8::try_from(128 + signal).unwrap_or(u8::MAX).into()
}

/// Drops `work` at a signal, so that it removes its partial files.
pub async fn until_stopped(work: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    let mut stops = StopSignals::catch()?;
    tokio::select! {
        result = work => result,
        signal = stops.next() => Ok(exit_code(signal)),
    }
}
