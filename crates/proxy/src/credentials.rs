//! Tells the daemon's credentials from those of an application in a guest, which must pass.

use base64::prelude::*;
use serde_json::Value;
use sha2::{Digest, Sha256};

/// Every token that the daemon issues starts with it.
pub const TOKEN_PREFIX: &str = "sandtree_";
/// In its place, for E2B's clients.
pub const E2B_KEY_PREFIX: &str = "e2b_";

/// Holds no secret.
pub struct DaemonCredentials {
    operator_token_hash: [u8; 32],
    jwt: Option<(String, String)>,
}

impl DaemonCredentials {
    /// `jwt` is the issuer and the audience of the JWTs that the daemon accepts.
    pub fn new(operator_token: &str, jwt: Option<(&str, &str)>) -> Self {
        let jwt = jwt.map(|(issuer, audience)| (issuer.into(), audience.into()));
        Self { operator_token_hash: Sha256::digest(operator_token).into(), jwt }
    }

    /// By its form alone, so one that has expired counts too.
    pub fn contains(&self, secret: &str) -> bool {
        [TOKEN_PREFIX, E2B_KEY_PREFIX].iter().any(|prefix| secret.starts_with(prefix))
            || Sha256::digest(secret)[..] == self.operator_token_hash
            || self.is_jwt(secret)
    }

    /// An application may have JWTs of its own from the same issuer.
    fn is_jwt(&self, secret: &str) -> bool {
        let Some((issuer, audience)) = &self.jwt else { return false };
        let payload = secret.split('.').nth(1).and_then(|payload| BASE64_URL_SAFE_NO_PAD.decode(payload).ok());
        let claims: Value = payload.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
        let audiences = claims["aud"].as_array().map_or(std::slice::from_ref(&claims["aud"]), Vec::as_slice);
        claims["iss"] == *issuer && audiences.iter().any(|one| one == audience)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_kind_of_the_daemons_is_known_and_an_applications_own_is_not() {
        let credentials = DaemonCredentials::new("the-operators", Some(("idp", "sandtree")));
        let jwt =
            |iss, aud| format!("h.{}.s", BASE64_URL_SAFE_NO_PAD.encode(json!({"iss": iss, "aud": aud}).to_string()));
        let (single, listed) = (jwt("idp", json!("sandtree")), jwt("idp", json!(["app", "sandtree"])));
        for secret in ["sandtree_1f", "e2b_1f", "the-operators", &single, &listed] {
            assert!(credentials.contains(secret), "{secret}");
        }
        for secret in ["", "its-own", &jwt("idp", json!("app")), &jwt("other", json!("sandtree"))] {
            assert!(!credentials.contains(secret), "{secret}");
        }
    }
}
