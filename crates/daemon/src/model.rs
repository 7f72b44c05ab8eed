//! The daemon's facts about templates, snapshots and sandboxes.
//!
//! The store keeps them as JSON, which makes these types part of its format: add fields with a default, and never
//! rename or remove one.

use std::time::{Duration, SystemTime};

use sandtree_proto::v1::MAX_IMAGE_PARTS;
use sandtree_store::{Digest, SnapshotId};
use sandtree_vm::{MAX_VCPUS, Release, VmId};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    commands,
    engine::Caps,
    error::{Error, Reason, Result},
    history::History,
    limits::{self, Pairs},
    network::Policy,
};

pub fn decode<T: DeserializeOwned>(meta: &str) -> Result<T> {
    serde_json::from_str(meta).map_err(|error| Error::new(Reason::Damaged, format!("unreadable metadata: {error}")))
}

pub fn encode(meta: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(meta)?)
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub cpus: f64,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

/// The parts of a size that a request names.
#[derive(Debug, Clone, Copy, Default)]
pub struct SizeWish {
    pub cpus: Option<f64>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
}

impl Size {
    pub fn vcpus(self) -> u8 {
        (1..MAX_VCPUS).find(|&count| f64::from(count) >= self.cpus).unwrap_or(MAX_VCPUS)
    }

    /// What a snapshot fixes.
    pub fn hardware(self) -> (u8, u32, u32) {
        (self.vcpus(), self.memory_mib, self.disk_mib)
    }

    /// This size with `wish` over it, rounded and checked.
    pub fn with(self, wish: SizeWish, host_memory_mib: u32) -> Result<Self> {
        let cpus = wish.cpus.unwrap_or(self.cpus);
        if !(limits::MIN_CPUS..=MAX_VCPUS.into()).contains(&cpus) {
            return Err(Error::invalid(format!(
                "{cpus} CPUs is impossible: choose {} to {MAX_VCPUS}",
                limits::MIN_CPUS
            )));
        }
        let asked = wish.memory_mib.unwrap_or(self.memory_mib);
        let most = limits::MAX_MEMORY_MIB.min(host_memory_mib) / limits::MEMORY_STEP_MIB * limits::MEMORY_STEP_MIB;
        if !(1..=most).contains(&asked) {
            return Err(Error::invalid(format!(
                "{asked} MiB of memory is impossible: the most on this host is {most} MiB"
            )));
        }
        let disk_mib = wish.disk_mib.unwrap_or(self.disk_mib);
        let (least, most) = (limits::MIN_DISK_MIB, limits::MAX_DISK_MIB);
        if !(least..=most).contains(&disk_mib) {
            return Err(Error::invalid(format!(
                "a disk of {disk_mib} MiB is impossible: choose {least} to {most} MiB"
            )));
        }
        Ok(Self { cpus, memory_mib: asked.next_multiple_of(limits::MEMORY_STEP_MIB), disk_mib })
    }

