use std::collections::HashSet;

use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use sandtree_common::{Error, Reason};
use sandtree_node::observe::Query;
use sandtree_proto::v1::AuditEntry;
use tonic::{Status, body::Body};

use super::*;
use crate::api::status::to_status;

const READ: &str = "/sandtree.v1.FileService/ReadFile";
const GET: &str = "/sandtree.v1.SandboxService/GetSandbox";

fn status(reason: Reason) -> Status {
    to_status(Error::new(reason, "private words"))
}

/// Five bytes, and then the status, or nothing more.
fn streamed(end: Option<Status>) -> Response<Body> {
    let trailers = end.map(|status| Frame::trailers(status.into_http::<()>().into_parts().0.headers));
    let frames = stream::iter([Frame::data(Bytes::from("hello"))].into_iter().chain(trailers)).chain(stream::pending());
    let body = Body::new(StreamBody::new(frames.map(Ok::<_, Status>)));
    Response::builder().header("content-type", "application/grpc").body(body).unwrap()
}

/// Sends three bytes to a handler that gives `answer`, or never answers.
async fn send(observer: &Arc<Observer>, path: &str, answer: Option<Response<Body>>) -> Body {
    let handler = async move |request: Request<Body>| {
        let audit = request.extensions().get::<CallAudit>().unwrap();
        audit.caller("acme", "ann");
        audit.sandbox("sb-1");
        request.into_body().collect().await.unwrap();
        let Some(answer) = answer else { return std::future::pending().await };
        answer
    };
    let request =
        Request::post(path).header("content-type", "application/grpc").body(Body::new(Full::new(Bytes::from("abc"))));
    record(observer, request.unwrap(), handler).await.into_body()
}

fn open() -> (Arc<Observer>, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    (Observer::open(Default::default(), folder.path()).unwrap(), folder)
}

async fn recorded(observer: &Arc<Observer>) -> Vec<AuditEntry> {
    observer.list(Query { page_size: 100, ..Default::default() }).await.unwrap().entries
}

async fn last(observer: &Arc<Observer>) -> String {
    let entry = recorded(observer).await.pop().unwrap();
    assert_eq!((&*entry.tenant, &*entry.subject, &*entry.sandbox_id), ("acme", "ann", "sb-1"));
    assert!(entry.duration.is_some() && !format!("{entry:?}").contains("private"));
    let (kind, outcome) = (entry.kind(), entry.outcome());
    format!("{kind:?} {} {outcome:?} {} {}/{}", entry.action, entry.result, entry.sent_bytes, entry.received_bytes)
}

#[tokio::test]
async fn a_call_is_recorded_before_its_status_goes_out() {
    let (observer, _folder) = open();
    let _answer = send(&observer, GET, Some(status(Reason::Unauthenticated).into_http())).await;
    assert_eq!(last(&observer).await, "Call GetSandbox Refused UNAUTHENTICATED 3/0");
    for (end, expected) in [
        (Status::ok(""), "Transfer ReadFile Ok OK 3/5"),
        (status(Reason::FilePermission), "Transfer ReadFile Failed FILE_PERMISSION 3/5"),
        (status(Reason::QuotaExceeded), "Transfer ReadFile Refused QUOTA_EXCEEDED 3/5"),
        (Status::out_of_range("private"), "Transfer ReadFile Failed OUT_OF_RANGE 3/5"),
    ] {
        let mut body = send(&observer, READ, Some(streamed(Some(end)))).await;
        while body.frame().await.unwrap().unwrap().is_data() {}
        assert_eq!(last(&observer).await, expected);
    }
    assert_eq!((recorded(&observer).await.len(), observer.totals(None).await.unwrap()[0].1.calls), (5, 5));
}

#[tokio::test]
async fn a_call_that_the_client_or_the_daemon_abandons_is_recorded_once() {
    let (observer, _folder) = open();
    assert!(send(&observer, GET, None).now_or_never().is_none());
    assert_eq!(last(&observer).await, "Call GetSandbox Abandoned CANCELLED 3/0");
    send(&observer, READ, Some(streamed(None))).await.frame().await.unwrap().unwrap();
    assert_eq!(last(&observer).await, "Transfer ReadFile Abandoned CANCELLED 3/5");

    let unfinished = send(&observer, READ, Some(streamed(None))).await;
    // Starts the writer, and stops it as SIGTERM does.
    assert!(observer.run().now_or_never().is_none());
    drop(unfinished);
    assert_eq!(last(&observer).await, "Transfer ReadFile Abandoned UNAVAILABLE 3/0");
    assert_eq!(recorded(&observer).await.len(), 3);
}

#[tokio::test]
async fn a_path_reaches_neither_the_log_nor_the_metrics_and_probes_are_only_counted() {
    let (observer, _folder) = open();
    for path in ["/private-1", "/sandtree.v1.FileService/private"] {
        drop(send(&observer, path, Some(Response::builder().status(403).body(Body::empty()).unwrap())).await);
        assert_eq!(last(&observer).await, "Call Unknown Refused HTTP 403 3/0");
    }
    drop(send(&observer, "/grpc.health.v1.Health/Check", Some(Status::ok("").into_http())).await);
    assert_eq!(recorded(&observer).await.len(), 2);
    let text = observer.scrape().text().unwrap();
    assert!(text.contains("\nsandtree_calls_total{method=\"Unknown\",code=\"PERMISSION_DENIED\"} 2\n"), "{text}");
    assert!(text.contains("\nsandtree_calls_total{method=\"Health\",code=\"OK\"} 1\n") && !text.contains("private"));
}

#[test]
fn a_name_stands_for_one_method_and_each_transfer_is_a_method() {
    let public: Vec<_> =
        METHODS.keys().filter(|path| path.starts_with("/sandtree.v1.")).map(|path| action_of(path)).collect();
    assert_eq!(public.iter().collect::<HashSet<_>>().len(), public.len());
    assert_eq!(public.into_iter().filter(|action| moves_file_contents(action)).count(), 8);
}

#[tokio::test]
async fn a_client_that_hangs_up_after_the_last_response_has_abandoned_nothing() {
    let (observer, _folder) = open();
    let handler = async |request: Request<Body>| {
        let audit = request.extensions().get::<CallAudit>().unwrap();
        audit.caller("acme", "ann");
        audit.sandbox("sb-1");
        audit.answered();
        streamed(None)
    };
    let request = Request::post(READ).header("content-type", "application/grpc").body(Body::empty()).unwrap();
    record(&observer, request, handler).await.into_body().frame().await.unwrap().unwrap();
    assert_eq!(last(&observer).await, "Transfer ReadFile Ok OK 0/5");
}
