//! Reaps every child of this process: commands, and the orphans that PID 1 inherits.

use std::{collections::BTreeMap, io, os::unix::process::ExitStatusExt, process::ExitStatus};

use parking_lot::Mutex;

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

use super::child::Spawn;

pub struct Reaped {
    pub status: ExitStatus,
    /// Of the largest process among it and those that it waited for.
    pub peak_memory_bytes: u64,
}

/// Static, because children belong to the process.
static WAITING: Mutex<BTreeMap<i32, oneshot::Sender<Reaped>>> = Mutex::new(BTreeMap::new());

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
pub fn spawn_watched(spawn: impl FnOnce() -> io::Result<Spawn>) -> io::Result<(Spawn, oneshot::Receiver<Reaped>)> {
    let mut waiting = WAITING.lock();
    let spawn = spawn()?;
    let (sender, receiver) = oneshot::channel();
    waiting.insert(spawn.pid, sender);
    Ok((spawn, receiver))
}

fn reap_one() -> bool {
    let mut waiting = WAITING.lock();
    // SAFETY: `rusage` is plain data, for which all zeroes is a valid value.
    let (mut status, mut usage): (_, libc::rusage) = (0, unsafe { std::mem::zeroed() });
    // SAFETY: both pointers are to whole values. nix's wrapper would lose the status of a death by a real-time signal.
    let pid = unsafe { libc::wait4(-1, &raw mut status, libc::WNOHANG | libc::__WALL, &raw mut usage) };
    // A child that asked to be traced by its parent is reported when it stops, too.
    if pid > 0
        && !libc::WIFSTOPPED(status)
        && let Some(sender) = waiting.remove(&pid)
    {
        let peak_memory_bytes = usage.ru_maxrss.cast_unsigned() << 10;
        let _ = sender.send(Reaped { status: ExitStatus::from_raw(status), peak_memory_bytes });
    }
    pid > 0
}
