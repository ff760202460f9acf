//! Reports success for the clusters that exist on the hub only.

use std::collections::HashMap;
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{FLEET, WORKS};
use crate::support::Rest;

const RETRY: Duration = Duration::from_millis(500);

/// Writes a healthy status to the works of the simulated clusters, after a random delay.
pub(super) struct StatusSimulator {
    hub: Rest,
    rng: fastrand::Rng,
    longest_delay: Duration,
    /// The pending reports, by the work's path. The next write to a work cancels its report.
    reporting: HashMap<String, AbortOnDropHandle<()>>,
}

impl StatusSimulator {
    pub(super) fn new(hub: Rest, seed: u64, longest_delay: Duration) -> Self {
        Self { hub, rng: fastrand::Rng::with_seed(seed), longest_delay, reporting: HashMap::new() }
    }

    /// Called for each write to a work. `waiting` is the work, if it needs a report.
    pub(super) fn observe_write(
        &mut self,
        cluster: &str,
        name: &str,
        revision: i64,
        waiting: Option<&Value>,
    ) {
        let path = format!("{WORKS}/v1/namespaces/{cluster}/manifestworks/{name}/status");
        self.reporting.remove(&path);
        let Some(work) = waiting.filter(|_| cluster.starts_with(FLEET)) else { return };
        let conditions = ["Applied", "Available"].map(|r#type| {
            json!({"type": r#type, "status": "True", "reason": "Simulated", "message": "",
                   "observedGeneration": work["metadata"]["generation"],
                   "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now())})
        });
        let report = json!({"metadata": {"resourceVersion": revision.to_string()}, "status": {"conditions": conditions}});
        let hub = self.hub.clone();
        let key = path.clone();
        let delay = self.longest_delay.mul_f64(self.rng.f64());
        let task = tokio::spawn(async move {
            sleep(delay).await;
            // In a task of its own, because dropping a request closes its connection.
            let send = || {
                let hub = hub.clone();
                let path = path.clone();
                let report = report.clone();
                tokio::spawn(async move { hub.send(Method::PATCH, &path, Some(report)).await })
            };
            while !matches!(send().await, Ok(Ok(_))) {
                sleep(RETRY).await;
            }
        });
        self.reporting.insert(key, AbortOnDropHandle::new(task));
    }
}
