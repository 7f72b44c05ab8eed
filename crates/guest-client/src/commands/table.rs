//! Which commands an epoch has, and which of them it still keeps.

use std::sync::atomic::{AtomicU64, Ordering};
use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use bytes::Bytes;
use parking_lot::Mutex;
use sandtree_common::{Error, Reason, Result, bail, blocking, ensure, limits};
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::TaskTracker;

use super::{
    Command, CommandId, CommandOwner, CommandRecord, CommandSpec, Phase, completed::CompletedIds,
    evicted::EvictedCommands, supervisor::Polled,
};
use crate::{history::Recent, link::Link, log::Log, wire};

/// No real stream is this long, and sums of such offsets can't overflow.
const MAX_OFFSET: u64 = 1 << 60;
/// How much of its running commands' arguments and environment a snapshot keeps.
const SNAPSHOT_TEXT_BYTES: usize = 64 << 10;
const EVICTED_FILE: &str = "dropped";

#[derive(Debug)]
pub struct Commands {
    pub link: Arc<Link>,
    pub epoch: u64,
    folder: PathBuf,
    /// Oldest first.
    list: Mutex<Vec<Arc<Command>>>,
    /// Those that an earlier daemon left running, until the guest has answered.
    unsupervised: Mutex<Vec<Arc<Command>>>,
    /// Where to ask for a checkpoint after a success. Dropping the sender that is sent there says that it is taken.
    pub successes: Mutex<Option<mpsc::UnboundedSender<oneshot::Sender<()>>>>,
    completed: CompletedIds,
    /// Changes only under the lock of `list`.
    evicted: Mutex<EvictedCommands>,
    evicting: tokio::sync::Mutex<()>,
    /// The number of the last command that is in a snapshot's history.
    counted: AtomicU64,
    supervisors: TaskTracker,
    owner: Arc<dyn CommandOwner>,
}

fn records_in(folder: &Path) -> impl Iterator<Item = (CommandId, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| Some((CommandId::parse(entry.file_name().to_str()?.strip_suffix(".json")?)?, entry.path())))
}

/// Removes the folders of epochs other than `current`, and remembers their commands' ids.
fn retire_epochs(logs: &Path, current: u64, completed: &CompletedIds) -> io::Result<()> {
    for entry in fs::read_dir(logs)? {
        let entry = entry?;
        let epoch = entry.file_name().to_str().and_then(|name| name.parse().ok());
        if let Some(epoch) = epoch.filter(|&epoch| epoch != current) {
            completed.add(records_in(&entry.path()).map(|(id, _)| id), epoch)?;
            fs::remove_dir_all(entry.path())?;
        }
    }
    Ok(())
}

impl Commands {
    /// Opens an epoch in a sandbox's folder of logs, with what an earlier daemon left of it.
    /// `kept_running` says whether its commands ran while no daemon did.
    pub async fn open(
        logs: PathBuf,
        epoch: u64,
        link: Arc<Link>,
        owner: Arc<dyn CommandOwner>,
        kept_running: bool,
    ) -> Arc<Self> {
        let opened = tokio::task::spawn_blocking(move || Self::open_now(&logs, epoch, link, owner, kept_running)).await;
        match opened {
            Ok(commands) => Arc::new(commands),
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The daemon is stopping.
            Err(_) => std::future::pending().await,
        }
    }

