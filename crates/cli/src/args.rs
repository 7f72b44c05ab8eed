//! Kinds of argument that several commands take.

use std::time::Duration;

use nix::sys::signal::Signal;

/// `ID:PATH`. An empty path is the sandbox's default folder.
#[derive(Clone, Debug, PartialEq)]
pub struct Remote {
    pub sandbox: String,
    pub path: String,
}

pub fn remote(text: &str) -> Result<Remote, String> {
    match text.split_once(':') {
        Some((id, path)) if id.starts_with("sb-") && !id.contains('/') => {
            Ok(Remote { sandbox: id.into(), path: if path.is_empty() { "." } else { path }.into() })
        }
        _ => Err("expected ID:PATH, where the id starts with sb-".into()),
    }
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
        assert_eq!(remote("sb-1:a:b"), Ok(Remote { sandbox: "sb-1".into(), path: "a:b".into() }));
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
    fn signals_go_by_name_or_number() {
        assert_eq!(["term", "SIGINT", "64"].map(|text| signal(text).unwrap()), [15, 2, 64]);
        assert!(["0", "65", "NOPE"].iter().all(|text| signal(text).is_err()));
    }
}
