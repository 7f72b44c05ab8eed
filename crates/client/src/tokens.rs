//! Who may call.

use std::{fmt, time::Duration};

use crate::{
    Client, Result, Role,
    connection::{call, list},
    error::required,
    options::wire_duration,
    proto,
};

/// For [`Client::create_token`]. The default is a user's token, in the caller's tenant, that lasts as the caller's does.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TokenOptions(proto::CreateTokenRequest);

impl TokenOptions {
    /// Only an admin can name another tenant. The token makes it, if it doesn't exist.
    pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
        self.0.tenant = tenant.into();
        self
    }

    pub fn role(mut self, role: Role) -> Self {
        self.0.role = role.into();
        self
    }

    /// The token works on this sandbox alone, and ends with it.
    pub fn sandbox(mut self, id: impl Into<String>) -> Self {
        self.0.sandbox_id = id.into();
        self
    }

    pub fn description(mut self, text: impl Into<String>) -> Self {
        self.0.description = text.into();
        self
    }

    /// Zero is for ever. No token outlives the one that made it.
    pub fn lifetime(mut self, lifetime: Duration) -> Self {
        self.0.ttl = wire_duration(lifetime);
        self
    }
}

/// Which tokens to list. The default is all that the caller manages.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TokenFilter(proto::ListTokensRequest);

impl TokenFilter {
    pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
        self.0.tenant = tenant.into();
        self
    }
}

#[derive(Clone)]
#[non_exhaustive]
pub struct NewToken {
    pub token: proto::Token,
    /// For [`Client::with_token`] or `SANDTREE_TOKEN`. The daemon can't show it again.
    pub secret: String,
}

impl fmt::Debug for NewToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewToken").field("token", &self.token).finish_non_exhaustive()
    }
}

impl Client {
    /// Who the daemon takes this client for.
    pub async fn caller(&self) -> Result<proto::GetCallerResponse> {
        call!(self.0, Idempotent, tokens.get_caller(proto::GetCallerRequest {})).await
    }

    pub async fn create_token(&self, options: TokenOptions) -> Result<NewToken> {
        let response = call!(self.0, NotIdempotent, tokens.create_token(options.0)).await?;
        Ok(NewToken { token: required(response.token)?, secret: response.secret })
    }

    /// Those that still work.
    pub async fn tokens(&self, filter: TokenFilter) -> Result<Vec<proto::Token>> {
        list!(self.0, tokens.list_tokens(filter.0).tokens)
    }

    /// Revokes a token by its id, with the tokens that it made and theirs.
    pub async fn revoke_token(&self, id: &str) -> Result<proto::RevokeTokenResponse> {
        call!(self.0, NotIdempotent, tokens.revoke_token(proto::RevokeTokenRequest { token_id: id.into() })).await
    }
}
