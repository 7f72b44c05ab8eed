//! The tower layer that records each call, however it ends.

use std::{
    collections::HashMap,
    fmt::Display,
    pin::Pin,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{HeaderMap, Request, Response, StatusCode};
use http_body::{Body as HttpBody, Frame, SizeHint};
use parking_lot::Mutex;
use prost::Message;
use sandtree_proto::v1::{AuditEntry, AuditKind, AuditOutcome, DESCRIPTOR};
use tonic::{
    Code, Status,
    body::Body,
    transport::server::{TcpConnectInfo, UdsConnectInfo},
};
use tonic_types::StatusExt;
use tower::{BoxError, Layer, Service};

use super::{Entry, Ops};
use crate::redact;

/// The methods that move the contents of files.
pub const TRANSFERS: [&str; 8] = [
    "ReadFile",
    "WriteFile",
    "DownloadFolder",
    "UploadFolder",
    "GetPatch",
    "ExportSnapshot",
    "ImportSnapshot",
    "ImportImage",
];
const HEALTH: &str = "Health";
/// By number.
const CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

/// The name of each method, by its path.
pub static METHODS: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
    let files = prost_types::FileDescriptorSet::decode(DESCRIPTOR).expect("the build wrote the descriptor").file;
    let services = files.iter().flat_map(|file| file.service.iter().map(move |service| (file.package(), service)));
    let methods = services.flat_map(|(package, service)| {
        let names = service.method.iter().map(|method| method.name());
        names.map(move |name| (format!("/{package}.{}/{name}", service.name()), name.into()))
    });
    methods.collect()
});

/// Never the caller's own text, which could hold a signature, or make labels without end.
fn action_of(path: &str) -> &'static str {
    match METHODS.get(path) {
        Some(name) => name,
        None if path == "/metrics" => "Metrics",
        None if path.starts_with("/grpc.health.") => HEALTH,
        None if path.starts_with("/grpc.reflection.") => "Reflection",
        None => "Unknown",
    }
}

#[derive(Debug, Default)]
struct Notes {
    written: Mutex<(&'static str, AuditEntry)>,
    sent: AtomicU64,
    received: AtomicU64,
}

/// What the gate and the handlers know of a call, for its entry. It is in each request's extensions.
#[derive(Debug, Clone, Default)]
pub struct CallNote(Arc<Notes>);

impl CallNote {
    pub fn caller(&self, tenant: &str, subject: &str) {
        let entry = &mut self.0.written.lock().1;
        (entry.tenant, entry.subject) = (tenant.into(), redact::name(subject));
    }

    pub fn peer(&self, address: impl Display) {
        self.0.written.lock().1.peer = address.to_string();
    }

    /// For a request that is no gRPC call.
    pub fn action(&self, action: &'static str) {
        self.0.written.lock().0 = action;
    }

    pub fn sandbox(&self, id: impl AsRef<str>) {
        self.0.written.lock().1.sandbox_id = redact::name(id.as_ref());
    }

    pub fn target(&self, target: impl AsRef<str>) {
        self.0.written.lock().1.target = redact::name(target.as_ref());
    }

    pub fn detail(&self, detail: impl AsRef<str>) {
        self.0.written.lock().1.detail = redact::detail(detail.as_ref());
    }
}

/// How a call ended. An error's message is not kept, since it can quote what the caller sent.
struct Ending {
    code: Code,
    outcome: AuditOutcome,
    result: String,
}

impl Ending {
    fn abandoned(code: Code) -> Self {
        Self { code, outcome: AuditOutcome::Abandoned, result: CODES[code as usize].into() }
    }

    fn new(code: Code, result: String) -> Self {
        let is_guests = matches!(result.as_str(), "FILE_PERMISSION" | "NO_SPACE" | "GUEST_EXHAUSTED");
        let outcome = match code {
            Code::Ok => AuditOutcome::Ok,
            Code::Cancelled => AuditOutcome::Abandoned,
            Code::Unauthenticated | Code::PermissionDenied | Code::ResourceExhausted if !is_guests => {
                AuditOutcome::Refused
            }
            _ => AuditOutcome::Failed,
        };
        Self { code, outcome, result }
    }

    fn of_code(code: Code) -> Self {
        Self::new(code, CODES[code as usize].into())
    }

    fn of_grpc(headers: &HeaderMap) -> Option<Self> {
        let code = Code::from_bytes(headers.get("grpc-status")?.as_bytes());
        let info = (code != Code::Ok).then(|| Status::from_header_map(headers)?.get_details_error_info()).flatten();
        Some(info.map_or_else(|| Self::of_code(code), |info| Self::new(code, info.reason)))
    }

