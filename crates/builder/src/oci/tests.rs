//! Registries that misbehave, on loopback, and local images in each of their forms.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{Arc, mpsc},
    time::Duration,
};

use anyhow::Result;
use sandtree_client::{ErrorReason, proto::RegistryLogin};
use sandtree_proto::builder::v1::{Assignment, Registry};
use serde_json::json;

use super::{
    local::LocalImage,
    manifest::{ImageSource, digest},
    reference::Reference,
    registry::Repository,
};
use crate::{error, job::Progress, limits, source::tests::MemorySource};

#[derive(Default)]
struct Sleeps(RefCell<Vec<Duration>>);

impl Progress for Sleeps {
    fn step(&self, _: String) -> Result<()> {
        Ok(())
    }

    fn bytes(&self, _: u64, _: u64) -> Result<()> {
        Ok(())
    }

    fn sleep(&self, time: Duration) -> Result<()> {
        self.0.borrow_mut().push(time);
        Ok(())
    }
}

const LAYER: &[u8] = b"0123456789";

/// An index, with a manifest for another platform first, and all that it leads to. Gives the index too.
fn blobs(architecture: &str) -> (Vec<u8>, BTreeMap<String, Vec<u8>>) {
    let mut all = BTreeMap::new();
    let mut add = |bytes: Vec<u8>| {
        let described = json!({"digest": digest(&bytes), "size": bytes.len()});
        all.insert(digest(&bytes), bytes);
        described
    };
    let layer = add(LAYER.into());
    let config = json!({"os": "linux", "architecture": architecture, "config": {"User": "app", "Env": null},
        "rootfs": {"diff_ids": [digest(LAYER)]}});
    let config = add(config.to_string().into());
    let mut ours = add(json!({"config": config, "layers": [layer]}).to_string().into());
    ours["annotations"] = json!({"org.opencontainers.image.ref.name": "v1"});
    let other = json!({"digest": digest(b"absent"), "size": 1, "platform": {"os": "linux", "architecture": "arm64"}});
    (json!({"manifests": [other, ours]}).to_string().into(), all)
}

fn reply(status: &str, headers: &str, body: &[u8]) -> Vec<u8> {
    [
        format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len()).as_bytes(),
        body,
    ]
    .concat()
}

/// What a correct registry says to this request.
fn valid_reply(request: &str) -> Vec<u8> {
    let ((index, all), name) = (blobs("amd64"), request.split(' ').nth(1).unwrap().rsplit('/').next().unwrap());
    match all.get(name) {
        _ if name == "v1" => reply("200 OK", "", &index),
        Some(bytes) => reply("200 OK", "", bytes),
        None => reply("404 Not Found", "", b""),
    }
}

