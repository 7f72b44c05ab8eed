//! The sandboxes that one MCP client may use: its own, and its forks. A model's words choose among these and no others.
//!
//! Labels in the daemon say which they are, so they outlast the client and this process.

use std::sync::Arc;

use sandtree_client::{
    Client, CreateOptions, ErrorReason, ExpiryAction, ForkOptions, Sandbox, SandboxFilter, SnapshotFilter,
    SnapshotOptions, describe_recovery, proto,
};

use crate::{
    failure::{Failure, Result, unless},
    limits,
};

/// On sandboxes: the workspace's key.
const LABEL: &str = "sandtree.mcp";
/// On checkpoints: the workspace's key.
const CHECKPOINT_LABEL: &str = "sandtree.mcp.checkpoint";
/// On checkpoints: the sandbox that took it. The snapshots of a sandbox that somebody creates from a checkpoint
/// inherit its labels, and this tells them apart.
const TAKEN_BY_LABEL: &str = "sandtree.mcp.taken-by";

#[derive(Clone, Debug)]
pub struct Workspace {
    pub(super) client: Client,
    main: Main,
    key: String,
    /// Held while the main sandbox is being found or created.
    pub(super) creation_lock: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone, Debug)]
enum Main {
    /// The oldest sandbox with the key. If there is none, the first tool that needs one creates it.
    Own(Box<CreateOptions>),
    /// A sandbox's id.
    Given(String),
}

impl Workspace {
    /// Has a sandbox of its own, which is the same for everybody in the tenant who has this `key`.
    pub fn own(client: Client, key: String, options: CreateOptions) -> Self {
        let options = options.idle_time(limits::SESSION_IDLE, ExpiryAction::Pause).label(LABEL, &key);
        Self { client, main: Main::Own(options.into()), key, creation_lock: Arc::default() }
    }

    /// Works in a sandbox that exists.
    pub fn given(client: Client, id: String) -> Self {
        Self { client, key: format!("in-{id}"), main: Main::Given(id), creation_lock: Arc::default() }
    }

    /// The main one first.
    pub(super) async fn ids(&self) -> Result<Vec<String>> {
        let labelled = self.client.sandboxes(SandboxFilter::default().label(LABEL, &self.key)).await?;
        let mut ids: Vec<_> = labelled.into_iter().map(|sandbox| sandbox.id).collect();
        if let Main::Given(id) = &self.main {
            ids.insert(0, id.clone());
        }
        Ok(ids)
    }

    /// With no id, the main one.
    pub(super) async fn sandbox(&self, id: Option<&str>) -> Result<Sandbox> {
        let id = id.filter(|id| !id.is_empty());
        if let (Main::Given(main), None) = (&self.main, id) {
            return Ok(self.client.sandbox(main));
        }
        let _guard = self.creation_lock.lock().await;
        let found = self.ids().await?.into_iter().find(|own| id.is_none_or(|id| id == own));
        match (found, &self.main, id) {
            (Some(id), ..) => Ok(self.client.sandbox(id)),
            (None, Main::Own(options), None) => Ok(self.client.create((**options).clone()).await?),
            _ => Err(Failure::not_found("that is none of your sandboxes; `tree` lists them")),
        }
    }

    /// A model has no tool to resume a sandbox with. Gives what became of each one that had crashed.
    pub(super) async fn recover(&self) -> Result<Vec<String>> {
        let mut reports = Vec::new();
        for id in self.ids().await? {
            let sandbox = self.client.sandbox(&id);
            if sandbox.info().await?.crash.is_some() {
                match sandbox.resume().await {
                    Ok(info) => reports.extend(info.crash.map(|crash| format!("{id} {}.", describe_recovery(&crash)))),
                    Err(error) => reports.push(format!("{error}. Roll it back to a checkpoint.")),
                }
            }
        }
        Ok(reports)
    }

    /// Forks that nobody discards must not run for ever, so they get an idle time if they inherit none.
    pub(super) async fn fork(&self, sandbox: &Sandbox, count: u32) -> Result<Vec<String>> {
        let mut lifecycle = sandbox.info().await?.lifecycle.unwrap_or_default();
        let forks = sandbox.fork_with(count, ForkOptions::default().label(LABEL, &self.key)).await?;
        if lifecycle.idle_time.is_none_or(|time| time == Default::default()) {
            lifecycle.idle_time = limits::SESSION_IDLE.try_into().ok();
            lifecycle.set_after_idle_time(ExpiryAction::Pause);
            futures::future::try_join_all(forks.iter().map(|fork| fork.set_lifecycle(lifecycle))).await?;
        }
        Ok(forks.iter().map(|fork| fork.id().to_owned()).collect())
    }

    pub(super) async fn discard(&self, id: &str) -> Result<()> {
        if !self.ids().await?.iter().skip(1).any(|fork| fork == id) {
            return Err(Failure::not_found("that is none of your forks; `tree` lists them"));
        }
        unless(ErrorReason::SandboxNotFound, self.client.sandbox(id).delete().await).map(drop)
    }

    /// A checkpoint outlasts the sandbox that took it. A sandbox that somebody creates from it is not ours.
    pub(super) fn checkpoint_options(&self, sandbox: &Sandbox) -> SnapshotOptions {
        let options = SnapshotOptions::default().label(LABEL, "");
        options.label(CHECKPOINT_LABEL, &self.key).label(TAKEN_BY_LABEL, sandbox.id())
    }

    /// All that its sandboxes took, and the checkpoints of those that are gone. The oldest is first.
    pub(super) async fn snapshots(&self) -> Result<Vec<proto::Snapshot>> {
        let ids = self.ids().await?;
        let mut all = self.client.snapshots(SnapshotFilter::default().label(CHECKPOINT_LABEL, &self.key)).await?;
        all.retain(|it| it.labels.get(TAKEN_BY_LABEL) == Some(&it.sandbox_id) && !ids.contains(&it.sandbox_id));
        for id in ids {
            all.extend(self.client.snapshots(SnapshotFilter::default().sandbox(id)).await?);
        }
        all.sort_by_key(|snapshot| snapshot.create_time.map(|time| (time.seconds, time.nanos)));
        Ok(all)
    }

    /// Other sandboxes of a template share its tree, and their snapshots are not ours to open.
    pub(super) async fn own_snapshot(&self, snapshot: &str) -> Result<String> {
        let found = self
            .snapshots()
            .await?
            .into_iter()
            .find(|own| own.id == snapshot || !snapshot.is_empty() && own.name == snapshot);
        Ok(found.ok_or_else(|| Failure::not_found("that is none of your checkpoints; `tree` lists them"))?.id)
    }
}
