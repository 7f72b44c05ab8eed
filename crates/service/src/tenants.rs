//! Whose the data is that a service keeps, and which of those tenants have been deleted.

use std::{collections::HashMap, convert::Infallible, io::Write, time::Duration};

use sandtree_client::{Client, Code};
use sandtree_proto::deletions::v1::{Deletion, WatchDeletionsRequest, deletion_service_client::DeletionServiceClient};
use tokio::sync::watch;

const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
/// No tenant's name has it.
const SEPARATOR: char = '#';

/// What a tenant's data is kept under. A later tenant of the same name has another key, and so never finds that data.
/// Keys are stored, and the first generation's is the bare name.
pub fn key(name: &str, generation: u64) -> String {
    if generation == 0 { name.into() } else { format!("{name}{SEPARATOR}{generation}") }
}

/// The deletions that the daemon has reported. One that can't be reached reports none.
#[derive(Clone, Default)]
pub struct Deletions {
    /// By name.
    next_generations: watch::Sender<HashMap<String, u64>>,
}

impl Deletions {
    /// `eraser` has the one token that may watch deletions. Call it inside a tokio runtime.
    pub fn watch(eraser: Client) -> Self {
        let this = Self::default();
        tokio::spawn(this.clone().follow(eraser));
        this
    }

    /// Each connection starts with all earlier deletions, so none is missed while either side is down.
    async fn follow(self, eraser: Client) -> Infallible {
        let mut has_warned = false;
        loop {
            let mut daemon = DeletionServiceClient::new(eraser.raw().transport());
            match daemon.watch_deletions(WatchDeletionsRequest {}).await {
                Ok(mut response) => {
                    while let Ok(Some(deletion)) = response.get_mut().message().await {
                        self.add(deletion);
                    }
                }
                Err(status)
                    if !has_warned && matches!(status.code(), Code::Unauthenticated | Code::PermissionDenied) =>
                {
                    has_warned = true;
                    let _ =
                        writeln!(std::io::stderr(), "sandtree: can't learn of deleted tenants: {}", status.message());
                }
                Err(_) => {}
            }
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
    }

    fn add(&self, Deletion { tenant, next_generation }: Deletion) {
        self.next_generations.send_modify(|all| {
            let next = all.entry(tenant).or_default();
            *next = next_generation.max(*next);
        });
    }

    /// Whether the tenant with this [`key`] has been deleted.
    pub fn contains(&self, key: &str) -> bool {
        let (name, generation) = key.split_once(SEPARATOR).unwrap_or((key, "0"));
        let next = self.next_generations.borrow().get(name).copied();
        generation.parse().is_ok_and(|generation: u64| next.is_some_and(|next| generation < next))
    }

    /// Until the tenant with this [`key`] has been deleted.
    pub async fn wait_for(&self, key: &str) {
        let mut changes = self.changes();
        while !self.contains(key) && changes.changed().await.is_ok() {}
    }

    /// Changes with each deletion that is reported. Those that were reported before count as one change.
    pub fn changes(&self) -> watch::Receiver<impl Send + Sync + use<>> {
        let mut changes = self.next_generations.subscribe();
        if !changes.borrow().is_empty() {
            changes.mark_changed();
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use sandtree_client::Config;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_generations_that_the_daemon_has_reported_count_as_deleted() {
        let folder = tempfile::tempdir().unwrap();
        let unreachable = Config::new(format!("unix://{}/absent", folder.path().display()), "");
        let deletions = Deletions::watch(Client::new(unreachable).unwrap());
        let mut deleted = Box::pin(deletions.wait_for("a"));
        tokio::time::timeout(RECONNECT_PAUSE * 10, &mut deleted).await.unwrap_err();
        assert!(!deletions.changes().has_changed().unwrap());

        for next_generation in [9, 5] {
            deletions.add(Deletion { tenant: "a".into(), next_generation });
        }
        assert!(deleted.now_or_never().is_some() && deletions.changes().has_changed().unwrap());
        assert_eq!(
            [0, 5, 9, 12].map(|generation| deletions.contains(&key("a", generation))),
            [true, true, false, false]
        );
        assert!(!deletions.contains(&key("b", 0)) && key("b", 0) == "b");
    }
}
