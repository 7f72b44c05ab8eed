//! The builder: a process with no privilege that turns OCI images, Dockerfiles and lists of steps into templates, and
//! reads Compose files.
//!
//! It takes each build from the daemon, together with a token for that build, and then acts only through the public
//! client. It never unpacks an image: each layer is rewritten as a squashfs file, which only guests mount.
//!
//! ```text
//! caller ◀─▶ daemon ◀─▶ job ─┬─ oci ─── a registry, or the caller's files
//!                            ├─ dockerfile ─┬─ step ─── steps in sandboxes, cached as snapshots
//!                            ├─ step_list ──┘
//!                            └─ compose ─── builds nothing
//! ```
//!
//! Each build has a thread, and all but `serve` is blocking code. `serve_recipes` is for another process, which has the
//! operator's rights.

mod compose;
mod dockerfile;
mod error;
mod hash;
mod image;
mod job;
mod limits;
mod oci;
mod recipes;
mod shared_state;
mod source;
mod step;
mod step_list;
mod template;
mod text;

use std::{convert::Infallible, io, panic::AssertUnwindSafe, path::PathBuf, sync::Arc};

use sandtree_client::{
    Client,
    proto::{build_spec::Source, build_template_response::Event},
};
use sandtree_proto::builder::v1::{Order, builder_service_client::BuilderServiceClient, order};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::{job::Job, limits::RECONNECT, shared_state::SharedState};
pub use crate::{recipes::serve_recipes, shared_state::erase_tenants};

/// Takes builds for ever, through restarts of the daemon. `client` has the builder's token, and `folder` is its own.
pub async fn serve(client: Client, folder: PathBuf) -> io::Result<Infallible> {
    let shared = Arc::new(SharedState::open(folder)?);
    loop {
        if take_build(&client, &shared).await.is_none() {
            tokio::time::sleep(RECONNECT).await;
        }
    }
}

async fn take_build(client: &Client, shared: &Arc<SharedState>) -> Option<()> {
    let (reports, outgoing) = mpsc::channel(job::QUEUED);
    let mut service = BuilderServiceClient::new(client.raw().transport()).max_decoding_message_size(16 << 20);
    let mut orders = service.take_build(ReceiverStream::new(outgoing)).await.ok()?.into_inner();
    let Order { kind: Some(order::Kind::Assignment(assignment)) } = orders.message().await.ok()?? else { return None };
    let job = Job::new(client.with_token(&assignment.token).ok()?, assignment, shared.clone(), orders, reports);
    let build = move || {
        let built = std::panic::catch_unwind(AssertUnwindSafe(|| run(&job)));
        job.finish(built.unwrap_or_else(|_| Err(anyhow::anyhow!("the builder panicked; its log says where"))));
    };
    std::thread::Builder::new().name("build".into()).spawn(build).ok().map(drop)
}

/// Gives the last response.
fn run(job: &Job) -> anyhow::Result<Event> {
    let built = match &job.spec.source {
        Some(Source::Image(reference)) => oci::pull(job, reference)?,
        Some(Source::LocalImage(tag)) => oci::load(job, tag)?,
        Some(Source::Dockerfile(text)) => dockerfile::build(job, text)?,
        Some(Source::Steps(steps)) => step_list::build(job, steps)?,
        Some(Source::Compose(file)) => return compose::read(file).map(Event::Compose),
        None => return Err(error::invalid("this builder doesn't know the build's source")),
    };
    template::describe(built, job.spec.template.clone().unwrap_or_default(), job.spec.run_entrypoint)
        .map(Event::Template)
}
