//! QEMU's parent. QEMU can neither bound a log nor serve several callers on one port, so this does both.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs,
    io::{self, BufReader, Read},
    net::Ipv4Addr,
    os::{
        fd::{AsRawFd, RawFd},
        unix::{
            net::{UnixListener, UnixStream},
            process::CommandExt,
        },
    },
    process::{Command, Stdio},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result, ensure};
use nix::sys::{prctl, signal::Signal};
use parking_lot::Mutex;
use sandtree_home::{
    Home, HostProcess, SUPERVISOR_LOG,
    emulated::{
        INITRAMFS, LISTEN,
        control::{self, CONTROL_PORT, LOG_PORT, Numbered, Reply, Request},
    },
    log,
};
use serde::{Deserialize, Serialize};

use crate::{engine::QEMU, sidecars};

/// A file in `run/` that `up` leaves for the supervisor.
pub(super) const QEMU_OPTIONS_FILE: &str = "qemu.json";

#[derive(Serialize, Deserialize)]
pub(super) struct QemuOptions {
    pub kernel: OsString,
    pub boot_args: String,
    pub online: bool,
    pub memory_mib: u32,
    pub address: Ipv4Addr,
    pub port: u16,
}

/// Runs QEMU to its end.
pub fn run(home: &Home) -> Result<()> {
    let options: QemuOptions = serde_json::from_slice(&fs::read(home.run_file(QEMU_OPTIONS_FILE))?)?;
    let (socket, _open) = home.socket(control::SOCKET)?;
    let listener = UnixListener::bind(socket)?;
    let (console, daemon_log, control) = (UnixStream::pair()?, UnixStream::pair()?, UnixStream::pair()?);

    let mut command = qemu(home, &options, [&console.1, &daemon_log.1, &control.1].map(AsRawFd::as_raw_fd))?;
    let mut qemu = command.spawn().context("can't start QEMU")?;
    drop((console.1, daemon_log.1, control.1));
    home.record(HostProcess::Qemu, qemu.id())?;
    sidecars::keep_running(home);

    let copiers = [
        log::copy_in_background(console.0, home.log_file("console")),
        log::copy_in_background(daemon_log.0, home.log_file("daemon")),
        log::copy_in_background(qemu.stderr.take().context("no pipe from QEMU")?, home.log_file(SUPERVISOR_LOG)),
    ];
    relay(listener, control.0)?;
    let status = qemu.wait()?;
    for copier in copiers {
        let _ = copier.join();
    }
    ensure!(status.success(), "QEMU ended ({status})");
    Ok(())
}

fn qemu(home: &Home, options: &QemuOptions, sockets: [RawFd; 3]) -> Result<Command> {
    let mut command = QEMU.command()?;
    // Paths are relative to the home because a comma in one would start another option.
    command.current_dir(home.root()).stdin(Stdio::null()).stderr(Stdio::piped());
    // One CPU: with two, QEMU 7.2 crashes the kernel as it patches its own code.
    command.args(["-M", "q35", "-accel", "tcg", "-smp", "1", "-m", &options.memory_mib.to_string()]);
    // With the first two features, Linux and glibc copy memory by `rep movsb`, which QEMU runs a byte at a time. The
    // others lengthen its page walks, or make it forget them.
    command.args(["-cpu", "max,erms=off,fsrm=off,la57=off,smap=off,pku=off,mpx=off"]);
    command.args(["-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"]);
    command.arg("-kernel").arg(&options.kernel);
    command.args(["-initrd", &format!("run/{INITRAMFS}"), "-append", &options.boot_args]);
    command.args(["-drive", "file=state.img,format=raw,if=virtio,cache=writeback,discard=unmap,werror=report"]);
    let QemuOptions { address, port, .. } = options;
    let restrict = if options.online { "off" } else { "on" };
    command
        .args(["-netdev", &format!("user,id=net,restrict={restrict},ipv6=off,hostfwd=tcp:{address}:{port}-{LISTEN}")]);
    command.args(["-device", "virtio-net-pci,netdev=net,romfile="]);
    for (id, fd) in ["console", "log", "control"].into_iter().zip(sockets) {
        command.args(["-chardev", &format!("socket,id={id},fd={fd}")]);
    }
    command.args(["-serial", "chardev:console", "-device", "virtio-serial-pci,max_ports=3"]);
    command.args(["-device", &format!("virtserialport,chardev=log,name={LOG_PORT}")]);
    command.args(["-device", &format!("virtserialport,chardev=control,name={CONTROL_PORT}")]);
    let prepare = move || {
        for fd in sockets {
            // SAFETY: this only clears close-on-exec, on a descriptor that is open.
            nix::errno::Errno::result(unsafe { libc::fcntl(fd, libc::F_SETFD, 0) })?;
        }
        // Without its supervisor, the host could not be reached, and its daemon would block on its log.
        Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(prepare) };
    Ok(command)
}

/// Passes each caller's request to `port`, and each reply to its caller, on threads of its own.
fn relay(listener: UnixListener, port: UnixStream) -> io::Result<()> {
    let waiting = Arc::new(Mutex::new(HashMap::<u64, Arc<UnixStream>>::new()));
    let (mut replies, callers) = (BufReader::new(port.try_clone()?), waiting.clone());
    thread::spawn(move || {
        while let Ok((number, reply)) = control::receive::<Numbered<Reply>>(&mut replies) {
            if let Some(caller) = callers.lock().remove(&number) {
                // A caller that doesn't read must hold up nobody else.
                thread::spawn(move || control::send(&*caller, &reply));
            }
        }
    });
    let port = Arc::new(Mutex::new(port));
    thread::spawn(move || {
        for (number, caller) in (0..).zip(listener.incoming().flatten()) {
            let (caller, port, waiting) = (Arc::new(caller), port.clone(), waiting.clone());
            thread::spawn(move || {
                let Ok(request) = control::receive::<Request>(&mut BufReader::new(&*caller)) else { return };
                waiting.lock().insert(number, caller.clone());
                if control::send(&*port.lock(), &(number, request)).is_ok() {
                    // Returns when the caller hangs up, answered or not.
                    let _ = (&*caller).read(&mut [0]);
                }
                waiting.lock().remove(&number);
            });
        }
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use sandtree_home::emulated::{ShellOutput, shell};

    use super::*;

    #[test]
    fn replies_reach_their_own_callers_in_any_order() {
        let folder = tempfile::tempdir().unwrap();
        let home = &Home::at(folder.path()).unwrap();
        home.create().unwrap();
        let (outside, inside) = UnixStream::pair().unwrap();
        relay(UnixListener::bind(home.socket(control::SOCKET).unwrap().0).unwrap(), outside).unwrap();

        thread::scope(|scope| {
            for name in ["a", "b", "c"] {
                scope.spawn(move || assert_eq!(shell(home, name).unwrap().stdout, name));
            }
            let mut port = BufReader::new(&inside);
            let requests: Vec<Numbered<Request>> = (0..3).map(|_| control::receive(&mut port).unwrap()).collect();
            for (number, request) in requests.into_iter().rev() {
                let Request::Shell { script, .. } = request else { panic!("{request:?}") };
                let output = ShellOutput { exit_code: 0, stdout: script, stderr: String::new() };
                control::send(&inside, &(number, Reply::Ran(output))).unwrap();
            }
        });
    }
}
