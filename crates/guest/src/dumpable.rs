//! Keeps the agent "dumpable". The kernel clears that flag whenever a thread or a child that shares the agent's memory
//! changes its user, and CRIU then can't save an agent that it has restored before.

use parking_lot::Mutex;

static CHILDREN: Mutex<usize> = Mutex::new(0);

/// Sets the flag, unless a child shares the agent's memory: its user could then trace it into the agent.
pub fn restore() {
    let children = CHILDREN.lock();
    if *children == 0 {
        // It fails only for another value.
        let _ = nix::sys::prctl::set_dumpable(true);
    }
}

/// Hold one from before a child is started until it has its own program.
pub struct SharedMemory(());

impl SharedMemory {
    pub fn new() -> Self {
        *CHILDREN.lock() += 1;
        Self(())
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        *CHILDREN.lock() -= 1;
        restore();
    }
}
