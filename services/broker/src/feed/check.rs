//! Holds a plan that could make an agent delete until the store bears it out.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};
use windrose_controller::Backoff;

use super::plan::{Doubt, Plan, has_caught_up};
use crate::lines::Line;
use crate::source::{Offer, Source};

/// How long memory gets to catch up with one read of the store.
const CATCHING_UP: Backoff = Backoff { first: Duration::from_millis(500), limit: Duration::from_secs(8) };

/// Plans again, from offers that leave no doubt.
pub(super) async fn checked(
    doubt: Doubt,
    source: Arc<dyn Source>,
    line: Arc<Line>,
    plan_for: impl Fn(&[Arc<Offer>]) -> Plan,
) -> Plan {
    // The planned works of a whole fleet take few reads, and its ManifestWorks one for each cluster.
    if let Some(part) = source.planned().filter(|_| doubt == Doubt::Planned) {
        let planned = proven(part, &line).await;
        let others = source.offers(&line.cluster).into_iter().filter(|it| !it.is_planned());
        let plan = plan_for(&others.chain(planned).collect::<Vec<_>>());
        if plan.doubt != Doubt::All {
            return plan;
        }
    }
    plan_for(&proven(&*source, &line).await)
}

/// The offers, once they are known to be no older than this call. A replica that is cut off from its
/// store, or whose watch lags, waits here.
async fn proven(source: &dyn Source, line: &Line) -> Vec<Arc<Offer>> {
    let cluster = &*line.cluster;
    let mut attempts = 0;
    loop {
        attempts += 1;
        let before = source.offers(cluster);
        let stored = match source.stored(cluster).await {
            Ok(stored) => stored,
            Err(error) => {
                tracing::warn!(
                    cluster,
                    error = format!("{error:#}"),
                    "holding back events: cannot check them"
                );
                sleep(CATCHING_UP.after(attempts)).await;
                continue;
            }
        };
        let deadline = Instant::now() + CATCHING_UP.after(attempts);
        loop {
            let now = source.offers(cluster);
            if has_caught_up(&before, &stored, &now) {
                return now;
            }
            if timeout_at(deadline, line.news.notified()).await.is_err() {
                break;
            }
        }
        if attempts > 1 {
            tracing::warn!(cluster, "holding back events: this replica is behind the API server");
        }
    }
}
