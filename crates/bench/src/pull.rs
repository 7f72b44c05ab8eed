//! From an image's name to the answer of its first command. The registry is in this process, on loopback.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, write::GzEncoder};
use parking_lot::Mutex;
use rand::RngCore;
use sandtree_client::{BuildOptions, Client, CommandOptions, Config, CreateOptions};
use sandtree_home::Home;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    Options, Report, Row,
    product::LABEL,
    stats::{Series, milliseconds},
    stop,
};

const FILE_BYTES: usize = 64 << 10;

/// What the registry serves, by the last name of a path.
type Blobs = Arc<Mutex<HashMap<String, Arc<Vec<u8>>>>>;

/// An x86-64 program that exits with 0, so that the image needs nothing of this machine.
fn program() -> Vec<u8> {
    const BASE: u64 = 0x40_0000;
    // mov eax, 60; xor edi, edi; syscall
    let code = [0xb8, 60, 0, 0, 0, 0x31, 0xff, 0x0f, 0x05];
    let size = 120 + code.len() as u64;
    let header = [(2, 2), (62, 2), (1, 4), (BASE + 120, 8), (64, 8), (0, 8), (0, 4), (64, 2), (56, 2), (1, 2), (0, 6)];
    let segment = [(1, 4), (5, 4), (0, 8), (BASE, 8), (BASE, 8), (size, 8), (size, 8), (4096, 8)];
    let fields =
        header.into_iter().chain(segment).flat_map(|(value, bytes)| value.to_le_bytes().into_iter().take(bytes));
    b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".iter().copied().chain(fields).chain(code).collect()
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

fn add(blobs: &Blobs, bytes: Vec<u8>) -> Value {
    let (digest, size) = (digest(&bytes), bytes.len());
    blobs.lock().insert(digest.clone(), bytes.into());
    json!({"digest": digest, "size": size})
}

/// A new layer, of files that are half random and half zeros. Gives its descriptor, and the digest of its tar.
fn layer(blobs: &Blobs, mib: usize) -> Result<(Value, String)> {
    let mut tar = tar::Builder::new(Vec::new());
    let mut append = |path: String, bytes: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        tar.append_data(&mut header, path, bytes)
    };
    append("bin/true".into(), &program())?;
    let mut bytes = vec![0; FILE_BYTES];
    for number in 0..(mib << 20) / FILE_BYTES {
        rand::rng().fill_bytes(&mut bytes[..FILE_BYTES / 2]);
        append(format!("data-{mib}/{}/{number}", number / 100), &bytes)?;
    }
    let (tar, mut gzip) = (tar.into_inner()?, GzEncoder::new(Vec::new(), Compression::fast()));
    gzip.write_all(&tar)?;
    Ok((add(blobs, gzip.finish()?), digest(&tar)))
}

fn publish(blobs: &Blobs, layers: &[(Value, String)]) {
    let (layers, diff_ids): (Vec<_>, Vec<_>) = layers.iter().cloned().unzip();
    let config = add(blobs, json!({"rootfs": {"diff_ids": diff_ids}}).to_string().into());
    blobs.lock().insert("latest".into(), Arc::new(json!({"config": config, "layers": layers}).to_string().into()));
}

fn answer(blobs: &Blobs, stream: TcpStream) -> Result<()> {
    let mut stream = BufReader::new(stream);
    ensure!(stream.fill_buf()?.first().is_some_and(u8::is_ascii_uppercase), "the builder tries TLS first");
    let head: Vec<_> = (&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let mut words = head.first().context("no request")?.split(' ');
    let (method, name) = (words.next(), words.next().and_then(|path| path.rsplit('/').next()));
    let body = name.and_then(|name| blobs.lock().get(name).cloned()).context("no such blob")?;
    let named =
        if method == Some("HEAD") { format!("docker-content-digest: {}\r\n", digest(&body)) } else { "".into() };
    write!(stream.get_mut(), "HTTP/1.1 200 OK\r\nconnection: close\r\n{named}content-length: {}\r\n\r\n", body.len())?;
    Ok(stream.get_mut().write_all(if method == Some("HEAD") { &[] } else { &body })?)
}

/// Gives the time, and the name of the template that it left.
async fn first_command(client: &Client, image: &str) -> Result<(f64, String)> {
    let start = Instant::now();
    let template = client.build_template(BuildOptions::image(image), drop).await?.name;
    let sandbox = client.create(CreateOptions::template(&template).label(LABEL, "1")).await?;
    let (result, elapsed) = (sandbox.run(CommandOptions::new(["true"])).await, start.elapsed());
    sandbox.delete().await?;
    ensure!(result?.success(), "`true` failed in the image");
    Ok((milliseconds(elapsed), template))
}

pub fn run(home: &Home, options: &Options, report: &mut Report) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let config = Config::from_home(home.root())?;
    let client = runtime.block_on(async { Client::new(config) })?;
    let (listener, blobs) = (TcpListener::bind("127.0.0.1:0")?, Blobs::default());
    let (image, served) = (format!("{}/{LABEL}", listener.local_addr()?), blobs.clone());
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(answer(&served, stream))));

    let (base_mib, top_mib) = (options.scale(256, 32), 8);
    let [mut cold, mut again, mut sibling] = <[Series; 3]>::default();
    for _ in 0..options.slow_runs() {
        let mut templates = std::collections::BTreeSet::new();
        let mut time = |series: &mut Series| {
            stop::check()?;
            let (ms, template) = runtime.block_on(first_command(&client, &image))?;
            series.samples_ms.push(ms);
            templates.insert(template);
            anyhow::Ok(())
        };
        let base = layer(&blobs, base_mib)?;
        publish(&blobs, std::slice::from_ref(&base));
        let timed = time(&mut cold).and_then(|()| time(&mut again)).and_then(|()| {
            publish(&blobs, &[base, layer(&blobs, top_mib)?]);
            time(&mut sibling)
        });
        blobs.lock().clear();
        timed.and(templates.iter().try_for_each(|name| Ok(runtime.block_on(client.delete_template(name))?)))?;
    }
    for (measure, series) in [
        (format!("pull {base_mib} MiB, to the first command"), cold),
        ("the same image again".into(), again),
        (format!("another, with {top_mib} MiB on that base"), sibling),
    ] {
        report.add(Row::new(measure, series.median_ms() / 1e3, "s").sides([series.summary("sandtree")]));
    }
    Ok(())
}
