//! The API's template builds: a client asks for one, uploads its files, starts it, and polls it.

use std::{collections::HashMap, sync::Arc, time::SystemTime};

use axum::{
    Json, Router,
    extract::{Path, Query, Request, State},
    http::StatusCode,
    routing::{get, post},
};
use parking_lot::Mutex;
use prost_types::Timestamp;
use sandtree_client::{Role, proto};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Api, Shared, UnknownOptions,
    build::{self, BuildRequest},
    snapshots::{found, own_name},
};
use crate::{
    caller::Caller,
    failure::{Failure, Result},
    limits::{BUILD_LOG_LINES, BUILD_TIME, BUILDS},
};

const LINE_BYTES: usize = 1000;
const PAGE_LINES: usize = 100;

#[derive(Default)]
pub struct Builds(Mutex<HashMap<String, Arc<Build>>>);

pub struct Build {
    tenant: String,
    pub name: String,
    pub size: proto::Size,
    progress: Mutex<Progress>,
}

struct Progress {
    /// "waiting", "building", "ready" or "error".
    status: &'static str,
    since: Instant,
    lines: Vec<Value>,
    step: String,
    error: Option<String>,
}

pub fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/v3/templates", post(create))
        .route("/templates/{name}/files/{hash}", get(upload_url))
        .route("/v2/templates/{name}/builds/{id}", post(start))
        .route("/templates/{name}/builds/{id}/status", get(status))
        .route("/templates/aliases/{name}", get(exists))
}

impl Build {
    pub fn log(&self, text: &str) {
        let mut progress = self.progress.lock();
        for line in text.lines() {
            let message = match BUILD_LOG_LINES.checked_sub(progress.lines.len()) {
                None => return,
                Some(0) => "[the rest of the log is dropped]",
                Some(_) => &line[..line.floor_char_boundary(LINE_BYTES)],
            };
            let time = Timestamp::from(SystemTime::now()).to_string();
            let entry = json!({"timestamp": time, "level": "info", "message": message, "step": progress.step});
            progress.lines.push(entry);
        }
    }

    /// The clients know a step as "base", its number from 1, or "finalize".
    pub fn begin(&self, step: impl ToString, title: &str) {
        self.progress.lock().step = step.to_string();
        self.log(title);
    }
}

impl Builds {
    fn add(&self, tenant: &str, name: &str, size: proto::Size) -> Result<String> {
        let mut all = self.0.lock();
        let state = |build: &Build| {
            let progress = build.progress.lock();
            (progress.status, progress.since)
        };
        all.retain(|_, build| state(build).0 == "building" || state(build).1.elapsed() < BUILD_TIME);
        let own = all.iter().filter(|(_, build)| build.tenant == tenant).map(|(id, build)| (state(build), id.clone()));
        let (open, mut ended): (Vec<_>, Vec<_>) =
            own.partition(|((status, _), _)| ["waiting", "building"].contains(status));
        if open.len() >= BUILDS {
            // A client that fails before it starts its build never says so.
            let waiting = open.iter().filter(|((status, _), _)| *status == "waiting").min();
            all.remove(
                &waiting.ok_or_else(|| Failure::too_many(format!("a tenant can have {BUILDS} builds at once")))?.1,
            );
        }
        ended.sort_by_key(|((_, since), _)| std::cmp::Reverse(*since));
        ended.iter().skip(BUILDS).for_each(|(_, id)| drop(all.remove(id)));
        let progress =
            Progress { status: "waiting", since: Instant::now(), lines: Vec::new(), step: String::new(), error: None };
        let id = crate::new_id("build");
        all.insert(
            id.clone(),
            Arc::new(Build { tenant: tenant.into(), name: name.into(), size, progress: progress.into() }),
        );
        Ok(id)
    }

    /// Those that run fail by themselves, since the daemon ends their calls.
    pub fn erase(&self, is_deleted: impl Fn(&str) -> bool) {
        self.0.lock().retain(|_, build| !is_deleted(&build.tenant));
    }

