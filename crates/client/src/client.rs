//! Calls that concern no single sandbox.

use std::{fmt, path::Path};

use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus};

use crate::{
    Config, CreateOptions, Raw, Result, Sandbox, SandboxFilter, SnapshotFilter,
    connection::{Connection, call, list, request_id},
    error::required,
    proto::{self, import_image_request::Part},
    transfer,
};

/// One connection to a daemon. Clones share it.
#[derive(Clone)]
pub struct Client(pub(crate) Connection);

impl Client {
    /// Connects at the first call. Must be called inside a tokio runtime.
    pub fn new(config: Config) -> Result<Self> {
        Connection::new(config).map(Self)
    }

    /// See [`Config::from_env`].
    pub fn from_env() -> Result<Self> {
        Self::new(Config::from_env()?)
    }

    /// The same connection, acting with another token, in that token's own tenant.
    pub fn with_token(&self, token: &str) -> Result<Self> {
        self.0.with_token(token).map(Self)
    }

    /// The same connection, acting for another tenant. Only an admin's token may.
    pub fn with_tenant(&self, tenant: &str) -> Result<Self> {
        self.0.with_tenant(tenant).map(Self)
    }

    pub fn url(&self) -> &str {
        self.0.url()
    }

    pub fn raw(&self) -> Raw {
        self.0.raw()
    }

    /// Whether the daemon says that it is serving. Asks once, with no retry.
    pub async fn health(&self) -> Result<bool> {
        let response = self.0.check(self.raw().health().check(HealthCheckRequest::default()).await)?;
        Ok(response.get_ref().status() == ServingStatus::Serving)
    }

    pub async fn daemon(&self) -> Result<proto::GetDaemonResponse> {
        call!(self.0, Idempotent, daemon.get_daemon(proto::GetDaemonRequest {})).await
    }

    /// Pauses every sandbox, and has the daemon start no more VMs.
    pub async fn drain(&self) -> Result<proto::DrainResponse> {
        call!(self.0, Idempotent, daemon.drain(proto::DrainRequest {})).await
    }

    pub async fn create(&self, options: CreateOptions) -> Result<Sandbox> {
        let mut request = options.0;
        if request.request_id.is_empty() {
            request.request_id = request_id();
        }
        let response = call!(self.0, Idempotent, sandboxes.create_sandbox(request)).await?;
        Ok(self.sandbox(required(response.sandbox)?.id))
    }

    /// A handle to a sandbox that exists. Makes no call. An admin can name another tenant's as `TENANT/ID`.
    pub fn sandbox(&self, id: impl Into<String>) -> Sandbox {
        let id = id.into();
        let in_tenant = |(tenant, id): (&str, &str)| Some(Sandbox::new(self.0.with_tenant(tenant).ok()?, id.into()));
        let parts = id.split_once('/').filter(|(_, id)| id.starts_with("sb-"));
        parts.and_then(in_tenant).unwrap_or_else(|| Sandbox::new(self.0.clone(), id))
    }

    pub async fn sandboxes(&self, filter: SandboxFilter) -> Result<Vec<proto::Sandbox>> {
        let request = proto::ListSandboxesRequest { labels: filter.labels, ..Default::default() };
        list!(self.0, sandboxes.list_sandboxes(request).sandboxes)
    }

    /// By id or name.
    pub async fn snapshot(&self, snapshot: &str) -> Result<proto::Snapshot> {
        let request = proto::GetSnapshotRequest { snapshot: snapshot.into() };
        required(call!(self.0, Idempotent, snapshots.get_snapshot(request)).await?.snapshot)
    }

    pub async fn snapshots(&self, filter: SnapshotFilter) -> Result<Vec<proto::Snapshot>> {
        list!(self.0, snapshots.list_snapshots(filter.0).snapshots)
    }

    pub async fn delete_snapshot(&self, snapshot: &str) -> Result<()> {
        let request = proto::DeleteSnapshotRequest { snapshot: snapshot.into() };
        self.0.delete(|raw| async move { raw.snapshots().delete_snapshot(request).await }).await
    }

    pub async fn template(&self, name: &str) -> Result<proto::Template> {
        let request = proto::GetTemplateRequest { name: name.into() };
        required(call!(self.0, Idempotent, templates.get_template(request)).await?.template)
    }

    pub async fn templates(&self) -> Result<Vec<proto::Template>> {
        let request = proto::ListTemplatesRequest::default();
        list!(self.0, templates.list_templates(request).templates)
    }

    /// Creates or replaces a template, and answers when it has booted.
    pub async fn put_template(&self, template: proto::Template) -> Result<proto::Template> {
        let request = proto::PutTemplateRequest { template: Some(template) };
        required(call!(self.0, Idempotent, templates.put_template(request)).await?.template)
    }

    /// Lets every tenant use a template, or only its owner again. For an admin.
    pub async fn share_template(&self, name: &str, shared: bool) -> Result<proto::Template> {
        self.put_for_owner(proto::Template { shared, ..self.template(name).await? }).await
    }

    /// Keeps this many sandboxes of a template's default size ready. For an admin.
    pub async fn set_warm_pool(&self, name: &str, warm_pool: u32) -> Result<proto::Template> {
        self.put_for_owner(proto::Template { warm_pool, ..self.template(name).await? }).await
    }

    /// A shared template may be another tenant's, and putting it in ours would make a copy.
    async fn put_for_owner(&self, template: proto::Template) -> Result<proto::Template> {
        self.with_tenant(&template.tenant)?.put_template(template).await
    }

    pub async fn delete_template(&self, name: &str) -> Result<()> {
        let request = proto::DeleteTemplateRequest { name: name.into() };
        self.0.delete(|raw| async move { raw.templates().delete_template(request).await }).await
    }

    pub async fn image(&self, digest: &str) -> Result<proto::Image> {
        let request = proto::GetImageRequest { digest: digest.into() };
        required(call!(self.0, Idempotent, templates.get_image(request)).await?.image)
    }

    /// Sends a root file system, which must have this digest: `sha256:` and its hash in hex.
    /// `progress` gets the number of bytes sent so far, which starts again at a retry.
    pub async fn import_image(&self, path: &Path, digest: &str, progress: impl Fn(u64)) -> Result<proto::Image> {
        let attempt =
            || async {
                let (file, _) = transfer::open(path).await?;
                let parts = transfer::UploadMessages {
                    first: None,
                    data: |data| proto::ImportImageRequest { part: Some(Part::Data(data)) },
                    last: |_| proto::ImportImageRequest { part: Some(Part::Digest(digest.into())) },
                };
                let mut sent = 0;
                let chunks = futures::TryStreamExt::inspect_ok(transfer::file_chunks(file, path), |chunk| {
                    sent += chunk.len() as u64;
                    progress(sent);
                });
                transfer::upload(&self.0, parts, chunks, |raw, parts| async move {
                    raw.templates().import_image(parts).await
                })
                .await
            };
        required(self.0.retrying(attempt).await?.image)
    }
}

impl Sandbox {
    /// A client that acts in its tenant.
    pub fn client(&self) -> Client {
        Client(self.connection.clone())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.url()).finish()
    }
}
