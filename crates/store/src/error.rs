use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no {kind} {key}")]
    NotFound { kind: &'static str, key: String },
    #[error("the name {0} is taken")]
    NameTaken(String),
    #[error("not enough space: {0}")]
    NoSpace(String),
    #[error("the export holds more than the {} MiB that are left of the tenant's quota", room_bytes >> 20)]
    OverQuota { room_bytes: u64 },
    /// Stored or imported bytes are not those that were written.
    #[error("damaged data: {0}")]
    Damaged(String),
    #[error("{what} has format {found}, but this Sandtree reads only up to {known}; upgrade Sandtree")]
    NewerFormat { what: String, found: u32, known: u32 },
    #[error("{0}")]
    Invalid(String),
    #[error("another process is using {}", .0.display())]
    InUse(PathBuf),
    #[error("could not {doing}")]
    Io { doing: String, source: io::Error },
    #[error("the catalog failed")]
    Catalog(#[source] rusqlite::Error),
}

impl Error {
    pub(crate) fn not_found(kind: &'static str, key: impl ToString) -> Self {
        Self::NotFound { kind, key: key.to_string() }
    }

    pub(crate) fn io(doing: String, source: io::Error) -> Self {
        match source.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Self::NoSpace(format!("could not {doing}: {source}"))
            }
            _ => Self::Io { doing, source },
        }
    }

    /// For files that the catalog vouches for: one that is missing, short or unreadable is damage.
    pub(crate) fn in_stored_file(self) -> Self {
        match self {
            Self::Io { doing, source }
                if matches!(source.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof)
                    || source.raw_os_error() == Some(libc::EIO) =>
            {
                Self::Damaged(format!("could not {doing}: {source}"))
            }
            other => other,
        }
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::ErrorCode::{DatabaseCorrupt, DiskFull, NotADatabase};
        match error.sqlite_error_code() {
            Some(DiskFull) => Self::NoSpace("could not write the catalog".into()),
            Some(DatabaseCorrupt | NotADatabase) => Self::Damaged(format!("the catalog: {error}")),
            _ => Self::Catalog(error),
        }
    }
}

/// Names the step that failed.
pub(crate) trait Context<T> {
    fn doing(self, what: &str) -> Result<T>;
    fn at(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|error| Error::io(what.into(), error.into()))
    }

    fn at(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|error| Error::io(format!("{verb} {}", path.display()), error.into()))
    }
}
