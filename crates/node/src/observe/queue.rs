//! Entries that wait for the writer. Each source has a share of a batch, so that a flood leaves out only its own
//! entries, and those are counted.

use std::{collections::HashMap, time::SystemTime};

use sandtree_proto::v1::{AuditEntry, AuditKind, AuditOutcome};

/// In one batch: calls with no valid token, one sandbox's connections or its other entries, and one tenant's.
pub const ANONYMOUS: usize = 100;
pub const PER_SANDBOX: usize = 2500;
pub const PER_TENANT: usize = 10_000;
/// Past this many in all, every tenant has the anonymous share.
pub const IN_ALL: usize = 50_000;

const FLOOD: &str = "too many at once";

/// Guests make connections, so those are kept apart from what the API does, which a guest then can't crowd out.
pub fn is_from_guest(entry: &AuditEntry) -> bool {
    entry.kind() == AuditKind::Connection
}

#[derive(Default)]
struct Counts {
    entries: usize,
    by_sandbox: HashMap<String, usize>,
}

#[derive(Default)]
pub struct Queue {
    entries: Vec<AuditEntry>,
    counts: HashMap<String, [Counts; 2]>,
    /// By tenant, sandbox and cause.
    gaps: HashMap<(String, String, String), u64>,
    pub stopping: bool,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.gaps.is_empty()
    }

    /// Says whether there was room.
    pub fn push(&mut self, mut entry: AuditEntry) -> bool {
        let share = &mut self.counts.entry(entry.tenant.clone()).or_default()[usize::from(is_from_guest(&entry))];
        let most = if entry.tenant.is_empty() || self.entries.len() >= IN_ALL { ANONYMOUS } else { PER_TENANT };
        let of_sandbox = share.by_sandbox.get(&entry.sandbox_id).copied();
        if share.entries >= most || of_sandbox >= Some(PER_SANDBOX) {
            // Callers choose the ids, so a gap names only one that has been counted.
            let sandbox = if of_sandbox.is_some() { entry.sandbox_id } else { String::new() };
            *self.gaps.entry((entry.tenant, sandbox, FLOOD.into())).or_default() += 1;
            return false;
        }
        share.entries += 1;
        *share.by_sandbox.entry(entry.sandbox_id.clone()).or_default() += 1;
        entry.time = Some(SystemTime::now().into());
        self.entries.push(entry);
        true
    }

    /// Counts a batch that could not be written, for the next one to tell of. Returns how many are newly lost.
    pub fn lost(&mut self, batch: Vec<AuditEntry>) -> u64 {
        let mut lost = 0;
        for entry in batch {
            let (cause, count) = match entry.kind() {
                AuditKind::Gap => (entry.result, entry.left_out),
                _ => {
                    lost += 1;
                    ("the log could not be written".into(), 1)
                }
            };
            *self.gaps.entry((entry.tenant, String::new(), cause)).or_default() += count;
        }
        lost
    }

    pub fn take(&mut self) -> Vec<AuditEntry> {
        self.counts.clear();
        let mut batch = std::mem::take(&mut self.entries);
        batch.extend(self.gaps.drain().map(|((tenant, sandbox_id, result), left_out)| AuditEntry {
            time: Some(SystemTime::now().into()),
            kind: AuditKind::Gap.into(),
            outcome: AuditOutcome::Failed.into(),
            tenant,
            sandbox_id,
            result,
            left_out,
            ..AuditEntry::default()
        }));
        batch
    }
}