    fn open_now(logs: &Path, epoch: u64, link: Arc<Link>, owner: Arc<dyn CommandOwner>, kept_running: bool) -> Self {
        let folder = logs.join(epoch.to_string());
        let completed = CompletedIds::open(logs.join("spent"));
        if let Err(error) = fs::create_dir_all(&folder).and_then(|()| retire_epochs(logs, epoch, &completed)) {
            tracing::warn!(?logs, %error, "could not prepare a sandbox's logs");
        }
        let reopen = |mut record: CommandRecord| {
            if kept_running {
                record.ran += record.noted.elapsed().unwrap_or_default();
            }
            Arc::new(Command::new(record, epoch, &folder, link.clone(), owner.clone(), Log::reopen))
        };
        let mut list: Vec<_> =
            records_in(&folder).filter_map(|(_, path)| CommandRecord::read_from(&path)).map(reopen).collect();
        list.sort_by_key(|command| command.number);
        let unsupervised = Mutex::new(list.iter().filter(|command| !command.has_ended()).cloned().collect());
        Self {
            link,
            epoch,
            evicted: Mutex::new(EvictedCommands::read_from(&folder.join(EVICTED_FILE))),
            evicting: Default::default(),
            counted: AtomicU64::new(0),
            folder,
            list: Mutex::new(list),
            unsupervised,
            successes: Mutex::default(),
            completed,
            supervisors: TaskTracker::new(),
            owner,
        }
    }

    /// Agrees with a guest that has just answered on which commands there are: those of an earlier daemon, and those
    /// that its snapshot `caught` running, as far as the guest has them. The guest drops all else.
    pub fn reconcile(self: &Arc<Self>, caught: &[CommandRecord], welcome: &wire::Welcome) {
        let mut unsupervised = std::mem::take(&mut *self.unsupervised.lock());
        let mut list = self.list.lock();
        for record in caught {
            if let Some(known) = unsupervised.iter().find(|command| command.id == record.id) {
                known.progress.send_modify(|now| {
                    (now.ran_before, now.link_time_at_start) = (record.ran, self.link.running_time())
                });
            } else if list.iter().all(|command| command.id != record.id) {
                let command = self.new_command(record.clone());
                list.push(command.clone());
                unsupervised.push(command);
            }
        }
        list.sort_by_key(|command| command.number);
        for command in unsupervised {
            let table = self.clone();
            let Some(state) = welcome.tasks.iter().find(|state| state.task == command.id.0) else {
                let error =
                    Error::new(Reason::ShuttingDown, "the daemon stopped before the command started; try again");
                self.supervisors.spawn(async move { table.refuse(&command, error).await });
                continue;
            };
            command.logs[0].skip_to(state.stdout_offset.min(MAX_OFFSET));
            command.logs[1].skip_to(state.stderr_offset.min(MAX_OFFSET));
            let stdin_bytes = state.input_offset.min(MAX_OFFSET);
            command.progress.send_modify(|now| (now.phase, now.stdin_bytes) = (Phase::Running, stdin_bytes));
            self.supervisors.spawn(async move {
                command.save(None).await;
                table.run_to_end(&command, None).await;
            });
        }
        self.link.release_unclaimed(welcome);
    }

    /// For a sandbox that an earlier daemon paused. A command's own record is older than that in the snapshot, and a
    /// client that wrote at its offset would have its input dropped as a repeat.
    pub fn update_from(&self, caught: &[CommandRecord]) {
        for command in self.unsupervised.lock().iter() {
            if let Some(record) = caught.iter().find(|record| record.id == command.id) {
                command.progress.send_modify(|now| {
                    (now.pid, now.restarts, now.stdin_bytes) = (record.pid, record.restarts, record.stdin_bytes)
                });
            }
        }
    }

    /// For an adopted instance, whose guest may take any time to answer.
    /// `caught` is from the snapshot that it was restored from: the last daemon may have died before it saved those.
    pub fn reconcile_later(self: &Arc<Self>, mut caught: Vec<CommandRecord>) {
        caught.retain(|record| self.list.lock().iter().all(|command| command.id != record.id));
        let table = self.clone();
        self.supervisors.spawn(async move {
            if let Some(welcome) = table.link.welcome().await {
                caught.retain(|record| welcome.tasks.iter().any(|state| state.task == record.id.0));
                table.reconcile(&caught, &welcome);
            }
        });
    }

    /// Saves how long each command has run. The next daemon counts on from there by the wall clock.
    pub async fn note_running_times(&self) {
        for command in self.all().iter().filter(|command| command.is_in_guest()) {
            command.save(None).await;
        }
    }

