//! OCI images, from wherever they are to parts in the daemon's store.

mod config;
mod http;
mod local;
mod manifest;
mod reference;
mod registry;
#[cfg(test)]
mod tests;

use std::{cell::Cell, fs, io::Write, path::Path};

use anyhow::{Context, Result, ensure};
pub use config::Config;
#[cfg(test)]
pub use config::RawConfig;
use manifest::{Descriptor, Image};
use sandtree_client::proto::MAX_IMAGE_PARTS;
use sandtree_image::layer::{self, Layer};
use serde::{Deserialize, Serialize};

use crate::{
    job::{Job, Watcher},
    limits,
    template::{Built, Files, name_for},
};

/// A registry's repository, or an image on the caller's machine.
trait Origin {
    /// A manifest or an index.
    fn manifest(&self, which: &Descriptor) -> Result<Vec<u8>>;
    /// Writes exactly as many bytes as `which` says.
    fn blob(&self, which: &Descriptor, out: &mut dyn Write) -> Result<()>;
}

/// What a layer became.
#[derive(Serialize, Deserialize)]
struct Converted {
    /// None if it is empty.
    part: Option<String>,
    hides_lower: bool,
}

pub fn pull(job: &Job, text: &str) -> Result<Built> {
    let reference: reference::Reference = text.parse()?;
    let pulled = registry::Repository::open(&reference, &job.assignment, &job.spec.logins, job)
        .and_then(|repository| store(job, &repository, repository.resolve(&reference)?, text));
    pulled.with_context(|| format!("can't pull {text}"))
}

pub fn load(job: &Job, tag: &str) -> Result<Built> {
    let loaded = local::Local::open(job, || job.scratch_file()).and_then(|local| {
        let name = if tag.is_empty() { "a local image".into() } else { format!("the local image {tag}") };
        store(job, &local, local.resolve(tag)?, &name)
    });
    loaded.context("can't read the image")
}

/// An image with nothing in it.
pub fn scratch(job: &Job) -> Result<Built> {
    let folder = job.scratch_folder()?;
    let part = upload(job, &layer::blank(folder.path())?)?;
    Ok(Built { files: Files::Parts(vec![part]), config: Config::default(), description: "scratch".into() })
}

fn store(job: &Job, origin: &dyn Origin, image: Image, name: &str) -> Result<Built> {
    let (count, mut parts) = (image.layers.len(), Vec::new());
    ensure!(count <= MAX_IMAGE_PARTS, "it has {count} layers, and the most is {MAX_IMAGE_PARTS}");
    for (number, (blob, diff_id)) in (1..).zip(&image.layers) {
        let title = format!("layer {number} of {count} of {name}");
        let layer = convert(job, origin, blob, diff_id, &title).with_context(|| format!("layer {number}"))?;
        if layer.hides_lower {
            parts.clear();
        }
        parts.extend(layer.part);
    }
    let files = if parts.is_empty() { scratch(job)?.files } else { Files::Parts(parts) };
    Ok(Built { files, config: image.config, description: format!("{name}, whose id is {}", image.id) })
}

/// Does nothing for a layer whose part the tenant has. Knowing a layer's digest gives a tenant no other's part.
fn convert(job: &Job, origin: &dyn Origin, blob: &Descriptor, diff_id: &str, title: &str) -> Result<Converted> {
    let key = name_for("layer", &(diff_id, layer::VERSION));
    let (_turn, record) = (job.lock(&key)?, job.workshop.layers.join(&key));
    if let Some(known) = fs::read(&record).ok().and_then(|json| serde_json::from_slice::<Converted>(&json).ok()) {
        match &known.part {
            Some(part) if job.find(job.client.image(part))?.is_none() => {}
            _ => return Ok(known),
        }
    }
    ensure!(blob.size <= limits::LAYER_BYTES, "it is larger than {} GiB", limits::LAYER_BYTES >> 30);
    job.step(format!("Fetching {title}"))?;
    let mut fetched = job.scratch_file()?;
    origin.blob(blob, &mut fetched)?;

    let (_conversion, folder) = (job.turn_to_convert()?, job.scratch_folder()?);
    job.step(format!("Packing {title}"))?;
    let Layer { file, hides_lower } = layer::convert(fetched.reopen()?, diff_id, folder.path(), &|| job.carry_on())?;
    drop(fetched);
    let converted = Converted { part: file.map(|file| upload(job, &file)).transpose()?, hides_lower };
    // A record that a crash has cut is no JSON, and counts as none.
    fs::write(record, serde_json::to_vec(&converted)?)?;
    Ok(converted)
}

fn upload(job: &Job, file: &Path) -> Result<String> {
    let digest = format!("sha256:{}", sandtree_image::sha256(file)?);
    if job.find(job.client.image(&digest))?.is_some() {
        return Ok(digest);
    }
    job.step("Sending it to the daemon".into())?;
    let (total, sent) = (file.metadata()?.len(), Cell::new(0));
    let mut upload = std::pin::pin!(async {
        // The tenant's other transfers may have every slot.
        loop {
            match job.client.import_image(file, &digest, |bytes| sent.set(bytes)).await {
                Err(error) if error.reason() == sandtree_client::ErrorReason::LimitReached => {}
                result => return result,
            }
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    });
    loop {
        match job.wait(async { tokio::time::timeout(std::time::Duration::from_millis(300), &mut upload).await })? {
            Ok(image) => return Ok(image?.digest),
            Err(_) => job.bytes(sent.get(), total)?,
        }
    }
}
