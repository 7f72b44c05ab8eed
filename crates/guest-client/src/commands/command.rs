//! One command, as clients see and control it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use sandtree_common::{Error, Reason, Result, bail, blocking, detached, ensure};
use tokio::sync::{Mutex, watch};

use super::{Cause, CommandId, CommandOwner, CommandRecord, CommandSpec, Terminal, record::CommandResult};
use crate::{
    history,
    link::Link,
    log::{Capacity, Log},
    task::Task,
};

pub const OUTPUT: Capacity = Capacity { head_bytes: 8 << 20, tail_bytes: 8 << 20 };

/// The most arguments and environment that an ended command keeps in memory.
const TEXT_IN_MEMORY_BYTES: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq)]
enum SpecPlace {
    Memory,
    File,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Phase {
    Starting,
    /// It never ran.
    Refused(Error),
    Running,
    /// It has ended, which clients learn once its checkpoint is taken.
    Succeeded,
    Ended(CommandResult),
}

/// What changes while a command runs.
#[derive(Debug, Clone)]
pub struct Progress {
    pub phase: Phase,
    pub pid: u32,
    pub restarts: u32,
    pub stdin_bytes: u64,
    /// Why we are killing it.
    pub(super) stopping: Option<Cause>,
    /// Its running time, less the link's.
    pub(super) ran_before: Duration,
    pub(super) link_time_at_start: Duration,
}

impl Progress {
    pub fn ending(&self) -> Option<CommandResult> {
        match self.phase {
            Phase::Ended(ending) => Some(ending),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub struct Command {
    pub id: CommandId,
    pub number: u64,
    pub epoch: u64,
    /// Once a long one is in the record of an ended command, this has only its start, and no environment.
    spec: parking_lot::Mutex<(Arc<CommandSpec>, SpecPlace)>,
    summary: OnceLock<String>,
    pub started: SystemTime,
    /// Standard output and standard error.
    pub logs: [Arc<Log>; 2],
    pub task: Task,
    pub(super) owner: Arc<dyn CommandOwner>,
    text_bytes: u64,
    charged_bytes: AtomicU64,
    pub(super) progress: watch::Sender<Progress>,
    /// How far each lossless reader has come.
    pub(super) holds: watch::Sender<HashMap<u64, [u64; 2]>>,
    path: PathBuf,
    input: Arc<Mutex<()>>,
    discarded: AtomicBool,
}

impl Command {
    /// `log` opens each of the two logs.
    pub(super) fn new(
        record: CommandRecord,
        epoch: u64,
        folder: &Path,
        link: Arc<Link>,
        owner: Arc<dyn CommandOwner>,
        log: fn(PathBuf, Capacity) -> Arc<Log>,
    ) -> Self {
        let path = folder.join(format!("{}.json", record.id));
        let progress = Progress {
            phase: record.ending.map_or(Phase::Starting, Phase::Ended),
            pid: record.pid,
            restarts: record.restarts,
            stdin_bytes: record.stdin_bytes,
            stopping: None,
            ran_before: record.ran,
            link_time_at_start: link.running_time(),
        };
        let command = Self {
            owner,
            text_bytes: record.spec.text_bytes() as u64,
            charged_bytes: AtomicU64::new(0),
            summary: OnceLock::new(),
            id: record.id,
            number: record.number,
            epoch,
            spec: (Arc::new(record.spec), SpecPlace::Memory).into(),
            started: record.started,
            logs: ["stdout", "stderr"].map(|stream| log(path.with_extension(stream), OUTPUT)),
            task: if record.ending.is_some() { Task::ended(link, record.id.0) } else { Task::claim(link, record.id.0) },
            progress: watch::Sender::new(progress),
            holds: watch::Sender::default(),
            path,
            input: Arc::default(),
            discarded: AtomicBool::new(false),
        };
        command.charge();
        if command.has_ended() {
            command.unload_spec();
        }
        command
    }

    /// Without the long arguments or the environment of a command that has ended.
    pub fn short_spec(&self) -> Arc<CommandSpec> {
        self.spec.lock().0.clone()
    }

    pub fn spec(&self) -> Arc<CommandSpec> {
        let (spec, place) = self.spec.lock().clone();
        let read = || tokio::task::block_in_place(|| CommandRecord::read_from(&self.path));
        (place == SpecPlace::File).then(read).flatten().map_or(spec, |record| Arc::new(record.spec))
    }

    fn summary(&self) -> &String {
        self.summary.get_or_init(|| self.short_spec().summary(history::LINE_BYTES))
    }

    fn unload_spec(&self) {
        if self.text_bytes > TEXT_IN_MEMORY_BYTES as u64 {
            let (argv, env) = (vec![self.summary().clone()], Default::default());
            let short = CommandSpec { argv, env, ..(*self.short_spec()).clone() };
            *self.spec.lock() = (Arc::new(short), SpecPlace::File);
        }
    }

    /// About what its record and its output take on the disk.
    pub(super) fn stored_bytes(&self) -> u64 {
        self.text_bytes + self.logs[0].stored_bytes() + self.logs[1].stored_bytes()
    }

    pub(super) fn charge(&self) {
        let bytes = self.stored_bytes();
        self.owner.charge_output(self.charged_bytes.swap(bytes, Ordering::Relaxed), bytes);
    }

    pub fn progress(&self) -> Progress {
        self.progress.borrow().clone()
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.progress.borrow().phase, Phase::Ended(_))
    }

    pub(super) fn is_in_guest(&self) -> bool {
        matches!(self.progress.borrow().phase, Phase::Starting | Phase::Running)
    }

    pub(super) fn for_history(&self) -> history::Entry {
        let succeeded = match self.progress.borrow().phase {
            Phase::Ended(ending) => ending.cause == Cause::Exited && ending.exit_code == 0,
            ref phase => *phase == Phase::Succeeded,
        };
        history::Entry { line: self.summary().clone(), succeeded }
    }

    pub fn ran(&self) -> Duration {
        let progress = self.progress.borrow();
        progress.ran_before + self.task.link.running_time().saturating_sub(progress.link_time_at_start)
    }

    pub(super) fn record(&self) -> CommandRecord {
        let progress = self.progress();
        CommandRecord {
            id: self.id,
            number: self.number,
            spec: (*self.spec()).clone(),
            started: self.started,
            pid: progress.pid,
            restarts: progress.restarts,
            stdin_bytes: progress.stdin_bytes,
            ran: self.ran(),
            noted: SystemTime::now(),
            ending: progress.ending(),
        }
    }

    /// A full disk must not stop commands, so a failure costs only what the next daemon knows.
    pub(super) async fn save(&self, ending: Option<CommandResult>) {
        let (record, path) = (CommandRecord { ending, ..self.record() }, self.path.clone());
        match blocking(move || record.append_to(&path)).await {
            Ok(()) if ending.is_some() => self.unload_spec(),
            Ok(()) => {}
            Err(error) => tracing::warn!(command = %self.id, %error, "could not save a command's record"),
        }
    }

    /// Its files go when its last reader does.
    pub(super) fn discard(&self) {
        self.discarded.store(true, Ordering::Relaxed);
    }

    pub(super) fn remove_files(&self) -> impl FnOnce() + use<> {
        let paths = [&*self.path, self.logs[0].path(), self.logs[1].path()].map(Path::to_owned);
        // A stream that printed nothing has no file.
        move || paths.iter().for_each(|path| drop(std::fs::remove_file(path)))
    }

    async fn reaches(&self, wanted: impl Fn(&Phase) -> bool) -> Result<()> {
        let mut progress = self.progress.subscribe();
        let reached = progress.wait_for(|now| matches!(now.phase, Phase::Refused(_)) || wanted(&now.phase)).await;
        match reached.map(|now| now.phase.clone()) {
            Ok(Phase::Refused(error)) => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn wait_until_started(&self) -> Result<()> {
        self.task.link.answered(self.reaches(|phase| *phase != Phase::Starting)).await
    }

    pub async fn wait(&self) -> Result<()> {
        self.while_responsive(self.reaches(|phase| matches!(phase, Phase::Ended(_)))).await
    }

    /// As [`Link::while_responsive`]. A caller who stops waiting must not take that for a refusal, and run the command again.
    pub(super) async fn while_responsive(&self, wait: impl Future<Output = Result<()>>) -> Result<()> {
        self.task.link.while_responsive(wait).await.map_err(|error| {
            match self.is_in_guest() && self.task.link.ended().is_none() {
                true => error.context(format!("command {} has started, and goes on when its sandbox does", self.id)),
                false => error,
            }
        })
    }

    /// For a client: kills the whole process tree, or else does nothing.
    pub async fn kill(&self) -> Result<()> {
        if self.is_in_guest() {
            self.task.link.check()?;
        }
        // Of a command that has ended, this kills what it left in the background.
        self.stop(Cause::Killed);
        self.wait().await
    }

    /// For a command whose caller is about to be told that it did not start.
    pub fn cancel_start(&self) {
        if self.is_in_guest() {
            self.stop(Cause::Killed);
        }
    }

    /// Starts killing the whole process tree.
    pub fn stop(&self, cause: Cause) {
        if self.progress.send_if_modified(|now| now.stopping.is_none() && now.stopping.insert(cause) == &cause) {
            self.task.kill();
        }
    }

    /// A command that has just ended has no need of what we wanted to tell it.
    async fn unless_ended(&self, request: impl Future<Output = Result<()>>) -> Result<()> {
        match self.is_in_guest() {
            true => request.await.or_else(|error| if self.is_in_guest() { Err(error) } else { Ok(()) }),
            false => Ok(()),
        }
    }

    pub async fn signal(&self, signal: i32) -> Result<()> {
        self.unless_ended(self.task.signal(signal)).await
    }

    pub async fn resize(&self, size: Terminal) -> Result<()> {
        ensure!(self.short_spec().terminal.is_some(), InvalidArgument, "command {} has no terminal", self.id);
        self.unless_ended(self.task.resize(size.into())).await
    }

    /// Returns the offset of the next write.
    pub async fn write(self: &Arc<Self>, offset: Option<u64>, data: Bytes, close: bool) -> Result<u64> {
        self.task.link.check()?;
        let command = self.clone();
        let write = async move {
            let turn = command.input.clone().lock_owned().await;
            // The guest takes the bytes whether or not the client still waits, so we must count them too.
            detached(async move {
                let _turn = turn;
                command.write_in_turn(offset, data, close).await
            })
            .await
        };
        self.task.link.while_responsive(write).await
    }

    async fn write_in_turn(&self, offset: Option<u64>, data: Bytes, close: bool) -> Result<u64> {
        let taken = self.progress.borrow().stdin_bytes;
        let offset = offset.unwrap_or(taken);
        if offset > taken {
            bail!(InvalidArgument, "input at offset {offset} would leave a gap: the command has taken {taken} bytes");
        }
        let written = self.task.write(offset, data.clone(), close).await;
        let end = offset + data.len() as u64;
        match written {
            Ok(_) => self.progress.send_modify(|now| now.stdin_bytes = taken.max(end)),
            Err(error) if error.reason != Reason::CommandNotFound => return Err(error),
            Err(_) if end <= taken => {}
            Err(_) => bail!(InputClosed, "command {} has ended", self.id),
        }
        Ok(taken.max(end))
    }
}

impl Drop for Command {
    fn drop(&mut self) {
        self.owner.charge_output(*self.charged_bytes.get_mut(), 0);
        if *self.discarded.get_mut()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn_blocking(self.remove_files());
        }
    }
}
