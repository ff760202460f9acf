//! The process's Prometheus metrics.
//!
//! Labels must come from a small fixed set: never the name of a cluster or of a user's object, and
//! nothing that a caller can make up.

use std::fmt::Debug;
use std::hash::Hash;
use std::sync::LazyLock;

use parking_lot::Mutex;
use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

/// Every duration has these buckets, in seconds, so any two can be compared. They range from a response served from a
/// cache to a rollout over a whole fleet.
const BUCKETS: [f64; 16] =
    [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0];

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(|| Mutex::new(Registry::with_prefix("windrose")));

/// A histogram of seconds for each set of labels.
pub type Durations<L> = Family<L, Histogram>;

/// Publishes a new metric as `windrose_<name>`. Meant to initialise a `LazyLock` static.
pub fn register<M: Metric + Clone + Default>(name: &str, help: &str) -> M {
    publish(name, help, M::default())
}

/// Like [`register`], for histograms. The name should end in `_seconds`.
pub fn register_durations<L>(name: &str, help: &str) -> Durations<L>
where
    L: EncodeLabelSet + Clone + Debug + Eq + Hash + Send + Sync + 'static,
{
    publish(name, help, Durations::<L>::new_with_constructor(|| Histogram::new(BUCKETS)))
}

fn publish<M: Metric + Clone>(name: &str, help: &str, metric: M) -> M {
    REGISTRY.lock().register(name, help, metric.clone());
    metric
}

pub(crate) fn render() -> Result<String, std::fmt::Error> {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &REGISTRY.lock())?;
    Ok(text)
}
