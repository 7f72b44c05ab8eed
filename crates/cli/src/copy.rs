//! `sandtree cp`.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, DirBuilder, Permissions},
    io::{self, Seek},
    os::{
        fd::AsFd,
        unix::{
            ffi::OsStrExt,
            fs::{DirBuilderExt, PermissionsExt},
        },
    },
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use futures::TryStreamExt;
use sandtree_client::{Client, Files, ReadOptions, WriteOptions, proto::FileKind};

use crate::{
    args::{self, ReadablePath, SandboxPath},
    files::find,
    print,
};

#[derive(clap::Args)]
#[command(after_help = "One side is ID:PATH, and the other is a local path, or - for standard input or output.\n\
                        SRC can also be SNAPSHOT:PATH.\n\
                        Folders are copied as `cp -r` copies them: end SRC with /. to copy only what is in it.")]
pub struct Args {
    #[arg(value_name = "SRC")]
    source: OsString,
    #[arg(value_name = "DST")]
    destination: OsString,
    /// Act as this user in the sandbox [default: the template's]
    #[arg(short, long, value_name = "U")]
    user: Option<String>,
}

pub async fn run(client: &Client, Args { source, destination, user }: Args) -> Result<ExitCode> {
    match direction(&source, &destination)? {
        Direction::In(to) => {
            let files = client.sandbox(to.sandbox).files().user(user.unwrap_or_default());
            if source == "-" {
                files
                    .expecting_bytes(stdin_bytes().unwrap_or(0))
                    .write_from(&to.path, tokio::io::stdin(), WriteOptions::default())
                    .await?;
            } else {
                upload(&files, Path::new(&source), Path::new(&to.path)).await?;
            }
        }
        Direction::Out(from) => {
            let (files, path) = from.open(client, user);
            if destination == "-" {
                let mut chunks = files.read_stream(&path, ReadOptions::default()).await?;
                while let Some(chunk) = chunks.try_next().await? {
                    print::stdout(chunk).await?;
                }
            } else {
                download(&files, &path, Path::new(&destination)).await?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// How much standard input has left, if it is a file.
fn stdin_bytes() -> Option<u64> {
    let mut file = fs::File::from(io::stdin().as_fd().try_clone_to_owned().ok()?);
    file.metadata().ok()?.len().checked_sub(file.stream_position().ok()?)
}

#[derive(Debug, PartialEq)]
enum Direction {
    In(SandboxPath),
    Out(ReadablePath),
}

/// An id before the colon always makes a side remote. A snapshot's name does so only where the copy would otherwise
/// have two local sides, so `12:30.log` can still be copied in and out.
fn direction(source: &OsStr, destination: &OsStr) -> Result<Direction> {
    let parse = |text: &OsStr| args::readable(text.to_str()?).ok();
    let by_id =
        |side: &ReadablePath| !matches!(side, ReadablePath::Snapshot { snapshot, .. } if !snapshot.starts_with("sn-"));
    match (parse(source), parse(destination).filter(by_id)) {
        (Some(from), None) => Ok(Direction::Out(from)),
        (Some(from), Some(_)) if by_id(&from) => {
            bail!("one side must be local; write a local name that starts with sb- or sn- as ./NAME")
        }
        (_, Some(ReadablePath::Sandbox(to))) => Ok(Direction::In(to)),
        (_, Some(ReadablePath::Snapshot { .. })) => bail!("a snapshot can't be changed; copy into a sandbox"),
        (None, None) => bail!("one side must be ID:PATH, where the id starts with sb-, or SRC must be SNAPSHOT:PATH"),
    }
}

/// Where the copy of `source` goes. Its name comes from what the user typed, never from the guest.
fn target(source: &Path, source_is_folder: bool, destination: &Path, destination_is_folder: bool) -> Result<PathBuf> {
    // `Path` hides a last `.` or slash, and here they carry meaning.
    let mut names = source.as_os_str().as_bytes().rsplit(|byte| *byte == b'/');
    let name = names.find(|name| !name.is_empty()).filter(|name| !matches!(*name, b"." | b".."));
    ensure!(source_is_folder || !names_a_folder(source), "{} is not a folder", source.display());
    if destination_is_folder {
        return Ok(name.map_or(destination.into(), |name| destination.join(OsStr::from_bytes(name))));
    }
    ensure!(source_is_folder || !names_a_folder(destination), "there is no folder {}", destination.display());
    Ok(destination.components().collect())
}

fn names_a_folder(path: &Path) -> bool {
    matches!(path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').next(), Some(b"" | b"." | b".."))
}

fn utf8(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("the name {} is not UTF-8", path.display()))
}

async fn upload(files: &Files, source: &Path, destination: &Path) -> Result<()> {
    let metadata = fs::metadata(source).with_context(|| format!("can't read {}", source.display()))?;
    ensure!(metadata.is_dir() || metadata.is_file(), "{} is neither a file nor a folder", source.display());
    let found = find(files, utf8(destination)?).await?;
    let into_folder = found.as_ref().is_some_and(|found| found.kind() == FileKind::Folder);
    let target = target(source, metadata.is_dir(), destination, into_folder)?;
    let target = utf8(&target)?;
    if metadata.is_file() {
        return Ok(files.upload_file(source, target).await.map(drop)?);
    }
    let found = if into_folder { find(files, target).await? } else { found };
    if let Some(found) = found {
        ensure!(found.kind() == FileKind::Folder, "can't replace the file {target} with a folder");
        return Ok(files.upload_folder(source, target).await?);
    }
    // It must take files first, and be no more open meanwhile than it will be.
    let mode = metadata.permissions().mode() & 0o777;
    let made = files.make_folder(target, Some(mode | 0o700)).await?;
    if let Err(error) = files.upload_folder(source, target).await {
        // It goes only if nothing was copied into it.
        let _ = files.remove(target).await;
        return Err(error.into());
    }
    if made.mode & 0o777 != mode {
        files.set_mode(target, mode).await?;
    }
    Ok(())
}

async fn download(files: &Files, source: &str, destination: &Path) -> Result<()> {
    let info = files.stat_target(source).await?;
    let is_folder = info.kind() == FileKind::Folder;
    let target = target(Path::new(source), is_folder, destination, destination.is_dir())?;
    let shown = target.display();
    // A link here may be one that an earlier download brought, so only a folder that the user named is followed.
    let found = match fs::symlink_metadata(&target) {
        _ if is_folder && target == destination && destination.is_dir() => Some(fs::metadata(&target)?),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        found => Some(found.with_context(|| format!("can't write {shown}"))?),
    };
    match (is_folder, found) {
        (_, Some(found)) if found.is_symlink() => bail!("{shown} is a link; remove it, or name what it points to"),
        (false, Some(found)) if found.is_dir() => bail!("can't replace the folder {shown} with a file"),
        (false, _) => drop(files.download_file(source, &target).await?),
        (true, Some(found)) if found.is_dir() => files.download_folder(source, &target).await?,
        (true, Some(_)) => bail!("can't replace the file {shown} with a folder"),
        (true, None) => {
            DirBuilder::new().mode(0o700).create(&target).with_context(|| format!("can't make {shown}"))?;
            if let Err(error) = files.download_folder(source, &target).await {
                // It goes only if nothing was copied into it.
                let _ = fs::remove_dir(&target);
                return Err(error.into());
            }
            fs::set_permissions(&target, Permissions::from_mode(info.mode & 0o777))
                .with_context(|| format!("can't set the mode of {shown}"))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copied_to(source: &str, is_folder: bool, destination: &str, into_folder: bool) -> Option<String> {
        let target = target(Path::new(source), is_folder, Path::new(destination), into_folder).ok()?;
        Some(target.to_str()?.to_owned())
    }

    #[test]
    fn a_name_with_a_colon_is_a_snapshot_only_if_no_side_has_an_id() {
        let direction = |source: &str, destination: &str| direction(source.as_ref(), destination.as_ref()).ok();
        let out = |from| Some(Direction::Out(args::readable(from).unwrap()));
        assert_eq!(direction("built:app", "."), out("built:app"));
        assert_eq!(direction("sn-1:app", "12:30.log"), out("sn-1:app"));
        assert_eq!(direction("sb-1:app", "12:30.log"), out("sb-1:app"));
        assert_eq!(direction("12:30.log", "sb-1:"), Some(Direction::In(args::remote("sb-1:").unwrap())));
        for (source, destination) in [("sn-1:a", "sb-1:"), ("sb-1:a", "sb-2:"), ("a", "sn-1:"), ("a", "built:b")] {
            assert_eq!(direction(source, destination), None, "{source} {destination}");
        }
    }

    #[test]
    fn a_copy_goes_inside_a_folder_that_exists() {
        assert_eq!(copied_to("a/f", false, "d", true).unwrap(), "d/f");
        assert_eq!(copied_to("a/src", true, "d/", true).unwrap(), "d/src");
        assert_eq!(copied_to("a/src//", true, "d", true).unwrap(), "d/src");
    }

    #[test]
    fn a_source_with_no_name_of_its_own_copies_its_contents() {
        for source in ["src/.", "src/./", ".", "..", "a/..", "/"] {
            assert_eq!(copied_to(source, true, "d", true).unwrap(), "d", "{source}");
        }
    }

    #[test]
    fn a_new_name_becomes_the_copy() {
        assert_eq!(copied_to("f", false, "d/g", false).unwrap(), "d/g");
        assert_eq!(copied_to("src", true, "new/", false).unwrap(), "new");
        assert_eq!(copied_to("src/.", true, "new/.", false).unwrap(), "new");
    }

    #[test]
    fn a_file_is_never_taken_for_a_folder() {
        assert_eq!(copied_to("f", false, "missing/", false), None);
        assert_eq!(copied_to("f", false, "missing/.", false), None);
        assert_eq!(copied_to("f/.", false, "d", true), None);
    }
}
