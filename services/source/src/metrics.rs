//! The service's own metrics.

use std::sync::LazyLock;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use windrose_telemetry::metrics::register;

type Counters = LazyLock<Family<[(&'static str, &'static str); 2], Counter>>;

static FETCHES: Counters =
    LazyLock::new(|| register("source_fetches", "Listings of a repository's versions, and downloads of one"));
static RENDERS: Counters =
    LazyLock::new(|| register("source_renders", "Inputs that were rendered, each to one bundle"));

/// `step` is `list` or `download`.
pub(crate) fn count_fetch<T, E>(step: &'static str, outcome: &Result<T, E>) {
    FETCHES.get_or_create(&[("step", step), result(outcome)]).inc();
}

/// `renderer` is `manifests`, `kustomize` or `helm`.
pub(crate) fn count_render<T, E>(renderer: &'static str, outcome: &Result<T, E>) {
    RENDERS.get_or_create(&[("renderer", renderer), result(outcome)]).inc();
}

fn result<T, E>(outcome: &Result<T, E>) -> (&'static str, &'static str) {
    ("result", if outcome.is_ok() { "ok" } else { "error" })
}
