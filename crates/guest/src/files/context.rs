//! A file thread's view of its task: the user, and the streams as blocking readers and writers.

use std::{fs::File, io, marker::PhantomData, path::Path, sync::Arc};

use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::error::abandoned;
use crate::{
    dumpable,
    failure::{Reason, Result, os_failure},
    stream::Output,
    task::{STDOUT, Task},
    users::{User, UserDatabase},
};

/// How much is moved at a time.
pub const BLOCK_BYTES: usize = 64 << 10;

pub struct FileContext {
    pub users: UserDatabase,
    pub user: User,
    task: Arc<Task>,
    /// The credentials are this thread's.
    _not_send: PhantomData<*const ()>,
}

impl FileContext {
    /// Makes the calling thread act as `user` for the rest of its life.
    ///
    /// It changes the effective ids, not only the file system ones: `/proc/sys` checks those, and they take root's
    /// other powers away too. The real and saved ids stay root's, so the user can't signal the thread.
    pub fn act_as(etc: &Path, user: &str, task: Arc<Task>) -> Result<Self> {
        let users = UserDatabase::load(etc)?;
        let user = users.user(user)?;
        let groups: Vec<_> = user.groups.iter().copied().map(Gid::from_raw).collect();
        // libc's calls, and so nix's, would change every thread.
        set_thread_groups(&groups)
            .and_then(|()| set_thread_res_gid(None, Gid::from_raw(user.gid), None))
            .and_then(|()| set_effective_uid(user.uid))
            .map_err(|error| os_failure(Reason::Internal, format_args!("act as {:?}", user.name), error))?;
        Ok(Self { users, user, task, _not_send: PhantomData })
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
    pub fn check_stopped(&self) -> io::Result<()> {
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
            let max_bytes = Output::capacity();
            let mut piece = Vec::with_capacity(usize::try_from(expected).unwrap_or(max_bytes).min(max_bytes));
            let read = io::Read::read_to_end(&mut io::Read::take(&mut source, max_bytes as u64), &mut piece);
            expected = expected.saturating_sub(piece.len() as u64);
            if !piece.is_empty() {
                self.wait_for_capacity()?;
                self.task.update(|state| state.outputs[STDOUT].push_whole(piece));
            }
            if read? < max_bytes {
                return Ok(());
            }
        }
    }

    fn wait_for_input(&self) -> io::Result<()> {
        self.task.block_until(|state| state.stopped || state.input.is_closed() || !state.input.held().is_empty());
        self.check_stopped()
    }

    fn wait_for_capacity(&self) -> io::Result<()> {
        self.task.block_until(|state| state.stopped || state.outputs[STDOUT].has_capacity());
        self.check_stopped()
    }
}

fn set_effective_uid(uid: u32) -> rustix::io::Result<()> {
    set_thread_res_uid(None, Uid::from_raw(uid), None).inspect(|()| dumpable::restore())
}

impl io::Read for &FileContext {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.wait_for_input()?;
        self.task.update(|state| {
            let count = io::Read::read(&mut state.input.held(), buffer)?;
            state.input.consume(count);
            Ok(count)
        })
    }
}

impl io::Write for &FileContext {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.wait_for_capacity()?;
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
