//! Templates, and the root snapshot that each keeps per size and runtime.

use std::time::SystemTime;

use rusqlite::{Connection, Params};

use super::snapshots;
use crate::catalog::{BASE_KEY, Sql, count, int, now, page_size, time};
use crate::durable::Durability;
use crate::{Digest, Error, Name, Result, Snapshot, SnapshotId, Store, Tenant, blobs, limits};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    pub tenant: Tenant,
    pub name: Name,
    /// New each time that its blobs or its `meta` change.
    pub revision: u64,
    pub blobs: Vec<Digest>,
    pub meta: String,
    pub shared: bool,
    pub options: String,
    pub created: SystemTime,
}

#[derive(Clone, Debug)]
pub struct NewTemplate {
    pub tenant: Tenant,
    pub name: Name,
    pub blobs: Vec<Digest>,
    /// What its roots are made from.
    pub meta: String,
    /// Every tenant finds it that has none of this name. No two shared templates have one name.
    pub shared: bool,
    /// Opaque like `meta`, but a change keeps the roots.
    pub options: String,
    /// A snapshot that it holds, deleted or not. The caller must have pinned it, and `meta` must name it.
    pub base: Option<SnapshotId>,
}

/// Makes a new snapshot a template's root. If the template was replaced or deleted since `revision` was read, the
/// snapshot is an ordinary implicit one instead.
#[derive(Clone, Debug)]
pub struct TemplateRoot {
    pub revision: u64,
    pub key: String,
}

fn all_where(db: &Connection, condition: &str, params: impl Params) -> Result<Vec<Template>> {
    let sql = format!("SELECT tenant, name, revision, meta, shared, options, created FROM templates WHERE {condition}");
    let mut found = db.all(&sql, params, |row| {
        Ok(Template {
            tenant: row.get(0)?,
            name: row.get(1)?,
            revision: count(row, 2)?,
            blobs: Vec::new(),
            meta: row.get(3)?,
            shared: row.get(4)?,
            options: row.get(5)?,
            created: time(row.get(6)?),
        })
    })?;
    for template in &mut found {
        let sql = "SELECT digest FROM template_blobs WHERE template = ? ORDER BY position";
        template.blobs = db.column(sql, [int(template.revision)])?;
    }
    Ok(found)
}

fn own(db: &Connection, tenant: &Tenant, name: &Name) -> Result<Option<Template>> {
    Ok(all_where(db, "tenant = ? AND name = ?", (tenant, name))?.pop())
}

fn shared(db: &Connection, name: &Name) -> Result<Option<Template>> {
    Ok(all_where(db, "shared AND name = ?", [name])?.pop())
}

fn get(db: &Connection, tenant: &Tenant, name: &Name) -> Result<Template> {
    match own(db, tenant, name)? {
        Some(template) => Ok(template),
        None => shared(db, name)?.ok_or_else(|| Error::not_found("template", name)),
    }
}

fn remove(db: &Connection, tenant: &Tenant, name: &Name) -> Result<bool> {
    Ok(db.run("DELETE FROM templates WHERE tenant = ? AND name = ?", (tenant, name))? > 0)
}

pub(crate) fn set_root(db: &Connection, root: &TemplateRoot, snapshot: u64) -> Result<()> {
    limits::check("the size of the root's key", root.key.len(), limits::KEY_BYTES)?;
    let sql = "INSERT OR REPLACE INTO template_roots SELECT revision, ?, ? FROM templates WHERE revision = ?";
    db.run(sql, (&root.key, int(snapshot), int(root.revision)))?;
    Ok(())
}

