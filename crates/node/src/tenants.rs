//! Which tenants exist or were deleted, and the quotas that the API has given them. `tenants.db` holds all that.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::SystemTime};

use parking_lot::{Mutex, RwLock};
use sandtree_common::{Error, Reason, Result};
use sandtree_store::Tenant;
use tokio::sync::watch;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use crate::{
    database, model,
    quota::{Quota, Quotas},
};

/// `quota` is JSON.
const SCHEMA: &str = "
    CREATE TABLE tenants (name TEXT PRIMARY KEY, created INTEGER NOT NULL, quota TEXT NOT NULL) STRICT;
    CREATE TABLE deletions (name TEXT NOT NULL, next_generation INTEGER PRIMARY KEY) STRICT;";

#[derive(Debug, Clone)]
pub struct TenantInfo {
    pub name: Tenant,
    pub created: SystemTime,
    /// As it applies, with the configuration file's values where the API has set none.
    pub quota: Quota,
}

#[derive(Debug, Clone)]
struct Entry {
    created: SystemTime,
    requests: TaskTracker,
    deleting: CancellationToken,
}

/// While one is held, its tenant's deletion waits.
#[derive(Debug, Clone)]
pub struct TenantGuard {
    _request: TaskTrackerToken,
    pub deleting: CancellationToken,
}

#[derive(Debug)]
pub struct Tenants {
    /// Held throughout a change, so that memory changes in the order of the file.
    db: Mutex<rusqlite::Connection>,
    known: RwLock<BTreeMap<Tenant, Entry>>,
    quotas: Arc<Quotas>,
    /// Only the operator's tenant may exist.
    is_single: bool,
    /// The oldest first, each with the generation of the next tenant of that name.
    pub deletions: watch::Sender<Vec<(Tenant, i64)>>,
}

pub fn no_tenant(name: &Tenant) -> Error {
    Error::new(Reason::TenantNotFound, format!("there is no tenant {name}; `sandtree tenants create {name}` makes it"))
}

impl Tenants {
    /// Blocks.
    pub fn open(folder: &Path, quotas: Arc<Quotas>, is_single: bool) -> Result<Self> {
        let db = database::open(&folder.join("tenants.db"), "PRAGMA secure_delete = ON", SCHEMA)?;
        let rows = db.prepare("SELECT * FROM tenants")?.query_map([], |row| row.try_into())?.collect::<Vec<_>>();
        let query = "SELECT * FROM deletions ORDER BY next_generation";
        let deletions = db.prepare(query)?.query_map([], |row| row.try_into())?.collect::<rusqlite::Result<_>>()?;
        let tenants = Self {
            db: Mutex::new(db),
            known: RwLock::default(),
            quotas,
            is_single,
            deletions: watch::Sender::new(deletions),
        };
        for row in rows {
            let (name, created, quota): (Tenant, i64, String) = row?;
            tenants.check_allowed(&name)?;
            tenants.remember(name, created, model::decode(&quota)?);
        }
        Ok(tenants)
    }

    fn check_allowed(&self, name: &Tenant) -> Result<()> {
        if self.is_single && *name != Tenant::default() {
            return Err(Error::denied(format!(
                "tenant {name} would share the host's kernel with the others, so one fault in it could expose them all; \
                 to accept that, set `tenants_may_share_kernel = true` under [daemon] in config.toml"
            )));
        }
        Ok(())
    }

    fn remember(&self, name: Tenant, created: i64, quota: Quota) {
        self.quotas.accounts().overrides.insert(name.clone(), quota);
        let (requests, deleting) = Default::default();
        self.known.write().entry(name).or_insert(Entry { created: database::from_millis(created), requests, deleting });
    }

    pub fn exists(&self, name: &Tenant) -> bool {
        self.known.read().contains_key(name)
    }

    pub fn get(&self, name: &Tenant) -> Result<TenantInfo> {
        let created = self.known.read().get(name).ok_or_else(|| no_tenant(name))?.created;
        Ok(TenantInfo { name: name.clone(), created, quota: self.quotas.accounts().quota(name) })
    }

    pub fn generation(&self, name: &Tenant) -> u64 {
        self.deletions.borrow().iter().rfind(|(deleted, _)| deleted == name).map_or(0, |(_, next)| next.cast_unsigned())
    }

    pub fn names(&self) -> Vec<Tenant> {
        self.known.read().keys().cloned().collect()
    }

    /// Returns false, and changes nothing, if it exists. Blocks.
    pub fn create(&self, name: &Tenant, quota: Quota) -> Result<bool> {
        self.check_allowed(name)?;
        let (db, now) = (self.db.lock(), database::to_millis(SystemTime::now()));
        let is_new =
            db.execute("INSERT OR IGNORE INTO tenants VALUES (?, ?, ?)", (name, now, model::encode(&quota)?))? > 0;
        if is_new {
            self.remember(name.clone(), now, quota);
        }
        Ok(is_new)
    }

    /// Blocks.
    pub fn update(&self, name: &Tenant, change: impl FnOnce(Quota) -> Quota) -> Result<()> {
        let db = self.db.lock();
        let quota = change(self.quotas.accounts().overrides.get(name).cloned().ok_or_else(|| no_tenant(name))?);
        db.execute("UPDATE tenants SET quota = ? WHERE name = ?", (model::encode(&quota)?, name))?;
        self.remember(name.clone(), 0, quota);
        Ok(())
    }

    pub fn enter(&self, name: &Tenant) -> Result<TenantGuard> {
        let known = self.known.read();
        let Entry { requests, deleting, .. } = known.get(name).ok_or_else(|| no_tenant(name))?;
        // In this order, so that a deletion either waits for this request or refuses it.
        let guard = TenantGuard { _request: requests.token(), deleting: deleting.clone() };
        match deleting.is_cancelled() {
            true => Err(Error::new(Reason::TenantNotFound, format!("tenant {name} is being deleted"))),
            false => Ok(guard),
        }
    }

    /// Refuses the tenant's requests from now on, and gives those that are under way.
    pub fn close(&self, name: &Tenant) -> Result<TaskTracker> {
        let Entry { requests, deleting, .. } = self.known.read().get(name).cloned().ok_or_else(|| no_tenant(name))?;
        deleting.cancel();
        requests.close();
        Ok(requests)
    }

    /// Blocks.
    pub fn remove(&self, name: &Tenant) -> Result<()> {
        let mut db = self.db.lock();
        // From the clock, so that no generation is given twice even after this file is restored from a backup.
        let after_last = self.deletions.borrow().last().map_or(1, |(_, last)| last + 1);
        let (next, change) = (database::to_millis(SystemTime::now()).max(after_last), db.transaction()?);
        change.execute("DELETE FROM tenants WHERE name = ?", [name])?;
        change.execute("INSERT INTO deletions VALUES (?, ?)", (name, next))?;
        change.commit()?;
        self.deletions.send_modify(|all| all.push((name.clone(), next)));
        self.known.write().remove(name);
        self.quotas.accounts().overrides.remove(name);
        Ok(())
    }
}
