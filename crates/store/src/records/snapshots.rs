//! Snapshot rows: the tree as users see it.

use std::collections::BTreeMap;
use std::time::SystemTime;

use rusqlite::types::{Assign, FromSql, FromSqlResult, ToSql, ValueRef};
use rusqlite::{Connection, params, params_from_iter};

use crate::catalog::{BASE_KEY, Sql, count, int, millis, now, page_size, time};
use crate::disk::DiskUse;
use crate::durable::Durability;
use crate::layer::Header;
use crate::node::{Entry, Index};
use crate::{Digest, Error, Name, Result, SandboxId, SnapshotId, SnapshotRef, Store, Tenant, blobs, limits};

pub type Labels = BTreeMap<String, String>;

/// The two ways in which a tenant sees a snapshot. Each has its own index.
pub(crate) const OWN: &str = "tenant = ?";
const READ: &str = "seq IN (SELECT snapshot FROM snapshot_readers WHERE tenant = ?)";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub tenant: Tenant,
    /// Above its parent's; for paging.
    pub seq: u64,
    pub name: Option<Name>,
    /// The nearest ancestor that isn't deleted.
    pub parent: Option<SnapshotId>,
    /// The id of its first ancestor, which may be long gone.
    pub tree: SnapshotId,
    /// The sandbox that took it, which may be gone.
    pub sandbox: Option<SandboxId>,
    pub labels: Labels,
    /// Collected once no sandbox, template or pin holds it.
    pub implicit: bool,
    pub blobs: Vec<Digest>,
    /// What it added to the store: its layer, with the indexes and the artifacts.
    pub memory_bytes: u64,
    /// What it added to the store: the disk blocks that it doesn't share with its parent.
    pub disk_bytes: u64,
    pub created: SystemTime,
    pub expires: Option<SystemTime>,
    pub meta: String,
}

#[derive(Clone, Debug, Default)]
pub struct SnapshotFilter {
    /// Only those that have all of these.
    pub labels: Labels,
    /// Only those that this sandbox took.
    pub sandbox: Option<SandboxId>,
    /// Only those of this tree.
    pub tree: Option<SnapshotId>,
}

/// A whole row.
pub(crate) struct Record {
    pub snapshot: Snapshot,
    pub memory: Index,
    pub disk: Index,
    pub deleted: bool,
}

/// What the maker of a snapshot says about it.
pub(crate) struct SnapshotAttributes {
    pub id: SnapshotId,
    pub tenant: Tenant,
    pub name: Option<Name>,
    pub labels: Labels,
    pub sandbox: Option<SandboxId>,
    pub implicit: bool,
    pub expires: Option<SystemTime>,
    pub blobs: Vec<Digest>,
    pub meta: String,
}

impl SnapshotAttributes {
    pub fn check(&self, db: &Connection) -> Result<()> {
        limits::check_meta(&self.meta)?;
        check_labels(&self.labels)?;
        match &self.name {
            Some(name) if by_name(db, &self.tenant, name)?.is_some() => Err(Error::NameTaken(name.to_string())),
            _ => Ok(()),
        }
    }
}

pub(crate) fn check_labels(labels: &Labels) -> Result<()> {
    limits::check("the number of labels", labels.len(), limits::LABELS)?;
    let longest = labels.iter().map(|(key, value)| key.len() + value.len()).max();
    limits::check("the size of a label", longest.unwrap_or(0), limits::LABEL_BYTES)
}

impl ToSql for Index {
    fn to_sql(&self, to: Assign) -> rusqlite::Result<()> {
        [self.bytes, self.root.place, self.root.sum].map(u64::to_le_bytes).concat().to_sql(to)
    }
}

impl FromSql for Index {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let bytes = <[u8; 24]>::column_result(value)?;
        let word = |i: usize| u64::from_le_bytes(bytes.as_chunks().0[i]);
        Ok(Self { bytes: word(0), root: Entry { place: word(1), sum: word(2) } })
    }
}

