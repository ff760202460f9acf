//! `PlacementService` and `windrose explain`, through the gateway.

use tonic::{Code, Status};
use windrose_proto::v1::explain_placement_request::Placement as Asked;
use windrose_proto::v1::watch_placements_response::Change;
use windrose_proto::v1::{self, ApplyAction, ClusterOutcome};

use super::*;
use crate::support::{Cli, Grpc, sandbox};

fn document(name: &str, spec: &Value) -> String {
    json!({"apiVersion": V1BETA1, "kind": "Placement", "metadata": {"name": name}, "spec": spec}).to_string()
}

async fn apply(grpc: &Grpc, namespace: &str, spec: &Value) -> Result<v1::ApplyPlacementResponse, Status> {
    let request = v1::ApplyPlacementRequest {
        document: document("app", spec),
        namespace: namespace.into(),
        validate_only: false,
    };
    grpc.placements().apply_placement(grpc.request(request)).await.map(tonic::Response::into_inner)
}

fn explain_request(fleet: &Fleet, placement: Asked) -> v1::ExplainPlacementRequest {
    v1::ExplainPlacementRequest {
        namespace: fleet.name.into(),
        placement: Some(placement),
        ..Default::default()
    }
}

async fn explain(
    grpc: &Grpc,
    request: v1::ExplainPlacementRequest,
) -> Result<v1::ExplainPlacementResponse, Status> {
    grpc.placements().explain_placement(grpc.request(request)).await.map(tonic::Response::into_inner)
}

#[tokio::test]
async fn a_placement_is_applied_watched_read_traced_and_deleted() {
    let sandbox = sandbox().await;
    let fleet = Fleet::new(sandbox.hub(), "place-api", 2).await;
    let grpc = Grpc::of(sandbox);
    let namespace = || fleet.name.to_owned();
    let name = || "app".to_owned();
    TestPlacement(&fleet, "all").reaches("1 2").await;
    let request = v1::WatchPlacementsRequest { namespace: namespace(), ..Default::default() };
    let mut watch = grpc.placements().watch_placements(grpc.request(request)).await.unwrap().into_inner();
    let mut next = async || {
        tokio::time::timeout(WAIT_TIMEOUT, watch.message()).await.unwrap().unwrap().unwrap().change.unwrap()
    };
    while next().await != Change::Synced(true) {}

    let refusal = apply(&grpc, fleet.name, &json!({"tolerations": [{"value": "x"}]})).await.unwrap_err();
    assert_eq!(refusal.code(), Code::InvalidArgument);
    assert!(refusal.message().starts_with("spec.tolerations[0].operator: must be Exists"), "{refusal}");
    fleet.hub.ensure_absent(&fleet.placement("app")).await.unwrap();

    let applied = apply(&grpc, fleet.name, &canaries(&["2"])).await.unwrap();
    assert_eq!(applied.action(), ApplyAction::Created);
    let again = apply(&grpc, fleet.name, &canaries(&["2"])).await.unwrap();
    assert_eq!((again.action(), &again.trace_id), (ApplyAction::Unchanged, &applied.trace_id));
    while !matches!(next().await, Change::Placement(changed) if changed.groups.len() == 2) {}
    let request = v1::GetPlacementRequest { namespace: namespace(), name: name() };
    let placement =
        grpc.placements().get_placement(grpc.request(request)).await.unwrap().into_inner().placement.unwrap();
    assert_eq!((placement.selected_cluster_count, placement.conditions.len()), (2, 2));
    assert_eq!(placement.groups[0], v1::DecisionGroup { index: 0, name: "canary".into(), cluster_count: 1 });
    let request = v1::ListPlacementsRequest { namespace: namespace(), ..Default::default() };
    let listed =
        grpc.placements().list_placements(grpc.request(request)).await.unwrap().into_inner().placements;
    assert_eq!(
        listed.into_iter().map(|placement| placement.metadata.unwrap().name).collect::<Vec<_>>(),
        ["all", "app"]
    );

    eventually(async || {
        let trace = sandbox.jaeger().trace(&applied.trace_id).await?;
        let span =
            |name| trace["spans"].as_array().unwrap().iter().find(|span| span["operationName"] == name);
        let spans = span("reconcile Placement").zip(span("write Placement to Kubernetes"));
        ensure!(
            spans.is_some_and(|(child, parent)| child["references"][0]["spanID"] == parent["spanID"]),
            "{trace}"
        );
        Ok(())
    })
    .await;

    let request = v1::DeletePlacementRequest { namespace: namespace(), name: name(), validate_only: false };
    grpc.placements().delete_placement(grpc.request(request)).await.unwrap();
    while !matches!(next().await, Change::Deleted(deleted) if deleted.name == "app") {}
}

