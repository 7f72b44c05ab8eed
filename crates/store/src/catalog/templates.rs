//! Templates, and the root snapshot that each keeps per size and runtime.

use std::time::SystemTime;

use rusqlite::Connection;

use super::{Durability, Sql, TENANT, count, int, now, page_size, snapshots, time};
use crate::{Digest, Error, Name, Result, Snapshot, Store, blobs, limits};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    pub name: Name,
    /// New each time that the template is replaced.
    pub revision: u64,
    pub blobs: Vec<Digest>,
    pub meta: String,
    pub created: SystemTime,
}

/// Makes a new snapshot a template's root. If the template was replaced or deleted since `revision` was read, the
/// snapshot is an ordinary implicit one instead.
#[derive(Clone, Debug)]
pub struct TemplateRoot {
    pub revision: u64,
    pub key: String,
}

fn find(db: &Connection, name: &Name) -> Result<Option<Template>> {
    let sql = "SELECT revision, meta, created FROM templates WHERE tenant = ? AND name = ?";
    let row = db.one(sql, (TENANT, name), |row| Ok((count(row, 0)?, row.get(1)?, time(row.get(2)?))))?;
    let Some((revision, meta, created)) = row else { return Ok(None) };
    let blobs = db.column("SELECT digest FROM template_blobs WHERE template = ? ORDER BY position", [int(revision)])?;
    Ok(Some(Template { name: name.clone(), revision, blobs, meta, created }))
}

fn get(db: &Connection, name: &Name) -> Result<Template> {
    find(db, name)?.ok_or_else(|| Error::not_found("template", name))
}

fn remove(db: &Connection, name: &Name) -> Result<bool> {
    Ok(db.run("DELETE FROM templates WHERE tenant = ? AND name = ?", (TENANT, name))? > 0)
}

pub(crate) fn set_root(db: &Connection, root: &TemplateRoot, snapshot: u64) -> Result<()> {
    limits::check("the size of the root's key", root.key.len(), limits::KEY_BYTES)?;
    let sql = "INSERT OR REPLACE INTO template_roots SELECT revision, ?, ? FROM templates WHERE revision = ?";
    db.run(sql, (&root.key, int(snapshot), int(root.revision)))?;
    Ok(())
}

impl Store {
    /// Creates or replaces a template, durably. Putting the same blobs and `meta` again keeps it and its roots.
    pub fn put_template(&self, name: &Name, blobs: &[Digest], meta: &str) -> Result<Template> {
        limits::check_meta(meta)?;
        self.0.catalog.write(Durability::Synced, |db| {
            if let Some(same) = find(db, name)?.filter(|old| old.blobs == blobs && old.meta == meta) {
                return Ok(same);
            }
            remove(db, name)?;
            db.run(
                "INSERT INTO templates (tenant, name, created, meta) VALUES (?, ?, ?, ?)",
                (TENANT, name, now(), meta),
            )?;
            blobs::link(db, "INSERT INTO template_blobs VALUES (?, ?, ?)", db.last_insert_rowid(), blobs)?;
            get(db, name)
        })
    }

    pub fn template(&self, name: &Name) -> Result<Template> {
        self.0.catalog.read(|db| get(db, name))
    }

    /// Up to `limit` templates whose names sort after `after`.
    pub fn templates(&self, after: Option<&Name>, limit: usize) -> Result<Vec<Template>> {
        self.0.catalog.read(|db| {
            let sql = "SELECT name FROM templates WHERE tenant = ? AND name > ? ORDER BY name LIMIT ?";
            let names = db.column(sql, (TENANT, after.map_or("", Name::as_str), page_size(limit)?))?;
            names.iter().map(|name| get(db, name)).collect()
        })
    }

    pub fn delete_template(&self, name: &Name) -> Result<()> {
        let found = self.0.catalog.write(Durability::Synced, |db| remove(db, name))?;
        if found { Ok(()) } else { Err(Error::not_found("template", name)) }
    }

    pub fn template_root(&self, name: &Name, key: &str) -> Result<Option<Snapshot>> {
        self.0.catalog.read(|db| {
            let sql = "SELECT r.snapshot FROM templates t JOIN template_roots r ON r.template = t.revision
                       WHERE t.tenant = ? AND t.name = ? AND r.key = ?";
            let seq = db.one(sql, (TENANT, name, key), |row| count(row, 0))?;
            seq.map(|seq| Ok(snapshots::load(db, seq)?.snapshot)).transpose()
        })
    }
}
