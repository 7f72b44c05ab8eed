//! The processes that one snapshot has and the other doesn't.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use sandtree_common::{Error, Result};

use super::side::Source;
use crate::{
    errors::unexpected,
    wire::{Survey, survey},
};

const MAX_PROCESSES: usize = 32_768;
const MAX_LIST_BYTES: usize = 32 << 20;
const MAX_COMMAND_LINE_BYTES: usize = 4096;

pub struct ProcessChange {
    /// Otherwise it has ended.
    pub started: bool,
    pub pid: u32,
    pub argv: Vec<String>,
}

/// The key leaves out the command line, which a program may rewrite as it runs.
type Processes = BTreeMap<(u32, u64, u64), Bytes>;

/// Sorted by pid.
pub async fn changes<S: Source>([from, to]: &[S; 2]) -> Result<Vec<ProcessChange>> {
    let (from, to) = tokio::try_join!(list(from), list(to))?;
    let argv = |line: &Bytes| line.split(|&byte| byte == 0).map(|word| String::from_utf8_lossy(word).into()).collect();
    let mut changes = Vec::new();
    for (started, these, others) in [(false, &from, &to), (true, &to, &from)] {
        let only_here = these.iter().filter(|(key, _)| !others.contains_key(key));
        changes.extend(only_here.map(|(key, line)| ProcessChange { started, pid: key.0, argv: argv(line) }));
    }
    changes.sort_by_key(|change| change.pid);
    Ok(changes)
}

async fn list(source: &impl Source) -> Result<Processes> {
    let survey = Survey { paths: Vec::new(), kind: Some(survey::Kind::Processes(survey::Processes {})) };
    let mut answer = source.ask("/", survey, MAX_LIST_BYTES).await?;
    let mut processes = Processes::new();
    for _ in 0..=MAX_PROCESSES {
        match answer.len() {
            0 => return Ok(processes),
            1..=MAX_LIST_BYTES => {}
            _ => break,
        }
        let process = survey::Process::decode_length_delimited(&mut answer).map_err(|_| unexpected())?;
        if process.command_line.len() > MAX_COMMAND_LINE_BYTES {
            return Err(unexpected());
        }
        processes.insert((process.pid, process.start_time, process.stack_address), process.command_line);
    }
    Err(Error::limit_reached(format!(
        "a snapshot has over {MAX_PROCESSES} processes, or over {} MiB of their arguments; compare only a folder",
        MAX_LIST_BYTES >> 20
    )))
}
