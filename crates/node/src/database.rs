//! The small SQLite databases beside the store: tenants, tokens, secrets and the audit log.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use sandtree_common::{Result, ensure};

/// Opens or makes one that only its owner can read. `schema` is format 1, the only one so far. Blocks.
pub fn open(path: &Path, pragmas: &str, schema: &str) -> Result<rusqlite::Connection> {
    let open = || {
        // SQLite gives its other files the same mode.
        File::options().append(true).create(true).mode(0o600).open(path)?;
        let db = rusqlite::Connection::open(path)?;
        let found: u32 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
        ensure!(found <= 1, Incompatible, "it has format {found}, from a newer Sandtree");
        db.execute_batch(pragmas)?;
        if found == 0 {
            db.execute_batch(&format!("BEGIN; {schema} PRAGMA user_version = 1; COMMIT"))?;
        }
        Ok(db)
    };
    open().map_err(|error| error.context(format!("could not open {}", path.display())))
}

/// Rebuilds the file and empties its log. `secure_delete` misses the copies that SQLite leaves when it moves rows.
pub fn wipe_deleted_rows(db: &rusqlite::Connection) -> rusqlite::Result<()> {
    db.execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
}

/// A time as these databases hold it: in milliseconds since 1970.
pub fn to_millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis().try_into().unwrap_or(i64::MAX)
}

pub fn from_millis(millis: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis.try_into().unwrap_or(0))
}

/// Makes a file that only its owner can read, whole or not at all. Blocks.
pub fn create_key_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(bytes).and_then(|()| file.sync_all())?;
    std::fs::rename(draft, path)?;
    // Its folder may be new too.
    path.ancestors().skip(1).take(2).try_for_each(|folder| File::open(folder)?.sync_all())
}
