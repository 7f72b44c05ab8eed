//! Freezing a guest while the host's disk is full, or while another is paused to free memory.

use std::{sync::Arc, time::Duration};

use sandtree_common::{Error, Reason};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Request, Sandbox, SandboxActor};
use crate::{host::Space, observe::EventKind};

/// A sandbox that is frozen for memory takes no requests, so a pause that is stuck must not freeze it for ever.
const FREEZE_LIMIT: Duration = Duration::from_secs(30);
/// A sandbox that has written this recently counts as a writer.
const WRITING: Duration = Duration::from_secs(1);

impl Sandbox {
    /// Keeps the guest from running, and so from taking more memory, until the result is dropped. Calls wait meanwhile.
    pub fn freeze(self: &Arc<Self>) -> DropGuard {
        let (this, released) = (self.clone(), CancellationToken::new());
        let request = Request::Freeze(released.clone());
        tokio::spawn(async move { this.request(request).await.map(drop) });
        released.drop_guard()
    }
}

impl SandboxActor {
    pub(super) async fn freeze_until(&mut self, released: CancellationToken) {
        let is_wanted = !released.is_cancelled() && self.commands.link.stalled().is_none();
        let Some(guest) = self.guest.as_mut().filter(|_| is_wanted) else { return };
        match guest.freeze().await {
            Ok(()) => drop(tokio::time::timeout(self.host.scale(FREEZE_LIMIT), released.cancelled()).await),
            Err(error) => tracing::error!(sandbox = %self.sandbox.id, %error, "could not freeze a sandbox"),
        }
        self.recover_after(Error::internal("the guest did not continue after it was frozen")).await;
    }

    pub(super) async fn stall_if_disk_is_full(&mut self) {
        let (space, link) = (*self.space.borrow_and_update(), self.commands.link.clone());
        let Some(guest) = &mut self.guest else { return };
        let stalled = link.stalled().is_some();
        if stalled && space == Space::Enough {
            self.recover_after(Error::internal("the guest did not continue after a stall")).await;
            if self.guest.is_some() {
                self.announce("runs on: the host's disk has room again", EventKind::SandboxResumed, "", "");
            }
        } else if !stalled
            && (space == Space::Exhausted || space == Space::Short && guest.wrote_within(self.host.scale(WRITING)))
        {
            if let Err(error) = guest.freeze().await {
                return tracing::error!(sandbox = %self.sandbox.id, %error, "could not stall a sandbox");
            }
            let message =
                format!("{} is stalled until the host's disk has room; delete snapshots or sandboxes", self.sandbox.id);
            link.set_stalled(Some(Error::new(Reason::HostFull, message)));
            self.announce("stalled: the host's disk is full", EventKind::SandboxStalled, "", "");
        }
    }
}
