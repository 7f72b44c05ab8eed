//! Gives back the space that nothing needs.
//!
//! Rows go first, in lazy transactions. One sync then makes them durable, and only after it are files removed or
//! rewritten: a power cut that brought a row back would otherwise find its data gone.

mod dead;
mod rewrite;

use std::time::{Duration, SystemTime};

use rusqlite::Connection;

use self::dead::Verdict;
use crate::catalog::{Sql, count, int, millis, snapshots};
use crate::{Digest, Durability, Result, Snapshot, Store, durable};

/// An image is added before the template that names it.
pub(crate) const BLOB_GRACE: Duration = Duration::from_secs(3600);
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
        let _alone = self.0.collecting.lock();
        let mut done = Collected { expired: self.expire(options.now)?, ..Collected::default() };
        // Youngest first: a snapshot without children is the cheapest to free.
        let loose = self.0.catalog.read(|db| {
            let mut unheld = Vec::new();
            let sql =
                "SELECT seq FROM snapshots INDEXED BY snapshots_loose WHERE implicit OR deleted ORDER BY seq DESC";
            for seq in db.all(sql, [], |row| count(row, 0))? {
                if !self.0.holds.is_pinned(seq) && !snapshots::is_held(db, seq)? {
                    unheld.push(seq);
                }
            }
            Ok(unheld)
        })?;
        for batch in loose.chunks(BATCH) {
            self.free_batch(batch, &mut done)?;
        }
        done.removed_blobs = self.remove_blobs(options.now)?;
        self.0.flat.trim(&self.0.holds)?;
        done.rewritten_layers = rewrite::run(self, options.thorough)?;
        self.forget_requests(options.now)?;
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
            self.0.spares.forget(seq);
            self.0.flat.remove(seq)?;
            self.0.verified_disks.lock().remove(seq);
        }
        for &seq in &dead_layers {
            durable::remove(&self.0.layout.layer(seq))?;
            self.0.layers.forget(seq);
        }
        done.freed_snapshots += freed.len() as u64;
        done.removed_layers += dead_layers.len() as u64;
        result
    }

    /// Returns the layers that died with the snapshot, or `None` if something holds it after all.
    fn remove_row(&self, seq: u64) -> Result<Option<Vec<u64>>> {
        // Claiming as a writer shuts out sandbox rows as well as pins, and so new children too.
        let claim = |db: &Connection| Ok(if snapshots::is_held(db, seq)? { None } else { self.0.holds.claim(seq) });
        let Some(_claim) = self.0.catalog.write(Durability::Lazy, claim)? else { return Ok(None) };
        let verdict = dead::judge(self, seq)?;
        self.0.catalog.write(Durability::Lazy, |db| {
            let key = [int(seq)];
            let mut dead_layers = Vec::new();
            match verdict {
                Verdict::LastOfTree => {
                    let sql =
                        "DELETE FROM layers WHERE tree = (SELECT tree FROM snapshots WHERE seq = ?) RETURNING seq";
                    dead_layers = db.all(sql, key, |row| count(row, 0))?;
                }
                Verdict::Slots(layers) => {
                    for (layer, slots) in layers {
                        if !slots.save(db, layer)? {
                            dead_layers.push(layer);
                        }
                    }
                }
            }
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
        self.0.drives.forget(&removed);
        for digest in &removed {
            durable::remove(&self.blob_path(digest))?;
            blobs.verified.lock().remove(digest);
        }
        Ok(removed.len() as u64)
    }

    fn forget_requests(&self, now: SystemTime) -> Result<()> {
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
