//! Turns a guest's tar archive into a zip that is safe to unpack.

use std::{
    collections::HashMap,
    io::{self, Read, Seek, Write},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use sandtree_client::{Bytes, Stream};
use tar::EntryType;
use tokio_util::io::{StreamReader, SyncIoBridge};
use zip::{ZipWriter, write::SimpleFileOptions};

use crate::{
    job_files,
    limits::{ZIP_BYTES, ZIP_ENTRIES},
};

const TOO_LARGE: &str = "it has over 500,000 entries or 2 GiB";

pub async fn write(tar: Stream<Bytes>, file: PathBuf) -> Result<()> {
    let tar = SyncIoBridge::new(StreamReader::new(tar.map_err(io::Error::other)));
    tokio::task::spawn_blocking(move || job_files::write_with(&file, |zip| convert(tar, zip, ZIP_BYTES, ZIP_ENTRIES)))
        .await?
}

/// None for a path that could lead out of the folder, on any system.
fn safe_name(path: &Path) -> Option<String> {
    let parts = path.components().filter(|part| *part != Component::CurDir).map(|part| match part {
        Component::Normal(name) => Some(name.to_string_lossy()).filter(|name| !name.contains('\\')),
        _ => None,
    });
    Some(parts.collect::<Option<Vec<_>>>()?.join("/")).filter(|name| !name.is_empty())
}

/// Whether it climbs no higher than the folder, and only before it descends, where another link could mislead it.
fn stays_inside(link: &str, target: &Path) -> bool {
    let climbs = target.components().take_while(|part| *part == Component::ParentDir).count();
    climbs <= link.matches('/').count() && safe_name(&target.components().skip(climbs).collect::<PathBuf>()).is_some()
}

fn convert(tar: impl Read, output: impl Read + Write + Seek, mut bytes_left: u64, max_entries: usize) -> Result<()> {
    let (mut tar, mut zip) = (tar::Archive::new(tar), ZipWriter::new(output));
    let mut sizes = HashMap::<String, u64>::new();
    for (count, entry) in tar.entries()?.enumerate() {
        let mut entry = entry?;
        ensure!(count < max_entries && entry.size() <= bytes_left, TOO_LARGE);
        bytes_left -= entry.size();
        let Some(name) = safe_name(&entry.path()?) else { continue };
        let options = SimpleFileOptions::default().unix_permissions(entry.header().mode()? & 0o777);
        match (entry.header().entry_type(), entry.link_name()?.map(|target| target.into_owned())) {
            (EntryType::Directory, _) => zip.add_directory(name, options)?,
            (EntryType::Symlink, Some(target)) if stays_inside(&name, &target) => {
                zip.add_symlink(name, target.to_string_lossy(), options)?
            }
            // A zip has no hard links.
            (EntryType::Link, Some(first)) => {
                let Some((first, &size)) = safe_name(&first).and_then(|first| sizes.get_key_value(&first)) else {
                    continue;
                };
                bytes_left = bytes_left.checked_sub(size).context(TOO_LARGE)?;
                zip.deep_copy_file(first, &name)?;
            }
            (EntryType::Regular, _) => {
                sizes.insert(name.clone(), entry.size());
                zip.start_file(name, options)?;
                io::copy(&mut entry, &mut zip)?;
            }
            _ => {}
        }
    }
    Ok(zip.finish()?.flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hard_link_becomes_a_copy_and_counts_towards_the_size() {
        let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_mode(0o644);
        header.set_size(4);
        tar.append_data(&mut header, "first", &b"data"[..]).unwrap();
        header.set_size(0);
        header.set_entry_type(EntryType::Link);
        tar.append_link(&mut header, "second", "first").unwrap();
        let (tar, mut output) = (tar.into_inner().unwrap(), io::Cursor::new(Vec::new()));
        convert(&tar[..], &mut output, 8, 2).unwrap();
        let mut zip = zip::ZipArchive::new(output).unwrap();
        assert_eq!(io::read_to_string(zip.by_name("second").unwrap()).unwrap(), "data");
        assert!(convert(&tar[..], io::Cursor::new(Vec::new()), 7, 2).is_err());
    }

    #[test]
    fn nothing_in_a_zip_leads_out_of_its_folder_and_its_size_is_limited() {
        let mut tar = tar::Builder::new(Vec::new());
        let files = ["./a/b", "../out", "/etc/x", "a\\..\\..\\c"].map(|name| (name, ""));
        let links = [("a/near", "../a/b"), ("a/far", "../../b"), ("a/root", "/etc"), ("a/bent", "near/../../b")];
        for (name, target) in files.into_iter().chain(links) {
            let (mut header, data) = (tar::Header::new_old(), if target.is_empty() { &b"data"[..] } else { b"" });
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(if target.is_empty() { EntryType::Regular } else { EntryType::Symlink });
            header.set_mode(0o4755);
            header.set_size(data.len() as u64);
            header.set_cksum();
            tar.append(&header, data).unwrap();
        }
        let (tar, mut output) = (tar.into_inner().unwrap(), io::Cursor::new(Vec::new()));
        convert(&tar[..], &mut output, 16, 8).unwrap();
        let mut zip = zip::ZipArchive::new(output).unwrap();
        assert_eq!((zip.len(), zip.by_name("a/near").unwrap().is_symlink()), (2, true));
        assert_eq!(zip.by_name("a/b").unwrap().unix_mode(), Some(0o100_755));
        for (bytes, entries) in [(15, 8), (16, 7)] {
            assert!(convert(&tar[..], io::Cursor::new(Vec::new()), bytes, entries).is_err());
        }
    }
}
