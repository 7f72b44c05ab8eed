//! Tenants' secrets and the proxy's own key, sealed with AES-256-GCM. Requests read them from memory.
//!
//! The folder holds `key` and `secrets.db`. A row's tenant and name are sealed in with it, so none can be moved.

use std::{
    collections::HashMap,
    fmt,
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
    sync::Arc,
    time::SystemTime,
};

use parking_lot::{Mutex, RwLock};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rusqlite::{Connection, params};
use sandtree_net::{AuthorityKeys, Secret};
use sandtree_store::{Name, Tenant};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::error::{Error, Reason, Result};

pub const SECRETS_PER_TENANT: usize = 256;
const FORMAT: u32 = 1;
const SCHEMA: &str = "
    BEGIN;
    CREATE TABLE sealed (
        seq INTEGER PRIMARY KEY AUTOINCREMENT,
        tenant TEXT NOT NULL,
        name TEXT NOT NULL,
        bytes BLOB NOT NULL,
        UNIQUE (tenant, name)
    ) STRICT;
    PRAGMA user_version = 1;
    COMMIT;";
/// The row of the proxy's certificate and key. No tenant has an empty name.
const AUTHORITY: Place<'static> = ("", "authority");

/// A row's tenant and name.
type Place<'a> = (&'a str, &'a str);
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
pub struct Kept {
    /// Orders the list.
    pub seq: i64,
    pub name: String,
    pub secret: Arc<Secret>,
    pub updated: SystemTime,
}

pub struct Vault {
    /// Held throughout a change, so that memory changes in the order of the file.
    file: Mutex<Sealed>,
    tenants: RwLock<HashMap<Tenant, HashMap<String, Kept>>>,
}

pub fn not_found(name: &str) -> Error {
    Error::new(Reason::SecretNotFound, format!("there is no secret {name:?}"))
}

fn of_sqlite(error: rusqlite::Error) -> Error {
    match error.sqlite_error_code() {
        Some(rusqlite::ErrorCode::DiskFull) => Error::new(Reason::HostFull, "the disk has no room for the secret"),
        _ => Error::of_host(&error),
    }
}

impl Vault {
    /// Makes what is missing at the first start. It blocks.
    pub fn open(folder: &Path) -> Result<(Self, AuthorityKeys)> {
        let file = Sealed::open(folder)?;
        let (mut tenants, mut authority) = (HashMap::<_, HashMap<_, _>>::new(), None);
        for (seq, tenant, name, bytes) in file.rows().map_err(of_sqlite)? {
            let place = (tenant.as_str(), name.as_str());
            if place == AUTHORITY {
                authority = Some(file.unseal(place, bytes)?);
                continue;
            }
            let Stored { hosts, header, value, updated } = file.unseal(place, bytes)?;
            let kept = Kept { seq, name: name.clone(), secret: Secret::new(&hosts, &header, &value)?.into(), updated };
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

    /// Oldest first.
    pub fn list(&self, tenant: &Tenant) -> Vec<Kept> {
        let mut all: Vec<_> = self.tenants.read().get(tenant).into_iter().flat_map(HashMap::values).cloned().collect();
        all.sort_by_key(|kept| kept.seq);
        all
    }

    /// It blocks.
    pub fn put(&self, tenant: &Tenant, name: &Name, hosts: &[String], header: &str, value: String) -> Result<Kept> {
        let (secret, name, updated) = (Secret::new(hosts, header, &value)?, name.to_string(), SystemTime::now());
        let file = self.file.lock();
        if self.get(tenant, &name).is_none() && self.list(tenant).len() >= SECRETS_PER_TENANT {
            let message = format!("tenant {tenant} has {SECRETS_PER_TENANT} secrets, which is the most");
            return Err(Error::new(Reason::LimitReached, message));
        }
        let stored = Stored { hosts: secret.hosts(), header: secret.header().into(), value, updated };
        let seq = file.put((tenant.as_str(), &name), &stored)?;
        let kept = Kept { seq, name: name.clone(), secret: secret.into(), updated };
        self.tenants.write().entry(tenant.clone()).or_default().insert(name, kept.clone());
        Ok(kept)
    }

    /// It blocks.
    pub fn delete(&self, tenant: &Tenant, name: &str) -> Result<()> {
        let file = self.file.lock();
        self.get(tenant, name).ok_or_else(|| not_found(name))?;
        file.db
            .execute("DELETE FROM sealed WHERE tenant = ? AND name = ?", [tenant.as_str(), name])
            .map_err(of_sqlite)?;
        self.tenants.write().get_mut(tenant).and_then(|secrets| secrets.remove(name));
        Ok(())
    }
}

impl fmt::Debug for Vault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vault").finish_non_exhaustive()
    }
}

