//! The jobs' HTTP routes.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Json, Router,
    body::Body,
    extract::{DefaultBodyLimit, Path, Query, Request, State},
    http::{HeaderMap, StatusCode, Uri, header},
    middleware,
    response::{IntoResponse, Response, Sse, sse},
    routing::{delete, get, post},
};
use base64::prelude::*;
use futures::TryStreamExt;
use sandtree_client::{PreviewOptions, Role};
use sandtree_service::{
    caller::{self, Caller},
    failure::{self, Failure, Result},
    request::Form,
    server,
    tenants::Deletions,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempPath;
use tokio::{io::AsyncWriteExt, net::UnixListener};
use tokio_util::io::ReaderStream;

use crate::{
    job_files::{PATCH, REPORT, ZIP},
    limits::{ARCHIVE_BYTES, BODY_BYTES, LISTED_JOBS},
    queue::{Agent, Owner, internal, new_job_id},
    sandboxes,
    spec::Spec,
    store::{self, Record},
    text::one_line,
};

const DESKTOP_PORTS: [(&str, u16); 2] = [("novnc", 6080), ("jupyter", 8888)];

type Shared = State<Arc<Agent>>;

/// Runs the agent's jobs, and takes more from the front, which is at the other end of `listener`.
pub async fn serve(
    listener: UnixListener,
    mut agent: Agent,
    deletions: Deletions,
    log_error: fn(anyhow::Error),
) -> anyhow::Result<Infallible> {
    agent.deletions = deletions;
    agent.tidy().await?;
    let agent = Arc::new(agent);
    tokio::spawn(agent.clone().run(log_error));
    let router = Router::new()
        .route("/schedule", post(schedule).layer(DefaultBodyLimit::max(usize::try_from(ARCHIVE_BYTES)? + BODY_BYTES)))
        .route("/status/{id}", get(status))
        .route("/jobs", get(list))
        .route("/jobs/{id}", delete(remove))
        .route("/cancel/{id}", post(cancel))
        .route("/events/{id}", get(events))
        .route("/files/{id}/{name}", get(file))
        .layer(middleware::from_fn_with_state(agent.daemon.clone(), caller::authenticate))
        .layer(middleware::map_response(|response| {
            failure::format_error(response, |failure| json!({"error": failure.message}))
        }))
        .with_state(agent);
    Ok(server::serve_unix(listener, router).await)
}

fn too_large(what: &str) -> Failure {
    Failure::new(StatusCode::PAYLOAD_TOO_LARGE, what)
}

/// Tools such as curl call everything a form, so the text itself says whether it is JSON.
fn spec(body: &[u8], is_json: bool) -> Result<Spec> {
    let text = str::from_utf8(body).map_err(|_| Failure::invalid("the job is not UTF-8 text"))?;
    if is_json || text.trim_start().starts_with('{') {
        sandtree_service::json::check(body)?;
        return serde_json::from_str(text)
            .map_err(|error| Failure::invalid(format!("the job's JSON: {}", one_line(&error.to_string(), 500))));
    }
    Ok(Spec { task: text.into(), ..Spec::default() })
}

async fn form(agent: &Agent, request: Request) -> Result<(Spec, Option<TempPath>)> {
    let malformed = |error: axum::extract::multipart::MultipartError| Failure::new(error.status(), error.body_text());
    let mut parts = Form::open(request).await?;
    let (mut job, mut archive) = (Vec::new(), None);
    while let Some(mut part) = parts.next_part().await? {
        match part.name() {
            Some("job") if job.is_empty() => {
                while let Some(chunk) = part.chunk().await.map_err(malformed)? {
                    job.extend(chunk);
                    (job.len() <= BODY_BYTES)
                        .then_some(())
                        .ok_or_else(|| too_large("the part `job` is over 16 MiB"))?;
                }
            }
            Some("project") if archive.is_none() => {
                let (file, path) = agent.draft()?.into_parts();
                let (mut file, mut bytes) = (tokio::fs::File::from(file), 0);
                while let Some(chunk) = part.chunk().await.map_err(malformed)? {
                    bytes += chunk.len() as u64;
                    (bytes <= ARCHIVE_BYTES)
                        .then_some(())
                        .ok_or_else(|| too_large("the project's archive is over 1 GiB"))?;
                    file.write_all(&chunk).await?;
                }
                file.flush().await?;
                archive = Some(path);
            }
            _ => return Err(Failure::invalid("a form has one part `job`, and perhaps one part `project`")),
        }
    }
    Ok((spec(&job, false)?, archive))
}

async fn schedule(State(agent): Shared, caller: Caller, request: Request) -> Result<Json<Value>> {
    caller.require(Role::User)?;
    let kind = caller::header(request.headers(), "content-type").unwrap_or_default().to_ascii_lowercase();
    let (mut spec, mut archive) = if kind.starts_with("multipart/") {
        let tenant = caller.tenant_key();
        tokio::select! {
            form = form(&agent, request) => form?,
            // A stalled upload would keep its file.
            () = agent.deletions.wait_for(&tenant) => return Err(caller::unauthorized("the tenant has been deleted")),
        }
    } else {
        let body = axum::body::to_bytes(request.into_body(), BODY_BYTES).await;
        let body =
            body.map_err(|_| too_large("the body is over 16 MiB, or broke off; send a large project in a form"))?;
        (spec(&body, kind.starts_with("application/json"))?, None)
    };
    if let Some(encoded) = spec.project.archive.take() {
        let bytes = BASE64_STANDARD
            .decode(encoded.replace(['\r', '\n'], ""))
            .map_err(|_| Failure::invalid("`archive` is not base64"))?;
        let path = agent.draft()?.into_temp_path();
        tokio::fs::write(&path, bytes).await?;
        archive.replace(path).map_or(Ok(()), |_| Err(Failure::invalid("the job has two archives")))?;
    }
    // The job's token ends with its caller's, and is needed for the final checks too.
    if let Some(end) = caller.who.expire_time {
        spec.budgets.seconds = spec.budgets.seconds.min(((end.seconds - store::now()) / 4 * 3).max(1).cast_unsigned());
    }
    // A caller that hangs up must not leave half a job.
    let add = async move {
        let id = new_job_id();
        agent.schedule(&id, Owner::Caller(&caller), &spec, archive).await.map(|()| id)
    };
    Ok(Json(json!({"job_id": tokio::spawn(add).await.map_err(internal)??})))
}

async fn find(agent: &Agent, caller: &Caller, least: Role, id: &str) -> Result<Record> {
    caller.require(least)?;
    let record = agent.store.job(id).await.map_err(internal)?;
    record
        .filter(|record| record.tenant == caller.tenant_key())
        .ok_or_else(|| Failure::not_found("there is no such job"))
}

fn state(agent: &Agent, record: &Record) -> &'static str {
    match &record.outcome {
        Some(outcome) if record.ended.is_some() => outcome.status(),
        _ if agent.is_running(record.number) => "running",
        _ => "pending",
    }
}

