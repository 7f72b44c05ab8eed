//! The node's facts about templates, snapshots and sandboxes.
//!
//! The store keeps them as JSON, which makes these types part of its format: add fields with a default, and never
//! rename or remove one.

use std::time::{Duration, SystemTime};

use sandtree_backend::{Runtime, Size};
use sandtree_common::{Error, Reason, Result, StringMap, bail, ensure, limits};
use sandtree_guest_client::{commands::CommandRecord, history::History};
use sandtree_proto::v1::MAX_IMAGE_PARTS;
use sandtree_store::{Digest, Pin, SnapshotId};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

mod sandbox;

pub use sandbox::{CheckpointMode, CheckpointPolicy, Crash, Expiry, Lifecycle, SandboxMeta, SandboxState};

pub fn decode<T: DeserializeOwned>(meta: &str) -> Result<T> {
    serde_json::from_str(meta).map_err(|error| Error::new(Reason::Damaged, format!("unreadable metadata: {error}")))
}

pub fn encode(meta: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(meta)?)
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Defaults {
    pub user: String,
    pub cwd: String,
    pub env: StringMap,
    pub timeout: Option<Duration>,
}

/// Root, in `/`.
impl Default for Defaults {
    fn default() -> Self {
        Self { user: "0".into(), cwd: "/".into(), env: StringMap::new(), timeout: None }
    }
}

impl Defaults {
    pub fn check(&self) -> Result<()> {
        limits::check_text("the user", &self.user, limits::USER_BYTES)?;
        limits::check_text("the folder", &self.cwd, limits::PATH_BYTES)?;
        ensure!(self.timeout <= Some(limits::DURATION), InvalidArgument, "the time-out is too long");
        limits::check_env(&self.env, limits::DEFAULT_ENV_BYTES)
    }

    pub fn user_or(&self, named: String) -> Result<String> {
        limits::check_text("the user", &named, limits::USER_BYTES)?;
        Ok(if named.is_empty() { self.user.clone() } else { named })
    }

    /// Makes `path` absolute. An empty one is the default folder.
    pub fn resolve(&self, path: &str) -> Result<String> {
        let absolute = match path {
            "" => self.cwd.clone(),
            _ if path.starts_with('/') => path.into(),
            _ => format!("{}/{path}", self.cwd.trim_end_matches('/')),
        };
        limits::check_text("the path", &absolute, limits::PATH_BYTES)?;
        Ok(absolute)
    }
}

/// What a sandbox takes from its template or snapshot, and hands on to its own snapshots.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub template: String,
    /// Its parts, the lowest first.
    pub image: Vec<Digest>,
    pub size: Size,
    pub defaults: Defaults,
    /// For a template that is made from one of its snapshots, and has to boot it.
    pub start: Option<Start>,
}

impl Profile {
    pub fn check(&self) -> Result<()> {
        if !(1..=MAX_IMAGE_PARTS).contains(&self.image.len()) {
            bail!(InvalidArgument, "an image has 1 to {MAX_IMAGE_PARTS} parts, not {}", self.image.len());
        }
        self.defaults.check()?;
        self.start.as_ref().map_or(Ok(()), Start::check)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub argv: Vec<String>,
    pub ready_argv: Vec<String>,
    pub ready_timeout: Option<Duration>,
}

impl Start {
    pub fn check(&self) -> Result<()> {
        if self.ready_timeout > Some(limits::WAIT) {
            bail!(InvalidArgument, "a template has at most {} s to get ready", limits::WAIT.as_secs());
        }
        let text = [&self.argv[..], &self.ready_argv].concat().join(" ");
        limits::check_text("the start command and its check", &text, limits::SCRIPT_BYTES)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TemplateMeta {
    pub profile: Profile,
    pub description: String,
    pub warm_script: String,
    /// As it was given. The profile's may be its snapshot's.
    pub start: Option<Start>,
    /// What it starts from, if not from an empty disk.
    pub snapshot: Option<SnapshotId>,
}

/// What may change about a template with no new boot.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct TemplateOptions {
    pub warm_pool: u32,
    pub cached: bool,
}

impl TemplateOptions {
    /// The default is stored as no text, so that the store can find the templates that have any.
    pub fn encode(self) -> Result<String> {
        if self == Self::default() { Ok(String::new()) } else { encode(&self) }
    }

