//! What a guest listens on.

use std::{net::IpAddr, sync::Arc};

use futures::TryFutureExt;
use sandtree_common::Result;
use sandtree_proto::v1::ListeningPort;

use crate::{
    errors::{guest_error, unexpected},
    link::Link,
    task::Task,
    wire::{self, outcome, start::Work},
};

/// The kernel keeps 15 bytes of a name, and each may become a replacement character.
const MAX_PROGRAM_BYTES: usize = 64;

pub async fn list(link: Arc<Link>) -> Result<Vec<ListeningPort>> {
    let task = Task::new(link);
    let (started, progress) = (task.start(String::new(), Work::ListPorts(wire::ListPorts {})), task.poll([0, 0], 0));
    let progress = task.link.answered(started.and_then(|_| progress)).await?;
    match progress.outcome.and_then(|outcome| outcome.kind) {
        Some(outcome::Kind::Ports(list)) if is_sound(&list.ports) => Ok(list.ports),
        Some(outcome::Kind::Failure(failure)) => Err(guest_error(failure)),
        _ => Err(unexpected()),
    }
}

fn is_sound(ports: &[ListeningPort]) -> bool {
    let is_sound = |entry: &ListeningPort| {
        super::port(entry.port).is_ok()
            && entry.address.parse::<IpAddr>().is_ok()
            && entry.program.len() <= MAX_PROGRAM_BYTES
    };
    ports.len() <= wire::MAX_LISTED_PORTS && ports.iter().all(is_sound)
}
