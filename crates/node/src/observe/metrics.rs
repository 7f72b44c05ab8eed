//! Prometheus metrics. Every label that is counted here is one of the program's own words, so their number is bounded.

use std::{sync::atomic::AtomicU64, time::Duration};

use prometheus_client::{
    encoding::prometheus_text,
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};
use sandtree_common::{Error, Result};
use sandtree_proto::v1::{AuditEntry, AuditOutcome};

const SECONDS: [f64; 14] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0];
const EGRESS_ACTIONS: [&str; 6] = ["resolve", "connect", "close", "intercept", "request", "send"];

type Labels<const N: usize> = [(&'static str, &'static str); N];
type Times = Family<Labels<1>, Histogram>;

pub struct Metrics {
    calls: Family<Labels<2>, Counter>,
    call_times: Times,
    step_times: Times,
    egress: Family<Labels<2>, Counter>,
    egress_bytes: Family<Labels<1>, Counter>,
    pub left_out: Counter,
    pub pushed_out: Counter,
}

impl Metrics {
    pub fn new() -> Self {
        let times = || Times::new_with_constructor(|| Histogram::new(SECONDS));
        let (calls, egress, egress_bytes, left_out, pushed_out) = Default::default();
        Self { calls, call_times: times(), step_times: times(), egress, egress_bytes, left_out, pushed_out }
    }

    pub fn count_call(&self, method: &'static str, code: &'static str, took: Duration) {
        self.calls.get_or_create(&[("method", method), ("code", code)]).inc();
        self.call_times.get_or_create(&[("method", method)]).observe(took.as_secs_f64());
    }

    pub fn time_step(&self, step: &'static str, took: Duration) {
        self.step_times.get_or_create(&[("step", step)]).observe(took.as_secs_f64());
    }

    pub fn count_connection(&self, entry: &AuditEntry) {
        for (direction, bytes) in [("sent", entry.sent_bytes), ("received", entry.received_bytes)] {
            self.egress_bytes.get_or_create(&[("direction", direction)]).inc_by(bytes);
        }
        let outcome = match entry.outcome() {
            AuditOutcome::Ok => "ok",
            AuditOutcome::Refused => "refused",
            _ => "failed",
        };
        let action = EGRESS_ACTIONS.into_iter().find(|action| *action == entry.action).unwrap_or("other");
        self.egress.get_or_create(&[("action", action), ("outcome", outcome)]).inc();
    }

    pub fn scrape(&self) -> Scrape {
        let mut all = Registry::with_prefix("sandtree");
        all.register("calls", "Calls that have ended", self.calls.clone());
        all.register("call_duration_seconds", "From a call's start to the end of its answer", self.call_times.clone());
        all.register("vm_step_duration_seconds", "Snapshots, restores and boots", self.step_times.clone());
        all.register("egress", "What sandboxes asked of the outside", self.egress.clone());
        all.register("egress_bytes", "Of outside connections that have closed", self.egress_bytes.clone());
        all.register("audit_left_out_entries", "Never written, in a flood or a fault", self.left_out.clone());
        all.register("audit_pushed_out_entries", "Removed early, to keep the log's size", self.pushed_out.clone());
        Scrape(all)
    }
}

/// One answer to Prometheus.
pub struct Scrape(Registry);

impl Scrape {
    pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

    pub fn gauge(&mut self, name: &str, help: &str, value: f64) {
        let gauge = Gauge::<f64, AtomicU64>::default();
        gauge.set(value);
        self.0.register(name, help, gauge);
    }

    pub fn gauges(&mut self, name: &str, help: &str, label: &'static str, values: Vec<(String, f64)>) {
        let family = Family::<_, Gauge<f64, AtomicU64>>::default();
        for (key, value) in values {
            family.get_or_create(&[(label, key)]).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    pub fn counters(&mut self, name: &str, help: &str, label: &'static str, values: Vec<(String, f64)>) {
        let family = Family::<_, Counter<f64, AtomicU64>>::default();
        for (key, value) in values {
            family.get_or_create(&[(label, key)]).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    pub fn text(&self) -> Result<String> {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.0).map_err(|error| Error::of_host(&error))?;
        Ok(text)
    }
}
