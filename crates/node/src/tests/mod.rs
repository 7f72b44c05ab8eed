//! A whole node, with a real store, on a backend that runs nothing. This replaces no test on real guests.

mod backend;
mod failures;
mod resources;
mod tenants;

use std::{
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use backend::MemoryBackend;
use bytes::Bytes;
use sandtree_backend::Size;
use sandtree_common::{Result, TimeScale};
use sandtree_guest_client::commands::{CommandSpec, Follow, Reader};
use sandtree_proto::v1;
use sandtree_store::{Digest, Store};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    caller::{Caller, Role},
    host::NodeConfig,
    model::{SnapshotKind, TemplateOptions},
    node::Node,
    observe::CallAudit,
    quota::{AdmissionSettings, Deadline, Quota, Resource},
    requests::{CommandHandle, CreateOptions, CreateSource, RequestContext, TemplateSpec},
    sandbox::SnapshotOptions,
};

const SIZE: Size = Size { cpus: 1.0, memory_mib: 128, disk_mib: 64 };
/// The host admits this many sandboxes of that size.
const CAPACITY: u32 = 40;
const MIB: u64 = 1 << 20;

struct TestNode {
    node: Arc<Node>,
    backend: Arc<MemoryBackend>,
    store: Store,
    _background: AbortOnDropHandle<()>,
    _folder: Arc<tempfile::TempDir>,
}

impl TestNode {
    /// It has the shared template `base`, and the tenants `a` and `b`.
    async fn new() -> Self {
        // Commits sync, which costs nothing in memory.
        let folder = Arc::new(tempfile::tempdir_in("/dev/shm").unwrap());
        let backend = Arc::new(MemoryBackend::new(folder.path().join("instances")));
        let this = Self::open(Store::open(&folder.path().join("store")).unwrap(), backend, folder).await;
        this.put_template(&this.admin(), "base", 0).await;
        for name in ["a", "b"] {
            this.admin().create_tenant(name.parse().unwrap(), Quota::default()).await.unwrap();
        }
        this
    }

    async fn open(store: Store, backend: Arc<MemoryBackend>, folder: Arc<tempfile::TempDir>) -> Self {
        let admission = AdmissionSettings { overcommit: Some(1.0), reserved_mib: 0, ..Default::default() };
        let (audit, network, quota) = Default::default();
        let (time_scale, memory_mib) = (TimeScale::Native, CAPACITY * SIZE.memory_mib);
        let config = NodeConfig {
            time_scale,
            memory_mib,
            default_size: SIZE,
            tenants_may_share_kernel: false,
            max_sandboxes: 100,
            image_cache_mib: 100,
            audit,
            network,
            quota,
            admission,
        };
        let node = Node::open(config, store.clone(), backend.clone()).await.unwrap();
        let running = node.clone();
        let background = tokio::spawn(async move {
            let Node { sandboxes, host, .. } = &*running;
            tokio::join!(sandboxes.pools.maintain(), host.collect_garbage(), host.prepare_clones()).0
        });
        Self { node, backend, store, _background: AbortOnDropHandle::new(background), _folder: folder }
    }

    /// The next node on the same store. Stop this one's runtime first.
    async fn reopen(self) -> Self {
        Self::open(self.store, self.backend, self._folder).await
    }

    fn context(&self, tenant: &str, role: Role) -> Result<RequestContext> {
        RequestContext::new(
            &self.node,
            Caller::new(tenant.parse().unwrap(), role, "test"),
            Deadline::default(),
            CallAudit::default(),
        )
    }

    fn admin(&self) -> RequestContext {
        self.context("default", Role::Admin).unwrap()
    }

    fn user(&self, tenant: &str) -> RequestContext {
        self.context(tenant, Role::User).unwrap()
    }

    async fn put_template(&self, context: &RequestContext, name: &str, warm_pool: u32) {
        let (bytes, options) = (Bytes::from(name.to_owned()), TemplateOptions { warm_pool, cached: false });
        let digest = Digest::of(&bytes);
        context.upload_image(false).await.unwrap().append(bytes).await.unwrap().commit(digest).await.unwrap();
        let spec = TemplateSpec {
            name: name.into(),
            image: vec![digest],
            shared: context.caller().is_admin(),
            options,
            ..Default::default()
        };
        context.put_template(spec).await.unwrap();
    }

    async fn set_quota(&self, tenant: &str, quota: Quota) {
        self.admin().update_tenant(tenant.parse().unwrap(), |_| quota).await.unwrap();
    }

    fn fail_next(&self, steps: &[&'static str]) {
        *self.backend.state.faults.lock() = steps.into();
    }

    fn instances(&self) -> usize {
        self.backend.state.running.lock().len()
    }

    fn total(&self, resource: Resource) -> u64 {
        self.node.host.quotas.accounts().total(resource)
    }

    async fn assert_nothing_is_left(&self) {
        let resources =
            [Resource::Sandboxes, Resource::MemoryMib, Resource::DiskBytes, Resource::OutputBytes, Resource::Starts];
        until("all is given back", || {
            self.instances() == 0 && resources.iter().all(|&resource| self.total(resource) == 0)
        })
        .await;
        assert_eq!((self.backend.state.disks(), fs::read_dir(&self.node.host.logs).unwrap().count()), (0, 0));
        assert_eq!(self.store.sandboxes(0, 1).unwrap(), []);
    }
}

async fn until(what: &str, is_so: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_so() {
        assert!(Instant::now() < deadline, "it never came to be that {what}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

fn from_template(name: &str) -> CreateOptions {
    let (size, env, labels, network, lifecycle, checkpoints, limits) = Default::default();
    CreateOptions {
        source: CreateSource::Template(name.into()),
        size,
        env,
        labels,
        network,
        lifecycle,
        checkpoints,
        limits,
    }
}

async fn create(context: &RequestContext) -> String {
    context.create_sandbox("", from_template("base")).await.unwrap().id.to_string()
}

async fn snapshot(context: &RequestContext, id: &str) -> Result<String> {
    let options = SnapshotOptions::new(SnapshotKind::Requested);
    Ok(context.create_snapshot("", id, options).await?.snapshot.id.to_string())
}

async fn start(context: &RequestContext, id: &str, argv: &[&str], follow: Follow) -> Result<(CommandHandle, Reader)> {
    let spec = CommandSpec { argv: argv.iter().map(|&word| word.into()).collect(), ..Default::default() };
    context.start_command("", context.using(id)?, spec, Bytes::new(), follow).await
}

async fn run(context: &RequestContext, id: &str) -> Result<()> {
    start(context, id, &["true"], Follow::No).await?.0.command.wait().await
}

async fn state(context: &RequestContext, id: &str) -> v1::SandboxState {
    context.get_sandbox(id).await.unwrap().view.state()
}
