//! TokenService.

use std::time::SystemTime;

use sandtree_common::{Result, bail, blocking};
use sandtree_node::Role;
use sandtree_proto::v1;
use sandtree_store::Tenant;

use super::{Call, paging, wire};
use crate::auth::{Grant, Token};

fn encode_role(role: Role) -> i32 {
    match role {
        Role::Viewer => v1::Role::Viewer.into(),
        Role::User => v1::Role::User.into(),
        Role::Admin => v1::Role::Admin.into(),
    }
}

fn encode(token: &Token) -> v1::Token {
    v1::Token {
        id: token.id.clone(),
        tenant: token.grant.tenant.to_string(),
        role: encode_role(token.grant.role),
        sandbox_id: wire::text(&token.grant.sandbox),
        description: token.grant.description.clone(),
        creator: token.creator.clone(),
        create_time: Some(token.created.into()),
        expire_time: token.grant.expires.map(Into::into),
    }
}

pub async fn create(call: Call, request: v1::CreateTokenRequest) -> Result<v1::CreateTokenResponse> {
    let tenant = wire::optional(&request.tenant)?.unwrap_or_else(|| call.context.caller().tenant.clone());
    let role = match v1::Role::try_from(request.role) {
        Ok(v1::Role::Viewer) => Role::Viewer,
        Ok(v1::Role::User | v1::Role::Unspecified) => Role::User,
        Ok(v1::Role::Admin) => Role::Admin,
        Err(_) => bail!(InvalidArgument, "there is no role {}", request.role),
    };
    call.context.audit.detail(format!("{role} of {tenant}"));

    let Call { api, mut context } = call;
    if context.caller().is_admin() {
        if request.sandbox_id.is_empty() {
            api.node.ensure_tenant(&tenant).await?;
        }
        // Held to the end, so that a deletion of the tenant either refuses this token or erases it.
        context = context.in_tenant(tenant.clone())?;
    }
    let sandbox = (!request.sandbox_id.is_empty()).then(|| context.sandbox(&request.sandbox_id)).transpose()?;
    let sandbox = sandbox.map(|sandbox| sandbox.id().clone());
    let ttl = wire::duration("a token's time to live", request.ttl.unwrap_or_default())?;
    let expires = ttl.map(|ttl| SystemTime::now() + ttl);
    let grant = Grant { tenant, role, sandbox, description: request.description, expires };
    let (access, caller) = (api.access.clone(), context.caller().clone());
    let (token, secret) = blocking(move || access.tokens.create(&caller, grant)).await?;
    context.audit.target(&token.id);
    Ok(v1::CreateTokenResponse { token: Some(encode(&token)), secret })
}

pub async fn list(call: Call, request: v1::ListTokensRequest) -> Result<v1::ListTokensResponse> {
    let tenant: Option<Tenant> = wire::optional(&request.tenant)?;
    let after: i64 = paging::after(&request.page_token)?.unwrap_or(0);
    let tokens = (call.api.access.tokens.list(call.context.caller()).into_iter())
        .filter(|token| token.seq > after && tenant.as_ref().is_none_or(|tenant| *tenant == token.grant.tenant));
    let (tokens, next_page_token) = paging::page(tokens.map(|token| (token.seq, encode(&token))), request.page_size);
    Ok(v1::ListTokensResponse { tokens, next_page_token })
}

pub async fn revoke(call: Call, request: v1::RevokeTokenRequest) -> Result<v1::RevokeTokenResponse> {
    call.context.audit.target(&request.token_id);
    let (access, caller) = (call.api.access.clone(), call.context.caller().clone());
    let revoked = blocking(move || access.tokens.revoke(&caller, &request.token_id)).await?;
    Ok(v1::RevokeTokenResponse { revoked_tokens: revoked.try_into().unwrap_or(u32::MAX) })
}

pub async fn get_caller(call: Call, _: v1::GetCallerRequest) -> Result<v1::GetCallerResponse> {
    let caller = call.context.caller();
    Ok(v1::GetCallerResponse {
        tenant: caller.tenant.to_string(),
        role: encode_role(caller.role),
        subject: caller.subject.clone(),
        sandbox_id: wire::text(&caller.sandbox),
        expire_time: caller.expires.map(Into::into),
        tenant_generation: call.context.tenant_generation(),
    })
}
