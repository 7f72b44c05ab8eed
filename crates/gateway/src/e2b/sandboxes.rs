//! The API's sandboxes. Their metadata are labels.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use axum::{
    Json, Router,
    extract::{Path, Query, State},
    http::{HeaderMap, StatusCode},
    response::Response,
    routing::{get, post},
};
use percent_encoding::percent_decode_str;
use prost_types::Timestamp;
use sandtree_client::{
    CreateOptions, ErrorReason, ExpiryAction, ForkOptions, Sandbox, SandboxFilter, UpdateOptions,
    proto::{self, NetworkMode, SandboxState},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Api, Shared, UnknownOptions, network, snapshots};
use crate::{
    caller::{Caller, header},
    failure::{Failure, Result, unless},
};

/// Marks this API's sandboxes. Its value says whether their ports are "public" or "private".
pub const LABEL: &str = "sandtree.e2b";
const ENVD_VERSION: &str = "0.6.4";
const DEFAULT_SECONDS: u32 = 300;
/// For a sandbox with no lifetime, since the clients need a date.
const NEVER: &str = "9999-01-01T00:00:00Z";
const LISTING_KEYS: [&str; 7] = ["metadata", "state", "order", "startedAfter", "template", "nextToken", "limit"];

type Reply = Result<(StatusCode, Json<Value>)>;

pub fn routes() -> Router<Arc<Api>> {
    let both = ["", "/v2"].into_iter().fold(Router::new(), |routes, version| {
        routes
            .route(&format!("{version}/sandboxes"), get(list).post(create))
            .route(&format!("{version}/sandboxes/{{id}}/connect"), post(connect))
    });
    both.route("/sandboxes/{id}", get(describe).delete(kill))
        .route("/sandboxes/{id}/resume", post(connect))
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/pause", post(pause))
        .route("/sandboxes/{id}/fork", post(fork))
}

/// To us, zero is for ever.
fn lifetime(seconds: u32) -> Duration {
    Duration::from_secs(seconds.into()).max(Duration::from_millis(1))
}

pub fn request_id(headers: &HeaderMap) -> String {
    use sha2::Digest;
    header(headers, "idempotency-key").map(|key| hex::encode(sha2::Sha256::digest(key))).unwrap_or_default()
}

fn is_public(sandbox: &proto::Sandbox) -> bool {
    sandbox.labels.get(LABEL).is_some_and(|ports| ports == "public")
}

impl Api {
    fn show(&self, sandbox: &proto::Sandbox) -> Value {
        let (size, lifecycle) = (sandbox.size.unwrap_or_default(), sandbox.lifecycle.unwrap_or_default());
        let policy = sandbox.network.clone().unwrap_or_default();
        let mut metadata = sandbox.labels.clone();
        metadata.remove(LABEL);
        #[allow(clippy::cast_possible_truncation, reason = "at most 32")]
        let cpus = size.cpus.ceil() as i64;
        json!({
            "sandboxID": sandbox.id, "templateID": sandbox.template, "alias": sandbox.template, "clientID": "sandtree",
            "envdVersion": ENVD_VERSION, "state": state(sandbox), "metadata": metadata,
            // With none, `get_host` would give a name of E2B's.
            "domain": self.settings.domain.as_deref().unwrap_or("no-wildcard-dns.invalid"),
            "startedAt": sandbox.create_time.unwrap_or_default().to_string(),
            "endAt": sandbox.expire_time.map_or(NEVER.into(), |time| time.to_string()),
            "cpuCount": cpus, "memoryMB": size.memory_mib, "diskSizeMB": size.disk_mib,
            "pausedRetentionSeconds": null, "expiresAt": null,
            "allowInternetAccess": policy.mode() == NetworkMode::Open,
            "network": network::shown(&policy, is_public(sandbox)),
            "lifecycle": {
                "autoResume": !lifecycle.no_wake,
                "onTimeout": if lifecycle.after_lifetime() == ExpiryAction::Pause { "pause" } else { "kill" },
            },
        })
    }

    async fn connection_json(&self, caller: &Caller, sandbox: &proto::Sandbox) -> Result<Value> {
        let (grant, mut shown) =
            (self.grants.issue(caller, &sandbox.id, is_public(sandbox)).await?, self.show(sandbox));
        shown["envdAccessToken"] = grant.access_token().into();
        shown["trafficAccessToken"] = grant.traffic_token().into();
        Ok(shown)
    }

    /// A sandbox that the caller would never hear of is removed.
    async fn new_connection_json(&self, caller: &Caller, sandbox: &Sandbox, seconds: Option<u32>) -> Result<Value> {
        let handed = async {
            let info = match seconds {
                Some(seconds) => sandbox.renew(Some(lifetime(seconds))).await?,
                None => sandbox.info().await?,
            };
            self.connection_json(caller, &info).await
        };
        let handed = handed.await;
        if handed.is_err() {
            let _ = sandbox.delete().await;
        }
        handed
    }
}

