//! One change is one trace, however the change was made.

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_admission::VALIDATE_REPLICA_SET;
use windrose_proto::v1::GetRolloutStatusRequest;
use windrose_sandbox::Sandbox;

use super::trace::{Trace, id_in};
use crate::deploy::{application, label};
use crate::support::{Cli, Grpc, Rest, config_map, eventually, sandbox};

const PLACEMENT_RECONCILE: &str = "placement: reconcile Placement";
const FANOUT_RECONCILE: &str = "fanout: reconcile ManifestWorkReplicaSet";

fn rpc(service: &str, method: &str) -> Vec<String> {
    ["gateway", service].map(|component| format!("{component}: windrose.v1.{method}")).into()
}

/// Waits until the trace leads from `start`, through fan-out and the agent, to the cluster's outcome.
async fn reaches(sandbox: &Sandbox, id: &str, start: &[String], cluster: &str, verb: &str) -> Trace {
    let outcome = format!("status: {cluster} is healthy: aggregate status");
    let (path, trace) = eventually(async || {
        let trace = Trace::read(sandbox.jaeger(), id).await?;
        Ok((trace.path_to(&outcome)?, trace))
    })
    .await;
    let delivery = [
        FANOUT_RECONCILE.to_owned(),
        format!("fanout: {cluster}: {verb} ManifestWork"),
        format!("agent: {cluster}: apply ManifestWork"),
        outcome.clone(),
    ];
    assert_eq!(path, [start, &delivery].concat());
    assert_eq!(trace.0.iter().filter(|span| span.name == outcome).count(), 1);
    trace
}

async fn trace_of_rollout(sandbox: &Sandbox, name: &str) -> String {
    let grpc = Grpc::of(sandbox);
    let request =
        GetRolloutStatusRequest { namespace: "default".into(), name: name.into(), ..Default::default() };
    let answer = grpc.status().get_rollout_status(grpc.request(request)).await.unwrap();
    answer.into_inner().status.unwrap().trace_id
}

#[tokio::test]
async fn an_apply_is_one_trace_and_a_later_edit_is_another() {
    let sandbox = sandbox().await;
    let applied = Cli(sandbox).ok("apply -f examples/hello.yaml").await;
    let first = applied.split_once("rollout default/hello created, trace ").unwrap().1.trim();
    Cli(sandbox).ok("rollout status hello --timeout 3m").await;
    let mut start = rpc("fanout", "RolloutService/ApplyRollout");
    start.push("fanout: write ManifestWorkReplicaSet to Kubernetes".to_owned());
    reaches(sandbox, first, &start, "cluster1", "create").await;
    let trace = reaches(sandbox, first, &start, "cluster2", "create").await;
    for (span, key, value) in [
        (&*start[0], "rpc.system", json!("grpc")),
        (&start[0], "rpc.service", json!("windrose.v1.RolloutService")),
        (&start[0], "rpc.grpc.status_code", json!(0)),
        (&start[0], "service.namespace", json!("windrose")),
        (FANOUT_RECONCILE, "k8s.namespace.name", json!("default")),
        ("fanout: PATCH manifestworkreplicasets", "http.request.method", json!("PATCH")),
        ("fanout: PATCH manifestworkreplicasets", "server.address", json!("127.0.0.1")),
        ("agent: cluster2: apply ManifestWork", "k8s.cluster.name", json!("cluster2")),
    ] {
        assert_eq!(trace.span(span).unwrap().tag(key), &value, "{key} of {span}");
    }
    let review = format!("webhook: POST {VALIDATE_REPLICA_SET}");
    let found = eventually(async || Trace::read(sandbox.jaeger(), first).await?.path_to(&review)).await;
    assert_eq!(found, [&start[..], std::slice::from_ref(&review)].concat());
    assert!(!format!("{trace:?}").contains(sandbox.token()));
    assert!(Cli(sandbox).ok("apply -f examples/hello.yaml").await.contains("hello unchanged"));

    // The `traceparent` of the apply is still on the object, and must not claim this change.
    let patch = r#"[{"op": "add", "path": "/spec/manifestWorkTemplate/workload/manifests/1/spec/replicas", "value": 1}]"#;
    let edit = ["patch", "mwrs", "hello", "--type=json", "-p", patch, "-o", "json"];
    let edited: Value = serde_json::from_str(&sandbox.hub().kubectl(edit).await.unwrap()).unwrap();
    assert_eq!(id_in(&edited["metadata"]["annotations"]["windrose.dev/traceparent"]).unwrap(), first);
    let later = eventually(async || {
        let id = trace_of_rollout(sandbox, "hello").await;
        ensure!(id != first, "the status service has not seen the edit");
        Ok(id)
    })
    .await;
    for cluster in ["cluster1", "cluster2"] {
        reaches(sandbox, &later, &[], cluster, "update").await;
    }
    let trace = Trace::read(sandbox.jaeger(), first).await.unwrap();
    assert!(trace.span("fanout: cluster1: update ManifestWork").is_err());
}

