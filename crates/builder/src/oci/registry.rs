//! Pulls from a registry and its mirrors: logs in, waits out rate limits, and resumes broken downloads.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    io::{Read, Write},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use base64::prelude::*;
use sandtree_client::{ErrorReason, proto::RegistryLogin};
use sandtree_net::Ranges;
use sandtree_proto::builder::v1::Assignment;
use ureq::{
    Body,
    http::{Response, StatusCode},
};

use super::{
    http::{HttpClient, Method, check_name, is_loopback},
    manifest::{self, Descriptor, Image, ImageSource, check_digest},
    reference::{self, DOCKER_HUB, Reference},
};
use crate::{error, job::Progress, limits, source::check_document};

const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
/// Of a request that fails, and of a download that gets no further.
const ATTEMPTS: u32 = 4;
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(Duration::from_secs(60))
    .without_max_times();

pub struct Repository<'a> {
    name: String,
    /// The mirrors, and then the registry.
    servers: Vec<Server>,
    http: HttpClient,
    progress: &'a dyn Progress,
}

struct Server {
    url: RefCell<String>,
    /// It is on loopback, where a registry need not have TLS.
    try_plain: Cell<bool>,
    is_mirror: bool,
    login: Option<String>,
    authorization: RefCell<Option<String>>,
}

#[derive(Debug, thiserror::Error)]
#[error("the registry answered {0}")]
struct UnexpectedStatus(StatusCode);

fn basic(login: &RegistryLogin) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", login.username, login.password)))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> &'a str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// One parameter of a `WWW-Authenticate` header.
fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    let start =
        [' ', ','].iter().find_map(|before| challenge.to_ascii_lowercase().find(&format!("{before}{name}=")))?;
    let value = &challenge[start + name.len() + 2..];
    value.strip_prefix('"').map_or_else(|| value.split(',').next(), |quoted| quoted.split('"').next())
}

fn escaped(text: &str) -> String {
    text.bytes()
        .map(|it| if it.is_ascii_alphanumeric() { char::from(it).into() } else { format!("%{it:02X}") })
        .collect()
}

fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let value = header(response, "retry-after");
    let until_date = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().map(Duration::from_secs).or_else(until_date)
}

impl<'a> Repository<'a> {
    /// The caller's own login goes before the operator's. Neither is shown to a mirror.
    pub fn open(
        reference: &Reference,
        assignment: &Assignment,
        logins: &BTreeMap<String, RegistryLogin>,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let is_ours = |host: &String| reference::host(host) == reference.host;
        let listed = assignment.registries.iter().find_map(|(host, settings)| is_ours(host).then_some(settings));
        let settings = listed.cloned().unwrap_or_default();
        let login = logins.iter().find_map(|(host, login)| is_ours(host).then_some(login)).or(settings.login.as_ref());
        let host = if reference.host == DOCKER_HUB { "registry-1.docker.io" } else { &reference.host };
        let url = format!("{}://{host}", if settings.plain_http { "http" } else { "https" });
        let deny = assignment.denied_ranges.iter().map(|range| range.parse()).collect::<Result<_, _>>()?;
        let ranges = Ranges { deny, ..Ranges::default() };
        let is_trusted = listed.is_some() || assignment.by_admin && check_name(&ranges, &url.parse()?).is_err();
        let registry = Server {
            try_plain: (!settings.plain_http && is_loopback(&url.parse()?)).into(),
            url: url.into(),
            is_mirror: false,
            login: login.map(basic),
            authorization: None.into(),
        };
        let mirror = |url: &String| Server {
            url: url.trim_end_matches('/').trim_end_matches("/v2").to_owned().into(),
            try_plain: false.into(),
            is_mirror: true,
            login: None,
            authorization: None.into(),
        };
        Ok(Self {
            name: reference.repository.clone(),
            servers: settings.mirrors.iter().map(mirror).chain([registry]).collect(),
            http: HttpClient::new((!is_trusted).then_some(ranges), &settings.trusted_certificates)?,
            progress,
        })
    }

