//! The builder: a process with no privilege that turns OCI images and Dockerfiles into templates.
//!
//! It takes each build from the daemon, together with a token for that build, and then acts only through the public
//! client. It never unpacks an image: each layer is rewritten as a squashfs file, which only guests mount.
//!
//! ```text
//! caller ◀─▶ daemon ◀─▶ job ─┬─ oci ─── a registry, or the caller's files
//!                            └─ dockerfile ─── steps in sandboxes, cached as snapshots
//! ```
//!
//! Each build has a thread, and all but `serve` is blocking code. `serve_recipes` is for another process, which has the
//! operator's rights.

mod dockerfile;
mod failure;
mod job;
mod limits;
mod oci;
mod recipes;
mod source;
mod template;

use std::{convert::Infallible, io, panic::AssertUnwindSafe, path::PathBuf, sync::Arc, time::Duration};

use sandtree_client::Client;
use sandtree_proto::builder::v1::{Order, builder_service_client::BuilderServiceClient, order};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::job::{Job, Workshop};
pub use crate::recipes::serve_recipes;

const RECONNECT: Duration = Duration::from_millis(500);

/// Takes builds for ever, through restarts of the daemon. `client` has the builder's token, and `folder` is its own.
pub async fn serve(client: Client, folder: PathBuf) -> io::Result<Infallible> {
    let workshop = Arc::new(Workshop::open(folder)?);
    loop {
        if take(&client, &workshop).await.is_none() {
            tokio::time::sleep(RECONNECT).await;
        }
    }
}

async fn take(client: &Client, workshop: &Arc<Workshop>) -> Option<()> {
    let (reports, outgoing) = mpsc::channel(job::QUEUED);
    let mut service = BuilderServiceClient::new(client.raw().transport()).max_decoding_message_size(16 << 20);
    let mut orders = service.take_build(ReceiverStream::new(outgoing)).await.ok()?.into_inner();
    let Order { kind: Some(order::Kind::Assignment(assignment)) } = orders.message().await.ok()?? else { return None };
    let job = Job::new(client.with_token(&assignment.token).ok()?, assignment, workshop.clone(), orders, reports);
    let build = move || {
        let built = std::panic::catch_unwind(AssertUnwindSafe(|| template::build(&job)));
        job.finish(built.unwrap_or_else(|_| Err(anyhow::anyhow!("the builder panicked; its log says where"))));
    };
    std::thread::Builder::new().name("build".into()).spawn(build).ok().map(drop)
}
