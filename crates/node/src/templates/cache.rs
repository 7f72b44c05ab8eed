//! Keeps the cached templates within their budget, by evicting those that have gone unused for longest.
//! The steps of Dockerfiles count towards the template that they started from, and go with it.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use sandtree_common::{Result, blocking};
use sandtree_proto::v1::{STEP_LABEL, STEP_PREFIX};
use sandtree_store::{Digest, Snapshot, SnapshotFilter, Store, Template, Tenant};
use tokio::sync::Notify;

use super::Templates;
use crate::{
    model::{self, SnapshotMeta, TemplateOptions},
    observe::Event,
};

/// A template that a build has just named is about to be asked for.
const RECENT: Duration = Duration::from_secs(30);
/// How often to look again while what is in use is over the budget.
const AGAIN: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct Cache {
    /// By revision. A template that this daemon has not used counts from its creation.
    used: Mutex<HashMap<u64, SystemTime>>,
    pub changed: Notify,
}

impl Cache {
    pub fn touch(&self, revision: u64) {
        self.used.lock().insert(revision, SystemTime::now());
    }
}

struct Entry {
    revision: u64,
    used: SystemTime,
    in_use: bool,
    parts: Vec<(Digest, u64)>,
    root_bytes: u64,
}

fn bytes(entries: &[Entry]) -> u64 {
    let parts: HashMap<_, _> = entries.iter().flat_map(|entry| entry.parts.iter().copied()).collect();
    parts.values().sum::<u64>() + entries.iter().map(|entry| entry.root_bytes).sum::<u64>()
}

/// The revisions to evict, and whether the rest then fit.
fn choose(mut entries: Vec<Entry>, budget: u64) -> (Vec<u64>, bool) {
    entries.sort_by_key(|entry| entry.used);
    let mut chosen = Vec::new();
    while bytes(&entries) > budget {
        let Some(oldest) = entries.iter().position(|entry| !entry.in_use) else { return (chosen, false) };
        chosen.push(entries.remove(oldest).revision);
    }
    (chosen, true)
}

/// The tenant's steps, by the name of the template that they started from.
fn steps(store: &Store, tenant: &Tenant) -> Result<HashMap<String, Vec<Snapshot>>> {
    let filter = SnapshotFilter { labels: [(STEP_LABEL.0.into(), STEP_LABEL.1.into())].into(), ..Default::default() };
    let (mut steps, mut after) = (HashMap::<_, Vec<_>>::new(), 0);
    loop {
        let page = store.snapshots(tenant, &filter, after, 500)?;
        let Some(last) = page.last() else { return Ok(steps) };
        after = last.seq;
        for step in
            page.into_iter().filter(|it| it.name.as_ref().is_some_and(|it| it.as_str().starts_with(STEP_PREFIX)))
        {
            let template = model::decode::<SnapshotMeta>(&step.meta)?.profile.template;
            steps.entry(template).or_default().push(Snapshot { meta: String::new(), ..step });
        }
    }
}

impl Templates {
    /// Never returns.
    pub async fn keep_cache(&self) {
        loop {
            let fits = self.trim_cache(self.host.config.image_cache_mib).await;
            match fits.inspect_err(|error| tracing::error!(%error, "could not evict images")) {
                Ok(true) => self.cache.changed.notified().await,
                _ => tokio::time::sleep(AGAIN).await,
            }
        }
    }

    /// Evicts down to this budget, as far as it can. Returns whether the rest fit.
    pub async fn trim_cache(&self, budget_mib: u64) -> Result<bool> {
        let sandboxes = self.sandboxes.all_unchecked();
        let in_use: HashSet<_> =
            sandboxes.iter().map(|it| (it.tenant.clone(), it.view().meta.profile.template.clone())).collect();
        let (used, host) = (self.cache.used.lock().clone(), self.host.clone());
        let trim = move || {
            let (store, mut entries, mut steps_of) = (&host.store, Vec::new(), HashMap::new());
            let mut all = store.templates_with_options()?;
            all.retain(|template| TemplateOptions::decode(&template.options).is_ok_and(|options| options.cached));
            let last_use = |template: &Template| used.get(&template.revision).copied().unwrap_or(template.created);
            all.sort_by_key(|template| template.tenant.to_string());
            for own in all.chunk_by(|one, next| one.tenant == next.tenant) {
                let mut all_steps = steps(store, &own[0].tenant)?;
                for template in own {
                    let steps = all_steps.remove(template.name.as_str()).unwrap_or_default();
                    // A build that finds all of its steps uses only the template that they led to.
                    let outcomes = own.iter().filter(|other| !steps.is_empty() && other.blobs == template.blobs);
                    let used = outcomes.map(last_use).fold(last_use(template), SystemTime::max);
                    let sizes = template.blobs.iter().map(|part| Ok((*part, store.blob_size(part)?)));
                    let step_bytes: u64 = steps.iter().map(|step| step.memory_bytes + step.disk_bytes).sum();
                    entries.push(Entry {
                        revision: template.revision,
                        used,
                        in_use: used.elapsed().is_ok_and(|since| since < RECENT)
                            || in_use.contains(&(template.tenant.clone(), template.name.to_string())),
                        parts: sizes.collect::<sandtree_store::Result<_>>()?,
                        root_bytes: store.template_root_bytes(template.revision)? + step_bytes,
                    });
                    steps_of.insert(template.revision, steps);
                }
            }
            let (chosen, fits) = choose(entries, budget_mib.saturating_mul(1 << 20));
            for revision in &chosen {
                // Newest first, so that no layer is rewritten for a step that is about to go.
                for step in steps_of[revision].iter().rev() {
                    store.delete_snapshot(&step.id)?;
                    host.observer.event(Event::deletion_of(step));
                }
                store.evict_template(*revision)?;
            }
            Result::<_>::Ok((chosen, fits))
        };
        let (evicted, fits) = blocking(trim).await?;
        if !evicted.is_empty() {
            tracing::info!(count = evicted.len(), "evicted cached templates");
            self.cache.used.lock().retain(|revision, _| !evicted.contains(revision));
            self.host.collect_soon();
        }
        Ok(fits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_unused_go_until_the_rest_fit_and_a_shared_part_counts_once() {
        let entries = || {
            let entry = |(revision, in_use): (u64, bool)| Entry {
                revision,
                used: SystemTime::UNIX_EPOCH + Duration::from_secs(revision),
                in_use,
                parts: vec![(Digest::of(b"base"), 100), (Digest::of(&revision.to_le_bytes()), 7)],
                root_bytes: 3,
            };
            [(3, false), (1, true), (4, false), (2, false)].map(entry).into()
        };
        assert_eq!(choose(entries(), 140), (vec![], true));
        assert_eq!(choose(entries(), 139), (vec![2], true));
        assert_eq!(choose(entries(), 110), (vec![2, 3, 4], true));
        assert_eq!(choose(entries(), 109), (vec![2, 3, 4], false));
    }
}
