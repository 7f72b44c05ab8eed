//! What runs in a container between commands, and what a step changes there.

use std::{
    fmt, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use crate::{stop, workload::Guest};

pub const REPOSITORY: &str = "/var/tmp/repository";
/// Bash is far quicker to start than any HTTP client.
const REQUEST: &str = r#"exec 3<>/dev/tcp/127.0.0.1/8000 && printf 'GET /%s HTTP/1.0\r\n\r\n' "$0" >&3 &&
    read -r steps <&3 && echo "$steps""#;
const START_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Load {
    NoProcess,
    Server,
}

impl fmt::Display for Load {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::NoProcess => "with no process",
            Self::Server => "with a server",
        })
    }
}

impl Load {
    pub const BOTH: [Self; 2] = [Self::NoProcess, Self::Server];

    /// The first process of a container that has no guest agent.
    pub fn process(self) -> &'static [&'static str] {
        match self {
            Self::NoProcess => &["sleep", "infinity"],
            Self::Server => &["python3", "-c", include_str!("server.py")],
        }
    }

    /// A start or a restore ends when this command has answered.
    pub fn first_command(self) -> &'static [&'static str] {
        match self {
            Self::NoProcess => &["true"],
            Self::Server => &["bash", "-c", REQUEST, "steps"],
        }
    }

    pub fn wait_until_ready(self, guest: &mut impl Guest) -> Result<()> {
        let start = Instant::now();
        loop {
            match guest.run(self.first_command()) {
                Err(_) if start.elapsed() < START_LIMIT => thread::sleep(Duration::from_millis(50)),
                answer => return answer.map(drop).context("the server did not start"),
            }
            stop::check()?;
        }
    }

    /// What [`Self::step`] changes.
    pub fn step_mib(self) -> f64 {
        match self {
            Self::NoProcess => 1.0,
            Self::Server => 5.0,
        }
    }

    /// Rewrites 16 files of 64 KiB in the repository, and 64 runs of 64 KiB in a server's memory, with random data.
    pub fn step(self, guest: &mut impl Guest) -> Result<()> {
        guest.run(&["sh", "-c", r#"head -c 1M /dev/urandom | split -b 64K - "$0"/step-"#, REPOSITORY])?;
        if self == Self::Server {
            guest.run(&["bash", "-c", REQUEST, "step"])?;
        }
        Ok(())
    }

    /// It differs after each step.
    pub fn state(self, guest: &mut impl Guest) -> Result<String> {
        Ok(guest.run(&["sh", "-c", r#"cat "$0"/step-* | cksum"#, REPOSITORY])? + &guest.run(self.first_command())?)
    }
}