pub(crate) fn insert(db: &Connection, new: &SnapshotAttributes, layer: &Header, disk: DiskUse) -> Result<()> {
    new.check(db)?;
    let seq = int(layer.number);
    let stored_on = (layer.parent != 0).then(|| int(layer.parent));
    let sql = "SELECT tree, iif(deleted, parent, seq) FROM snapshots WHERE seq = ?";
    let above = db.one(sql, [stored_on], |row| Ok((row.get(0)?, row.get(1)?)))?;
    let (tree, parent): (SnapshotId, Option<i64>) = above.unwrap_or_else(|| (new.id.clone(), None));
    db.run(
        "INSERT INTO snapshots
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?1, ?8, ?9, 0, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18)",
        params![
            seq,
            new.id,
            new.tenant,
            new.name,
            tree,
            parent,
            stored_on,
            new.sandbox,
            new.implicit,
            now(),
            new.expires.map(millis),
            layer.memory,
            layer.disk,
            int(layer.file_bytes()),
            int(disk.added_bytes),
            int(disk.allocated_bytes),
            int(disk.allocated_bytes.saturating_sub(disk.inherited_bytes)),
            new.meta,
        ],
    )?;
    db.run(
        "INSERT INTO layers VALUES (?, ?, ?, ?, ?, ?, 0, NULL)",
        (seq, &new.tenant, &tree, int(layer.page_slots), int(layer.node_slots), int(layer.file_bytes())),
    )?;
    for (key, value) in &new.labels {
        db.run("INSERT INTO snapshot_labels VALUES (?, ?, ?)", (seq, key, value))?;
    }
    blobs::link(db, "INSERT INTO snapshot_blobs VALUES (?, ?, ?)", seq, &new.blobs)
}

pub(crate) fn load(db: &Connection, seq: u64) -> Result<Record> {
    let key = [int(seq)];
    let labels = db.all("SELECT key, value FROM snapshot_labels WHERE snapshot = ?", key, |row| row.try_into())?;
    let blobs = db.column("SELECT digest FROM snapshot_blobs WHERE snapshot = ? ORDER BY position", key)?;
    let sql = "SELECT s.id, s.name, p.id, s.tree, s.sandbox, s.implicit, s.memory_bytes, s.disk_bytes, s.created,
                      s.expires, s.meta, s.memory_index, s.disk_index, s.deleted, s.tenant
               FROM snapshots s LEFT JOIN snapshots p ON p.seq = s.parent WHERE s.seq = ?";
    let record = db.one(sql, key, |row| {
        let snapshot = Snapshot {
            id: row.get(0)?,
            tenant: row.get(14)?,
            seq,
            name: row.get(1)?,
            parent: row.get(2)?,
            tree: row.get(3)?,
            sandbox: row.get(4)?,
            labels: labels.into_iter().collect(),
            implicit: row.get(5)?,
            blobs,
            memory_bytes: count(row, 6)?,
            disk_bytes: count(row, 7)?,
            created: time(row.get(8)?),
            expires: row.get::<_, Option<i64>>(9)?.map(time),
            meta: row.get(10)?,
        };
        Ok(Record { snapshot, memory: row.get(11)?, disk: row.get(12)?, deleted: row.get(13)? })
    })?;
    record.ok_or_else(|| Error::not_found("snapshot number", seq))
}

fn by_name(db: &Connection, tenant: &Tenant, name: &Name) -> Result<Option<u64>> {
    db.one("SELECT seq FROM snapshots WHERE tenant = ? AND name = ?", (tenant, name), |row| count(row, 0))
}

/// Finds a snapshot that isn't deleted, whoever owns it.
fn by_id(db: &Connection, id: &SnapshotId) -> Result<u64> {
    let seq = db.one("SELECT seq FROM snapshots WHERE id = ? AND NOT deleted", [id], |row| count(row, 0))?;
    seq.ok_or_else(|| Error::not_found("snapshot", id))
}

/// Takes a snapshot out of the tree that users see. Its data stays until collection.
pub(crate) fn mark_deleted(db: &Connection, seq: u64) -> Result<()> {
    let key = [int(seq)];
    db.run("UPDATE snapshots SET parent = (SELECT parent FROM snapshots WHERE seq = ?1) WHERE parent = ?1", key)?;
    db.run("UPDATE snapshots SET deleted = 1, name = NULL, expires = NULL WHERE seq = ?", key)?;
    db.run("DELETE FROM template_roots WHERE snapshot = ? AND key != ?", (int(seq), BASE_KEY))?;
    Ok(())
}

