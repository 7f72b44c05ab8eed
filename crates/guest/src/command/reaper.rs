//! Reaps every child of this process: commands, and the orphans that PID 1 inherits.

use std::{collections::BTreeMap, io, os::unix::process::ExitStatusExt, process::ExitStatus};

use parking_lot::Mutex;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

use super::child::Launch;

/// Static, because children belong to the process.
static WAITING: Mutex<BTreeMap<i32, oneshot::Sender<ExitStatus>>> = Mutex::new(BTreeMap::new());

pub fn start() -> io::Result<()> {
    let mut ended = signal(SignalKind::child())?;
    tokio::task::spawn_local(async move {
        while ended.recv().await.is_some() {
            // A fork bomb's orphans must not keep the link waiting.
            while reap_one() {
                tokio::task::coop::consume_budget().await;
            }
        }
    });
    Ok(())
}

/// Starts a child whose exit status can't be missed.
pub fn adopt(launch: impl FnOnce() -> io::Result<Launch>) -> io::Result<(Launch, oneshot::Receiver<ExitStatus>)> {
    let mut waiting = WAITING.lock();
    let launch = launch()?;
    let (sender, receiver) = oneshot::channel();
    waiting.insert(launch.pid, sender);
    Ok((launch, receiver))
}

fn reap_one() -> bool {
    let mut waiting = WAITING.lock();
    let mut status = 0;
    // SAFETY: `status` is writable. nix's wrapper would lose the status of a death by a real-time signal.
    let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::__WALL) };
    // A child that asked to be traced by its parent is reported when it stops, too.
    if !libc::WIFSTOPPED(status)
        && let Some(sender) = waiting.remove(&pid)
    {
        let _ = sender.send(ExitStatus::from_raw(status));
    }
    pid > 0
}
