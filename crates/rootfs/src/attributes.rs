//! Extended attributes, which hold a file's capabilities.

use std::{fs::File, io, path::Path};

use rustix::{
    fs::{
        fgetxattr, fgetxattr_query, flistxattr, flistxattr_query, lgetxattr, lgetxattr_query, llistxattr,
        llistxattr_query,
    },
    io::{Errno, Result},
};

/// Names and values.
type Attributes = Vec<(Vec<u8>, Vec<u8>)>;

/// A link is not followed.
pub fn of_path(path: &Path) -> io::Result<Attributes> {
    read(fetch(llistxattr_query(path), |names| llistxattr(path, names)), |name| {
        fetch(lgetxattr_query(path, name), |value| lgetxattr(path, name, value))
    })
}

pub fn of_file(file: &File) -> io::Result<Attributes> {
    read(fetch(flistxattr_query(file), |names| flistxattr(file, names)), |name| {
        fetch(fgetxattr_query(file, name), |value| fgetxattr(file, name, value))
    })
}

fn read(names: Result<Vec<u8>>, value_of: impl Fn(&[u8]) -> Result<Vec<u8>>) -> io::Result<Attributes> {
    let names = match names {
        Err(Errno::OPNOTSUPP) => Vec::new(),
        names => names?,
    };
    let names = names.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    names.map(|name| Ok((name.to_vec(), value_of(name)?))).collect()
}

fn fetch(length: Result<usize>, fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length?];
    if !bytes.is_empty() {
        let length = fill(&mut bytes)?;
        bytes.truncate(length);
    }
    Ok(bytes)
}
