//! `tokens.db`. It is read once, at start-up.

use std::{
    fs::File,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Result, ensure};
use rusqlite::{Connection, Row, params};

use super::{Grant, Token};

const VERSION: u32 = 1;
/// Times are milliseconds since 1970. `hash` is the SHA-256 of the secret.
const SCHEMA: &str = "CREATE TABLE tokens (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    hash BLOB NOT NULL,
    tenant TEXT NOT NULL,
    role TEXT NOT NULL,
    sandbox TEXT,
    description TEXT NOT NULL,
    creator TEXT NOT NULL,
    created INTEGER NOT NULL,
    expires INTEGER
) STRICT;";

#[derive(Debug)]
pub struct TokenFile(Connection);

impl TokenFile {
    pub fn open(path: &Path) -> Result<Self> {
        // SQLite gives its journal the same mode.
        File::options().create(true).append(true).mode(0o600).open(path)?;
        let db = Connection::open(path)?;
        let found: u32 = db.query_row("PRAGMA user_version", [], |row| row.get(0))?;
        ensure!(found <= VERSION, "it has format {found}, and this Sandtree knows {VERSION}; use a newer one");
        // With less, a power cut could bring the journal back, and with it a revoked token.
        db.execute_batch("PRAGMA synchronous = EXTRA")?;
        if found == 0 {
            db.execute_batch(&format!("BEGIN; {SCHEMA} PRAGMA user_version = {VERSION}; COMMIT"))?;
        }
        Ok(Self(db))
    }

    pub fn all(&self) -> Result<Vec<Token>> {
        let token = |row: &Row| {
            let grant = Grant {
                tenant: row.get("tenant")?,
                role: row.get::<_, String>("role")?.parse()?,
                sandbox: row.get("sandbox")?,
                description: row.get("description")?,
                expires: row.get::<_, Option<i64>>("expires")?.map(time),
            };
            let (seq, id, hash, creator) = (row.get("seq")?, row.get("id")?, row.get("hash")?, row.get("creator")?);
            Ok(Token { seq, id, hash, grant, creator, created: time(row.get("created")?), ended: Default::default() })
        };
        self.0.prepare("SELECT * FROM tokens")?.query_and_then([], token)?.collect()
    }

    /// Gives its `seq`.
    pub fn insert(&self, token: &Token) -> rusqlite::Result<i64> {
        let Token { id, hash, creator, created, grant, .. } = token;
        let (role, created, expires) = (grant.role.as_str(), millis(*created), grant.expires.map(millis));
        self.0.execute(
            "INSERT INTO tokens (id, hash, tenant, role, sandbox, description, creator, created, expires)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![id, hash, grant.tenant, role, grant.sandbox, grant.description, creator, created, expires],
        )?;
        Ok(self.0.last_insert_rowid())
    }

    pub fn delete(&mut self, seqs: impl IntoIterator<Item = i64>) -> rusqlite::Result<()> {
        let transaction = self.0.transaction()?;
        for seq in seqs {
            transaction.execute("DELETE FROM tokens WHERE seq = ?", [seq])?;
        }
        transaction.commit()
    }
}

fn millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis().try_into().unwrap_or(i64::MAX)
}

fn time(millis: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis.try_into().unwrap_or(0))
}

/// `at`, as it will be read back.
pub fn rounded(at: SystemTime) -> SystemTime {
    time(millis(at))
}
