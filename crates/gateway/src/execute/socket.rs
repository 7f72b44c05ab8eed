//! The WebSocket. It runs one execution at a time, and closing it cancels that.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::{
        State, WebSocketUpgrade,
        ws::{Message, WebSocket},
    },
    response::Response,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{
    Shared,
    book::{Book, Entry},
    model::{Execution, Status},
    submit,
    work::Place,
};
use crate::{
    caller::Caller,
    failure::{Failure, Result},
    limits,
};

const PING_EVERY: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Incoming {
    r#type: String,
    #[serde(default)]
    data: Value,
}

/// The last execution, and how much of it the client has been told.
struct Followed {
    entry: Arc<Entry>,
    changes: watch::Receiver<Execution>,
    sent: [usize; 2],
    is_complete: bool,
}

impl Drop for Followed {
    fn drop(&mut self) {
        self.entry.cancel.cancel();
    }
}

impl Followed {
    async fn news(&mut self) -> Vec<Value> {
        if self.is_complete || self.changes.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
        let (now, mut news) = (self.changes.borrow_and_update(), Vec::new());
        for ((kind, text), sent) in [("stdout", &now.stdout), ("stderr", &now.stderr)].into_iter().zip(&mut self.sent) {
            news.extend(
                text.get(std::mem::replace(sent, text.len())..)
                    .filter(|new| !new.is_empty())
                    .map(|new| message(kind, json!(new))),
            );
        }
        self.is_complete = now.status != Status::Running;
        news.extend(self.is_complete.then(|| message("complete", json!(*now))));
        news
    }
}

fn message(kind: &str, data: Value) -> Value {
    json!({"type": kind, "data": data})
}

pub async fn upgrade(
    State(book): Shared,
    caller: Caller,
    upgrade: WebSocketUpgrade,
) -> crate::failure::Result<Response> {
    /// A connection gives up its own place when it becomes one.
    static SOCKETS: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(limits::WEBSOCKETS);
    caller.require(sandtree_client::Role::Viewer)?;
    let place = SOCKETS.try_acquire().map_err(|_| crate::failure::Failure::too_many("too many WebSockets are open"))?;
    Ok(upgrade.max_message_size(limits::BODY_BYTES).on_upgrade(async move |socket| {
        converse(socket, &book, &caller).await;
        drop(place);
    }))
}

async fn converse(mut socket: WebSocket, book: &Arc<Book>, caller: &Caller) -> Option<()> {
    let mut followed: Option<Followed> = None;
    loop {
        let outgoing = tokio::select! {
            Some(news) = async { Some(followed.as_mut()?.news().await) } => news,
            incoming = socket.recv() => match incoming?.ok()? {
                Message::Close(_) => return None,
                Message::Ping(_) | Message::Pong(_) => continue,
                incoming => obey(&incoming.into_data(), &mut followed, book, caller).await
                    .unwrap_or_else(|failure| vec![message("error", json!(failure.message))]),
            },
            () = tokio::time::sleep(PING_EVERY) => {
                socket.send(Message::Ping(Default::default())).await.ok()?;
                continue;
            }
        };
        for each in outgoing {
            tokio::time::timeout(limits::SESSION_IDLE, socket.send(Message::text(each.to_string())))
                .await
                .ok()?
                .ok()?;
        }
    }
}

async fn obey(text: &[u8], followed: &mut Option<Followed>, book: &Arc<Book>, caller: &Caller) -> Result<Vec<Value>> {
    let Incoming { r#type, data } = crate::json::parse(text)?;
    let entry = match (&r#type[..], &*followed) {
        ("execute", Some(Followed { is_complete: false, .. })) => {
            return Err(Failure::invalid("an execution is running; wait for it, or cancel it"));
        }
        ("execute", _) => {
            // Its token may have ended since the socket was opened.
            caller.client.caller().await?;
            let entry =
                submit(book, caller, serde_json::from_value(data).map_err(Failure::invalid)?, Place::Fresh).await?;
            let mut changes = entry.state.subscribe();
            changes.mark_changed();
            &followed.insert(Followed { entry, changes, sent: [0; 2], is_complete: false }).entry
        }
        ("status" | "cancel", _) if !data.is_null() && data != json!({}) => {
            return Err(Failure::invalid(format!("{type} takes no data: it is for this socket's last execution")));
        }
        ("status", Some(last)) => &last.entry,
        ("cancel", Some(last)) => {
            last.entry.cancel.cancel();
            return Ok(Vec::new());
        }
        ("status" | "cancel", None) => return Err(Failure::invalid("nothing has been executed on this socket")),
        _ => return Err(Failure::invalid("the types are execute, cancel and status")),
    };
    Ok(vec![message("status", json!(entry.now()))])
}
