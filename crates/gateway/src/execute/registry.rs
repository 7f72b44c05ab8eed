//! The executions that the gateway knows of, and each tenant's queue. They are kept only in memory.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::model::{Execution, Status};
use crate::{
    failure::{Failure, Result},
    limits::{EXECUTIONS, KEPT_EXECUTIONS, KEPT_FOR},
};

pub struct Entry {
    pub id: String,
    pub state: watch::Sender<Execution>,
    pub cancel: CancellationToken,
    pub permits: Arc<Semaphore>,
}

struct TenantExecutions {
    permits: Arc<Semaphore>,
    running: Vec<Arc<Entry>>,
    /// Oldest first.
    ended: VecDeque<(Instant, Arc<Entry>)>,
}

pub struct Registry {
    at_once: usize,
    tenants: Mutex<HashMap<String, TenantExecutions>>,
}

impl Entry {
    pub async fn ended(&self) -> Execution {
        let _ = self.state.subscribe().wait_for(|execution| execution.status != Status::Running).await;
        self.current()
    }

    pub fn current(&self) -> Execution {
        self.state.borrow().clone()
    }
}

impl Registry {
    pub fn new(at_once: usize) -> Self {
        Self { at_once, tenants: Mutex::default() }
    }

    pub fn add(&self, tenant: &str) -> Result<Arc<Entry>> {
        let mut tenants = self.tenants.lock();
        tenants.retain(|_, executions| {
            executions.ended.retain(|(time, _)| time.elapsed() < KEPT_FOR);
            !(executions.running.is_empty() && executions.ended.is_empty())
        });
        let new = || TenantExecutions {
            permits: Semaphore::new(self.at_once).into(),
            running: Vec::new(),
            ended: VecDeque::new(),
        };
        let executions = tenants.entry(tenant.into()).or_insert_with(new);
        if executions.running.len() >= EXECUTIONS {
            return Err(Failure::too_many(format!("a tenant can have {EXECUTIONS} executions running or waiting")));
        }
        let id = crate::new_id("ex");
        let state = watch::Sender::new(Execution { execution_id: id.clone(), ..Default::default() });
        let entry =
            Arc::new(Entry { id, state, cancel: CancellationToken::new(), permits: executions.permits.clone() });
        executions.running.push(entry.clone());
        Ok(entry)
    }

    pub fn mark_ended(&self, tenant: &str, entry: Arc<Entry>) {
        if let Some(executions) = self.tenants.lock().get_mut(tenant) {
            executions.running.retain(|other| other.id != entry.id);
            executions.ended.push_back((Instant::now(), entry));
            executions.ended.drain(..executions.ended.len().saturating_sub(KEPT_EXECUTIONS));
        }
    }

    /// Cancels and forgets those tenants' executions.
    pub fn erase(&self, is_deleted: impl Fn(&str) -> bool) {
        for (_, executions) in self.tenants.lock().extract_if(|tenant, _| is_deleted(tenant)) {
            executions.running.iter().for_each(|entry| entry.cancel.cancel());
        }
    }

    pub fn find(&self, tenant: &str, id: &str) -> Result<Arc<Entry>> {
        let found = self.tenants.lock().get(tenant).and_then(|executions| {
            let recent = executions.ended.iter().filter(|(time, _)| time.elapsed() < KEPT_FOR).map(|(_, entry)| entry);
            executions.running.iter().chain(recent).find(|entry| entry.id == id).cloned()
        });
        found.ok_or_else(|| Failure::not_found("there is no such execution"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn each_tenant_has_its_own_bounded_list_of_executions() {
        let registry = Registry::new(1);
        let open: Vec<_> = (0..EXECUTIONS).map(|_| registry.add("a").unwrap()).collect();
        assert!(registry.add("a").is_err() && registry.add("b").is_ok() && registry.find("b", &open[0].id).is_err());
        open.iter().for_each(|entry| registry.mark_ended("a", entry.clone()));
        (EXECUTIONS..=KEPT_EXECUTIONS).for_each(|_| registry.mark_ended("a", registry.add("a").unwrap()));
        assert!(registry.find("a", &open[0].id).is_err() && registry.find("a", &open[1].id).is_ok());
        tokio::time::sleep(KEPT_FOR).await;
        assert!(registry.find("a", &open[1].id).is_err());
    }

    #[test]
    fn a_deleted_tenants_executions_are_cancelled_and_forgotten() {
        let registry = Registry::new(1);
        let [own, other] = ["a", "b"].map(|tenant| registry.add(tenant).unwrap());
        registry.erase(|tenant| tenant == "a");
        registry.mark_ended("a", own.clone());
        assert!(own.cancel.is_cancelled() && registry.find("a", &own.id).is_err());
        assert!(!other.cancel.is_cancelled() && registry.find("b", &other.id).is_ok());
    }
}
