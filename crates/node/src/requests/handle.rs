//! A sandbox that its caller may reach.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use sandtree_common::{Result, ensure};
use sandtree_guest_client::{ExecOutput, Link, exec_internal, wire};
use sandtree_store::{SandboxId, Tenant};

use crate::{
    model::{Defaults, SandboxState},
    node::Node,
    sandbox::{Request, Sandbox, SandboxView, deleted},
};

#[derive(Debug)]
pub struct SandboxHandle {
    pub(super) sandbox: Arc<Sandbox>,
    /// A viewer neither wakes the sandbox nor keeps it awake.
    pub(super) is_viewer: bool,
    keeps_awake: bool,
}

impl Node {
    /// Of any tenant: for a caller who has shown a preview URL or a token that names this sandbox.
    pub fn sandbox_unchecked(&self, id: &SandboxId) -> Result<SandboxHandle> {
        Ok(SandboxHandle::new(self.sandboxes.get_unchecked(id.as_str())?, false))
    }
}

impl SandboxHandle {
    pub(super) fn new(sandbox: Arc<Sandbox>, is_viewer: bool) -> Self {
        Self { sandbox, is_viewer, keeps_awake: false }
    }

    /// Keeps the sandbox from being idle until the handle is dropped.
    pub(super) fn in_use(mut self) -> Self {
        if !self.is_viewer && !std::mem::replace(&mut self.keeps_awake, true) {
            self.sandbox.activity.begin_use();
        }
        self
    }

    pub fn id(&self) -> &SandboxId {
        &self.sandbox.id
    }

    pub fn tenant(&self) -> &Tenant {
        &self.sandbox.tenant
    }

    pub fn defaults(&self) -> Defaults {
        self.sandbox.view().meta.profile.defaults.clone()
    }

    async fn wake(&self) -> Result<SandboxView> {
        ensure!(!self.is_viewer, WrongState, "sandbox {} is paused, and a viewer's call doesn't wake it", self.id());
        Ok(self.sandbox.request(Request::Wake).await?.view)
    }

    /// The view of a sandbox that runs, or did a moment ago.
    pub(super) async fn woken(&self) -> Result<SandboxView> {
        let view = self.sandbox.view();
        let is_running = matches!(view.meta.state, SandboxState::Running(_)) && view.commands.link.ended().is_none();
        // If a rollback has just ended that epoch, waking waits for the next.
        if is_running || self.is_viewer && !view.is_paused() { Ok(view) } else { self.wake().await }
    }

    pub(super) async fn link(&self) -> Result<Arc<Link>> {
        Ok(self.woken().await?.commands.link.clone())
    }

    /// Runs `work`, which needs the guest, and wakes the sandbox whenever it is paused meanwhile.
    pub async fn awake<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let keep_awake = async {
            let mut views = self.sandbox.views.clone();
            while views.wait_for(SandboxView::is_paused).await.is_ok() {
                self.wake().await?;
            }
            Err(deleted(self.id()))
        };
        tokio::select! {
            biased;
            result = work => result,
            result = keep_awake => result,
        }
    }

    /// Runs a program for its answer, as the default user and with the sandbox's environment. It is no command.
    pub async fn exec_internal(
        &self,
        argv: &[&str],
        input: Vec<u8>,
        limit: Duration,
        most: usize,
    ) -> Result<ExecOutput> {
        let (link, Defaults { user, env, cwd, .. }) = (self.link().await?, self.defaults());
        let argv = argv.iter().map(|&word| word.into()).collect();
        let exec = wire::Exec { argv, env, cwd, input: input.into(), ..Default::default() };
        self.awake(exec_internal(link, user, exec, limit, most)).await
    }

    /// Where its log ends now.
    pub async fn log_end(&self) -> u64 {
        self.sandbox.flush_log().await;
        self.sandbox.log.end()
    }

    /// Waits for the log's next bytes, and gives the offset after them. `None` once the sandbox is deleted.
    pub async fn read_log(&self, offset: u64) -> Result<Option<(Bytes, u64)>> {
        let mut extent = self.sandbox.log.watch();
        tokio::select! {
            biased;
            () = self.sandbox.until_deleted() => return Ok(None),
            _ = extent.wait_for(|extent| extent.end > offset) => {}
        }
        let chunk = self.sandbox.log.read(offset).await?;
        let data = match chunk.offset - offset {
            0 => chunk.data.clone(),
            dropped => [format!("\nsandtree: {dropped} bytes dropped\n").as_bytes(), &chunk.data].concat().into(),
        };
        Ok(Some((data, chunk.offset + chunk.data.len() as u64)))
    }
}

impl Drop for SandboxHandle {
    fn drop(&mut self) {
        if self.keeps_awake {
            self.sandbox.activity.end_use();
        }
    }
}
