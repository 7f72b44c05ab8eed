//! Has the store clone a fragmented disk ahead of the next snapshot or rollback, which would otherwise wait for it.

use sandtree_store::Pin;
use tokio::sync::{Mutex, mpsc};

use super::{Engine, machine::YIELD};
use crate::error::blocking;

const QUEUED: usize = 64;

#[derive(Debug)]
pub struct Clones {
    /// Takes the snapshot that a machine has just saved or been restored from. If it is full, no harm is done.
    pub wanted: mpsc::Sender<Pin>,
    queue: Mutex<mpsc::Receiver<Pin>>,
}

impl Clones {
    pub fn new() -> Self {
        let (wanted, queue) = mpsc::channel(QUEUED);
        Self { wanted, queue: Mutex::new(queue) }
    }
}

impl Engine {
    /// Never returns.
    pub async fn prepare_clones(&self) {
        let (mut queue, mut snapshots) = (self.clones.queue.lock().await, Vec::new());
        while queue.recv_many(&mut snapshots, QUEUED).await > 0 {
            if self.starts.has_one_cpu() {
                tokio::time::sleep(self.pace.scale(YIELD)).await;
            }
            let snapshots = std::mem::take(&mut snapshots);
            if let Err(error) = blocking(move || snapshots.iter().try_for_each(Pin::prepare_clone)).await {
                tracing::warn!(%error, "could not clone a disk ahead");
            }
            self.garbage.notify_one();
        }
    }
}
