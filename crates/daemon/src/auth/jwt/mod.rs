//! JWTs from the configured issuer. A call never waits for the issuer: its keys are fetched beside the calls.

mod keys;
mod source;
#[cfg(test)]
mod tests;

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, bail, ensure};
use jsonwebtoken::{Validation, errors::ErrorKind};
use keys::Key;
use parking_lot::RwLock;
use sandtree_common::Result;
use sandtree_node::{Caller, Role};
use sandtree_store::Tenant;
use serde_json::Value;
use source::Source;
use tokio::sync::Notify;

use super::{Hash, JwtSettings, hash, unauthenticated};

const MAX_JWT_SUBJECT_BYTES: usize = 256;
const REMEMBERED: usize = 4096;
const REFRESH_EVERY: Duration = Duration::from_secs(600);
/// Anybody can send a JWT with an unknown key, and each asks for a refresh.
const REFRESH_AT_MOST_EVERY: Duration = Duration::from_secs(15);
/// How far the issuer's clock may be ahead of ours.
const CLOCK_SKEW_SECONDS: u64 = 60;
/// The last second that a protobuf timestamp holds.
const END_OF_TIME: Duration = Duration::from_secs(253_402_300_799);

pub struct JwtVerifier {
    settings: JwtSettings,
    source: Option<Source>,
    key_set: RwLock<Arc<KeySet>>,
    stale: Notify,
}

/// The keys, and the JWTs that they have verified. The two are replaced together.
struct KeySet {
    keys: Vec<Key>,
    verified: quick_cache::sync::Cache<Hash, Caller>,
}

impl KeySet {
    fn new(keys: Vec<Key>) -> Arc<Self> {
        Arc::new(Self { keys, verified: quick_cache::sync::Cache::new(REMEMBERED) })
    }
}

impl JwtVerifier {
    pub fn new(settings: &JwtSettings) -> anyhow::Result<Self> {
        ensure!(!settings.issuer.is_empty() && !settings.audience.is_empty(), "`issuer` and `audience` can't be empty");
        let (keys, source) = match (&settings.keys, &settings.keys_url) {
            (Some(file), None) => {
                (keys::parse(file.text()).with_context(|| format!("can't use {}", file.path().display()))?, None)
            }
            (None, Some(url)) => {
                let source = Source::new(url, settings.keys_url_ca.as_ref()).context("can't use `keys_url`")?;
                (Vec::new(), Some(source))
            }
            _ => bail!("set either `keys` or `keys_url`"),
        };
        let key_set = RwLock::new(KeySet::new(keys));
        Ok(Self { settings: settings.clone(), source, key_set, stale: Notify::new() })
    }

    /// Follows `keys_url`, if there is one. It never returns.
    pub async fn keep_fresh(&self) {
        let Some(source) = &self.source else { return std::future::pending().await };
        loop {
            let refreshed = self.refresh(source).await;
            if let Err(error) = &refreshed {
                let error = format!("{error:#}");
                tracing::warn!(url = %source.url, ?error, "could not fetch the JWT issuer's keys; the last ones stay");
            }
            tokio::time::sleep(REFRESH_AT_MOST_EVERY).await;
            if refreshed.is_ok() {
                let _ = tokio::time::timeout(REFRESH_EVERY, self.stale.notified()).await;
            }
        }
    }

    async fn refresh(&self, source: &Source) -> anyhow::Result<()> {
        let keys = keys::parse(&source.fetch().await?)?;
        *self.key_set.write() = KeySet::new(keys);
        Ok(())
    }

    /// The caller, whose `expires` may have passed.
    pub fn check(&self, jwt: &str) -> Result<Caller> {
        let (key_set, hash) = (self.key_set.read().clone(), hash(jwt));
        if let Some(caller) = key_set.verified.get(&hash) {
            return Ok(caller);
        }
        let caller = self.claims(jwt, &key_set.keys).and_then(|claims| self.caller(&claims));
        let caller = caller.map_err(|why| unauthenticated(format!("the JWT is refused: {why}")))?;
        key_set.verified.insert(hash, caller.clone());
        Ok(caller)
    }

    fn claims(&self, jwt: &str, keys: &[Key]) -> Result<Value, String> {
        let header = jsonwebtoken::decode_header(jwt).map_err(|_| "its header is malformed, or it is unsigned")?;
        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(&["iss", "aud", "exp", "sub"]);
        validation.set_issuer(&[&self.settings.issuer]);
        validation.set_audience(&[&self.settings.audience]);
        (validation.validate_nbf, validation.validate_exp, validation.leeway) = (true, false, CLOCK_SKEW_SECONDS);
        for key in keys.iter().filter(|key| key.may_have_signed(&header)) {
            return match jsonwebtoken::decode(jwt, &key.decoding, &validation).map_err(|error| error.into_kind()) {
                Ok(token) => Ok(token.claims),
                Err(ErrorKind::InvalidSignature) => continue,
                Err(ErrorKind::InvalidIssuer) => Err("it is from another issuer".into()),
                Err(ErrorKind::InvalidAudience) => Err("it is for another audience".into()),
                Err(ErrorKind::ImmatureSignature) => Err("it is not valid yet".into()),
                Err(ErrorKind::MissingRequiredClaim(name)) => Err(format!("it lacks the claim `{name}`")),
                Err(_) => Err("it is malformed".into()),
            };
        }
        self.stale.notify_one();
        Err(match keys {
            [] => "the daemon has not fetched the issuer's keys yet; see its log".into(),
            _ => "none of the issuer's keys signed it".into(),
        })
    }

    fn caller(&self, claims: &Value) -> Result<Caller, String> {
        let JwtSettings { tenant_claim, role_claim, default_role, max_role, .. } = &self.settings;
        let claim = |name: &str| if name.starts_with('/') { claims.pointer(name) } else { claims.get(name) };
        let tenant = claim(tenant_claim).and_then(Value::as_str);
        let tenant = tenant.ok_or_else(|| format!("it lacks the claim `{tenant_claim}`"))?;
        let tenant: Tenant = tenant.parse().map_err(|error| format!("in its claim `{tenant_claim}`, {error}"))?;
        if tenant == Tenant::default() && !self.settings.allow_default_tenant {
            return Err(format!("the tenant {tenant} is the operator's, and `allow_default_tenant` is not set"));
        }
        let roles = claim(role_claim).map(each).unwrap_or_default();
        let role = roles.iter().filter_map(|role| role.as_str()?.parse::<Role>().ok()).max().or(*default_role);
        let role = role.ok_or_else(|| format!("its claim `{role_claim}` is not `admin`, `user` or `viewer`"))?;
        let plain = |text: &&str| text.len() <= MAX_JWT_SUBJECT_BYTES && !text.contains(char::is_control);
        let subject = claims["sub"].as_str().filter(plain);
        let subject = subject.ok_or_else(|| format!("its `sub` is not text of up to {MAX_JWT_SUBJECT_BYTES} bytes"))?;
        let end = claims["exp"].as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let expires: SystemTime = UNIX_EPOCH + end.ok_or("its `exp` is not a time")?.min(END_OF_TIME);
        Ok(Caller { expires: Some(expires), ..Caller::new(tenant, role.min(*max_role), format!("jwt:{subject}")) })
    }
}

/// A claim that is one value, or a list.
fn each(claim: &Value) -> &[Value] {
    claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice)
}
