//! `GET /metrics`: what the daemon has counted, and what is read when Prometheus asks.

use sandtree_common::Result;
use sandtree_node::observe::Scrape;
use sandtree_proto::v1;
use tonic::body::Body;

use super::{Call, gate::plain, status::to_status};

/// The first so many tenants that the daemon saw have their names in the metrics. The others are added up.
const NAMED_TENANTS: usize = 100;
const OTHER_TENANTS: &str = "(other)";

/// Each tenant's label in the metrics, given the oldest first.
fn labelled<T>(tenants: impl IntoIterator<Item = (String, T)>) -> Vec<(String, T)> {
    let label = |(place, (tenant, value))| (if place < NAMED_TENANTS { tenant } else { OTHER_TENANTS.into() }, value);
    tenants.into_iter().enumerate().map(label).collect()
}

/// Answers `GET /metrics`, for a caller who is known to be an admin.
pub async fn metrics(call: Call) -> http::Response<Body> {
    let mut response = match scrape(call).await {
        Ok(text) => http::Response::new(Body::new(text)),
        Err(error) => return plain(http::StatusCode::INTERNAL_SERVER_ERROR, to_status(error).message()),
    };
    response.headers_mut().insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static(Scrape::CONTENT_TYPE));
    response
}

async fn scrape(Call { api, context }: Call) -> Result<String> {
    let mut scrape = api.node.observer().scrape();
    scrape.gauges("build_info", "The daemon's version", "version", vec![(env!("CARGO_PKG_VERSION").into(), 1.0)]);

    let name = |state: v1::SandboxState| state.as_str_name().trim_start_matches("SANDBOX_STATE_").to_lowercase();
    let every_state = (1..).map_while(|number| v1::SandboxState::try_from(number).ok()).map(|state| (name(state), 0.0));
    let found = context.sandbox_states()?.into_iter().map(|state| (name(state), 1.0));
    scrape.gauges("sandboxes", "Sandboxes in each state", "state", every_state.chain(found).collect());

    let node = context.node_info().await?;
    for (name, help, value) in [
        ("store_free_bytes", "Free space in the store", node.free_bytes),
        ("store_reserve_bytes", "With less free, snapshots and creates fail", node.reserve_bytes),
        ("admission_capacity_bytes", "The memory that sandboxes may hold", node.capacity_mib << 20),
        ("admission_admitted_bytes", "The memory that sandboxes hold", node.admitted_mib << 20),
        ("admission_warm_bytes", "The memory that warm pools hold", node.warm_mib << 20),
        ("admission_waiting_calls", "Calls that wait for memory", node.waiting_calls as u64),
    ] {
        scrape.gauge(name, help, value as f64);
    }

    type Column = (&'static str, &'static str, fn(&v1::TenantUsage) -> f64);
    fn used(holding: Option<v1::Holding>) -> f64 {
        holding.unwrap_or_default().used as f64
    }
    let gauges: [Column; 3] = [
        ("tenant_sandboxes", "A tenant's sandboxes", |usage| used(usage.sandboxes)),
        ("tenant_memory_bytes", "The memory that a tenant's sandboxes hold", |usage| used(usage.memory_bytes)),
        ("tenant_stored_bytes", "What a tenant has in the store", |usage| used(usage.stored_bytes)),
    ];
    let counters: [Column; 6] = [
        ("tenant_running_seconds", "How long a tenant's sandboxes have run", |usage| usage.running_seconds),
        ("tenant_cpu_seconds", "The CPU time of a tenant's sandboxes", |usage| usage.cpu_seconds),
        ("tenant_memory_byte_seconds", "Memory size times running time", |usage| {
            usage.memory_gib_seconds * f64::from(1 << 30)
        }),
        ("tenant_calls", "A tenant's calls", |usage| usage.calls as f64),
        ("tenant_sent_bytes", "To the outside", |usage| usage.sent_bytes as f64),
        ("tenant_received_bytes", "From the outside", |usage| usage.received_bytes as f64),
    ];
    let tenants = context.usage(context.totals(true).await?).await?;
    let tenants = labelled(tenants.into_iter().map(|usage| (usage.tenant.clone(), usage)));
    let column = |read: fn(&v1::TenantUsage) -> f64| {
        tenants.iter().map(move |(label, usage)| (label.clone(), read(usage))).collect()
    };
    gauges.into_iter().for_each(|(name, help, read)| scrape.gauges(name, help, "tenant", column(read)));
    counters.into_iter().for_each(|(name, help, read)| scrape.counters(name, help, "tenant", column(read)));
    scrape.text()
}

#[cfg(test)]
mod tests {
    use sandtree_node::observe::Observer;

    use super::*;

    #[test]
    fn tenants_past_the_named_ones_share_one_label() {
        let folder = tempfile::tempdir().unwrap();
        let mut scrape = Observer::open(Default::default(), folder.path()).unwrap().scrape();
        let tenants = labelled((0..NAMED_TENANTS + 2).map(|number| (format!("t{number}"), 1.5)));
        scrape.counters("test", "Help", "tenant", tenants);
        let text = scrape.text().unwrap();
        assert_eq!(text.matches("\nsandtree_test_total{").count(), NAMED_TENANTS + 1);
        assert!(text.contains("\nsandtree_test_total{tenant=\"(other)\"} 3"), "{text}");
    }
}
