//! The SQLite catalog: its schema, its connections and their transactions.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use rusqlite::types::FromSql;
use rusqlite::{Connection, OpenFlags, OptionalExtension, Params, Row};

use crate::durable::{self, Durability, Step};
use crate::{Error, Result};

const VERSION: u32 = 2;
/// "SNDT".
const APPLICATION_ID: u32 = 0x534e_4454;
/// Free pages in the catalog, from which it is shrunk.
const MIN_FREE_PAGES: i64 = 64;

/// The key under which a template holds its base among its roots.
pub(crate) const BASE_KEY: &str = "";

pub(crate) struct Catalog {
    path: PathBuf,
    /// Readers have their own connection, so that they don't wait for a writer's fsync.
    reader: Mutex<Connection>,
    writer: Mutex<Writer>,
}

struct Writer {
    db: Connection,
    mode: Durability,
    /// Whether a lazy transaction may not be durable yet.
    unsynced: bool,
}

impl Catalog {
    /// `recount` sets every disk's charge, in the transaction that upgrades a catalog of format 1.
    pub fn open(path: &Path, recount: impl FnOnce(&Connection) -> Result<()>) -> Result<Self> {
        let writer = connect(path)?;
        let found: u32 = writer.query_row("PRAGMA user_version", [], |row| row.get(0))?;
        if found > VERSION {
            return Err(Error::NewerFormat { what: format!("the catalog {}", path.display()), found, known: VERSION });
        }
        if found == 0 {
            writer.execute_batch("PRAGMA auto_vacuum = INCREMENTAL")?;
        }
        writer.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;
             PRAGMA journal_size_limit = 8388608",
        )?;
        if found == 0 {
            let schema = include_str!("schema.sql");
            writer.execute_batch(&format!(
                "BEGIN; {schema} PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}; COMMIT"
            ))?;
        }
        if found == 1 {
            transaction(&writer, |db| {
                db.execute_batch(
                    "DROP TRIGGER child_inherits; DROP TRIGGER sibling_inherits; PRAGMA user_version = 2",
                )?;
                recount(db)
            })?;
        }
        Ok(Self {
            path: path.into(),
            reader: Mutex::new(connect(path)?),
            writer: Mutex::new(Writer { db: writer, mode: Durability::Synced, unsynced: true }),
        })
    }

    /// Runs `body` on one consistent view.
    pub fn read<T>(&self, body: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        transaction(&self.reader.lock(), body)
    }

    /// Runs `body` as one transaction. Writers take turns.
    pub fn write<T>(&self, durability: Durability, body: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let Writer { db, mode, unsynced } = &mut *self.writer.lock();
        if *mode != durability {
            db.execute_batch(match durability {
                Durability::Synced => "PRAGMA synchronous = FULL",
                Durability::Lazy => "PRAGMA synchronous = NORMAL",
            })?;
            *mode = durability;
        }
        let before = db.total_changes();
        let value = transaction(db, |db| {
            // SQLite syncs only a transaction that changes a page, and `body` may write what is there already.
            if *unsynced && durability == Durability::Synced {
                db.run("UPDATE counters SET value = value + 1 WHERE name = 'syncs'", [])?;
            }
            body(db)
        })?;
        if db.total_changes() != before {
            *unsynced = durability == Durability::Lazy;
            durable::passed(Step::Committed(durability));
        }
        Ok(value)
    }

    /// Makes all earlier writes durable, those of an earlier process too.
    pub fn sync(&self) -> Result<()> {
        self.write(Durability::Synced, |_| Ok(()))
    }

    /// Gives free pages and the log back to the file system. That costs a few fsyncs, so unless `always` is set it waits
    /// until it gains much, or until users have deleted all that they made.
    pub fn shrink(&self, always: bool) -> Result<()> {
        let log_is_empty = || std::fs::metadata(self.path.with_extension("db-wal")).is_ok_and(|log| log.len() == 0);
        let due = |db: &Connection| {
            let in_use = "SELECT 1 FROM sandboxes UNION ALL SELECT 1 FROM snapshots WHERE NOT implicit";
            Ok(db.value("PRAGMA freelist_count", [])? >= Some(MIN_FREE_PAGES)
                || !db.exists(in_use, [])? && !log_is_empty())
        };
        if always || self.read(due)? {
            let db = &self.writer.lock().db;
            db.all("PRAGMA incremental_vacuum", [], |_| Ok(()))?;
            db.all("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))?;
            durable::passed(Step::Committed(Durability::Synced));
        }
        Ok(())
    }

    /// Rebuilds the file, in whose unused parts deleted rows can still be read, and empties the log.
    pub fn wipe_deleted_rows(&self) -> Result<()> {
        let db = &self.writer.lock().db;
        // A reader would keep the log from being emptied.
        let _no_reader = self.reader.lock();
        db.execute_batch("VACUUM")?;
        db.all("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))?;
        durable::passed(Step::Committed(Durability::Synced));
        Ok(())
    }

    /// What SQLite finds wrong. It takes a while, so it has a connection of its own.
    pub fn check(&self) -> Result<Vec<String>> {
        let db = connect(&self.path)?;
        let mut problems: Vec<String> = db.column("PRAGMA integrity_check", [])?;
        problems.retain(|problem| problem != "ok");
        let orphans = db.column::<String>("PRAGMA foreign_key_check", [])?;
        problems.extend(orphans.iter().map(|table| format!("a row of {table} names one that is missing")));
        Ok(problems)
    }
}

fn connect(path: &Path) -> Result<Connection> {
    // With one process at a time, this VFS keeps SQLite's locks in memory and saves several calls per transaction.
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let db = Connection::open_with_flags_and_vfs(path, flags, "unix-excl")?;
    db.set_prepared_statement_cache_capacity(128);
    // The kernel caches the file too, and a larger cache would fill with rows that nobody uses.
    db.execute_batch("PRAGMA temp_store = MEMORY; PRAGMA cache_size = -512")?;
    Ok(db)
}

fn transaction<T>(db: &Connection, body: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
    struct RollBack<'a>(&'a Connection);
    impl Drop for RollBack<'_> {
        fn drop(&mut self) {
            if !self.0.is_autocommit() {
                let _ = self.0.execute_batch("ROLLBACK");
            }
        }
    }

    let _unless_committed = RollBack(db);
    db.run("BEGIN", [])?;
    let value = body(db)?;
    db.run("COMMIT", [])?;
    Ok(value)
}