    pub fn decode(text: &str) -> Result<Self> {
        if text.is_empty() { Ok(Self::default()) } else { decode(text) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotKind {
    Requested,
    Template,
    Fork,
    Pause,
    Boot,
    Automatic,
    Temporary,
    /// The state that an undo left.
    Undone,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SnapshotMeta {
    pub kind: SnapshotKind,
    pub profile: Profile,
    /// None where it holds only files.
    #[serde(rename = "vmm")]
    pub runtime: Option<Runtime>,
    /// It was imported, and `runtime` names programs that this store doesn't vouch for.
    #[serde(rename = "foreign")]
    pub imported: bool,
    /// The commands that it caught running.
    pub running: Vec<CommandRecord>,
    pub history: History,
    pub git_commit: String,
    /// Just before its VM was paused.
    pub captured: SystemTime,
    /// Its VM's state has rate limiters in it.
    pub rate_limited: bool,
    /// Its guest did not sync, so its latest files are in its memory and not on its disk.
    #[serde(default)]
    pub unsynced: bool,
}

impl SnapshotMeta {
    pub fn of(snapshot: &Pin) -> Result<Self> {
        decode(&snapshot.snapshot().meta)
    }

    /// Of a guest that has run nothing, captured now.
    pub fn new(kind: SnapshotKind, profile: Profile, runtime: Option<Runtime>) -> Self {
        let (imported, running, history, git_commit, rate_limited, unsynced) = Default::default();
        let captured = SystemTime::now();
        Self { kind, profile, runtime, imported, running, history, git_commit, captured, rate_limited, unsynced }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the first release stored. These files never change.
    #[test]
    fn metadata_of_format_1_is_read_whole() {
        fn check<T: DeserializeOwned + Serialize>(stored: &str) {
            fn contains(whole: &serde_json::Value, part: &serde_json::Value) -> bool {
                match (whole, part) {
                    (serde_json::Value::Object(_), serde_json::Value::Object(fields)) => {
                        fields.iter().all(|(name, field)| contains(&whole[name], field))
                    }
                    (serde_json::Value::Array(all), serde_json::Value::Array(items)) => {
                        all.len() == items.len() && all.iter().zip(items).all(|(one, item)| contains(one, item))
                    }
                    _ => whole == part,
                }
            }
            let read = serde_json::to_value(decode::<T>(stored).unwrap()).unwrap();
            assert!(contains(&read, &decode(stored).unwrap()), "{read}");
        }
        check::<TemplateMeta>(include_str!("../../fixtures/1/template.json"));
        check::<TemplateOptions>(include_str!("../../fixtures/1/template-options.json"));
        check::<SnapshotMeta>(include_str!("../../fixtures/1/snapshot.json"));
        check::<Vec<SandboxMeta>>(include_str!("../../fixtures/1/sandboxes.json"));
    }

    #[test]
    fn an_image_or_a_start_just_past_its_limit_is_refused() {
        let profile = decode::<TemplateMeta>(include_str!("../../fixtures/1/template.json")).unwrap().profile;
        let with_parts = |count| Profile { image: vec![profile.image[0]; count], ..profile.clone() }.check().is_ok();
        assert_eq!([0, 1, 128, 129].map(with_parts), [false, true, true, false]);
        let start = |(bytes, seconds)| {
            let ready_timeout = Some(Duration::from_secs(seconds));
            Start { argv: vec!["x".repeat(bytes)], ready_argv: Vec::new(), ready_timeout }.check().is_ok()
        };
        assert_eq!([(65_536, 3600), (65_537, 3600), (1, 3601)].map(start), [true, false, false]);
    }
}