/// Whether a sandbox or a template holds the snapshot.
pub(crate) fn is_held(db: &Connection, seq: u64) -> Result<bool> {
    let sql = "SELECT 1 FROM sandboxes WHERE head = ?1 UNION ALL SELECT 1 FROM sandboxes WHERE base = ?1
               UNION ALL SELECT 1 FROM sandbox_keeps WHERE snapshot = ?1
               UNION ALL SELECT 1 FROM template_roots WHERE snapshot = ?1";
    db.exists(sql, [int(seq)])
}

impl Store {
    /// A snapshot that isn't deleted, whoever owns it. For what a client names, use [`Self::find_snapshot`].
    pub fn snapshot(&self, id: &SnapshotId) -> Result<Snapshot> {
        self.0.catalog.read(|db| Ok(load(db, by_id(db, id)?)?.snapshot))
    }

    /// One of the tenant's snapshots, or a shared template's root that one of its sandboxes has started from.
    pub fn find_snapshot(&self, tenant: &Tenant, which: &SnapshotRef) -> Result<Snapshot> {
        self.0.catalog.read(|db| {
            let seq = match which {
                SnapshotRef::Name(name) => by_name(db, tenant, name)?,
                SnapshotRef::Id(id) => {
                    let sql = format!("SELECT seq FROM snapshots WHERE id = ? AND NOT deleted AND ({OWN} OR {READ})");
                    db.one(&sql, (id, tenant, tenant), |row| count(row, 0))?
                }
            };
            Ok(load(db, seq.ok_or_else(|| Error::not_found("snapshot", which))?)?.snapshot)
        })
    }

    /// Whether tenants other than its owner see the snapshot.
    pub fn has_readers(&self, id: &SnapshotId) -> Result<bool> {
        self.0.catalog.read(|db| db.exists("SELECT 1 FROM snapshot_readers WHERE snapshot = ?", [int(by_id(db, id)?)]))
    }

    /// Up to `limit` of the snapshots that the tenant sees whose `seq` is above `after`, oldest first. Start with 0.
    pub fn snapshots(
        &self,
        tenant: &Tenant,
        filter: &SnapshotFilter,
        after: u64,
        limit: usize,
    ) -> Result<Vec<Snapshot>> {
        check_labels(&filter.labels)?;
        let (after, rows) = (int(after), page_size(limit)?);
        let mut sql = String::from("seq > ? AND NOT deleted");
        let mut values: Vec<&dyn ToSql> = vec![tenant, &after];
        if let Some(sandbox) = &filter.sandbox {
            sql += " AND sandbox = ?";
            values.push(sandbox);
        }
        if let Some(tree) = &filter.tree {
            sql += " AND seq IN (SELECT seq FROM layers WHERE tree = ?)";
            values.push(tree);
        }
        for (key, value) in &filter.labels {
            sql += " AND seq IN (SELECT snapshot FROM snapshot_labels WHERE key = ? AND value = ?)";
            values.extend([key as &dyn ToSql, value]);
        }
        sql += " ORDER BY seq LIMIT ?";
        values.push(&rows);
        self.0.catalog.read(|db| {
            let mut found = Vec::new();
            for seen in [OWN, READ] {
                let sql = format!("SELECT seq FROM snapshots WHERE {seen} AND {sql}");
                found.extend(db.all(&sql, params_from_iter(values.iter().copied()), |row| count(row, 0))?);
            }
            found.sort_unstable();
            found.into_iter().take(limit).map(|seq| Ok(load(db, seq)?.snapshot)).collect()
        })
    }

    /// Deletes a snapshot, durably. Its name is free at once and its children take its parent. Sandboxes and pins that
    /// hold it go on using it; collection frees its space after them.
    pub fn delete_snapshot(&self, id: &SnapshotId) -> Result<()> {
        self.0.catalog.write(Durability::Synced, |db| mark_deleted(db, by_id(db, id)?))
    }
}
