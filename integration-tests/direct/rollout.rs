//! Strategies, gates, values, undo, status queries and traces.

use windrose_proto::v1;

use super::{DirectFixture, WORKS, shop};
use crate::support::{Grpc, eventually};
use crate::telemetry::trace::Trace;

pub(super) async fn passes_its_gates_fails_and_goes_back(stage: &DirectFixture) {
    let cli = stage.cli();
    let grpc = Grpc::of(&stage.sandbox);
    let roll_out = async |version: &str, before: &str| {
        let applied = stage.apply(&shop(version, "shop:1")).await;
        stage.until_rolled_out_contains("shop", "gate sign-off is shut: it needs approval").await;
        stage.until_values("shop", [&format!("{version} on cluster1"), before]).await;
        cli.ok("rollout approve shop").await;
        assert!(cli.ok("rollout status shop --timeout 3m").await.contains("2 of 2 clusters healthy"));
        stage
            .until_values("shop", [&format!("{version} on cluster1"), &format!("{version} on cluster2")])
            .await;
        stage.until_rolled_out_contains("shop", "True Complete").await;
        applied.split_once("trace ").unwrap().1.trim().to_owned()
    };
    let trace = roll_out("v1", "").await;
    assert!(stage.hub.list(WORKS).await.unwrap().is_empty());

    let outcome = "status: cluster1 is healthy: aggregate status";
    let path = eventually(async || Trace::read(stage.sandbox.jaeger(), &trace).await?.path_to(outcome)).await;
    let delivery = [
        "fanout: reconcile ManifestWorkReplicaSet",
        "fanout: cluster1: create ManifestWork",
        "broker: cluster1: send ManifestWork",
        "agent: cluster1: apply ManifestWork",
        outcome,
    ];
    assert!(path[0].starts_with("gateway: ") && path.ends_with(&delivery.map(String::from)), "{path:#?}");

    let scope = Some(v1::Scope { namespace: "default".into(), rollout: "shop".into(), ..Default::default() });
    let request =
        v1::GetFeedbackRequest { name: "ReadyReplicas".into(), scope: scope.clone(), ..Default::default() };
    let feedback = grpc.status().get_feedback(grpc.request(request)).await.unwrap().into_inner();
    assert_eq!(feedback.summary.map(|summary| (summary.reading_count, summary.sum)), Some((2, Some(2))));
    let request = v1::GetClusterStatusRequest { cluster: "cluster2".into(), ..Default::default() };
    let works = grpc.status().get_cluster_status(grpc.request(request)).await.unwrap().into_inner().works;
    assert_eq!(Vec::from_iter(works.iter().map(|work| work.state())), [v1::WorkState::Succeeded]);
    let shown = cli.ok(&format!("get work {} -n cluster2 -o yaml", works[0].work)).await;
    assert!(
        ["v1 on cluster2", "ReadyReplicas", "Available"].iter().all(|expected| shown.contains(expected)),
        "{shown}"
    );

    roll_out("v2", "v1 on cluster2").await;
    let mut broken = shop("v3", "shop:broken");
    let workload = &mut broken["spec"]["manifestWorkTemplate"]["workload"];
    workload["manifests"][1]["spec"]["progressDeadlineSeconds"] = 1.into();
    stage.apply(&broken).await;
    let complaint = cli.run("rollout status shop --timeout 3m", "").await.unwrap_err();
    assert!(complaint.contains("cluster1: Deployment default/shop"), "{complaint}");
    let request = v1::ListFailuresRequest { scope, ..Default::default() };
    let failures = grpc.status().list_failures(grpc.request(request)).await.unwrap().into_inner().failures;
    assert_eq!(
        failures[0].cause.as_ref().and_then(|cause| cause.object.as_ref()).unwrap().kind,
        "Deployment"
    );
    stage.until_values("shop", ["v3 on cluster1", "v2 on cluster2"]).await;
    let request = v1::DiffRolloutRequest {
        namespace: "default".into(),
        rollout: Some(v1::diff_rollout_request::Rollout::Name("shop".into())),
        ..Default::default()
    };
    let diff =
        format!("{:?}", grpc.rollouts().diff_rollout(grpc.request(request)).await.unwrap().into_inner());
    assert!(diff.contains("v2 on cluster2") && diff.contains("v3 on cluster2"), "{diff}");

    cli.ok("rollout abort shop").await;
    stage.until_rolled_out_contains("shop", "every cluster is back at revision 2").await;
    stage.until_values("shop", ["v2 on cluster1", "v2 on cluster2"]).await;
    cli.ok("rollout undo shop --to-revision 1").await;
    stage.until_values("shop", ["v1 on cluster1", "v2 on cluster2"]).await;
    // The plan keeps the revisions that a cluster has, and no others.
    stage.has_shards("shop", "revision", 2).await;
    cli.ok("delete rollout shop").await;
    stage.until_values("shop", ["", ""]).await;
    stage.has_shards("shop", "", 0).await;
}
