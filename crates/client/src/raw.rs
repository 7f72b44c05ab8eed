//! Calls as the protocol has them, for what the rest of this crate doesn't offer.

use bytes::{Buf, BufMut, Bytes};
use futures::{TryStreamExt, stream};
use tonic::{
    Request, Status,
    client::Grpc,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};
use tonic_health::pb::health_client::HealthClient;

use crate::{
    Error, Result, Stream, Transport,
    connection::Connection,
    limits::MAX_MESSAGE_BYTES,
    proto::{
        build_service_client::BuildServiceClient, code_service_client::CodeServiceClient,
        command_service_client::CommandServiceClient, daemon_service_client::DaemonServiceClient,
        desktop_service_client::DesktopServiceClient, diff_service_client::DiffServiceClient,
        file_service_client::FileServiceClient, operations_service_client::OperationsServiceClient,
        port_service_client::PortServiceClient, sandbox_service_client::SandboxServiceClient,
        secret_service_client::SecretServiceClient, snapshot_service_client::SnapshotServiceClient,
        template_service_client::TemplateServiceClient, token_service_client::TokenServiceClient,
    },
};

/// The generated stubs, authenticated, with no retries.
#[derive(Clone)]
pub struct Raw(pub(crate) Connection);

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
        templates: TemplateServiceClient, tokens: TokenServiceClient
    );

    pub fn transport(&self) -> Transport {
        self.0.transport()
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
            grpc.streaming(Request::new(stream::iter(messages)), path, Verbatim).await
        };
        Ok(self.0.stream(self.0.check(response.await)?.into_inner(), |message| message))
    }
}

struct Verbatim;

impl Codec for Verbatim {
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

impl Encoder for Verbatim {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(message);
        Ok(())
    }
}

impl Decoder for Verbatim {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
