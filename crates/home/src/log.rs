//! Logs that can't fill the disk.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    thread::{self, JoinHandle},
};

/// A log grows to this size, then becomes `NAME.log.1` in place of the one before.
const MAX_BYTES: u64 = 8 << 20;
const SHOWN_LINES: usize = 15;

/// Appends all that `source` gives to `file`, on a thread that ends with it.
pub fn copy_in_background(mut source: impl Read + Send + 'static, file: PathBuf) -> JoinHandle<()> {
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        loop {
            match source.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => return,
                // On a full disk lines are lost, but their writer must not block or die.
                Ok(length) => drop(append(&file, &buffer[..length], MAX_BYTES)),
            }
        }
    })
}

pub fn rotate(file: &Path) -> io::Result<()> {
    fs::rename(file, file.with_extension("log.1"))
}

fn append(file: &Path, bytes: &[u8], max_bytes: u64) -> io::Result<()> {
    if fs::metadata(file).is_ok_and(|metadata| metadata.len() + bytes.len() as u64 > max_bytes) {
        rotate(file)?;
    }
    File::options().create(true).append(true).open(file)?.write_all(bytes)
}

/// The last lines, without control characters; empty if there are none.
pub fn tail(file: &Path) -> String {
    let mut bytes = Vec::new();
    let _ = File::open(file).and_then(|mut file| {
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(4096)))?;
        file.read_to_end(&mut bytes)
    });
    let text = String::from_utf8_lossy(&bytes).replace(|c: char| c.is_control() && c != '\n', "");
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_keeps_its_newest_lines_in_two_bounded_files() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("daemon.log");
        for number in 100..200 {
            append(&file, format!("{number}\n").as_bytes(), 12).unwrap();
        }
        assert_eq!(fs::read_to_string(folder.path().join("daemon.log.1")).unwrap(), "196\n197\n198\n");
        assert_eq!(tail(&file), "199");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }
}
