//! Holding a sandbox still while the host's disk is full.

use std::time::Duration;

use super::{Condition, Driver};
use crate::{
    engine::Space,
    error::{Error, Reason},
    ops::EventKind,
};

/// A sandbox that has written this recently counts as a writer.
const WRITING: Duration = Duration::from_secs(1);

impl Driver {
    pub(super) async fn mind_space(&mut self) {
        let space = *self.space.borrow_and_update();
        let link = self.parts.commands.link.clone();
        let Condition::Running { machine, .. } = &mut self.parts.condition else { return };
        let stalled = link.stalled().is_some();
        if stalled && space == Space::Enough {
            self.run_on_after(Error::internal("the VM did not run on after a stall")).await;
            if self.is_running() {
                self.parts.note("runs on: the host's disk has room again");
                self.engine.ops.event(self.parts.event(EventKind::SandboxResumed));
            }
        } else if !stalled
            && (space == Space::Exhausted
                || space == Space::Short && machine.wrote_within(self.engine.pace.scale(WRITING)))
        {
            match machine.freeze().await {
                Ok(()) => {
                    let message = format!(
                        "{} is stalled until the host's disk has room; delete snapshots or sandboxes",
                        self.parts.id
                    );
                    link.set_stalled(Some(Error::new(Reason::HostFull, message)));
                    self.parts.note("stalled: the host's disk is full");
                    self.engine.ops.event(self.parts.event(EventKind::SandboxStalled));
                }
                Err(error) => tracing::error!(sandbox = %self.parts.id, %error, "could not stall a sandbox"),
            }
        }
    }
}
