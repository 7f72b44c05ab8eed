mod no_backend;

use std::{sync::Arc, time::SystemTime};

use bytes::Bytes;
use futures::{future::join_all, poll, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use no_backend::NoBackend;
use sandtree_node::Role;
use sandtree_store::{SandboxId, Store, Tenant};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::{auth::Grant, config::Config};

const OPERATOR: &str = "the operator's token";
const LIST: &str = "/sandtree.v1.SandboxService/ListSandboxes";
const CREATE: &str = "/sandtree.v1.SandboxService/CreateSandbox";

struct Gate {
    access: Access,
    node: Arc<Node>,
    _folder: TempDir,
}

fn operator() -> Caller {
    Caller::new(Tenant::default(), Role::Admin, "operator")
}

fn endless() -> Body {
    Body::new(StreamBody::new(stream::pending::<Result<Frame<Bytes>, Status>>()))
}

fn request(path: &str, secret: &str, headers: &[(&str, &str)]) -> Request<Body> {
    let request = Request::post(path).header("authorization", format!("Bearer {secret}"));
    headers.iter().fold(request, |request, (name, value)| request.header(*name, *value)).body(endless()).unwrap()
}

fn status(headers: &HeaderMap) -> Status {
    Status::from_header_map(headers).unwrap()
}

impl Gate {
    /// It has the tenant `acme`.
    async fn new(settings: Value) -> Self {
        let (folder, settings) = (tempfile::tempdir().unwrap(), serde_json::from_value(settings).unwrap());
        let (data_dir, runtime_dir, sockets, token) = Default::default();
        let listen = ([127, 0, 0, 1], 0).into();
        let config = Config {
            data_dir,
            runtime_dir,
            sockets,
            listen,
            exposed: listen,
            token,
            backend: Default::default(),
            outer_addresses: Vec::new(),
            emulated: false,
            settings,
        };
        let node = Node::open(config.for_node().unwrap(), Store::open(folder.path()).unwrap(), Arc::new(NoBackend))
            .await
            .unwrap();
        node.ensure_tenant(&"acme".parse().unwrap()).await.unwrap();
        Self { access: Access::open(None, OPERATOR, folder.path(), Box::new(|_| true)).unwrap(), node, _folder: folder }
    }

    async fn pass<F: Future<Output = Response<Body>>>(
        &self,
        request: Request<Body>,
        serve: impl FnOnce(Request<Body>) -> F,
    ) -> Response<Body> {
        pass(&self.access, &self.node, request, |_, _, request| serve(request)).await
    }

    /// What the handler was given.
    async fn call(&self, path: &str, secret: &str, headers: &[(&str, &str)]) -> Result<RequestContext, Status> {
        let mut seen = None;
        let response = pass(&self.access, &self.node, request(path, secret, headers), |_, context, _| {
            seen = Some(context);
            async { Response::default() }
        });
        let response = response.await;
        seen.ok_or_else(|| status(response.headers()))
    }

    /// Its id and its secret.
    fn token(&self, role: Role, change: impl FnOnce(&mut Grant)) -> (String, String) {
        let tenant = "acme".parse().unwrap();
        let mut grant = Grant { tenant, role, sandbox: None, description: String::new(), expires: None };
        change(&mut grant);
        let (token, secret) = self.access.tokens.create(&operator(), grant).unwrap();
        (token.id.clone(), secret)
    }
}

#[tokio::test]
async fn a_call_needs_its_role_and_its_scope() {
    let gate = Gate::new(json!({})).await;
    let [viewer, user, admin] = [Role::Viewer, Role::User, Role::Admin].map(|role| gate.token(role, |_| {}).1);
    let limited = gate.token(Role::User, |grant| grant.sandbox = Some(SandboxId::random())).1;
    let (ok, denied, unknown) = (Code::Ok, Code::PermissionDenied, Code::Unimplemented);
    for (path, expected) in [
        (LIST, [ok, ok, ok, ok]),
        ("/sandtree.v1.CommandService/RunCommand", [denied, ok, ok, ok]),
        (CREATE, [denied, denied, ok, ok]),
        ("/sandtree.v1.DaemonService/Drain", [denied, denied, denied, ok]),
        ("/sandtree.v1.DaemonService/Drain/", [unknown; 4]),
        ("/grpc.health.v1.Health/../../sandtree.v1.DaemonService/Drain", [unknown; 4]),
    ] {
        for (secret, expected) in [&viewer, &limited, &user, &admin].into_iter().zip(expected) {
            assert_eq!(
                gate.call(path, secret, &[]).await.map_or_else(|status| status.code(), |_| ok),
                expected,
                "{path}"
            );
        }
        assert_eq!(gate.call(path, "guess", &[]).await.err().unwrap().code(), Code::Unauthenticated);
    }
    for (secret, expected) in [("guess", 401), (&user, 403), (&admin, 200)] {
        let response = gate.pass(request(METRICS, secret, &[]), async |_| Response::default()).await;
        assert_eq!(response.status(), expected);
    }
}

#[tokio::test]
async fn only_an_admin_acts_in_another_tenant() {
    let gate = Gate::new(json!({})).await;
    let user = gate.token(Role::User, |_| {}).1;
    for (secret, named, expected) in [
        (OPERATOR, "", Ok("default")),
        (OPERATOR, "acme", Ok("acme")),
        (OPERATOR, "acne", Err(Code::NotFound)),
        (OPERATOR, "No Such", Err(Code::InvalidArgument)),
        (&user, "acme", Ok("acme")),
        (&user, "default", Err(Code::PermissionDenied)),
    ] {
        let caller = gate.call(LIST, secret, &[(TENANT_HEADER, named)]).await;
        assert_eq!(caller.as_ref().map(|caller| caller.caller().tenant.as_str()).map_err(Status::code), expected);
    }
    let tenants = gate.call(LIST, OPERATOR, &[]).await.unwrap().tenants().unwrap();
    assert_eq!(tenants.iter().map(|tenant| tenant.name.as_str()).collect::<Vec<_>>(), ["acme", "default"]);
}

#[tokio::test]
async fn a_bearer_token_past_its_limit_is_not_looked_at() {
    let gate = Gate::new(json!({})).await;
    for (bytes, words) in [(8192, "wrong"), (8193, "longer than 8192 bytes")] {
        assert!(gate.call(LIST, &"x".repeat(bytes), &[]).await.err().unwrap().message().contains(words));
    }
}

#[tokio::test(start_paused = true)]
async fn a_tokens_end_ends_its_calls_and_both_of_their_streams() {
    let gate = Gate::new(json!({})).await;
    let in_an_hour = |grant: &mut Grant| grant.expires = Some(SystemTime::now() + Duration::from_secs(3600));
    for words in ["revoked", "expired"] {
        let (id, secret) = gate.token(Role::User, in_an_hour);
        let upload = Arc::new(parking_lot::Mutex::new(Body::empty()));
        let duplex = async |request: Request<Body>| {
            *upload.lock() = request.into_body();
            Response::new(endless())
        };
        let mut download = gate.pass(request(LIST, &secret, &[]), duplex).await.into_body();
        let mut upload = std::mem::take(&mut *upload.lock());
        let mut unanswered = Box::pin(gate.pass(request(LIST, &secret, &[]), |_| std::future::pending()));
        assert!(poll!(&mut unanswered).is_pending() && poll!(download.frame()).is_pending());
        if words == "revoked" {
            gate.access.tokens.revoke(&operator(), &id).unwrap();
        }
        let trailers = download.frame().await.unwrap().unwrap().into_trailers().unwrap();
        for end in [status(&trailers), upload.frame().await.unwrap().unwrap_err(), status(unanswered.await.headers())] {
            assert!(end.code() == Code::Unauthenticated && end.message().contains(words), "{end}");
        }
    }
    let past = gate.token(Role::User, |grant| grant.expires = Some(SystemTime::now())).1;
    assert!(gate.call(LIST, &past, &[]).await.err().unwrap().message().contains("expired"));
}

#[tokio::test]
async fn a_revoked_call_lets_go_of_its_stream_though_the_client_has_stopped_reading() {
    let gate = Gate::new(json!({})).await;
    let (id, secret) = gate.token(Role::User, |_| {});
    let (sender, frames) = tokio::sync::mpsc::channel::<Result<Frame<Bytes>, Status>>(1);
    let body = Body::new(StreamBody::new(tokio_stream::wrappers::ReceiverStream::new(frames)));
    let _unread = gate.pass(request(LIST, &secret, &[]), async |_| Response::new(body)).await;
    assert!(!sender.is_closed());
    gate.access.tokens.revoke(&operator(), &id).unwrap();
    tokio::time::timeout(Duration::from_secs(60), sender.closed()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_calls_deadline_ends_it_and_its_wait_for_room() {
    let gate = Gate::new(json!({})).await;
    let (timeout, start) = ([("grpc-timeout", "2M")], Instant::now());
    let deadline = gate.call(CREATE, OPERATOR, &timeout).await.unwrap().deadline;
    let (until, early) = (deadline.until.unwrap(), Duration::from_secs(119));
    assert!(start + early <= until && until <= Instant::now() + early && deadline.hung_up.is_cancelled());
    let response = gate.pass(request(CREATE, OPERATOR, &timeout), |_| std::future::pending()).await;
    assert_eq!(status(response.headers()).code(), Code::DeadlineExceeded);
    for (text, counts) in [("4294967295H", true), ("", false), ("S", false), ("-1S", false), ("1s", false)] {
        let deadline = gate.call(CREATE, OPERATOR, &[("grpc-timeout", text)]).await.unwrap().deadline;
        assert_eq!(deadline.until.is_some(), counts, "{text}");
    }
}

#[tokio::test]
async fn a_tenant_past_its_rate_is_told_when_to_come_back_and_its_viewers_hold_up_no_user() {
    let gate = Gate::new(json!({"quota": {"requests_per_second": 1}})).await;
    let limited = || gate.token(Role::User, |grant| grant.sandbox = Some(SandboxId::random())).1;
    let [viewer, user] = [Role::Viewer, Role::User].map(|role| gate.token(role, |_| {}).1);
    // Each floods in turn, and the next still gets through.
    for secret in [viewer, limited(), limited(), user] {
        gate.call(LIST, &secret, &[]).await.unwrap();
        let mut refusals = Vec::new();
        for _ in 0..20 {
            refusals.extend(gate.call(LIST, &secret, &[]).await.err());
            gate.call(LIST, OPERATOR, &[(TENANT_HEADER, "acme")]).await.unwrap();
        }
        assert_eq!(refusals[0].get_details_error_info().unwrap().reason, "RATE_LIMITED");
        assert!(refusals[0].get_details_retry_info().unwrap().retry_delay.unwrap() <= Duration::from_secs(1));
    }
}

#[tokio::test]
async fn a_tenants_deletion_ends_its_streams() {
    let gate = Gate::new(json!({})).await;
    let mut download = gate
        .pass(request(LIST, OPERATOR, &[(TENANT_HEADER, "acme")]), async |_| Response::new(endless()))
        .await
        .into_body();
    gate.call(LIST, OPERATOR, &[]).await.unwrap().delete_tenant("acme".parse().unwrap(), || Ok(())).await.unwrap();
    let end = status(&download.frame().await.unwrap().unwrap().into_trailers().unwrap());
    assert_eq!(end.get_details_error_info().unwrap().reason, "TENANT_NOT_FOUND");
}

#[tokio::test]
async fn the_builders_token_takes_builds_and_does_nothing_else_and_no_other_takes_them() {
    let (gate, builder) = (Gate::new(json!({})).await, crate::derived_token(BUILDER, OPERATOR));
    let calls = [(methods::TAKE_BUILD, &*builder), (LIST, &builder), (methods::TAKE_BUILD, OPERATOR)];
    assert_eq!(
        join_all(calls.map(async |(path, secret)| gate.call(path, secret, &[]).await.is_ok())).await,
        [true, false, false]
    );
    assert_eq!(gate.pass(request(METRICS, &builder, &[]), async |_| Response::default()).await.status(), 403);
}

#[tokio::test]
async fn the_erasers_token_watches_deletions_and_does_nothing_else() {
    let (gate, eraser) = (Gate::new(json!({})).await, crate::derived_token(ERASER, OPERATOR));
    assert!(gate.call(methods::WATCH_DELETIONS, &eraser, &[]).await.is_ok());
    for path in METHODS.keys().filter(|path| *path != methods::WATCH_DELETIONS && *path != METRICS) {
        assert_eq!(gate.call(path, &eraser, &[]).await.err().unwrap().code(), Code::PermissionDenied, "{path}");
    }
    assert_eq!(gate.pass(request(METRICS, &eraser, &[]), async |_| Response::default()).await.status(), 403);
    assert!(gate.call(methods::WATCH_DELETIONS, &crate::derived_token(BUILDER, OPERATOR), &[]).await.is_err());
}
