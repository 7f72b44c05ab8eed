//! The product's side: the public API, through the Rust client.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures::{TryStreamExt, future::try_join_all};
use sandtree_client::{
    Bytes, Client, Code, CommandOptions, Config, CreateOptions, ReadOptions, SandboxFilter, SnapshotFilter,
    SnapshotOptions, proto,
};
use tokio::runtime::Runtime;

use crate::{
    host::DaemonHost,
    report::say,
    stop,
    workload::{self, Guest},
};

/// The label of every sandbox and snapshot that the benchmark makes, and the start of its templates' names.
pub const LABEL: &str = "sandtree-bench";
const TRANSFERRED: &str = "/var/tmp/bench.transferred";

/// Dropping it removes all that the benchmark made in the daemon.
pub struct Product {
    client: Client,
    runtime: Runtime,
    pub base: proto::Template,
    pub firecracker_version: String,
    pub shares_kernel: bool,
}

impl Product {
    pub fn connect(host: &DaemonHost) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (client, base, daemon) = runtime.block_on(async {
            let client = Client::new(Config::new(format!("unix://{}", host.socket.display()), &host.token))?;
            let (daemon, base) = (client.daemon().await?, client.template("base").await?);
            anyhow::Ok((client, base, daemon))
        })?;
        let shares_kernel = daemon.capabilities.is_some_and(|capabilities| capabilities.shares_kernel);
        let product = Self { client, runtime, base, firecracker_version: daemon.firecracker_version, shares_kernel };
        product.remove_all().context("can't remove what an earlier benchmark left")?;
        Ok(product)
    }

    fn call<T>(&self, call: impl Future<Output = sandtree_client::Result<T>>) -> Result<T> {
        stop::check()?;
        Ok(self.runtime.block_on(call)?)
    }

    pub fn base_image(&self, host: &DaemonHost) -> Result<PathBuf> {
        let ([digest], "") = (&self.base.image_digests[..], &*self.base.snapshot) else {
            anyhow::bail!("the baselines need a `base` whose image is one file system, as `sandtree up` makes it");
        };
        let digest: sandtree_store::Digest = digest.parse()?;
        Ok(host.store().join("blobs").join(digest.hex()))
    }

    /// `base`, with the workload running. Gives its name.
    pub fn template(&self, memory_mib: u32, warm_pool: u32) -> Result<String> {
        let template = proto::Template {
            name: format!("{LABEL}-{memory_mib}-{warm_pool}"),
            image_digests: self.base.image_digests.clone(),
            description: "made and removed by `sandtree bench`".into(),
            size: Some(proto::Size { cpus: 1.0, memory_mib, disk_mib: workload::DISK_MIB }),
            defaults: self.base.defaults.clone().map(|defaults| proto::Defaults { timeout: None, ..defaults }),
            warm_script: workload::warm_script(&self.base.warm_script, memory_mib),
            warm_pool,
            ..Default::default()
        };
        Ok(self.call(self.client.put_template(template)).context("the workload needs python3 in `base`")?.name)
    }

    /// What the daemon says that these snapshots added to the store: of memory, and of disk.
    pub fn stored_mib(&self, snapshots: &[String]) -> Result<[f64; 2]> {
        let all = self.call(self.client.snapshots(SnapshotFilter::default().label(LABEL, "1")))?;
        let ours = all.iter().filter(|snapshot| snapshots.contains(&snapshot.id));
        let bytes = ours.fold([0, 0], |[memory, disk], it| [memory + it.memory_bytes, disk + it.disk_bytes]);
        Ok(bytes.map(|bytes| bytes as f64 / f64::from(1 << 20)))
    }

    pub fn remove_template(&self, name: &str) -> Result<()> {
        self.call(self.client.delete_template(name))
    }

    /// Returns when its first command has answered.
    pub fn create(&self, template: &str) -> Result<Sandbox<'_>> {
        self.create_and_run(CreateOptions::template(template), &["true"])
    }

    pub fn create_from(&self, snapshot: &str) -> Result<Sandbox<'_>> {
        self.create_and_run(CreateOptions::snapshot(snapshot), &["true"])
    }

    pub fn create_and_run(&self, options: CreateOptions, argv: &[&str]) -> Result<Sandbox<'_>> {
        let mut sandbox = Sandbox { product: self, handle: self.call(self.client.create(options.label(LABEL, "1")))? };
        sandbox.run(argv)?;
        Ok(sandbox)
    }

    /// Removes the benchmark's sandboxes and snapshots, and leaves its templates.
    pub fn clear(&self) -> Result<()> {
        let client = &self.client;
        self.runtime.block_on(async {
            for sandbox in client.sandboxes(SandboxFilter::default().label(LABEL, "1")).await? {
                client.sandbox(sandbox.id).delete().await?;
            }
            // Newest first, so that no layer is rewritten for children that are about to go.
            for snapshot in client.snapshots(SnapshotFilter::default().label(LABEL, "1")).await?.iter().rev() {
                match client.delete_snapshot(&snapshot.id).await {
                    // A fork's snapshot goes by itself.
                    Err(error) if error.code() == Code::NotFound => {}
                    deleted => deleted?,
                }
            }
            Ok(())
        })
    }

    fn remove_all(&self) -> Result<()> {
        self.clear()?;
        self.runtime.block_on(async {
            for template in self.client.templates().await? {
                if template.name.starts_with(&format!("{LABEL}-")) {
                    self.client.delete_template(&template.name).await?;
                }
            }
            Ok(())
        })
    }
}

