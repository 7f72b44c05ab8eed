//! The results of clients' requests, so that a repeated request is answered and not run again.

use rusqlite::Connection;

use super::{Durability, Sql, TENANT, int, now};
use crate::{Result, Store, limits};

/// Replaces an earlier result under the same key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub key: String,
    pub result: String,
}

pub(crate) fn put(db: &Connection, request: &Request) -> Result<()> {
    limits::check("the size of the request's key", request.key.len(), limits::KEY_BYTES)?;
    limits::check("the size of the request's result", request.result.len(), limits::REQUEST_RESULT_BYTES)?;
    db.run(
        "INSERT OR REPLACE INTO requests (tenant, key, created, result) VALUES (?, ?, ?, ?)",
        (TENANT, &request.key, now(), &request.result),
    )?;
    db.run("DELETE FROM requests WHERE seq <= ?", [db.last_insert_rowid() - int(limits::REQUESTS)])?;
    Ok(())
}

impl Store {
    pub fn request(&self, key: &str) -> Result<Option<String>> {
        self.0.catalog.read(|db| db.value("SELECT result FROM requests WHERE tenant = ? AND key = ?", (TENANT, key)))
    }

    pub fn put_request(&self, request: &Request, durability: Durability) -> Result<()> {
        self.0.catalog.write(durability, |db| put(db, request))
    }
}
