//! Puts an x86-64 program into an initramfs, with what it needs to run.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

use crate::{cpio::Archive, tool};

pub(crate) const MAGIC: &[u8] = b"\x7fELF";
/// Where every x86-64 glibc program looks for its loader.
pub(crate) const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
const PT_INTERP: usize = 3;

struct Segment {
    kind: usize,
    end: usize,
}

fn number(bytes: &[u8], at: usize, size: usize) -> Option<usize> {
    Some(bytes.get(at..at.checked_add(size)?)?.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
}

fn segments(elf: &[u8]) -> Option<Vec<Segment>> {
    if !elf.starts_with(b"\x7fELF\x02\x01") || elf.len() < 64 {
        return None;
    }
    let (table, size, count) = (number(elf, 32, 8)?, number(elf, 54, 2)?, number(elf, 56, 2)?);
    (0..count)
        .map(|index| {
            let header = elf.get(table.checked_add(index * size)?..)?;
            let end = number(header, 8, 8)?.checked_add(number(header, 32, 8)?)?;
            (end <= elf.len()).then_some(Segment { kind: number(header, 0, 4)?, end })
        })
        .collect()
}

/// Drops all that a loader never reads: symbols, debugging data and the section table.
pub(crate) fn strip(mut elf: Vec<u8>) -> Result<Vec<u8>> {
    let end = segments(&elf).and_then(|all| all.iter().map(|segment| segment.end).max());
    elf.truncate(end.context("not a whole 64-bit ELF program")?.max(64));
    elf[40..48].fill(0);
    elf[60..64].fill(0);
    Ok(elf)
}

/// Whether the program needs a loader and shared libraries.
pub(crate) fn is_dynamic(elf: &[u8]) -> bool {
    segments(elf).is_some_and(|all| all.iter().any(|segment| segment.kind == PT_INTERP))
}

/// The libraries in what `ldd` prints, by name, without the loader.
pub(crate) fn libraries(listing: &[u8]) -> Result<Vec<(String, PathBuf)>> {
    let mut found = Vec::new();
    for (name, rest) in String::from_utf8_lossy(listing).lines().filter_map(|line| line.trim().split_once(" => ")) {
        let Some((path, _address)) = rest.rsplit_once(" (") else { bail!("the library {name} is missing") };
        if !name.starts_with('/') {
            found.push((name.to_owned(), path.into()));
        }
    }
    Ok(found)
}

/// Adds a program of this machine as `path`, with its libraries and loader.
pub fn add_program(archive: &mut Archive, path: &str, program: &Path) -> Result<()> {
    let read = |file: &Path| {
        fs::read(file).map_err(Into::into).and_then(strip).with_context(|| format!("can't use {}", file.display()))
    };
    let elf = read(program)?;
    if is_dynamic(&elf) {
        let mut ldd = tool::LDD.command()?;
        ldd.arg(program).env_remove("LD_PRELOAD");
        // With no ld.so.cache, Debian's and Ubuntu's loaders search the first folder, and others' the second.
        archive.symlink("/lib/x86_64-linux-gnu", "../lib64");
        for (name, file) in libraries(&tool::output(ldd)?)? {
            archive.file(&format!("/lib64/{name}"), 0o755, read(&file)?);
        }
        archive.file(LOADER, 0o755, read(Path::new(LOADER))?);
    }
    archive.file(path, 0o755, elf);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stripped_program_is_smaller_and_still_runs() {
        let whole = fs::read("/bin/echo").unwrap();
        let stripped = strip(whole.clone()).unwrap();
        assert!(stripped.len() < whole.len() && is_dynamic(&stripped));

        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("echo"), stripped).unwrap();
        let mut command = std::process::Command::new(LOADER);
        command.arg(folder.path().join("echo")).arg("alive");
        assert_eq!(tool::output(command).unwrap(), b"alive\n");
    }

    #[test]
    fn a_cut_program_is_refused() {
        let whole = fs::read("/bin/echo").unwrap();
        for length in [0, 4, 63, 64, 200, 5000] {
            assert!(strip(whole[..length].to_vec()).is_err(), "{length}");
        }
    }

    #[test]
    fn library_paths_may_hold_spaces_and_a_missing_one_is_named() {
        let listing = b"\tlinux-vdso.so.1 (0x1)\n\tlibc.so.6 => /my (old) libs/libc.so.6 (0x2)\n\t/lib64/ld.so (0x3)\n";
        assert_eq!(libraries(listing).unwrap(), [("libc.so.6".into(), "/my (old) libs/libc.so.6".into())]);
        assert!(libraries(b"\tlibz.so.1 => not found\n").unwrap_err().to_string().contains("libz.so.1"));
    }
}
