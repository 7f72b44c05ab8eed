//! Turns a request into what the child needs, and the child's failure into what the caller needs.

use std::{collections::BTreeMap, ffi::CString, io, os::fd::RawFd};

use sandtree_proto::guest::v1::{Exec, Failure};

use super::child::{CStringArray, ExecPlan, SpawnStep};
use crate::{
    failure::{Reason, Result, invalid, os_failure},
    users::User,
};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Each folder of PATH is joined to the program's name, so both need a limit.
const MAX_PROGRAM_BYTES: usize = 4096;
const MAX_PATH_FOLDERS: usize = 1024;

pub fn plan(exec: &Exec, user: &User, defaults: &[(&str, &str)], stdio: [RawFd; 3]) -> Result<ExecPlan> {
    let program = program(exec);
    if program.is_empty() || program.len() > MAX_PROGRAM_BYTES {
        return Err(invalid(format!("a command needs a program, with a name of 1 to {MAX_PROGRAM_BYTES} bytes")));
    }
    if let Some(name) = exec.env.keys().find(|name| name.is_empty() || name.contains('=')) {
        return Err(invalid(format!("{name:?} is not a name for an environment variable")));
    }
    let mut env = BTreeMap::from([
        ("PATH", PATH),
        ("HOME", &user.home),
        ("USER", &user.name),
        ("LOGNAME", &user.name),
        ("SHELL", &user.shell),
        ("LANG", "C.UTF-8"),
    ]);
    env.extend(defaults.iter().copied());
    env.extend(exec.terminal.map(|_| ("TERM", "xterm-256color")));
    env.extend(exec.env.iter().map(|(name, value)| (name.as_str(), value.as_str())));

    let searched = !program.contains('/');
    let candidates = if searched {
        let folders = env["PATH"].split(':').take(MAX_PATH_FOLDERS);
        c_strings(folders.map(|folder| [if folder.is_empty() { "." } else { folder }, "/", program].concat()))?
    } else {
        vec![c_string(program.into())?]
    };
    Ok(ExecPlan {
        candidates,
        searched,
        argv: CStringArray::new(c_strings(exec.argv.iter().cloned())?),
        env: CStringArray::new(c_strings(env.iter().map(|(name, value)| [name, "=", value].concat()))?),
        cwd: c_string(cwd(exec).into())?,
        uid: user.uid,
        gid: user.gid,
        groups: user.groups.clone(),
        stdio,
        terminal: exec.terminal.is_some(),
        v1_tasks: Vec::new(),
    })
}

pub fn spawn_failure(exec: &Exec, step: SpawnStep, error: io::Error) -> Failure {
    let program = program(exec);
    let (reason, what) = match (step, error.raw_os_error().unwrap_or(0)) {
        (SpawnStep::Folder, _) => (Reason::BadWorkingFolder, format!("can't enter the working folder {:?}", cwd(exec))),
        (_, libc::EAGAIN | libc::ENOSPC) => (Reason::GuestExhausted, format!("no room to start {program:?}")),
        (SpawnStep::SetUp, _) => (Reason::Internal, format!("can't start {program:?}")),
        (SpawnStep::Find, libc::ENOENT | libc::ENOTDIR | libc::ENAMETOOLONG) => {
            (Reason::ProgramNotFound, format!("can't find the program {program:?}"))
        }
        (SpawnStep::Exec, libc::E2BIG) => (Reason::InvalidArgument, format!("can't run {program:?}")),
        (SpawnStep::Exec, libc::ENOENT) => {
            (Reason::ProgramNotExecutable, format!("can't find the interpreter or loader of {program:?}"))
        }
        (SpawnStep::Find | SpawnStep::Exec, _) => (Reason::ProgramNotExecutable, format!("can't run {program:?}")),
    };
    os_failure(reason, what, error)
}

fn program(exec: &Exec) -> &str {
    exec.argv.first().map_or("", String::as_str)
}

fn cwd(exec: &Exec) -> &str {
    if exec.cwd.is_empty() { "/" } else { &exec.cwd }
}

fn c_string(text: String) -> Result<CString> {
    CString::new(text).map_err(|_| invalid("a command's arguments, environment and folder can't hold a NUL byte"))
}

fn c_strings(texts: impl Iterator<Item = String>) -> Result<Vec<CString>> {
    texts.map(c_string).collect()
}
