//! Ties what a caller hands out, such as a preview URL, to the token that it called with.

use sandtree_common::Result;
use sandtree_node::Caller;
use tokio_util::sync::CancellationToken;

use super::{ID_PREFIX, Token, is_id};
use crate::auth::{Access, OPERATOR, hash, revoked};

/// A token that can be revoked, or the one in the home, which can be replaced.
#[derive(Debug, Clone)]
pub struct Credential {
    /// Hex digits that are no secret.
    pub id: String,
    pub ended: CancellationToken,
}

impl Access {
    /// Those whose ids start so. They may have expired.
    pub fn credentials(&self, start: &str) -> Vec<Credential> {
        let of_token = |token: &Token| {
            let id = token.id.strip_prefix(ID_PREFIX).filter(|id| id.starts_with(start))?;
            Some(Credential { id: id.into(), ended: token.ended.clone() })
        };
        let operators = Some(self.operators_credential()).filter(|credential| credential.id.starts_with(start));
        self.tokens.by_hash.read().values().filter_map(|token| of_token(token)).chain(operators).collect()
    }

    /// None for a JWT or a local account, whose end the daemon never hears of.
    pub fn credential(&self, caller: &Caller) -> Result<Option<Credential>> {
        match caller.subject.as_str() {
            OPERATOR => Ok(Some(self.operators_credential())),
            id if is_id(id) => self.credentials(&id[ID_PREFIX.len()..]).pop().map(Some).ok_or_else(revoked),
            _ => Ok(None),
        }
    }

    fn operators_credential(&self) -> Credential {
        Credential { id: hex::encode(hash(&hex::encode(self.operator))), ended: CancellationToken::new() }
    }
}
