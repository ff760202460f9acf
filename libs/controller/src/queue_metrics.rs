//! The metrics of one queue.

use std::sync::LazyLock;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use tokio::time::Instant;
use windrose_telemetry::metrics::{Durations, register, register_durations};

type Labels<const N: usize> = [(&'static str, &'static str); N];

static DEPTH: LazyLock<Family<Labels<1>, Gauge>> =
    LazyLock::new(|| register("queue_depth", "Keys that are due and wait for a worker"));
static WAITS: LazyLock<Durations<Labels<1>>> =
    LazyLock::new(|| register_durations("queue_wait_seconds", "How long a due key waited for a worker"));
static DURATIONS: LazyLock<Durations<Labels<1>>> =
    LazyLock::new(|| register_durations("reconcile_duration_seconds", "How long a reconcile took"));
static RECONCILES: LazyLock<Family<Labels<2>, Counter>> =
    LazyLock::new(|| register("reconciles", "Reconciles that have ended on this replica"));

pub(crate) struct QueueMetrics {
    depth: Gauge,
    waits: Histogram,
    durations: Histogram,
    successes: Counter,
    failures: Counter,
}

impl QueueMetrics {
    pub(crate) fn new(queue: &'static str) -> Self {
        let label = ("queue", queue);
        let [successes, failures] =
            ["ok", "error"].map(|result| RECONCILES.get_or_create_owned(&[label, ("result", result)]));
        Self {
            depth: DEPTH.get_or_create_owned(&[label]),
            waits: WAITS.get_or_create_owned(&[label]),
            durations: DURATIONS.get_or_create_owned(&[label]),
            successes,
            failures,
        }
    }

    pub(crate) fn set_depth(&self, keys: usize) {
        self.depth.set(keys.try_into().unwrap_or(i64::MAX));
    }

    /// Records that a reconcile starts. Returns the time to pass to [`QueueMetrics::end`].
    pub(crate) fn begin(&self, due_since: Instant) -> Instant {
        let now = Instant::now();
        self.waits.observe((now - due_since).as_secs_f64());
        now
    }

    pub(crate) fn end(&self, began: Instant, succeeded: bool) {
        self.durations.observe(began.elapsed().as_secs_f64());
        if succeeded { &self.successes } else { &self.failures }.inc();
    }
}
