//! Tenants' secrets and the proxy's own key, sealed with AES-256-GCM. Requests read them from memory.
//!
//! The folder holds `key` and `secrets.db`. A row's tenant and name are sealed in with it, so none can be moved.

use std::{
    collections::HashMap,
    fmt,
    fs::{self, DirBuilder},
    io::{self},
    os::unix::fs::DirBuilderExt,
    path::Path,
    sync::Arc,
    time::SystemTime,
};

use parking_lot::{Mutex, RwLock};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rusqlite::{Connection, params};
use sandtree_common::{Error, Reason, Result, bail};
use sandtree_net::{AuthorityKeys, Secret};
use sandtree_store::{Name, Tenant};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::database;

pub const SECRETS_PER_TENANT: usize = 256;
const SCHEMA: &str = "CREATE TABLE sealed (
        seq INTEGER PRIMARY KEY AUTOINCREMENT,
        tenant TEXT NOT NULL,
        name TEXT NOT NULL,
        bytes BLOB NOT NULL,
        UNIQUE (tenant, name)
    ) STRICT;";
/// The row of the proxy's certificate and key. No tenant has an empty name.
const AUTHORITY: RowKey<'static> = ("", "authority");

/// A row's tenant and name.
type RowKey<'a> = (&'a str, &'a str);
/// The table's columns, in order.
type Row = (i64, String, String, Vec<u8>);

#[derive(Serialize, Deserialize)]
struct Stored {
    hosts: Vec<String>,
    header: String,
    value: String,
    updated: SystemTime,
}

#[derive(Debug, Clone)]
pub struct StoredSecret {
    /// Orders the list.
    pub seq: i64,
    pub name: String,
    pub secret: Arc<Secret>,
    pub updated: SystemTime,
}

pub struct Vault {
    /// Held throughout a change, so that memory changes in the order of the file.
    file: Mutex<EncryptedFile>,
    tenants: RwLock<HashMap<Tenant, HashMap<String, StoredSecret>>>,
}

pub fn not_found(name: &str) -> Error {
    Error::new(Reason::SecretNotFound, format!("there is no secret {name:?}"))
}

impl Vault {
    /// Makes what is missing at the first start. It blocks.
    pub fn open(folder: &Path) -> Result<(Self, AuthorityKeys)> {
        let file = EncryptedFile::open(folder)?;
        let (mut tenants, mut authority) = (HashMap::<_, HashMap<_, _>>::new(), None);
        for (seq, tenant, name, bytes) in file.rows()? {
            let place = (tenant.as_str(), name.as_str());
            if place == AUTHORITY {
                authority = Some(file.unseal(place, bytes)?);
                continue;
            }
            let Stored { hosts, header, value, updated } = file.unseal(place, bytes)?;
            let kept =
                StoredSecret { seq, name: name.clone(), secret: Secret::new(&hosts, &header, &value)?.into(), updated };
            tenants.entry(tenant.parse()?).or_default().insert(name, kept);
        }
        let (certificate, private_key) = match authority {
            Some(kept) => kept,
            None => {
                let AuthorityKeys { certificate, private_key } = AuthorityKeys::generate()?;
                file.put(AUTHORITY, &(&certificate, &private_key))?;
                (certificate, private_key)
            }
        };
        Ok((Self { file: file.into(), tenants: tenants.into() }, AuthorityKeys { certificate, private_key }))
    }

    pub fn get(&self, tenant: &Tenant, name: &str) -> Option<Arc<Secret>> {
        Some(self.tenants.read().get(tenant)?.get(name)?.secret.clone())
    }

    pub fn tenants(&self) -> Vec<Tenant> {
        let all = self.tenants.read();
        all.iter().filter(|(_, secrets)| !secrets.is_empty()).map(|(tenant, _)| tenant.clone()).collect()
    }

    /// Oldest first.
    pub fn list(&self, tenant: &Tenant) -> Vec<StoredSecret> {
        let mut all: Vec<_> = self.tenants.read().get(tenant).into_iter().flat_map(HashMap::values).cloned().collect();
        all.sort_by_key(|kept| kept.seq);
        all
    }

