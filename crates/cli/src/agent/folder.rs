//! The user's folder: what goes to the agent, and the patch that comes back.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, BufWriter, Read},
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::MetadataExt,
    },
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use sandtree_agent::ARCHIVE_BYTES;
use sandtree_client::LocalFolder;
use sandtree_files::{
    archive,
    rules::{self, MAX_RULES_BYTES, Rules},
};
use tempfile::{NamedTempFile, TempDir, TempPath};

use crate::{print, sync};

/// All but what git ignores and Sandtree's home, which holds the token.
pub fn pack(folder: &Path, home: &Path, file: NamedTempFile) -> Result<TempPath> {
    ensure!(folder.is_dir(), "{} is not a folder", folder.display());
    let (mut tar, mut bytes) = (tar::Builder::new(BufWriter::new(file.as_file())), 0);
    let (root, home) = (folder.canonicalize()?, home.canonicalize()?);
    ensure!(root != home, "{} holds Sandtree's own state", folder.display());
    let rules = Rules::open(&root)?;
    sync::note_if_all_is_ignored(&rules, &root);
    // The rules of each folder from the root down to the present entry.
    let mut levels = vec![rules];
    archive::append_folder(&mut tar, folder, |path, metadata| {
        let (depth, name) = (path.iter().count(), path.file_name().unwrap_or_default());
        levels.truncate(depth);
        if levels[depth - 1].ignore(name, metadata.is_dir()) || root.join(path) == home {
            return Ok(false);
        }
        bytes += metadata.len() + 512;
        ensure!(bytes <= ARCHIVE_BYTES, "{} holds over 1 GiB; name what is not needed in .gitignore", folder.display());
        if metadata.is_dir() {
            levels.push(levels[depth - 1].descend(name.as_ref())?);
        }
        Ok(true)
    })?;
    tar.into_inner()?.into_inner().map_err(|error| error.into_error())?;
    Ok(file.into_temp_path())
}

pub fn require_git() -> Result<()> {
    Command::new("git").arg("--version").output().map(drop).context("--apply needs git")
}

/// All of it or none, but for the changes that could make git ignore less: the next run would send what they uncover.
/// Nor does it write what git ignores, such as build output that the sandbox lacked the rules for. Git lets no patch
/// reach outside the folder.
pub fn apply(folder: &Path, patch: &Path) -> Result<()> {
    let counts = git_apply(folder, patch, ["--numstat".into(), "-z".into()])?;
    let paths = counts.split(|&byte| byte == 0).filter_map(|line| line.splitn(3, |&byte| byte == b'\t').nth(2));
    let paths: BTreeSet<_> = paths.map(|path| Path::new(OsStr::from_bytes(path))).collect();
    let rules = Rules::open(&folder.canonicalize()?)?;
    let (refused, ignored) = (refused(folder, patch, &paths, &rules)?, ignored(&paths, &rules)?);
    let below = ignored.iter().map(|path| exclude(path, "/*"));
    git_apply(folder, patch, refused.iter().chain(&ignored).map(|path| exclude(path, "")).chain(below))?;
    print::note(format_args!("The patch was applied to {}.", folder.display()));
    for path in refused {
        print::note(format_args!("Its change to {} was left out, as it could make git ignore less.", path.display()));
    }
    for path in ignored {
        print::note(format_args!("{} was left out, as git ignores it here.", path.display()));
    }
    Ok(())
}

/// For each of `paths` that git ignores, the outermost ignored folder around it, or else itself.
fn ignored(paths: &BTreeSet<&Path>, top: &Rules) -> Result<BTreeSet<PathBuf>> {
    let mut ignored = BTreeSet::new();
    for path in paths {
        let (mut rules, mut part) = (top.clone(), PathBuf::new());
        for name in *path {
            part.push(name);
            if rules.ignore(name, part != *path) {
                ignored.insert(part);
                break;
            }
            rules = rules.descend(name.as_ref())?;
        }
    }
    Ok(ignored)
}

fn refused(folder: &Path, patch: &Path, paths: &BTreeSet<&Path>, rules: &Rules) -> Result<Vec<PathBuf>> {
    let (mut refused, others): (Vec<&Path>, Vec<&Path>) = paths.iter().partition(|path| rules.depend_on(path));
    let gitignores: Vec<_> = others.into_iter().filter(|path| rules::is_gitignore(path)).collect();
    if !gitignores.is_empty() {
        let trial = patched_copy(folder, patch, paths)?;
        for path in gitignores {
            let (inner, mut text) = (path.parent().unwrap_or(path), Vec::new());
            if let Ok(new) = LocalFolder::open(trial.path())?.open_file(path) {
                new.take(MAX_RULES_BYTES + 1).read_to_end(&mut text)?;
            }
            let folder_goes = !trial.path().join(inner).exists() && contains_only(folder, inner, paths);
            if !folder_goes && !rules.descend(inner)?.allow(&text) {
                refused.push(path);
            }
        }
    }
    Ok(refused.into_iter().map(Path::to_owned).collect())
}

