//! The programs that containers run with: crun and CRIU, and the guest agent. Each set is an archive with its libraries.
//! The store keeps an archive for as long as a snapshot's processes need it.

use std::{
    collections::HashMap,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use sandtree_backend::{Runtime, cpu_kind};
use sandtree_common::{Error, Reason, Result, Step, bail, ignore_missing};
use sandtree_store::{BlobPin, Digest, Store};
use serde::{Deserialize, Serialize};

pub const BACKEND: &str = "container";
pub const LOADER: &str = "ld.so";

/// This backend's part of a [`Runtime`], which is stored. A snapshot that has no processes has none, and needs none.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Build {
    pub tools: Digest,
    pub agent: Digest,
    pub version: String,
    pub cpu: String,
    /// The host's cgroups, some of which are mounted in a container.
    pub cgroups: String,
}

impl Build {
    pub fn of(runtime: &Runtime) -> Result<Option<Self>> {
        if runtime.backend != BACKEND {
            bail!(Incompatible, "it was saved by the backend {:?}, and this is {BACKEND:?}", runtime.backend);
        }
        let build = (!runtime.details.is_empty()).then(|| Self::deserialize(&runtime.details)).transpose();
        build.map_err(|error| Error::new(Reason::Incompatible, format!("its runtime is unreadable: {error}")))
    }

    pub fn runtime(build: Option<&Self>) -> Runtime {
        let details = serde_json::to_value(build).and_then(serde_json::from_value).unwrap_or_default();
        Runtime { backend: BACKEND.into(), details }
    }

    /// Fails unless a host that has this build can restore processes that `saved` has saved.
    pub fn check(&self, saved: &Self, imported: bool) -> Result<()> {
        if saved.cpu != self.cpu {
            bail!(Incompatible, "it was saved on a CPU of the kind {:?}, and this is {:?}", saved.cpu, self.cpu);
        }
        if saved.cgroups != self.cgroups {
            bail!(Incompatible, "it was saved with the cgroups {:?}, and these are {:?}", saved.cgroups, self.cgroups);
        }
        if imported && (saved.tools, saved.agent) != (self.tools, self.agent) {
            bail!(Incompatible, "it was saved by another build of CRIU or of the guest agent ({})", saved.version);
        }
        Ok(())
    }
}

/// An archive's files.
#[derive(Debug)]
pub struct Unpacked {
    pub folder: PathBuf,
    _pin: BlobPin,
}

#[derive(Debug, Clone)]
pub struct Programs {
    pub build: Build,
    pub tools: Arc<Unpacked>,
    pub agent: Arc<Unpacked>,
}

/// Runs `program` of an unpacked archive that is at `folder`, with none of this machine's libraries or variables.
pub fn command(folder: &Path, program: &str) -> Command {
    let mut command = Command::new(folder.join(LOADER));
    command.arg("--library-path").arg(folder).arg(folder.join(program)).env_clear();
    command
}

#[derive(Debug)]
pub struct Archives {
    store: Store,
    folder: PathBuf,
    open: Mutex<HashMap<Digest, Weak<Unpacked>>>,
}

impl Archives {
    pub fn new(store: Store, folder: PathBuf) -> Self {
        Self { store, folder, open: Mutex::default() }
    }

    /// Adds the archives in `runtime_dir` to the store.
    pub fn install(&self, runtime_dir: &Path, cgroups: String) -> Result<Programs> {
        let add = |name| self.store.add_blob_file(&runtime_dir.join(name));
        let pins = (add("container-tools.tar")?, add("container-agent.tar")?);
        let (tools, agent) = (self.unpack(pins.0.digest())?, self.unpack(pins.1.digest())?);
        let version = fs::read_to_string(tools.folder.join("version")).step("read CRIU's version")?.trim().into();
        let build = Build { tools: pins.0.digest(), agent: pins.1.digest(), version, cpu: cpu_kind(), cgroups };
        Ok(Programs { build, tools, agent })
    }

    pub fn open(&self, build: Build) -> Result<Programs> {
        Ok(Programs { tools: self.unpack(build.tools)?, agent: self.unpack(build.agent)?, build })
    }

    fn unpack(&self, digest: Digest) -> Result<Arc<Unpacked>> {
        let mut open = self.open.lock();
        if let Some(unpacked) = open.get(&digest).and_then(Weak::upgrade) {
            return Ok(unpacked);
        }
        let (pin, folder) = (self.store.pin_blob(&digest)?, self.folder.join(digest.hex()));
        if !folder.exists() {
            self.store.verify_blob(&digest)?;
            let partial = self.folder.join("partial");
            let unpack = || {
                ignore_missing(fs::remove_dir_all(&partial))?;
                tar::Archive::new(File::open(pin.path())?).unpack(&partial)?;
                fs::set_permissions(&partial, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
                fs::rename(&partial, &folder)
            };
            unpack().step("unpack a container's programs")?;
        }
        let unpacked = Arc::new(Unpacked { folder, _pin: pin });
        open.insert(digest, Arc::downgrade(&unpacked));
        Ok(unpacked)
    }

    /// Removes the folders that earlier daemons unpacked, and that no container uses.
    pub fn sweep(&self) {
        let open = self.open.lock();
        let used: Vec<_> = open.values().filter_map(Weak::upgrade).collect();
        let found = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        for folder in found.filter(|folder| used.iter().all(|unpacked| unpacked.folder != *folder)) {
            let _ = fs::remove_dir_all(folder);
        }
    }
}
