//! Firecracker's releases, and every way in which they differ.

use std::{fmt, path::Path, str::FromStr, time::Duration};

use sandtree_common::{Error, Result, Step, TimeScale};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::timeout::timed_out;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Release(u32, u32, u32);

const TESTED: [Release; 2] = [Release(1, 12, 1), Release(1, 16, 1)];

impl Release {
    /// Asks a Firecracker binary.
    pub async fn of(firecracker: &Path, time_scale: TimeScale) -> Result<Self> {
        let limit = time_scale.scale(Duration::from_secs(10));
        let output = Command::new(firecracker).arg("--version").kill_on_drop(true).output();
        let output = tokio::time::timeout(limit, output).await.map_err(|_| timed_out("print its version", limit))?;
        String::from_utf8_lossy(&output.step("run Firecracker")?.stdout).parse()
    }

    /// Refuses a release that is known to lose data, and, by default, one that we don't test.
    pub fn check(self, allow_untested: bool) -> Result<()> {
        let objection = match self {
            Self(1, 14, 0 | 1) => "corrupts the snapshots of guests above 3 GiB",
            Self(1, 16, 0) => "can lose vsock after a restore",
            _ if allow_untested || TESTED.contains(&self) => return Ok(()),
            _ => "is untested, and `allow_untested_firecracker` is not set",
        };
        Err(Error::invalid(format!("Firecracker {self} {objection}; use {}", TESTED[1])))
    }

    /// Whether a Diff can lack packets that the guest has received since the last snapshot.
    pub(crate) fn diffs_miss_packets(self) -> bool {
        self < Self(1, 13, 0)
    }

    /// The field of a load request that turns on dirty tracking.
    pub(crate) fn dirty_tracking_field(self) -> &'static str {
        if self >= Self(1, 13, 0) { "track_dirty_pages" } else { "enable_diff_snapshots" }
    }
}

impl FromStr for Release {
    type Err = Error;

    /// Parses what `firecracker --version` prints.
    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let version = text.lines().next()?.strip_prefix("Firecracker v")?.split('-').next()?;
            let mut numbers = version.trim().split('.').map(|number| number.parse().ok());
            Some(Self(numbers.next()??, numbers.next()??, numbers.next()??))
        };
        parse().ok_or_else(|| Error::invalid(format!("this is not Firecracker's version: {text:?}")))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_from_the_first_line() {
        assert_eq!("Firecracker v1.12.1\n\nexiting".parse::<Release>().unwrap(), Release(1, 12, 1));
        assert_eq!("Firecracker v1.17.0-dev\n".parse::<Release>().unwrap(), Release(1, 17, 0));
        assert!("Jailer v1.12.1".parse::<Release>().is_err());
    }

    #[test]
    fn the_override_admits_untested_releases_but_not_broken_ones() {
        assert!(Release(1, 16, 1).check(false).is_ok());
        assert!(Release(1, 15, 0).check(false).is_err());
        assert!(Release(1, 15, 0).check(true).is_ok());
        assert!(Release(1, 16, 0).check(true).is_err());
        assert!(Release(1, 14, 1).check(true).is_err());
    }
}