impl Drop for Product {
    fn drop(&mut self) {
        if let Err(error) = self.remove_all() {
            say(format_args!("can't remove the benchmark's sandboxes, which the next run will do: {error:#}"));
        }
    }
}

/// It stays until it is deleted, or until [`Product::clear`].
pub struct Sandbox<'a> {
    product: &'a Product,
    handle: sandtree_client::Sandbox,
}

async fn run(sandbox: &sandtree_client::Sandbox, argv: &[&str]) -> Result<String> {
    let result = sandbox.run(CommandOptions::new(argv.iter().copied())).await?;
    ensure!(result.success(), "{argv:?} exited with {}: {}", result.exit_code(), result.stderr.text().trim());
    Ok(result.stdout.text().into())
}

impl Guest for Sandbox<'_> {
    fn run(&mut self, argv: &[&str]) -> Result<String> {
        stop::check()?;
        self.product.runtime.block_on(run(&self.handle, argv))
    }
}

impl Sandbox<'_> {
    pub fn snapshot(&self) -> Result<String> {
        Ok(self.product.call(self.handle.snapshot(SnapshotOptions::default()))?.id)
    }

    /// Returns when the first command has answered.
    pub fn rollback(&mut self, snapshot: &str) -> Result<()> {
        self.rollback_and_run(snapshot, &["true"])
    }

    pub fn rollback_and_run(&mut self, snapshot: &str, argv: &[&str]) -> Result<()> {
        self.product.call(self.handle.rollback(snapshot))?;
        self.run(argv).map(drop)
    }

    /// Leaves a command running.
    pub fn start(&self, argv: &[&str]) -> Result<()> {
        self.product.call(self.handle.start(CommandOptions::new(argv.iter().copied()).background())).map(drop)
    }

    pub fn unpack(&self, archive: &Path, folder: &str) -> Result<()> {
        let archive = tokio::fs::File::from_std(std::fs::File::open(archive)?);
        self.product.call(self.handle.files().upload_archive(archive, folder))
    }

    pub fn delete(self) -> Result<()> {
        self.product.call(self.handle.delete())
    }

    /// Returns when every child has answered a command.
    pub fn fork(&self, count: u32) -> Result<Vec<Self>> {
        let (product, children) = (self.product, self.product.call(self.handle.fork(count))?);
        product.runtime.block_on(try_join_all(children.iter().map(|child| run(child, &["true"]))))?;
        Ok(children.into_iter().map(|handle| Self { product, handle }).collect())
    }

    pub fn upload(&self, data: Bytes) -> Result<()> {
        self.product.call(self.handle.files().write(TRANSFERRED, data)).map(drop)
    }

    /// Reads what was uploaded, which had `bytes`.
    pub fn download(&self, bytes: usize) -> Result<()> {
        let read = self.product.call(async {
            let chunks = self.handle.files().read_stream(TRANSFERRED, ReadOptions::default()).await?;
            chunks.try_fold(0, async |sum, chunk| Ok(sum + chunk.len())).await
        })?;
        ensure!(read == bytes, "a download had {read} bytes, and not {bytes}");
        Ok(())
    }
}
