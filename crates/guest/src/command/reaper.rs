//! Reaps every child of this process: commands, and the orphans that PID 1 inherits.

use std::{collections::BTreeMap, io, os::unix::process::ExitStatusExt, process::ExitStatus};

use parking_lot::Mutex;
use rustix::process::{WaitOptions, wait};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

use super::child::Spawn;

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
pub fn spawn_watched(spawn: impl FnOnce() -> io::Result<Spawn>) -> io::Result<(Spawn, oneshot::Receiver<ExitStatus>)> {
    let mut waiting = WAITING.lock();
    let spawn = spawn()?;
    let (sender, receiver) = oneshot::channel();
    waiting.insert(spawn.pid, sender);
    Ok((spawn, receiver))
}

fn reap_one() -> bool {
    let mut waiting = WAITING.lock();
    let options = WaitOptions::NOHANG | WaitOptions::from_bits_retain(libc::__WALL.cast_unsigned());
    // nix's wrapper would lose the status of a death by a real-time signal.
    let Ok(Some((pid, status))) = wait(options) else { return false };
    // A child that asked to be traced by its parent is reported when it stops, too.
    if !status.stopped()
        && let Some(sender) = waiting.remove(&pid.as_raw_pid())
    {
        let _ = sender.send(ExitStatus::from_raw(status.as_raw()));
    }
    true
}
