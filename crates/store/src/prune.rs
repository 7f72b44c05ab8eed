//! Frees space at an operator's request.

use rusqlite::Connection;

use crate::catalog::{BASE_KEY, Sql, count};
use crate::records::snapshots;
use crate::{CollectOptions, Collected, Durability, Error, Result, Store, Tenant, files};

impl Store {
    /// Releases the template roots whose key `keep_root` refuses, drops the caches that no pinned snapshot needs, and
    /// collects thoroughly. Nothing that a user made is deleted. `keep_root` must not call the store.
    pub fn prune(&self, keep_root: impl Fn(&str) -> bool) -> Result<Collected> {
        self.0.catalog.write(Durability::Synced, |db| {
            let keys: Vec<String> = db.column("SELECT DISTINCT key FROM template_roots WHERE key != ?", [BASE_KEY])?;
            let mut refused = keys.iter().filter(|key| !keep_root(key));
            refused.try_for_each(|key| db.run("DELETE FROM template_roots WHERE key = ?", [key]).map(drop))
        })?;
        self.0.spares.clear();
        self.0.flat.trim(&self.0.pins, 0)?;
        let collected = self.collect_with(CollectOptions { thorough: true, ..CollectOptions::default() })?;
        files::wait_for_freed_space(&self.0.data_folder)?;
        Ok(collected)
    }

    /// Whether a pin would keep [`Self::erase_tenant`] from removing a snapshot that no other tenant has used.
    pub fn has_pinned_snapshots(&self, tenant: &Tenant) -> Result<bool> {
        let sql = "SELECT seq FROM snapshots WHERE tenant = ? AND seq NOT IN (SELECT snapshot FROM snapshot_readers)";
        let own = self.0.catalog.read(|db| db.all(sql, [tenant], |row| count(row, 0)))?;
        Ok(own.into_iter().any(|seq| self.0.pins.is_pinned(seq)))
    }

    /// Deletes, durably, all that the tenant has stored, and removes it from the disk and from the catalog's file.
    /// Its sandboxes must have been deleted. After a failure, call it again.
    ///
    /// What other tenants still use of it passes to the operator's tenant, and is collected after them.
    pub fn erase_tenant(&self, tenant: &Tenant) -> Result<()> {
        self.0.catalog.write(Durability::Synced, |db| delete_rows(db, tenant))?;
        self.collect_with(CollectOptions { thorough: true, ..CollectOptions::default() })?;
        // A running collection would hand charges over by the old owners.
        let no_collection = self.0.collecting.lock();
        self.0.catalog.write(Durability::Synced, |db| pass_on_the_rest(db, tenant))?;
        drop(no_collection);
        self.0.catalog.wipe_deleted_rows()?;
        files::wait_for_freed_space(&self.0.data_folder)
    }
}

fn delete_rows(db: &Connection, tenant: &Tenant) -> Result<()> {
    if db.exists("SELECT 1 FROM sandboxes WHERE tenant = ?", [tenant])? {
        return Err(Error::Invalid(format!("the tenant {tenant} still has sandboxes")));
    }
    // A blob keeps only the grace that other tenants have given it.
    let sql = "UPDATE blobs SET added =
                   (SELECT coalesce(max(added), 0) FROM images WHERE digest = blobs.digest AND tenant != ?1)
               WHERE digest IN (
                   SELECT digest FROM images WHERE tenant = ?1
                   UNION SELECT digest FROM template_blobs JOIN templates ON revision = template WHERE tenant = ?1
                   UNION SELECT digest FROM snapshot_blobs JOIN snapshots ON seq = snapshot WHERE tenant = ?1)";
    db.run(sql, [tenant])?;
    for table in ["images", "templates", "requests", "snapshot_readers"] {
        db.run(&format!("DELETE FROM {table} WHERE tenant = ?"), [tenant])?;
    }
    // Other tenants can still roll back to a root that they have started from, until it is collected.
    let sql = "SELECT seq FROM snapshots WHERE tenant = ? AND NOT deleted
               AND seq NOT IN (SELECT snapshot FROM snapshot_readers) ORDER BY seq DESC";
    for seq in db.all(sql, [tenant], |row| count(row, 0))? {
        snapshots::mark_deleted(db, seq)?;
    }
    db.run(
        "UPDATE snapshots SET implicit = 1, name = NULL, expires = NULL, sandbox = NULL WHERE tenant = ?",
        [tenant],
    )?;
    Ok(())
}

/// If the erased tenant is the operator's own, one that uses the same tree takes its place.
fn pass_on_the_rest(db: &Connection, tenant: &Tenant) -> Result<()> {
    for table in ["snapshots", "layers"] {
        let sql = format!(
            "UPDATE {table} AS rest SET tenant = coalesce(
                 nullif(?2, ?1),
                 (SELECT min(tenant) FROM layers WHERE tree = rest.tree AND tenant != ?1),
                 (SELECT min(r.tenant) FROM layers l JOIN snapshot_readers r ON r.snapshot = l.seq WHERE l.tree = rest.tree),
                 ?1)
             WHERE tenant = ?1"
        );
        db.run(&sql, (tenant, Tenant::default()))?;
    }
    // An owner that is also a reader would see the snapshot twice.
    db.run("DELETE FROM snapshot_readers WHERE tenant = (SELECT tenant FROM snapshots WHERE seq = snapshot)", [])?;
    Ok(())
}
