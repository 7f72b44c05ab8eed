//! Sandbox rows. The snapshots that a row names are held for it, deleted or not, across restarts too.

use std::time::SystemTime;

use rusqlite::{Connection, Row};

use super::requests;
use crate::catalog::{RowResult, Sql, count, int, now, page_size, time};
use crate::durable::Durability;
use crate::pin_table::PinTable;
use crate::{Error, Request, Result, SandboxId, SnapshotId, Store, Tenant, limits};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sandbox {
    pub id: SandboxId,
    pub tenant: Tenant,
    /// Rises with each new row; for paging.
    pub seq: u64,
    pub head: Option<SnapshotId>,
    pub base: Option<SnapshotId>,
    pub meta: String,
    pub created: SystemTime,
}

/// The part of a row that its owner writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SandboxState {
    pub id: SandboxId,
    /// Where it stands: the parent of its next snapshot.
    pub head: Option<SnapshotId>,
    /// What its running VM was restored from, and still pages from.
    pub base: Option<SnapshotId>,
    pub meta: String,
}

#[derive(Clone, Debug)]
pub enum SandboxChange {
    /// If its head is another tenant's, this tenant sees that snapshot from then on.
    Insert(Tenant, SandboxState),
    Update(SandboxState),
    /// Replaces the further snapshots that the sandbox holds, such as its last few automatic ones.
    Keep(SandboxId, Vec<SnapshotId>),
    Delete(SandboxId),
}

const SELECT: &str = "SELECT b.id, b.seq, head.id, base.id, b.meta, b.created, b.tenant FROM sandboxes b
    LEFT JOIN snapshots head ON head.seq = b.head LEFT JOIN snapshots base ON base.seq = b.base";

fn from_row(row: &Row) -> RowResult<Sandbox> {
    Ok(Sandbox {
        id: row.get(0)?,
        tenant: row.get(6)?,
        seq: count(row, 1)?,
        head: row.get(2)?,
        base: row.get(3)?,
        meta: row.get(4)?,
        created: time(row.get(5)?),
    })
}

fn get(db: &Connection, id: &SandboxId) -> Result<Sandbox> {
    db.one(&format!("{SELECT} WHERE b.id = ?"), [id], from_row)?.ok_or_else(|| Error::not_found("sandbox", id))
}

pub(crate) fn apply(db: &Connection, pins: &PinTable, change: &SandboxChange) -> Result<()> {
    // Collection locks a snapshot as a writer, so it can't do so between this check and the commit.
    let hold = |id: &SnapshotId| {
        let seq = db.one("SELECT seq FROM snapshots WHERE id = ?", [id], |row| count(row, 0))?;
        seq.filter(|seq| !pins.is_being_collected(*seq)).map(int).ok_or_else(|| Error::not_found("snapshot", id))
    };
    let columns = |state: &SandboxState| {
        limits::check_meta(&state.meta)?;
        Ok::<_, Error>((state.head.as_ref().map(hold).transpose()?, state.base.as_ref().map(hold).transpose()?))
    };
    let found = |rows, id| if rows == 0 { Err(Error::not_found("sandbox", id)) } else { Ok(()) };
    match change {
        SandboxChange::Insert(tenant, state) => {
            let (head, base) = columns(state)?;
            let sql = "INSERT INTO sandboxes (id, tenant, head, base, created, meta) VALUES (?, ?, ?, ?, ?, ?)
                       ON CONFLICT (id) DO NOTHING";
            if db.run(sql, (&state.id, tenant, head, base, now(), &state.meta))? == 0 {
                return Err(Error::Invalid(format!("sandbox {} exists already", state.id)));
            }
            let sql = "INSERT OR IGNORE INTO snapshot_readers SELECT ?1, seq FROM snapshots
                       WHERE seq = ?2 AND tenant != ?1";
            db.run(sql, (tenant, head)).map(drop)
        }
        SandboxChange::Update(state) => {
            let (head, base) = columns(state)?;
            let sql = "UPDATE sandboxes SET head = ?, base = ?, meta = ? WHERE id = ?";
            found(db.run(sql, (head, base, &state.meta, &state.id))?, &state.id)
        }
        SandboxChange::Keep(id, snapshots) => {
            limits::check("the number of snapshots to keep", snapshots.len(), limits::ROWS)?;
            let sandbox = int(get(db, id)?.seq);
            db.run("DELETE FROM sandbox_keeps WHERE sandbox = ?", [sandbox])?;
            for snapshot in snapshots {
                db.run("INSERT OR IGNORE INTO sandbox_keeps VALUES (?, ?)", [sandbox, hold(snapshot)?])?;
            }
            Ok(())
        }
        SandboxChange::Delete(id) => found(db.run("DELETE FROM sandboxes WHERE id = ?", [id])?, id),
    }
}

impl Store {
    /// Makes all of the changes and records the request, or does nothing.
    pub fn change_sandboxes(
        &self,
        changes: &[SandboxChange],
        request: Option<&Request>,
        durability: Durability,
    ) -> Result<()> {
        limits::check("the number of changes", changes.len(), limits::ROWS)?;
        self.0.catalog.write(durability, |db| {
            changes.iter().try_for_each(|change| apply(db, &self.0.pins, change))?;
            request.map_or(Ok(()), |request| requests::put(db, request))
        })
    }

    pub fn insert_sandbox(&self, tenant: &Tenant, state: SandboxState, durability: Durability) -> Result<Sandbox> {
        let id = state.id.clone();
        self.0.catalog.write(durability, |db| {
            apply(db, &self.0.pins, &SandboxChange::Insert(tenant.clone(), state))?;
            get(db, &id)
        })
    }

    pub fn update_sandbox(&self, state: SandboxState, durability: Durability) -> Result<()> {
        self.change_sandboxes(&[SandboxChange::Update(state)], None, durability)
    }

    pub fn delete_sandbox(&self, id: &SandboxId, durability: Durability) -> Result<()> {
        self.change_sandboxes(&[SandboxChange::Delete(id.clone())], None, durability)
    }

    pub fn sandbox(&self, id: &SandboxId) -> Result<Sandbox> {
        self.0.catalog.read(|db| get(db, id))
    }

    /// Up to `limit` rows, of any tenant, whose `seq` is above `after`, oldest first. Start with 0.
    pub fn sandboxes(&self, after: u64, limit: usize) -> Result<Vec<Sandbox>> {
        let sql = format!("{SELECT} WHERE b.seq > ? ORDER BY b.seq LIMIT ?");
        self.0.catalog.read(|db| db.all(&sql, [int(after), page_size(limit)?], from_row))
    }

    /// What [`SandboxChange::Keep`] set, oldest first.
    pub fn kept_snapshots(&self, id: &SandboxId) -> Result<Vec<SnapshotId>> {
        let sql = "SELECT s.id FROM sandbox_keeps k JOIN snapshots s ON s.seq = k.snapshot
                   WHERE k.sandbox = ? ORDER BY k.snapshot";
        self.0.catalog.read(|db| db.column(sql, [int(get(db, id)?.seq)]))
    }
}