fn summary(agent: &Agent, record: &Record) -> Value {
    let time = |seconds| prost_types::Timestamp { seconds, nanos: 0 }.to_string();
    let outcome = record.outcome.as_ref().filter(|_| record.ended.is_some());
    json!({
        "job_id": record.id,
        "status": state(agent, record),
        "task": record.spec.task,
        "created_at": time(record.created),
        "ended_at": record.ended.map(time),
        "passed": outcome.is_some_and(|outcome| outcome.passed()),
        "error": outcome.and_then(|outcome| outcome.error.as_ref()),
        "usage": record.spent,
    })
}

/// Made with the caller's token, since whoever has these can use the machine.
async fn desktop(caller: &Caller, job: &str) -> Option<Value> {
    let sandbox =
        caller.client.sandbox(&caller.client.sandboxes(sandboxes::work_sandboxes(job)).await.ok()?.first()?.id);
    let mut links = json!({});
    for (name, port) in DESKTOP_PORTS {
        links[name] = sandbox.preview_url(port, PreviewOptions::default()).await.ok()?.url.into();
    }
    Some(links)
}

async fn status(State(agent): Shared, caller: Caller, Path(id): Path<String>, uri: Uri) -> Result<Json<Value>> {
    let record = find(&agent, &caller, Role::Viewer, &id).await?;
    let origin =
        uri.scheme().zip(uri.authority()).map(|(scheme, host)| format!("{scheme}://{host}")).unwrap_or_default();
    let mut view = summary(&agent, &record);
    let has_desktop = view["status"] == "running" && record.workspace.is_some_and(|workspace| workspace.has_desktop);
    view["desktop"] = if has_desktop { desktop(&caller, &id).await.into() } else { Value::Null };

    let outcome = record.outcome.filter(|_| record.ended.is_some()).unwrap_or_default();
    let link = |name: &str| {
        Value::from(outcome.files.iter().any(|file| file == name).then(|| format!("{origin}/files/{id}/{name}")))
    };
    for (field, name) in [("result", ZIP), ("patch", PATCH), ("report", REPORT)] {
        view[field] = link(name);
    }
    let candidates = outcome.candidates.iter().map(|candidate| {
        let mut view = json!(candidate);
        view["patch"] = link(&candidate.patch);
        view
    });
    view["candidates"] = candidates.collect();
    Ok(Json(view))
}