/// Gives its host, and the requests as they come. `answer` gets each with the number of those before it.
fn serve(answer: impl Fn(&str, usize) -> Vec<u8> + Send + 'static) -> (String, mpsc::Receiver<String>) {
    let (listener, (seen, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let host = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let plain = listener
            .incoming()
            .map(|stream| BufReader::new(stream.unwrap()))
            .filter_map(|mut stream| stream.fill_buf().is_ok_and(|start| start.starts_with(b"G")).then_some(stream));
        for (number, mut stream) in plain.enumerate() {
            let lines = (&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
            let request = lines.collect::<Vec<_>>().join("\n");
            let _ = seen.send(request.clone());
            let _ = stream.get_mut().write_all(&answer(&request, number));
        }
    });
    (host, requests)
}

fn admin() -> Assignment {
    Assignment { by_admin: true, ..Default::default() }
}

/// The layer's bytes.
fn pull(name: &str, assignment: &Assignment, login: Option<&str>, sleeps: &Sleeps) -> Result<Vec<u8>> {
    let reference: Reference = name.parse()?;
    let login = login
        .map(|password| (reference.host.clone(), RegistryLogin { username: "u".into(), password: password.into() }));
    let repository = Repository::open(&reference, assignment, &login.into_iter().collect(), sleeps)?;
    let (image, mut layer) = (repository.resolve(&reference)?.1, Vec::new());
    assert_eq!(image.config.user, "app");
    repository.blob(&image.layers[0].0, &mut layer).map(|()| layer)
}

fn pull_from(host: &str) -> Result<Vec<u8>> {
    pull(&format!("{host}/app:v1"), &admin(), None, &Sleeps::default())
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, reason: ErrorReason, words: &str) {
    let failure = error::describe(&result.unwrap_err());
    assert!(failure.reason() == reason && failure.message.contains(words), "{failure:?}");
}

#[test]
fn a_rate_limit_is_waited_out_for_as_long_as_the_registry_says_up_to_an_hour() {
    for (seconds, succeeds) in [(1200, true), (1201, false)] {
        let (host, _) = serve(move |request, number| match number {
            0..3 => reply("429 Too Many Requests", &format!("retry-after: {seconds}\r\n"), b""),
            3 => reply("503 Service Unavailable", "", b""),
            _ => valid_reply(request),
        });
        let sleeps = Sleeps::default();
        let pulled = pull(&format!("{host}/app:v1"), &admin(), None, &sleeps);
        assert_eq!(sleeps.0.borrow()[..2], [Duration::from_secs(seconds); 2]);
        if succeeds {
            assert_eq!(pulled.unwrap(), LAYER)
        } else {
            assert_fails(pulled, ErrorReason::BuildFailed, "rate limit")
        }
    }
}

#[test]
fn a_broken_download_resumes_where_it_stopped_whether_or_not_the_server_can() {
    for can_resume in [true, false] {
        let (host, requests) = serve(move |request, _| match request.contains("range: bytes=4-") {
            true if can_resume => reply("206 Partial Content", "content-range: bytes 4-9/10\r\n", &LAYER[4..]),
            false if request.contains(&digest(LAYER)) => valid_reply(request).strip_suffix(b"456789").unwrap().into(),
            _ => valid_reply(request),
        });
        assert_eq!(pull_from(&host).unwrap(), LAYER);
        assert_eq!(requests.try_iter().filter(|request| request.contains(&digest(LAYER))).count(), 2);
    }
    let (host, _) = serve(|request, _| {
        valid_reply(request).strip_suffix(b"456789").map_or_else(|| valid_reply(request), Vec::from)
    });
    assert_fails(pull_from(&host), ErrorReason::BuildFailed, "at 4 of 10 bytes");
}

#[test]
fn a_login_buys_a_token_which_no_other_server_sees() {
    let (storage, stored) = serve(|request, _| valid_reply(request));
    let (realm, _) = serve(|request, _| {
        assert!(request.contains("scope=repository%3Aapp%3Apull&service=a%20b"), "{request}");
        match request.contains("authorization: Basic dTpyaWdodA==") {
            true => reply("200 OK", "", br#"{"token": "secret"}"#),
            false => reply("401 Unauthorized", "", b""),
        }
    });
    let (host, _) = serve(move |request, _| {
        if !request.contains("authorization: Bearer secret") {
            reply(
                "401 Unauthorized",
                &format!("www-authenticate: Bearer realm=\"http://{realm}/t\",service=\"a b\"\r\n"),
                b"",
            )
        } else if request.contains(&digest(LAYER)) {
            reply("307 Temporary Redirect", &format!("location: http://{storage}/{}\r\n", digest(LAYER)), b"")
        } else {
            valid_reply(request)
        }
    });
    let pull = |password| pull(&format!("{host}/app:v1"), &admin(), password, &Sleeps::default());
    assert_eq!(pull(Some("right")).unwrap(), LAYER);
    assert!(!stored.recv().unwrap().contains("authorization"));
    assert_fails(pull(Some("wrong")), ErrorReason::BuildFailed, "refused the login");
    assert_fails(pull(None), ErrorReason::ImageNotFound, "only after a login");
}

#[test]
fn a_server_that_the_registry_redirects_to_cannot_ask_for_the_login() {
    let (realm, asked) = serve(|_, _| reply("200 OK", "", br#"{"token": "t"}"#));
    let challenge = format!("www-authenticate: Bearer realm=\"http://{realm}/t\"\r\n");
    let (other, _) = serve(move |_, _| reply("401 Unauthorized", &challenge, b""));
    let (host, _) = serve(move |_, _| reply("302 Found", &format!("location: http://{other}/\r\n"), b""));
    let plain = Registry { plain_http: true, ..Default::default() };
    let assignment = Assignment { registries: [(host.clone(), plain)].into(), ..Default::default() };
    let pulled = pull(&format!("{host}/app:v1"), &assignment, Some("secret"), &Sleeps::default());
    assert_fails(pulled, ErrorReason::BuildFailed, "a server that refuses");
    assert_eq!(asked.try_iter().count(), 0);
}

#[test]
fn mirrors_go_first_and_a_tenant_reaches_a_private_registry_only_if_it_is_listed() {
    let ((host, asked), (mirror, _)) =
        (serve(|request, _| valid_reply(request)), serve(|request, _| valid_reply(request)));
    let (broken, _) = serve(|_, _| reply("429 Too Many Requests", "", b""));
    let pull = |mirrors: Option<&[&String]>| {
        let mirrors = mirrors.map(|mirrors| mirrors.iter().map(|host| format!("http://{host}/")).collect());
        let registries = mirrors.map(|mirrors| (host.clone(), Registry { mirrors, ..Default::default() }));
        let assignment = Assignment { registries: registries.into_iter().collect(), ..Default::default() };
        pull(&format!("{host}/app:v1"), &assignment, None, &Sleeps::default())
    };
    assert_fails(pull(None), ErrorReason::PermissionDenied, "loopback");
    assert_eq!((pull(Some(&[&broken, &mirror])).unwrap(), asked.try_iter().count()), (LAYER.into(), 0));
    assert_eq!((pull(Some(&[&broken])).unwrap(), asked.try_iter().count()), (LAYER.into(), 4));
}

#[test]
fn a_registry_that_lies_or_floods_is_refused() {
    let (host, _) =
        serve(|request, _| String::from_utf8(valid_reply(request)).unwrap().replace("\"app\"", "\"bad\"").into());
    assert_fails(pull_from(&host), ErrorReason::BuildFailed, "has another");
    assert_fails(pull(&format!("{host}/app:v2"), &admin(), None, &Sleeps::default()), ErrorReason::ImageNotFound, "v2");
    let (host, _) =
        serve(|_, _| reply("200 OK", "", &vec![b' '; usize::try_from(limits::DOCUMENT_BYTES).unwrap() + 1]));
    assert_fails(pull_from(&host), ErrorReason::BuildFailed, "larger than 4 MiB");
    let (host, _) = serve(|_, _| reply("302 Found", "location: /again\r\n", b""));
    assert_fails(pull_from(&host), ErrorReason::BuildFailed, "redirects more than");
    let index = Arc::new(json!({"manifests": [{"digest": "sha256:../../x", "size": 1}]}).to_string());
    let (host, _) = serve(move |_, _| reply("200 OK", "", index.as_bytes()));
    assert_fails(pull_from(&host), ErrorReason::BuildFailed, "no SHA-256 digest");
}

fn layout(architecture: &str) -> BTreeMap<String, Vec<u8>> {
    let (index, all) = blobs(architecture);
    let blobs = all.into_iter().map(|(digest, bytes)| (format!("blobs/{}", digest.replace(':', "/")), bytes));
    blobs.chain([("index.json".into(), index)]).collect()
}

fn archive(files: BTreeMap<String, Vec<u8>>) -> BTreeMap<String, Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(0);
        if let Some(target) = bytes.strip_prefix(b"->") {
            header.set_entry_type(tar::EntryType::Symlink);
            archive.append_link(&mut header, path, str::from_utf8(target).unwrap()).unwrap();
        } else {
            header.set_size(bytes.len() as u64);
            archive.append_data(&mut header, format!("./{path}"), &bytes[..]).unwrap();
        }
    }
    [(String::new(), archive.into_inner().unwrap())].into()
}

fn load(all: BTreeMap<String, Vec<u8>>, tag: &str) -> Result<Vec<u8>> {
    let source = MemorySource { all, ..Default::default() };
    let local = LocalImage::open(&source, || Ok(tempfile::NamedTempFile::new()?), &|| Ok(()))?;
    let mut layer = Vec::new();
    local.blob(&local.resolve(tag)?.layers[0].0, &mut layer).map(|()| layer)
}

#[test]
fn a_local_image_is_a_layout_or_an_archive_and_a_tag_chooses_among_several() {
    let config = json!({"rootfs": {"diff_ids": [digest(LAYER)]}}).to_string();
    let saved = json!([{"Config": "c.json", "RepoTags": ["docker.io/library/app:v1"], "Layers": ["b/layer.tar"]}]);
    let docker =
        [("c.json", config.into()), ("a/layer.tar", LAYER.into()), ("b/layer.tar", b"->../a/layer.tar".into())];
    let docker = docker.into_iter().chain([("manifest.json", saved.to_string().into_bytes())]);
    let docker = archive(docker.map(|(path, bytes)| (path.into(), bytes)).collect());
    for (files, tag) in
        [(layout("amd64"), "v1"), (archive(layout("amd64")), "v1"), (docker.clone(), ""), (docker.clone(), "app:v1")]
    {
        assert_eq!(load(files, tag).unwrap(), LAYER);
    }
    assert_fails(load(layout("amd64"), ""), ErrorReason::InvalidArgument, "several images");
    assert_fails(load(layout("amd64"), "v2"), ErrorReason::ImageNotFound, "[\"v1\"]");
    assert_fails(load(layout("arm64"), "v1"), ErrorReason::ImageNotFound, "linux/arm64");
    assert_fails(load([("a".into(), Vec::new())].into(), ""), ErrorReason::InvalidArgument, "neither");
    assert_fails(load([(String::new(), docker[""][..515].into())].into(), ""), ErrorReason::BuildFailed, "cut short");
}
