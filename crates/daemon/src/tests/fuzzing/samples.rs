//! Sound inputs for each target, from which changes reach deep.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use prost::Message;
use sandtree_guest_client::{
    ports::Port,
    scripted::{closing, ending, output},
    wire::{self, outcome::Kind, response::Body, survey},
};
use sandtree_proto::v1;
use sha2::{Digest, Sha256};

use super::SEPARATOR;
use crate::{
    auth::tls,
    previews::{Key, PreviewSettings, Previews, Ticket},
};

pub const EXPORT: &[u8] = include_bytes!("../../../../store/fixtures/export-1.sandtree");

type Samples = Vec<Vec<u8>>;

fn texts(texts: &[impl AsRef<[u8]>]) -> Samples {
    texts.iter().map(|text| text.as_ref().to_vec()).collect()
}

fn framed(message: &impl Message) -> Vec<u8> {
    [&u32::try_from(message.encoded_len()).unwrap_or(0).to_be_bytes()[..], &message.encode_to_vec()].concat()
}

fn in_turn(answers: &[wire::Progress]) -> Vec<u8> {
    answers.iter().map(Message::encode_to_vec).collect::<Vec<_>>().join(SEPARATOR)
}

fn some_output() -> wire::Progress {
    wire::Progress { stdout: "some".into(), ..Default::default() }
}

fn listing() -> wire::Progress {
    let entry = v1::FileInfo { path: "/a".into(), size: 3, ..Default::default() };
    ending(Kind::Listing(wire::Listing { entries: vec![entry], cursor: "a".into() }))
}

pub fn handshake() -> Samples {
    texts(&["OK 1073741824\n"])
}

pub fn frames() -> Samples {
    let welcome =
        Body::Welcome(wire::Welcome { version: 1, tasks: vec![wire::TaskState { task: 7, ..Default::default() }] });
    let failure = Body::Failure(wire::Failure { reason: 40, message: "no".into(), errno: 2 });
    let response = |id, body| framed(&wire::Response { id, body: Some(body) });
    vec![[response(0, welcome), response(9, failure), response(1, Body::Progress(listing()))].concat()]
}

pub fn file() -> Samples {
    vec![in_turn(&[some_output(), output("more".into())]), in_turn(&[listing()])]
}

pub fn watch() -> Samples {
    let event = v1::FileEvent { path: "/a".into(), ..Default::default() };
    vec![framed(&v1::WatchFolderResponse { events: vec![event; 2] }).repeat(2)]
}