    /// Starts a command, or finds the one that this request started before. `prepare` sees it before it can print.
    /// `env` is the sandbox's.
    /// `subject` is the caller that the audit log is to name.
    pub fn start<T>(
        self: &Arc<Self>,
        subject: &str,
        id: CommandId,
        spec: CommandSpec,
        env: BTreeMap<String, String>,
        input: Bytes,
        prepare: impl FnOnce(Arc<Command>) -> Result<T>,
    ) -> Result<T> {
        let mut list = self.list.lock();
        if let Some(epoch) = self.completed.find(id) {
            ensure!(epoch == self.epoch, EpochEnded, "this request has run already, in epoch {epoch}");
            bail!(CommandNotFound, "this request has run already, and its record is no longer kept");
        }
        if let Some(earlier) = list.iter().find(|command| command.id == id) {
            ensure!(*earlier.spec() == spec, InvalidArgument, "this request id was used for a different command");
            return prepare(earlier.clone());
        }
        self.link.check()?;
        let running = || list.iter().filter(|command| !command.has_ended());
        if running().count() >= limits::RUNNING_COMMANDS {
            bail!(LimitReached, "a sandbox runs at most {} commands at once", limits::RUNNING_COMMANDS);
        }
        if let Some(name) =
            spec.service.as_ref().filter(|_| running().any(|other| other.short_spec().service == spec.service))
        {
            bail!(NameTaken, "a service named {name:?} is running already");
        }

        let now = SystemTime::now();
        let micros =
            now.duration_since(SystemTime::UNIX_EPOCH).ok().and_then(|since| u64::try_from(since.as_micros()).ok());
        let number = list.last().map_or(1, |last| last.number + 1).max(micros.unwrap_or(0));
        let (pid, restarts, stdin_bytes, ran, ending) = Default::default();
        let record =
            CommandRecord { id, number, spec, started: now, pid, restarts, stdin_bytes, ran, noted: now, ending };
        let command = self.new_command(record);
        let prepared = prepare(command.clone())?;
        list.push(command.clone());
        self.owner.started(subject, &command);
        let table = self.clone();
        self.supervisors.spawn(async move {
            match command.launch(env, input).await {
                Ok(polled) => table.run_to_end(&command, Some(polled)).await,
                // It may have run, so its record stays and keeps a retry from running it again.
                Err(_) if table.link.ended().is_some() => table.owner.ended(&command),
                Err(error) => table.refuse(&command, error).await,
            }
        });
        Ok(prepared)
    }

    fn new_command(&self, record: CommandRecord) -> Arc<Command> {
        Arc::new(Command::new(record, self.epoch, &self.folder, self.link.clone(), self.owner.clone(), Log::new))
    }

    /// Leaves no trace, so that a retry tries afresh.
    async fn refuse(&self, command: &Command, error: Error) {
        command.task.release();
        let _ = tokio::task::spawn_blocking(command.remove_files()).await;
        self.list.lock().retain(|other| !std::ptr::eq(&**other, command));
        command.progress.send_modify(|now| now.phase = Phase::Refused(error));
        self.owner.ended(command);
    }

    async fn run_to_end(self: &Arc<Self>, command: &Command, polled: Option<Polled>) {
        let checkpoint = || {
            let successes = self.successes.lock().clone()?;
            Some(async move {
                let (waiting, taken) = oneshot::channel();
                if successes.send(waiting).is_ok() {
                    tokio::select! {
                        _ = taken => {}
                        () = self.link.until_ended() => {}
                    }
                }
            })
        };
        command.supervise(polled, checkpoint).await;
        self.evict_surplus().await;
    }

