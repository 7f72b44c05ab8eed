use std::{sync::Arc, time::SystemTime};

use bytes::Bytes;
use futures::{FutureExt, poll, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use sandtree_store::{SandboxId, Tenant};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::access::{Role, tokens::Grant};

const OPERATOR: &str = "the operator's token";
const LIST: &str = "/sandtree.v1.SandboxService/ListSandboxes";
const CREATE: &str = "/sandtree.v1.SandboxService/CreateSandbox";

struct Door {
    access: Access,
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

impl Door {
    fn new(settings: Value) -> Self {
        let (folder, settings) = (tempfile::tempdir().unwrap(), serde_json::from_value(settings).unwrap());
        Self { access: Access::open(&settings, OPERATOR, folder.path(), Box::new(|_| true)).unwrap(), _folder: folder }
    }

    /// Its id and its secret.
    fn token(&self, role: Role, change: impl FnOnce(&mut Grant)) -> (String, String) {
        let tenant = "acme".parse().unwrap();
        let mut grant = Grant { tenant, role, sandbox: None, description: String::new(), expires: None };
        change(&mut grant);
        let (token, secret) = self.access.tokens.create(&operator(), grant).unwrap();
        (token.id.clone(), secret)
    }

    /// Whom the handler saw.
    async fn knock(&self, path: &str, secret: &str, headers: &[(&str, &str)]) -> Result<Caller, Status> {
        let echo = async |request: Request<Body>| {
            let mut response = Response::new(Body::empty());
            *response.extensions_mut() = request.extensions().clone();
            response
        };
        let response = pass(&self.access, request(path, secret, headers), echo).await;
        response.extensions().get().cloned().ok_or_else(|| status(response.headers()))
    }
}

#[tokio::test]
async fn a_call_needs_its_role_and_its_scope() {
    let door = Door::new(json!({}));
    let [viewer, user, admin] = [Role::Viewer, Role::User, Role::Admin].map(|role| door.token(role, |_| {}).1);
    let limited = door.token(Role::User, |grant| grant.sandbox = Some(SandboxId::random())).1;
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
                door.knock(path, secret, &[]).await.map_or_else(|status| status.code(), |_| ok),
                expected,
                "{path}"
            );
        }
        assert_eq!(door.knock(path, "guess", &[]).await.unwrap_err().code(), Code::Unauthenticated);
    }
    for (secret, expected) in [("guess", 401), (&user, 403), (&admin, 200)] {
        let response = pass(&door.access, request(METRICS, secret, &[]), async |_| Response::default()).await;
        assert_eq!(response.status(), expected);
    }
}

#[tokio::test]
async fn only_an_admin_acts_in_another_tenant() {
    let door = Door::new(json!({}));
    let user = door.token(Role::User, |_| {}).1;
    for (secret, named, expected) in [
        (OPERATOR, "", Ok("default")),
        (OPERATOR, "acme", Ok("acme")),
        (OPERATOR, "No Such", Err(Code::InvalidArgument)),
        (&user, "acme", Ok("acme")),
        (&user, "default", Err(Code::PermissionDenied)),
    ] {
        let caller = door.knock(LIST, secret, &[(TENANT_HEADER, named)]).await;
        assert_eq!(caller.as_ref().map(|caller| caller.tenant.as_str()).map_err(Status::code), expected);
    }
}

#[tokio::test]
async fn a_bearer_token_past_its_limit_is_not_looked_at() {
    let door = Door::new(json!({}));
    for (bytes, words) in [(8192, "wrong"), (8193, "longer than 8192 bytes")] {
        assert!(door.knock(LIST, &"x".repeat(bytes), &[]).await.unwrap_err().message().contains(words));
    }
}

