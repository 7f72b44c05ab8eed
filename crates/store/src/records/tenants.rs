//! Which images a tenant may use, and how much it stores.
//!
//! A blob is stored once, whoever added it. Knowing its digest gives a tenant nothing: it must have brought the bytes
//! itself, or have a snapshot or a template that names them.

use std::time::SystemTime;

use rusqlite::Connection;

use crate::blobs::BLOB_GRACE;
use crate::catalog::{Sql, count, millis, now};
use crate::durable::Durability;
use crate::{Digest, Error, Result, Store, Tenant};

/// Whether a snapshot or a template of the tenant `?1` names the blob `b`.
const NAMED: &str = "(
    EXISTS (SELECT 1 FROM template_blobs l CROSS JOIN templates t ON t.revision = l.template
            WHERE l.digest = b.digest AND t.tenant = ?1)
    OR EXISTS (SELECT 1 FROM snapshot_blobs l CROSS JOIN snapshots s ON s.seq = l.snapshot
               WHERE l.digest = b.digest AND s.tenant = ?1))";

/// An image that a tenant brought and doesn't use stops being its own when it would have been collected, so that the
/// tenant neither pays for another's use of the same bytes nor learns of it.
fn grace_start() -> i64 {
    SystemTime::now().checked_sub(BLOB_GRACE).map_or(0, millis)
}

pub(crate) fn add_image(db: &Connection, tenant: &Tenant, digest: &Digest) -> Result<()> {
    // Erasing another tenant may have ended the blob's grace since its bytes were added.
    db.run("UPDATE blobs SET added = ? WHERE digest = ?", (now(), digest))?;
    db.run("INSERT OR REPLACE INTO images VALUES (?, ?, ?)", (tenant, digest, now())).map(drop)
}

impl Store {
    /// Records, durably, that the tenant has brought this blob's bytes.
    pub fn add_image(&self, tenant: &Tenant, image: &crate::BlobPin) -> Result<()> {
        self.0.catalog.write(Durability::Synced, |db| add_image(db, tenant, &image.digest()))
    }

    /// The size of a blob that the tenant may use. Any other is not found.
    pub fn image_size(&self, tenant: &Tenant, digest: &Digest) -> Result<u64> {
        let sql = format!(
            "SELECT bytes FROM blobs b WHERE digest = ?2 AND (
                 EXISTS (SELECT 1 FROM images WHERE tenant = ?1 AND digest = ?2 AND added >= ?3)
                 OR EXISTS (SELECT 1 FROM template_blobs l CROSS JOIN templates t ON t.revision = l.template
                            WHERE l.digest = ?2 AND t.shared)
                 OR {NAMED})"
        );
        let bytes = self.0.catalog.read(|db| db.one(&sql, (tenant, digest, grace_start()), |row| count(row, 0)))?;
        bytes.ok_or_else(|| Error::not_found("image", digest))
    }

    /// The space that the tenant's snapshots take, deleted ones too until they are collected, and the images that it
    /// brought.
    pub fn stored_bytes(&self, tenant: &Tenant) -> Result<u64> {
        let sql = format!(
            "SELECT (SELECT coalesce(sum(file_bytes - dead_bytes), 0) FROM layers WHERE tenant = ?1)
                  + (SELECT max(coalesce(sum(disk_charge), 0), 0) FROM snapshots WHERE tenant = ?1)
                  + (SELECT coalesce(sum(b.bytes), 0) FROM images i CROSS JOIN blobs b ON b.digest = i.digest
                     WHERE i.tenant = ?1 AND (i.added >= ?2 OR {NAMED}))"
        );
        Ok(self.0.catalog.read(|db| db.one(&sql, (tenant, grace_start()), |row| count(row, 0)))?.unwrap_or(0))
    }

    /// Those that own anything, by name.
    pub fn tenants(&self) -> Result<Vec<Tenant>> {
        let sql = "SELECT tenant FROM layers UNION SELECT tenant FROM images UNION SELECT tenant FROM templates
                   UNION SELECT tenant FROM sandboxes ORDER BY 1";
        self.0.catalog.read(|db| db.column(sql, []))
    }
}
