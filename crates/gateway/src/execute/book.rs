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
    pub turns: Arc<Semaphore>,
}

struct Page {
    turns: Arc<Semaphore>,
    running: Vec<Arc<Entry>>,
    /// Oldest first.
    ended: VecDeque<(Instant, Arc<Entry>)>,
}

pub struct Book {
    at_once: usize,
    tenants: Mutex<HashMap<String, Page>>,
}

impl Entry {
    pub async fn ended(&self) -> Execution {
        let _ = self.state.subscribe().wait_for(|execution| execution.status != Status::Running).await;
        self.now()
    }

    pub fn now(&self) -> Execution {
        self.state.borrow().clone()
    }
}

impl Book {
    pub fn new(at_once: usize) -> Self {
        Self { at_once, tenants: Mutex::default() }
    }

    pub fn open(&self, tenant: &str) -> Result<Arc<Entry>> {
        let mut tenants = self.tenants.lock();
        tenants.retain(|_, page| {
            page.ended.retain(|(time, _)| time.elapsed() < KEPT_FOR);
            !(page.running.is_empty() && page.ended.is_empty())
        });
        let new = || Page { turns: Semaphore::new(self.at_once).into(), running: Vec::new(), ended: VecDeque::new() };
        let page = tenants.entry(tenant.into()).or_insert_with(new);
        if page.running.len() >= EXECUTIONS {
            return Err(Failure::too_many(format!("a tenant can have {EXECUTIONS} executions running or waiting")));
        }
        let id = crate::new_id("ex");
        let state = watch::Sender::new(Execution { execution_id: id.clone(), ..Default::default() });
        let entry = Arc::new(Entry { id, state, cancel: CancellationToken::new(), turns: page.turns.clone() });
        page.running.push(entry.clone());
        Ok(entry)
    }

    pub fn close(&self, tenant: &str, entry: Arc<Entry>) {
        if let Some(page) = self.tenants.lock().get_mut(tenant) {
            page.running.retain(|other| other.id != entry.id);
            page.ended.push_back((Instant::now(), entry));
            page.ended.drain(..page.ended.len().saturating_sub(KEPT_EXECUTIONS));
        }
    }

    pub fn find(&self, tenant: &str, id: &str) -> Result<Arc<Entry>> {
        let found = self.tenants.lock().get(tenant).and_then(|page| {
            let recent = page.ended.iter().filter(|(time, _)| time.elapsed() < KEPT_FOR).map(|(_, entry)| entry);
            page.running.iter().chain(recent).find(|entry| entry.id == id).cloned()
        });
        found.ok_or_else(|| Failure::not_found("there is no such execution"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn each_tenant_has_its_own_bounded_list_of_executions() {
        let book = Book::new(1);
        let open: Vec<_> = (0..EXECUTIONS).map(|_| book.open("a").unwrap()).collect();
        assert!(book.open("a").is_err() && book.open("b").is_ok() && book.find("b", &open[0].id).is_err());
        open.iter().for_each(|entry| book.close("a", entry.clone()));
        (EXECUTIONS..=KEPT_EXECUTIONS).for_each(|_| book.close("a", book.open("a").unwrap()));
        assert!(book.find("a", &open[0].id).is_err() && book.find("a", &open[1].id).is_ok());
        tokio::time::sleep(KEPT_FOR).await;
        assert!(book.find("a", &open[1].id).is_err());
    }
}
