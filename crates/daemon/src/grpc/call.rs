//! One caller's view of the daemon. Handlers reach sandboxes and snapshots only through it, and what the caller may
//! not see is not found, in the same words as what doesn't exist.

use std::{ops::Deref, sync::Arc};

use sandtree_store::{Pin, Snapshot, Store};
use tonic::Request;

use super::{Api, wire};
use crate::{
    access::{Caller, Role},
    error::{Error, Reason, Result, detached},
    ops::CallNote,
    sandbox::{InUse, Sandbox},
    sandboxes::no_sandbox,
};

#[derive(Clone)]
pub(super) struct Call {
    api: Api,
    pub caller: Caller,
    /// For the audit log.
    pub note: CallNote,
}

/// Whether a call with a request id has been made before.
pub(super) enum Attempt {
    /// The work must record its result under this key, in the transaction that commits it.
    First(Option<String>),
    Repeat(String),
}

impl Api {
    /// The first step of every handler.
    pub(super) fn call<T>(&self, request: Request<T>) -> Result<(Call, T)> {
        let (_, mut extensions, message) = request.into_parts();
        let caller = extensions.remove::<Caller>();
        let caller = caller.ok_or_else(|| Error::new(Reason::Unauthenticated, "the call has not passed the gate"))?;
        Ok((Call { api: self.clone(), caller, note: extensions.remove().unwrap_or_default() }, message))
    }
}

impl Deref for Call {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Call {
    fn sees(&self, sandbox: &Sandbox) -> bool {
        sandbox.tenant == self.caller.tenant && self.caller.sandbox.as_ref().is_none_or(|only| *only == sandbox.id)
    }

    pub fn sandbox(&self, id: &str) -> Result<Arc<Sandbox>> {
        // What a one-sandbox token tries elsewhere stays in its own sandbox's log.
        match self.caller.sandbox.as_ref().is_none_or(|only| only.as_str() == id) {
            true => self.note.sandbox(id),
            false => self.note.target(id),
        }
        self.sandboxes.get(id).ok().filter(|sandbox| self.sees(sandbox)).ok_or_else(|| no_sandbox(id))
    }

    /// For a call that counts as use of the sandbox, and may wake it. A viewer's does neither.
    pub fn using(&self, id: &str) -> Result<InUse> {
        self.sandbox(id).map(if self.caller.role == Role::Viewer { InUse::passive } else { InUse::new })
    }

    pub fn visible_sandboxes(&self) -> Vec<Arc<Sandbox>> {
        self.sandboxes.of(&self.caller.tenant).into_iter().filter(|sandbox| self.sees(sandbox)).collect()
    }

    /// Runs `then` on a snapshot, by id or name, off the async threads.
    pub async fn with_snapshot<T: Send + 'static>(
        &self,
        snapshot: &str,
        then: impl FnOnce(&Store, Snapshot) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.note.target(snapshot);
        let (which, sight) = (wire::snapshot_ref(snapshot)?, self.caller.sight());
        self.engine.with_store(move |store| Ok(then(store, sight.find(store, &which)?))).await?
    }

    pub async fn pin(&self, snapshot: &str) -> Result<Pin> {
        self.with_snapshot(snapshot, |store, found| Ok(store.pin(&found.id)?)).await
    }

    /// Runs `work` to its end even if the client hangs up. Repeats of one request wait for each other.
    pub async fn once<T, F>(
        self,
        scope: String,
        request_id: &str,
        work: impl FnOnce(Self, Attempt) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let key = wire::request_id(request_id)?.map(|id| format!("{scope}/{id}"));
        detached(async move {
            let Some(key) = key else { return work(self, Attempt::First(None)).await };
            let (tenant, looked_up) = (self.caller.tenant.clone(), key.clone());
            let _turn = self.requests.lock(&format!("{tenant}/{key}")).await;
            let earlier = self.engine.with_store(move |store| store.request(&tenant, &looked_up)).await?;
            work(self, earlier.map_or(Attempt::First(Some(key)), Attempt::Repeat)).await
        })
        .await
    }
}
