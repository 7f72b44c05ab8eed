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
    model::{Execution, Status},
    registry::{Entry, Registry},
    submit,
    work::Target,
};
use crate::{
    caller::Caller,
    failure::{Failure, Result},
    limits,
};

const PING_EVERY: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClientMessage {
    r#type: String,
    #[serde(default)]
    data: Value,
}

/// The last execution, and how much of it the client has been told.
struct Subscription {
    entry: Arc<Entry>,
    changes: watch::Receiver<Execution>,
    sent: [usize; 2],
    is_complete: bool,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.entry.cancel.cancel();
    }
}

impl Subscription {
    async fn next_messages(&mut self) -> Vec<Value> {
        if self.is_complete || self.changes.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
        let (now, mut messages) = (self.changes.borrow_and_update(), Vec::new());
        for ((kind, text), sent) in [("stdout", &now.stdout), ("stderr", &now.stderr)].into_iter().zip(&mut self.sent) {
            messages.extend(
                text.get(std::mem::replace(sent, text.len())..)
                    .filter(|new| !new.is_empty())
                    .map(|new| message(kind, json!(new))),
            );
        }
        self.is_complete = now.status != Status::Running;
        messages.extend(self.is_complete.then(|| message("complete", json!(*now))));
        messages
    }
}

fn message(kind: &str, data: Value) -> Value {
    json!({"type": kind, "data": data})
}

pub async fn upgrade(State(registry): Shared, caller: Caller, upgrade: WebSocketUpgrade) -> Result<Response> {
    /// A connection that becomes a WebSocket no longer counts against the server's limit.
    static SOCKETS: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(limits::WEBSOCKETS);
    caller.require(sandtree_client::Role::Viewer)?;
    let permit = SOCKETS.try_acquire().map_err(|_| Failure::too_many("too many WebSockets are open"))?;
    Ok(upgrade.max_message_size(limits::BODY_BYTES).on_upgrade(async move |socket| {
        serve_socket(socket, &registry, &caller).await;
        drop(permit);
    }))
}

async fn serve_socket(mut socket: WebSocket, registry: &Arc<Registry>, caller: &Caller) -> Option<()> {
    let mut subscription: Option<Subscription> = None;
    loop {
        let outgoing = tokio::select! {
            Some(messages) = async { Some(subscription.as_mut()?.next_messages().await) } => messages,
            incoming = socket.recv() => match incoming?.ok()? {
                Message::Close(_) => return None,
                Message::Ping(_) | Message::Pong(_) => continue,
                incoming => handle_message(&incoming.into_data(), &mut subscription, registry, caller).await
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

async fn handle_message(
    text: &[u8],
    subscription: &mut Option<Subscription>,
    registry: &Arc<Registry>,
    caller: &Caller,
) -> Result<Vec<Value>> {
    let ClientMessage { r#type, data } = crate::json::parse(text)?;
    let entry = match (&r#type[..], &*subscription) {
        ("execute", Some(Subscription { is_complete: false, .. })) => {
            return Err(Failure::invalid("an execution is running; wait for it, or cancel it"));
        }
        ("execute", _) => {
            // Its token may have ended since the socket was opened.
            caller.client.caller().await?;
            let entry =
                submit(registry, caller, serde_json::from_value(data).map_err(Failure::invalid)?, Target::Fresh)
                    .await?;
            let mut changes = entry.state.subscribe();
            changes.mark_changed();
            &subscription.insert(Subscription { entry, changes, sent: [0; 2], is_complete: false }).entry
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
    Ok(vec![message("status", json!(entry.current()))])
}
