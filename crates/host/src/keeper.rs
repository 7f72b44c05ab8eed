//! The keeper is the process that stays when `up` returns. It is this same program, in another role.

use std::{
    fs::File,
    io,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, bail};

use crate::{Home, emulated, native};

/// The subcommand that the program must pass on to [`run_role`], with its arguments.
pub const ROLE_COMMAND: &str = "host-role";

/// Runs as one of this crate's own processes.
pub fn run_role(home: impl FnOnce() -> Result<Home>, arguments: &[String]) -> Result<()> {
    match arguments.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
        ["native-keeper"] => native::keep(&home()?),
        ["emulated-keeper"] => emulated::keeper::keep(&home()?),
        ["emulated-init"] => emulated::init::run(),
        _ => bail!("{ROLE_COMMAND} is for Sandtree's own use"),
    }
}

/// Starts a keeper that no terminal, signal or pipe of the caller's reaches.
pub(crate) fn detach(home: &Home, role: &str) -> Result<Child> {
    let log = home.log_file("keeper");
    File::create(&log)?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args([ROLE_COMMAND, role]).env("SANDTREE_HOME", home.root()).current_dir("/");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::options().append(true).open(log)?);
    let isolate = || {
        // A caller's lock or pipe would otherwise stay open for as long as the host runs. Kernels before 5.11 refuse.
        // SAFETY: close_range takes no pointers, and with this flag closes nothing before exec.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        nix::unistd::setsid().map(drop).map_err(io::Error::from)
    };
    // SAFETY: the closure only makes system calls.
    let keeper = unsafe { command.pre_exec(isolate) }.spawn().context("can't start the keeper")?;
    home.record(role, keeper.id())?;
    Ok(keeper)
}