#[tokio::test]
async fn a_label_that_moves_a_workload_is_one_trace() {
    let sandbox = sandbox().await;
    for cluster in ["cluster1", "cluster2", "cluster3"] {
        label(sandbox, cluster, "moving=yes").await;
    }
    let mut file: Value = serde_json::from_str(&application("moving", &[config_map("moving", "1")])).unwrap();
    file["items"][0]["spec"]["numberOfClusters"] = 1.into();
    Cli(sandbox).run("apply -f -", &file.to_string()).await.unwrap();

    let hub = Rest::of(sandbox.hub());
    let api = "/apis/cluster.open-cluster-management.io/v1beta1/namespaces/default";
    // The cluster that has the workload once it has left `former`, and the trace of that decision.
    let settled = async |former: &str| {
        eventually(async || {
            let works = hub.list("/apis/work.open-cluster-management.io/v1/manifestworks").await?;
            let mut ours =
                works.iter().filter(|work| work["metadata"]["name"].as_str().unwrap().starts_with("moving"));
            let (Some(work), None) = (ours.next(), ours.next()) else { anyhow::bail!("not one work") };
            let cluster = work["metadata"]["namespace"].as_str().unwrap().to_owned();
            ensure!(cluster != former, "it is still on {former}");
            let placement = hub.get(&format!("{api}/placements/moving")).await?;
            Ok((cluster, id_in(&placement["status"]["traceparent"])?))
        })
        .await
    };
    let (mut former, _) = settled("").await;
    for by_rpc in [true, false] {
        Cli(sandbox).ok("rollout status moving --timeout 3m").await;
        let mut start = Vec::new();
        if by_rpc {
            Cli(sandbox).ok(&format!("cluster label {former} moving-")).await;
            start = rpc("registration", "ClusterService/LabelCluster");
        } else {
            label(sandbox, &former, "moving-").await;
        }
        start.push(PLACEMENT_RECONCILE.to_owned());
        let (cluster, id) = settled(&former).await;
        let trace = reaches(sandbox, &id, &start, &cluster, "create").await;
        assert!(
            trace.span(FANOUT_RECONCILE).unwrap().links.contains(&trace_of_rollout(sandbox, "moving").await)
        );
        let removal = format!("fanout: {former}: delete ManifestWork");
        eventually(async || Trace::read(sandbox.jaeger(), &id).await?.path_to(&removal)).await;
        former = cluster;
    }
}

#[tokio::test]
async fn a_denial_is_traced_from_the_call_to_the_revoked_permissions() {
    let sandbox = sandbox().await;
    let hub = Rest::of(sandbox.hub());
    let clusters = "/apis/cluster.open-cluster-management.io/v1/managedclusters";
    let cluster = json!({"apiVersion": "cluster.open-cluster-management.io/v1", "kind": "ManagedCluster",
                         "metadata": {"name": "traced"}, "spec": {"hubAcceptsClient": true}});
    hub.create(clusters, cluster).await;
    let path = format!("{clusters}/traced");
    eventually(async || {
        let status = hub.get(&path).await?["status"].to_string();
        ensure!(status.contains("HubClusterAdminAccepted"), "{status}");
        Ok(())
    })
    .await;
    Cli(sandbox).ok("cluster deny traced").await;
    let id =
        id_in(&hub.get(&path).await.unwrap()["metadata"]["annotations"]["windrose.dev/traceparent"]).unwrap();
    let revocation = "registration: DELETE rolebindings";
    let found = eventually(async || Trace::read(sandbox.jaeger(), &id).await?.path_to(revocation)).await;
    let reconcile = ["registration: traced: deny ManagedCluster", revocation].map(String::from);
    assert_eq!(found, [rpc("registration", "ClusterService/DenyCluster"), reconcile.into()].concat());
    hub.delete(&path).await;
}
