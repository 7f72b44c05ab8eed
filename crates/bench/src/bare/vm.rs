//! One bare Firecracker.

use std::{
    fs::{self, File},
    io::{BufReader, ErrorKind, Read, Write},
    os::{
        fd::AsFd,
        unix::{
            fs::{FileExt, symlink},
            net::{UnixListener, UnixStream},
        },
    },
    path::{self, Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, poll},
    sys::inotify::{AddWatchFlags, InitFlags, Inotify},
    unistd::{Whence, lseek},
};
use sandtree_proto::guest::v1::{BELL_PORT, Exec};
use serde_json::json;
use tempfile::TempDir;

use super::{
    Bare, BareSnapshot, Disk, LIMIT,
    agent::{self, Agent},
    api::Api,
};
use crate::{
    host::Scratch,
    stop,
    workload::{Guest, STREAM_PORT},
};

/// All that a VM needs before its process starts.
pub struct VmFiles<'a> {
    bare: &'a Bare,
    /// Relative, so that it fits a socket address.
    path: PathBuf,
    _folder: TempDir,
    pub(super) disk: Disk,
    bell: UnixListener,
    log: File,
    /// Says when the API's socket appears.
    new_files: Inotify,
}

struct Process(Child);

impl Process {
    /// Returns the moment that `source` is readable.
    fn wait_for(&mut self, source: impl AsFd) -> Result<()> {
        let start = Instant::now();
        while !matches!(poll(&mut [PollFd::new(source.as_fd(), PollFlags::POLLIN)], 1000_u16), Ok(1)) {
            stop::check()?;
            if let Some(status) = self.0.try_wait()? {
                bail!("Firecracker ended with {status}");
            }
            ensure!(start.elapsed() < LIMIT, "a bare VM has been silent for {} s", LIMIT.as_secs());
        }
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Either fails only if it has ended already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl<'a> VmFiles<'a> {
    pub(super) fn new(bare: &'a Bare, disk: Disk) -> Result<Self> {
        let folder = TempDir::new_in(Scratch::TMPFS)?;
        let path = Path::new(Scratch::TMPFS).join(folder.path().file_name().unwrap_or_default());
        symlink(&bare.image, path.join("image"))?;
        symlink(disk.path(), path.join("disk"))?;
        let bell = UnixListener::bind(path.join(format!("vsock_{BELL_PORT}")))?;
        let log = File::create(path.join("log"))?;
        let new_files = Inotify::init(InitFlags::IN_CLOEXEC)?;
        new_files.add_watch(&path, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_ONESHOT)?;
        Ok(Self { bare, path, _folder: folder, disk, bell, log, new_files })
    }

    /// Starts the process, has `run` boot or load the guest, and dials its agent when that rings.
    pub(super) fn start(self, run: impl FnOnce(&mut Api) -> Result<()>) -> Result<Vm<'a>> {
        let start = || {
            let mut command = Command::new(self.bare.runtime_dir.join("firecracker"));
            command.args(["--api-sock", "api", "--no-seccomp", "--level", "Error"]).current_dir(&self.path);
            command.stdin(Stdio::null()).stdout(self.log.try_clone()?).stderr(self.log.try_clone()?);
            let mut process = Process(command.spawn().context("can't start Firecracker")?);
            process.wait_for(&self.new_files)?;
            let stream = loop {
                match UnixStream::connect(self.path.join("api")) {
                    // It is between bind and listen.
                    Err(error) if error.kind() == ErrorKind::ConnectionRefused && process.0.try_wait()?.is_none() => {
                        std::thread::sleep(std::time::Duration::from_micros(100));
                    }
                    stream => break stream?,
                }
            };
            stream.set_read_timeout(Some(LIMIT))?;
            let mut api = Api(BufReader::new(stream));
            run(&mut api)?;
            anyhow::Ok((self.accept_guest_call(&mut process)?, process, api))
        };
        let (agent, process, api) = start().with_context(|| {
            let log = fs::read_to_string(self.path.join("log")).unwrap_or_default();
            format!("a bare VM did not start, after {:?}", log.lines().rev().take(3).collect::<Vec<_>>())
        })?;
        Ok(Vm { process, api, agent, vm_files: self })
    }

    fn accept_guest_call(&self, process: &mut Process) -> Result<Agent> {
        process.wait_for(&self.bell)?;
        self.bell.accept()?;
        Agent::connect(&self.path.join("vsock"))
    }

    /// Returns when the first command has answered. Only a VM with `track_changes` can write a Diff.
    pub fn restore(self, saved: &BareSnapshot, track_changes: bool) -> Result<Vm<'a>> {
        let request = json!({
            "snapshot_path": saved.file("state")?,
            "mem_backend": { "backend_type": "File", "backend_path": saved.file("memory")? },
            "resume_vm": true,
            self.bare.tracking_field: track_changes,
        });
        let mut vm = self.start(|api| api.put("/snapshot/load", request))?;
        vm.run_true()?;
        Ok(vm)
    }
}

/// After each kind of snapshot, call [`Self::reconnect`] before anything else.
pub struct Vm<'a> {
    /// First, so that it ends before its files go.
    process: Process,
    api: Api,
    agent: Agent,
    pub(super) vm_files: VmFiles<'a>,
}

