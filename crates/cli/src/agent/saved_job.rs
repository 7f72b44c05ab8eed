//! Each job of `sandtree agent` has a folder in the home, so that it outlives the command.

use std::{
    fs,
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use sandtree_home::Home;
use tempfile::{NamedTempFile, TempDir};

use super::Flags;

const FLAGS: &str = "flags.json";

pub struct SavedJob {
    pub id: String,
    pub folder: PathBuf,
}

fn parent(home: &Home) -> PathBuf {
    home.root().join("jobs")
}

fn all(home: &Home) -> Vec<SavedJob> {
    let entries = fs::read_dir(parent(home)).into_iter().flatten().flatten();
    let jobs = entries.map(|entry| SavedJob { id: entry.file_name().to_string_lossy().into(), folder: entry.path() });
    jobs.filter(|job| job.id.starts_with("job-")).collect()
}

/// A new job's folder, which is removed unless the job starts.
pub fn draft(home: &Home, id: &str) -> Result<TempDir> {
    let parent = parent(home);
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&parent);
    made.and_then(|()| tempfile::Builder::new().prefix(id).rand_bytes(0).tempdir_in(&parent)).with_context(|| {
        format!("can't keep the job in {}; set SANDTREE_HOME to a folder of your own", parent.display())
    })
}

/// Those that were last started or resumed over `days` ago. One that can't be removed is left for the next time.
pub fn remove_old(home: &Home, days: u16) {
    let age = |folder: &Path| fs::metadata(folder).ok()?.modified().ok()?.elapsed().ok();
    let most = Duration::from_secs(u64::from(days) * 24 * 3600);
    for job in all(home).iter().filter(|job| age(&job.folder).is_some_and(|age| age > most)) {
        let _ = job.remove();
    }
}

impl SavedJob {
    pub fn new(id: String, draft: TempDir, flags: &Flags) -> Result<Self> {
        let job = Self { id, folder: draft.path().into() };
        job.save(flags)?;
        drop(draft.keep());
        Ok(job)
    }

    pub fn find(home: &Home, id: &str) -> Result<Self> {
        let (mut found, others): (Vec<_>, Vec<_>) = all(home).into_iter().partition(|job| job.id == id);
        let others: Vec<_> = others.iter().map(|job| &job.id[..]).collect();
        match (found.pop(), &others[..]) {
            (Some(job), _) => Ok(job),
            (None, []) => bail!("there is no job {id}, nor any other, in {}", parent(home).display()),
            (None, _) => bail!("there is no job {id}; those that are kept are {}", others.join(", ")),
        }
    }

    pub fn flags(&self) -> Result<Flags> {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(self.folder.join(FLAGS))?)?);
        read().with_context(|| format!("can't read the flags of {}", self.id))
    }

    pub fn save(&self, flags: &Flags) -> Result<()> {
        let save = || {
            let mut file = NamedTempFile::new_in(&self.folder)?;
            file.write_all(&serde_json::to_vec(flags)?)?;
            file.as_file().sync_all()?;
            anyhow::Ok(file.persist(self.folder.join(FLAGS)).map(drop)?)
        };
        save().with_context(|| format!("can't save the flags of {}", self.id))
    }

    pub fn remove(&self) -> Result<()> {
        fs::remove_dir_all(&self.folder).with_context(|| format!("can't remove {}", self.folder.display()))
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn a_job_is_found_only_by_its_id_and_is_removed_when_it_is_old() {
        let root = tempfile::tempdir().unwrap();
        let home = Home::at(root.path().join("new home")).unwrap();
        for (id, days) in [("job-old", 31), ("job-new", 29)] {
            let folder = fs::File::open(draft(&home, id).unwrap().keep()).unwrap();
            folder.set_modified(SystemTime::now() - Duration::from_secs(days * 24 * 3600)).unwrap();
        }
        remove_old(&home, 30);
        assert!(SavedJob::find(&home, "job-new").unwrap().folder.is_dir());
        for id in ["job-old", "..", ""] {
            assert!(SavedJob::find(&home, id).err().unwrap().to_string().ends_with("those that are kept are job-new"));
        }
    }
}