impl Store {
    /// Creates or replaces a template, durably. With the same blobs and `meta` it keeps its revision and its roots.
    pub fn put_template(&self, new: &NewTemplate) -> Result<Template> {
        let NewTemplate { tenant, name, blobs, meta, options, .. } = new;
        limits::check_meta(meta)?;
        limits::check_meta(options)?;
        self.0.catalog.write(Durability::Synced, |db| {
            if new.shared && shared(db, name)?.is_some_and(|other| other.tenant != *tenant) {
                return Err(Error::NameTaken(name.to_string()));
            }
            if let Some(same) = own(db, tenant, name)?.filter(|old| old.blobs == *blobs && old.meta == *meta) {
                let sql = "UPDATE templates SET shared = ?, options = ? WHERE revision = ?";
                db.run(sql, (new.shared, options, int(same.revision)))?;
            } else {
                remove(db, tenant, name)?;
                db.run(
                    "INSERT INTO templates (tenant, name, shared, created, meta, options) VALUES (?, ?, ?, ?, ?, ?)",
                    (tenant, name, new.shared, now(), meta, options),
                )?;
                let revision = db.last_insert_rowid();
                blobs::link(db, "INSERT INTO template_blobs VALUES (?, ?, ?)", revision, blobs)?;
                let sql = "INSERT INTO template_roots SELECT ?, ?, seq FROM snapshots WHERE id = ?";
                db.run(sql, (revision, BASE_KEY, &new.base))?;
            }
            get(db, tenant, name)
        })
    }

    /// The tenant's own template of this name, or else the shared one.
    pub fn template(&self, tenant: &Tenant, name: &Name) -> Result<Template> {
        self.0.catalog.read(|db| get(db, tenant, name))
    }

    /// Up to `limit` of the templates that [`Self::template`] finds, whose names sort after `after`.
    pub fn templates(&self, tenant: &Tenant, after: Option<&Name>, limit: usize) -> Result<Vec<Template>> {
        self.0.catalog.read(|db| {
            let sql = "SELECT name FROM templates WHERE tenant = ?1 AND name > ?2
                       UNION SELECT name FROM templates WHERE shared AND name > ?2 ORDER BY name LIMIT ?3";
            let names = db.column(sql, (tenant, after.map_or("", Name::as_str), page_size(limit)?))?;
            names.iter().map(|name| get(db, tenant, name)).collect()
        })
    }

    /// Every tenant's templates that have `options`.
    pub fn templates_with_options(&self) -> Result<Vec<Template>> {
        self.0.catalog.read(|db| all_where(db, "options != ''", []))
    }

    /// Deletes the tenant's own template, and never another's shared one.
    pub fn delete_template(&self, tenant: &Tenant, name: &Name) -> Result<()> {
        let found = self.0.catalog.write(Durability::Synced, |db| remove(db, tenant, name))?;
        if found { Ok(()) } else { Err(Error::not_found("template", name)) }
    }

    /// Deletes a template, if it is still there. Its blobs go as soon as nothing else names them, however new they are.
    pub fn evict_template(&self, revision: u64) -> Result<()> {
        self.0.catalog.write(Durability::Lazy, |db| {
            let sql =
                "UPDATE blobs SET added = 0 WHERE digest IN (SELECT digest FROM template_blobs WHERE template = ?)";
            db.run(sql, [int(revision)])?;
            db.run("DELETE FROM templates WHERE revision = ?", [int(revision)]).map(drop)
        })
    }

    /// About what a template's roots and its base take: their own memory, and the data of the largest disk.
    pub fn template_root_bytes(&self, revision: u64) -> Result<u64> {
        let sql = "SELECT coalesce(sum(memory_bytes) + max(disk_data), 0) FROM snapshots
                   WHERE seq IN (SELECT snapshot FROM template_roots WHERE template = ?)";
        Ok(self.0.catalog.read(|db| db.one(sql, [int(revision)], |row| count(row, 0)))?.unwrap_or(0))
    }

    pub fn template_root(&self, revision: u64, key: &str) -> Result<Option<Snapshot>> {
        self.0.catalog.read(|db| {
            let sql = "SELECT snapshot FROM template_roots WHERE template = ? AND key = ?";
            let seq = db.one(sql, (int(revision), key), |row| count(row, 0))?;
            seq.map(|seq| Ok(snapshots::load(db, seq)?.snapshot)).transpose()
        })
    }
}
