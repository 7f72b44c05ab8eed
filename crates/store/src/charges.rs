//! What snapshots' disks add to their tenants' stored bytes, as the file system's extents show it.
//!
//! A group is the snapshots of one tenant that share a `branch`: a single one, or the descendants of collected ones.
//! A group's charges add up to the space that its disks take beyond that of their nearest ancestor with a row. Only
//! that sum has a meaning, so one member's charge may be negative.

use std::collections::BTreeMap;

use rusqlite::Connection;

use crate::blocks::{BlockSet, allocated_bytes};
use crate::catalog::{Catalog, Sql, count, int};
use crate::extents::{self, Extent};
use crate::files::{self, Layout};
use crate::{Error, Result, Tenant};

/// A lost disk holds nothing, and must not keep its relatives from being collected.
fn or_nothing<T: Default>(result: Result<T>) -> Result<T> {
    match result.map_err(Error::in_stored_file) {
        Err(Error::Damaged(_)) => Ok(T::default()),
        other => other,
    }
}

/// Snapshot 0 is the ancestor of those that have none, and has no disk.
fn extents_of(layout: &Layout, seq: u64) -> Result<Vec<Extent>> {
    or_nothing(files::open_stored(&layout.disk(seq)).and_then(|disk| extents::list_without_sync(&disk)))
}

/// What to add to other snapshots' charges when one is collected: for each tenant, to one snapshot.
#[derive(Default)]
pub(crate) struct Handover(BTreeMap<Tenant, (u64, i64)>);

impl Handover {
    /// The snapshot `seq` must be locked for collection, so that its children and siblings stay as they are.
    pub fn of(catalog: &Catalog, layout: &Layout, seq: u64) -> Result<Self> {
        let sql = "SELECT tenant, coalesce(stored_on, 0), branch, disk_bytes, disk_charge FROM snapshots WHERE seq = ?";
        let row = catalog.read(|db| {
            db.one(sql, [int(seq)], |row| {
                Ok((row.get(0)?, count(row, 1)?, count(row, 2)?, count(row, 3)?, row.get(4)?))
            })
        })?;
        let (owner, ancestor, branch, added_bytes, charge): (Tenant, _, _, _, i64) =
            row.ok_or_else(|| Error::not_found("snapshot number", seq))?;
        let sql = "SELECT tenant, seq FROM snapshots WHERE stored_on = ?";
        let children: Vec<(Tenant, u64)> =
            catalog.read(|db| db.all(sql, [int(seq)], |row| Ok((row.get(0)?, count(row, 1)?))))?;
        let sibling_after = |after: u64| {
            let sql = "SELECT seq FROM snapshots WHERE branch = ?1 AND branch != seq AND seq != ?2 AND seq > ?3
                       AND +tenant = ?4 ORDER BY seq LIMIT 1";
            catalog.read(|db| db.one(sql, (int(branch), int(seq), int(after), &owner), |row| count(row, 0)))
        };
        let mut sibling = sibling_after(0)?;
        if children.is_empty() && sibling.is_none() {
            return Ok(Self::default());
        }

        // These blocks stay only if a child or a sibling has them.
        let ours = extents_of(layout, seq)?;
        let mut at_risk: BlockSet = ours.iter().filter(|extent| extent.is_shared).collect();
        let allocated = or_nothing(files::open_stored(&layout.disk(seq)).and_then(|disk| allocated_bytes(&disk)))?;
        let own_bytes = allocated.saturating_sub(at_risk.remove(&extents_of(layout, ancestor)?));

        // For each tenant: its first heir, the blocks that none of its heirs has, and the bytes that they do have.
        let mut heirs = BTreeMap::new();
        for (tenant, child) in &children {
            let (_, left, kept) = heirs.entry(tenant.clone()).or_insert_with(|| (*child, at_risk.clone(), 0));
            if !left.is_empty() {
                *kept += left.remove(&extents_of(layout, *child)?);
            }
        }
        if let Some(first) = sibling {
            let (_, left, kept) = heirs.entry(owner.clone()).or_insert((first, at_risk, 0));
            // No sibling has what the snapshot added itself. There may be thousands, and the first usually has the rest.
            let mut inherited = ours.iter().map(Extent::bytes).sum::<u64>().saturating_sub(added_bytes);
            inherited = inherited.saturating_sub(allocated - own_bytes);
            while let Some(next) = sibling.filter(|_| !left.is_empty() && (!children.is_empty() || *kept < inherited)) {
                *kept += left.remove(&extents_of(layout, next)?);
                sibling = sibling_after(next)?;
            }
        }
        let change = |(tenant, (heir, _, kept))| {
            let bytes = int(kept) + if tenant == owner { charge - int(own_bytes) } else { 0 };
            (tenant, (heir, bytes))
        };
        Ok(Self(heirs.into_iter().map(change).collect()))
    }

    /// Call in the transaction that removes the snapshot's row.
    pub fn apply(&self, db: &Connection) -> Result<()> {
        let sql = "UPDATE snapshots SET disk_charge = disk_charge + ? WHERE seq = ?";
        self.0.values().try_for_each(|(heir, bytes)| db.run(sql, [*bytes, int(*heir)]).map(drop))
    }
}

/// Sets every charge from the files alone.
pub(crate) fn recount(db: &Connection, layout: &Layout) -> Result<()> {
    let sql = "SELECT branch, tenant, coalesce(stored_on, 0), seq FROM snapshots ORDER BY branch, tenant, seq";
    let rows: Vec<((u64, Tenant), u64, u64)> =
        db.all(sql, [], |row| Ok(((count(row, 0)?, row.get(1)?), count(row, 2)?, count(row, 3)?)))?;
    for group in rows.chunk_by(|a, b| a.0 == b.0) {
        let mut counted: BlockSet = extents_of(layout, group[0].1)?.iter().collect();
        for (.., seq) in group {
            let charge = or_nothing(files::open_stored(&layout.disk(*seq)).and_then(|disk| counted.add_file(&disk)))?;
            db.run("UPDATE snapshots SET disk_charge = ? WHERE seq = ?", [int(charge), int(*seq)])?;
        }
    }
    Ok(())
}
