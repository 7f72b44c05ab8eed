//! One request to a model's server, whose answer is a stream of server-sent events, lines of JSON, or one JSON value.

use std::{
    io::{BufRead, BufReader, Read},
    net::IpAddr,
    sync::{Arc, LazyLock},
    time::{Duration, SystemTime},
};

use serde_json::Value;
use tokio_util::sync::CancellationToken;
use ureq::{
    Agent, Proxy,
    http::{HeaderMap, Uri},
    tls::{Certificate, RootCerts, TlsConfig},
};

use super::message::Reply;
use crate::{
    limits::{MODEL_IDLE_TIMEOUT, REPLY_BYTES},
    text::one_line,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How Anthropic, OpenAI, Ollama, vLLM and llama.cpp say that a prompt is too long.
const TOO_LONG: [&str; 5] =
    ["prompt is too long", "context length", "context_length", "context size", "context window"];

static TLS: LazyLock<TlsConfig> = LazyLock::new(|| {
    let found = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = found.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with no cmake")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    TlsConfig::builder()
        .root_certs(RootCerts::Specific(roots.into()))
        .unversioned_rustls_crypto_provider(provider)
        .build()
});

#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    /// With how long the server asked us to wait.
    #[error("{0}")]
    Transient(String, Option<Duration>),
    #[error("{0}")]
    PromptTooLong(String),
    #[error("{0}")]
    Permanent(String),
}

/// One API's way to authorise a request, and to put its reply together.
pub trait Protocol: Default {
    /// Whether each line of a reply is an event.
    const IS_JSON_LINES: bool = false;

    fn headers(key: Option<&str>) -> Vec<(&'static str, String)>;
    fn read_event(&mut self, event: &Value);
    /// None if its end never came.
    fn finish(self) -> Option<Reply>;
}

pub struct Endpoint {
    pub url: Uri,
    key: Option<String>,
    agent: Agent,
}

fn transient(error: impl ToString) -> RequestError {
    RequestError::Transient(error.to_string(), None)
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let seconds = |name, unit: f64| Duration::try_from_secs_f64(text(name)?.parse::<f64>().ok()? * unit).ok();
    let date = || httpdate::parse_http_date(text("retry-after")?).ok()?.duration_since(SystemTime::now()).ok();
    seconds("retry-after-ms", 1e-3).or_else(|| seconds("retry-after", 1.0)).or_else(date)
}

impl Endpoint {
    pub fn new(url: Uri, key: Option<String>) -> Self {
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        // A redirect could take the key elsewhere.
        let config = (Agent::config_builder().http_status_as_error(false).max_redirects(0))
            .proxy(Proxy::try_from_env().filter(|_| !is_local))
            .user_agent(concat!("sandtree/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(MODEL_IDLE_TIMEOUT))
            .timeout_per_write(Some(MODEL_IDLE_TIMEOUT));
        let config = if url.scheme_str() == Some("https") { config.tls_config(TLS.clone()) } else { config };
        Self { url, key, agent: config.build().new_agent() }
    }

    /// Whether a page's whole text is `expected`. None if the server is down or busy.
    pub async fn page_equals<D: Protocol>(self: Arc<Self>, page: Uri, expected: &'static str) -> Option<bool> {
        let get = move || {
            let mut request = self.agent.get(page).config().timeout_global(Some(CONNECT_TIMEOUT)).build();
            for (name, value) in D::headers(self.key.as_deref()) {
                request = request.header(name, value);
            }
            let answer = request.call().ok().filter(|it| !matches!(it.status().as_u16(), 429 | 502..=504))?;
            let mut start = Vec::new();
            answer.into_body().into_reader().take(expected.len() as u64 + 1).read_to_end(&mut start).ok()?;
            Some(start == expected.as_bytes())
        };
        tokio::task::spawn_blocking(get).await.ok()?
    }

    /// Dropping it hangs up at the server's next line, so that the model stops writing.
    pub async fn post<D: Protocol>(self: Arc<Self>, body: String) -> Result<Reply, RequestError> {
        let dropped = CancellationToken::new();
        let _guard = dropped.clone().drop_guard();
        tokio::task::spawn_blocking(move || self.post_blocking::<D>(&body, &dropped)).await.map_err(transient)?
    }

    fn post_blocking<D: Protocol>(&self, body: &str, dropped: &CancellationToken) -> Result<Reply, RequestError> {
        let mut request = self.agent.post(&self.url).content_type("application/json");
        for (name, value) in D::headers(self.key.as_deref()) {
            request = request.header(name, value);
        }
        let host = self.url.host().unwrap_or_default();
        let (head, body) =
            request.send(body).map_err(|error| transient(format!("no answer from {host}: {error}")))?.into_parts();
        let is_stream = (D::IS_JSON_LINES || body.mime_type() != Some("application/json")) && head.status.is_success();
        let (mut input, mut parser) = (BufReader::new(body.into_reader().take(REPLY_BYTES)), D::default());
        let mut read_event = |data: &[u8]| match serde_json::from_slice::<Value>(data) {
            Ok(event) if event["error"].is_null() && head.status.is_success() => {
                parser.read_event(&event);
                Ok(())
            }
            _ => Err(self.classify_error(head.status.as_u16(), &head.headers, data)),
        };

        let (mut data, mut line) = (Vec::new(), Vec::new());
        if !is_stream {
            input.read_to_end(&mut data).map_err(transient)?;
            read_event(&data)?;
        }
        while is_stream && !dropped.is_cancelled() {
            line.clear();
            let has_ended = input.read_until(b'\n', &mut line).map_err(transient)? == 0;
            if D::IS_JSON_LINES && !line.trim_ascii().is_empty() {
                read_event(&line)?;
            } else if let Some(more) = line.strip_prefix(b"data:") {
                data.extend(more);
            } else if line.trim_ascii().is_empty() {
                match data.trim_ascii() {
                    b"[DONE]" => break,
                    b"" => {}
                    event => read_event(event)?,
                }
                data.clear();
            }
            if has_ended {
                break;
            }
        }
        parser.finish().ok_or_else(|| transient("its reply broke off, was over 32 MiB, or is not this API's"))
    }

    /// An error that comes after a success's status is one of a server under load.
    fn classify_error(&self, status: u16, headers: &HeaderMap, body: &[u8]) -> RequestError {
        let body = String::from_utf8_lossy(body);
        let json: Value = serde_json::from_str(&body).unwrap_or_default();
        let message = json["error"]["message"].as_str().or(json["error"].as_str()).unwrap_or(&body);
        let message = self.key.as_ref().map_or(message.into(), |key| message.replace(key, "[the key]"));
        let summary = format!("HTTP {status}: {}", one_line(&message, 400));
        match status {
            _ if status == 413 || status != 429 && TOO_LONG.iter().any(|mark| body.contains(mark)) => {
                RequestError::PromptTooLong(summary)
            }
            200..300 | 408 | 409 | 429 | 500.. => RequestError::Transient(summary, retry_after(headers)),
            _ => RequestError::Permanent(summary),
        }
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