#[derive(Deserialize)]
struct Page {
    after: Option<String>,
}

async fn list(State(agent): Shared, caller: Caller, Query(Page { after }): Query<Page>) -> Result<Json<Value>> {
    caller.require(Role::Viewer)?;
    let before = match after {
        Some(id) => find(&agent, &caller, Role::Viewer, &id).await?.number,
        None => i64::MAX,
    };
    let records = agent.store.list(&caller.tenant_key(), before, LISTED_JOBS).await.map_err(internal)?;
    let next = records.get(LISTED_JOBS - 1).map(|last| &last.id);
    Ok(Json(json!({"jobs": Value::from_iter(records.iter().map(|record| summary(&agent, record))), "next": next})))
}

async fn cancel(State(agent): Shared, caller: Caller, Path(id): Path<String>) -> Result<Json<Value>> {
    let record = find(&agent, &caller, Role::User, &id).await?;
    agent.cancel(&id).await.map_err(internal)?;
    Ok(Json(summary(&agent, &record)))
}

async fn remove(State(agent): Shared, caller: Caller, Path(id): Path<String>) -> Result<StatusCode> {
    let record = find(&agent, &caller, Role::User, &id).await?;
    record.ended.ok_or_else(|| Failure::new(StatusCode::CONFLICT, "the job has not ended; cancel it first"))?;
    agent.remove(&id).await.map_err(internal)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn events(State(agent): Shared, caller: Caller, Path(id): Path<String>, headers: HeaderMap) -> Result<Response> {
    find(&agent, &caller, Role::Viewer, &id).await?;
    let seen = caller::header(&headers, "last-event-id").map_or(Ok(0), str::parse::<u32>);
    let seen = seen.map_err(|_| Failure::invalid("`Last-Event-ID` must be an event's number"))?;
    let events = agent
        .follow(id, seen.into())
        .and_then(|(number, event)| async move { Ok(sse::Event::default().id(number.to_string()).json_data(event)?) });
    Ok(Sse::new(events).keep_alive(sse::KeepAlive::default()).into_response())
}

async fn file(State(agent): Shared, caller: Caller, Path((id, name)): Path<(String, String)>) -> Result<Response> {
    let outcome = find(&agent, &caller, Role::Viewer, &id).await?.outcome.unwrap_or_default();
    outcome.files.contains(&name).then_some(()).ok_or_else(|| Failure::not_found("the job has no such file"))?;
    let file = tokio::fs::File::open(agent.folder_of(&id).join(&name)).await?;
    let headers = [
        (header::CONTENT_TYPE, if name == ZIP { "application/zip" } else { "text/plain; charset=utf-8" }.to_owned()),
        (header::CONTENT_LENGTH, file.metadata().await?.len().to_string()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
    ];
    Ok((headers, Body::from_stream(ReaderStream::new(file))).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_is_json_if_it_says_so_or_starts_so_and_otherwise_the_task() {
        assert_eq!(spec(b"fix {it}", false).unwrap().task, "fix {it}");
        assert_eq!(spec(br#" {"task": "fix"}"#, false).unwrap().task, "fix");
        for (body, is_json, words) in
            [(&br#"{"tsak": 1}"#[..], false, "unknown field `tsak`"), (b"fix", true, "JSON"), (b"\xff", false, "UTF-8")]
        {
            assert!(spec(body, is_json).unwrap_err().message.contains(words));
        }
    }
}
