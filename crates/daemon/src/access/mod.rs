//! Who is calling, and what they may do: connections, TLS, tokens, JWTs, roles and quotas.
//! Of sandboxes it knows only their ids.

mod caller;
mod config_file;
mod jwt;
pub mod listener;
mod lobby;
mod local_user;
mod rate;
mod settings;
mod sight;
pub mod tls;
pub mod tokens;

use std::{
    net::IpAddr,
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Context;
pub use caller::{Caller, Role};
pub use config_file::{ConfigFile, read_files};
use http::{HeaderMap, header::AUTHORIZATION};
use jwt::Jwts;
pub use lobby::Visitor;
pub use local_user::LocalUser;
use parking_lot::Mutex;
use rate::Rates;
use sandtree_store::Tenant;
pub use settings::{JwtSettings, QuotaSettings, TlsSettings};
use sha2::{Digest, Sha256};
pub use sight::Sight;
use tokens::{Exists, Tokens};
use tokio_util::sync::CancellationToken;

use crate::{
    Settings,
    error::{Error, Reason, Result},
};

const MAX_BEARER_BYTES: usize = 8192;
/// The subject of the token in the home.
const OPERATOR: &str = "operator";
/// The subject of the builder's token, which is good for nothing but taking builds.
pub const BUILDER: &str = "builder";

/// Secrets are random, so a fast hash will do. Looking one up by its hash tells a caller nothing by its timing.
type Hash = [u8; 32];

fn hash(secret: &str) -> Hash {
    Sha256::digest(secret).into()
}

/// The builder's token follows from the operator's, and doesn't give that away.
pub fn builder_token(operator_token: &str) -> String {
    format!("{}{}", tokens::SECRET_PREFIX, hex::encode(hash(&format!("{BUILDER} {operator_token}"))))
}

fn unauthenticated(message: impl Into<String>) -> Error {
    Error::new(Reason::Unauthenticated, message)
}

pub fn revoked() -> Error {
    unauthenticated("the token was revoked")
}

pub fn expired() -> Error {
    unauthenticated("the token has expired")
}

pub fn check_settings(settings: &Settings, exposed: IpAddr) -> anyhow::Result<()> {
    tls::acceptor(settings.tls.as_ref(), exposed)?;
    jwts(settings).map(drop)
}

fn jwts(settings: &Settings) -> anyhow::Result<Option<Jwts>> {
    settings.jwt.as_ref().map(Jwts::new).transpose().context("in [daemon.jwt]")
}

pub struct Access {
    pub tokens: Tokens,
    operator: Hash,
    builder: Hash,
    jwts: Option<Jwts>,
    quota: QuotaSettings,
    rates: Mutex<Rates>,
}

impl Access {
    /// It blocks.
    pub fn open(settings: &Settings, operator_token: &str, folder: &Path, exists: Exists) -> anyhow::Result<Self> {
        Ok(Self {
            tokens: Tokens::open(folder, exists)?,
            operator: hash(operator_token),
            builder: hash(&builder_token(operator_token)),
            jwts: jwts(settings)?,
            quota: settings.quota.clone(),
            rates: Mutex::default(),
        })
    }

    /// Keeps the JWT issuer's keys fresh. It never returns.
    pub async fn run(&self) {
        match &self.jwts {
            Some(jwts) => jwts.keep_fresh().await,
            None => std::future::pending().await,
        }
    }

    /// Who sent these headers and, if their token can be revoked, what tells of that.
    pub fn authenticate(&self, headers: &HeaderMap) -> Result<(Caller, Option<CancellationToken>)> {
        let header = headers.get(AUTHORIZATION).and_then(|header| header.to_str().ok()?.split_once(' '));
        let Some((_, secret)) = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else {
            return Err(unauthenticated("the call has no token: send the header `authorization: Bearer TOKEN`"));
        };
        let secret = secret.trim();
        if secret.len() > MAX_BEARER_BYTES {
            return Err(unauthenticated(format!("the token is longer than {MAX_BEARER_BYTES} bytes")));
        }
        let hash = hash(secret);
        if hash == self.operator || hash == self.builder {
            let subject = if hash == self.operator { OPERATOR } else { BUILDER };
            return Ok((Caller::new(Tenant::default(), Role::Admin, subject), None));
        }
        let (caller, ended) = match (self.tokens.find(&hash), &self.jwts) {
            (Some(token), _) => (token.caller(), Some(token.ended.clone())),
            (None, Some(jwts)) if secret.contains('.') => (jwts.check(secret)?, None),
            _ => return Err(unauthenticated("the token is wrong, or has ended")),
        };
        if caller.expires.is_some_and(|end| end <= SystemTime::now()) {
            return Err(expired());
        }
        Ok((caller, ended))
    }

    /// Whether a bearer token is meant for this daemon, good or not.
    pub fn is_credential(&self, secret: &str) -> bool {
        secret.starts_with(tokens::SECRET_PREFIX)
            || hash(secret) == self.operator
            || self.jwts.as_ref().is_some_and(|jwts| jwts.is_for_us(secret))
    }

    /// Counts a call against its tenant's rate. A refusal says how soon to try again.
    pub fn spend(&self, caller: &Caller) -> std::result::Result<(), (Error, Duration)> {
        let Some(rate) = self.quota.of(&caller.tenant).requests_per_second else { return Ok(()) };
        let Some(account) = caller.account() else { return Ok(()) };
        self.rates.lock().spend(account, rate, Instant::now()).map_err(|wait| {
            let message = format!("tenant {} is past its quota of {rate} requests a second", caller.tenant);
            (Error::new(Reason::RateLimited, message), wait)
        })
    }
}
