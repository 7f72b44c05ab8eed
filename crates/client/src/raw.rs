//! Calls as the protocol has them, for what the rest of this crate doesn't offer.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use bytes::{Buf, BufMut, Bytes};
use futures::{StreamExt, TryStreamExt, stream};
use tonic::{
    Request, Status, Streaming,
    client::Grpc,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    transport::Channel,
};
use tonic_health::pb::health_client::HealthClient;

use crate::{
    Config, Error, Result, Stream, Transport,
    credentials::Credentials,
    limits::MAX_MESSAGE_BYTES,
    proto::{
        build_service_client::BuildServiceClient, code_service_client::CodeServiceClient,
        command_service_client::CommandServiceClient, daemon_service_client::DaemonServiceClient,
        desktop_service_client::DesktopServiceClient, diff_service_client::DiffServiceClient,
        file_service_client::FileServiceClient, operations_service_client::OperationsServiceClient,
        port_service_client::PortServiceClient, sandbox_service_client::SandboxServiceClient,
        secret_service_client::SecretServiceClient, snapshot_service_client::SnapshotServiceClient,
        template_service_client::TemplateServiceClient, tenant_service_client::TenantServiceClient,
        token_service_client::TokenServiceClient,
    },
    transport,
};

/// The generated stubs, authenticated, with no retries.
#[derive(Clone)]
pub struct Raw {
    channel: Channel,
    credentials: Credentials,
    daemon: Arc<Daemon>,
}

struct Daemon {
    url: String,
    has_answered: AtomicBool,
}

macro_rules! stubs {
    ($($name:ident: $stub:ident),*) => {$(
        pub fn $name(&self) -> $stub<Transport> {
            $stub::new(self.transport()).max_decoding_message_size(MAX_MESSAGE_BYTES)
        }
    )*};
}

impl Raw {
    stubs!(
        builds: BuildServiceClient, code: CodeServiceClient, commands: CommandServiceClient,
        daemon: DaemonServiceClient, desktop: DesktopServiceClient, diffs: DiffServiceClient, files: FileServiceClient,
        health: HealthClient, operations: OperationsServiceClient, ports: PortServiceClient,
        sandboxes: SandboxServiceClient, secrets: SecretServiceClient, snapshots: SnapshotServiceClient,
        templates: TemplateServiceClient, tenants: TenantServiceClient, tokens: TokenServiceClient
    );

    pub fn transport(&self) -> Transport {
        Transport::new(self.channel.clone(), self.credentials.clone())
    }

    /// Makes any call by its path, such as `/sandtree.v1.DaemonService/GetDaemon`, with one encoded message, and
    /// reads its answers to the end.
    pub async fn call(&self, path: &str, message: Bytes) -> Result<Vec<Bytes>> {
        self.open(path, vec![message]).await?.try_collect().await
    }

    /// As [`call`](Self::call), for a call that takes several messages or whose answers never end.
    pub async fn open(&self, path: &str, messages: Vec<Bytes>) -> Result<Stream<Bytes>> {
        let parsed = path.parse().ok().filter(|_| path.starts_with('/'));
        let path = parsed.ok_or_else(|| Error::Invalid(format!("{path:?} is not a call's path")))?;
        let mut grpc = Grpc::new(self.transport()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let response = async {
            grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
            grpc.streaming(Request::new(stream::iter(messages)), path, BytesCodec).await
        };
        Ok(self.stream(self.check(response.await)?.into_inner(), |message| message))
    }

    pub(crate) fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            credentials: Credentials::new(&config.token, config.tenant.as_deref())?,
            channel: transport::channel(config)?,
            daemon: Arc::new(Daemon { url: config.url.clone(), has_answered: false.into() }),
        })
    }

    pub(crate) fn with_token(&self, token: &str) -> Result<Self> {
        Ok(Self { credentials: Credentials::new(token, None)?, ..self.clone() })
    }

    pub(crate) fn with_tenant(&self, name: &str) -> Result<Self> {
        Ok(Self { credentials: self.credentials.with_tenant(name)?, ..self.clone() })
    }

    pub(crate) fn url(&self) -> &str {
        &self.daemon.url
    }

    pub(crate) fn has_answered(&self) -> bool {
        self.daemon.has_answered.load(Ordering::Relaxed)
    }

    /// Every result from the wire passes through here, to record that the daemon has answered.
    pub(crate) fn check<T>(&self, result: Result<T, Status>) -> Result<T> {
        let result = result.map_err(|status| Error::from_status(status, self.url()));
        if !matches!(result, Err(Error::Unreachable { .. })) {
            self.daemon.has_answered.store(true, Ordering::Relaxed);
        }
        result
    }

    pub(crate) fn stream<M: Send + 'static, T: 'static>(
        &self,
        messages: Streaming<M>,
        convert: fn(M) -> T,
    ) -> Stream<T> {
        let raw = self.clone();
        messages.map(move |message| raw.check(message)).map_ok(convert).boxed()
    }
}

struct BytesCodec;

impl Codec for BytesCodec {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for BytesCodec {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(message);
        Ok(())
    }
}

impl Decoder for BytesCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
