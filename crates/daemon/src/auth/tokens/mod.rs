//! The tokens that the daemon has made. Calls are checked against memory; only making and revoking touch the disk.

mod credential;
mod file;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    sync::Arc,
    time::SystemTime,
};

pub use credential::Credential;
use file::TokenFile;
use parking_lot::{Mutex, RwLock};
use sandtree_common::{Result, bail, limits};
use sandtree_node::{Caller, Role};
use sandtree_proxy::TOKEN_PREFIX;
use sandtree_store::{SandboxId, Tenant};
use tokio_util::sync::CancellationToken;

use super::{Hash, hash};

const ID_PREFIX: &str = "tk-";
const TOKENS_PER_TENANT: usize = 10_000;
const TOKEN_DESCRIPTION_BYTES: usize = 256;

/// Whether a sandbox still exists.
pub type Exists = Box<dyn Fn(&SandboxId) -> bool + Send + Sync>;

/// What a token allows.
#[derive(Debug, Clone, PartialEq)]
pub struct Grant {
    pub tenant: Tenant,
    pub role: Role,
    pub sandbox: Option<SandboxId>,
    pub description: String,
    pub expires: Option<SystemTime>,
}

#[derive(Debug)]
pub struct Token {
    /// Orders the list. A token's is greater than its creator's.
    pub seq: i64,
    pub id: String,
    hash: Hash,
    pub grant: Grant,
    /// The subject that made it.
    pub creator: String,
    pub created: SystemTime,
    pub ended: CancellationToken,
}

pub struct Tokens {
    /// Held throughout a change, so that no token is made by one that is being revoked.
    file: Mutex<TokenFile>,
    by_hash: RwLock<HashMap<Hash, Arc<Token>>>,
    exists: Exists,
}

impl Grant {
    /// An admin manages all tokens, and anybody else those of its tenant that can do no more, for no longer.
    fn is_within(&self, caller: &Caller) -> bool {
        caller.is_admin()
            || (self.tenant == caller.tenant
                && self.role <= caller.role
                && (caller.sandbox.is_none() || self.sandbox == caller.sandbox)
                && caller.expires.is_none_or(|theirs| self.expires.is_some_and(|ours| ours <= theirs)))
    }
}

impl Token {
    pub fn caller(&self) -> Caller {
        let Grant { tenant, role, sandbox, expires, .. } = &self.grant;
        Caller { sandbox: sandbox.clone(), expires: *expires, ..Caller::new(tenant.clone(), *role, &self.id) }
    }
}

impl Tokens {
    pub fn open(folder: &Path, exists: Exists) -> Result<Self> {
        let file = TokenFile::open(&folder.join("tokens.db"))?;
        let by_hash = file.all()?.into_iter().map(|token| (token.hash, Arc::new(token))).collect();
        Ok(Self { file: Mutex::new(file), by_hash: RwLock::new(by_hash), exists })
    }

    /// It may have expired.
    pub(super) fn find(&self, hash: &Hash) -> Option<Arc<Token>> {
        let token = self.by_hash.read().get(hash).cloned();
        token.filter(|token| token.grant.sandbox.as_ref().is_none_or(&self.exists))
    }

    /// Gives the token and its secret. It blocks.
    pub fn create(&self, caller: &Caller, mut grant: Grant) -> Result<(Arc<Token>, String)> {
        limits::check_text("the description", &grant.description, TOKEN_DESCRIPTION_BYTES)?;
        if grant.role == Role::Admin && grant.sandbox.is_some() {
            bail!(InvalidArgument, "an admin's token can't be limited to one sandbox");
        }
        grant.expires = grant.expires.into_iter().chain(caller.expires).min().map(file::rounded);
        if !grant.is_within(caller) {
            bail!(PermissionDenied, "only an admin can make a token for another tenant, or above a {}", caller.role);
        }

        let mut file = self.file.lock();
        let (living, dead): (Vec<_>, Vec<_>) = self.all().into_iter().partition(|token| self.lives(token));
        if is_id(&caller.subject) && !living.iter().any(|token| token.id == caller.subject) {
            return Err(super::revoked());
        }
        if living.iter().filter(|token| token.grant.tenant == grant.tenant).count() >= TOKENS_PER_TENANT {
            bail!(LimitReached, "tenant {} has {TOKENS_PER_TENANT} tokens, which is the most", grant.tenant);
        }
        self.remove(&mut file, &dead)?;

        let secret = format!("{TOKEN_PREFIX}{}", hex::encode(rand::random::<[u8; 32]>()));
        let mut token = Token {
            seq: 0,
            id: format!("{ID_PREFIX}{}", hex::encode(rand::random::<[u8; 10]>())),
            hash: hash(&secret),
            grant,
            creator: caller.subject.clone(),
            created: file::rounded(SystemTime::now()),
            ended: CancellationToken::new(),
        };
        token.seq = file.insert(&token)?;
        let token = Arc::new(token);
        self.by_hash.write().insert(token.hash, token.clone());
        Ok((token, secret))
    }

    /// Those that the caller manages, oldest first.
    pub fn list(&self, caller: &Caller) -> Vec<Arc<Token>> {
        self.all().into_iter().filter(|token| token.grant.is_within(caller) && self.lives(token)).collect()
    }

    /// Revokes it and all that descend from it, and gives their number. It blocks.
    pub fn revoke(&self, caller: &Caller, id: &str) -> Result<usize> {
        let mut file = self.file.lock();
        let family = self.family(|token| token.id == id && token.grant.is_within(caller) && self.lives(token));
        if family.is_empty() {
            // It is not quoted, since it may be a secret that was passed by mistake.
            bail!(TokenNotFound, "there is no token with that id; ids start with `tk-`");
        }
        self.remove(&mut file, &family)?;
        Ok(family.iter().filter(|token| self.lives(token)).count())
    }

    pub fn tenants(&self) -> HashSet<Tenant> {
        self.all().iter().filter(|token| self.lives(token)).map(|token| token.grant.tenant.clone()).collect()
    }

    /// Revokes the tenant's tokens, and all that descend from them. It blocks.
    pub fn erase(&self, tenant: &Tenant) -> Result<()> {
        let mut file = self.file.lock();
        self.remove(&mut file, &self.family(|token| token.grant.tenant == *tenant))?;
        Ok(file.wipe_deleted_rows()?)
    }

    /// Those that are `chosen`, and all that descend from them.
    fn family(&self, chosen: impl Fn(&Token) -> bool) -> Vec<Arc<Token>> {
        let (mut ids, all) = (HashSet::new(), self.all().into_iter());
        all.filter(|token| (chosen(token) || ids.contains(&token.creator)) && ids.insert(token.id.clone())).collect()
    }

    fn all(&self) -> Vec<Arc<Token>> {
        let mut all: Vec<_> = self.by_hash.read().values().cloned().collect();
        all.sort_unstable_by_key(|token| token.seq);
        all
    }

    fn lives(&self, token: &Token) -> bool {
        let Grant { expires, sandbox, .. } = &token.grant;
        expires.is_none_or(|end| end > SystemTime::now()) && sandbox.as_ref().is_none_or(&self.exists)
    }

    fn remove(&self, file: &mut TokenFile, tokens: &[Arc<Token>]) -> Result<()> {
        file.delete(tokens.iter().map(|token| token.seq))?;
        let mut by_hash = self.by_hash.write();
        for token in tokens {
            by_hash.remove(&token.hash);
            token.ended.cancel();
        }
        Ok(())
    }
}

fn is_id(subject: &str) -> bool {
    subject.starts_with(ID_PREFIX)
}
