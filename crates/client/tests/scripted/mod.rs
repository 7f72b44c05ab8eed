//! A gRPC server whose answers a test scripts, for what a real daemon can't be made to do on cue: break a
//! connection in mid-call, or lie. The CLI's tests use it too.
#![allow(dead_code, clippy::unwrap_used)]

use std::{
    collections::HashMap,
    convert::Infallible,
    future::ready,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::{FutureExt, Stream, StreamExt, future::BoxFuture, stream};
use prost::Message;
use sandtree_client::proto;
use tokio::{net::UnixListener, runtime::Runtime};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Code, Status, Streaming, body::Body, codegen::http, server::Grpc};
use tonic_types::{ErrorDetails, StatusExt};

type Route = Arc<dyn Fn(http::Request<Body>) -> BoxFuture<'static, http::Response<Body>> + Send + Sync>;

/// Answers by the method's name.
#[derive(Clone, Default)]
pub struct Script(HashMap<&'static str, Route>);

impl Script {
    /// On the wire, every kind of call is two streams.
    pub fn duplex<Q, A, S>(
        mut self,
        method: &'static str,
        answer: impl Fn(Streaming<Q>) -> S + Send + Sync + 'static,
    ) -> Self
    where
        Q: Message + Default + 'static,
        A: Message + 'static,
        S: Stream<Item = Result<A, Status>> + Send + 'static,
    {
        let answer = Arc::new(answer);
        let route = move |request| {
            let answer = answer.clone();
            let service = tower::service_fn(move |request: tonic::Request<Streaming<Q>>| {
                ready(Ok(tonic::Response::new(answer(request.into_inner()).boxed())))
            });
            async move { Grpc::new(tonic_prost::ProstCodec::<A, Q>::default()).streaming(service, request).await }
                .boxed()
        };
        self.0.insert(method, Arc::new(route));
        self
    }

    pub fn stream<Q, A, S>(self, method: &'static str, answer: impl Fn(Q) -> S + Send + Sync + 'static) -> Self
    where
        Q: Message + Default + 'static,
        A: Message + 'static,
        S: Stream<Item = Result<A, Status>> + Send + 'static,
    {
        let answer = Arc::new(answer);
        self.duplex(method, move |requests| {
            let answer = answer.clone();
            requests.take(1).filter_map(|request| ready(request.ok())).flat_map(move |request| answer(request))
        })
    }

    pub fn unary<Q, A>(
        self,
        method: &'static str,
        answer: impl Fn(Q) -> Result<A, Status> + Send + Sync + 'static,
    ) -> Self
    where
        Q: Message + Default + 'static,
        A: Message + 'static,
    {
        self.stream(method, move |request| stream::iter([answer(request)]))
    }

    pub fn serve(self) -> Server {
        let mut server =
            Server { script: self, folder: tempfile::tempdir().unwrap(), heads: Arc::default(), runtime: None };
        server.start();
        server
    }
}

pub struct Server {
    script: Script,
    folder: tempfile::TempDir,
    heads: Arc<Mutex<Vec<http::HeaderMap>>>,
    /// Its own, so that stopping it cuts every connection.
    runtime: Option<Runtime>,
}

impl Server {
    /// One header of each call so far.
    pub fn header(&self, name: &str) -> Vec<Option<String>> {
        let heads = self.heads.lock().unwrap();
        heads.iter().map(|head| head.get(name).map(|value| value.to_str().unwrap().into())).collect()
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }

    pub fn url(&self) -> String {
        format!("unix://{}", self.socket().display())
    }

    pub fn start(&mut self) {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = {
            let _entered = runtime.enter();
            UnixListener::bind(self.socket()).unwrap()
        };
        let (routes, heads) = (self.script.0.clone(), self.heads.clone());
        let service = tower::service_fn(move |request: http::Request<Body>| {
            heads.lock().unwrap().push(request.headers().clone());
            let response = match routes.get(request.uri().path().rsplit('/').next().unwrap()) {
                Some(route) => route(request),
                None => ready(Status::unimplemented(request.uri().path()).into_http()).boxed(),
            };
            response.map(Ok::<_, Infallible>)
        });
        runtime.spawn(async {
            tonic::transport::Server::builder().serve_with_incoming(service, UnixListenerStream::new(listener)).await
        });
        self.runtime = Some(runtime);
    }

    pub fn stop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            std::fs::remove_file(self.socket()).unwrap();
            std::thread::spawn(move || drop(runtime)).join().unwrap();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

pub fn failure(code: Code, reason: &str) -> Status {
    let details = ErrorDetails::with_error_info(reason, "sandtree", HashMap::new());
    Status::with_error_details(code, reason.to_lowercase(), details)
}

pub fn rate_limited(delay: Duration) -> Status {
    let mut details = ErrorDetails::with_error_info("RATE_LIMITED", "sandtree", HashMap::new());
    details.set_retry_info(Some(delay));
    Status::with_error_details(Code::ResourceExhausted, "rate_limited", details)
}

/// What a script has been asked.
#[derive(Clone, Default)]
pub struct Seen<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Seen<T> {
    /// Gives how many there are now.
    pub fn add(&self, item: T) -> usize {
        let mut items = self.0.lock().unwrap();
        items.push(item);
        items.len()
    }

    pub fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }
}

pub fn command(result: Option<proto::CommandResult>) -> proto::Command {
    let reference = proto::CommandRef { sandbox_id: "sb-1".into(), epoch: 3, command_id: "c1".into() };
    proto::Command { r#ref: Some(reference), result, ..Default::default() }
}

pub fn stdout(offset: u64, data: impl Into<bytes::Bytes>) -> proto::Output {
    proto::Output { stream: proto::OutputStream::Stdout.into(), offset, data: data.into(), dropped_bytes: 0 }
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
