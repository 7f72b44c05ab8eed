//! What `make fuzz` runs: the daemon's own code on bytes from a guest, a guest's traffic or an export.
//! No input may make it panic, hang or take much memory.

mod samples;

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use http_body_util::BodyExt;
use prost::Message;
use sandtree_common::{Error, Result, TimeScale};
use sandtree_guest_client::{
    FileCall, Link, WatchEvents, converse,
    diff::{self, Ancestry},
    http_proxy::{self, PreviewRequest, UrlForm},
    ports::{self, Port, Tunnel},
    scripted::{Agent, output},
    unexpected,
    wire::{self, file_work},
};
use sandtree_store::{ImportOptions, SandboxId, Store};
use tokio::runtime::Runtime;

use crate::previews::{Key, Ticket};

pub struct Target {
    pub name: &'static str,
    /// Says whether the input was taken as sound, where the code under test tells.
    pub run: fn(&Bench, &[u8]) -> Option<bool>,
    /// Sound inputs to start from.
    pub samples: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($($name:ident),*; of the network: $($parser:ident),*) => {&[
        $(Target { name: stringify!($name), run: |bench, bytes| Some($name(bench, bytes).is_ok()), samples: samples::$name },)*
        $(Target {
            name: stringify!($parser),
            run: |_, bytes| {
                sandtree_net::fuzzing::$parser(bytes);
                None
            },
            samples: samples::$parser,
        },)*
    ]};
}

pub static TARGETS: &[Target] = targets!(
    handshake, frames, file, watch, survey, patch, processes, ports, tunnel, response, visit, export, export_body;
    of the network: packet, query, opening, rule
);

/// What is too expensive to make for each input.
pub struct Bench {
    runtime: Runtime,
    store: Store,
}

impl Bench {
    pub fn new(scratch: &Path) -> anyhow::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        Ok(Self { runtime, store: Store::open(scratch)? })
    }

    /// Runs `work` on a guest that answers each Poll with the next `Progress` in `bytes`.
    fn with_progress<T>(&self, bytes: &[u8], work: impl AsyncFnOnce(&Agent) -> Result<T>) -> Result<()> {
        let answers = parts(bytes).into_iter().map(|part| wire::Progress::decode(part).unwrap_or_default());
        self.runtime.block_on(async { work(&Agent::polling_from(answers)).await.map(drop) })
    }

    /// Runs `work` on two guests, whose tasks have the parts of `bytes` for their outputs, by turns.
    fn with_two<T, F: Future<Output = Result<T>>>(
        &self,
        bytes: &[u8],
        work: fn([std::sync::Arc<Link>; 2]) -> F,
    ) -> Result<()> {
        self.runtime.block_on(async {
            let agents =
                [0, 1].map(|side| Agent::polling_from(parts(bytes).into_iter().skip(side).step_by(2).map(output)));
            work(agents.each_ref().map(|agent| agent.link.clone())).await.map(drop)
        })
    }
}

/// Between the parts of an input that is several answers. Unlike a length, it survives a change to a part.
const SEPARATOR: &[u8] = b"\xfe|";

const SAME_IMAGE: Ancestry = Ancestry { same_image: true, diverged: None };

fn parts(mut bytes: &[u8]) -> Vec<Bytes> {
    let mut parts = Vec::new();
    while let Some(end) = bytes.windows(SEPARATOR.len()).position(|window| window == SEPARATOR) {
        parts.push(Bytes::copy_from_slice(&bytes[..end]));
        bytes = &bytes[end + SEPARATOR.len()..];
    }
    parts.push(Bytes::copy_from_slice(bytes));
    parts
}

fn handshake(bench: &Bench, bytes: &[u8]) -> Result<()> {
    Ok(bench.runtime.block_on(sandtree_firecracker::handshake(&mut tokio::io::join(bytes, tokio::io::sink())))?)
}

fn frames(bench: &Bench, bytes: &[u8]) -> Result<()> {
    bench.runtime.block_on(async {
        let link = Link::new(TimeScale::Native);
        let call = link.call(wire::request::Body::Kill(wire::Kill { task: 1 }));
        let _ = converse(&link, tokio::io::join(bytes, tokio::io::sink()), None).await;
        link.end(Error::internal("the input has ended"));
        call.await.map(drop)
    })
}

fn file(bench: &Bench, bytes: &[u8]) -> Result<()> {
    bench.with_progress(bytes, async |agent| {
        let kind = file_work::Kind::Read(Default::default());
        let mut call = FileCall::start(agent.link.clone(), String::new(), "/".into(), kind);
        while call.read().await?.is_some() {}
        call.outcome().await
    })
}

fn watch(_: &Bench, bytes: &[u8]) -> Result<()> {
    let mut events = WatchEvents::default();
    for part in parts(bytes) {
        events.push(&part);
        while events.take()?.is_some() {}
    }
    Ok(())
}

fn survey(bench: &Bench, bytes: &[u8]) -> Result<()> {
    bench.with_two(bytes, |links| diff::compare(links, SAME_IMAGE, "/", false))
}

fn patch(bench: &Bench, bytes: &[u8]) -> Result<()> {
    bench.with_two(bytes, |links| diff::make_patch(links, SAME_IMAGE, "/", false))
}

fn processes(bench: &Bench, bytes: &[u8]) -> Result<()> {
    bench.with_two(bytes, |links| async move { diff::process_changes(&links).await })
}

