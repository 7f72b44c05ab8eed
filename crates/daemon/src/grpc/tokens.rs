//! TokenService.

use std::{sync::Arc, time::SystemTime};

use sandtree_proto::v1::{self, token_service_server::TokenService};
use sandtree_store::Tenant;
use tonic::{Request, Response};

use super::{Api, Reply, paging, wire};
use crate::{
    access::{
        Access, Role,
        tokens::{Grant, Token},
    },
    error::{Error, blocking},
};

pub struct TokenApi {
    pub(super) api: Api,
    pub(super) access: Arc<Access>,
}

impl From<Role> for v1::Role {
    fn from(role: Role) -> Self {
        match role {
            Role::Viewer => Self::Viewer,
            Role::User => Self::User,
            Role::Admin => Self::Admin,
        }
    }
}

fn describe(token: &Token) -> v1::Token {
    v1::Token {
        id: token.id.clone(),
        tenant: token.grant.tenant.to_string(),
        role: v1::Role::from(token.grant.role).into(),
        sandbox_id: wire::text(&token.grant.sandbox),
        description: token.grant.description.clone(),
        creator: token.creator.clone(),
        create_time: Some(token.created.into()),
        expire_time: token.grant.expires.map(Into::into),
    }
}

#[tonic::async_trait]
impl TokenService for TokenApi {
    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> Reply<v1::CreateTokenResponse> {
        let (mut api, request) = self.api.call(request)?;
        let tenant = wire::optional(&request.tenant)?.unwrap_or_else(|| api.caller.tenant.clone());
        let role = match v1::Role::try_from(request.role) {
            Ok(v1::Role::Viewer) => Role::Viewer,
            Ok(v1::Role::User | v1::Role::Unspecified) => Role::User,
            Ok(v1::Role::Admin) => Role::Admin,
            Err(_) => return Err(Error::invalid(format!("there is no role {}", request.role)).into()),
        };
        api.note.detail(format!("{role} of {tenant}"));
        if api.caller.is_admin() {
            // So that the sandbox is looked for there.
            api.caller.tenant = tenant.clone();
        }
        let sandbox = match request.sandbox_id.as_str() {
            "" => None,
            id => Some(api.sandbox(id)?.id.clone()),
        };
        let ttl = wire::duration("a token's time to live", request.ttl.unwrap_or_default())?;
        let expires = ttl.map(|ttl| SystemTime::now() + ttl);
        let grant = Grant { tenant, role, sandbox, description: request.description, expires };
        let (access, caller) = (self.access.clone(), api.caller.clone());
        let (token, secret) = blocking(move || access.tokens.create(&caller, grant)).await?;
        api.note.target(&token.id);
        Ok(Response::new(v1::CreateTokenResponse { token: Some(describe(&token)), secret }))
    }

    async fn list_tokens(&self, request: Request<v1::ListTokensRequest>) -> Reply<v1::ListTokensResponse> {
        let (api, request) = self.api.call(request)?;
        let tenant: Option<Tenant> = wire::optional(&request.tenant)?;
        let after: i64 = paging::after(&request.page_token)?.unwrap_or(0);
        let tokens = (self.access.tokens.list(&api.caller).into_iter())
            .filter(|token| token.seq > after && tenant.as_ref().is_none_or(|tenant| *tenant == token.grant.tenant));
        let (tokens, next_page_token) =
            paging::page(tokens.map(|token| Ok((token.seq, describe(&token)))), request.page_size)?;
        Ok(Response::new(v1::ListTokensResponse { tokens, next_page_token }))
    }

    async fn revoke_token(&self, request: Request<v1::RevokeTokenRequest>) -> Reply<v1::RevokeTokenResponse> {
        let (api, request) = self.api.call(request)?;
        api.note.target(&request.token_id);
        let (access, caller) = (self.access.clone(), api.caller.clone());
        let revoked = blocking(move || access.tokens.revoke(&caller, &request.token_id)).await?;
        Ok(Response::new(v1::RevokeTokenResponse { revoked_tokens: revoked.try_into().unwrap_or(u32::MAX) }))
    }

    async fn get_caller(&self, request: Request<v1::GetCallerRequest>) -> Reply<v1::GetCallerResponse> {
        let caller = &self.api.call(request)?.0.caller;
        Ok(Response::new(v1::GetCallerResponse {
            tenant: caller.tenant.to_string(),
            role: v1::Role::from(caller.role).into(),
            subject: caller.subject.clone(),
            sandbox_id: wire::text(&caller.sandbox),
            expire_time: caller.expires.map(Into::into),
        }))
    }
}
