//! When each of a sandbox's connections last sent data, so that a rollback can say what it can't undo.
//!
//! The file is for the next daemon. Each line is `ID NANOSECONDS PORT HOST`, and a later line replaces an earlier one
//! with its id. Id 0 has the time of the newest entry that was forgotten.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::{self, OpenOptions},
    io::{self, Write},
    mem,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;

use crate::limits;

const FILE: &str = "connections-1";
/// The first change is written at once, and those that follow this often.
const WRITE_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SideEffect {
    pub host: String,
    pub port: u16,
    pub count: u32,
    pub last_time: SystemTime,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SideEffects {
    pub connections: Vec<SideEffect>,
    pub truncated: bool,
}

/// One connection's entry in the log.
#[derive(Debug, Clone)]
pub struct Entry {
    id: u64,
    host: Arc<str>,
    port: u16,
    time: SystemTime,
}

impl Entry {
    fn line(&self) -> String {
        let nanoseconds = self.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        format!("{} {nanoseconds} {} {}\n", self.id, self.port, self.host)
    }

    fn parse(line: &str) -> Option<Self> {
        let [id, time, port, host] = *line.strip_suffix('\n')?.split(' ').collect::<Vec<_>>() else { return None };
        let time = UNIX_EPOCH + Duration::from_nanos(time.parse().ok()?);
        Some(Self { id: id.parse().ok()?, host: host.into(), port: port.parse().ok()?, time })
    }
}

#[derive(Debug, Default)]
struct State {
    entries: BTreeMap<u64, Entry>,
    last_id: u64,
    forgotten: Option<SystemTime>,
    unwritten: BTreeSet<u64>,
    /// Zero where the file is new or may have a torn end, and so must be replaced.
    lines: usize,
    writing: bool,
}

impl State {
    fn put(&mut self, entry: Entry) {
        self.last_id = self.last_id.max(entry.id);
        self.entries.insert(entry.id, entry);
        if self.entries.len() > limits::LOGGED_CONNECTIONS
            && let Some((time, id)) = self.entries.values().map(|entry| (entry.time, entry.id)).min()
        {
            self.entries.remove(&id);
            self.forgotten = self.forgotten.max(Some(time));
        }
    }

    /// The text to write, and whether it replaces the file.
    fn take_unwritten(&mut self) -> Option<(String, bool)> {
        let unwritten = mem::take(&mut self.unwritten);
        self.writing = !unwritten.is_empty();
        if !self.writing {
            return None;
        }
        let replace = self.lines == 0 || self.lines > 2 * limits::LOGGED_CONNECTIONS;
        let forgotten = self.forgotten.map(|time| Entry { id: 0, host: "-".into(), port: 0, time });
        let lines: Vec<_> = match replace {
            true => self.entries.values().chain(&forgotten).map(Entry::line).collect(),
            false => {
                unwritten.iter().filter_map(|id| self.entries.get(id)).chain(&forgotten).map(Entry::line).collect()
            }
        };
        self.lines = lines.len() + if replace { 0 } else { self.lines };
        Some((lines.concat(), replace))
    }
}

#[derive(Debug)]
pub struct ConnectionLog {
    path: PathBuf,
    state: Mutex<State>,
}

impl ConnectionLog {
    /// Only a daemon that is starting finds a file to read.
    pub fn open(folder: &Path) -> Arc<Self> {
        let (path, mut state) = (folder.join(FILE), State::default());
        let text = fs::read(&path).unwrap_or_else(|error| {
            state.forgotten = (error.kind() != io::ErrorKind::NotFound).then(SystemTime::now);
            Vec::new()
        });
        for entry in String::from_utf8_lossy(&text).split_inclusive('\n').filter_map(Entry::parse) {
            match entry.id {
                0 => state.forgotten = state.forgotten.max(Some(entry.time)),
                _ => state.put(entry),
            }
        }
        Arc::new(Self { path, state: Mutex::new(state) })
    }

    pub fn opened(self: &Arc<Self>, host: &str, port: u16) -> Entry {
        let mut state = self.state.lock();
        state.last_id += 1;
        let entry = Entry { id: state.last_id, host: host.into(), port, time: UNIX_EPOCH };
        drop(state);
        self.sent(&entry);
        entry
    }

    pub fn sent(self: &Arc<Self>, entry: &Entry) {
        let mut state = self.state.lock();
        state.put(Entry { time: SystemTime::now(), ..entry.clone() });
        state.unwritten.insert(entry.id);
        if !mem::replace(&mut state.writing, true) {
            tokio::spawn(keep_writing(Arc::downgrade(self)));
        }
    }

    pub fn since(&self, time: SystemTime) -> SideEffects {
        let state = self.state.lock();
        let (mut connections, mut positions) = (Vec::new(), HashMap::new());
        for entry in state.entries.values().filter(|entry| entry.time >= time) {
            let position = *positions.entry((&entry.host, entry.port)).or_insert_with(|| {
                connections.push(SideEffect {
                    host: entry.host.to_string(),
                    port: entry.port,
                    count: 0,
                    last_time: time,
                });
                connections.len() - 1
            });
            let effect = &mut connections[position];
            (effect.count, effect.last_time) = (effect.count + 1, effect.last_time.max(entry.time));
        }
        SideEffects { connections, truncated: state.forgotten >= Some(time) }
    }

    /// Returns whether there was anything to write.
    fn write(&self) -> bool {
        let Some((text, replace)) = self.state.lock().take_unwritten() else { return false };
        let written = if replace {
            let new = self.path.with_extension("new");
            fs::write(&new, text).and_then(|()| fs::rename(new, &self.path))
        } else {
            OpenOptions::new().append(true).open(&self.path).and_then(|mut file| file.write_all(text.as_bytes()))
        };
        if let Err(error) = written {
            tracing::debug!(%error, "could not write a sandbox's connections");
            self.state.lock().lines = 0;
        }
        true
    }
}

async fn keep_writing(log: Weak<ConnectionLog>) {
    while let Some(log) = log.upgrade()
        && let Ok(true) = tokio::task::spawn_blocking(move || log.write()).await
    {
        tokio::time::sleep(WRITE_INTERVAL).await;
    }
}
