//! Arrakis's REST API. Its callers choose names and snapshot ids, which are kept as labels.

use std::{collections::HashSet, net::IpAddr, sync::Arc, time::SystemTime};

use axum::{
    Json, Router,
    extract::{Path, Query, Request, State},
    http::{StatusCode, uri::Authority},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use parking_lot::Mutex;
use sandtree_client::{
    Client, CommandOptions, CreateOptions, ErrorReason, Sandbox, SandboxFilter, SnapshotFilter, SnapshotOptions,
    proto::{self, SandboxState, SnapshotKind},
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    ArrakisSettings,
    failure::{self, Failure, Result, unless},
    limits,
    request::{host, refuse_query},
};

const VM: &str = "arrakis.vm";
const SNAPSHOT: &str = "arrakis.snapshot";

struct Api {
    client: Client,
    settings: ArrakisSettings,
    /// The labels of what is being made.
    locked_names: Mutex<HashSet<(&'static str, String)>>,
}

type Shared = State<Arc<Api>>;
type Reply = Result<Json<Value>>;

pub fn router(client: Client, settings: ArrakisSettings) -> Router {
    let shape = |response| failure::format_error(response, |failure| json!({"error": {"message": failure.message}}));
    Router::new()
        .route("/v1/health", get(health))
        .route("/v1/vms", get(list).post(start).delete(destroy_all))
        .route("/v1/vms/{name}", get(describe).patch(set_state).delete(destroy))
        .route("/v1/vms/{name}/snapshots", post(snapshot))
        .route("/v1/vms/{name}/cmd", post(command))
        .route("/v1/vms/{name}/files", post(upload))
        .route_layer(middleware::from_fn(refuse_query))
        .route("/v1/vms/{name}/files", get(download))
        .layer(middleware::from_fn(crate::json::limit))
        .layer(middleware::from_fn(refuse_web_pages))
        .layer(middleware::map_response(shape))
        .with_state(Arc::new(Api { client, settings, locked_names: Mutex::default() }))
}

/// With no token, any page in a browser on this machine could call, directly or by rebinding its name.
async fn refuse_web_pages(request: Request, next: Next) -> Response {
    let is_loopback = host(&request).and_then(|host| host.parse::<Authority>().ok()).is_some_and(|host| {
        let address = host.host().trim_matches(['[', ']']).parse::<IpAddr>();
        host.host() == "localhost" || address.is_ok_and(|address| address.is_loopback())
    });
    if !is_loopback || ["origin", "sec-fetch-site"].iter().any(|name| request.headers().contains_key(*name)) {
        return Failure::new(StatusCode::FORBIDDEN, "this API serves only programs that call it as localhost")
            .into_response();
    }
    next.run(request).await
}

struct NameLock<'a>(&'a Api, (&'static str, String));

impl Drop for NameLock<'_> {
    fn drop(&mut self) {
        self.0.locked_names.lock().remove(&self.1);
    }
}

impl Api {
    fn lock_name(&self, label: &'static str, name: &str) -> Result<NameLock<'_>> {
        if name.is_empty() {
            return Err(Failure::invalid("the name is empty"));
        }
        let is_free = self.locked_names.lock().insert((label, name.into()));
        is_free.then(|| NameLock(self, (label, name.into()))).ok_or_else(|| taken(name))
    }

    async fn all(&self) -> Result<Vec<proto::Sandbox>> {
        let mut all = self.client.sandboxes(SandboxFilter::default()).await?;
        all.retain(|sandbox| sandbox.labels.get(VM).is_some_and(|name| !name.is_empty()));
        Ok(all)
    }

    async fn named(&self, name: &str) -> Result<Option<proto::Sandbox>> {
        Ok(self.client.sandboxes(SandboxFilter::default().label(VM, name)).await?.into_iter().next())
    }

    async fn vm(&self, name: &str) -> Result<Sandbox> {
        let found = self.named(name).await?.ok_or_else(|| Failure::not_found(format!("there is no VM {name:?}")))?;
        Ok(self.client.sandbox(found.id))
    }

    async fn snapshot(&self, id: &str) -> Result<Option<proto::Snapshot>> {
        let labelled = self.client.snapshots(SnapshotFilter::default().label(SNAPSHOT, id)).await?;
        Ok(labelled.into_iter().find(|snapshot| snapshot.kind() == SnapshotKind::Requested))
    }
}

fn taken(name: &str) -> Failure {
    Failure::new(StatusCode::CONFLICT, format!("{name:?} exists already"))
}

fn success() -> Reply {
    Ok(Json(json!({"success": true})))
}

fn vm_json(sandbox: &proto::Sandbox) -> Value {
    let status = match sandbox.state() {
        SandboxState::Paused => "PAUSED",
        SandboxState::Failed => "STOPPED",
        _ => "RUNNING",
    };
    json!({"vmName": sandbox.labels.get(VM), "status": status, "ip": "", "tapDeviceName": "", "portForwards": []})
}

async fn health(State(api): Shared) -> Reply {
    api.client.caller().await?;
    Ok(Json(json!({"status": "healthy", "timestamp": prost_types::Timestamp::from(SystemTime::now()).to_string()})))
}

async fn list(State(api): Shared) -> Reply {
    Ok(Json(json!({"vms": api.all().await?.iter().map(vm_json).collect::<Vec<_>>()})))
}

async fn describe(State(api): Shared, Path(name): Path<String>) -> Reply {
    Ok(Json(vm_json(&api.vm(&name).await?.info().await?)))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Start {
    vm_name: String,
    snapshot_id: String,
    entry_point: String,
    kernel: String,
    initramfs: String,
    rootfs: String,
}

async fn start(State(api): Shared, Json(start): Json<Start>) -> Reply {
    if [&start.kernel, &start.initramfs, &start.rootfs, &start.entry_point].iter().any(|text| !text.is_empty()) {
        return Err(Failure::unsupported(
            "a kernel, initramfs, rootfs or entryPoint; the operator chooses the template",
        ));
    }
    if start.vm_name.contains(['/', '?', '#']) {
        return Err(Failure::invalid("a VM's name is part of a URL, so it can't hold `/`, `?` or `#`"));
    }
    let _lock = api.lock_name(VM, &start.vm_name)?;
    let options = match (api.named(&start.vm_name).await?, &start.snapshot_id[..]) {
        (Some(stopped), "") if matches!(stopped.state(), SandboxState::Paused | SandboxState::Failed) => {
            return Ok(Json(vm_json(&api.client.sandbox(stopped.id).resume().await?)));
        }
        (Some(_), _) => return Err(taken(&start.vm_name)),
        (None, "") => CreateOptions::template(&api.settings.template),
        (None, id) => match api.snapshot(id).await? {
            Some(snapshot) => CreateOptions::snapshot(snapshot.id).label(SNAPSHOT, ""),
            None => return Err(Failure::not_found(format!("there is no snapshot {id:?}"))),
        },
    };
    let options = options.label(VM, &start.vm_name).network(api.settings.network.clone()).no_wake();
    Ok(Json(vm_json(&api.client.create(options).await?.info().await?)))
}

#[derive(Deserialize)]
#[serde(tag = "status", rename_all = "lowercase")]
enum StateChange {
    Stopped,
    Paused,
    Resume,
}

async fn set_state(State(api): Shared, Path(name): Path<String>, Json(wanted): Json<StateChange>) -> Reply {
    let vm = api.vm(&name).await?;
    let info = vm.info().await?;
    match (wanted, info.state()) {
        (StateChange::Stopped | StateChange::Paused, _) => drop(vm.pause().await?),
        (StateChange::Resume, SandboxState::Paused) => drop(vm.resume().await?),
        // A resume would boot it without its processes, and this answer can't say so.
        (StateChange::Resume, SandboxState::Failed) => {
            let message = format!("the VM has crashed: {}; start it again to boot on its files", info.failure);
            return Err(Failure::new(StatusCode::CONFLICT, message));
        }
        (StateChange::Resume, _) => {}
    }
    success()
}

async fn destroy(State(api): Shared, Path(name): Path<String>) -> Reply {
    api.vm(&name).await?.delete().await?;
    success()
}

async fn destroy_all(State(api): Shared) -> Reply {
    for sandbox in api.all().await? {
        unless(ErrorReason::SandboxNotFound, api.client.sandbox(sandbox.id).delete().await)?;
    }
    success()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct NewSnapshot {
    snapshot_id: Option<String>,
}

async fn snapshot(State(api): Shared, Path(name): Path<String>, Json(new): Json<NewSnapshot>) -> Reply {
    let id = new.snapshot_id.unwrap_or_else(|| crate::new_id("snapshot"));
    let (vm, _lock) = (api.vm(&name).await?, api.lock_name(SNAPSHOT, &id)?);
    if api.snapshot(&id).await?.is_some() {
        return Err(taken(&id));
    }
    // So a sandbox that is made from it in another way is not this API's.
    vm.snapshot(SnapshotOptions::default().label(SNAPSHOT, &id).label(VM, "")).await?;
    Ok(Json(json!({"snapshotId": id})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Command {
    cmd: String,
    blocking: Option<bool>,
}

async fn command(
    State(api): Shared,
    Path(name): Path<String>,
    Json(Command { cmd, blocking }): Json<Command>,
) -> Reply {
    let vm = api.vm(&name).await?;
    // One stream, and no time-out, as Arrakis has it.
    let options = CommandOptions::new(["sh", "-c", r#"exec bash -c "$0" 2>&1"#, &cmd]).background().allow_cut();
    if blocking == Some(false) {
        return Ok(Json(json!({"output": format!("started in the background as {}", vm.start(options).await?.id())})));
    }
    let ran = vm.run(options).await?;
    let error = match (ran.exit_code(), ran.stdout.dropped_bytes) {
        (0, 0) => String::new(),
        (0, dropped) => format!("{dropped} bytes are missing from the middle of the output"),
        (code, _) => format!("exit status {code}"),
    };
    Ok(Json(json!({"output": ran.stdout.text(), "error": error})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Upload {
    files: Vec<File>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    path: String,
    content: String,
}

async fn upload(State(api): Shared, Path(name): Path<String>, Json(upload): Json<Upload>) -> Reply {
    let files = api.vm(&name).await?.files();
    for File { path, content } in upload.files {
        files.write(&path, content).await?;
    }
    Ok(Json(json!({})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Download {
    paths: String,
}

async fn download(State(api): Shared, Path(name): Path<String>, Query(download): Query<Download>) -> Reply {
    let (files, mut found, mut room) = (api.vm(&name).await?.files(), Vec::new(), limits::BODY_BYTES);
    for path in download.paths.split(',') {
        let read = files.clone().limit_bytes(room as u64).read(path).await.map_err(|error| error.to_string());
        found.push(match read.and_then(|bytes| String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text".into())) {
            Ok(content) => {
                room = room.saturating_sub(content.len());
                json!({"path": path, "content": content})
            }
            Err(error) => json!({"path": path, "error": error}),
        });
    }
    Ok(Json(json!({"files": found})))
}