    fn find(&self, caller: &Caller, id: &str, least: Role) -> Result<Arc<Build>> {
        caller.require(least)?;
        let own = self.0.lock().get(id).filter(|build| build.tenant == caller.tenant_key()).cloned();
        own.ok_or_else(|| Failure::not_found("there is no such build; the gateway forgets them when it restarts"))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewBuild {
    #[serde(alias = "alias")]
    name: String,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    #[serde(flatten)]
    rest: UnknownOptions,
}

async fn create(State(api): Shared, caller: Caller, Json(new): Json<NewBuild>) -> Result<(StatusCode, Json<Value>)> {
    caller.require(Role::User).and(new.rest.refuse())?;
    let name = new.name.strip_suffix(":default").unwrap_or(&new.name);
    if name.contains(':') {
        return Err(Failure::unsupported("tags on templates"));
    }
    if own_name(name) != name {
        return Err(Failure::invalid(format!("the name {name:?} stands for one of Sandtree's templates")));
    }
    if !(1..=128).contains(&name.len()) {
        return Err(Failure::invalid("a template's name has 1 to 128 bytes"));
    }
    let size = proto::Size {
        cpus: new.cpu_count.unwrap_or_default().into(),
        memory_mib: new.memory_mib.unwrap_or_default(),
        disk_mib: 0,
    };
    let id = api.builds.add(&caller.tenant_key(), name, size)?;
    let shown =
        json!({"templateID": name, "buildID": id, "public": false, "names": [name], "aliases": [name], "tags": []});
    Ok((StatusCode::ACCEPTED, Json(shown)))
}

async fn upload_url(
    State(api): Shared,
    caller: Caller,
    Path((_, hash)): Path<(String, String)>,
    request: Request,
) -> Result<(StatusCode, Json<Value>)> {
    caller.require(Role::User)?;
    let (host, ticket) = (super::host(&request).unwrap_or_default(), api.uploads.expect(&caller.tenant_key(), &hash)?);
    Ok((
        StatusCode::CREATED,
        Json(json!({"present": false, "url": format!("{}://{host}/uploads/{ticket}", api.scheme)})),
    ))
}

async fn start(
    State(api): Shared,
    caller: Caller,
    Path((_, id)): Path<(String, String)>,
    Json(request): Json<BuildRequest>,
) -> Result<StatusCode> {
    let build = api.builds.find(&caller, &id, Role::User)?;
    let mut progress = build.progress.lock();
    // Any other is a repeat.
    if progress.status == "waiting" {
        progress.status = "building";
        let build = build.clone();
        tokio::spawn(async move {
            let error = build::run(&api, &caller, &build, request).await.err().map(|failure| failure.message);
            let mut progress = build.progress.lock();
            (progress.status, progress.since) = (if error.is_some() { "error" } else { "ready" }, Instant::now());
            progress.error = error;
        });
    }
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Poll {
    #[serde(default)]
    logs_offset: usize,
}

async fn status(
    State(api): Shared,
    caller: Caller,
    Path((_, id)): Path<(String, String)>,
    Query(poll): Query<Poll>,
) -> Result<Json<Value>> {
    let build = api.builds.find(&caller, &id, Role::Viewer)?;
    let progress = build.progress.lock();
    let lines: Vec<_> = progress.lines.iter().skip(poll.logs_offset).take(PAGE_LINES).collect();
    let mut shown =
        json!({"templateID": build.name, "buildID": id, "status": progress.status, "logs": [], "logEntries": lines});
    if let Some(message) = &progress.error {
        shown["reason"] = json!({"message": message, "step": progress.step});
    }
    Ok(Json(shown))
}

async fn exists(caller: Caller, Path(name): Path<String>) -> Result<Json<Value>> {
    let name = own_name(&name);
    let shared = found(caller.client.template(name).await)?.map(|template| template.shared);
    let shared = shared.or(proto::RECIPES.contains(&name).then_some(true));
    let shared = shared.ok_or_else(|| Failure::not_found(format!("there is no template {name:?}")))?;
    Ok(Json(json!({"templateID": name, "public": shared})))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn builds_are_limited_in_number_and_log_and_one_that_never_starts_expires() {
        let builds = Builds::default();
        let add = |tenant| builds.add(tenant, "name", Default::default());
        let ids: Vec<_> = (0..BUILDS).map(|_| add("a").unwrap()).collect();
        let build = builds.0.lock()[&ids[0]].clone();
        let set_all = |status| builds.0.lock().values().for_each(|build| build.progress.lock().status = status);
        assert!(add("a").is_ok() && builds.0.lock().len() == BUILDS);
        set_all("building");
        assert!(add("a").is_err() && add("b").is_ok());
        set_all("waiting");
        build.log(&"line\n".repeat(2 * BUILD_LOG_LINES));
        assert_eq!(build.progress.lock().lines[BUILD_LOG_LINES..][..].len(), 1);
        tokio::time::sleep(BUILD_TIME).await;
        assert!(add("a").is_ok() && builds.0.lock().len() == 1);
        let others = add("b").unwrap();
        builds.erase(|tenant| tenant == "a");
        assert_eq!(Vec::from_iter(builds.0.lock().keys()), [&others]);
    }
}
