//! Who is calling: connections, TLS, tokens and JWTs, and how often they may call.

mod connection_limits;
mod jwt;
pub mod listener;
mod local_user;
mod rate;
mod settings;
pub mod tls;
pub mod tokens;

use std::{path::Path, time::SystemTime};

use anyhow::Context;
pub use connection_limits::Connection;
use http::{HeaderMap, header::AUTHORIZATION};
use jwt::JwtVerifier;
pub use listener::{Answer, Listener};
pub use local_user::LocalUser;
pub use rate::Group;
use rate::Rates;
use sandtree_common::{Error, Reason, Result};
use sandtree_node::{Caller, Role};
use sandtree_proxy::{DaemonCredentials, TOKEN_PREFIX};
use sandtree_store::Tenant;
pub use settings::{JwtSettings, TlsSettings};
use sha2::{Digest, Sha256};
pub use tokens::{Credential, Grant, Token};
use tokens::{Exists, Tokens};
use tokio_util::sync::CancellationToken;

const MAX_BEARER_BYTES: usize = 8192;
/// The subject of the token in the home.
const OPERATOR: &str = "operator";
/// The subject of the builder's token, which is good for nothing but taking builds.
pub const BUILDER: &str = "builder";
/// The subject of the token with which the front and the agent's worker learn of deleted tenants, and can do no more.
pub const ERASER: &str = "eraser";

/// Secrets are random, so a fast hash will do. Looking one up by its hash tells a caller nothing by its timing.
type Hash = [u8; 32];

fn hash(secret: &str) -> Hash {
    Sha256::digest(secret).into()
}

/// The token of [`BUILDER`] or [`ERASER`]. It follows from the operator's, and doesn't give that away.
pub fn derived_token(subject: &str, operator_token: &str) -> String {
    format!("{}{}", TOKEN_PREFIX, hex::encode(hash(&format!("{subject} {operator_token}"))))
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

pub fn jwt_verifier(settings: Option<&JwtSettings>) -> anyhow::Result<Option<JwtVerifier>> {
    settings.map(JwtVerifier::new).transpose().context("in [daemon.jwt]")
}

pub struct Access {
    pub tokens: Tokens,
    operator: Hash,
    derived: [(Hash, &'static str); 2],
    jwts: Option<JwtVerifier>,
    pub rates: Rates,
    /// What must not reach a guest.
    pub known: DaemonCredentials,
}

impl Access {
    /// It blocks.
    pub fn open(jwt: Option<&JwtSettings>, token: &str, folder: &Path, exists: Exists) -> anyhow::Result<Self> {
        Ok(Self {
            tokens: Tokens::open(folder, exists)?,
            operator: hash(token),
            derived: [BUILDER, ERASER].map(|subject| (hash(&derived_token(subject, token)), subject)),
            jwts: jwt_verifier(jwt)?,
            rates: Rates::new(Default::default()),
            known: DaemonCredentials::new(token, jwt.map(|jwt| (&*jwt.issuer, &*jwt.audience))),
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
        if let Some((_, subject)) = self.derived.into_iter().chain([(self.operator, OPERATOR)]).find(|it| it.0 == hash)
        {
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
}
