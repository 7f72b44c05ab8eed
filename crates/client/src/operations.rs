//! What has happened, what is happening, and what it costs. Users and guests chose some of the text in all of it.

use std::time::SystemTime;

use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    AuditKind, AuditOutcome, Client, Error, EventKind, Result, Stream,
    connection::{PAGE_SIZE, call, list},
    error::required,
    limits::MAX_LIST_ITEMS,
    proto,
};

/// Which entries of the audit log to read. The default is all of the tenant's, oldest first.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AuditFilter {
    request: proto::ListAuditEntriesRequest,
    limit: Option<u32>,
}

impl AuditFilter {
    /// For an admin. It includes the calls that had no valid token.
    pub fn all_tenants(mut self) -> Self {
        self.request.all_tenants = true;
        self
    }

    /// It need not exist any more.
    pub fn sandbox(mut self, id: impl Into<String>) -> Self {
        self.request.sandbox_id = id.into();
        self
    }

    /// Given several times, any of them matches.
    pub fn kind(mut self, kind: AuditKind) -> Self {
        self.request.kinds.push(kind.into());
        self
    }

    /// Given several times, any of them matches.
    pub fn outcome(mut self, outcome: AuditOutcome) -> Self {
        self.request.outcomes.push(outcome.into());
        self
    }

    /// Whose token it was, as [`Client::caller`] names it.
    pub fn subject(mut self, subject: impl Into<String>) -> Self {
        self.request.subject = subject.into();
        self
    }

    /// At or after.
    pub fn since(mut self, time: SystemTime) -> Self {
        self.request.since_time = Some(time.into());
        self
    }

    /// Before.
    pub fn until(mut self, time: SystemTime) -> Self {
        self.request.until_time = Some(time.into());
        self
    }

    pub fn newest_first(mut self) -> Self {
        self.request.newest_first = true;
        self
    }

    /// Stops after this many entries.
    pub fn limit(mut self, entries: u32) -> Self {
        self.limit = Some(entries);
        self
    }
}

/// Which events to watch. The default is all of the tenant's, from now on.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EventFilter(proto::WatchEventsRequest);

impl EventFilter {
    /// For an admin.
    pub fn all_tenants(mut self) -> Self {
        self.0.all_tenants = true;
        self
    }

    pub fn sandbox(mut self, id: impl Into<String>) -> Self {
        self.0.sandbox_id = id.into();
        self
    }

    /// Only of sandboxes that have this label.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.labels.insert(key.into(), value.into());
        self
    }

    /// Given several times, any of them matches.
    pub fn kind(mut self, kind: EventKind) -> Self {
        self.0.kinds.push(kind.into());
        self
    }

    /// Goes on after the batch that had this cursor.
    pub fn cursor(mut self, cursor: impl Into<String>) -> Self {
        self.0.cursor = cursor.into();
        self
    }
}

/// Which sandboxes to measure. The default is all of the tenant's.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct StatsFilter(proto::ListSandboxStatsRequest);

impl StatsFilter {
    /// For an admin.
    pub fn all_tenants(mut self) -> Self {
        self.0.all_tenants = true;
        self
    }

    pub fn sandbox(mut self, id: impl Into<String>) -> Self {
        self.0.sandbox_id = id.into();
        self
    }

    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.labels.insert(key.into(), value.into());
        self
    }
}

/// Whose usage to list. The default is the tenant's own.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct UsageFilter(proto::ListUsageRequest);

impl UsageFilter {
    /// For an admin.
    pub fn all_tenants(mut self) -> Self {
        self.0.all_tenants = true;
        self
    }
}

impl Client {
    /// Up to a million entries of the audit log.
    pub async fn audit(&self, filter: AuditFilter) -> Result<Vec<proto::AuditEntry>> {
        let (mut pages, mut entries) = (self.audit_pages(filter), Vec::new());
        while let Some(page) = pages.try_next().await? {
            entries.extend(page.entries);
            if entries.len() > MAX_LIST_ITEMS {
                return Err(Error::Invalid("over a million entries match; read them with `audit_pages`".into()));
            }
        }
        Ok(entries)
    }

    /// The audit log, however long. A page can be empty. Each also says how many entries were removed early.
    pub fn audit_pages(&self, filter: AuditFilter) -> Stream<proto::ListAuditEntriesResponse> {
        let start = (self.0.clone(), Some(filter).filter(|filter| filter.limit != Some(0)));
        let pages = stream::try_unfold(start, |(connection, filter)| async move {
            let Some(AuditFilter { mut request, limit }) = filter else { return Ok(None) };
            request.page_size = limit.unwrap_or(PAGE_SIZE).min(PAGE_SIZE);
            let page = call!(connection, Idempotent, operations.list_audit_entries(request.clone())).await?;
            if !page.next_page_token.is_empty() && page.next_page_token == request.page_token {
                return Err(Error::Protocol("its pages of the audit log don't advance".into()));
            }
            request.page_token.clone_from(&page.next_page_token);
            let limit = limit.map(|limit| limit.saturating_sub(page.entries.len().try_into().unwrap_or(u32::MAX)));
            let more = !request.page_token.is_empty() && limit != Some(0);
            Ok(Some((page, (connection, more.then_some(AuditFilter { request, limit })))))
        });
        pages.boxed()
    }

    /// Answers when the watch is in place, and then gives events in batches, of which the first may be empty. After a
    /// break it reads on from its cursor; a batch says if events were `missed`.
    pub async fn events(&self, filter: EventFilter) -> Result<Stream<proto::WatchEventsResponse>> {
        let mut batches = self.0.resuming_stream(
            filter.0,
            |raw, request| async move { raw.operations().watch_events(request).await },
            |request, batch| request.cursor.clone_from(&batch.cursor),
        );
        let first = required(batches.try_next().await?)?;
        Ok(stream::iter([Ok(first)]).chain(batches).boxed())
    }

    /// What each sandbox uses, and when that was read. It wakes nothing.
    pub async fn stats(&self, filter: StatsFilter) -> Result<proto::ListSandboxStatsResponse> {
        let request = proto::ListSandboxStatsRequest { page_size: PAGE_SIZE, ..filter.0 };
        let mut all = call!(self.0, Idempotent, operations.list_sandbox_stats(request.clone())).await?;
        if !all.next_page_token.is_empty() {
            let page_token = std::mem::take(&mut all.next_page_token);
            let request = proto::ListSandboxStatsRequest { page_token, ..request };
            let rest: Result<_> = list!(self.0, operations.list_sandbox_stats(request).stats);
            all.stats.extend(rest?);
        }
        Ok(all)
    }

    /// What tenants hold now, beside their quotas, and what they have used in all.
    pub async fn usage(&self, filter: UsageFilter) -> Result<Vec<proto::TenantUsage>> {
        list!(self.0, operations.list_usage(filter.0).usage)
    }
}