fn ports(bench: &Bench, bytes: &[u8]) -> Result<()> {
    bench.with_progress(bytes, async |agent| ports::list(agent.link.clone()).await)
}

fn tunnel(bench: &Bench, bytes: &[u8]) -> Result<()> {
    bench.with_progress(bytes, async |agent| {
        let mut receiver = Tunnel::connect(agent.link.clone(), Port::MIN, ()).await?.receiver;
        while receiver.next().await?.is_some() {}
        receiver.finish().await
    })
}

fn a_visit(form: UrlForm, lifetime: Duration) -> PreviewRequest {
    let ticket = Ticket { sandbox: SandboxId::random(), port: Port::MIN, expires: SystemTime::now() + lifetime };
    PreviewRequest {
        label: Key::new(b"key").sign(&ticket, None),
        port: ticket.port,
        expires: ticket.expires,
        revoked: Default::default(),
        form,
    }
}

/// A server's answer to a preview's request.
fn response(bench: &Bench, bytes: &[u8]) -> Result<()> {
    bench.runtime.block_on(async {
        for form in [UrlForm::Host, UrlForm::Path] {
            let (agent, visit) =
                (Agent::serving(Bytes::copy_from_slice(bytes)), a_visit(form, Duration::from_secs(600)));
            let path = if form == UrlForm::Path { format!("/preview/{}/", visit.label) } else { "/".into() };
            let request = http::Request::get(path).header("upgrade", "websocket").body(Default::default());
            let tunnel = Tunnel::connect(agent.link.clone(), Port::MIN, ()).await?;
            let response = http_proxy::relay(&visit, request.map_err(|_| unexpected())?, tunnel, |_| false).await?;
            let is_confined = response.headers().contains_key("content-security-policy")
                && !response.headers().contains_key("set-cookie");
            assert!(form == UrlForm::Host || is_confined, "a page in the daemon's origin is confined");
            response.collect().await.map_err(|_| unexpected())?;
        }
        Ok(())
    })
}

/// A visitor's URL, and then its headers.
fn visit(_: &Bench, bytes: &[u8]) -> Result<()> {
    let mut lines = bytes.split(|&byte| byte == b'\n');
    let mut request = http::Request::get(lines.next().unwrap_or_default());
    for (name, value) in lines.filter_map(|line| str::from_utf8(line).ok()?.split_once(": ")) {
        request = request.header(name, value);
    }
    let mut request = request.body(()).map_err(|_| unexpected())?;
    let (_, visit) = samples::previews().ok_or_else(unexpected)?.visit(&request, |_| Vec::new())?;
    visit.local_response(&request);
    visit.target(request.uri());
    sandtree_proxy::headers::filter_request(request.headers_mut(), |_| false);
    visit.rewrite_request(request.headers_mut());
    Ok(())
}

fn export(bench: &Bench, bytes: &[u8]) -> Result<()> {
    let options = |files_only| ImportOptions { files_only, max_bytes: 4 << 20, reserve_bytes: 0 };
    let [whole, files] = [false, true].map(|files_only| bench.store.import(bytes, options(files_only)).map(drop));
    Ok(whole.and(files)?)
}

/// What an export compresses, which no change to the compressed bytes would get far into.
fn export_body(bench: &Bench, bytes: &[u8]) -> Result<()> {
    // A zstd frame with a window of 128 KiB, in which all is one raw block.
    let block = &bytes[..bytes.len().min(128 << 10)];
    let header = (block.len() << 3 | 1).to_le_bytes();
    let unsealed = [&samples::EXPORT[..24], b"\x28\xb5\x2f\xfd\x00\x38", &header[..3], block, &[0; 16]].concat();
    // The checksum is the last thing that is read.
    export(bench, &unsealed)
        .or_else(|error| if error.message.contains("fails its checksum") { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

    use super::*;

    fn mutated(sample: &[u8], random: &mut SmallRng) -> Vec<u8> {
        let mut bytes = sample.to_vec();
        for _ in 0..random.random_range(1..4) {
            let start = random.random_range(0..=bytes.len());
            let span = start..bytes.len().min(start + random.random_range(0..9));
            let replacement = match random.random_range(0..4) {
                0 => Vec::new(),
                1 => bytes[span.clone()].repeat(2),
                2 => vec![0xff; span.len()],
                _ => span.clone().map(|_| random.random()).collect(),
            };
            bytes.splice(span, replacement);
        }
        bytes
    }

    #[test]
    fn every_target_takes_its_samples_and_survives_changes_to_them() {
        let scratch = tempfile::tempdir().unwrap();
        let (bench, mut random) = (Bench::new(scratch.path()).unwrap(), SmallRng::seed_from_u64(6));
        for target in TARGETS {
            let samples = (target.samples)();
            for (number, sample) in samples.iter().enumerate() {
                assert_ne!((target.run)(&bench, sample), Some(false), "{} refuses its sample {number}", target.name);
            }
            let mut change = || mutated(samples.choose(&mut random).unwrap(), &mut random);
            let verdicts: Vec<_> = (0..300).map(|_| (target.run)(&bench, &change())).collect();
            assert!(verdicts.iter().any(|verdict| *verdict != Some(true)), "{} refuses nothing", target.name);
        }
    }
}
