//! Gives back the space that nothing needs.
//!
//! Rows go first, in lazy transactions. One sync then makes them durable, and only after it are files removed or
//! rewritten: a power cut that brought a row back would otherwise find its data gone.

mod dead;
mod rewrite;

use std::time::{Duration, SystemTime};

use rusqlite::Connection;

use self::dead::DeadSlots;
use crate::blobs::BLOB_GRACE;
use crate::catalog::{Sql, count, int, millis};
use crate::charges::Handover;
use crate::flat_cache::MAX_FLAT_FILES;
use crate::records::snapshots;
use crate::{Digest, Durability, Result, Snapshot, Store, durable};

const REQUEST_LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// Snapshots freed per sync.
const BATCH: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct CollectOptions {
    /// Decides what has expired.
    pub now: SystemTime,
    /// Also rewrites layers that are only slightly dead, and shrinks the catalog however little that gains.
    pub thorough: bool,
}

impl Default for CollectOptions {
    fn default() -> Self {
        Self { now: SystemTime::now(), thorough: false }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Collected {
    /// Deleted because their time had come. They are freed, like any other, once nothing holds them.
    pub expired: Vec<Snapshot>,
    pub freed_snapshots: u64,
    pub removed_layers: u64,
    pub rewritten_layers: u64,
    pub removed_blobs: u64,
}

impl Store {
    /// Deletes expired snapshots, and frees the deleted and implicit ones that nothing holds. With nothing to do it
    /// writes nothing, so call it often. It is safe beside every other call.
    pub fn collect(&self) -> Result<Collected> {
        self.collect_with(CollectOptions::default())
    }

    pub fn collect_with(&self, options: CollectOptions) -> Result<Collected> {
        let _one_at_a_time = self.0.collecting.lock();
        let mut done = Collected { expired: self.expire(options.now)?, ..Collected::default() };
        // Youngest first: a snapshot without children is the cheapest to free.
        let candidates = self.0.catalog.read(|db| {
            let mut unheld = Vec::new();
            let sql =
                "SELECT seq FROM snapshots INDEXED BY snapshots_loose WHERE implicit OR deleted ORDER BY seq DESC";
            for seq in db.all(sql, [], |row| count(row, 0))? {
                if !self.0.pins.is_pinned(seq) && !snapshots::is_held(db, seq)? {
                    unheld.push(seq);
                }
            }
            Ok(unheld)
        })?;
        for batch in candidates.chunks(BATCH) {
            self.free_batch(batch, &mut done)?;
        }
        done.removed_blobs = self.remove_blobs(options.now)?;
        self.0.flat.trim(&self.0.pins, MAX_FLAT_FILES)?;
        done.rewritten_layers = rewrite::run(self, options.thorough)?;
        self.expire_requests(options.now)?;
        self.0.catalog.shrink(options.thorough)?;
        Ok(done)
    }

    fn expire(&self, now: SystemTime) -> Result<Vec<Snapshot>> {
        let due = |db: &Connection| {
            db.all("SELECT seq FROM snapshots WHERE expires <= ?", [millis(now)], |row| count(row, 0))
        };
        if self.0.catalog.read(due)?.is_empty() {
            return Ok(Vec::new());
        }
        self.0.catalog.write(Durability::Lazy, |db| {
            let delete = |seq| {
                let snapshot = snapshots::load(db, seq)?.snapshot;
                snapshots::mark_deleted(db, seq).map(|()| snapshot)
            };
            due(db)?.into_iter().map(delete).collect()
        })
    }

    fn free_batch(&self, batch: &[u64], done: &mut Collected) -> Result<()> {
        let (mut freed, mut dead_layers) = (Vec::new(), Vec::new());
        let result = batch.iter().try_for_each(|&seq| {
            if let Some(layers) = self.remove_row(seq)? {
                freed.push(seq);
                dead_layers.extend(layers);
            }
            Ok(())
        });
        // Even after a failure, since no later collection would know of these files.
        if !freed.is_empty() {
            self.0.catalog.sync()?;
        }
        for &seq in &freed {
            durable::remove(&self.0.layout.disk(seq))?;
            self.0.spares.evict(seq);
            self.0.flat.remove(seq)?;
            self.0.verified_disks.remove(&seq);
        }
        for &seq in &dead_layers {
            durable::remove(&self.0.layout.layer(seq))?;
            self.0.layers.evict(seq);
        }
        done.freed_snapshots += freed.len() as u64;
        done.removed_layers += dead_layers.len() as u64;
        result
    }

    /// Returns the layers that died with the snapshot, or `None` if something holds it after all.
    fn remove_row(&self, seq: u64) -> Result<Option<Vec<u64>>> {
        // Locking as a writer shuts out sandbox rows as well as pins, and so new children too.
        let lock = |db: &Connection| {
            Ok(if snapshots::is_held(db, seq)? { None } else { self.0.pins.lock_for_collection(seq) })
        };
        let Some(_lock) = self.0.catalog.write(Durability::Lazy, lock)? else { return Ok(None) };
        let dead = dead::find(self, seq)?;
        let handover = Handover::of(&self.0.catalog, &self.0.layout, seq)?;
        self.0.catalog.write(Durability::Lazy, |db| {
            let key = [int(seq)];
            let mut dead_layers = Vec::new();
            match dead {
                DeadSlots::WholeTree => {
                    let sql =
                        "DELETE FROM layers WHERE tree = (SELECT tree FROM snapshots WHERE seq = ?) RETURNING seq";
                    dead_layers = db.all(sql, key, |row| count(row, 0))?;
                }
                DeadSlots::Remaining(layers) => {
                    for (layer, slots) in layers {
                        if !slots.save(db, layer)? {
                            dead_layers.push(layer);
                        }
                    }
                }
            }
            handover.apply(db)?;
            snapshots::mark_deleted(db, seq)?;
            db.run(
                "UPDATE snapshots SET (stored_on, branch) = (SELECT stored_on, branch FROM snapshots WHERE seq = ?1)
                 WHERE stored_on = ?1",
                key,
            )?;
            db.run("DELETE FROM snapshots WHERE seq = ?", key)?;
            Ok(Some(dead_layers))
        })
    }

    fn remove_blobs(&self, now: SystemTime) -> Result<u64> {
        let blobs = &self.0.blobs;
        let unneeded = |db: &Connection| -> Result<_> {
            let sql = "SELECT digest FROM blobs b WHERE added < ?
                       AND NOT EXISTS (SELECT 1 FROM snapshot_blobs WHERE digest = b.digest)
                       AND NOT EXISTS (SELECT 1 FROM template_blobs WHERE digest = b.digest)";
            let mut found: Vec<Digest> = db.column(sql, [age_limit(now, BLOB_GRACE)])?;
            let pins = blobs.pins.lock();
            found.retain(|digest| !pins.contains_key(digest));
            Ok((found, pins))
        };
        if self.0.catalog.read(|db| Ok(unneeded(db)?.0.is_empty()))? {
            return Ok(0);
        }
        let _changing = blobs.changing.lock();
        let (removed, pins) = self.0.catalog.write(Durability::Lazy, |db| {
            let (found, pins) = unneeded(db)?;
            found.iter().try_for_each(|digest| db.run("DELETE FROM blobs WHERE digest = ?", [digest]).map(drop))?;
            Ok((found, pins))
        })?;
        // Only now can a new pin no longer see the rows.
        drop(pins);
        self.0.catalog.sync()?;
        self.0.drives.evict(&removed);
        for digest in &removed {
            durable::remove(&self.blob_path(digest))?;
            blobs.verified.lock().remove(digest);
        }
        Ok(removed.len() as u64)
    }

    fn expire_requests(&self, now: SystemTime) -> Result<()> {
        let limit = age_limit(now, REQUEST_LIFETIME);
        let oldest =
            self.0.catalog.read(|db| db.value::<i64>("SELECT created FROM requests ORDER BY seq LIMIT 1", []))?;
        if oldest.is_some_and(|created| created < limit) {
            let sql = "DELETE FROM requests WHERE seq < coalesce(
                           (SELECT seq FROM requests WHERE created >= ?1 ORDER BY seq LIMIT 1), ?2)";
            self.0.catalog.write(Durability::Lazy, |db| db.run(sql, [limit, i64::MAX]))?;
        }
        Ok(())
    }
}

fn age_limit(now: SystemTime, age: Duration) -> i64 {
    now.checked_sub(age).map_or(0, millis)
}
