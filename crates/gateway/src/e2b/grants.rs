//! The one-sandbox tokens that this API has handed out. A signed URL and a request by host name bring none, so the
//! gateway keeps them, each in a file.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    path::PathBuf,
};

use base64::prelude::*;
use parking_lot::Mutex;
use sandtree_client::{Client, ErrorReason, Role, TokenOptions};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::{
    caller::{Caller, unauthorized},
    failure::{Failure, Result, unless},
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Grant {
    pub sandbox: String,
    pub secret: String,
    /// Who asked for it.
    subject: String,
    /// Whether the guest's ports are open to whoever knows their host names.
    public: bool,
}

pub struct Grants {
    folder: PathBuf,
    /// By traffic token.
    all: Mutex<HashMap<String, Grant>>,
}

impl Grant {
    /// It names its sandbox, so that a wrong one can be told from one that has ended with its sandbox.
    pub fn access_token(&self) -> String {
        format!("{}.{}", self.sandbox, self.secret)
    }

    pub fn traffic_token(&self) -> String {
        traffic_token(&self.secret)
    }
}

fn traffic_token(secret: &str) -> String {
    hex::encode(Sha256::digest(format!("traffic:{secret}")))
}

/// The sandbox that an access token claims to be for.
pub fn sandbox(access_token: &str) -> Option<&str> {
    Some(access_token.split_once('.')?.0)
}

pub fn secret<'a>(access_token: &'a str, sandbox: &str) -> Result<&'a str> {
    let own = access_token.split_once('.').filter(|(id, _)| *id == sandbox);
    own.map(|(_, secret)| secret).ok_or_else(|| unauthorized("the access token is not this sandbox's"))
}

impl Grants {
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        let read =
            |entry: io::Result<fs::DirEntry>| serde_json::from_slice::<Grant>(&fs::read(entry.ok()?.path()).ok()?).ok();
        let all = fs::read_dir(&folder)?.filter_map(read).map(|grant| (grant.traffic_token(), grant)).collect();
        Ok(Self { folder, all: Mutex::new(all) })
    }

    fn find(&self, wanted: impl Fn(&Grant) -> bool) -> Option<Grant> {
        self.all.lock().values().find(|grant| wanted(grant)).cloned()
    }

    pub fn has(&self, secret: &str) -> bool {
        self.all.lock().contains_key(&traffic_token(secret))
    }

    /// The caller's earlier one if that is still good, so that connecting again and again uses up no tokens.
    pub async fn issue(&self, caller: &Caller, sandbox: &str, public: bool) -> Result<Grant> {
        caller.require(Role::User)?;
        if let Some(earlier) = self.find(|grant| grant.sandbox == sandbox && grant.subject == caller.who.subject) {
            if is_valid(&caller.client, &earlier).await? {
                return Ok(earlier);
            }
            self.forget(|grant| grant.secret == earlier.secret);
        }
        let options = TokenOptions::default().role(Role::User).sandbox(sandbox).description("for an E2B client");
        let secret = caller.client.create_token(options).await?.secret;
        let grant = Grant { sandbox: sandbox.into(), secret, subject: caller.who.subject.clone(), public };
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        serde_json::to_writer(&mut file, &grant).map_err(io::Error::from)?;
        file.persist(self.folder.join(grant.traffic_token())).map_err(io::Error::from)?;
        self.all.lock().insert(grant.traffic_token(), grant.clone());
        Ok(grant)
    }

    pub fn forget(&self, ended: impl Fn(&Grant) -> bool) {
        let gone: Vec<_> = self.all.lock().extract_if(|_, grant| ended(grant)).collect();
        for (name, _) in gone {
            // A file that stays is swept after the next start.
            let _ = fs::remove_file(self.folder.join(name));
        }
    }

    pub fn for_traffic(&self, sandbox: &str, token: Option<&str>, may_be_public: bool) -> Result<String> {
        let own = token.and_then(|token| self.all.lock().get(token).cloned()).filter(|grant| grant.sandbox == sandbox);
        match own.or_else(|| self.find(|grant| grant.sandbox == sandbox && grant.public && may_be_public)) {
            Some(grant) => Ok(grant.secret),
            None if self.find(|grant| grant.sandbox == sandbox).is_some() => {
                Err(unauthorized("this needs the sandbox's traffic token"))
            }
            None => Err(Failure {
                reason: ErrorReason::SandboxNotFound,
                ..Failure::not_found("no client has connected to it")
            }),
        }
    }

    /// The one whose access token, between `before` and `after`, hashes to `signature`.
    pub fn for_signature(&self, signature: &str, before: &str, after: &str) -> Option<Grant> {
        let wanted = BASE64_STANDARD_NO_PAD.decode(signature.strip_prefix("v1_")?.replace(' ', "+")).ok()?;
        let begun = Sha256::new_with_prefix(before);
        self.find(|grant| {
            begun.clone().chain_update(grant.access_token()).chain_update(after).finalize()[..].ct_eq(&wanted).into()
        })
    }

    /// Drops those that the daemon refuses, and gives the sandboxes that are left with none.
    pub async fn sweep(&self, daemon: &Client) -> HashSet<String> {
        let (all, mut ended) = (self.all.lock().clone(), HashSet::new());
        for grant in all.into_values() {
            if matches!(is_valid(daemon, &grant).await, Ok(false)) {
                self.forget(|other| other.secret == grant.secret);
                ended.insert(grant.sandbox);
            }
        }
        ended.retain(|sandbox| self.find(|grant| grant.sandbox == *sandbox).is_none());
        ended
    }
}

async fn is_valid(daemon: &Client, grant: &Grant) -> Result<bool> {
    Ok(unless(ErrorReason::Unauthenticated, daemon.with_token(&grant.secret)?.caller().await)?.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kept_token_answers_for_its_own_signatures_and_traffic_until_it_is_forgotten() {
        let folder = tempfile::tempdir().unwrap();
        let grant = Grant { sandbox: "sb-1".into(), secret: "s".into(), subject: String::new(), public: true };
        fs::write(
            folder.path().join(grant.traffic_token()),
            r#"{"sandbox":"sb-1","secret":"s","subject":"","public":true}"#,
        )
        .unwrap();
        fs::write(folder.path().join("cut"), "{").unwrap();
        let grants = Grants::open(folder.path().into()).unwrap();

        let signature = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest("a:read::sb-1.s")));
        assert!(grants.for_signature(&signature, "a:read::", "").is_some());
        assert!(
            grants.for_signature(&signature, "a:write::", "").is_none()
                && grants.for_signature("v1_", "a:read::", "").is_none()
        );
        let traffic = grant.traffic_token();
        let opens = |id, token, may_be_public| grants.for_traffic(id, token, may_be_public).is_ok();
        assert!(opens("sb-1", Some(&traffic), false) && opens("sb-1", None, true));
        assert!(!opens("sb-1", None, false) && !opens("sb-2", Some(&traffic), true));

        grants.forget(|_| true);
        assert!(Grants::open(folder.path().into()).unwrap().find(|_| true).is_none());
    }
}