    pub fn limits(self) -> sandtree_vm::Limits {
        sandtree_vm::Limits { cpus: self.cpus, memory_mib: self.memory_mib }
    }

    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) << 20
    }

    pub fn disk_bytes(self) -> u64 {
        u64::from(self.disk_mib) << 20
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Defaults {
    pub user: String,
    pub cwd: String,
    pub env: Pairs,
    pub timeout: Option<Duration>,
}

impl Defaults {
    pub fn check(&self) -> Result<()> {
        limits::check_text("the user", &self.user, limits::USER_BYTES)?;
        limits::check_text("the folder", &self.cwd, limits::PATH_BYTES)?;
        if self.timeout > Some(limits::DURATION) {
            return Err(Error::invalid("the time-out is too long"));
        }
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
            return Err(Error::invalid(format!("an image has 1 to {MAX_IMAGE_PARTS} parts, not {}", self.image.len())));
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
            return Err(Error::invalid(format!("a template has at most {} s to get ready", limits::WAIT.as_secs())));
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

/// What a memory snapshot needs in order to run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Vmm {
    pub firecracker: Digest,
    pub jailer: Digest,
    pub release: Release,
    pub cpu: String,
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
    pub vmm: Option<Vmm>,
    /// It was imported, and `vmm` names programs that this store doesn't vouch for.
    pub foreign: bool,
    /// The commands that it caught running.
    pub running: Vec<commands::Record>,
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
    /// Of a guest that has run nothing, captured now.
    pub fn new(kind: SnapshotKind, profile: Profile, vmm: Option<Vmm>) -> Self {
        let (running, history, git_commit) = Default::default();
        Self {
            kind,
            profile,
            vmm,
            foreign: false,
            running,
            history,
            git_commit,
            captured: SystemTime::now(),
            rate_limited: false,
            unsynced: false,
        }
    }
}

/// How the next daemon finds a VM.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct VmRecord {
    pub id: VmId,
    pub uid: u32,
    pub vmm: Vmm,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SandboxState {
    Running(VmRecord),
    Paused,
    Failed(String),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CrashCause {
    /// What ran in the sandbox.
    Guest,
    /// The host or Sandtree, or it can't be told.
    #[default]
    Host,
}

/// What a failed sandbox's VM left.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Crash {
    pub cause: CrashCause,
    /// The VM whose disk has the sandbox's files. Without one, only its last snapshot has any.
    pub disk: Option<VmId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expiry {
    Pause,
    Delete,
    /// Pause, and delete a day later.
    PauseThenDelete,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Lifecycle {
    pub lifetime: Option<(Duration, Expiry)>,
    pub idle_time: Option<(Duration, Expiry)>,
    pub no_wake: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckpointMode {
    None,
    BeforeCommand,
    AfterSuccess,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct CheckpointPolicy {
    pub mode: CheckpointMode,
    pub keep: usize,
}

impl Default for CheckpointPolicy {
    fn default() -> Self {
        Self { mode: CheckpointMode::None, keep: 10 }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxMeta {
    pub profile: Profile,
    pub labels: Pairs,
    pub epoch: u64,
    pub created: SystemTime,
    pub state: SandboxState,
    /// It has a meaning only while the sandbox has failed.
    #[serde(default)]
    pub crash: Crash,
    /// The last epoch that began with a resume after a crash, or 0.
    #[serde(default)]
    pub recovery_epoch: u64,
    /// The host paused it, and not its owner.
    #[serde(default)]
    pub paused_for_memory: bool,
    pub lifecycle: Lifecycle,
    pub expires: Option<SystemTime>,
    pub checkpoints: CheckpointPolicy,
    /// The implicit snapshots that it holds, oldest first.
    pub kept_checkpoints: Vec<SnapshotId>,
    pub kept_temporaries: Vec<SnapshotId>,
    #[serde(default)]
    pub kept_undone: Vec<SnapshotId>,
    /// The number of the last command that is in its head's history.
    pub commands_counted: u64,
    pub network: Policy,
    pub caps: Caps,
}

impl SandboxMeta {
    /// Of a sandbox that has no VM yet, no policy and no limits.
    pub fn new(profile: Profile, labels: Pairs) -> Self {
        Self {
            profile,
            labels,
            epoch: 1,
            created: SystemTime::now(),
            state: SandboxState::Paused,
            crash: Crash::default(),
            recovery_epoch: 0,
            paused_for_memory: false,
            lifecycle: Lifecycle::default(),
            expires: None,
            checkpoints: CheckpointPolicy::default(),
            kept_checkpoints: Vec::new(),
            kept_temporaries: Vec::new(),
            kept_undone: Vec::new(),
            commands_counted: 0,
            network: Policy::default(),
            caps: Caps::default(),
        }
    }

    /// As [`Self::new`], with this sandbox's policies and limits.
    pub fn for_fork(&self) -> Self {
        let Self { lifecycle, checkpoints, caps, .. } = *self;
        let network = self.network.clone();
        Self { lifecycle, checkpoints, network, caps, ..Self::new(self.profile.clone(), self.labels.clone()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEFAULT: Size = Size { cpus: 1.0, memory_mib: 512, disk_mib: 2048 };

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
        check::<TemplateMeta>(include_str!("../fixtures/1/template.json"));
        check::<TemplateOptions>(include_str!("../fixtures/1/template-options.json"));
        check::<SnapshotMeta>(include_str!("../fixtures/1/snapshot.json"));
        check::<Vec<SandboxMeta>>(include_str!("../fixtures/1/sandboxes.json"));
    }

    #[test]
    fn memory_rounds_up_and_vcpus_are_the_ceiling_of_the_quota() {
        let wish = SizeWish { cpus: Some(1.5), memory_mib: Some(129), disk_mib: None };
        assert_eq!(DEFAULT.with(wish, 4000).unwrap().hardware(), (2, 256, 2048));
        assert_eq!([0.1, 1.0, 31.5, 32.0].map(|cpus| Size { cpus, ..DEFAULT }.vcpus()), [1, 1, 32, 32]);
    }

    #[test]
    fn an_image_or_a_start_just_past_its_limit_is_refused() {
        let profile = decode::<TemplateMeta>(include_str!("../fixtures/1/template.json")).unwrap().profile;
        let with_parts = |count| Profile { image: vec![profile.image[0]; count], ..profile.clone() }.check().is_ok();
        assert_eq!([0, 1, 128, 129].map(with_parts), [false, true, true, false]);
        let start = |(bytes, seconds)| {
            let ready_timeout = Some(Duration::from_secs(seconds));
            Start { argv: vec!["x".repeat(bytes)], ready_argv: Vec::new(), ready_timeout }.check().is_ok()
        };
        assert_eq!([(65_536, 3600), (65_537, 3600), (1, 3601)].map(start), [true, false, false]);
    }

    #[test]
    fn impossible_sizes_are_refused() {
        let none = SizeWish::default();
        let cpus = [f64::NAN, f64::INFINITY, -1.0, 0.09, 32.1].map(|cpus| SizeWish { cpus: Some(cpus), ..none });
        let memory = [3969, u32::MAX].map(|mib| SizeWish { memory_mib: Some(mib), ..none });
        let disks = [63, (1 << 20) + 1].map(|mib| SizeWish { disk_mib: Some(mib), ..none });
        for wish in cpus.into_iter().chain(memory).chain(disks) {
            assert_eq!(DEFAULT.with(wish, 4000).unwrap_err().reason, Reason::InvalidArgument, "{wish:?}");
        }
    }
}