    /// It blocks.
    pub fn put(
        &self,
        tenant: &Tenant,
        name: &Name,
        hosts: &[String],
        header: &str,
        value: String,
    ) -> Result<StoredSecret> {
        let (secret, name, updated) = (Secret::new(hosts, header, &value)?, name.to_string(), SystemTime::now());
        let file = self.file.lock();
        if self.get(tenant, &name).is_none() && self.list(tenant).len() >= SECRETS_PER_TENANT {
            bail!(LimitReached, "tenant {tenant} has {SECRETS_PER_TENANT} secrets, which is the most");
        }
        let stored = Stored { hosts: secret.hosts(), header: secret.header().into(), value, updated };
        let seq = file.put((tenant.as_str(), &name), &stored)?;
        let kept = StoredSecret { seq, name: name.clone(), secret: secret.into(), updated };
        self.tenants.write().entry(tenant.clone()).or_default().insert(name, kept.clone());
        Ok(kept)
    }

    /// It blocks.
    pub fn delete(&self, tenant: &Tenant, name: &str) -> Result<()> {
        let file = self.file.lock();
        self.get(tenant, name).ok_or_else(|| not_found(name))?;
        file.db.execute("DELETE FROM sealed WHERE tenant = ? AND name = ?", [tenant.as_str(), name])?;
        self.tenants.write().get_mut(tenant).and_then(|secrets| secrets.remove(name));
        Ok(())
    }

    /// Blocks.
    pub fn erase(&self, tenant: &Tenant) -> Result<()> {
        let file = self.file.lock();
        file.db.execute("DELETE FROM sealed WHERE tenant = ?", [tenant.as_str()])?;
        self.tenants.write().remove(tenant);
        Ok(database::wipe_deleted_rows(&file.db)?)
    }
}

impl fmt::Debug for Vault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vault").finish_non_exhaustive()
    }
}

struct EncryptedFile {
    db: Connection,
    key: LessSafeKey,
}

fn bound_to((tenant, name): RowKey<'_>) -> Aad<String> {
    Aad::from(format!("{tenant}/{name}"))
}

impl EncryptedFile {
    fn open(folder: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let db = database::open(&folder.join("secrets.db"), "PRAGMA secure_delete = ON", SCHEMA)?;
        let is_empty = !db.prepare("SELECT 1 FROM sealed")?.exists([])?;
        let key = match fs::read(folder.join("key")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && is_empty => {
                let key = rand::random::<[u8; 32]>();
                database::create_key_file(&folder.join("key"), &key).map(|()| key.into())?
            }
            read => read.map_err(|error| damaged(format!("its key can't be read ({error})")))?,
        };
        let key = UnboundKey::new(&AES_256_GCM, &key).map_err(|_| damaged("its key does not have 32 bytes"))?;

        Ok(Self { db, key: LessSafeKey::new(key) })
    }

    fn rows(&self) -> rusqlite::Result<Vec<Row>> {
        self.db.prepare("SELECT seq, tenant, name, bytes FROM sealed")?.query_map([], |row| row.try_into())?.collect()
    }

    /// The bytes are the nonce, then the sealed JSON. Gives the row's place in the list.
    fn put(&self, place: RowKey<'_>, value: &impl Serialize) -> Result<i64> {
        let (nonce, mut bytes) = (rand::random::<[u8; NONCE_LEN]>(), serde_json::to_vec(value)?);
        let sealed =
            self.key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), bound_to(place), &mut bytes);
        sealed.map_err(|_| Error::internal("could not encrypt a secret"))?;
        let insert =
            "INSERT INTO sealed (tenant, name, bytes) VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET bytes = ?3";
        self.db.execute(insert, params![place.0, place.1, [&nonce, &bytes[..]].concat()])?;
        Ok(self.db.query_row("SELECT seq FROM sealed WHERE tenant = ? AND name = ?", place, |row| row.get(0))?)
    }

    fn unseal<T: DeserializeOwned>(&self, place: RowKey<'_>, mut bytes: Vec<u8>) -> Result<T> {
        let opened = bytes.split_first_chunk_mut().and_then(|(nonce, rest)| {
            let plain = self.key.open_in_place(Nonce::assume_unique_for_key(*nonce), bound_to(place), rest).ok()?;
            serde_json::from_slice(plain).ok()
        });
        opened.ok_or_else(|| damaged(format!("its key does not open {}/{}", place.0, place.1)))
    }
}

fn damaged(what: impl fmt::Display) -> Error {
    let advice = "restore the folder from a backup, or remove it and put the secrets again";
    Error::new(Reason::Damaged, format!("{what}; {advice}"))
}
