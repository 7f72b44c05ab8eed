//! The daemon's side of the code interpreter, which runs in the guest; `rootfs/README.md` describes that side.
//! A cell is a command whose input is a request, and whose output is a line of JSON for each event.

mod cell;
pub mod events;

use std::time::Duration;

pub use cell::Cell;
use sandtree_common::{Error, Reason, Result, TimeScale, bail};
use sandtree_proto::v1::LANGUAGES;
use sandtree_store::Name;
use serde::Serialize;

pub const PROGRAM: &str = "/usr/local/bin/sandtree-code";
/// What the guest may take on top of a cell's time-out: to start a context, to compile, and to interrupt.
pub const OVERHEAD: Duration = Duration::from_secs(200);

#[derive(Debug, Clone, Copy, Default, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    #[default]
    Run,
    Create,
    List,
    Restart,
    Delete,
}

/// The first line of the input. A cell's code and its standard input follow.
#[derive(Debug, Default, Serialize)]
pub struct Request {
    pub verb: Verb,
    pub language: String,
    pub context: String,
    pub cwd: String,
    /// In seconds.
    pub timeout: Option<f64>,
    /// How many seconds on this host are worth one on hardware.
    #[serde(rename = "pace")]
    pub time_scale: f64,
    pub code_bytes: usize,
}

impl Request {
    pub fn new(verb: Verb, language: String, context: String, time_scale: TimeScale) -> Result<Self> {
        if !language.is_empty() && !LANGUAGES.contains(&language.as_str()) {
            bail!(InvalidArgument, "the languages are {}, and not {language:?}", LANGUAGES.join(", "));
        }
        if !context.is_empty() {
            context.parse::<Name>().map_err(|error| Error::from(error).context("the context's name"))?;
        }
        let time_scale = time_scale.scale(Duration::from_secs(1)).as_secs_f64();
        Ok(Self { verb, language, context, time_scale, ..Self::default() })
    }

    pub fn input(&self, code: &str, stdin: &[u8]) -> Result<Vec<u8>> {
        Ok([&serde_json::to_vec(self)?, &b"\n"[..], code.as_bytes(), stdin].concat())
    }
}

/// For the error of starting [`PROGRAM`].
pub fn explain(error: Error) -> Error {
    if error.reason != Reason::ProgramNotFound {
        return error;
    }
    let message =
        "this sandbox's image has no code interpreter; create one from the template python, or another recipe's";
    Error::new(Reason::LanguageMissing, message)
}

/// For an interpreter that ended with no answer.
pub fn failed(exit_code: i32, stderr: &str) -> Error {
    let message = format!("the interpreter ended with exit code {exit_code}: {:?}", stderr.trim());
    Error::new(Reason::InterpreterFailed, message)
}
