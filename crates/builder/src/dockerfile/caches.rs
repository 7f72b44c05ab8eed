//! `RUN --mount=type=cache`. An image may have no `mount`, so a cache is a folder that is moved to its target for a step.
//! Between steps it is in `CACHES_FOLDER`, which the build's last step removes.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use sandtree_client::{Files, Sandbox};

use crate::{
    hash::hashed_name,
    image::ImageConfig,
    job::Job,
    source::normalize,
    step::copy::{CACHES_FOLDER, make_folder},
};

const TARGET: [&str; 3] = ["target", "dst", "destination"];
const OTHER_OPTIONS: [&str; 10] = ["type", "id", "uid", "gid", "mode", "sharing", "ro", "readonly", "rw", "readwrite"];

fn options(mount: &str) -> impl Iterator<Item = (&str, &str)> {
    mount.split(',').map(|option| option.split_once('=').unwrap_or((option, "")))
}

pub fn is_supported(mount: &str) -> bool {
    options(mount).filter(|(key, _)| *key == "type").eq([("type", "cache")])
        && options(mount).all(|(key, _)| TARGET.contains(&key) || OTHER_OPTIONS.contains(&key))
}

#[derive(Debug, PartialEq)]
pub struct Cache {
    id: String,
    target: String,
    owner: String,
    mode: u32,
}

impl Cache {
    /// `mount` has its variables filled in.
    pub fn parse(mount: &str, config: &ImageConfig) -> Result<Self> {
        let option = |names: &[&str]| options(mount).filter(|(key, _)| names.contains(key)).last().map(|it| it.1);
        let number = |name: &str, radix, default| {
            let parsed = option(&[name]).map_or(Ok(default), |text| u32::from_str_radix(text, radix));
            parsed.ok().with_context(|| format!("the cache's {name} is no number"))
        };
        let target = option(&TARGET).filter(|target| !target.is_empty()).context("the cache has no target")?;
        let target = format!("/{}", normalize(config.resolve(target)).display());
        ensure!(target != "/", "a cache can't be mounted on /");
        let owner = format!("{}:{}", number("uid", 10, 0)?, number("gid", 10, 0)?);
        Ok(Self { id: option(&["id"]).unwrap_or(&target).into(), target, owner, mode: number("mode", 8, 0o755)? })
    }
}

/// Runs `work` with each cache at its target.
pub fn with_mounted(job: &Job, sandbox: &Sandbox, caches: &[Cache], work: &dyn Fn() -> Result<()>) -> Result<()> {
    let Some((cache, outer)) = caches.split_last() else { return work() };
    with_mounted(job, sandbox, outer, &|| {
        let files = sandbox.files().user("0");
        // One folder can't be in two places, so a step that names a cache twice gets two.
        let repeats = outer.iter().filter(|other| other.id == cache.id).count();
        let kept = format!("{CACHES_FOLDER}/{}", hashed_name("cache", &(&cache.id, &cache.owner, cache.mode, repeats)));
        let covered = format!("{CACHES_FOLDER}/covered-{}", outer.len());
        if job.find_file(files.stat(&kept))?.is_none() {
            job.call(files.make_folder(&kept, Some(cache.mode)))?;
            job.call(files.set_owner(&kept, &cache.owner))?;
        }
        let parent = Path::new(&cache.target).parent().unwrap_or(Path::new("/")).display().to_string();
        let made = make_folder(job, sandbox, &parent, "0")?;
        let covers = move_if_there(job, &files, &cache.target, &covered)?;
        job.call(files.rename(&kept, &cache.target))?;

        work()?;

        move_if_there(job, &files, &cache.target, &kept)?;
        if covers {
            make_folder(job, sandbox, &parent, "0")?;
            job.call(files.rename(&covered, &cache.target))?;
        }
        for folder in made {
            if job.find_file(files.list(&folder))?.is_some_and(|entries| entries.is_empty()) {
                job.call(files.remove(&folder))?;
            }
        }
        Ok(())
    })
}

fn move_if_there(job: &Job, files: &Files, from: &str, to: &str) -> Result<bool> {
    Ok(job.find_file(files.rename(from, to))?.is_some())
}

pub fn remove_all(job: &Job, sandbox: &Sandbox) -> Result<()> {
    job.find_file(sandbox.files().user("0").remove_all(CACHES_FOLDER)).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_is_known_by_its_target_unless_it_has_an_id_and_bad_options_are_named() {
        let parse = |mount| Cache::parse(mount, &ImageConfig { cwd: "/app".into(), ..ImageConfig::default() });
        let cache =
            |id: &str, owner: &str, mode| Cache { id: id.into(), target: "/app/c".into(), owner: owner.into(), mode };
        assert_eq!(parse("type=cache,target=./c/").unwrap(), cache("/app/c", "0:0", 0o755));
        assert_eq!(parse("dst=/app/c,id=x,uid=5,mode=0700,type=cache").unwrap(), cache("x", "5:0", 0o700));
        for (mount, words) in
            [("type=cache", "no target"), ("target=..", "on /"), ("target=c,gid=g", "gid is no number")]
        {
            assert!(parse(mount).unwrap_err().to_string().contains(words), "{mount}");
        }
    }
}
