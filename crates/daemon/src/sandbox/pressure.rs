//! What a sandbox does when the host is short of memory: it pauses, or it stands still while another does.

use std::{sync::Arc, time::Duration};

use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Condition, Driver, Order, Sandbox};
use crate::{
    error::{Error, Result},
    model::SandboxMeta,
};

/// A sandbox that is held takes no orders, so a pause that is stuck must not hold it for ever.
const HOLD_LIMIT: Duration = Duration::from_secs(30);

impl SandboxMeta {
    /// Whether a call wakes the paused sandbox. `no_wake` is for pauses that its owner chose.
    pub fn wakes_on_use(&self) -> bool {
        !self.lifecycle.no_wake || self.paused_for_memory
    }
}

impl Sandbox {
    /// Keeps the VM from running, and so from taking more memory, until the result is dropped. Calls wait meanwhile.
    pub fn hold_still(self: &Arc<Self>) -> DropGuard {
        let (this, released) = (self.clone(), CancellationToken::new());
        let order = Order::HoldStill(released.clone());
        tokio::spawn(async move { this.order(order).await.map(drop) });
        released.drop_guard()
    }
}

impl Driver {
    pub(super) async fn hold_still(&mut self, released: CancellationToken) {
        let Condition::Running { machine, .. } = &mut self.parts.condition else { return };
        if released.is_cancelled() || self.parts.commands.link.stalled().is_some() {
            return;
        }
        match machine.freeze().await {
            Ok(()) => drop(tokio::time::timeout(self.engine.pace.scale(HOLD_LIMIT), released.cancelled()).await),
            Err(error) => tracing::error!(sandbox = %self.parts.id, %error, "could not hold a sandbox still"),
        }
        self.run_on_after(Error::internal("the VM did not run on after it was held still")).await;
    }

    /// For a sandbox that the host has paused, and whose owner now wants it paused too.
    pub(super) async fn stay_paused(&mut self) -> Result<()> {
        self.save(SandboxMeta { paused_for_memory: false, ..self.parts.meta.clone() }, true).await
    }
}
