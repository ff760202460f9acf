//! A Job runs once for each change to its manifest.

use serde_json::{Value, json};

use super::case::Case;
use super::drivers::{Driver, under_each_driver};
use super::objects::*;
use crate::support::condition;

under_each_driver!(a_job_that_removes_itself_or_is_deleted_does_not_run_again);

/// The Job stays unfinished until `suspend` is taken from it on the cluster.
pub(super) fn suspended(job: &Value) -> Value {
    with(job, json!({"spec": {"suspend": true}}))
}

pub(super) async fn resume(case: &Case, job: &Value) {
    case.cluster.merge(job, json!({"spec": {"suspend": false}})).await;
}

async fn a_job_that_removes_itself_or_is_deleted_does_not_run_again(driver: Driver) {
    let (case, agent) = Case::start(driver, "one-run").await;
    let brief = with(&case.job("job"), json!({"spec": {"ttlSecondsAfterFinished": 0}}));
    let work = case.applied(&[&brief], json!({})).await;
    work.until("Progressing", "False").await;
    case.cluster.until(&brief, Value::is_null).await;
    agent.restart().await.unwrap();
    assert!(condition(&work.bump_generation().await, "Available").starts_with("True"));
    case.until_runs("job").await;

    for (tag, runs) in [("job:2", "job job"), ("job:3", "job job job")] {
        work.set_manifests(&[&with(&case.job("job"), image(tag))]).await;
        work.until("Progressing", "False").await;
        case.until_runs(runs).await;
    }
    case.cluster.delete(&brief).await;
    case.cluster
        .merge(&case.applied_works().await[0], json!({"metadata": {"labels": {"touched": "1"}}}))
        .await;
    work.bump_generation().await;
    let status = work.bump_generation().await;
    assert!(condition(&status, "Progressing").starts_with("False"), "{status}");
    case.until_runs("job job job").await;
}

#[tokio::test]
async fn a_result_that_comes_while_the_agent_is_down_is_not_lost() {
    let (case, agent) = Case::start(Driver::Kube, "unseen").await;
    let failing =
        with(&with(&case.job("job"), image("job:broken")), json!({"spec": {"ttlSecondsAfterFinished": 0}}));
    let work = case.applied(&[&suspended(&failing)], json!({})).await;
    agent.kill();
    resume(&case, &failing).await;
    case.cluster.until(&failing, |job| job["metadata"]["deletionTimestamp"].is_string()).await;
    agent.restart().await.unwrap();
    work.until("Degraded", &format!("True ConditionRulesAggregated: Job {}/job: it failed", case.name)).await;
    case.cluster.until(&failing, Value::is_null).await;
    assert!(condition(&work.bump_generation().await, "Degraded").starts_with("True"));
    assert!(case.cluster.get(&failing).await.is_null());

    work.set(json!({"lifecycle": {"retry": 1}})).await;
    work.until("Degraded", "False").await;
    assert_eq!(case.cluster.get(&failing).await["spec"]["suspend"], true);
    work.remove().await;
    assert!(case.cluster.get(&failing).await.is_null(), "its finalizer has stayed");
}

#[tokio::test]
async fn a_new_version_does_not_interrupt_a_running_job() {
    let (case, _agent) = Case::start(Driver::Kube, "running").await;
    // No controller runs this Job, so the test gives it its status.
    let job = with(&case.job("job"), json!({"spec": {"managedBy": "example.com/test"}}));
    let work = case.applied(&[&job], json!({})).await;
    let before = case.cluster.get(&job).await;
    case.cluster
        .set_status(
            &job,
            json!({"active": 1, "ready": 1, "startTime": before["metadata"]["creationTimestamp"]}),
        )
        .await;
    work.set_manifests(&[&with(&job, image("job:2"))]).await;
    let status = work.until("Applied", "Unknown").await;
    assert!(condition(&status, "Applied").ends_with("waits for its earlier run to end"), "{status}");
    assert_eq!(uid(&case.cluster.get(&job).await), uid(&before));
    case.cluster.set_status(&job, json!({"active": 0, "ready": 0})).await;
    work.until("Applied", "True").await;
    assert_ne!(uid(&case.cluster.get(&job).await), uid(&before));
}