/// One that the host has paused for lack of memory is running to its client, whose next call wakes it.
fn is_paused(sandbox: &proto::Sandbox) -> bool {
    sandbox.state() == SandboxState::Paused && !sandbox.paused_for_memory
}

fn state(sandbox: &proto::Sandbox) -> &'static str {
    if is_paused(sandbox) || sandbox.state() == SandboxState::Failed { "paused" } else { "running" }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct New {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<Enabled>,
    /// Every sandbox needs its token.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Option<network::Rules>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    rest: UnknownOptions,
}

#[derive(Deserialize)]
struct Enabled {
    enabled: bool,
}

pub fn refuse_without_memory(memory: Option<bool>) -> Result<()> {
    if memory == Some(false) {
        Err(Failure::unsupported("saving or resuming a sandbox without its memory"))
    } else {
        Ok(())
    }
}

async fn create(State(api): Shared, caller: Caller, headers: HeaderMap, Json(new): Json<New>) -> Reply {
    new.rest.refuse()?;
    refuse_without_memory(new.auto_pause_memory)?;
    let mut rules = new.network.unwrap_or_default();
    rules.internet = new.internet;
    let then = if new.auto_pause == Some(true) { ExpiryAction::Pause } else { ExpiryAction::Delete };
    let mut options = (snapshots::source(&caller.client, &new.template).await?)
        .network(rules.policy(&api.settings.network)?)
        .lifetime(lifetime(new.timeout.unwrap_or(DEFAULT_SECONDS)), then)
        .cpus(new.cpu_count.unwrap_or_default().into())
        .memory_mib(new.memory_mib.unwrap_or_default())
        .request_id(request_id(&headers));
    if !new.auto_resume.is_some_and(|auto| auto.enabled) {
        options = options.no_wake();
    }
    let options = new.env_vars.into_iter().flatten().fold(options, |options, (name, value)| options.env(name, value));
    let options: CreateOptions =
        new.metadata.into_iter().flatten().fold(options, |options, (key, value)| options.label(key, value));
    let ports = if rules.allow_public_traffic == Some(false) { "private" } else { "public" };
    let sandbox = caller.client.create(options.label(LABEL, ports)).await?;
    Ok((StatusCode::CREATED, Json(api.new_connection_json(&caller, &sandbox, None).await?)))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listing {
    #[serde(default)]
    metadata: String,
    order: Option<String>,
    started_after: Option<String>,
    template: Option<String>,
    next_token: Option<String>,
    limit: Option<usize>,
}

async fn list(
    State(api): Shared,
    caller: Caller,
    Query(asked): Query<Listing>,
    Query(pairs): Query<Vec<(String, String)>>,
) -> Result<Response> {
    // An ignored filter would list too much, and callers kill what they have listed.
    if let Some((key, _)) = pairs.iter().find(|(key, _)| !LISTING_KEYS.contains(&&key[..])) {
        return Err(Failure::unsupported(format_args!("listing sandboxes by {key}")));
    }
    // The clients encode these once more than a form does.
    let plain = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let labels = form_urlencoded::parse(asked.metadata.as_bytes());
    let filter = labels.fold(SandboxFilter::default(), |filter, (key, value)| filter.label(plain(&key), plain(&value)));
    let states: Vec<_> =
        pairs.iter().filter(|(key, _)| key == "state").flat_map(|(_, states)| states.split(',')).collect();
    let after = asked.started_after.map(|time| time.parse::<Timestamp>()).transpose();
    let after = after
        .map_err(|_| Failure::invalid("startedAfter is no RFC 3339 time"))?
        .map(|time| super::page_key(Some(time), ""));

    let mut found = caller.client.sandboxes(filter).await?;
    found.retain(|sandbox| {
        sandbox.labels.contains_key(LABEL) && (states.is_empty() || states.contains(&state(sandbox)))
    });
    found.retain(|sandbox| asked.template.as_deref().is_none_or(|name| snapshots::own_name(name) == sandbox.template));
    let items = found.iter().map(|sandbox| (super::page_key(sandbox.create_time, &sandbox.id), api.show(sandbox)));
    let items = items.filter(|(key, _)| after.as_ref().is_none_or(|after| key >= after)).collect();
    super::page(items, asked.order.as_deref() != Some("asc"), asked.limit, asked.next_token.as_deref())
}

/// To the clients, an id that can't be one is an id that isn't there.
async fn find(caller: &Caller, id: &str) -> Result<(Sandbox, proto::Sandbox)> {
    let sandbox = caller.client.sandbox(id);
    let info = unless(ErrorReason::InvalidArgument, sandbox.info().await)?;
    Ok((sandbox, info.ok_or_else(|| Failure::not_found(format!("there is no sandbox {id:?}")))?))
}

async fn describe(State(api): Shared, caller: Caller, Path(id): Path<String>) -> Result<Json<Value>> {
    Ok(Json(api.show(&find(&caller, &id).await?.1)))
}

async fn kill(State(api): Shared, caller: Caller, Path(id): Path<String>) -> Result<StatusCode> {
    find(&caller, &id).await?.0.delete().await?;
    api.grants.forget(|grant| grant.sandbox == id);
    Ok(StatusCode::NO_CONTENT)
}

/// What connect, pause, fork and the time-out take.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Change {
    timeout: Option<u32>,
    count: Option<u32>,
    memory: Option<bool>,
    /// A pause always needs the guest's answer.
    #[serde(rename = "requireHealthyGuest")]
    _strict: Option<bool>,
    #[serde(flatten)]
    rest: UnknownOptions,
}