/// Queries through the statement cache.
pub(crate) trait Sql {
    /// Returns the number of rows changed.
    fn run(&self, sql: &str, params: impl Params) -> Result<usize>;
    fn one<T>(&self, sql: &str, params: impl Params, map: impl FnOnce(&Row) -> RowResult<T>) -> Result<Option<T>>;
    fn all<T>(&self, sql: &str, params: impl Params, map: impl FnMut(&Row) -> RowResult<T>) -> Result<Vec<T>>;

    fn value<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        self.one(sql, params, |row| row.get(0))
    }

    fn column<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<Vec<T>> {
        self.all(sql, params, |row| row.get(0))
    }

    fn exists(&self, sql: &str, params: impl Params) -> Result<bool> {
        Ok(self.one(sql, params, |_| Ok(()))?.is_some())
    }
}

pub(crate) type RowResult<T> = rusqlite::Result<T>;

impl Sql for Connection {
    fn run(&self, sql: &str, params: impl Params) -> Result<usize> {
        Ok(self.prepare_cached(sql)?.execute(params)?)
    }

    fn one<T>(&self, sql: &str, params: impl Params, map: impl FnOnce(&Row) -> RowResult<T>) -> Result<Option<T>> {
        Ok(self.prepare_cached(sql)?.query_row(params, map).optional()?)
    }

    fn all<T>(&self, sql: &str, params: impl Params, map: impl FnMut(&Row) -> RowResult<T>) -> Result<Vec<T>> {
        Ok(self.prepare_cached(sql)?.query_map(params, map)?.collect::<RowResult<_>>()?)
    }
}

/// A count as SQLite takes it. One that is too large is larger than any that is stored.
pub(crate) fn int(count: u64) -> i64 {
    i64::try_from(count).unwrap_or(i64::MAX)
}

pub(crate) fn count(row: &Row, column: usize) -> RowResult<u64> {
    row.get(column).map(i64::cast_unsigned)
}

pub(crate) fn millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| i64::try_from(since.as_millis()).unwrap_or(i64::MAX))
}

pub(crate) fn time(millis: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis.max(0).cast_unsigned())
}

pub(crate) fn now() -> i64 {
    millis(SystemTime::now())
}

pub(crate) fn page_size(limit: usize) -> Result<i64> {
    crate::limits::check("the page size", limit, crate::limits::ROWS)?;
    Ok(int(limit as u64))
}

/// A commit whose fsync failed can still turn up after a crash, so its files must stay until the next start decides.
pub(crate) fn may_have_committed<T>(result: &Result<T>) -> bool {
    matches!(result, Ok(_) | Err(Error::Catalog(_)))
}