impl Guest for Vm<'_> {
    fn run(&mut self, argv: &[&str]) -> Result<String> {
        let defaults = &self.vm_files.bare.defaults;
        self.run_as(&defaults.user, &defaults.cwd, argv)
    }
}

impl Vm<'_> {
    pub(super) fn run_as(&mut self, user: &str, cwd: &str, argv: &[&str]) -> Result<String> {
        stop::check()?;
        let (argv, env) = (argv.iter().map(|&word| word.into()).collect(), self.vm_files.bare.defaults.env.clone());
        self.agent.run(user, Exec { argv, env, cwd: cwd.into(), ..Default::default() })
    }

    /// Pauses, writes `state` and `memory` into `folder`, does `meanwhile` with the disk, and resumes.
    fn snapshot<T>(&mut self, kind: &str, folder: &Path, meanwhile: impl FnOnce(&Disk) -> Result<T>) -> Result<T> {
        let folder = path::absolute(folder)?;
        let (state, memory) = (folder.join("state"), folder.join("memory"));
        self.api.set_state("Paused")?;
        let request = json!({ "snapshot_type": kind, "snapshot_path": state, "mem_file_path": memory });
        self.api.put("/snapshot/create", request)?;
        let result = meanwhile(&self.vm_files.disk)?;
        self.api.set_state("Resumed")?;
        Ok(result)
    }

    /// Pause, Diff and resume, and nothing else. The files last as long as the result.
    pub fn diff(&mut self) -> Result<TempDir> {
        let folder = TempDir::new_in(Scratch::TMPFS)?;
        self.snapshot("Diff", folder.path(), |_| Ok(()))?;
        Ok(folder)
    }

    /// The cheapest snapshot that can be restored: it merges a Diff into the one that this VM came from, which is lost.
    /// The VM has its own copy of every page that is written, so its mapping of the file doesn't change.
    pub fn save_onto(&mut self, saved: &mut BareSnapshot) -> Result<impl Sized + use<>> {
        let disk = self.snapshot("Diff", saved.folder.path(), Disk::reflink)?;
        // The caller chooses when the old disk is freed.
        Ok(std::mem::replace(&mut saved.disk, disk))
    }

    /// A Full snapshot and a copy of the disk, both durable. The files last as long as the result.
    pub fn full_copy(&mut self) -> Result<TempDir> {
        let folder = TempDir::new_in(".")?;
        let copy = File::create(folder.path().join("disk"))?;
        // Firecracker syncs its own two files.
        self.snapshot("Full", folder.path(), |disk| copy_data(&File::open(disk.path())?, &copy))?;
        copy.sync_all()?;
        File::open(folder.path())?.sync_all()?;
        Ok(folder)
    }

    pub fn reconnect(&mut self) -> Result<()> {
        self.agent = self.vm_files.accept_guest_call(&mut self.process)?;
        self.agent.ping()
    }

    fn stream(&self, direction: u8, bytes: usize) -> Result<BufReader<UnixStream>> {
        let mut stream = agent::dial(&self.vm_files.path.join("vsock"), STREAM_PORT)?;
        stream.get_mut().write_all(&[&[direction][..], &(bytes as u64).to_be_bytes()].concat())?;
        Ok(stream)
    }

    /// Returns when the guest has read it all, and thrown it away.
    pub fn send(&self, data: &[u8]) -> Result<()> {
        let mut stream = self.stream(b'<', data.len())?;
        stream.get_mut().write_all(data)?;
        Ok(stream.read_exact(&mut [0])?)
    }

    pub fn receive(&self, buffer: &mut [u8]) -> Result<()> {
        let mut stream = self.stream(b'>', buffer.len())?;
        stream.read_exact(buffer)?;
        Ok(stream.read_exact(&mut [0])?)
    }
}

/// Copies all but the holes, by reading and writing: the kernel's own copy would make a reflink.
pub(super) fn copy_data(from: &File, to: &File) -> Result<()> {
    to.set_len(from.metadata()?.len())?;
    let (mut buffer, mut end) = (vec![0; 1 << 20], 0);
    loop {
        let start = match lseek(from, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(()),
            start => start?,
        };
        end = lseek(from, start, Whence::SeekHole)?;
        for offset in (start..end).step_by(buffer.len()) {
            let part = &mut buffer[..usize::try_from(end - offset)?.min(1 << 20)];
            from.read_exact_at(part, offset.cast_unsigned())?;
            to.write_all_at(part, offset.cast_unsigned())?;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_copy_has_the_same_bytes_and_keeps_the_holes() {
        let [from, to] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        from.as_file().set_len(32 << 20).unwrap();
        from.as_file().write_all_at(&vec![7; (1 << 20) + 5], 4096).unwrap();
        from.as_file().write_all_at(b"far", 20 << 20).unwrap();
        copy_data(from.as_file(), to.as_file()).unwrap();
        assert!(fs::read(&from).unwrap() == fs::read(&to).unwrap());
        assert!(to.as_file().metadata().unwrap().blocks() * 512 < 16 << 20);
    }
}