fn change(body: &[u8]) -> Result<Change> {
    let change: Change =
        if body.is_empty() { Change::default() } else { serde_json::from_slice(body).map_err(Failure::invalid)? };
    change.rest.refuse().and(refuse_without_memory(change.memory)).map(|()| change)
}

async fn connect(State(api): Shared, caller: Caller, Path(id): Path<String>, body: bytes::Bytes) -> Reply {
    let (wanted, (sandbox, mut info)) =
        (lifetime(change(&body)?.timeout.unwrap_or(DEFAULT_SECONDS)), find(&caller, &id).await?);
    // A resume would boot it without its processes, and E2B's API has no way to tell the caller.
    if info.state() == SandboxState::Failed {
        let advice = format!("`sandtree resume {}` boots it on its files", info.id);
        return Err(Failure::not_found(format!("the sandbox has failed: {}; {advice}", info.failure)));
    }
    let was_paused = state(&info) == "paused";
    // Connecting shortens no life, and gives none to a sandbox that was made elsewhere with none.
    let ends = info.expire_time.and_then(|time| SystemTime::try_from(time).ok());
    let is_ours = info.labels.contains_key(LABEL);
    let renews = is_ours && was_paused || ends.map_or(is_ours, |ends| ends < SystemTime::now() + wanted);
    // The lifetime first, so that nothing leaves it running with none.
    if renews {
        info = sandbox.renew(Some(wanted)).await?;
    }
    if was_paused {
        info = sandbox.resume().await?;
    }
    Ok((
        if was_paused { StatusCode::CREATED } else { StatusCode::OK },
        Json(api.connection_json(&caller, &info).await?),
    ))
}

async fn set_timeout(caller: Caller, Path(id): Path<String>, body: bytes::Bytes) -> Result<StatusCode> {
    let seconds = change(&body)?.timeout.ok_or_else(|| Failure::invalid("the request has no timeout"))?;
    let (sandbox, info) = find(&caller, &id).await?;
    if state(&info) == "paused" {
        return Err(Failure::not_found("the sandbox is paused; connect to it first"));
    }
    sandbox.renew(Some(lifetime(seconds))).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn pause(caller: Caller, Path(id): Path<String>, body: bytes::Bytes) -> Result<StatusCode> {
    change(&body)?;
    let (sandbox, info) = find(&caller, &id).await?;
    if is_paused(&info) {
        return Err(Failure::new(StatusCode::CONFLICT, "the sandbox is paused already"));
    }
    // E2B keeps a paused sandbox whatever its time-out. On a task of its own, so that hanging up leaves nothing half done.
    let pausing = tokio::spawn(async move {
        let before = info.lifecycle.unwrap_or_default();
        let set = async |lifecycle| sandbox.update(UpdateOptions::default().lifecycle(lifecycle)).await;
        if info.labels.contains_key(LABEL) && before.after_lifetime() != ExpiryAction::Pause {
            set(proto::Lifecycle { lifetime: None, ..before }).await?;
        }
        let paused = sandbox.pause().await;
        if paused.is_err() {
            let _ = set(before).await;
        }
        paused
    });
    pausing.await.map_err(|error| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error))??;
    Ok(StatusCode::NO_CONTENT)
}

async fn fork(
    State(api): Shared,
    caller: Caller,
    Path(id): Path<String>,
    headers: HeaderMap,
    body: bytes::Bytes,
) -> Reply {
    let (change, (sandbox, _)) = (change(&body)?, find(&caller, &id).await?);
    let mut results = Vec::new();
    for fork in
        sandbox.fork_with(change.count.unwrap_or(1), ForkOptions::default().request_id(request_id(&headers))).await?
    {
        results.push(
            match api.new_connection_json(&caller, &fork, Some(change.timeout.unwrap_or(DEFAULT_SECONDS))).await {
                Ok(sandbox) => json!({ "sandbox": sandbox }),
                Err(failure) => json!({ "error": super::api_error(&failure) }),
            },
        );
    }
    Ok((StatusCode::CREATED, Json(results.into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_that_the_host_has_paused_is_running_to_its_client() {
        let paused = |paused_for_memory| proto::Sandbox {
            state: SandboxState::Paused.into(),
            paused_for_memory,
            ..Default::default()
        };
        assert_eq!([state(&paused(true)), state(&paused(false))], ["running", "paused"]);
    }
}
