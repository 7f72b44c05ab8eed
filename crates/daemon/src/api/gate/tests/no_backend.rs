//! For a node that is never asked to start anything.

use std::{collections::HashSet, fs::File, sync::LazyLock};

use sandtree_backend::{
    Backend, BootDisk, Capabilities, Instance, InstanceId, InstanceRecord, InstanceSpec, InstanceUsage, RestoreOptions,
    Runtime,
};
use sandtree_common::Result;
use sandtree_store::Pin;

#[derive(Debug)]
pub struct NoBackend;

#[tonic::async_trait]
impl Backend for NoBackend {
    fn capabilities(&self) -> &Capabilities {
        static NONE: LazyLock<Capabilities> = LazyLock::new(|| Capabilities {
            runtime: Runtime { backend: "none".into(), details: Default::default() },
            version: String::new(),
            programs: Vec::new(),
            fingerprint: String::new(),
            features: Default::default(),
        });
        &NONE
    }

    fn runtime_for(&self, _: &Runtime, _: bool) -> Result<Runtime> {
        unreachable!()
    }

    async fn boot(&self, _: &InstanceSpec, _: BootDisk<'_>) -> Result<Box<dyn Instance>> {
        unreachable!()
    }

    async fn restore(&self, _: &InstanceSpec, _: &Pin, _: RestoreOptions) -> Result<Box<dyn Instance>> {
        unreachable!()
    }

    fn prepare_shared(&self, _: &Pin) -> Result<()> {
        unreachable!()
    }

    async fn adopt(&self, _: &InstanceSpec, _: &InstanceRecord, _: Pin) -> Result<Option<Box<dyn Instance>>> {
        unreachable!()
    }

    fn sweep(&self, _: &HashSet<InstanceId>, _: &HashSet<InstanceId>) {}

    fn detach(&self) {
        unreachable!()
    }

    fn usage(&self, _: InstanceId) -> InstanceUsage {
        unreachable!()
    }

    fn open_disk(&self, _: InstanceId) -> Result<File> {
        unreachable!()
    }

    fn remove_disk(&self, _: InstanceId) {
        unreachable!()
    }

    async fn add_spare(&self) -> Result<bool> {
        unreachable!()
    }

    async fn discard_spares(&self) {
        unreachable!()
    }
}
