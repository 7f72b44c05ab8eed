//! OperationsService.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use sandtree_common::{Error, Result};
use sandtree_node::observe::{EventFilter, Query};
use sandtree_proto::v1;
use sandtree_store::{SandboxId, Tenant};

use super::{Call, handler::Replies, paging, wire};

/// The values of a repeated enum, each once.
fn known<T: TryFrom<i32>>(what: &str, numbers: Vec<i32>) -> Result<Vec<T>> {
    let check = |number: i32| {
        let value = T::try_from(number).ok().filter(|_| number != 0);
        value.ok_or_else(|| Error::invalid(format!("{number} is no {what} that this daemon knows")))
    };
    BTreeSet::from_iter(numbers).into_iter().map(check).collect()
}

fn time(what: &str, time: Option<prost_types::Timestamp>) -> Result<Option<SystemTime>> {
    time.map(SystemTime::try_from).transpose().map_err(|_| Error::invalid(format!("{what} is out of range")))
}

pub async fn audit_entries(call: Call, request: v1::ListAuditEntriesRequest) -> Result<v1::ListAuditEntriesResponse> {
    let query = Query {
        kinds: known("kind of entry", request.kinds)?,
        outcomes: known("outcome", request.outcomes)?,
        subject: Some(request.subject).filter(|subject| !subject.is_empty()),
        since: time("since_time", request.since_time)?,
        until: time("until_time", request.until_time)?,
        newest_first: request.newest_first,
        after: paging::after(&request.page_token)?,
        page_size: paging::size(request.page_size) as usize,
        ..Default::default()
    };

    call.context.audit_entries(request.all_tenants, &request.sandbox_id, query).await
}

pub async fn watch_events(call: Call, request: v1::WatchEventsRequest) -> Result<Replies<v1::WatchEventsResponse>> {
    let filter =
        EventFilter { labels: request.labels, kinds: known("kind of event", request.kinds)?, ..Default::default() };
    let watcher = call.context.watch_events(request.all_tenants, &request.sandbox_id, filter, &request.cursor)?;
    Ok(Replies::unfold(watcher, |mut watcher| async move { Ok(Some((watcher.next().await, watcher))) }))
}

pub async fn sandbox_stats(call: Call, request: v1::ListSandboxStatsRequest) -> Result<v1::ListSandboxStatsResponse> {
    let (after, rows) =
        (wire::text(&paging::after::<SandboxId>(&request.page_token)?), paging::rows(request.page_size));
    let time = Some(SystemTime::now().into());
    let found =
        call.context.sandbox_stats(request.all_tenants, &request.sandbox_id, &request.labels, &after, rows).await?;
    let (stats, next_page_token) =
        paging::page(found.into_iter().map(|it| (it.sandbox_id.clone(), it)), request.page_size);
    Ok(v1::ListSandboxStatsResponse { stats, next_page_token, time })
}

pub async fn list_usage(call: Call, request: v1::ListUsageRequest) -> Result<v1::ListUsageResponse> {
    let after = wire::text(&paging::after::<Tenant>(&request.page_token)?);
    let by_name = BTreeMap::from_iter(call.context.totals(request.all_tenants).await?)
        .into_iter()
        .filter(|(name, _)| *name > after);
    let found = call.context.usage(by_name.take(paging::rows(request.page_size)).collect()).await?;
    let (usage, next_page_token) = paging::page(found.into_iter().map(|it| (it.tenant.clone(), it)), request.page_size);
    Ok(v1::ListUsageResponse { usage, next_page_token })
}
