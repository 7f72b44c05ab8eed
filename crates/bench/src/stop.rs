//! Signals end the benchmark between two operations, so that none is left half done and all is removed.

use std::sync::atomic::{AtomicI32, Ordering};

use anyhow::{Result, ensure};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

static CAUGHT: AtomicI32 = AtomicI32::new(0);

extern "C" fn note(signal: i32) {
    CAUGHT.store(signal, Ordering::Relaxed);
}

pub fn catch() -> Result<()> {
    let action = SigAction::new(SigHandler::Handler(note), SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT, Signal::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        let before = unsafe { sigaction(signal, &action) }?;
        if signal == Signal::SIGHUP && matches!(before.handler(), SigHandler::SigIgn) {
            // SAFETY: this installs no handler. It keeps what `nohup` asked for.
            unsafe { sigaction(signal, &before) }?;
        }
    }
    Ok(())
}

/// The signal that asked the benchmark to stop, if one has.
pub fn signal() -> Option<i32> {
    Some(CAUGHT.load(Ordering::Relaxed)).filter(|&signal| signal != 0)
}

pub fn check() -> Result<()> {
    ensure!(signal().is_none(), "interrupted");
    Ok(())
}
