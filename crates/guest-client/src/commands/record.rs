//! What is stored about a command: in its own file, and in each snapshot that caught it running.

use std::{
    collections::BTreeMap,
    fmt,
    fs::{self, OpenOptions},
    io::{self, Write},
    path::Path,
    time::{Duration, SystemTime},
};

use sandtree_common::redact;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Also the id of the command's task in the guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CommandId(pub u64);

impl CommandId {
    pub const PREFIX: &str = "cm-";

    /// A repeated request gets the same id, which is all it takes not to run it twice.
    pub fn for_request(sandbox: &str, request_id: Option<&str>) -> Self {
        let hashed = request_id.and_then(|id| Sha256::digest(format!("{sandbox}/{id}")).first_chunk().copied());
        Self(hashed.map_or_else(rand::random, u64::from_be_bytes).max(1))
    }

    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text.strip_prefix(Self::PREFIX)?, 16).ok().map(Self)
    }
}

impl fmt::Display for CommandId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:016x}", Self::PREFIX, self.0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Terminal {
    pub rows: u16,
    pub columns: u16,
}

impl From<Terminal> for sandtree_proto::v1::TerminalSize {
    fn from(terminal: Terminal) -> Self {
        Self { rows: terminal.rows.into(), columns: terminal.columns.into() }
    }
}

/// What to run, with the sandbox's user, folder and time-out filled in.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CommandSpec {
    pub argv: Vec<String>,
    /// Without the sandbox's own.
    pub env: BTreeMap<String, String>,
    pub cwd: String,
    pub user: String,
    pub timeout: Option<Duration>,
    pub background: bool,
    pub open_stdin: bool,
    pub terminal: Option<Terminal>,
    pub service: Option<String>,
}

impl CommandSpec {
    /// The arguments without credentials, quoted as for a shell, in `bytes` at most.
    pub fn summary(&self, bytes: usize) -> String {
        redact::command_line(&self.argv, bytes)
    }

    /// For a viewer or an export.
    pub fn redact(&mut self) {
        self.argv = redact::arguments(&self.argv);
        redact::environment(&mut self.env);
    }

    pub fn text_bytes(&self) -> usize {
        self.argv.iter().chain(self.env.keys()).chain(self.env.values()).map(|text| text.len() + 1).sum()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Exited,
    TimedOut,
    Killed,
    OutOfMemory,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct CommandResult {
    pub cause: Cause,
    pub exit_code: i32,
    pub signal: i32,
    pub duration: Duration,
    pub cpu_time: Duration,
    pub peak_memory_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CommandRecord {
    pub id: CommandId,
    /// Orders a sandbox's commands: the start in microseconds, or just above the last command's.
    pub number: u64,
    pub spec: CommandSpec,
    pub started: SystemTime,
    pub pid: u32,
    pub restarts: u32,
    pub stdin_bytes: u64,
    /// The command's running time when this record was made, and when that was.
    pub ran: Duration,
    pub noted: SystemTime,
    pub ending: Option<CommandResult>,
}

impl CommandRecord {
    /// For a record from an export: sums of its numbers can't overflow.
    pub fn is_plausible_and_running(&self) -> bool {
        let century = Duration::from_secs(100 * 366 * 24 * 3600);
        let durations = [Some(self.ran), self.spec.timeout, self.started.duration_since(SystemTime::UNIX_EPOCH).ok()];
        self.ending.is_none()
            && self.id.0 != 0
            && self.number < 1 << 60
            && durations.iter().all(|duration| *duration < Some(century))
    }

    /// Appends a line, so that a crash can't damage the record before it.
    pub fn append_to(&self, path: &Path) -> io::Result<()> {
        let line = format!("\n{}", serde_json::to_string(self)?);
        OpenOptions::new().append(true).create(true).open(path)?.write_all(line.as_bytes())
    }

    pub fn read_from(path: &Path) -> Option<Self> {
        fs::read(path).ok()?.rsplit(|&byte| byte == b'\n').find_map(|line| serde_json::from_slice(line).ok())
    }
}
