//! Which of the synced files are the sandbox's work. A rollback undoes those here too, and leaves the user's alone.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    plan::Step,
    tree::{Entry, Tree},
};

/// By path. One that the user was the last to change has no entry.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Origins(BTreeMap<String, Origin>);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Origin {
    /// The sandbox made it, and the user has never changed it.
    Made,
    /// It is the user's, and the sandbox changed or removed it.
    Changed,
}

impl Origins {
    /// Call this when a step has been carried out. `received` says whether its content came from the sandbox.
    pub fn record(&mut self, step: &Step, received: bool) {
        let origin = match self.0.remove(&step.path) {
            _ if !received => None,
            Some(Origin::Made) if step.want.is_none() => None,
            None if step.local.is_none() => Some(Origin::Made),
            known => known.or(Some(Origin::Changed)),
        };
        self.0.extend(origin.map(|origin| (step.path.clone(), origin)));
    }

    /// After a rollback, takes the user's work that the sandbox has lost out of `base`, so that it counts as new. The
    /// merge takes what else differs for the sandbox's changes.
    pub fn spare_local_work(&self, base: &mut Tree, local: &Tree, remote: &Tree) {
        base.retain(|path, entry| match (self.0.get(path), remote.get(path)) {
            (Some(Origin::Made), _) | (Some(Origin::Changed), Some(_)) => true,
            (None, Some(there)) => there.same_content(entry),
            // The merge reaches what the base has in a folder only through that folder.
            (_, None) => matches!(entry, Entry::Folder { .. }) && !local.contains_key(path),
        });
    }
}