    async fn evict_surplus(self: &Arc<Self>) {
        let _evicting = self.evicting.lock().await;
        let surplus = self.surplus();
        if surplus.is_empty() {
            return;
        }
        let (table, ids) = (self.clone(), surplus.iter().map(|command| command.id).collect::<Vec<_>>());
        if let Err(error) = blocking(move || table.completed.add(ids, table.epoch)).await {
            tracing::warn!(%error, "could not save the ids of old commands");
        }
        let counted = self.counted.load(Ordering::Relaxed);
        let uncounted: Vec<_> = surplus.iter().filter(|command| command.number > counted).collect();
        {
            let (mut list, mut evicted) = (self.list.lock(), self.evicted.lock());
            list.retain(|command| !surplus.iter().any(|old| Arc::ptr_eq(old, command)));
            uncounted.iter().for_each(|command| evicted.add(command.number, command.for_history(), counted));
        }
        if !uncounted.is_empty() {
            let (evicted, path) = (self.evicted.lock().clone(), self.folder.join(EVICTED_FILE));
            if let Err(error) = blocking(move || evicted.write_to(&path)).await {
                tracing::warn!(%error, "could not save the count of old commands");
            }
        }
        surplus.iter().for_each(|command| command.discard());
    }

    /// The oldest of the ended commands, as far as they are past the limits. The last to end is never among them.
    fn surplus(&self) -> Vec<Arc<Command>> {
        let mut ended: Vec<_> =
            self.all().into_iter().filter_map(|command| Some((command.progress().ending()?, command))).collect();
        ended.sort_by_key(|(ending, command)| std::cmp::Reverse(command.started + ending.duration));
        let mut bytes = 0;
        let most =
            if self.owner.output_is_full() { limits::OVER_QUOTA_OUTPUT_BYTES / 2 } else { limits::ENDED_COMMAND_BYTES };
        let kept = ended.iter().take(limits::ENDED_COMMANDS).take_while(|(_, command)| {
            bytes += command.stored_bytes();
            bytes <= most
        });
        let kept = kept.count().max(1);
        ended.into_iter().skip(kept).map(|(_, command)| command).collect()
    }

    pub fn all(&self) -> Vec<Arc<Command>> {
        self.list.lock().clone()
    }

    /// The commands whose numbers are above `number`, and the highest number.
    pub fn started_after(&self, number: u64) -> (Recent, u64) {
        let list = self.list.lock();
        let kept = list.iter().filter(|command| command.number > number).map(|it| (it.number, it.for_history()));
        self.evicted.lock().joined_with(kept.collect(), number)
    }

    /// Says that [`Self::started_after`] won't be asked about the commands up to `number` again.
    pub fn set_counted(&self, number: u64) {
        self.counted.store(number, Ordering::Relaxed);
    }

    pub fn knows(&self, id: CommandId) -> bool {
        self.list.lock().iter().any(|command| command.id == id) || self.completed.find(id).is_some()
    }

    pub fn last_cwd(&self) -> Option<String> {
        self.list.lock().last().map(|command| command.short_spec().cwd.clone())
    }

    /// By id, or the newest service of that name.
    pub fn find(&self, name: &str) -> Result<Arc<Command>> {
        let id = CommandId::parse(name);
        let list = self.list.lock();
        let is_it = |it: &&Arc<Command>| Some(it.id) == id || it.short_spec().service.as_deref() == Some(name);
        let Some(found) = list.iter().rfind(is_it) else {
            bail!(CommandNotFound, "epoch {} has no command {name:?}", self.epoch)
        };
        Ok(found.clone())
    }

    /// For a snapshot. Taken while the instance is paused and its connection closed, it has every command that the guest has.
    pub fn running(&self) -> Vec<CommandRecord> {
        let mut records: Vec<_> = self.all().iter().filter(|it| it.is_in_guest()).map(|it| it.record()).collect();
        // The guest has the real thing, and this copy is only for listings.
        let share = SNAPSHOT_TEXT_BYTES / records.len().max(1);
        for record in records.iter_mut().filter(|record| record.spec.text_bytes() > share) {
            record.spec.argv = vec![record.spec.summary(share)];
            record.spec.env.clear();
        }
        records
    }

    /// Fails every call and stream with `why`, and waits until nothing writes to the epoch's folder.
    pub async fn end(&self, why: Error) {
        {
            let _no_new_commands = self.list.lock();
            self.link.end(why);
        }
        self.supervisors.close();
        self.supervisors.wait().await;
    }
}