#[tokio::test]
async fn a_tenant_past_its_rate_is_told_when_to_come_back_and_its_viewers_hold_up_no_user() {
    let door = Door::new(json!({"quota": {"requests_per_second": 1}}));
    let [viewer, user] = [Role::Viewer, Role::User].map(|role| door.token(role, |_| {}).1);
    let mut refusals = Vec::new();
    for _ in 0..20 {
        refusals.extend(door.knock(LIST, &viewer, &[]).await.err());
        door.knock(LIST, OPERATOR, &[(TENANT_HEADER, "acme")]).await.unwrap();
    }
    door.knock(LIST, &user, &[]).await.unwrap();
    assert_eq!(refusals[0].get_details_error_info().unwrap().reason, "RATE_LIMITED");
    assert!(refusals[0].get_details_retry_info().unwrap().retry_delay.unwrap() <= Duration::from_secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_tokens_end_ends_its_calls_and_both_of_their_streams() {
    let door = Door::new(json!({}));
    let in_an_hour = |grant: &mut Grant| grant.expires = Some(SystemTime::now() + Duration::from_secs(3600));
    for words in ["revoked", "expired"] {
        let (id, secret) = door.token(Role::User, in_an_hour);
        let upload = Arc::new(parking_lot::Mutex::new(Body::empty()));
        let duplex = async |request: Request<Body>| {
            *upload.lock() = request.into_body();
            Response::new(endless())
        };
        let mut download = pass(&door.access, request(LIST, &secret, &[]), duplex).await.into_body();
        let mut upload = std::mem::take(&mut *upload.lock());
        let mut unanswered = Box::pin(pass(&door.access, request(LIST, &secret, &[]), |_| std::future::pending()));
        assert!(poll!(&mut unanswered).is_pending() && poll!(download.frame()).is_pending());
        if words == "revoked" {
            door.access.tokens.revoke(&operator(), &id).unwrap();
        }
        let trailers = download.frame().await.unwrap().unwrap().into_trailers().unwrap();
        for end in [status(&trailers), upload.frame().await.unwrap().unwrap_err(), status(unanswered.await.headers())] {
            assert!(end.code() == Code::Unauthenticated && end.message().contains(words), "{end}");
        }
    }
    let past = door.token(Role::User, |grant| grant.expires = Some(SystemTime::now())).1;
    assert!(door.knock(LIST, &past, &[]).await.unwrap_err().message().contains("expired"));
}

#[tokio::test]
async fn a_revoked_call_lets_go_of_its_stream_though_the_client_has_stopped_reading() {
    let door = Door::new(json!({}));
    let (id, secret) = door.token(Role::User, |_| {});
    let (sender, frames) = tokio::sync::mpsc::channel::<Result<Frame<Bytes>, Status>>(1);
    let body = Body::new(StreamBody::new(tokio_stream::wrappers::ReceiverStream::new(frames)));
    let _unread = pass(&door.access, request(LIST, &secret, &[]), async |_| Response::new(body)).await;
    assert!(!sender.is_closed());
    door.access.tokens.revoke(&operator(), &id).unwrap();
    tokio::time::timeout(Duration::from_secs(60), sender.closed()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_calls_deadline_ends_it_and_its_patience() {
    let door = Door::new(json!({}));
    let (timeout, start) = ([("grpc-timeout", "2M")], Instant::now());
    let patience = door.knock(CREATE, OPERATOR, &timeout).await.unwrap().patience;
    let (until, early) = (patience.until.unwrap(), Duration::from_secs(119));
    assert!(start + early <= until && until <= Instant::now() + early && patience.hung_up.unwrap().is_cancelled());
    let response = pass(&door.access, request(CREATE, OPERATOR, &timeout), |_| std::future::pending()).await;
    assert_eq!(status(response.headers()).code(), Code::DeadlineExceeded);
    for (text, counts) in [("4294967295H", true), ("", false), ("S", false), ("-1S", false), ("1s", false)] {
        let patience = door.knock(CREATE, OPERATOR, &[("grpc-timeout", text)]).await.unwrap().patience;
        assert_eq!(patience.until.is_some(), counts, "{text}");
    }
}

#[test]
fn the_builders_token_takes_builds_and_does_nothing_else_and_no_other_takes_them() {
    let (door, builder) = (Door::new(json!({})), crate::builder_token(OPERATOR));
    let passes = |(path, secret)| {
        check(&door.access, &request(path, secret, &[]).into_parts().0).now_or_never().unwrap().is_ok()
    };
    let calls =
        [(methods::TAKE_BUILD, &*builder), (LIST, &builder), (METRICS, &builder), (methods::TAKE_BUILD, OPERATOR)];
    assert_eq!(calls.map(passes), [true, false, false, false]);
}
