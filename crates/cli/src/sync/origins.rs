//! Which of the synced files are the sandbox's work. A rollback undoes those here too, and leaves the user's alone.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    listing::Item,
    plan::Step,
    scan::Scan,
    tree::{Entry, Tree},
};

/// Both maps are by path.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Origins {
    /// A path that the user was the last to change has no entry.
    last: BTreeMap<String, Origin>,
    /// The time of the sandbox's version that the user's last edit replaced. No version up to then has that edit.
    edited_after: BTreeMap<String, (i64, i64)>,
}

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
    pub fn record(&mut self, step: &Step, received: bool, scan: &Scan) {
        if step.want.is_none() {
            self.edited_after.remove(&step.path);
        } else if !received && let Some(replaced) = time_in_sandbox(scan, &step.path) {
            let time = self.edited_after.entry(step.path.clone()).or_insert(replaced);
            *time = replaced.max(*time);
        }
        let origin = match self.last.remove(&step.path) {
            _ if !received => None,
            Some(Origin::Made) if step.want.is_none() => None,
            None if step.local.is_none() => Some(Origin::Made),
            known => known.or(Some(Origin::Changed)),
        };
        self.last.extend(origin.map(|origin| (step.path.clone(), origin)));
    }

    /// After a rollback, takes the user's work that the sandbox has lost out of `base`, so that it counts as new. The
    /// merge takes what else differs for the sandbox's changes.
    pub fn protect_local_edits(&self, base: &mut Tree, scan: &Scan) {
        base.retain(|path, entry| match (self.last.get(path), scan.remote.tree.get(path)) {
            (Some(Origin::Made), _) => true,
            (Some(Origin::Changed), Some(_)) if !self.lacks_last_edit(scan, path) => true,
            (_, Some(there)) => there.same_content(entry),
            // The merge reaches what the base has in a folder only through that folder.
            (_, None) => matches!(entry, Entry::Folder { .. }) && !scan.local.tree.contains_key(path),
        });
    }

    fn lacks_last_edit(&self, scan: &Scan, path: &str) -> bool {
        self.edited_after.get(path).zip(time_in_sandbox(scan, path)).is_some_and(|(edit, time)| time <= *edit)
    }
}

/// When the sandbox's file last changed, by the sandbox's clock.
fn time_in_sandbox(scan: &Scan, path: &str) -> Option<(i64, i64)> {
    let Item::File { stamp, .. } = scan.remote.items.get(path)? else { return None };
    // The guest agent in an old snapshot gives only the modification time.
    Some(if stamp.changed == (0, 0) { stamp.modified } else { stamp.changed })
}
