//! The limits on a root file system that `up` imports.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::{fs::File, io::Write};

use sandtree_image::{Cache, Quiet, import};
use tar::{Builder, Header};

const MOST: u64 = 64 << 30;

/// The error for a file that starts with `bytes`, and is at least `length` long.
fn refusal(bytes: &[u8], length: u64) -> String {
    let folder = tempfile::tempdir().unwrap();
    let mut file = File::create(folder.path().join("input")).unwrap();
    file.write_all(bytes).unwrap();
    file.set_len(length.max(bytes.len() as u64)).unwrap();
    format!("{:#}", import(&Cache::at(folder.path().join("cache")), &folder.path().join("input"), &Quiet).unwrap_err())
}

fn header(size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_path("file").unwrap();
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header.set_size(size);
    header.set_cksum();
    header
}

#[test]
fn a_root_file_system_past_its_limits_is_refused() {
    let mut annotated = Builder::new(Vec::new());
    annotated.append_pax_extensions([("comment", &vec![b'x'; 1 << 20][..])]).unwrap();
    annotated.append(&header(0), &[][..]).unwrap();
    for (error, words) in [
        (refusal(b"", MOST + 1), "larger than 64 GiB"),
        (refusal(header(MOST + 1).as_bytes(), 4096), "holds more than 64 GiB"),
        (refusal(&annotated.into_inner().unwrap(), 0), "over 1 MiB of headers"),
    ] {
        assert!(error.contains(words), "{error}");
    }
}
