//! To E2B a snapshot is a kind of template, so one name can be either.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, Query},
    http::{HeaderMap, StatusCode},
    response::Response,
    routing::{delete, get, post},
};
use sandtree_client::{
    Client, Code, CreateOptions, SnapshotFilter, SnapshotOptions,
    proto::{self, SnapshotKind},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Api, UnknownOptions, sandboxes};
use crate::{
    caller::Caller,
    failure::{Failure, Result},
};

pub fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/sandboxes/{id}/snapshots", post(create))
        .route("/snapshots", get(list))
        .route("/templates/{name}", delete(remove))
}

pub fn own_name(name: &str) -> &str {
    match name.strip_suffix(":default").unwrap_or(name) {
        "code-interpreter-v1" => "python",
        name => name,
    }
}

pub fn found<T>(result: sandtree_client::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.code(), Code::NotFound | Code::InvalidArgument) => Ok(None),
        result => Ok(Some(result?)),
    }
}

async fn is_template(client: &Client, name: &str) -> Result<bool> {
    Ok(proto::RECIPES.contains(&name) || found(client.template(name).await)?.is_some())
}

/// The snapshot that `name` means, if it means no template.
async fn snapshot(client: &Client, name: &str) -> Result<Option<String>> {
    if is_template(client, name).await? {
        return Ok(None);
    }
    let snapshot = found(client.snapshot(name).await)?;
    Ok(Some(snapshot.ok_or_else(|| Failure::not_found(format!("there is no template or snapshot {name:?}")))?.id))
}

pub async fn source(client: &Client, name: &str) -> Result<CreateOptions> {
    let name = own_name(name);
    Ok(snapshot(client, name).await?.map_or_else(|| CreateOptions::template(name), CreateOptions::snapshot))
}

async fn remove(caller: Caller, Path(name): Path<String>) -> Result<StatusCode> {
    let name = name.strip_suffix(":default").unwrap_or(&name);
    match snapshot(&caller.client, name).await? {
        Some(id) => caller.client.delete_snapshot(&id).await?,
        None => caller.client.delete_template(name).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

fn shown(snapshot: &proto::Snapshot) -> Value {
    json!({"snapshotID": snapshot.id, "names": Vec::from_iter(Some(&snapshot.name).filter(|name| !name.is_empty()))})
}

#[derive(Deserialize)]
struct New {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    rest: UnknownOptions,
}

async fn create(
    caller: Caller,
    Path(id): Path<String>,
    headers: HeaderMap,
    Json(new): Json<New>,
) -> Result<(StatusCode, Json<Value>)> {
    new.rest.refuse().and(sandboxes::refuse_without_memory(new.memory))?;
    let name = new.name.unwrap_or_default();
    if !name.is_empty() && (own_name(&name) != name || is_template(&caller.client, &name).await?) {
        return Err(Failure::new(StatusCode::CONFLICT, format!("the name {name:?} means a template")));
    }
    let options = SnapshotOptions::named(name).request_id(sandboxes::request_id(&headers));
    Ok((StatusCode::CREATED, Json(shown(&caller.client.sandbox(id).snapshot(options).await?))))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Listing {
    #[serde(default, rename = "sandboxID")]
    sandbox: String,
    name: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

async fn list(caller: Caller, Query(asked): Query<Listing>) -> Result<Response> {
    let mut found = caller.client.snapshots(SnapshotFilter::default().sandbox(asked.sandbox)).await?;
    found.retain(|it| it.kind() == SnapshotKind::Requested && it.labels.contains_key(sandboxes::LABEL));
    found.retain(|it| asked.name.as_ref().is_none_or(|name| [&it.name, &it.id].contains(&name)));
    let items = found.iter().map(|it| (super::page_key(it.create_time, &it.id), shown(it))).collect();
    super::page(items, true, asked.limit, asked.next_token.as_deref())
}
