//! Lists and releases the planned works (those of direct delivery) of a cluster that is being removed. Only `fanout`
//! writes plan shards, so it is asked to release them, by an annotation on the cluster.

use futures::future::try_join_all;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tonic::Status;
use windrose_grpc_server::{Caller, convert};
use windrose_hub_cache::ownership::RELEASED_ANNOTATION;
use windrose_proto::v1::Workload;
use windrose_shards::{PlannedWork, ShardStore};

use super::remove::{RELEASE_POLL_INTERVAL, RELEASE_TIMEOUT, has_orphan_policy};
use super::update;

/// Reads with the service's own permissions. The caller must have been allowed to list the cluster's ManifestWorks.
pub(super) async fn workloads(
    store: &ShardStore,
    cluster: &str,
    keep: bool,
) -> Result<Vec<(Workload, Value)>, Status> {
    let describe = async |work| {
        let work = store.with_template(work).await.map_err(unreadable)?;
        let spec: Value = work.spec().ok().and_then(|raw| raw.get().parse().ok()).unwrap_or_default();
        let workload = Workload {
            work: work.key.name.to_string(),
            rollout: Some(convert::name(&work.replica_set)),
            objects: Vec::new(),
            kept: has_orphan_policy(&spec) || (keep && is_live(&work)),
        };
        Ok((workload, spec))
    };
    try_join_all(store.works_on(cluster).await.map_err(unreadable)?.into_iter().map(describe)).await
}

/// Waits until the plan shards say to orphan the objects and, unless `force` is set, until the agent has confirmed it.
pub(super) async fn release(
    caller: &Caller,
    store: &ShardStore,
    cluster: &str,
    force: bool,
) -> Result<(), Status> {
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    let mut has_asked = false;
    let is_done =
        |work: &PlannedWork| work.entry.assignment.released && (force || work.to_work().flags.applied);
    loop {
        let works = store.works_on(cluster).await.map_err(unreadable)?;
        let Some(waiting) = works.iter().find(|work| is_live(work) && !is_done(work)) else { return Ok(()) };
        if !std::mem::replace(&mut has_asked, true) {
            let ask = json!({"metadata": {"annotations": {RELEASED_ANNOTATION: "true"}}});
            update(caller, cluster, false, |_| Ok(ask.clone())).await?;
        } else if Instant::now() >= deadline {
            let who = if waiting.entry.assignment.released { "the agent" } else { "the fanout service" };
            return Err(Status::failed_precondition(format!(
                "{who} has not confirmed that it has orphaned the objects of the work {}; nothing was removed",
                waiting.key.name
            )));
        }
        sleep(RELEASE_POLL_INTERVAL).await;
    }
}

fn is_live(work: &PlannedWork) -> bool {
    work.entry.assignment.deleted.is_none()
}

#[allow(clippy::needless_pass_by_value, reason = "it is passed to map_err")]
fn unreadable(error: kube::Error) -> Status {
    Status::unavailable(format!("cannot read the plan shards of direct delivery: {error}"))
}
