//! CreateSandbox and ForkSandbox.

use std::{collections::BTreeMap, sync::Arc};

use sandtree_proto::v1::{self, create_sandbox_request::Source};
use sandtree_store::Pin;

use super::{Attempt, Call, policies, wire};
use crate::{
    admission::Patience,
    error::{Error, Result},
    limits,
    model::{self, Profile, SandboxMeta, SizeWish, SnapshotMeta},
    sandbox::{Order, Sandbox},
    sandboxes::{Brood, Maker},
    templates::Asker,
};

const DEFAULT_TEMPLATE: &str = "base";

impl Call {
    /// Makes the sandboxes, unless an earlier attempt has.
    pub(super) async fn hatch(
        &self,
        attempt: Attempt,
        brood: impl Future<Output = Result<Brood>>,
    ) -> Result<Vec<Arc<Sandbox>>> {
        match attempt {
            Attempt::Repeat(ids) => {
                model::decode::<Vec<String>>(&ids)?.iter().map(|id| self.sandboxes.get(id)).collect()
            }
            Attempt::First(request) => {
                let maker = Maker { tenant: &self.caller.tenant, patience: &self.caller.patience, request };
                self.sandboxes.create(brood.await?, maker).await
            }
        }
    }

    fn patience(&self, max_wait: Option<prost_types::Duration>) -> Result<Patience> {
        let Some(max_wait) = max_wait else { return Ok(self.caller.patience.clone()) };
        let wait = max_wait.try_into().ok().filter(|wait| *wait <= limits::WAIT);
        let wait = wait.ok_or_else(|| Error::invalid(format!("the wait must be 0 to {} s", limits::WAIT.as_secs())))?;
        Ok(self.caller.patience.at_most(wait))
    }

    async fn source(
        &self,
        source: Option<Source>,
        wish: SizeWish,
        cold: bool,
        asker: Asker<'_>,
    ) -> Result<(Pin, Profile)> {
        let name = match source {
            Some(Source::Snapshot(snapshot)) => return self.snapshot_source(&snapshot, wish, cold, asker).await,
            _ if cold => return Err(Error::invalid("a cold boot needs a snapshot")),
            Some(Source::Template(name)) if !name.is_empty() => name,
            _ => DEFAULT_TEMPLATE.into(),
        };
        self.note.target(&name);
        let root = async || self.templates.root(super::templates::existing_name(&name)?, wish, asker).await;
        let mut build = match root().await {
            Err(missing) => self.build_recipe(&name, missing)?,
            found => return found,
        };
        while build.next().await?.is_some() {}
        root().await
    }

    async fn snapshot_source(
        &self,
        snapshot: &str,
        wish: SizeWish,
        cold: bool,
        asker: Asker<'_>,
    ) -> Result<(Pin, Profile)> {
        let from = self.pin(snapshot).await?;
        let saved = model::decode::<SnapshotMeta>(&from.snapshot().meta)?.profile;
        let (vcpus, memory_mib, disk_mib) = saved.size.hardware();
        let profile = Profile { size: self.engine.resize(saved.size, wish)?, ..saved };
        if !cold && profile.size.hardware() != (vcpus, memory_mib, disk_mib) {
            let fixed = format!("{vcpus} vCPUs, {memory_mib} MiB of memory and a disk of {disk_mib} MiB");
            return Err(Error::invalid(format!(
                "a snapshot's size is fixed, except by a cold boot, and {} has {fixed}",
                from.id()
            )));
        }
        if profile.size.disk_mib < disk_mib {
            return Err(Error::invalid(format!("a disk can only grow, and that of {} has {disk_mib} MiB", from.id())));
        }
        Ok((if cold { self.templates.boot_cold(from, profile.clone(), asker).await? } else { from }, profile))
    }

    pub(super) async fn brood_for(&self, request: v1::CreateSandboxRequest) -> Result<Brood> {
        let network = self.network_policy(request.network.unwrap_or_default(), &Default::default())?;
        let lifecycle = policies::lifecycle(request.lifecycle.unwrap_or_default())?;
        let checkpoints = policies::checkpoints(request.checkpoints.unwrap_or_default())?;
        let caps = policies::caps(request.limits.unwrap_or_default())?;
        limits::check_env(&request.env, limits::DEFAULT_ENV_BYTES)?;
        limits::check_labels(&request.labels)?;
        let (tenant, patience) = (&self.caller.tenant, &self.patience(request.max_wait)?);

        let wish = wire::size_wish(request.size);
        let (from, mut profile) = self.source(request.source, wish, request.cold, Asker { tenant, patience }).await?;
        profile.defaults.env.extend(request.env);
        let labels = limits::merged(&from.snapshot().labels, request.labels);
        profile.defaults.check()?;
        limits::check_labels(&labels)?;
        let room = self.sandboxes.find_room(tenant, 1, profile.size, patience).await?;
        let meta = SandboxMeta { lifecycle, checkpoints, network, caps, ..SandboxMeta::new(profile, labels) };
        Ok(Brood { from, meta, room })
    }

    pub(super) async fn brood_of(
        &self,
        parent: &Sandbox,
        count: u32,
        max_wait: Option<prost_types::Duration>,
        labels: BTreeMap<String, String>,
    ) -> Result<Brood> {
        if count > limits::FORKS {
            return Err(Error::invalid(format!("{count} forks were asked for, and the most is {}", limits::FORKS)));
        }
        let labels = limits::merged(&parent.view().meta.labels, labels);
        limits::check_labels(&labels)?;
        // Before the snapshot, so that a fork that waits holds up neither its parent nor collection.
        let (size, patience) = (parent.view().meta.profile.size, self.patience(max_wait)?);
        let room = self.sandboxes.find_room(&self.caller.tenant, count.max(1) as usize, size, &patience).await?;
        let point = parent.order(Order::ForkPoint).await?;
        Ok(Brood { from: point.head, meta: SandboxMeta { labels, ..point.view.meta.for_fork() }, room })
    }
}
