//! The number after which a container's next process is numbered. CRIU doesn't keep it, and without it the id in a pid
//! file, or in a shell's `$!`, would come to name another process straight after a restore.

use std::{fs::File, io, os::unix::fs::FileExt};

use nix::{
    sched::{CloneFlags, clone},
    sys::wait::{WaitPidFlag, waitpid},
};

use crate::init::Init;

/// The kernel takes this file to be about the namespace of the process that reads or writes it, so a child does `work`.
/// It shares this process's memory, and must make only system calls.
fn in_child<T: Send>(init: &Init, work: impl Fn(&File) -> io::Result<T> + Sync) -> io::Result<T> {
    let file = File::options().read(true).write(true).open("/proc/sys/kernel/ns_last_pid")?;
    init.within(CloneFlags::CLONE_NEWPID, || {
        let (mut outcome, mut stack) = (Err(io::ErrorKind::Interrupted.into()), vec![0; 64 << 10]);
        let run = Box::new(|| {
            outcome = work(&file);
            0
        });
        let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK | CloneFlags::CLONE_FILES;
        // SAFETY: this thread is suspended until the child has ended, and the child needs little of its stack.
        let child = unsafe { clone(run, &mut stack, flags, None) }?;
        waitpid(child, Some(WaitPidFlag::__WCLONE))?;
        outcome
    })
}

pub fn get(init: &Init) -> io::Result<u32> {
    let (text, length) = in_child(init, |file| {
        let mut text = [0; 16];
        file.read_at(&mut text, 0).map(|length| (text, length))
    })?;
    String::from_utf8_lossy(&text[..length]).trim().parse().map_err(io::Error::other)
}

pub fn set(init: &Init, last: u32) -> io::Result<()> {
    let text = last.to_string();
    match in_child(init, |file| file.write_all_at(text.as_bytes(), 0)) {
        // It is from a host that allows higher ids, and the numbering starts again.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        written => written,
    }
}