    fn of_http(status: StatusCode) -> Self {
        let code = match status.as_u16() {
            ..=399 => Code::Ok,
            401 => Code::Unauthenticated,
            403 => Code::PermissionDenied,
            404 => Code::NotFound,
            429 => Code::ResourceExhausted,
            _ => Code::Unknown,
        };
        Self::new(code, format!("HTTP {}", status.as_u16()))
    }
}

/// The calls that have not ended, so that a stopping daemon can record them.
#[derive(Default)]
pub struct Open {
    by_number: HashMap<u64, (CallNote, Instant)>,
    last: u64,
}

impl Open {
    pub fn len(&self) -> usize {
        self.by_number.len()
    }
}

impl Ops {
    fn record_call(&self, (note, started): (CallNote, Instant), ending: &Ending) {
        let ((action, mut entry), took) = (std::mem::take(&mut *note.0.written.lock()), started.elapsed());
        self.metrics.count_call(action, CODES[ending.code as usize], took);
        // Probes come all day, need no token and learn nothing.
        if action == HEALTH {
            return;
        }
        self.ledger.add(&entry.tenant, |totals| totals.calls += 1);
        entry.set_kind(if TRANSFERS.contains(&action) { AuditKind::Transfer } else { AuditKind::Call });
        entry.action = action.into();
        let entry = Entry(entry).bytes(note.0.sent.load(Relaxed), note.0.received.load(Relaxed));
        self.audit(entry.ended(ending.outcome, &ending.result).took(took));
    }

    pub(super) fn end_open_calls(&self) {
        let open = std::mem::take(&mut self.calls.lock().by_number);
        open.into_values().for_each(|call| self.record_call(call, &Ending::abandoned(Code::Unavailable)));
    }
}

/// Records its call when it is dropped.
struct Call {
    ops: Arc<Ops>,
    number: u64,
    ending: Option<Ending>,
}

impl Drop for Call {
    fn drop(&mut self) {
        let open = self.ops.calls.lock().by_number.remove(&self.number);
        if let Some(open) = open {
            self.ops.record_call(open, &self.ending.take().unwrap_or_else(|| Ending::abandoned(Code::Cancelled)));
        }
    }
}

/// A request's body, or with `call` a response's.
struct Counted {
    body: Body,
    note: CallNote,
    counter: fn(&Notes) -> &AtomicU64,
    call: Option<Call>,
}

impl HttpBody for Counted {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        let ending = match &frame {
            Some(Ok(frame)) => {
                (self.counter)(&self.note.0).fetch_add(frame.data_ref().map_or(0, Bytes::len) as u64, Relaxed);
                frame.trailers_ref().filter(|_| self.call.is_some()).and_then(Ending::of_grpc)
            }
            Some(Err(status)) => Some(Ending::of_code(status.code())),
            None => None,
        };
        // Before the client hears of the end, so that the entry is there when it asks.
        if let Some(mut call) = self.call.take_if(|_| ending.is_some()) {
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

#[derive(Debug, Clone)]
pub struct CallLayer(Arc<Ops>);

impl CallLayer {
    pub(super) fn new(ops: Arc<Ops>) -> Self {
        LazyLock::force(&METHODS);
        Self(ops)
    }
}

impl<S> Layer<S> for CallLayer {
    type Service = Recorded<S>;

    fn layer(&self, inner: S) -> Recorded<S> {
        Recorded { ops: self.0.clone(), inner }
    }
}

#[derive(Debug, Clone)]
pub struct Recorded<S> {
    ops: Arc<Ops>,
    inner: S,
}

impl<S, B> Service<Request<B>> for Recorded<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Future: Send + 'static>,
    B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response<Body>, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let note = CallNote::default();
        note.action(action_of(request.uri().path()));
        if let Some(address) = request.extensions().get().and_then(TcpConnectInfo::remote_addr) {
            note.peer(address);
        } else if request.extensions().get::<UdsConnectInfo>().is_some() {
            note.peer("unix");
        }
        request.extensions_mut().insert(note.clone());
        let number = {
            let open = &mut *self.ops.calls.lock();
            open.last += 1;
            open.by_number.insert(open.last, (note.clone(), Instant::now()));
            open.last
        };
        let mut call = Call { ops: self.ops.clone(), number, ending: None };
        let counted = |body| Counted { body, note: note.clone(), counter: |notes| &notes.sent, call: None };
        let answer = self.inner.call(request.map(|body| Body::new(counted(Body::new(body)))));
        Box::pin(async move {
            let response = answer.await.inspect_err(|_| call.ending = Some(Ending::of_code(Code::Internal)))?;
            if let Some(ending) = Ending::of_grpc(response.headers()) {
                call.ending = Some(ending);
                drop(call);
                return Ok(response);
            }
            let kind = response.headers().get(http::header::CONTENT_TYPE);
            if !kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
                call.ending = Some(Ending::of_http(response.status()));
            }
            Ok(response
                .map(|body| Body::new(Counted { body, note, counter: |notes| &notes.received, call: Some(call) })))
        })
    }
}
