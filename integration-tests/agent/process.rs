//! The agent's start, shutdown and leader election.

use serde_json::json;

use super::case::{Case, cluster_grant};
use super::drivers::{Driver, under_each_driver};
use crate::support::eventually;

under_each_driver!(
    one_replica_leads_and_another_takes_over,
    a_changed_file_ends_the_agent,
    a_missing_file_is_named,
);

async fn one_replica_leads_and_another_takes_over(driver: Driver) {
    let case = Case::new(driver, "replicas").await;
    let start = async || {
        let process_spec = case
            .process_spec(&case.driver_config(), case.world.agent.kubeconfig())
            .flag("--namespace", case.name);
        let times = [("lease-duration", "10s"), ("renew-deadline", "9s"), ("retry-period", "200ms")];
        process_spec
            .args(times.map(|(name, time)| format!("--leader-election-{name}={time}")))
            .start()
            .await
            .unwrap()
    };
    let first = start().await;
    let second = start().await;
    let work = case.applied(&[&case.map("a", "1")], json!({})).await;
    assert!(!second.log().contains("following the hub"), "{}", second.log());
    assert!(first.stop().await.unwrap().success());
    work.apply(&[&case.map("a", "2")]).await;

    let third = start().await;
    second.kill();
    work.apply(&[&case.map("a", "3")]).await;
    let lease = case.object("coordination.k8s.io/v1", "Lease", "work-agent-lock", json!({}));
    case.cluster.merge(&lease, json!({"spec": {"holderIdentity": "usurper"}})).await;
    assert!(!third.exited().await.success());
}

async fn a_changed_file_ends_the_agent(driver: Driver) {
    let case = Case::new(driver, "rotated").await;
    let file = case.world.process_group.scratch().join(case.name);
    std::fs::write(&file, "old").unwrap();
    let agent = case.agent(&["--terminate-on-files", file.to_str().unwrap()]).await;
    std::fs::write(&file, "new").unwrap();
    assert!(agent.exited().await.success(), "{}", agent.log());
}

async fn a_missing_file_is_named(driver: Driver) {
    let case = Case::new(driver, "misconfigured").await;
    let missing = case.world.process_group.scratch().join("missing.yaml");
    let agent = case.without_leader_election(&missing).spawn().unwrap();
    assert!(!agent.exited().await.success());
    assert!(agent.log().contains("missing.yaml"), "{}", agent.log());
}

/// Under the other drivers, the finalizer is the broker's.
#[tokio::test]
async fn nothing_is_applied_until_the_work_has_its_finalizer() {
    let case = Case::new(Driver::Kube, "unheld").await;
    let account = case.world.hub.service_account(case.name, "reader").await.unwrap();
    let allow = async |verbs: &[&str]| {
        let rules =
            json!([{"apiGroups": ["work.open-cluster-management.io"], "resources": ["*"], "verbs": verbs}]);
        case.world.hub.apply(cluster_grant(case.name, (case.name, "reader"), &rules)).await.unwrap();
    };
    allow(&["get", "list", "watch"]).await;
    let agent = case.without_leader_election(account.kubeconfig()).start().await.unwrap();
    let work = case.work(&[&case.map("a", "1")], json!({})).await;
    eventually(async || {
        anyhow::ensure!(agent.log().matches("adding the finalizer").count() >= 2, "{}", agent.log());
        Ok(())
    })
    .await;
    assert_eq!((case.value("a").await, case.applied_works().await), (String::new(), Vec::new()));
    allow(&["*"]).await;
    work.until("Applied", "True").await;
}
