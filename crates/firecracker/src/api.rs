//! Firecracker's HTTP API. The request bodies are firecracker-rs-sdk's; its transport has no time-outs and
//! ignores the status, so that part is hyper's.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
pub use firecracker_rs_sdk::models;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request, StatusCode, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use sandtree_common::{Error, Result, Step, TimeScale};
use serde::{Deserialize, Serialize};

use crate::{jail::IoFolder, timeout::timed_out};

pub const SOCKET: &str = "api.sock";
const MAX_REPLY_BYTES: usize = 64 << 10;
/// Any request can wait behind a snapshot of a large guest.
const LIMIT: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub struct Api {
    pub io: Arc<IoFolder>,
    pub time_scale: TimeScale,
}

#[derive(Deserialize)]
struct Fault {
    fault_message: String,
}

impl Api {
    pub async fn put(&self, path: &str, body: &impl Serialize) -> Result<()> {
        self.request(Method::PUT, path, serde_json::to_vec(body).step("encode a request")?).await.map(drop)
    }

    pub async fn patch(&self, path: &str, body: &impl Serialize) -> Result<()> {
        self.request(Method::PATCH, path, serde_json::to_vec(body).step("encode a request")?).await.map(drop)
    }

    pub async fn state(&self) -> Result<models::InstanceState> {
        let reply = self.request(Method::GET, "/", Vec::new()).await?;
        Ok(serde_json::from_slice::<models::InstanceInfo>(&reply).step("read Firecracker's state")?.state)
    }

    async fn request(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Bytes> {
        let limit = self.time_scale.scale(LIMIT);
        let answer = tokio::time::timeout(limit, self.exchange(method, path, body)).await;
        let (status, reply) =
            answer.map_err(|_| timed_out(format!("answer {path}"), limit))?.step("talk to Firecracker")?;
        if status.is_success() {
            return Ok(reply);
        }
        let fault = serde_json::from_slice(&reply).map_or_else(|_| status.to_string(), |it: Fault| it.fault_message);
        Err(Error::internal(format!("Firecracker refused {path}: {fault}")))
    }

    async fn exchange(&self, method: Method, path: &str, body: Vec<u8>) -> io::Result<(StatusCode, Bytes)> {
        let stream = TokioIo::new(self.io.connect(SOCKET).await?);
        let (mut sender, connection) = http1::handshake(stream).await.map_err(io::Error::other)?;
        let request = Request::builder().method(method).uri(path).header(header::CONTENT_TYPE, "application/json");
        let request = request.body(Full::new(Bytes::from(body))).map_err(io::Error::other)?;
        let reply = async move {
            let response = sender.send_request(request).await.map_err(io::Error::other)?;
            let status = response.status();
            let body = Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await.map_err(io::Error::other)?;
            Ok((status, body.to_bytes()))
        };
        // The connection ends when `reply` drops the sender, and its errors reach `reply` too.
        tokio::join!(reply, connection).0
    }
}
