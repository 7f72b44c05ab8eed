//! TenantService.

use sandtree_common::{Error, Result, detached};
use sandtree_node::{Quota, RequestContext, TenantInfo};
use sandtree_proto::{
    deletions::v1::{Deletion, WatchDeletionsRequest},
    v1,
};
use sandtree_store::Tenant;

use super::{Call, handler::Replies, paging};

fn encode(TenantInfo { name, created, quota }: TenantInfo) -> v1::Tenant {
    let Quota { sandboxes, memory_mib, stored_mib, requests_per_second, network, model_tokens_per_day } = quota;
    let (requests_per_second, network) =
        (requests_per_second.map(Into::into), network.map(|ceiling| ceiling.to_string()));
    let quota = v1::Quota { sandboxes, memory_mib, stored_mib, requests_per_second, network, model_tokens_per_day };
    v1::Tenant { name: name.to_string(), create_time: Some(created.into()), quota: Some(quota) }
}

fn decode(context: &RequestContext, given: Option<v1::Quota>) -> Result<Quota> {
    let v1::Quota { sandboxes, memory_mib, stored_mib, requests_per_second, network, model_tokens_per_day } =
        given.unwrap_or_default();
    let rate = |rate: u32| rate.try_into().map_err(|_| Error::invalid("a quota of requests a second is at least 1"));
    let (requests_per_second, network) =
        (requests_per_second.map(rate).transpose()?, network.map(TryInto::try_into).transpose()?);
    let quota = Quota { sandboxes, memory_mib, stored_mib, requests_per_second, network, model_tokens_per_day };
    context.audit.detail(serde_json::to_string(&quota)?);
    Ok(quota)
}

pub async fn get(call: Call, _: v1::GetTenantRequest) -> Result<v1::GetTenantResponse> {
    Ok(v1::GetTenantResponse { tenant: Some(encode(call.context.own_tenant()?)) })
}

pub async fn list(call: Call, request: v1::ListTenantsRequest) -> Result<v1::ListTenantsResponse> {
    let all = call.context.tenants()?.into_iter().map(encode).filter(|tenant| tenant.name > request.page_token);
    let (tenants, next_page_token) = paging::page(all.map(|tenant| (tenant.name.clone(), tenant)), request.page_size);
    Ok(v1::ListTenantsResponse { tenants, next_page_token })
}

pub async fn create(call: Call, request: v1::CreateTenantRequest) -> Result<v1::CreateTenantResponse> {
    let tenant = call.context.create_tenant(request.name.parse()?, decode(&call.context, request.quota)?).await?;
    Ok(v1::CreateTenantResponse { tenant: Some(encode(tenant)) })
}

pub async fn update(call: Call, request: v1::UpdateTenantRequest) -> Result<v1::UpdateTenantResponse> {
    let (name, quota) = (request.name.parse()?, decode(&call.context, request.quota)?);
    let tenant = call.context.update_tenant(name, move |old| if request.reset { quota } else { quota.or(old) }).await?;
    Ok(v1::UpdateTenantResponse { tenant: Some(encode(tenant)) })
}

pub async fn delete(call: Call, request: v1::DeleteTenantRequest) -> Result<v1::DeleteTenantResponse> {
    let name: Tenant = request.name.parse()?;
    let Call { api, context } = call;
    detached(async move { context.delete_tenant(name.clone(), move || api.access.tokens.erase(&name)).await }).await?;
    Ok(v1::DeleteTenantResponse {})
}

pub async fn watch_deletions(call: Call, _: WatchDeletionsRequest) -> Result<Replies<Deletion>> {
    Ok(Replies::unfold((call.context, 0), |(context, seen)| async move {
        let Some((name, next_generation)) = context.next_deletion(seen).await? else { return Ok(None) };
        Ok(Some((Deletion { tenant: name.to_string(), next_generation }, (context, seen + 1))))
    }))
}
