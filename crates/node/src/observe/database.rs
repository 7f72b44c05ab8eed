//! `audit.db`: the audit log and the tenants' totals, in SQLite. Everything here blocks.

use std::{
    collections::HashMap,
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use prost::Message;
use rusqlite::{Connection, named_params, params};
use sandtree_common::{Error, Result};
use sandtree_proto::v1::{AuditEntry, AuditKind, AuditOutcome, ListAuditEntriesResponse};
use serde::de::DeserializeOwned;

use super::{micros, next_id, queue::is_from_guest, usage::StoredUsage};

/// A row's and its index entries' headers, and their part of the pages' slack.
const ROW_BYTES: usize = 96;
/// Calls with no valid token have this fraction of the log to themselves, and no more.
const ANONYMOUS_PART: i64 = 16;
/// Entries are pushed out in steps of this fraction of the log.
const STEP_PART: i64 = 64;
/// How many entries one page may pass over, so that no reader holds the log for long.
pub const MOST_EXAMINED: usize = 20_000;
const ANY_SANDBOX: &str = "*";

/// Which entries to list. What is empty matches everything.
#[derive(Debug, Clone, Default)]
pub struct Query {
    pub tenant: Option<String>,
    pub sandbox: Option<String>,
    pub kinds: Vec<AuditKind>,
    pub outcomes: Vec<AuditOutcome>,
    pub subject: Option<String>,
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
    pub newest_first: bool,
    /// The last page's token.
    pub after: Option<i64>,
    pub page_size: usize,
}

fn time_of(entry: &AuditEntry) -> SystemTime {
    entry.time.and_then(|time| time.try_into().ok()).unwrap_or(UNIX_EPOCH)
}

impl Query {
    fn matches(&self, entry: &AuditEntry) -> bool {
        let time = time_of(entry);
        let in_time = self.since.is_none_or(|since| time >= since) && self.until.is_none_or(|until| time < until);
        let wanted = (self.kinds.is_empty() || self.kinds.contains(&entry.kind()))
            && (self.outcomes.is_empty() || self.outcomes.contains(&entry.outcome()))
            && self.subject.as_ref().is_none_or(|subject| *subject == entry.subject);
        in_time && (wanted || entry.kind() == AuditKind::Gap)
    }

    /// Each form reads in the order of an index, so that a page costs no sorting.
    fn sql(&self) -> String {
        let select =
            |index, test| format!("SELECT id, entry FROM entries {index} WHERE id > :above AND id < :below AND {test}");
        let rows = match (&self.tenant, &self.sandbox) {
            (None, None) => select("", ":tenant IS NULL AND :sandbox IS NULL"),
            (Some(_), None) => select("", "tenant = :tenant AND :sandbox IS NULL"),
            (_, Some(_)) => {
                let (index, tenant) = ("INDEXED BY entries_by_sandbox", "tenant = coalesce(:tenant, tenant)");
                let tests = [":sandbox", "'*'"].map(|sandbox| format!("sandbox = {sandbox} AND {tenant}"));
                format!("{} UNION ALL {}", select(index, &tests[0]), select(index, &tests[1]))
            }
        };
        format!("{rows} ORDER BY id {}", if self.newest_first { "DESC" } else { "ASC" })
    }
}

pub struct AuditDatabase {
    pub(super) db: Connection,
    last_id: i64,
}

impl AuditDatabase {
    pub fn open(path: &Path) -> Result<Self> {
        let pragmas = "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                       PRAGMA journal_size_limit = 4194304; PRAGMA secure_delete = FAST";
        let db = crate::database::open(path, pragmas, include_str!("schema.sql"))?;
        let sql =
            "SELECT max((SELECT coalesce(max(id), 0) FROM entries), coalesce(max(pushed_through), 0)) FROM shelves";
        Ok(Self { last_id: db.query_row(sql, [], |row| row.get(0))?, db })
    }

    pub fn erase(&mut self, tenant: &str) -> Result<()> {
        let db = self.db.transaction()?;
        for table in ["entries", "shelves", "totals"] {
            db.execute(&format!("DELETE FROM {table} WHERE tenant = ?"), [tenant])?;
        }
        db.commit()?;
        Ok(crate::database::wipe_deleted_rows(&self.db)?)
    }

    pub fn stored_usage(&self) -> Result<StoredUsage> {
        fn table<T: DeserializeOwned>(db: &Connection, name: &str) -> Result<HashMap<String, T>> {
            let mut rows = db.prepare(&format!("SELECT * FROM {name}"))?;
            rows.query_and_then([], |row| Ok((row.get(0)?, serde_json::from_str(&row.get::<_, String>(1)?)?)))?
                .collect()
        }
        Ok(StoredUsage { totals: table(&self.db, "totals")?, readings: Some(table(&self.db, "readings")?) })
    }

    /// Writes all of it or none, without a sync. Returns how many older entries it pushed out.
    pub fn write(&mut self, batch: &[AuditEntry], changes: &StoredUsage, max_bytes: u64) -> Result<u64> {
        if batch.is_empty() && changes.totals.is_empty() && changes.readings.is_none() {
            return Ok(0);
        }
        let db = self.db.transaction()?;
        let mut added = HashMap::<_, i64>::new();
        for entry in batch {
            let sandbox = match entry.sandbox_id.as_str() {
                "" if entry.kind() == AuditKind::Gap => Some(ANY_SANDBOX),
                "" | ANY_SANDBOX => None,
                id => Some(id),
            };
            let (id, encoded) = (next_id(&mut self.last_id, time_of(entry)), entry.encode_to_vec());
            let row = encoded.len() + 3 * (entry.tenant.len() + entry.sandbox_id.len());
            // Long rows leave more of a page empty.
            let bytes = ((ROW_BYTES + row + row * row / 2048) as u64).cast_signed();
            let values = params![id, entry.tenant, sandbox, is_from_guest(entry), bytes, encoded];
            db.prepare_cached("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)")?.execute(values)?;
            *added.entry((&entry.tenant, is_from_guest(entry))).or_default() += bytes;
        }
        for ((tenant, guests), bytes) in added {
            db.prepare_cached(
                "INSERT INTO shelves (tenant, guests, bytes) VALUES (?, ?, ?)
                     ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes",
            )?
            .execute(params![tenant, guests, bytes])?;
        }
        for (tenant, totals) in &changes.totals {
            db.prepare_cached("REPLACE INTO totals VALUES (?, ?)")?
                .execute([tenant, &serde_json::to_string(totals)?])?;
        }
        if let Some(readings) = &changes.readings {
            db.execute("DELETE FROM readings", [])?;
            for (vm, reading) in readings {
                db.prepare_cached("INSERT INTO readings VALUES (?, ?)")?
                    .execute([vm, &serde_json::to_string(reading)?])?;
            }
        }
        let most = max_bytes.cast_signed();
        let anonymous = most / ANONYMOUS_PART;
        let pushed_out = make_room(&db, true, anonymous)? + make_room(&db, false, most - anonymous)?;
        db.commit()?;
        Ok(pushed_out)
    }

    /// Removes what is older than `oldest`, gives the space back, and syncs.
    pub fn remove_expired(&mut self, oldest: SystemTime) -> Result<()> {
        let db = self.db.transaction()?;
        db.execute(
                "UPDATE shelves SET bytes = shelves.bytes - old.bytes
                 FROM (SELECT tenant, guests, sum(bytes) AS bytes FROM entries NOT INDEXED WHERE id < ? GROUP BY 1, 2) old
                 WHERE (shelves.tenant, shelves.guests) = (old.tenant, old.guests)",
                [micros(oldest)],
            )?;
        db.execute("DELETE FROM entries WHERE id < ?", [micros(oldest)])?;
        // By now they would have gone anyway.
        db.execute("UPDATE shelves SET pushed_out = 0 WHERE pushed_out > 0 AND pushed_through < ?", [micros(oldest)])?;
        db.commit()?;
        for pragma in ["PRAGMA incremental_vacuum", "PRAGMA wal_checkpoint(PASSIVE)"] {
            self.db.prepare(pragma)?.query_map([], |_| Ok(()))?.try_for_each(|step| step)?;
        }
        Ok(())
    }

    pub fn list(&self, query: &Query) -> Result<ListAuditEntriesResponse> {
        let mut page = ListAuditEntriesResponse::default();
        let (count, through): (i64, i64) = self.db.query_row(
            "SELECT coalesce(sum(pushed_out), 0), coalesce(max(pushed_through), 0) FROM shelves
                 WHERE pushed_out > 0 AND tenant = coalesce(?, tenant)",
            [&query.tenant],
            |row| Ok((row.get(0)?, row.get(1)?)),
        )?;
        page.pushed_out_entries = count.cast_unsigned();
        page.pushed_out_time =
            (count > 0).then_some((UNIX_EPOCH + Duration::from_micros(through.cast_unsigned())).into());

        // No id is below its entry's time.
        let above = query.since.map_or(0, |since| micros(since) - 1);
        let (above, below) = match query.after {
            Some(after) if query.newest_first => (above, after),
            after => (above.max(after.unwrap_or(0)), i64::MAX),
        };
        let mut statement = self.db.prepare_cached(&query.sql())?;
        let mut rows = statement.query(
            named_params! {":above": above, ":below": below, ":tenant": query.tenant, ":sandbox": query.sandbox},
        )?;
        let (mut examined, mut last) = (0, 0i64);
        while let Some(row) = rows.next()? {
            if page.entries.len() >= query.page_size || examined == MOST_EXAMINED {
                page.next_page_token = last.to_string();
                break;
            }
            let entry = AuditEntry::decode(&row.get::<_, Vec<u8>>(1)?[..]).map_err(|error| Error::of_host(&error))?;
            page.entries.extend(query.matches(&entry).then_some(entry));
            (examined, last) = (examined + 1, row.get(0)?);
        }
        Ok(page)
    }
}

/// Takes from whichever shelf is the largest until the tenants' shelves, or the anonymous one, fit in `most` bytes.
fn make_room(db: &Connection, anonymous: bool, most: i64) -> rusqlite::Result<u64> {
    let mut pushed_out = 0;
    loop {
        let mut total = db.prepare_cached("SELECT coalesce(sum(bytes), 0) FROM shelves WHERE (tenant = '') = ?")?;
        if total.query_row([anonymous], |row| row.get::<_, i64>(0))? <= most {
            return Ok(pushed_out);
        }
        let (tenant, guests, from): (String, bool, i64) = db
            .prepare_cached(
                "SELECT tenant, guests, pushed_through FROM shelves WHERE (tenant = '') = ? ORDER BY bytes DESC LIMIT 1",
            )?
            .query_row([anonymous], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?;
        let (mut through, mut bytes, mut count) = (from, 0, 0u32);
        let mut oldest =
            db.prepare_cached("SELECT id, bytes FROM entries WHERE tenant = ? AND guests = ? AND id > ? ORDER BY id")?;
        let mut rows = oldest.query(params![tenant, guests, from])?;
        while bytes < most / STEP_PART
            && let Some(row) = rows.next()?
        {
            (through, bytes, count) = (row.get(0)?, bytes + row.get::<_, i64>(1)?, count + 1);
        }
        drop(rows);
        db.prepare_cached("DELETE FROM entries WHERE tenant = ? AND guests = ? AND id > ? AND id <= ?")?
            .execute(params![tenant, guests, from, through])?;
        // A shelf with no entries is empty, whatever it says: someone may have deleted rows by hand.
        db.prepare_cached(
            "UPDATE shelves SET bytes = iif(?3 = 0, 0, bytes - ?4), pushed_out = pushed_out + ?3, pushed_through = ?5
             WHERE tenant = ?1 AND guests = ?2",
        )?
        .execute(params![tenant, guests, count, bytes, through])?;
        pushed_out += u64::from(count);
    }
}

#[cfg(test)]
impl AuditDatabase {
    pub fn in_memory() -> Self {
        let db = Connection::open_in_memory().unwrap();
        db.execute_batch(include_str!("schema.sql")).unwrap();
        Self { db, last_id: 0 }
    }
}
