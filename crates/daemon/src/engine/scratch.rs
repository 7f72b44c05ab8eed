//! A machine that belongs to no sandbox: a template or a cold boot on its way to a snapshot, or an inspector.
//! No row names it, so the next daemon sweeps it away.

use std::sync::Arc;

use sandtree_store::Pin;
use sandtree_vm::VmId;

use super::{CONSOLE, Engine, Guest, Machine, Started, start::Disk};
use crate::{
    commands::{Commands, Record},
    error::{Error, Result},
    guest::Link,
    log::Log,
    model::{Profile, Size},
};

#[derive(Debug, Clone, Copy)]
pub enum Origin<'a> {
    EmptyDisk,
    Files(&'a Pin),
    /// With a second disk of the same size, to copy them to.
    FilesAndEmptyDisk(&'a Pin),
    /// The disk that this VM left when it crashed.
    KeptDisk(VmId),
    /// To be read, and not changed.
    Memory(&'a Pin),
    /// To run on, with the commands that the snapshot caught.
    Running(&'a Pin, &'a [Record]),
}

#[derive(Debug)]
pub struct Scratch {
    pub machine: Machine,
    pub commands: Arc<Commands>,
    folder: String,
}

impl Engine {
    /// It must not be cancelled.
    pub async fn scratch(&self, profile: Profile, link: Arc<Link>, origin: Origin<'_>) -> Result<Scratch> {
        let folder = format!("scratch-{:016x}", rand::random::<u64>());
        let logs = self.logs.join(&folder);
        // A fractional quota would only slow it.
        let profile = Profile { size: Size { cpus: profile.size.vcpus().into(), ..profile.size }, ..profile };
        let guest = Guest::new("sandtree".into(), profile, link.clone(), Log::new(logs.join("console"), CONSOLE));
        let second_disk = matches!(origin, Origin::FilesAndEmptyDisk(_));
        let guest = Guest { inspected: matches!(origin, Origin::Memory(_)), second_disk, ..guest };
        let commands = Commands::open(logs, 1, link, false).await;
        let started = match origin {
            Origin::EmptyDisk => self.boot(guest, Disk::Empty).await,
            Origin::Files(snapshot) | Origin::FilesAndEmptyDisk(snapshot) => {
                self.boot(guest, Disk::Snapshot(snapshot)).await
            }
            Origin::KeptDisk(vm) => self.boot(guest, Disk::Kept(vm)).await,
            Origin::Memory(snapshot) | Origin::Running(snapshot, _) => self.restore(guest, snapshot).await,
        };
        if started.is_err() {
            self.remove_logs(&folder).await;
        }
        let Started { machine, welcome } = started?;
        if let Origin::Running(_, caught) = origin {
            commands.reconcile(caught, &welcome);
        }
        Ok(Scratch { machine, commands, folder })
    }
}

impl Scratch {
    pub fn open_second_disk(&self) -> Result<std::fs::File> {
        Ok(self.machine.vm.open_second_disk()?)
    }

    /// Calls that still wait on it fail with `why`.
    pub async fn destroy(self, engine: &Engine, why: Error) {
        self.commands.end(why).await;
        self.machine.destroy().await;
        engine.remove_logs(&self.folder).await;
    }
}
