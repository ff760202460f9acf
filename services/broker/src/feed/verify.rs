//! Delays a plan that could make an agent delete until the cache is verified against the API server.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};
use windrose_controller::Backoff;

use super::plan::{Doubt, Plan, has_caught_up};
use crate::source::{Offer, Source};
use crate::subscriptions::Line;

/// How long the cache gets to catch up with one live read.
const CATCHING_UP: Backoff = Backoff { first: Duration::from_millis(500), limit: Duration::from_secs(8) };

/// Plans again, from objects that are verified to be up to date.
pub(super) async fn checked(
    scope: Doubt,
    source: Arc<dyn Source>,
    subscription: Arc<Line>,
    plan_for: impl Fn(&[Arc<Offer>]) -> Plan,
) -> Plan {
    // Verifying a whole fleet's planned works takes few reads, while its ManifestWorks take one for each cluster.
    if let Some(planned_source) = source.planned().filter(|_| scope == Doubt::Planned) {
        let planned = proven(planned_source, &subscription).await;
        let others =
            source.list_cached(&subscription.cluster).into_iter().filter(|desired| !desired.is_planned());
        let plan = plan_for(&others.chain(planned).collect::<Vec<_>>());
        if plan.doubt != Doubt::All {
            return plan;
        }
    }
    plan_for(&proven(&*source, &subscription).await)
}

/// Returns the cached objects once they are known to be no older than this call. A replica that cannot reach the API
/// server, or whose watch lags, waits here.
async fn proven(source: &dyn Source, subscription: &Line) -> Vec<Arc<Offer>> {
    let cluster = &*subscription.cluster;
    let mut attempts = 0;
    loop {
        attempts += 1;
        let before = source.list_cached(cluster);
        let live = match source.list_live(cluster).await {
            Ok(live) => live,
            Err(error) => {
                tracing::warn!(
                    cluster,
                    error = format!("{error:#}"),
                    "holding back events: cannot verify the cache against the API server"
                );
                sleep(CATCHING_UP.after(attempts)).await;
                continue;
            }
        };
        let deadline = Instant::now() + CATCHING_UP.after(attempts);
        loop {
            let now = source.list_cached(cluster);
            if has_caught_up(&before, &live, &now) {
                return now;
            }
            if timeout_at(deadline, subscription.news.notified()).await.is_err() {
                break;
            }
        }
        if attempts > 1 {
            tracing::warn!(cluster, "holding back events: this replica is behind the API server");
        }
    }
}
