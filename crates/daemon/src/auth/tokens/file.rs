//! `tokens.db`. It is read once, at start-up.

use std::{path::Path, time::SystemTime};

use rusqlite::{Connection, Row, params};
use sandtree_common::Result;
use sandtree_node::database::{self, from_millis, to_millis};

use super::{Grant, Token};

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
        // With less, a power cut could bring the journal back, and with it a revoked token.
        database::open(path, "PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON", SCHEMA).map(Self)
    }

    pub fn all(&self) -> Result<Vec<Token>> {
        let token = |row: &Row| {
            let grant = Grant {
                tenant: row.get("tenant")?,
                role: row.get::<_, String>("role")?.parse()?,
                sandbox: row.get("sandbox")?,
                description: row.get("description")?,
                expires: row.get::<_, Option<i64>>("expires")?.map(from_millis),
            };
            let (seq, id, hash, creator) = (row.get("seq")?, row.get("id")?, row.get("hash")?, row.get("creator")?);
            let created = from_millis(row.get("created")?);
            Ok(Token { seq, id, hash, grant, creator, created, ended: Default::default() })
        };
        self.0.prepare("SELECT * FROM tokens")?.query_and_then([], token)?.collect()
    }

    /// Gives its `seq`.
    pub fn insert(&self, token: &Token) -> rusqlite::Result<i64> {
        let Token { id, hash, creator, created, grant, .. } = token;
        let (role, created, expires) = (grant.role.as_str(), to_millis(*created), grant.expires.map(to_millis));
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

    pub fn wipe_deleted_rows(&self) -> rusqlite::Result<()> {
        database::wipe_deleted_rows(&self.0)
    }
}

/// `at`, as it will be read back.
pub fn rounded(at: SystemTime) -> SystemTime {
    from_millis(to_millis(at))
}
