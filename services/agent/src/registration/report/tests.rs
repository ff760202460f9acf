use std::collections::BTreeSet;

use super::*;
use crate::registration::testing::{Call, Server, cluster, options};

const ACCEPTED: &str = "HubAcceptedManagedCluster=True";

/// Its API server answers `/livez` so, and every other probe and write with success.
async fn run_for(seconds: u64, conditions: &str, livez: fn(u64) -> u16) -> Server {
    let server = Server::new(move |path, second| match path {
        "/livez" => Some(livez(second)),
        _ => (["/healthz", "/version"].contains(&path) || path.ends_with("/status")).then_some(200),
    });
    let (member, _seen) = server.member(cluster(&json!({"hubAcceptsClient": true}), conditions));
    let options = options("");
    let registration = server.registration(&options).unwrap();
    timeout(Duration::from_secs(seconds), ClusterReporter::new(&registration, &member, None).run())
        .await
        .unwrap_err();
    server
}

/// Like `True Reason`.
fn availability(write: &Call) -> Option<String> {
    let conditions = write.body["status"]["conditions"].as_array()?;
    let said = conditions.iter().find(|condition| condition["type"] == CLUSTER_AVAILABLE)?;
    Some(format!("{} {}", said["status"].as_str()?, said["reason"].as_str()?))
}

#[tokio::test(start_paused = true)]
async fn an_api_server_is_down_only_after_twenty_seconds_of_failures() {
    let server = run_for(82, ACCEPTED, |second| if second < 60 { 200 } else { 500 }).await;
    assert!(server.calls("GET", "/livez").iter().map(|call| call.at).eq([0, 60, 65, 70, 75, 80]));
    let writes = server.calls("PATCH", "/managedclusters/a/status");
    assert!(writes.iter().all(|write| write.body["metadata"]["resourceVersion"] == "7"));
    let said: Vec<_> =
        writes.iter().filter_map(|write| Some(format!("{}: {}", write.at, availability(write)?))).collect();
    assert_eq!(said, ["0: True ManagedClusterAvailable", "80: False ManagedClusterKubeAPIServerUnavailable"]);
}

#[tokio::test(start_paused = true)]
async fn healthz_stands_in_for_a_livez_that_is_forbidden_or_missing() {
    for livez in [|_| 403, |_| 404] {
        let server = run_for(30, ACCEPTED, livez).await;
        let said = server.calls("PATCH", "/status").last().and_then(availability);
        assert_eq!(said.as_deref(), Some("True ManagedClusterAvailable"));
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_reported_before_acceptance_or_by_a_wrong_clock() {
    for conditions in ["", "HubAcceptedManagedCluster=True ManagedClusterConditionClockSynced=False"] {
        assert!(run_for(30, conditions, |_| 200).await.calls("PATCH", "").is_empty(), "{conditions}");
    }
}

#[tokio::test]
async fn a_namespace_that_is_refused_says_so_and_holds_up_no_other() {
    let label = namespaces::label("https://hub");
    let hash = "74dba50e7b6143c748e753dcf993f6eff30e2ea797a94bd5785cdc53fcc3857";
    assert_eq!(label, format!("clusterset.open-cluster-management.io/{hash}"));
    let server = Server::new(|path, _| Some(if path.ends_with("/refused") { 403 } else { 200 }));
    let mut wanted = ["refused", "other"]
        .map(|name| serde_json::from_value(json!({"name": name, "clusterSet": "s"})).unwrap());
    namespaces::reconcile(&server.client, &label, &BTreeSet::new(), &mut wanted).await.unwrap_err();
    let said = wanted.map(|namespace| {
        namespace
            .conditions
            .get("NamespaceAvailable")
            .map(|condition| (condition.is_true(), condition.reason.clone()))
    });
    assert_eq!(said, [Some((false, "NamespaceApplyFailed".into())), Some((true, "NamespaceApplied".into()))]);
}
