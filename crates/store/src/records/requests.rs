//! The results of clients' requests, so that a repeated request is answered and not run again.

use rusqlite::Connection;

use crate::catalog::{Sql, int, now};
use crate::durable::Durability;
use crate::{Result, Store, Tenant, limits};

/// Replaces an earlier result under the same key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub tenant: Tenant,
    pub key: String,
    pub result: String,
}

pub(crate) fn put(db: &Connection, request: &Request) -> Result<()> {
    limits::check("the size of the request's key", request.key.len(), limits::KEY_BYTES)?;
    limits::check("the size of the request's result", request.result.len(), limits::REQUEST_RESULT_BYTES)?;
    let Request { tenant, key, result } = request;
    let last = db.value("SELECT number FROM requests WHERE tenant = ? ORDER BY number DESC LIMIT 1", [tenant])?;
    let number = last.unwrap_or(0_i64) + 1;
    db.run(
        "INSERT OR REPLACE INTO requests (tenant, number, key, created, result) VALUES (?, ?, ?, ?, ?)",
        (tenant, number, key, now(), result),
    )?;
    db.run("DELETE FROM requests WHERE tenant = ? AND number <= ?", (tenant, number - int(limits::REQUESTS)))?;
    Ok(())
}

impl Store {
    pub fn request(&self, tenant: &Tenant, key: &str) -> Result<Option<String>> {
        self.0.catalog.read(|db| db.value("SELECT result FROM requests WHERE tenant = ? AND key = ?", (tenant, key)))
    }

    pub fn put_request(&self, request: &Request, durability: Durability) -> Result<()> {
        self.0.catalog.write(durability, |db| put(db, request))
    }
}
