use std::convert::Infallible;

use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use tonic::{Status, body::Body};
use tower::{Layer, ServiceExt, service_fn};

use super::*;
use crate::error::Reason;

const READ: &str = "/sandtree.v1.FileService/ReadFile";
const GET: &str = "/sandtree.v1.SandboxService/GetSandbox";

fn status(reason: Reason) -> Status {
    Error::new(reason, "private words").into()
}

/// Five bytes, and then the status, or nothing more.
fn streamed(end: Option<Status>) -> Response<Body> {
    let trailers = end.map(|status| Frame::trailers(status.into_http::<()>().into_parts().0.headers));
    let frames = stream::iter([Frame::data(Bytes::from("hello"))].into_iter().chain(trailers)).chain(stream::pending());
    let body = Body::new(StreamBody::new(frames.map(Ok::<_, Status>)));
    Response::builder().header("content-type", "application/grpc").body(body).unwrap()
}

/// Sends three bytes through the layer to a handler that gives `answer`, or never answers.
async fn send(ops: &Arc<Ops>, path: &str, answer: Option<Response<Body>>) -> Body {
    let mut answer = Some(answer);
    let handler = service_fn(move |request: Request<Body>| {
        let answer = answer.take().flatten();
        async move {
            let note = request.extensions().get::<CallNote>().unwrap();
            note.caller("acme", "ann");
            note.sandbox("sb-1");
            request.into_body().collect().await.unwrap();
            let Some(answer) = answer else { return std::future::pending().await };
            Ok::<_, Infallible>(answer)
        }
    });
    let request = Request::post(path).body(Full::new(Bytes::from("abc"))).unwrap();
    ops.layer().layer(handler).oneshot(request).await.unwrap().into_body()
}

fn last(ops: &Ops) -> String {
    let entry = ops.recorded().pop().unwrap();
    assert_eq!((&*entry.tenant, &*entry.subject, &*entry.sandbox_id), ("acme", "ann", "sb-1"));
    assert!(entry.duration.is_some() && !format!("{entry:?}").contains("private"));
    let (kind, outcome) = (entry.kind(), entry.outcome());
    format!("{kind:?} {} {outcome:?} {} {}/{}", entry.action, entry.result, entry.sent_bytes, entry.received_bytes)
}

#[tokio::test]
async fn a_call_is_recorded_before_its_status_goes_out() {
    let ops = Ops::in_memory();
    let _answer = send(&ops, GET, Some(status(Reason::Unauthenticated).into_http())).await;
    assert_eq!(last(&ops), "Call GetSandbox Refused UNAUTHENTICATED 3/0");
    for (end, expected) in [
        (Status::ok(""), "Transfer ReadFile Ok OK 3/5"),
        (status(Reason::FilePermission), "Transfer ReadFile Failed FILE_PERMISSION 3/5"),
        (status(Reason::QuotaExceeded), "Transfer ReadFile Refused QUOTA_EXCEEDED 3/5"),
        (Status::out_of_range("private"), "Transfer ReadFile Failed OUT_OF_RANGE 3/5"),
    ] {
        let mut body = send(&ops, READ, Some(streamed(Some(end)))).await;
        while body.frame().await.unwrap().unwrap().is_data() {}
        assert_eq!(last(&ops), expected);
    }
    assert_eq!((ops.recorded().len(), ops.totals(None).await.unwrap()[0].1.calls), (5, 5));
}

#[tokio::test]
async fn a_call_that_the_client_or_the_daemon_abandons_is_recorded_once() {
    let ops = Ops::in_memory();
    assert!(send(&ops, GET, None).now_or_never().is_none());
    assert_eq!(last(&ops), "Call GetSandbox Abandoned CANCELLED 3/0");
    send(&ops, READ, Some(streamed(None))).await.frame().await.unwrap().unwrap();
    assert_eq!(last(&ops), "Transfer ReadFile Abandoned CANCELLED 3/5");

    let unfinished = send(&ops, READ, Some(streamed(None))).await;
    stop(&ops);
    drop(unfinished);
    assert_eq!(last(&ops), "Transfer ReadFile Abandoned UNAVAILABLE 3/0");
    assert_eq!(ops.recorded().len(), 3);
}

#[tokio::test]
async fn a_path_reaches_neither_the_log_nor_the_metrics_and_probes_are_only_counted() {
    let ops = Ops::in_memory();
    for path in ["/private-1", "/sandtree.v1.FileService/private"] {
        drop(send(&ops, path, Some(Response::builder().status(403).body(Body::empty()).unwrap())).await);
        assert_eq!(last(&ops), "Call Unknown Refused HTTP 403 3/0");
    }
    drop(send(&ops, "/grpc.health.v1.Health/Check", Some(Status::ok("").into_http())).await);
    assert_eq!(ops.recorded().len(), 2);
    let text = ops.scrape().text().unwrap();
    assert!(text.contains("\nsandtree_calls_total{method=\"Unknown\",code=\"PERMISSION_DENIED\"} 2\n"), "{text}");
    assert!(text.contains("\nsandtree_calls_total{method=\"Health\",code=\"OK\"} 1\n") && !text.contains("private"));
}

#[test]
fn a_name_stands_for_one_method_and_each_transfer_is_a_method() {
    let names: std::collections::HashSet<_> = crate::ops::calls::METHODS.values().map(String::as_str).collect();
    assert_eq!(names.len(), crate::ops::calls::METHODS.len());
    assert!(crate::ops::calls::TRANSFERS.iter().all(|transfer| names.contains(transfer)));
}
