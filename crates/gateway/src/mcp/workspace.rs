//! The sandboxes that one MCP client may use: its own, and its forks. A model's words choose among these and no others.

use std::sync::Arc;

use parking_lot::Mutex;
use sandtree_client::{
    Client, CreateOptions, ErrorReason, Sandbox, SandboxFilter, SnapshotFilter, SnapshotOptions, proto,
};

use crate::failure::{Failure, Result, unless};

const LABEL: &str = "sandtree.mcp";

#[derive(Debug)]
pub enum Source {
    /// Made by the first tool that needs it.
    New(Box<CreateOptions>),
    /// A sandbox's id. It stays, and so do its checkpoints.
    Given(String),
}

#[derive(Debug)]
pub struct Workspace {
    pub(super) client: Client,
    source: Source,
    /// The label's value.
    key: String,
    /// Held while the first sandbox is being made.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// What this value has made. The forks of a given sandbox have no label of ours.
    made: Mutex<Vec<String>>,
}

impl Workspace {
    pub fn new(client: Client, source: Source) -> Self {
        Self::known_as(client, source, crate::new_id("stdio"), Arc::default())
    }

    pub(super) fn known_as(client: Client, source: Source, key: String, turn: Arc<tokio::sync::Mutex<()>>) -> Self {
        Self { client, source, key, turn, made: Mutex::default() }
    }

    /// Removes the sandboxes that it has made.
    pub async fn clear(&self) -> sandtree_client::Result<()> {
        // Not all that have the label: a sandbox that somebody made from a snapshot of ours inherits it.
        let mut made = self.made.lock().clone();
        if made.is_empty() && matches!(self.source, Source::New(_)) {
            // The client may have left before the first one's answer.
            made = self.ids().await?;
        }
        for id in made {
            match self.client.sandbox(id).delete().await {
                Err(error) if error.reason() != ErrorReason::SandboxNotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// The main one first.
    pub(super) async fn ids(&self) -> sandtree_client::Result<Vec<String>> {
        if let Source::Given(id) = &self.source {
            return Ok([id].into_iter().chain(&*self.made.lock()).cloned().collect());
        }
        let labelled = self.client.sandboxes(SandboxFilter::default().label(LABEL, &self.key)).await?;
        Ok(labelled.into_iter().map(|sandbox| sandbox.id).collect())
    }

    /// With no id, the main one.
    pub(super) async fn sandbox(&self, id: Option<&str>) -> Result<Sandbox> {
        let (_turn, id) = (self.turn.lock().await, id.filter(|id| !id.is_empty()));
        let found = self.ids().await?.into_iter().find(|own| id.is_none_or(|id| id == own));
        match (found, &self.source, id) {
            (Some(id), ..) => Ok(self.client.sandbox(id)),
            (None, Source::New(options), None) => {
                let sandbox = self.client.create(options.clone().label(LABEL, &self.key)).await?;
                self.made.lock().push(sandbox.id().into());
                Ok(sandbox)
            }
            _ => Err(Failure::not_found("that is none of your sandboxes; `tree` lists them")),
        }
    }

    pub(super) async fn fork(&self, sandbox: &Sandbox, count: u32) -> Result<Vec<String>> {
        let ids: Vec<_> = sandbox.fork(count).await?.iter().map(|fork| fork.id().to_owned()).collect();
        self.made.lock().extend(ids.clone());
        Ok(ids)
    }

    pub(super) async fn discard(&self, id: &str) -> Result<()> {
        if !self.ids().await?.iter().skip(1).any(|fork| fork == id) {
            return Err(Failure::not_found("that is none of your forks; `tree` lists them"));
        }
        unless(ErrorReason::SandboxNotFound, self.client.sandbox(id).delete().await)?;
        self.made.lock().retain(|fork| fork != id);
        Ok(())
    }

    /// It goes with a sandbox that we made, and stays with one that we didn't. A sandbox that is made from it is not ours.
    pub(super) fn checkpoint_options(&self, sandbox: &Sandbox) -> SnapshotOptions {
        match &self.source {
            Source::Given(id) if id == sandbox.id() => SnapshotOptions::default(),
            _ => SnapshotOptions::default().temporary().label(LABEL, ""),
        }
    }

    pub(super) async fn snapshots(&self) -> Result<Vec<proto::Snapshot>> {
        let mut all = Vec::new();
        for id in self.ids().await? {
            all.extend(self.client.snapshots(SnapshotFilter::default().sandbox(id)).await?);
        }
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