#[tokio::test]
async fn explanations_stay_within_the_callers_permissions() {
    let sandbox = sandbox().await;
    let fleet = Fleet::new(sandbox.hub(), "place-access", 3).await;
    let admin = Grpc::of(sandbox);
    TestPlacement(&fleet, "all").reaches("1 2 3").await;
    let saved = explain_request(&fleet, Asked::Name("all".into()));
    let draft = explain_request(&fleet, Asked::Document(document("new", &json!({}))));
    let as_account =
        async |name| admin.with_token(sandbox.hub().service_account(fleet.name, name).await.unwrap().token());
    let stranger = as_account("stranger").await;
    let reader = as_account("reader").await;
    for command in [
        "create role reader --verb=get --resource=placements.cluster.open-cluster-management.io",
        "create rolebinding reader --role=reader --serviceaccount=place-access:reader",
    ] {
        sandbox.hub().kubectl(command.split(' ').chain(["-n", fleet.name])).await.unwrap();
    }

    let first = eventually(async || {
        Ok(explain(&reader, v1::ExplainPlacementRequest { page_size: 2, ..saved.clone() }).await?)
    })
    .await;
    let rest = v1::ExplainPlacementRequest { page_token: first.next_page_token, ..saved.clone() };
    let rest = explain(&reader, rest).await.unwrap();
    let seen: Vec<_> =
        first.clusters.iter().chain(&rest.clusters).map(|entry| entry.cluster.clone()).collect();
    assert_eq!(
        (seen, rest.next_page_token),
        ([1, 2, 3].map(|number| fleet.cluster(number)).to_vec(), String::new())
    );
    let outsider = v1::ExplainPlacementRequest { cluster: "cluster1".into(), ..saved.clone() };
    assert_eq!(explain(&reader, outsider.clone()).await.unwrap().clusters, []);
    assert_eq!(explain(&admin, outsider).await.unwrap().clusters[0].outcome(), ClusterOutcome::NotCandidate);

    let misspelt = explain_request(&fleet, Asked::Document(document("new", &json!({"predicate": []}))));
    for (caller, request, code) in [
        (&admin.with_token("nonsense"), saved.clone(), Code::Unauthenticated),
        (&stranger, saved, Code::PermissionDenied),
        (&reader, draft, Code::PermissionDenied),
        (&admin, explain_request(&fleet, Asked::Name("absent".into())), Code::NotFound),
        (&admin, misspelt, Code::InvalidArgument),
        (
            &admin,
            explain_request(&fleet, Asked::Document(document("new", &json!({})) + &" ".repeat(1 << 20))),
            Code::InvalidArgument,
        ),
        (&admin, v1::ExplainPlacementRequest::default(), Code::InvalidArgument),
    ] {
        assert_eq!(explain(caller, request).await.unwrap_err().code(), code);
    }
}

#[tokio::test]
async fn the_command_explains_a_saved_placement_and_a_draft() {
    let sandbox = sandbox().await;
    let fleet = Fleet::new(sandbox.hub(), "place-cli", 2).await;
    let cli = Cli(sandbox);
    fleet.hub.merge(&cluster_path(&fleet, 1), json!({"metadata": {"labels": {"canary": "yes"}}})).await;
    let mut spec = requiring(&labelled("canary", &["yes"]));
    spec["prioritizerPolicy"] = json!({"configurations": [
        {"scoreCoordinate": {"builtIn": "Balance"}, "weight": 0},
        {"scoreCoordinate": {"builtIn": "Steady"}, "weight": 2}]});
    let app = TestPlacement::new(&fleet, "app", spec).await;
    let placement_decisions = app.reaches("1").await;
    let prints = async |args: &str, input: &str, lines: &[&str]| {
        eventually(async || {
            let printed = cli.run(&format!("explain placement {args} -n place-cli"), input).await.unwrap();
            let squeezed: Vec<_> =
                printed.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
            ensure!(
                lines.iter().all(|line| squeezed.iter().any(|printed_line| printed_line == line)),
                "{printed}"
            );
            Ok(())
        })
        .await;
    };
    let saved = [
        "Sets: place-cli",
        "Selected: 1 (AllDecisionsScheduled)",
        "place-cli-1 yes 0 200 (Steady 100 x 2) passes every test",
        "place-cli-2 no - - label canary is missing",
    ];
    prints("app", "", &saved).await;

    let mut draft = requiring(&labelled("number", &["2"]));
    draft["prioritizerPolicy"] = json!({"mode": "Exact", "configurations": []});
    let changes = [
        "place-cli-1 no (leaves) - - label number is 1, not 2",
        "place-cli-2 yes (joins) 0 - passes every test",
    ];
    prints("-f -", &document("app", &draft), &changes).await;
    assert_eq!(app.decisions().await.unwrap(), placement_decisions);

    let two = format!("{}\n{}", document("a", &json!({"numberOfClusters": -1})), document("b", &json!({})));
    prints("b -f -", &two, &["Selected: 2 (AllDecisionsScheduled)"]).await;
    for (args, expected) in [
        ("-f -", "holds 2 placements"),
        ("a -f -", "misconfigured, and keeps its last decisions: Placement:spec.numberOfClusters"),
        ("absent", "not found"),
        ("app --cluster absent", "there is no cluster absent"),
    ] {
        let input = if args.ends_with('-') { two.as_str() } else { "" };
        let error = cli.run(&format!("explain placement {args} -n place-cli"), input).await.unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    fleet.hub.ensure_absent(&fleet.placement("b")).await.unwrap();
}
