//! Indexes, manifests and configurations, in OCI's format and in Docker's.

use std::{collections::BTreeMap, io::Write};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::{
    error,
    image::{ImageConfig, RawImageConfig},
    source::check_document,
};

const NESTED_INDEXES: usize = 4;

/// A registry's repository, or an image on the caller's machine.
pub trait ImageSource {
    /// A manifest or an index.
    fn manifest(&self, which: &Descriptor) -> Result<Vec<u8>>;
    /// Writes exactly as many bytes as `which` says.
    fn blob(&self, which: &Descriptor, out: &mut dyn Write) -> Result<()>;
}

#[derive(Debug, Clone, Default, Deserialize)]
pub struct Descriptor {
    /// In an archive from `docker save`, a path.
    pub digest: String,
    pub size: u64,
    pub platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
}

/// An index has the first field, and a manifest the others.
#[derive(Debug, Deserialize)]
pub struct ManifestOrIndex {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Debug)]
pub struct Image {
    /// The digest of its configuration, which names all of its content.
    pub id: String,
    pub config: ImageConfig,
    /// The lowest first, each with the digest of its plain tar.
    pub layers: Vec<(Descriptor, String)>,
}

impl Platform {
    /// An image that doesn't say is given a try.
    fn runs_here(&self) -> bool {
        ["linux", ""].contains(&&*self.os) && ["amd64", "x86_64", ""].contains(&&*self.architecture)
    }
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// Gives its hex digits. A digest that has passed is safe in a path or a URL.
pub fn check_digest(digest: &str) -> Result<&str> {
    let is_hex = |digits: &&str| digits.len() == 64 && digits.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
    digest.strip_prefix("sha256:").filter(is_hex).with_context(|| format!("{digest:?} is no SHA-256 digest"))
}

pub fn verified(bytes: Vec<u8>, expected: &str) -> Result<Vec<u8>> {
    ensure!(digest(&bytes) == expected, "what should have the digest {expected} has another");
    Ok(bytes)
}

pub fn parse(json: &[u8]) -> Result<ManifestOrIndex> {
    serde_json::from_slice(json).context("its manifest is malformed")
}

/// Follows indexes down to the image for this machine.
pub fn resolve(source: &dyn ImageSource, mut document: ManifestOrIndex) -> Result<Image> {
    for _ in 0..=NESTED_INDEXES {
        let Some(choices) = document.manifests else {
            let (config, layers) = document.config.zip(document.layers).context("its manifest is of no known kind")?;
            check_document("its configuration", config.size)?;
            let mut json = Vec::new();
            source.blob(&config, &mut json)?;
            return Image::new(&verified(json, &config.digest)?, layers);
        };
        let Some(chosen) = choices.iter().find(|choice| choice.platform.as_ref().is_none_or(Platform::runs_here))
        else {
            let others = choices.iter().flat_map(|choice| &choice.platform).take(20);
            let others: Vec<_> = others.map(|it| format!("{}/{}", it.os, it.architecture)).collect();
            bail!(error::no_image(format!("it has no image for linux/amd64, only for {others:?}")));
        };
        document = parse(&verified(source.manifest(chosen)?, &chosen.digest)?)?;
    }
    bail!("its indexes are nested more than {NESTED_INDEXES} deep")
}

impl Image {
    pub fn new(json: &[u8], layers: Vec<Descriptor>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Configuration {
            #[serde(flatten)]
            platform: Platform,
            config: Option<RawImageConfig>,
            rootfs: RootFs,
        }
        #[derive(Deserialize)]
        struct RootFs {
            diff_ids: Option<Vec<String>>,
        }
        let Configuration { platform, config, rootfs } =
            serde_json::from_slice(json).context("its configuration is malformed, or is not an image's")?;
        if !platform.runs_here() {
            let Platform { os, architecture } = platform;
            bail!(error::no_image(format!("it is for {os}/{architecture}, and only linux/amd64 runs here")));
        }
        let diff_ids = rootfs.diff_ids.unwrap_or_default();
        ensure!(diff_ids.len() == layers.len(), "its manifest and its configuration differ in their number of layers");
        diff_ids.iter().try_for_each(|id| check_digest(id).map(drop))?;
        Ok(Self {
            id: digest(json),
            config: config.unwrap_or_default().into(),
            layers: layers.into_iter().zip(diff_ids).collect(),
        })
    }
}