/// Names with their modes and sizes.
fn scan(entries: &[(&'static str, u32, u64)]) -> Vec<u8> {
    let entry = |&(name, mode, size): &(&'static str, u32, u64)| {
        let link_target = if mode == 0o120_777 { "target" } else { "" }.into();
        survey::Entry { name: name.into(), mode, size, link_target, written: true, ..Default::default() }
    };
    entries.iter().flat_map(|each| entry(each).encode_length_delimited_to_vec()).collect()
}

/// Each step is what the two guests answer.
fn steps(steps: &[[&[u8]; 2]]) -> Samples {
    vec![steps.as_flattened().join(SEPARATOR)]
}

pub fn survey() -> Samples {
    let top = scan(&[("folder", 0o40_755, 0), ("same-size", 0o100_644, 3)]);
    let below = [scan(&[("old", 0o100_644, 1)]), scan(&[("link", 0o120_777, 6)])];
    steps(&[[b"/", b"/"], [&top, &top], [&below[0], &below[1]], [&[1; 16], &[2; 16]]])
}

pub fn patch() -> Samples {
    let (before, after) =
        (scan(&[("a", 0o100_644, 4)]), scan(&[("a", 0o100_755, 6), ("b", 0o100_644, 2), ("c", 0o120_777, 6)]));
    let (ignoring, ignoring_more) =
        (scan(&[(".gitignore", 0o100_644, 4)]), scan(&[(".gitignore", 0o100_644, 9), ("x.o", 0o100_644, 1)]));
    let rules: [&[u8]; 2] = [b"*.o\n", b"*.o\n!/a*\n"];
    let plain = steps(&[[b"/", b"/"], [&before, &after], [b"1\n2\n", b"1\n3\n4\n\0\x01"]]);
    [plain, steps(&[[b"/", b"/"], [&ignoring, &ignoring_more], rules, rules])].concat()
}

pub fn processes() -> Samples {
    let process = |pid| survey::Process { pid, command_line: "sleep\0long".into(), ..Default::default() };
    let [one, two] = [1, 2].map(|pid| process(pid).encode_length_delimited_to_vec());
    steps(&[[&one, &[&one[..], &two].concat()]])
}

pub fn ports() -> Samples {
    let port = v1::ListeningPort { port: 80, address: "::1".into(), pid: 9, program: "nginx".into(), reverse: false };
    vec![in_turn(&[ending(Kind::Ports(v1::ListPortsResponse { ports: vec![port; 2] }))])]
}

pub fn tunnel() -> Samples {
    vec![in_turn(&[some_output(), closing("more".into(), 8)])]
}

pub fn response() -> Samples {
    texts(&[
        "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nSet-Cookie: a=1; Domain=example\r\nConnection: close, x-a\r\n\r\nok",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nTrailing: 1\r\n\r\n",
        "HTTP/1.0 302 Found\r\nLocation: http://localhost:1/a?b\r\n\r\nmoved",
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
    ])
}

pub fn previews() -> Option<Previews> {
    Previews::new(&PreviewSettings::default(), Key::new(b"key"), 80, false).ok()
}

pub fn visit() -> Samples {
    let ticket = |sandbox| Ticket { sandbox, port: Port::MIN, expires: UNIX_EPOCH + Duration::from_secs(1 << 32) };
    let label = "sb-0123456789abcdef".parse().map(|id| Key::new(b"key").sign(&ticket(id), None)).unwrap_or_default();
    texts(&[
        format!("/a?b\nhost: {label}.localhost:80\norigin: http://{label}.localhost\ncookie: a=1\nconnection: te"),
        format!("/preview/{label}/a\nreferer: http://localhost/preview/{label}/\nauthorization: Bearer x"),
    ])
}

pub fn export() -> Samples {
    texts(&[EXPORT])
}

pub fn export_body() -> Samples {
    let digest = format!("sha256:{}", hex::encode(Sha256::digest(b"blob")));
    let manifest = serde_json::json!({
        "name": "a", "labels": { "b": "c" }, "meta": "{}", "state_bytes": 5, "memory_bytes": 8192, "disk_bytes": 8192,
        "blobs": [digest], "carried": [{ "digest": digest, "bytes": 4 }],
    });
    let (manifest, word) = (manifest.to_string(), u64::to_le_bytes);
    let one_page = [&word(1)[..], &word(1), &[7; 4096], &word(0)].concat();
    vec![[&word(manifest.len() as u64), manifest.as_bytes(), b"state", &one_page, &one_page, b"blob"].concat()]
}

pub fn packet() -> Samples {
    texts(&[b"\x45\0\0\x28\0\0\x40\0\x40\x06\0\0\xa9\xfe\0\x02\xc0\0\x02\x01\xc0\0\x01\xbb\0\0\0\x01\0\0\0\0\x50\x02\xff\xff\0\0\0\0"])
}

pub fn query() -> Samples {
    texts(&[b"\x12\x34\x01\0\0\x01\0\0\0\0\0\x01\x01a\x07example\0\0\x01\0\x01\0\0\x29\x04\xd0\0\0\0\0\0\0"])
}

pub fn opening() -> Samples {
    let mut samples = texts(&["GET / HTTP/1.1\r\nHost: a.example:80\r\n\r\n", "HTTP/1.1 200 Connected\r\n\r\n"]);
    samples.extend(tls_hello());
    samples
}

fn tls_hello() -> Option<Vec<u8>> {
    let builder = rustls::ClientConfig::builder_with_provider(tls::provider());
    let roots = rustls::RootCertStore::empty();
    let config =
        builder.with_safe_default_protocol_versions().ok()?.with_root_certificates(roots).with_no_client_auth();
    let mut hello = Vec::new();
    rustls::ClientConnection::new(Arc::new(config), "a.example".try_into().ok()?).ok()?.write_tls(&mut hello).ok()?;
    Some(hello)
}

pub fn rule() -> Samples {
    texts(&["*.example.com:443", "192.0.2.0/24:8000-8099", "[2001:db8::]:80", "example.com"])
}
