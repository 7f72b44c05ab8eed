//! Taking, describing, comparing, moving and deleting snapshots.

use std::{
    io::{Read, Write},
    time::Duration,
};

use bytes::Bytes;
use sandtree_backend::Verification;
use sandtree_common::{Error, Result, bail, blocking, detached, limits, redact};
use sandtree_guest_client::diff::{self, Diff};
use sandtree_proto::v1;
use sandtree_store::{Snapshot, SnapshotFilter};
use tokio::task::JoinHandle;

use super::{
    RequestContext, SandboxHandle,
    context::{Attempt, snapshot_ref},
};
use crate::{
    model::{self, SnapshotKind, SnapshotMeta},
    observe::{Event, EventKind},
    quota::Resource,
    sandbox::{Reply, Request, SnapshotOptions},
    snapshots::{ImportRequest, export},
    visibility::{SnapshotHandle, Visibility},
};

/// A snapshot as its caller may see it.
#[derive(Debug)]
pub struct SnapshotInfo {
    /// Its `parent` is one that the caller sees.
    pub snapshot: Snapshot,
    pub meta: SnapshotMeta,
    /// How many of its commands its parent has too.
    pub commands_before: u64,
    /// Why its memory can't be restored here, if so.
    pub cold_only: Option<Error>,
}

#[derive(Debug, Default)]
pub struct SnapshotQuery {
    pub filter: SnapshotFilter,
    /// The start of one.
    pub git_commit: String,
    /// A snapshot's `seq`.
    pub after: u64,
    pub limit: usize,
}

impl RequestContext {
    /// Blocks.
    fn describe_snapshot(&self, snapshot: Snapshot) -> Result<SnapshotInfo> {
        let (store, visibility) = (&self.host.store, Visibility::of(&self.caller));
        let meta: SnapshotMeta = model::decode(&snapshot.meta)?;
        // The parent may have been collected just now.
        let parent = snapshot.parent.as_ref().and_then(|parent| store.snapshot(parent).ok());
        let parent = parent.map(|parent| model::decode::<SnapshotMeta>(&parent.meta)).transpose()?;
        let before = parent.and_then(|parent| meta.history.shared_with(&parent.history)).unwrap_or(0);
        // Another sandbox's commands pass to this snapshot when that sandbox's own snapshots go.
        let commands_before = if self.caller.sandbox.is_some() { before.max(meta.history.inherited) } else { before };
        let snapshot = Snapshot { parent: visibility.parent(store, &snapshot)?, ..snapshot };
        Ok(SnapshotInfo { snapshot, commands_before, cold_only: self.host.runtime_for(&meta).err(), meta })
    }

