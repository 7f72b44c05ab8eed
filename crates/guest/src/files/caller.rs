//! A file thread's view of its task: the user, and the streams as blocking readers and writers.

use std::{fs::File, io, marker::PhantomData, path::Path, sync::Arc};

use super::error::abandoned;
use crate::{
    failure::{Reason, Result, os_failure},
    stream::Output,
    sys::check,
    task::{STDOUT, Task},
    users::{Accounts, User},
};

/// How much is moved at a time.
pub const BLOCK_BYTES: usize = 64 << 10;
const UNCHANGED: u32 = u32::MAX;

pub struct Caller {
    pub accounts: Accounts,
    pub user: User,
    task: Arc<Task>,
    /// The credentials are this thread's.
    _not_send: PhantomData<*const ()>,
}

impl Caller {
    /// Makes the calling thread act as `user` for the rest of its life.
    ///
    /// It changes the effective ids, not only the file system ones: `/proc/sys` checks those, and they take root's
    /// other powers away too. The real and saved ids stay root's, so the user can't signal the thread.
    pub fn assume(etc: &Path, user: &str, task: Arc<Task>) -> Result<Self> {
        let accounts = Accounts::load(etc)?;
        let user = accounts.user(user)?;
        // SAFETY: `groups` has the length given. These are raw calls because libc's would change every thread.
        let changed = unsafe {
            check(libc::syscall(libc::SYS_setgroups, user.groups.len(), user.groups.as_ptr()))
                .and_then(|_| check(libc::syscall(libc::SYS_setresgid, UNCHANGED, user.gid, UNCHANGED)))
        };
        (changed.and_then(|_| set_effective_uid(user.uid)))
            .map_err(|error| os_failure(Reason::Internal, format_args!("act as {:?}", user.name), error))?;
        Ok(Self { accounts, user, task, _not_send: PhantomData })
    }

    /// Does as root a step whose result the user has the right to.
    pub fn as_root<T>(&self, step: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        if self.user.uid == 0 {
            return step();
        }
        set_effective_uid(0)?;
        let result = step();
        set_effective_uid(self.user.uid)?;
        result
    }

    /// Fails once the task is abandoned. Every loop calls this, or uses a stream.
    pub fn carry_on(&self) -> io::Result<()> {
        if self.task.read(|state| state.stopped) { Err(abandoned()) } else { Ok(()) }
    }

    /// Writes all the input, straight from the frames that it came in.
    pub fn receive(&self, mut file: &File) -> io::Result<()> {
        loop {
            self.wait_for_input()?;
            let Some(piece) = self.task.update(|state| state.input.take()) else { return Ok(()) };
            io::Write::write_all(&mut file, &piece)?;
        }
    }

    /// Makes all of `source` the output, in buffers that are sent as they are. `expected` need not be its length.
    pub fn send(&self, mut source: impl io::Read, mut expected: u64) -> io::Result<()> {
        loop {
            let most = Output::allowance();
            let mut piece = Vec::with_capacity(usize::try_from(expected).unwrap_or(most).min(most));
            let read = io::Read::read_to_end(&mut io::Read::take(&mut source, most as u64), &mut piece);
            expected = expected.saturating_sub(piece.len() as u64);
            if !piece.is_empty() {
                self.wait_for_room()?;
                self.task.update(|state| state.outputs[STDOUT].push_whole(piece));
            }
            if read? < most {
                return Ok(());
            }
        }
    }

    fn wait_for_input(&self) -> io::Result<()> {
        self.task.block_until(|state| state.stopped || state.input.is_closed() || !state.input.held().is_empty());
        self.carry_on()
    }

    fn wait_for_room(&self) -> io::Result<()> {
        self.task.block_until(|state| state.stopped || state.outputs[STDOUT].has_room());
        self.carry_on()
    }
}

fn set_effective_uid(uid: u32) -> io::Result<()> {
    // SAFETY: takes no pointer.
    check(unsafe { libc::syscall(libc::SYS_setresuid, UNCHANGED, uid, UNCHANGED) }).map(drop)
}

impl io::Read for &Caller {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.wait_for_input()?;
        self.task.update(|state| {
            let count = io::Read::read(&mut state.input.held(), buffer)?;
            state.input.consume(count);
            Ok(count)
        })
    }
}

impl io::Write for &Caller {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.wait_for_room()?;
        let data = &data[..data.len().min(BLOCK_BYTES)];
        self.task.update(|state| state.outputs[STDOUT].push(data));
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Like `io::copy`, in larger steps.
pub fn copy(reader: impl io::Read, mut writer: impl io::Write) -> io::Result<u64> {
    let mut reader = io::BufReader::with_capacity(BLOCK_BYTES, reader);
    let mut total = 0;
    loop {
        let block = io::BufRead::fill_buf(&mut reader)?;
        let count = block.len();
        if count == 0 {
            return Ok(total);
        }
        writer.write_all(block)?;
        io::BufRead::consume(&mut reader, count);
        total += count as u64;
    }
}
