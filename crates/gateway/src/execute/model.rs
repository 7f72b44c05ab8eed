//! The bodies of requests and answers. Their comments go into the OpenAPI document.

use std::{ops::RangeInclusive, time::Duration};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::failure::{Failure, Result};

const CODE_BYTES: usize = 1_000_000;
const SECONDS: RangeInclusive<f64> = 0.001..=3600.0;
const MEGABYTES: RangeInclusive<f64> = 128.0..=65_536.0;
const CORES: RangeInclusive<f64> = 0.1..=32.0;

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    Python,
    JavaScript,
    TypeScript,
    Bash,
    Sql,
    Go,
    Rust,
    Java,
    Cpp,
}

impl Language {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn template(self) -> String {
        match self {
            Self::Bash | Self::Sql => "python".into(),
            Self::JavaScript | Self::TypeScript => "node".into(),
            own => own.name(),
        }
    }
}

#[derive(Debug, Clone, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    pub language: Language,
    /// With `stdin`, at most 1,000,000 bytes.
    #[schema(max_length = 1_000_000, pattern = "^[^\\u0000]*$")]
    pub code: String,
    #[serde(default)]
    #[schema(max_length = 1_000_000)]
    pub stdin: String,
    /// If false, `stdout` and `stderr` stay empty.
    #[serde(default = "yes")]
    #[schema(default = true)]
    pub capture_output: bool,
    #[serde(default)]
    pub limits: Limits,
    /// Runs in that lasting context, whose memory and CPU stay as they are.
    pub session_id: Option<String>,
}

fn yes() -> bool {
    true
}

#[derive(Debug, Clone, Copy, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// For the code alone: no wait, start or compilation counts.
    #[schema(minimum = 0.001, maximum = 3600, default = 30)]
    pub timeout_seconds: f64,
    /// The whole machine's, in MiB. It is rounded up to a multiple of 128.
    #[schema(minimum = 128, maximum = 65536, default = 512)]
    pub memory_mb: f64,
    #[schema(minimum = 0.1, maximum = 32, default = 0.5)]
    pub cpu_cores: f64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { timeout_seconds: 30.0, memory_mb: 512.0, cpu_cores: 0.5 }
    }
}

impl Limits {
    pub fn timeout(&self) -> Duration {
        Duration::try_from_secs_f64(self.timeout_seconds).unwrap_or_default()
    }

    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it has been checked")]
    pub fn memory_mib(&self) -> u32 {
        self.memory_mb.ceil() as u32
    }
}

impl Run {
    pub fn check(&self) -> Result<()> {
        let Limits { timeout_seconds, memory_mb, cpu_cores } = self.limits;
        for (name, value, range) in [
            ("timeout_seconds", timeout_seconds, SECONDS),
            ("memory_mb", memory_mb, MEGABYTES),
            ("cpu_cores", cpu_cores, CORES),
        ] {
            if !range.contains(&value) {
                return Err(Failure::invalid(format!("{name} must be from {} to {}", range.start(), range.end())));
            }
        }
        if self.code.len() + self.stdin.len() > CODE_BYTES {
            return Err(Failure::invalid(format!("the code and its input can have {CODE_BYTES} bytes")));
        }
        if self.code.contains('\0') {
            return Err(Failure::invalid("the code holds a NUL character"));
        }
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// Or waiting for its turn.
    #[default]
    Running,
    /// With the exit code 0.
    Completed,
    Failed,
    Timeout,
    Cancelled,
}

#[derive(Debug, Clone, Default, Serialize, ToSchema)]
pub struct Execution {
    pub execution_id: String,
    pub session_id: Option<String>,
    pub status: Status,
    /// Null until the code has ended, and if it never ran.
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// Some of `stdout`, `stderr` or `result` was dropped. A line in that text says so.
    pub truncated: bool,
    /// The last expression's value, as text.
    pub result: Option<String>,
    /// Why it did not complete.
    pub error: Option<String>,
    pub metrics: Metrics,
    pub security_events: Vec<SecurityEvent>,
}

/// Zero until the code has ended. Memory and CPU are the whole virtual machine's.
#[derive(Debug, Clone, Default, Serialize, ToSchema)]
pub struct Metrics {
    pub execution_time_ms: f64,
    pub memory_used_mb: f64,
    /// Of one core.
    pub cpu_usage_percent: f64,
}

#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct SecurityEvent {
    pub r#type: EventType,
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventType {
    ConnectionRefused,
    TimeLimit,
    MemoryLimit,
    OutputLimit,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Accepted {
    pub execution_id: String,
    pub status: Status,
}

/// What the code has printed so far.
#[derive(Debug, Serialize, ToSchema)]
pub struct Logs {
    pub execution_id: String,
    pub status: Status,
    pub stdout: String,
    pub stderr: String,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Refusal {
    pub error: String,
}