    /// Runs `work` off the async threads.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        blocking(move || work(&this)).await
    }

    /// Blocks.
    fn find_snapshot(&self, name: &str) -> Result<Snapshot> {
        self.audit.target(name);
        Visibility::of(&self.caller).find(&self.host.store, &snapshot_ref(name)?)
    }

    pub async fn get_snapshot(&self, name: &str) -> Result<SnapshotInfo> {
        let name = name.to_owned();
        self.blocking(move |this| this.describe_snapshot(this.find_snapshot(&name)?)).await
    }

    async fn take_snapshot(
        &self,
        handle: &SandboxHandle,
        options: SnapshotOptions,
    ) -> Result<(SnapshotInfo, Option<Verification>)> {
        let Reply { head, verification, .. } =
            handle.sandbox.request_within(Request::Snapshot(options), &self.deadline).await?;
        self.audit.target(head.id().as_str());
        Ok((self.blocking(move |this| this.describe_snapshot(head.snapshot().clone())).await?, verification))
    }

    pub async fn create_snapshot(&self, request_id: &str, id: &str, options: SnapshotOptions) -> Result<SnapshotInfo> {
        let handle = self.using(id)?;
        // The tenant's builds would take it for one of their steps.
        if self.caller.sandbox.is_some()
            && options.name.as_ref().is_some_and(|name| name.as_str().starts_with(v1::STEP_PREFIX))
        {
            bail!(PermissionDenied, "a token for one sandbox can't give a name that starts with {}", v1::STEP_PREFIX);
        }
        self.once(format!("snapshot/{}", handle.id()), request_id, move |this, attempt| async move {
            match attempt {
                Attempt::Repeat(id) => this.get_snapshot(&id).await,
                Attempt::First(key) => Ok(this.take_snapshot(&handle, SnapshotOptions { key, ..options }).await?.0),
            }
        })
        .await
    }

    /// Takes a snapshot, and compares what was stored with all of the guest's memory.
    pub async fn verify_snapshot(&self, sandbox: &str) -> Result<(SnapshotInfo, Verification)> {
        let options = SnapshotOptions { verify: true, ..SnapshotOptions::new(SnapshotKind::Requested) };
        let (info, verification) = self.take_snapshot(&self.using(sandbox)?, options).await?;
        Ok((info, verification.ok_or_else(|| Error::internal("the snapshot was not verified"))?))
    }

    pub async fn list_snapshots(&self, query: SnapshotQuery) -> Result<Vec<SnapshotInfo>> {
        let SnapshotQuery { mut filter, git_commit, mut after, limit } = query;
        limits::check_labels(&filter.labels)?;
        if let Some(only) = &self.caller.sandbox
            && filter.sandbox.get_or_insert_with(|| only.clone()) != only
        {
            return Ok(Vec::new());
        }
        let has_commit = move |snapshot: &Snapshot| {
            let is_it = |meta: SnapshotMeta| meta.git_commit.starts_with(&git_commit);
            git_commit.is_empty() || model::decode(&snapshot.meta).is_ok_and(is_it)
        };
        self.blocking(move |this| {
            let mut found = Vec::new();
            while found.len() < limit {
                let batch = this.host.store.snapshots(&this.caller.tenant, &filter, after, limit)?;
                let Some(last) = batch.last() else { break };
                after = last.seq;
                found.extend(batch.into_iter().filter(&has_commit));
            }
            found.into_iter().take(limit).map(|snapshot| this.describe_snapshot(snapshot)).collect()
        })
        .await
    }

    pub async fn delete_snapshot(self, name: String) -> Result<()> {
        let delete = move |this: &Self| {
            let (found, store) = (this.find_snapshot(&name)?, &this.host.store);
            if !this.caller.is_admin() && (found.tenant != this.caller.tenant || store.has_readers(&found.id)?) {
                bail!(PermissionDenied, "{} is a shared template's root, which only an admin can delete", found.id);
            }
            store.delete_snapshot(&found.id)?;
            this.host.observer.event(Event::deletion_of(&found));
            Ok(found)
        };
        detached(async move {
            let (Snapshot { id, tenant, sandbox, .. }, node) = (self.blocking(delete).await?, self.node.clone());
            // A template's root may be kept in any tenant, and its pool holds it too.
            let holders = if sandbox.is_some() { node.sandboxes.of(&tenant) } else { node.sandboxes.all_unchecked() };
            if sandbox.is_none() {
                tokio::spawn(async move { node.templates.fit_pools().await });
            }
            for sandbox in holders.into_iter().filter(|sandbox| sandbox.view().meta.kept().contains(&id)) {
                // If this fails, the space comes back when the sandbox goes.
                let _ = sandbox.request(Request::Release(id.clone())).await;
            }
            self.host.collect_soon();
            Ok(())
        })
        .await
    }

    /// Gives the task that writes the export to `out`.
    pub async fn export_snapshot(&self, id: &str, out: impl Write + Send + 'static) -> Result<JoinHandle<Result<()>>> {
        let (snapshot, turn) = (self.snapshot(id).await?, self.take_turn(Resource::Transfers, Duration::ZERO).await?);
        let this = self.clone();
        Ok(tokio::task::spawn_blocking(move || export::export(&this.host, &snapshot, out).inspect(|()| drop(turn))))
    }

    pub async fn import_snapshot(
        &self,
        source: impl Read + Send + 'static,
        mut request: ImportRequest,
    ) -> Result<SnapshotInfo> {
        self.check_may_supply("import a snapshot")?;
        let tenant = &self.caller.tenant;
        let (room_bytes, turn) =
            (self.host.check_storage(tenant).await?, self.take_turn(Resource::Transfers, Duration::ZERO).await?);
        // A backend trusts the state that it restores, and only an admin may vouch for that.
        request.files_only |= !self.caller.is_admin();
        let read = move |this: &Self| {
            Ok((export::read(&this.host, source, this.caller.tenant.clone(), request, room_bytes)?, turn))
        };
        let (import, turn) = self.blocking(read).await?;
        let bytes = self.host.quotas.charge(tenant, Resource::DiskBytes, import.bytes());
        let within_quota = self.host.check_storage(tenant).await;
        // Dropping an import removes files, so that happens off the async threads too.
        self.blocking(move |this| {
            let _reserved = (turn, bytes);
            let snapshot = within_quota.and_then(|_| Ok(import.commit()?.0))?;
            this.audit.target(snapshot.id.as_str());
            let event = Event::new(EventKind::SnapshotCreated, snapshot.tenant.as_str(), "");
            this.host.observer.event(event.target(snapshot.id.as_str()));
            this.describe_snapshot(snapshot)
        })
        .await
    }

    async fn both(&self, from: &str, to: &str, folder: &str) -> Result<[SnapshotHandle; 2]> {
        limits::check_text("the path", folder, limits::PATH_BYTES)?;
        self.audit.detail(format!("from {from} {folder}").trim_end());
        Ok([self.snapshot(from).await?, self.snapshot(to).await?])
    }

    /// With no `folder`, compares all files and the processes.
    pub async fn diff(&self, from: &str, to: &str, folder: &str) -> Result<Diff> {
        let (both, is_whole) = (self.both(from, to, folder).await?, folder.is_empty());
        let compare = async |links, ancestry, folder: &str, has_processes| {
            diff::compare(links, ancestry, folder, is_whole && has_processes).await
        };
        let folder = if is_whole { "/" } else { folder };
        let mut found = self.node.inspectors.compare(&self.caller.tenant, both, folder, compare).await?;
        if self.is_viewer() {
            found.processes.iter_mut().for_each(|process| process.argv = redact::arguments(&process.argv));
        }
        Ok(found)
    }

    pub async fn patch(&self, from: &str, to: &str, folder: &str, track_all: bool) -> Result<Vec<Bytes>> {
        let compare =
            async |links, ancestry, folder: &str, _| diff::make_patch(links, ancestry, folder, track_all).await;
        self.node.inspectors.compare(&self.caller.tenant, self.both(from, to, folder).await?, folder, compare).await
    }
}
