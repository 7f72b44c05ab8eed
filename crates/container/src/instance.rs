//! A running container, as the node drives it.

use std::{fs::File, os::unix::fs::MetadataExt, sync::{Arc, mpsc}, time::Duration};

use async_trait::async_trait;
use sandtree_backend::{Capture, CaptureOptions, CrashCause, Dialer, Instance, InstanceRecord, InstanceSpec};
use sandtree_common::{Error, Reason, Result, Step, blocking};
use sandtree_net::Attachment;
use sandtree_store::Draft;
use tokio::{io::AsyncRead, net::unix::pipe};

use crate::{capture::capture, dialer::ContainerDialer, disk, programs::Build, start::Running};

/// A process that waits for its disk freezes only when that has answered.
const FREEZE_LIMIT: Duration = Duration::from_secs(60);

pub struct Container {
    network: Option<Attachment>,
    running: Arc<Running>,
    spec: InstanceSpec,
/// Dropped after `running`.
 dropped: Option<mpsc::Sender<()>>,
}

impl Container {
    pub fn boxed(running: Running, spec: &InstanceSpec) -> Result<Box<dyn Instance>> {
        let mut container = Self { network: None, running: Arc::new(running), spec: spec.clone(), dropped: None };
        container.attach_network()?;
        Ok(Box::new(container))
    }

    fn attach_network(&mut self) -> Result<()> {
        self.network = self.spec.egress.as_ref().map(|egress| egress.attach(&self.running.namespace)).transpose()?;
        Ok(())
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Running>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (running, span) = (self.running.clone(), tracing::Span::current());
        blocking(move || span.in_scope(|| work(&running))).await
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        // Removing it blocks, so the last reference goes on another thread.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let (running, (sender, dropped)) = (self.running.clone(), mpsc::channel());
self.dropped = Some(sender);
runtime.spawn_blocking(move || drop((dropped.recv(), running)));
        }
    }
}

#[async_trait]
impl Instance for Container {
    fn record(&self) -> InstanceRecord {
        let Running { id, owner, programs, .. } = &*self.running;
        InstanceRecord { id: *id, uid: owner.lease.uid, runtime: Build::runtime(Some(&programs.build)) }
    }

    fn dialer(&self) -> Arc<dyn Dialer> {
        Arc::new(ContainerDialer(Arc::downgrade(&self.running.init)))
    }

    fn console(&self) -> Result<Box<dyn AsyncRead + Unpin + Send>> {
        let Some(console) = &self.running.console else { return Ok(Box::new(tokio::io::empty())) };
        Ok(Box::new(console.try_clone().and_then(pipe::Receiver::from_file).step("open the console")?))
    }

    async fn limit(&mut self, spec: &InstanceSpec) -> Result<()> {
        self.spec = spec.clone();
        let spec = spec.clone();
        self.blocking(move |running| running.apply(&spec)).await?;
        self.attach_network()
    }

    fn disconnect_network(&mut self) {
        self.network = None;
    }

    fn freeze(&self) -> Result<()> {
        self.running.host.cgroups(self.running.id).set_frozen(true).step("freeze the container")
    }

    async fn flush_disk(&self) -> Result<()> {
        // The guest agent's own sync has gone all the way to the host's disk.
        Ok(())
    }

    async fn pause(&self) -> Result<()> {
        self.blocking(|running| {
            let (cgroups, limit) = (running.host.cgroups(running.id), running.host.time_scale.scale(FREEZE_LIMIT));
            let freeze = || cgroups.set_frozen(true).and_then(|()| cgroups.wait_for("frozen", 1, limit));
            // For a moment after one of its threads has changed its user, CRIU can't save the guest agent, and the
            // kernel shows its files in /proc as the host's.
            let is_dumpable = || running.init.path("stat").metadata().is_ok_and(|file| file.uid() != 0);
            freeze().step("freeze the container")?;
            for _ in (0..100).take_while(|_| !is_dumpable()) {
                cgroups.set_frozen(false).step("thaw the container")?;
                std::thread::sleep(running.host.time_scale.scale(Duration::from_millis(1)));
                freeze().step("freeze the container")?;
            }
            Ok(())
        })
        .await
    }

    async fn capture(&mut self, draft: Draft, options: CaptureOptions) -> Result<Box<dyn Capture>> {
        let spec = self.spec.clone();
        Ok(Box::new(self.blocking(move |running| capture(running.clone(), spec, draft, options)).await?))
    }

    async fn resume(&self) -> Result<()> {
        self.running.host.cgroups(self.running.id).set_frozen(false).step("thaw the container")
    }

    async fn recover(&self) -> Result<bool> {
        self.blocking(|running| {
            // First, since an earlier daemon's CRIU removes files from the disk as it ends.
            disk::thaw(&running.host.disk(running.id)).step("thaw the disk")?;
            running.lock_out_criu()?;
            running.veth.bring_up().step("bring the container's link up")
        })
        .await?;
        self.resume().await.map(|()| false)
    }

    fn open_second_disk(&self) -> Result<File> {
        Err(Error::internal("a container has no second disk"))
    }

    async fn ended(&self) {
        self.running.init.ended().await;
    }

    async fn diagnose(&self, console: &str) -> (CrashCause, Error) {
        // Each change of the sandbox's state starts a line so, and what is before the last is another container's.
        let mut lines = console.lines().rev().take_while(|line| !line.starts_with("sandtree: "));
        let quote = lines.next().map(|line| format!("; its console says {:?}", line.trim())).unwrap_or_default();
        let (cause, why) = match self.running.host.cgroups(self.running.id).agent_ran_out_of_memory() {
            true => (CrashCause::Guest, "the guest agent ran out of memory"),
            false => (CrashCause::Host, "the guest agent failed, or was killed"),
        };
        (cause, Error::new(Reason::SandboxFailed, format!("{why}{quote}")))
    }

    async fn destroy(mut self: Box<Self>, keep_disk: bool) {
        self.network = None;
        // Its owner then finds nothing left to remove.
        *self.running.owner.destroy.lock() = Some(keep_disk);
        let running = self.running.clone();
        let _ = tokio::task::spawn_blocking(move || running.host.remove(running.id, keep_disk)).await;
    }
}
