//! What sync keeps in the home for one pair of folders: its memory, its scratch space and its trash.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use sandtree_client::proto::FileInfo;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{
    origins::Origins,
    trash::{self, Trash},
    tree::Tree,
};

const VERSION: u32 = 1;

/// While this stays the same, so does a file's content.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    /// Seconds and nanoseconds.
    pub modified: (i64, i64),
    /// The time that no program can choose. The agent in an old snapshot doesn't give it.
    pub changed: (i64, i64),
    /// Known only for local files.
    pub inode: u64,
}

impl From<&fs::Metadata> for Stamp {
    fn from(file: &fs::Metadata) -> Self {
        let (modified, changed) = ((file.mtime(), file.mtime_nsec()), (file.ctime(), file.ctime_nsec()));
        Self { size: file.len(), modified, changed, inode: file.ino() }
    }
}

impl From<&FileInfo> for Stamp {
    fn from(file: &FileInfo) -> Self {
        let [modified, changed] = [file.modify_time, file.change_time]
            .map(|time| time.map_or((0, 0), |time| (time.seconds, time.nanos.into())));
        Self { size: file.size, modified, changed, inode: 0 }
    }
}

/// Each file's hash, good for as long as it has this stamp.
pub type Hashes = BTreeMap<String, (Stamp, String)>;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub version: u32,
    /// The history of the sandbox that the rest is true of.
    pub epoch: u64,
    /// Tells the local folder from another that has taken its name.
    pub root_inode: u64,
    /// What both sides held when they last agreed.
    pub base: Tree,
    #[serde(default)]
    pub origins: Origins,
    pub local: Hashes,
    pub remote: Hashes,
}

pub struct StateStore {
    folder: PathBuf,
    _lock: File,
}

pub fn now_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl StateStore {
    pub fn open(home: &Path, local: &Path, sandbox: &str, remote: &str) -> Result<Self> {
        let pair = [local.as_os_str().as_encoded_bytes(), sandbox.as_bytes(), remote.as_bytes()].join(&0);
        let folder = home.join("sync").join(hex::encode(&Sha256::digest(pair)[..12]));
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        let lock = made.and_then(|()| File::create(folder.join("lock")));
        let lock = lock.with_context(|| format!("can't write in {}", folder.display()))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another `sandtree sync` is at work on these two folders"),
            locked => locked.with_context(|| format!("can't lock {}", folder.display()))?,
        }
        trash::empty_old(home);
        Ok(Self { folder, _lock: lock })
    }

    pub fn load(&self) -> Result<State> {
        let path = self.folder.join("state.json");
        let state: Result<State> = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(State { version: VERSION, ..State::default() }),
            text => text.map_err(Into::into).and_then(|text| Ok(serde_json::from_slice(&text)?)),
        };
        let advice = "without it, sync keeps all that either side has";
        let state = state.with_context(|| format!("can't read {} (remove it: {advice})", path.display()))?;
        ensure!(state.version == VERSION, "{} is from another version of Sandtree", path.display());
        Ok(state)
    }

    pub fn save(&self, state: &State) -> Result<()> {
        let save = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(&serde_json::to_vec(state)?)?;
            file.as_file().sync_data()?;
            file.persist(self.folder.join("state.json"))?;
            File::open(&self.folder)?.sync_all()
        };
        save().with_context(|| format!("can't save sync's state in {}", self.folder.display()))
    }

    /// Its name is fixed, so that what a killed sync left there goes with the next one's.
    pub fn scratch(&self) -> PathBuf {
        self.folder.join("scratch")
    }

    pub fn trash(&self) -> Trash {
        Trash::new(self.folder.join("trash"))
    }
}
