//! OCI images, from wherever they are to parts in the daemon's store.

mod http;
mod local;
mod manifest;
mod reference;
mod registry;
#[cfg(test)]
mod tests;

use std::{cell::Cell, path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use backon::{ConstantBuilder, Retryable};
use manifest::{Descriptor, Image, ImageSource};
use sandtree_client::{ErrorReason, proto::MAX_IMAGE_PARTS};
use sandtree_image::layer::{self, Layer};
use serde::{Deserialize, Serialize};

use crate::{
    hash::hashed_name,
    image::{BuiltImage, ImageConfig, Rootfs},
    job::{Job, Progress},
    limits,
};

/// What a layer became.
#[derive(Serialize, Deserialize)]
struct ConvertedLayer {
    /// None if it is empty.
    part: Option<String>,
    hides_lower: bool,
}

/// An image whose layers are in the daemon's store.
#[derive(Serialize, Deserialize)]
struct StoredImage {
    id: String,
    config: ImageConfig,
    parts: Vec<String>,
}

impl StoredImage {
    fn has_all_parts(&self, job: &Job) -> Result<bool> {
        self.parts.iter().try_fold(true, |whole, part| Ok(whole && job.find(job.client.image(part))?.is_some()))
    }

    fn named(self, name: &str) -> BuiltImage {
        let description = format!("{name}, whose id is {}", self.id);
        BuiltImage { files: Rootfs::Parts(self.parts), config: self.config, description }
    }
}

/// For an image that the tenant has, a registry is asked only what a tag stands for, which no rate limit counts.
pub fn pull(job: &Job, text: &str) -> Result<BuiltImage> {
    let reference: reference::Reference = text.parse()?;
    let owner = format!("{}#{}", job.assignment.tenant, job.call(job.client.caller())?.tenant_generation);
    let key = |digest: &str| format!("{owner}/{}", hashed_name("image", &(digest, layer::VERSION)));
    let pull = || {
        let repository = registry::Repository::open(&reference, &job.assignment, &job.spec.logins, job)?;
        let digest = repository.digest(&reference)?;
        let _lock = digest.as_ref().map(|digest| job.lock(digest)).transpose()?;
        if let Some(known) = digest.and_then(|digest| job.shared.load_record::<StoredImage>(&key(&digest)))
            && known.has_all_parts(job)?
        {
            return Ok(known);
        }
        let (digest, image) = repository.resolve(&reference)?;
        let stored = store(job, &repository, image, text)?;
        job.shared.save_record(&key(&digest), &stored).map(|()| stored)
    };
    Ok(pull().with_context(|| format!("can't pull {text}"))?.named(text))
}

pub fn load(job: &Job, tag: &str) -> Result<BuiltImage> {
    let name = if tag.is_empty() { "a local image".into() } else { format!("the local image {tag}") };
    let local = local::LocalImage::open(job, || job.scratch_file(), &|| job.check_cancelled());
    let loaded = local.and_then(|local| store(job, &local, local.resolve(tag)?, &name));
    Ok(loaded.context("can't read the image")?.named(&name))
}

/// An image with nothing in it.
pub fn scratch(job: &Job) -> Result<BuiltImage> {
    Ok(BuiltImage {
        files: Rootfs::Parts(vec![blank(job)?]),
        config: ImageConfig::default(),
        description: "scratch".into(),
    })
}

fn blank(job: &Job) -> Result<String> {
    upload(job, &layer::blank(job.scratch_folder()?.path())?)
}

fn store(job: &Job, source: &dyn ImageSource, image: Image, name: &str) -> Result<StoredImage> {
    let count = image.layers.len();
    ensure!(count <= MAX_IMAGE_PARTS, "it has {count} layers, and the most is {MAX_IMAGE_PARTS}");
    let mut stored = StoredImage { id: image.id, config: image.config, parts: Vec::new() };
    // A part can be evicted with another image while the later ones are fetched.
    for _ in 0..3 {
        stored.parts.clear();
        for (number, (blob, diff_id)) in (1..).zip(&image.layers) {
            let title = format!("layer {number} of {count} of {name}");
            let layer = convert(job, source, blob, diff_id, &title).with_context(|| format!("layer {number}"))?;
            if layer.hides_lower {
                stored.parts.clear();
            }
            stored.parts.extend(layer.part);
        }
        if stored.parts.is_empty() {
            stored.parts.push(blank(job)?);
        }
        if stored.has_all_parts(job)? {
            return Ok(stored);
        }
    }
    bail!("its layers are evicted as fast as they are fetched; raise `cache_mib`")
}

/// Does nothing for a layer whose part the tenant has. Knowing a layer's digest gives a tenant no other's part.
fn convert(
    job: &Job,
    source: &dyn ImageSource,
    blob: &Descriptor,
    diff_id: &str,
    title: &str,
) -> Result<ConvertedLayer> {
    let key = hashed_name("layer", &(diff_id, layer::VERSION));
    let _lock = job.lock(&key)?;
    if let Some(known) = job.shared.load_record::<ConvertedLayer>(&key) {
        match &known.part {
            Some(part) if job.find(job.client.image(part))?.is_none() => {}
            _ => return Ok(known),
        }
    }
    ensure!(blob.size <= limits::LAYER_BYTES, "it is larger than {} GiB", limits::LAYER_BYTES >> 30);
    job.step(format!("Fetching {title}"))?;
    let mut fetched = job.scratch_file()?;
    source.blob(blob, &mut fetched)?;

    job.step(format!("Packing {title}"))?;
    // Nothing that waits for the caller or the daemon may happen while the permit is held.
    let (permit, folder) = (job.conversion_permit()?, job.scratch_folder()?);
    let Layer { file, hides_lower } =
        layer::convert(fetched.reopen()?, diff_id, folder.path(), &|| job.check_cancelled())?;
    drop((permit, fetched));
    let converted = ConvertedLayer { part: file.map(|file| upload(job, &file)).transpose()?, hides_lower };
    job.shared.save_record(&key, &converted).map(|()| converted)
}

fn upload(job: &Job, file: &Path) -> Result<String> {
    let digest = format!("sha256:{}", sandtree_image::sha256(file)?);
    if job.find(job.client.image(&digest))?.is_some() {
        return Ok(digest);
    }
    job.step("Sending it to the daemon".into())?;
    let (total, sent) = (file.metadata()?.len(), Cell::new(0));
    let import = || job.client.import_image(file, &digest, |bytes| sent.set(bytes));
    // The tenant's other transfers may have every slot.
    let every_second = ConstantBuilder::new().with_delay(Duration::from_secs(1)).without_max_times();
    let mut upload =
        std::pin::pin!(import.retry(every_second).when(|error| error.reason() == ErrorReason::LimitReached));
    loop {
        match job.wait(async { tokio::time::timeout(Duration::from_millis(300), &mut upload).await })? {
            Ok(image) => return Ok(image?.digest),
            Err(_) => job.bytes(sent.get(), total)?,
        }
    }
}
