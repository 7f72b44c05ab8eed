//! Records each request in the audit log, with the bytes that it moved and how it ended.

#[cfg(test)]
mod tests;

use std::{
    pin::Pin,
    sync::{Arc, LazyLock},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use heck::ToShoutySnakeCase;
use http::{HeaderMap, Request, Response};
use http_body::{Body as HttpBody, Frame, SizeHint};
use sandtree_node::observe::{CallAudit, Observer, OpenCall};
use sandtree_proto::v1::{AuditKind, AuditOutcome};
use tonic::{
    Code, Status,
    body::Body,
    transport::server::{TcpConnectInfo, UdsConnectInfo},
};
use tonic_types::StatusExt;

use super::methods::{METHODS, METRICS};

const HEALTH: &str = "Health";

/// gRPC's names for its codes, by number.
static CODES: LazyLock<Vec<String>> =
    LazyLock::new(|| (0..=16).map(|code| format!("{:?}", Code::from(code)).to_shouty_snake_case()).collect());

/// Never the caller's own text, which could hold a signature, or make labels without end.
fn action_of(path: &str) -> &'static str {
    match METHODS.get_key_value(path).and_then(|(path, _)| path.strip_prefix("/sandtree.v1.")?.split_once('/')) {
        Some((_, name)) => name,
        None if path == METRICS => "Metrics",
        None if path.starts_with("/grpc.health.") => HEALTH,
        None if path.starts_with("/grpc.reflection.") => "Reflection",
        None => "Unknown",
    }
}

fn moves_file_contents(action: &str) -> bool {
    matches!(action, "ReadFile" | "WriteFile" | "DownloadFolder" | "UploadFolder" | "GetPatch")
        || matches!(action, "ExportSnapshot" | "ImportSnapshot" | "ImportImage")
}

type Ending = (&'static str, AuditOutcome, String);

fn ending(code: Code, result: Option<String>) -> Ending {
    let result = result.unwrap_or_else(|| CODES[code as usize].clone());
    let is_guests = matches!(result.as_str(), "FILE_PERMISSION" | "NO_SPACE" | "GUEST_EXHAUSTED");
    let outcome = match code {
        Code::Ok => AuditOutcome::Ok,
        Code::Cancelled => AuditOutcome::Abandoned,
        Code::Unauthenticated | Code::PermissionDenied | Code::ResourceExhausted if !is_guests => AuditOutcome::Refused,
        _ => AuditOutcome::Failed,
    };
    (&CODES[code as usize], outcome, result)
}

fn grpc_ending(headers: &HeaderMap) -> Option<Ending> {
    let code = Code::from_bytes(headers.get("grpc-status")?.as_bytes());
    let info = (code != Code::Ok).then(|| Status::from_header_map(headers)?.get_details_error_info()).flatten();
    Some(ending(code, info.map(|info| info.reason)))
}

fn http_ending(status: u16) -> Ending {
    let code = match status {
        ..=399 => Code::Ok,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 => Code::NotFound,
        429 => Code::ResourceExhausted,
        _ => Code::Unknown,
    };
    ending(code, Some(format!("HTTP {status}")))
}

pub fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(http::header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

/// Has `answer` answer the request, with a [`CallAudit`] in its extensions.
pub async fn record<F>(
    observer: &Arc<Observer>,
    mut request: Request<Body>,
    answer: impl FnOnce(Request<Body>) -> F,
) -> Response<Body>
where
    F: Future<Output = Response<Body>>,
{
    let (audit, action) = (CallAudit::default(), action_of(request.uri().path()));
    audit.action(action);
    if let Some(address) = request.extensions().get().and_then(TcpConnectInfo::remote_addr) {
        audit.peer(address);
    } else if request.extensions().get::<UdsConnectInfo>().is_some() {
        audit.peer("unix");
    }
    request.extensions_mut().insert(audit.clone());
    let kind = if moves_file_contents(action) { AuditKind::Transfer } else { AuditKind::Call };
    // Probes come all day, need no token and learn nothing.
    let is_probe = action == HEALTH && is_grpc(request.headers());
    let mut call = observer.begin_call(audit.clone(), (!is_probe).then_some(kind));
    let counted = |body, call| Body::new(Counted { body, audit: audit.clone(), call });
    let response = answer(request.map(|body| counted(body, None))).await;
    if let Some(ending) = grpc_ending(response.headers()) {
        call.ending = ending;
        return response;
    }
    if !is_grpc(response.headers()) {
        call.ending = http_ending(response.status().as_u16());
    }
    response.map(|body| counted(body, Some(call)))
}

/// A request's body, or with `call` a response's.
struct Counted {
    body: Body,
    audit: CallAudit,
    call: Option<OpenCall>,
}

impl HttpBody for Counted {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        let ended = frame.as_ref().and_then(|frame| match frame {
            Ok(frame) => {
                let bytes = frame.data_ref().map_or(0, Bytes::len);
                if self.call.is_some() {
                    self.audit.count_bytes(0, bytes)
                } else {
                    self.audit.count_bytes(bytes, 0)
                }
                frame.trailers_ref().and_then(grpc_ending)
            }
            Err(status) => Some(ending(status.code(), None)),
        });
        // Before the client hears of the end, so that the entry is there when it asks.
        if let Some((ending, mut call)) = ended.and_then(|ending| Some((ending, self.call.take()?))) {
            call.ending = ending;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
