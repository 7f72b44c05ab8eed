//! Kinds of argument that several commands take.

use std::{
    fmt::Debug,
    time::{Duration, SystemTime},
};

use nix::sys::signal::Signal;
use sandtree_client::{Client, Files};

use crate::json::word;

/// `ID:PATH`. An empty path is the sandbox's default folder.
#[derive(Clone, Debug, PartialEq)]
pub struct SandboxPath {
    pub sandbox: String,
    pub path: String,
}

pub fn remote(text: &str) -> Result<SandboxPath, String> {
    match text.split_once(':') {
        Some((id, path)) if id.starts_with("sb-") && !id.contains('/') => {
            Ok(SandboxPath { sandbox: id.into(), path: if path.is_empty() { "." } else { path }.into() })
        }
        _ => Err("expected ID:PATH, where the id starts with sb-".into()),
    }
}

/// `ID:PATH` or `SNAPSHOT:PATH`, for what only reads.
#[derive(Clone, Debug, PartialEq)]
pub enum ReadablePath {
    Sandbox(SandboxPath),
    Snapshot { snapshot: String, path: String },
}

impl ReadablePath {
    /// Its file calls, and the path.
    pub fn open(self, client: &Client, user: Option<String>) -> (Files, String) {
        let (files, path) = match self {
            Self::Sandbox(SandboxPath { sandbox, path }) => (client.sandbox(sandbox).files(), path),
            Self::Snapshot { snapshot, path } => (client.snapshot_files(&snapshot), path),
        };
        (files.user(user.unwrap_or_default()), path)
    }
}

/// Any word before the colon can be a snapshot's name, so this is only for where no local path can stand.
pub fn readable(text: &str) -> Result<ReadablePath, String> {
    remote(text).map(ReadablePath::Sandbox).or_else(|_| match text.split_once(':') {
        Some((snapshot, path)) if !snapshot.is_empty() && !snapshot.contains('/') => Ok(ReadablePath::Snapshot {
            snapshot: snapshot.into(),
            path: if path.is_empty() { "." } else { path }.into(),
        }),
        _ => Err("expected ID:PATH or SNAPSHOT:PATH".into()),
    })
}

/// Seconds, or numbers with units, such as `1.5h` or `1h30m`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = one_number(text).or_else(|| several_units(text));
    let seconds = seconds.ok_or("expected a duration, such as 90, 90s, 10m, 1h30m or 7d")?;
    // What rounds to zero would mean "never".
    if seconds != 0.0 && !(0.001..=36_500.0 * 86_400.0).contains(&seconds) {
        return Err("expected 0, or a duration from 0.001s to 36500d".into());
    }
    Ok(Duration::from_secs_f64(seconds))
}

/// In seconds. humantime refuses `90`, `.5h`, and fractions that make no whole second, such as `0.001h`.
fn one_number(text: &str) -> Option<f64> {
    let units = [('s', 1.0), ('m', 60.0), ('h', 3600.0), ('d', 86_400.0)];
    let with_unit = units.into_iter().find_map(|(unit, seconds)| Some((text.strip_suffix(unit)?, seconds)));
    let (number, unit) = with_unit.unwrap_or((text, 1.0));
    let plain = number.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    plain.then_some(number.parse::<f64>().ok()? * unit)
}

/// In seconds. humantime would read `1 5m` as 15 minutes and `10M` as months, and it panics on a sum of 2^64 seconds,
/// which takes a longer text.
fn several_units(text: &str) -> Option<f64> {
    let plain = text.len() <= 24 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'z' | b'.'));
    Some(humantime::parse_duration(plain.then_some(text)?).ok()?.as_secs_f64())
}

/// A duration ago, or a time as in RFC 3339. One with no offset is in UTC.
pub fn time_or_ago(text: &str) -> Result<SystemTime, String> {
    let time = match duration(text) {
        Ok(ago) => SystemTime::now().checked_sub(ago),
        Err(_) => text.parse::<prost_types::Timestamp>().ok().and_then(|time| time.try_into().ok()),
    };
    let time = time.ok_or("expected how long ago, such as 10m, or a time, such as 2030-01-31T09:00:00Z")?;
    Ok(time.max(SystemTime::UNIX_EPOCH))
}

/// Bytes a second, or with K, M or G that many KiB, MiB or GiB.
pub fn rate(text: &str) -> Result<u64, String> {
    let digits = text.trim_end_matches(|character: char| character.is_ascii_alphabetic());
    let unit = match &text[digits.len()..] {
        "" => Some(1),
        "K" | "k" | "KiB" => Some(1 << 10),
        "M" | "m" | "MiB" => Some(1 << 20),
        "G" | "g" | "GiB" => Some(1 << 30),
        _ => None,
    };
    let rate = digits.parse::<u64>().ok().zip(unit).and_then(|(number, unit)| number.checked_mul(unit));
    rate.filter(|_| !text.starts_with('+')).ok_or_else(|| "expected bytes a second, such as 65536, 512K or 10M".into())
}