struct Sealed {
    db: Connection,
    key: LessSafeKey,
}

fn private_file(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path)
}

fn make_key(folder: &Path) -> io::Result<Vec<u8>> {
    let (key, new) = (rand::random::<[u8; 32]>(), folder.join("key.new"));
    let mut file = private_file(&new)?;
    file.write_all(&key)?;
    file.sync_all()?;
    fs::rename(new, folder.join("key"))?;
    folder.ancestors().take(2).try_for_each(|folder| File::open(folder)?.sync_all())?;
    Ok(key.into())
}

fn bound_to((tenant, name): Place<'_>) -> Aad<String> {
    Aad::from(format!("{tenant}/{name}"))
}

impl Sealed {
    fn open(folder: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let path = folder.join("secrets.db");
        private_file(&path)?;
        let db = Connection::open(path).map_err(of_sqlite)?;
        db.pragma_update(None, "secure_delete", true).map_err(of_sqlite)?;
        let format: u32 = db.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(of_sqlite)?;
        if format > FORMAT {
            return Err(Error::new(
                Reason::Incompatible,
                format!("secrets.db has format {format}, from a newer Sandtree"),
            ));
        }
        let key = match fs::read(folder.join("key")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && format == 0 => make_key(folder)?,
            read => read.map_err(|error| damaged(format!("its key can't be read ({error})")))?,
        };
        let key = UnboundKey::new(&AES_256_GCM, &key).map_err(|_| damaged("its key does not have 32 bytes"))?;
        if format == 0 {
            db.execute_batch(SCHEMA).map_err(of_sqlite)?;
        }
        Ok(Self { db, key: LessSafeKey::new(key) })
    }

    fn rows(&self) -> rusqlite::Result<Vec<Row>> {
        self.db.prepare("SELECT seq, tenant, name, bytes FROM sealed")?.query_map([], |row| row.try_into())?.collect()
    }

    /// The bytes are the nonce, then the sealed JSON. Gives the row's place in the list.
    fn put(&self, place: Place<'_>, value: &impl Serialize) -> Result<i64> {
        let (nonce, mut bytes) = (rand::random::<[u8; NONCE_LEN]>(), serde_json::to_vec(value)?);
        let sealed =
            self.key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), bound_to(place), &mut bytes);
        sealed.map_err(|_| Error::internal("could not encrypt a secret"))?;
        let insert =
            "INSERT INTO sealed (tenant, name, bytes) VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET bytes = ?3";
        self.db.execute(insert, params![place.0, place.1, [&nonce, &bytes[..]].concat()]).map_err(of_sqlite)?;
        self.db
            .query_row("SELECT seq FROM sealed WHERE tenant = ? AND name = ?", place, |row| row.get(0))
            .map_err(of_sqlite)
    }

    fn unseal<T: DeserializeOwned>(&self, place: Place<'_>, mut bytes: Vec<u8>) -> Result<T> {
        let opened = bytes.split_first_chunk_mut().and_then(|(nonce, rest)| {
            let plain = self.key.open_in_place(Nonce::assume_unique_for_key(*nonce), bound_to(place), rest).ok()?;
            serde_json::from_slice(plain).ok()
        });
        opened.ok_or_else(|| damaged(format!("its key does not open {}/{}", place.0, place.1)))
    }
}

fn damaged(what: impl fmt::Display) -> Error {
    Error::new(
        Reason::Damaged,
        format!("{what}; restore the folder from a backup, or remove it and put the secrets again"),
    )
}
