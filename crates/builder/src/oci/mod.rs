//! OCI images, from wherever they are to parts in the daemon's store.

mod config;
mod http;
mod local;
mod manifest;
mod reference;
mod registry;
#[cfg(test)]
mod tests;

use std::{cell::Cell, io::Write, path::Path};

use anyhow::{Context, Result, bail, ensure};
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

/// An image whose layers are in the daemon's store.
#[derive(Serialize, Deserialize)]
struct Stored {
    id: String,
    config: Config,
    parts: Vec<String>,
}

impl Stored {
    fn is_whole(&self, job: &Job) -> Result<bool> {
        self.parts.iter().try_fold(true, |whole, part| Ok(whole && job.find(job.client.image(part))?.is_some()))
    }

    fn named(self, name: &str) -> Built {
        let description = format!("{name}, whose id is {}", self.id);
        Built { files: Files::Parts(self.parts), config: self.config, description }
    }
}

/// For an image that the tenant has, a registry is asked only what a tag stands for, which no rate limit counts.
pub fn pull(job: &Job, text: &str) -> Result<Built> {
    let reference: reference::Reference = text.parse()?;
    let key = |digest: &str| name_for("image", &(&job.assignment.tenant, digest, layer::VERSION));
    let pull = || {
        let repository = registry::Repository::open(&reference, &job.assignment, &job.spec.logins, job)?;
        let digest = repository.digest(&reference)?;
        let _turn = digest.as_ref().map(|digest| job.lock(digest)).transpose()?;
        if let Some(known) = digest.and_then(|digest| job.workshop.recall::<Stored>(&key(&digest)))
            && known.is_whole(job)?
        {
            return Ok(known);
        }
        let (digest, image) = repository.resolve(&reference)?;
        let stored = store(job, &repository, image, text)?;
        job.workshop.record(&key(&digest), &stored).map(|()| stored)
    };
    Ok(pull().with_context(|| format!("can't pull {text}"))?.named(text))
}

pub fn load(job: &Job, tag: &str) -> Result<Built> {
    let name = if tag.is_empty() { "a local image".into() } else { format!("the local image {tag}") };
    let local = local::Local::open(job, || job.scratch_file(), &|| job.carry_on());
    let loaded = local.and_then(|local| store(job, &local, local.resolve(tag)?, &name));
    Ok(loaded.context("can't read the image")?.named(&name))
}

/// An image with nothing in it.
pub fn scratch(job: &Job) -> Result<Built> {
    Ok(Built { files: Files::Parts(vec![blank(job)?]), config: Config::default(), description: "scratch".into() })
}

fn blank(job: &Job) -> Result<String> {
    upload(job, &layer::blank(job.scratch_folder()?.path())?)
}

fn store(job: &Job, origin: &dyn Origin, image: Image, name: &str) -> Result<Stored> {
    let count = image.layers.len();
    ensure!(count <= MAX_IMAGE_PARTS, "it has {count} layers, and the most is {MAX_IMAGE_PARTS}");
    let mut stored = Stored { id: image.id, config: image.config, parts: Vec::new() };
    // A part can be evicted with another image while the later ones are fetched.
    for _ in 0..3 {
        stored.parts.clear();
        for (number, (blob, diff_id)) in (1..).zip(&image.layers) {
            let title = format!("layer {number} of {count} of {name}");
            let layer = convert(job, origin, blob, diff_id, &title).with_context(|| format!("layer {number}"))?;
            if layer.hides_lower {
                stored.parts.clear();
            }
            stored.parts.extend(layer.part);
        }
        if stored.parts.is_empty() {
            stored.parts.push(blank(job)?);
        }
        if stored.is_whole(job)? {
            return Ok(stored);
        }
    }
    bail!("its layers are evicted as fast as they are fetched; raise `cache_mib`")
}

/// Does nothing for a layer whose part the tenant has. Knowing a layer's digest gives a tenant no other's part.
fn convert(job: &Job, origin: &dyn Origin, blob: &Descriptor, diff_id: &str, title: &str) -> Result<Converted> {
    let key = name_for("layer", &(diff_id, layer::VERSION));
    let _turn = job.lock(&key)?;
    if let Some(known) = job.workshop.recall::<Converted>(&key) {
        match &known.part {
            Some(part) if job.find(job.client.image(part))?.is_none() => {}
            _ => return Ok(known),
        }
    }
    ensure!(blob.size <= limits::LAYER_BYTES, "it is larger than {} GiB", limits::LAYER_BYTES >> 30);
    job.step(format!("Fetching {title}"))?;
    let mut fetched = job.scratch_file()?;
    origin.blob(blob, &mut fetched)?;

    job.step(format!("Packing {title}"))?;
    // Nothing that waits for the caller or the daemon may happen during a turn.
    let (turn, folder) = (job.turn_to_convert()?, job.scratch_folder()?);
    let Layer { file, hides_lower } = layer::convert(fetched.reopen()?, diff_id, folder.path(), &|| job.carry_on())?;
    drop((turn, fetched));
    let converted = Converted { part: file.map(|file| upload(job, &file)).transpose()?, hides_lower };
    job.workshop.record(&key, &converted).map(|()| converted)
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
