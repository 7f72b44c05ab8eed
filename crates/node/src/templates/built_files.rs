//! Separates a build's files from its last snapshot.
//!
//! That snapshot's memory and the free parts of its disk hold whatever the steps deleted, and its parents hold the
//! earlier steps. So a template starts from a copy of the files on a new disk, which has no memory and no parent.

use std::{fs::File, time::Duration};

use sandtree_backend::BootDisk;
use sandtree_common::{Error, Result, blocking};
use sandtree_guest_client::{FileCall, unexpected, wire::file_work};
use sandtree_proto::v1::STEP_LABEL;
use sandtree_store::{Labels, Pin, SnapshotFilter, Store, Tenant};

use super::{Requester, Templates};
use crate::{
    guest::{Origin, Scratch},
    model::{self, SnapshotKind, SnapshotMeta},
};

/// Has the id of the build's snapshot, so that a build which is found in the cache finds its copy too.
const SOURCE_LABEL: &str = "sandtree.files-of";
const COPY_LIMIT: Duration = Duration::from_secs(1800);

impl Templates {
    /// For a build's snapshot, the copy of its files, which `owner` owns. Any other snapshot is returned as it is.
    pub(super) async fn copy_of_files(&self, snapshot: Pin, owner: &Tenant, requester: Requester<'_>) -> Result<Pin> {
        if !snapshot.snapshot().labels.contains_key(STEP_LABEL.0) {
            return Ok(snapshot);
        }
        let labels = Labels::from([(SOURCE_LABEL.into(), snapshot.id().to_string())]);
        let _copying = self.booting.lock(snapshot.id().as_str()).await;
        let (tenant, filter) = (owner.clone(), SnapshotFilter { labels: labels.clone(), ..Default::default() });
        let find = move |store: &Store| {
            // A sandbox inherits the label, but can take no snapshot of this kind.
            let is_copy =
                |meta: &str| model::decode::<SnapshotMeta>(meta).is_ok_and(|it| it.kind == SnapshotKind::Template);
            let labelled = store.snapshots(&tenant, &filter, 0, 100)?;
            // One that no template holds may be collected at any moment.
            Ok::<_, Error>(labelled.iter().filter(|it| is_copy(&it.meta)).find_map(|copy| store.pin(&copy.id).ok()))
        };
        if let Some(copy) = self.host.with_store(find).await? {
            return Ok(copy);
        }
        let copied = self.copy_files(&snapshot, owner.clone(), labels, requester).await;
        copied.map_err(|error| error.context("the build's files could not be copied to the template's disk"))
    }

    async fn copy_files(&self, build: &Pin, owner: Tenant, labels: Labels, requester: Requester<'_>) -> Result<Pin> {
        let profile = SnapshotMeta::of(build)?.profile;
        let meta = model::encode(&SnapshotMeta::new(SnapshotKind::Template, profile.clone(), None))?;
        let image = profile.image.clone();
        let (source, reserve) = (build.clone(), self.host.reserve_bytes());
        self.host.with_store(move |store| store.check_space(reserve + source.disk_data_bytes()?)).await?;

        let (backend, source) = (self.host.backend.clone(), build.clone());
        let commit = async |disk: File| {
            let mut draft = self.host.begin_snapshot().await?;
            blocking(move || draft.clone_disk(&disk).and_then(|()| draft.commit_files(owner, labels, image, meta)))
                .await
        };
        if let Some(disk) = blocking(move || backend.copy_files(&source)).await? {
            return commit(disk).await;
        }
        let finish = async |scratch: &mut Scratch| {
            let (link, work) = (scratch.commands.link.clone(), file_work::Kind::CopyDisk(Default::default()));
            let mut call = FileCall::start(link.clone(), "0".into(), "/".into(), work);
            if scratch.while_running(link.within(COPY_LIMIT, call.read_when_ready())).await?.is_some() {
                return Err(unexpected());
            }
            commit(scratch.guest.instance.open_second_disk()?).await
        };
        self.boot_to_snapshot(profile, Origin::Boot(BootDisk::SnapshotAndEmpty(build)), requester, finish).await
    }
}