/// A value of one of the protocol's enums, by the word that we print for it.
pub fn choice<T: TryFrom<i32> + Copy + Debug>(text: &str) -> Result<T, String> {
    // Their numbers are small, and 0 is always "unspecified".
    let choices = || (1..256).filter_map(|number| T::try_from(number).ok());
    let found = choices().find(|choice| word(*choice) == text.replace('-', "_"));
    found.ok_or_else(|| format!("expected one of {}", choices().map(word).collect::<Vec<_>>().join(", ")))
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err("expected KEY=VALUE".into()),
    }
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or_else(|| "expected a number of seconds, 0 or more".into())
}

/// The protocol reads a zero as "the default", which is not what `--cpus 0` says.
pub fn cpus(text: &str) -> Result<f64, String> {
    let cpus = text.parse().ok().filter(|cpus: &f64| cpus.is_finite() && *cpus > 0.0);
    cpus.ok_or_else(|| "expected a number above 0".into())
}

pub fn mode(text: &str) -> Result<u32, String> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777 && !text.starts_with('+'));
    mode.ok_or_else(|| "expected an octal mode, such as 644".into())
}

pub fn signal(text: &str) -> Result<i32, String> {
    let name = text.to_uppercase();
    let by_name = format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name)).parse::<Signal>().ok();
    let number = by_name.map(|signal| signal as i32).or(text.parse().ok()).filter(|number| (1..=64).contains(number));
    number.ok_or_else(|| "expected a signal's name, such as TERM, or a number from 1 to 64".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sandbox_id_before_the_colon_makes_a_path_remote() {
        assert_eq!(remote("sb-1:a:b"), Ok(SandboxPath { sandbox: "sb-1".into(), path: "a:b".into() }));
        assert_eq!(remote("sb-1:").unwrap().path, ".");
        for local in ["12:30.log", "./sb-1:a", "sb-notes/a:b", "sb-1"] {
            assert!(remote(local).is_err(), "{local}");
        }
    }

    #[test]
    fn numbers_that_would_mean_something_else_on_the_wire_are_refused() {
        assert!(["0", "-1", "nan", "inf"].iter().all(|text| cpus(text).is_err()));
        assert!(["-1", "nan", "1e400", "soon"].iter().all(|text| seconds(text).is_err()));
        assert!(["8", "17777", "+7", "u+x"].iter().all(|text| mode(text).is_err()));
    }

    #[test]
    fn a_duration_is_seconds_unless_it_has_a_unit() {
        let seconds = ["0", "90", "90s", "10m", "1.5h", "7d"].map(|text| duration(text).unwrap().as_secs());
        assert_eq!(seconds, [0, 90, 90, 600, 5400, 604_800]);
        for bad in ["", "s", ".", "-1", "+1", "1e3", "inf", "1 h", "0.0000000001", "36501d"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_duration_can_have_several_units_or_any_fraction() {
        let millis =
            ["1h30m", "1d2h3m4s", "2w", "5ms", ".5h", "5.", "0.001h"].map(|text| duration(text).unwrap().as_millis());
        assert_eq!(millis, [5_400_000, 93_784_000, 1_209_600_000, 5, 1_800_000, 5000, 3600]);
        for bad in ["1h30", "1 5m", "10M", "1x", "1us", "36500d1s", "18446744073709551615s1000ms"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_rate_is_bytes_unless_it_has_a_unit() {
        assert_eq!(["0", "65536", "512K", "10MiB"].map(|text| rate(text).unwrap()), [0, 65536, 512 << 10, 10 << 20]);
        for bad in ["", "M", "-1", "+1", "1.5M", "10Mb", "10 M", "1é", "17179869184G"] {
            assert!(rate(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_moment_is_a_time_or_how_long_ago() {
        let seconds = |text| time_or_ago(text).unwrap().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
        assert_eq!(["1970-01-02", "1970-01-01T02:00:00+01:00", "36500d"].map(seconds), [86_400, 3600, 0]);
        assert!(time_or_ago("1h").unwrap().elapsed().unwrap() >= Duration::from_secs(3600));
        assert!(["", "yesterday", "2030-02-30", "09:00"].iter().all(|text| time_or_ago(text).is_err()));
    }

    #[test]
    fn a_wrong_choice_lists_the_right_ones() {
        assert_eq!(choice::<sandtree_client::Role>("unspecified").unwrap_err(), "expected one of viewer, user, admin");
        assert_eq!(choice("command-ended"), Ok(sandtree_client::EventKind::CommandEnded));
    }

    #[test]
    fn what_is_read_can_be_in_a_snapshot() {
        let snapshot =
            |snapshot: &str, path: &str| Ok(ReadablePath::Snapshot { snapshot: snapshot.into(), path: path.into() });
        assert_eq!(readable("sn-1:"), snapshot("sn-1", "."));
        assert_eq!(readable("built:/a:b"), snapshot("built", "/a:b"));
        assert_eq!(readable("sb-1:a"), remote("sb-1:a").map(ReadablePath::Sandbox));
        assert!(["built", ":a", "./built:a"].iter().all(|text| readable(text).is_err()));
    }

    #[test]
    fn signals_go_by_name_or_number() {
        assert_eq!(["term", "SIGINT", "64"].map(|text| signal(text).unwrap()), [15, 2, 64]);
        assert!(["0", "65", "NOPE"].iter().all(|text| signal(text).is_err()));
    }
}
