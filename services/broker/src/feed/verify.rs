//! Delays a plan that could make an agent delete until the cache is verified against the API server.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};
use windrose_controller::Backoff;

use super::plan::{SendPlan, VerifyScope, has_caught_up};
use crate::source::{Source, SourceObject};
use crate::subscriptions::Subscription;

/// How long the cache gets to catch up with one live read.
const CATCH_UP_BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(500), limit: Duration::from_secs(8) };

/// Plans again, from objects that are verified to be up to date.
pub(super) async fn verified_plan(
    scope: VerifyScope,
    source: Arc<dyn Source>,
    subscription: Arc<Subscription>,
    plan_for: impl Fn(&[Arc<SourceObject>]) -> SendPlan,
) -> SendPlan {
    // Verifying a whole fleet's planned works takes few reads, while its ManifestWorks take one for each cluster.
    if let Some(planned_source) = source.planned().filter(|_| scope == VerifyScope::Planned) {
        let planned = verified_objects(planned_source, &subscription).await;
        let others =
            source.list_cached(&subscription.cluster).into_iter().filter(|desired| !desired.is_planned());
        let plan = plan_for(&others.chain(planned).collect::<Vec<_>>());
        if plan.verify != VerifyScope::All {
            return plan;
        }
    }
    plan_for(&verified_objects(&*source, &subscription).await)
}

/// Returns the cached objects once they are known to be no older than this call. A replica that cannot reach the API
/// server, or whose watch lags, waits here.
async fn verified_objects(source: &dyn Source, subscription: &Subscription) -> Vec<Arc<SourceObject>> {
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
                sleep(CATCH_UP_BACKOFF.after(attempts)).await;
                continue;
            }
        };
        let deadline = Instant::now() + CATCH_UP_BACKOFF.after(attempts);
        loop {
            let now = source.list_cached(cluster);
            if has_caught_up(&before, &live, &now) {
                return now;
            }
            if timeout_at(deadline, subscription.changed.notified()).await.is_err() {
                break;
            }
        }
        if attempts > 1 {
            tracing::warn!(cluster, "holding back events: this replica is behind the API server");
        }
    }
}