/// A temporary folder with what the patch would make of the paths that it names.
fn patched_copy(folder: &Path, patch: &Path, paths: &BTreeSet<&Path>) -> Result<TempDir> {
    let trial = tempfile::tempdir()?;
    let (from, to) = (LocalFolder::open(folder)?, LocalFolder::open(trial.path())?);
    for path in paths {
        if let Ok(target) = fs::read_link(folder.join(path)) {
            to.symlink(&target, path)?;
        } else if let Ok(mut old) = from.open_file(path) {
            let copy = to.begin_file(path)?;
            io::copy(&mut old, &mut copy.file())?;
            copy.persist(old.metadata()?.mode())?;
        }
    }
    git_apply(trial.path(), patch, [])?;
    Ok(trial)
}

/// Whether each file below `inner` is among `paths`, as when a patch removes a folder that holds nothing ignored.
fn contains_only(folder: &Path, inner: &Path, paths: &BTreeSet<&Path>) -> bool {
    let holds = |entry: fs::DirEntry| {
        let path = inner.join(entry.file_name());
        paths.contains(path.as_path())
            || entry.file_type().is_ok_and(|kind| kind.is_dir()) && contains_only(folder, &path, paths)
    };
    fs::read_dir(folder.join(inner)).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(holds)))
}

/// The option that makes `git apply` pass over this path, with the pattern `ending` after it.
fn exclude(path: &Path, ending: &str) -> OsString {
    let escaped = path.as_os_str().as_bytes().iter().flat_map(|&byte| [b'\\', byte]);
    OsString::from_vec("--exclude=".bytes().chain(escaped).chain(ending.bytes()).collect())
}

fn git_apply(folder: &Path, patch: &Path, options: impl IntoIterator<Item = OsString>) -> Result<Vec<u8>> {
    // Inside a repository, git would take the paths from its top, and pass over them in silence.
    let mut git = Command::new("git");
    git.args(["apply", "--whitespace=nowarn"]).args(options).arg("-").env("GIT_DIR", "/dev/null").current_dir(folder);
    let applied = git.stdin(File::open(patch)?).output()?;
    let said = String::from_utf8_lossy(&applied.stderr);
    ensure!(applied.status.success(), "the patch was not applied, and the folder is as it was: {}", said.trim());
    Ok(applied.stdout)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sh(folder: &Path, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    #[test]
    fn what_git_ignores_is_not_sent_and_what_it_tracks_is() {
        let top = tempfile::tempdir().unwrap();
        let script = r"git init -q; mkdir -p app/out; printf '.env\nout/\n' > .gitignore; echo key > .git/info/exclude
            cd app; mkdir home; touch home/token .env key main out/built out/tracked; git add -f out/tracked";
        sh(top.path(), script);
        let archive =
            pack(&top.path().join("app"), &top.path().join("app/home"), NamedTempFile::new().unwrap()).unwrap();
        assert_eq!(sh(top.path(), &format!("tar tf {} | sort | xargs", archive.display())), "main out out/tracked");
    }

    #[test]
    fn a_patch_writes_nothing_that_rules_from_outside_the_folder_ignore() {
        let top = tempfile::tempdir().unwrap();
        let script = r"mkdir -p work/app/dist made; cd work; git init -q; printf 'dist/\n*.log\n' > .gitignore
            echo old > app/dist/a; cd ../made; git init -q; mkdir -p dist/in; echo new | tee dist/a dist/in/b c.log main
            git add -N .; git diff > ../patch";
        sh(top.path(), script);
        apply(&top.path().join("work/app"), &top.path().join("patch")).unwrap();
        assert_eq!(sh(top.path(), "cd work/app; grep -r '' . | sort | xargs"), "./dist/a:old ./main:new");
    }

    #[test]
    fn a_patch_may_make_git_ignore_more_and_never_less() {
        let top = tempfile::tempdir().unwrap();
        let script = r"mkdir work; cd work; git init -q
            for folder in . more gone stays 'é[1]'; do mkdir -p $folder; echo .env > $folder/.gitignore; done
            touch gone/file; git add .; cp -r . ../copy; touch stays/.env; cd ../copy
            : > .gitignore; echo dist >> more/.gitignore; rm -r gone stays; ln -sf x 'é[1]/.gitignore'
            mkdir new; echo '!.env' > new/.gitignore; echo 1 > new/file; git add -N new; git diff > ../patch";
        sh(top.path(), script);
        apply(&top.path().join("work"), &top.path().join("patch")).unwrap();
        assert_eq!(
            sh(top.path(), "cd work; grep -r --exclude-dir=.git '' . | cut -c3- | LC_ALL=C sort | xargs"),
            ".gitignore:.env more/.gitignore:.env more/.gitignore:dist new/file:1 stays/.gitignore:.env \
             é[1]/.gitignore:.env"
        );
    }
}
