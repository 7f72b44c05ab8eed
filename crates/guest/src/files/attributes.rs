//! Extended attributes, which hold a file's capabilities.

use std::{fs::File, io, path::Path};

use rustix::io::{Errno, Result};

/// Names and values.
type Attributes = Vec<(Vec<u8>, Vec<u8>)>;

/// A link is not followed.
pub fn of_path(path: &Path) -> io::Result<Attributes> {
    read(|names| rustix::fs::llistxattr(path, names), |name, value| rustix::fs::lgetxattr(path, name, value))
}

pub fn of_file(file: &File) -> io::Result<Attributes> {
    read(|names| rustix::fs::flistxattr(file, names), |name, value| rustix::fs::fgetxattr(file, name, value))
}

fn read(
    list: impl Fn(&mut [u8]) -> Result<usize>,
    get: impl Fn(&[u8], &mut [u8]) -> Result<usize>,
) -> io::Result<Attributes> {
    let names = match fetch(list) {
        Err(Errno::OPNOTSUPP) => Vec::new(),
        names => names?,
    };
    let names = names.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    names.map(|name| Ok((name.to_vec(), fetch(|value| get(name, value))?))).collect()
}

/// Given an empty buffer, each of these calls says how large a one it needs.
fn fetch(call: impl Fn(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; call(&mut [])?];
    if !bytes.is_empty() {
        let length = call(&mut bytes)?;
        bytes.truncate(length);
    }
    Ok(bytes)
}
