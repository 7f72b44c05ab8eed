//! The server that `e2b-code-interpreter` talks to.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use axum::{
    Extension, Json, Router,
    body::Body,
    extract::Path,
    http::StatusCode,
    middleware,
    routing::{delete, get, post},
};
use base64::prelude::*;
use futures::stream;
use sandtree_client::{
    Cell, CellEvent, CodeOptions, ErrorReason,
    proto::{self, table_value::Kind},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use super::{Api, Target};
use crate::failure::{Failure, Result};

const REFUSAL_WAIT: Duration = Duration::from_secs(1);

pub fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/execute", post(execute))
        .route("/contexts", get(list).post(create))
        .route("/contexts/{name}", delete(remove))
        .route("/contexts/{name}/restart", post(restart))
        .layer(middleware::from_fn(crate::json::limit))
}

fn own_language(language: Option<String>) -> String {
    match &language.unwrap_or_default().to_lowercase()[..] {
        "js" => "javascript".into(),
        "ts" => "typescript".into(),
        other => other.into(),
    }
}

fn shown(context: &proto::Context) -> Value {
    json!({"id": context.name, "language": context.language, "cwd": context.cwd})
}

async fn list(Extension(sandbox): Target) -> Result<Json<Value>> {
    Ok(Json(sandbox.contexts().await?.iter().map(shown).collect()))
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

async fn create(
    Extension(sandbox): Target,
    Json(NewContext { language, cwd }): Json<NewContext>,
) -> Result<Json<Value>> {
    Ok(Json(shown(
        &sandbox.create_context(&crate::new_id("context"), &own_language(language), &cwd.unwrap_or_default()).await?,
    )))
}

async fn remove(Extension(sandbox): Target, Path(name): Path<String>) -> Result<StatusCode> {
    Ok(sandbox.delete_context(&name).await.map(|()| StatusCode::NO_CONTENT)?)
}

async fn restart(Extension(sandbox): Target, Path(name): Path<String>) -> Result<StatusCode> {
    Ok(sandbox.restart_context(&name).await.map(|_| StatusCode::NO_CONTENT)?)
}

#[derive(Deserialize)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

/// The client keeps the time-out, and hangs up. That interrupts the cell.
struct InterruptOnDrop(Option<Cell>);

impl Drop for InterruptOnDrop {
    fn drop(&mut self) {
        if let Some(cell) = &self.0 {
            tokio::spawn(cell.interrupt());
        }
    }
}

async fn execute(Extension(sandbox): Target, Json(request): Json<Execute>) -> Result<Body> {
    let context = request.context_id.unwrap_or_default();
    if !context.is_empty() && !sandbox.contexts().await?.iter().any(|it| it.name == context) {
        return Err(Failure::not_found(format!("there is no context {context:?}")));
    }
    let options = CodeOptions::new(request.code)
        .language(own_language(request.language))
        .context(context)
        .timeout(Duration::ZERO);
    let options =
        request.env_vars.into_iter().flatten().fold(options, |options, (name, value)| options.env(name, value));
    // On a task, so that a client that hangs up during the start leaves no cell running either.
    let starting =
        tokio::spawn(async move { sandbox.stream_code(options).await.map(|cell| InterruptOnDrop(Some(cell))) });
    let mut cell = starting.await.map_err(|error| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error))??;
    // The interpreter's refusal comes first, and can still have its status. But npm's client starts the cell's own
    // time-out only with the headers.
    let first = tokio::time::timeout(REFUSAL_WAIT, cell.lines()).await.unwrap_or(Ok(Some(String::new())))?;
    let lines = stream::unfold((cell, first.filter(|lines| !lines.is_empty())), async |(mut cell, first)| {
        use ErrorReason::*;
        let lines = match if first.is_some() { Ok(first) } else { cell.lines().await } {
            Ok(lines) => Ok(lines?),
            // A stream that breaks has the clients ask whether the sandbox is still there.
            Err(it) if matches!(it.reason, SandboxNotFound | SandboxFailed | WrongState | Unauthenticated) => {
                Err(it.message)
            }
            Err(failure) => Ok(line(error("SandboxError", &failure.message, ""))),
        };
        Some((lines, (cell, None)))
    });
    Ok(Body::from_stream(lines))
}

