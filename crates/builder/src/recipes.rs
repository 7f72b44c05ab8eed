//! Takes the daemon's orders for recipes, and sends back their progress.

use std::{convert::Infallible, sync::Arc};

use anyhow::Result;
use sandtree_client::{
    Client, ErrorReason,
    proto::{self, BuildProgress, build_template_response::Event},
};
use sandtree_image::Report;
use sandtree_proto::builder::v1::{self as wire, builder_service_client::BuilderServiceClient, order, report};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::limits::RECONNECT;

/// Takes orders for ever. `build` puts the template that it is given the name of, on a thread of its own.
pub async fn serve_recipes<F>(client: Client, build: F) -> Infallible
where
    F: Fn(&str, &dyn Report) -> Result<proto::Template> + Send + Sync + 'static,
{
    let build = Arc::new(build);
    loop {
        let (reports, outgoing) = mpsc::unbounded_channel();
        let mut service = BuilderServiceClient::new(client.raw().transport());
        let order = async {
            let mut orders = service.take_recipe(UnboundedReceiverStream::new(outgoing)).await.ok()?.into_inner();
            let order::Kind::Recipe(name) = orders.message().await.ok()??.kind? else { return None };
            Some((name, orders))
        };
        let Some((name, mut orders)) = order.await else {
            tokio::time::sleep(RECONNECT).await;
            continue;
        };
        // Dropping the orders could end the call before its last report.
        tokio::spawn(async move { while let Ok(Some(_)) = orders.message().await {} });
        let (build, reports) = (build.clone(), Reports(reports));
        std::thread::spawn(move || match build(&name, &reports) {
            Ok(template) => reports.event(Event::Template(template)),
            Err(error) => reports.send(report::Kind::Failure(wire::Failure {
                reason: ErrorReason::BuildFailed.into(),
                message: format!("{error:#}"),
            })),
        });
    }
}

struct Reports(mpsc::UnboundedSender<wire::Report>);

impl Reports {
    /// If the daemon has gone, the build goes on, and fills the cache.
    fn send(&self, kind: report::Kind) {
        let _ = self.0.send(wire::Report { kind: Some(kind) });
    }

    fn event(&self, event: Event) {
        self.send(report::Kind::Response(proto::BuildTemplateResponse { event: Some(event) }));
    }
}

impl Report for Reports {
    fn step(&self, title: &str) {
        self.event(Event::Progress(BuildProgress { step: title.into(), ..Default::default() }));
    }

    fn detail(&self, line: &str) {
        self.event(Event::Progress(BuildProgress { detail: line.into(), ..Default::default() }));
    }

    fn bytes(&self, done_bytes: u64, total_bytes: u64) {
        self.event(Event::Progress(BuildProgress { done_bytes, total_bytes, ..Default::default() }));
    }
}
