//! Gives a file error its kind and its path.

use std::{fmt, io, path::Path};

use crate::failure::{Reason, Result, os_failure};

#[derive(Debug)]
struct NotRegular;

impl fmt::Display for NotRegular {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("it is a pipe, socket or device")
    }
}

impl std::error::Error for NotRegular {}

pub fn require_regular(metadata: &std::fs::Metadata) -> io::Result<()> {
    if metadata.is_file() {
        Ok(())
    } else if metadata.is_dir() {
        Err(errno(libc::EISDIR))
    } else {
        Err(io::Error::other(NotRegular))
    }
}

pub fn errno(number: i32) -> io::Error {
    io::Error::from_raw_os_error(number)
}

pub fn abandoned() -> io::Error {
    errno(libc::ECANCELED)
}

pub trait PathContext<T> {
    /// Fails with "can't `verb` `path`".
    fn at(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> PathContext<T> for Result<T, E> {
    fn at(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            os_failure(reason(&error), format_args!("can't {verb} {path:?}"), error)
        })
    }
}

fn reason(error: &io::Error) -> Reason {
    use io::ErrorKind as Kind;
    match error.kind() {
        Kind::NotFound => Reason::FileNotFound,
        Kind::AlreadyExists => Reason::FileExists,
        Kind::IsADirectory => Reason::IsAFolder,
        Kind::NotADirectory => Reason::NotAFolder,
        Kind::DirectoryNotEmpty => Reason::FolderNotEmpty,
        Kind::PermissionDenied => Reason::FilePermission,
        Kind::StorageFull | Kind::QuotaExceeded => Reason::NoSpace,
        Kind::TooManyLinks => Reason::LimitReached,
        Kind::InvalidData => Reason::InvalidArgument,
        _ if error.get_ref().is_some_and(|inner| inner.is::<NotRegular>()) => Reason::NotARegularFile,
        _ => Reason::FileError,
    }
}
