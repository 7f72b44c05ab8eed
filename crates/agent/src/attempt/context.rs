//! What a job lends to its attempts.

use std::path::Path;

use anyhow::Result;

use crate::{
    budget::BudgetTracker,
    check::Checker,
    journal::Journal,
    model::{Conversation, Models, Reply, Spent},
    quota::TenantQuota,
    sandboxes::{self, Sandboxes},
    spec::Spec,
    store::{Field, Store},
    workspace::Workspace,
};

pub struct JobContext<'a> {
    pub spec: &'a Spec,
    pub workspace: &'a Workspace,
    /// Where patches are saved.
    pub folder: &'a Path,
    pub models: &'a Models,
    pub budget: &'a BudgetTracker,
    /// Who is charged for the models. None for a job on its user's own.
    pub tenant: Option<&'a str>,
    pub store: &'a Store,
    pub journal: &'a Journal,
    pub sandboxes: &'a Sandboxes,
}

impl JobContext<'_> {
    pub fn checker(&self) -> Checker<'_> {
        Checker { spec: self.spec, roles: &self.models.roles, sandboxes: self.sandboxes, workspace: self.workspace }
    }

    /// Takes one step of the budget, and charges the tokens to the job and to its tenant.
    pub async fn ask_model(&self, role: &str, conversation: &Conversation) -> Result<Reply> {
        self.budget.require_tokens()?;
        // First, so that an outage of the daemon costs no step.
        let quota = match self.tenant {
            Some(tenant) => Some(TenantQuota::current(&self.sandboxes.client, self.store, tenant).await?),
            None => None,
        };
        self.budget.take_step()?;
        let max_tokens = self.spec.budgets.prompt_tokens;
        let charge = match &quota {
            Some(quota) => Some(quota.charge(self.models.prompt_tokens(role, conversation, max_tokens)? as u64).await?),
            None => None,
        };
        let asked = self.journal.with_notes(|notes| async move {
            let (note, mut spent) = (|note| drop(notes.send(note)), Spent::default());
            (self.models.ask(role, conversation, max_tokens, &note, &mut spent).await, spent)
        });
        let (reply, spent) = asked.await?;
        self.budget.add_tokens(spent);
        if let Some(charge) = charge.filter(|_| spent.tokens() > 0) {
            charge.settle(spent.tokens()).await?;
        }
        self.journal.set(Field::Spent(self.budget.spent())).await?;
        reply
    }

    /// The patch from the project as it was given to an attempt's latest step, or why there is none. Against a later
    /// snapshot, the daemon couldn't tell the project's own files from those that were built.
    pub async fn patch_of(&self, attempt: usize) -> Result<Result<Vec<u8>, String>> {
        let head = self.journal.head_snapshot(attempt);
        match self.sandboxes.patch_between(&self.workspace.original_snapshot, &head).await {
            Err(error) if sandboxes::is_guest_fault(&error) => Ok(Err(error.to_string())),
            patch => Ok(Ok(patch?)),
        }
    }

    /// Keeps those that an attempt can start from or go back to, and those at which the best attempts ended.
    pub async fn delete_unused_snapshots(&self) -> Result<()> {
        let unused = {
            let tree = self.journal.tree();
            let best: Vec<_> = tree.shortlist().into_iter().map(|attempt| tree.attempts[attempt].head).collect();
            tree.unreachable_snapshots(&self.spec.strategy.with_width(self.spec.width).possible_starts(&tree), &best)
        };
        for snapshot in unused {
            self.sandboxes.delete_snapshot(&snapshot).await?;
        }
        Ok(())
    }
}