impl InterruptOnDrop {
    async fn lines(&mut self) -> Result<Option<String>> {
        let Some(cell) = &mut self.0 else { return Ok(None) };
        let event = cell.next().await;
        if !matches!(event, Ok(Some(CellEvent::Stdout(_) | CellEvent::Stderr(_) | CellEvent::Result(_)))) {
            self.0 = None;
        }
        let printed = |stream: &str, text: &str| {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
            line(json!({"type": stream, "text": text, "timestamp": u64::try_from(now).unwrap_or_default()}))
        };
        Ok(match event? {
            Some(CellEvent::Stdout(text)) => Some(printed("stdout", &text)),
            Some(CellEvent::Stderr(text)) => Some(printed("stderr", &text)),
            Some(CellEvent::Result(shown)) => Some(line(result(shown))),
            Some(CellEvent::Ended(end)) => {
                let cut =
                    end.truncated.then(|| printed("stderr", "[some output was dropped, since there was too much]\n"));
                let failed = end.error.map(|it| line(error(&it.name, &it.message, &it.traceback)));
                let count = line(json!({"type": "number_of_executions", "execution_count": end.execution_count}));
                Some([cut, failed, Some(count)].into_iter().flatten().collect())
            }
            _ => None,
        })
    }
}

/// Python's client splits lines wherever `str.splitlines` would.
fn line(event: impl Serialize) -> String {
    // A guest's JSON can have line ends between its values.
    let text = serde_json::to_string(&event).unwrap_or_default().replace(['\n', '\r'], " ");
    text.replace('\u{85}', "\\u0085").replace('\u{2028}', "\\u2028").replace('\u{2029}', "\\u2029") + "\n"
}

fn error(name: &str, value: &str, traceback: &str) -> Value {
    json!({"type": "error", "name": name, "value": value, "traceback": traceback})
}

/// A result's field. A guest's JSON is passed on as text, since parsed it could take a hundred times its size.
#[derive(Serialize)]
#[serde(untagged)]
enum Field {
    Plain(Value),
    Json(Box<RawValue>),
    Object(BTreeMap<String, Field>),
}

fn result(proto::CodeResult { main, text, table, formats }: proto::CodeResult) -> Field {
    // E2B gives a string without its quotes.
    let bare = ['\'', '"'].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(&text);
    let known = [("type", json!("result")), ("is_main_result", json!(main)), ("text", json!(bare))];
    let mut shown = BTreeMap::from(known.map(|(name, value)| (name.to_owned(), Field::Plain(value))));
    let mut extra = BTreeMap::new();
    for (kind, data) in formats {
        let text = || Field::Plain(String::from_utf8_lossy(&data).into());
        let base64 = || Field::Plain(BASE64_STANDARD.encode(&data).into());
        let json = || serde_json::from_slice(&data).map_or_else(|_| text(), Field::Json);
        let name = kind.rsplit('/').next().unwrap_or_default().trim_end_matches("+xml").to_owned();
        match &kind[..] {
            "image/png" | "image/jpeg" | "application/pdf" => shown.insert(name, base64()),
            "text/html" | "text/markdown" | "text/latex" | "image/svg+xml" | "application/javascript" => {
                shown.insert(name, text())
            }
            "application/json" => shown.insert(name, json()),
            _ if str::from_utf8(&data).is_err() => extra.insert(kind, base64()),
            _ if kind.ends_with("+json") => extra.insert(kind, json()),
            _ => extra.insert(kind, text()),
        };
    }
    // It has no way to say that rows are missing.
    if let Some(table) = table.filter(|table| table.rows.len() as u64 == table.total_rows) {
        let column = |at: usize| table.rows.iter().map(|row| plain(row.values.get(at))).collect();
        let columns = table.columns.iter().enumerate().map(|(at, name)| (name.clone(), column(at)));
        shown.insert("data".into(), Field::Plain(Value::Object(columns.collect())));
    }
    shown.insert("extra".into(), Field::Object(extra));
    Field::Object(shown)
}

fn plain(value: Option<&proto::TableValue>) -> Value {
    match value.and_then(|value| value.kind.clone()) {
        None => Value::Null,
        Some(Kind::Text(text)) => text.into(),
        Some(Kind::Integer(integer)) => integer.into(),
        Some(Kind::Number(number)) => number.into(),
        Some(Kind::Boolean(boolean)) => boolean.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guests_json_is_passed_on_unparsed_and_on_one_line() {
        let formats = [("application/json", "[1.50,\r\n2]"), ("a/b+json", "{cut")];
        let formats = formats.into_iter().map(|(kind, data)| (kind.into(), data.into())).collect();
        let sent = line(result(proto::CodeResult { formats, ..Default::default() }));
        assert!(sent.contains(r#""json":[1.50,  2]"#) && sent.contains(r#""extra":{"a/b+json":"{cut"}"#), "{sent}");
    }
}