    /// The digest that a name stands for, if the registry says so without sending the manifest.
    pub fn digest(&self, reference: &Reference) -> Result<Option<String>> {
        if reference.version.contains(':') {
            return Ok(Some(reference.version.clone()));
        }
        match self.request(Method::Head, &format!("manifests/{}", reference.version), &[("accept", MANIFESTS)]) {
            Ok(response) => {
                Ok(Some(header(&response, "docker-content-digest").into())
                    .filter(|it: &String| check_digest(it).is_ok()))
            }
            Err(error) if error.is::<UnexpectedStatus>() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The digest that the name stands for, and the image.
    pub fn resolve(&self, reference: &Reference) -> Result<(String, Image)> {
        let mut json = self.fetch_manifest(&reference.version)?;
        if reference.version.contains(':') {
            json = manifest::verified(json, &reference.version)?;
        }
        Ok((manifest::digest(&json), manifest::resolve(self, manifest::parse(&json)?)?))
    }

    fn fetch_manifest(&self, version: &str) -> Result<Vec<u8>> {
        self.document(self.request(Method::Get, &format!("manifests/{version}"), &[("accept", MANIFESTS)])?)
    }

    fn document(&self, response: Response<Body>) -> Result<Vec<u8>> {
        let (mut bytes, mut buffer, mut body) = (Vec::new(), [0; 8192], response.into_body().into_reader());
        while let count @ 1.. = body.read(&mut buffer)? {
            bytes.extend_from_slice(&buffer[..count]);
            check_document("the registry's answer", bytes.len() as u64)?;
            // A server that drips must not outlast the build.
            self.progress.bytes(0, 0)?;
        }
        Ok(bytes)
    }

    /// A success, from the first server that has one.
    fn request(&self, method: Method, path: &str, headers: &[(&str, &str)]) -> Result<Response<Body>> {
        let mut answer = Err(anyhow!("there is no server to ask"));
        for server in &self.servers {
            answer = answer.or_else(|_| self.request_from(server, method, path, headers));
        }
        answer
    }

    fn request_from(
        &self,
        server: &Server,
        method: Method,
        path: &str,
        headers: &[(&str, &str)],
    ) -> Result<Response<Body>> {
        let mut send = || {
            let url = format!("{}/v2/{}/{path}", server.url.borrow(), self.name);
            let answer = self.http.request(method, &url, server.authorization.borrow().as_deref(), headers);
            if answer.is_ok() || !server.try_plain.get() {
                server.try_plain.set(false);
                return answer;
            }
            let plain = match (answer, self.http.request(method, &url.replacen("https", "http", 1), None, headers)) {
                // A server with TLS answers so, and then the first error says more.
                (answer, Ok(plain)) if plain.status() == 400 => return answer,
                (Err(tls), Err(plain)) if format!("{tls:#}") != format!("{plain:#}") => {
                    return Err(plain.context(format!("with TLS, {tls:#}; and without")));
                }
                (_, plain) => plain?,
            };
            server.try_plain.set(false);
            server.url.replace_with(|url| url.replacen("https", "http", 1));
            Ok(plain)
        };
        let mut response = self.with_retries(server, &mut send)?;
        // A token also runs out in the middle of a long pull.
        if response.status() == 401 {
            let authorization = self.log_in(server, header(&response, "www-authenticate"))?;
            if authorization.is_some() {
                server.authorization.replace(authorization);
                response = self.with_retries(server, &mut send)?;
            }
        }
        match response.status().as_u16() {
            200 | 206 => Ok(response),
            404 => Err(error::no_image(format!("the registry has no {path} in {}", self.name))),
            401 | 403 if server.login.is_none() => {
                Err(error::no_image("the registry has no such image, or shows it only after a login"))
            }
            401 | 403 => bail!("the registry refused the login, or has no such image for it"),
            _ => bail!(UnexpectedStatus(response.status())),
        }
    }

    /// Asks until the answer is neither a rate limit nor a passing fault. A mirror gets one try.
    fn with_retries(
        &self,
        server: &Server,
        send: &mut dyn FnMut() -> Result<Response<Body>>,
    ) -> Result<Response<Body>> {
        let (mut failures, mut waited) = (0, Duration::ZERO);
        // Not backon's own loop, whose blocking sleep can't be cancelled.
        for mut wait in BACKOFF.build() {
            let answer = send();
            match &answer {
                _ if server.is_mirror => return answer,
                Ok(response) if response.status() == 429 => {
                    wait = retry_after(response).map_or(wait, |asked| asked.max(Duration::from_secs(1)));
                    waited = waited.saturating_add(wait);
                    let (seconds, most) = (wait.as_secs_f64().ceil(), limits::RATE_LIMIT_WAIT.as_secs());
                    ensure!(waited <= limits::RATE_LIMIT_WAIT, "the registry's rate limit lasts for over {most} s");
                    self.progress.step(format!("Waiting {seconds} s for the registry's rate limit"))?;
                }
                Ok(response) if !response.status().is_server_error() => return answer,
                Err(error) if error::reason(error) == ErrorReason::PermissionDenied => return answer,
                _ if failures + 1 == ATTEMPTS => return answer,
                _ => failures += 1,
            }
            self.progress.sleep(wait)?;
        }
        bail!("the registry keeps failing")
    }

    /// The header that answers a challenge, if there is one.
    fn log_in(&self, server: &Server, challenge: &str) -> Result<Option<String>> {
        if !challenge.to_ascii_lowercase().starts_with("bearer") {
            return Ok(server.login.clone());
        }
        let realm = parameter(challenge, "realm").context("the registry names no place to log in")?;
        let is_safe = realm.starts_with("https://") || server.url.borrow().starts_with("http://");
        ensure!(is_safe, "the registry has TLS, but wants a login without it");
        let service = parameter(challenge, "service").map(|service| format!("&service={}", escaped(service)));
        let (mark, scope) = (if realm.contains('?') { '&' } else { '?' }, format!("repository:{}:pull", self.name));
        let url = format!("{realm}{mark}scope={}{}", escaped(&scope), service.unwrap_or_default());
        let response =
            self.with_retries(server, &mut || self.http.request(Method::Get, &url, server.login.as_deref(), &[]))?;
        if [401, 403].contains(&response.status().as_u16()) {
            return Ok(None);
        }
        ensure!(response.status().is_success(), "the registry's login answered {}", response.status());
        let json: serde_json::Value = serde_json::from_slice(&self.document(response)?).unwrap_or_default();
        let token = json["token"].as_str().or(json["access_token"].as_str());
        Ok(Some(format!("Bearer {}", token.context("the registry's login gave no token")?)))
    }
}

impl ImageSource for Repository<'_> {
    fn manifest(&self, which: &Descriptor) -> Result<Vec<u8>> {
        check_digest(&which.digest).and_then(|_| self.fetch_manifest(&which.digest))
    }

    fn blob(&self, which: &Descriptor, out: &mut dyn Write) -> Result<()> {
        check_digest(&which.digest)?;
        let (mut done, mut stalled_attempts, mut buffer) = (0, 0, vec![0; 256 << 10]);
        while done < which.size {
            let (before, range) = (done, format!("bytes={done}-"));
            let headers = [("range", &*range)];
            let response =
                self.request(Method::Get, &format!("blobs/{}", which.digest), if done == 0 { &[] } else { &headers })?;
            let resumed = response.status() == 206;
            let in_place = header(&response, "content-range").starts_with(&format!("bytes {done}-"));
            ensure!(!resumed || in_place, "the registry resumed a download at the wrong place");
            // A server that can't resume starts again.
            let mut offset = if resumed { done } else { 0 };
            let mut body = response.into_body().into_reader().take(which.size - offset);
            while let Ok(count @ 1..) = body.read(&mut buffer) {
                let known = usize::try_from(done - offset)?.min(count);
                out.write_all(&buffer[known..count])?;
                offset += count as u64;
                done = done.max(offset);
                self.progress.bytes(done, which.size)?;
            }
            stalled_attempts = if done > before { 0 } else { stalled_attempts + 1 };
            ensure!(stalled_attempts < ATTEMPTS, "the download keeps breaking off, at {done} of {} bytes", which.size);
            self.progress.sleep(Duration::from_secs(stalled_attempts.into()))?;
        }
        Ok(())
    }
}
