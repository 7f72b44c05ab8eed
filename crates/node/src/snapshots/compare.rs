//! Opens two snapshots for a comparison.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use sandtree_common::{Error, Reason, Result, limits};
use sandtree_guest_client::{Link, diff::Ancestry};
use sandtree_store::{Snapshot, Store, Tenant};

use super::Inspectors;
use crate::{
    quota::{Deadline, Resource},
    visibility::SnapshotHandle,
};

const TIME_LIMIT: Duration = Duration::from_secs(600);

impl Inspectors {
    /// Runs `compare` on the links of both, their ancestry, and `folder` made absolute. Its last argument says whether
    /// both still have their processes.
    pub async fn compare<T>(
        self: &Arc<Self>,
        tenant: &Tenant,
        [from, to]: [SnapshotHandle; 2],
        folder: &str,
        compare: impl AsyncFnOnce([Arc<Link>; 2], Ancestry, &str, bool) -> Result<T>,
    ) -> Result<T> {
        let _turn = self.host.quotas.reserve(Some(tenant), Resource::Diffs, 1, &Deadline::after(limits::WAIT)).await?;
        let [one, other] = [&from, &to].map(|handle| handle.pin().snapshot().clone());
        let diverged = self.host.with_store(move |store| diverged(store, one, other)).await?;
        let (from, to) = tokio::try_join!(self.open(tenant, from), self.open(tenant, to))?;
        let ancestry = Ancestry { same_image: from.profile.image == to.profile.image, diverged };
        let folder = to.profile.defaults.resolve(folder)?;
        // A guest could otherwise keep its turn for ever, by answering a byte at a time.
        tokio::select! {
            result = compare([from.link.clone(), to.link.clone()], ancestry, &folder, !from.cold && !to.cold) => result,
            () = to.link.sleep(TIME_LIMIT) => {
                Err(Error::new(Reason::GuestUnresponsive, "the comparison took too long; compare a smaller folder"))
            }
        }
    }
}

/// When the last common ancestor that is still there was taken.
fn diverged(store: &Store, mut one: Snapshot, mut other: Snapshot) -> sandtree_store::Result<Option<SystemTime>> {
    while one.id != other.id {
        let younger = if one.seq > other.seq { &mut one } else { &mut other };
        let Some(parent) = younger.parent.take() else { return Ok(None) };
        *younger = match store.snapshot(&parent) {
            Err(sandtree_store::Error::NotFound { .. }) => return Ok(None),
            parent => parent?,
        };
    }
    Ok(Some(one.created))
}
