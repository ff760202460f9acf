//! The gateway: authentication, and the errors that bad requests get.

mod discovery;
mod permissions;
mod rpc;

use anyhow::ensure;
use serde_json::{Value, json};
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_types::StatusExt;
use windrose_proto::v1::watch_rollouts_response::Change;
use windrose_proto::v1::{self, ApplyRolloutRequest};
use windrose_sandbox::Tool;

use crate::support::{Cli, Grpc, Rest, config_map, eventually, sandbox};

const SERVICES: [&str; 3] =
    ["windrose.v1.PlacementService", "windrose.v1.RolloutService", "windrose.v1.StatusService"];

fn replica_set(name: &str) -> Value {
    json!({
        "apiVersion": "work.open-cluster-management.io/v1alpha1", "kind": "ManifestWorkReplicaSet",
        "metadata": {"name": name},
        "spec": {"placementRefs": [{"name": "nowhere"}],
                 "manifestWorkTemplate": {"workload": {"manifests": [config_map(name, "1")]}}},
    })
}

fn apply(document: &Value) -> ApplyRolloutRequest {
    ApplyRolloutRequest { document: document.to_string(), ..Default::default() }
}

async fn assert_unwritten(name: &str) {
    let path = format!(
        "/apis/work.open-cluster-management.io/v1alpha1/namespaces/default/manifestworkreplicasets/{name}"
    );
    Rest::of(sandbox().await.hub()).ensure_absent(&path).await.unwrap();
}

#[tokio::test]
async fn a_bad_document_is_refused_by_its_field() {
    let grpc = Grpc::of(sandbox().await);
    let strategy = |rollout_strategy| json!({"spec": {"placementRefs": [{"name": "a", "rolloutStrategy": rollout_strategy}]}});
    for (patch, field) in [
        (json!({"kind": "Placement"}), "kind"),
        (json!({"metadata": {"lables": {"a": "b"}}}), "metadata.lables"),
        (json!({"spec": {"placementRef": []}}), "spec.placementRef"),
        (json!({"spec": {"placementRefs": []}}), "spec.placementRefs"),
        (json!({"spec": {"cascadeDeletionPolicy": "Never"}}), "spec.cascadeDeletionPolicy"),
        (json!({"spec": {"manifestWorkTemplate": null}}), "spec.manifestWorkTemplate.workload.manifests"),
        (
            strategy(json!({"type": "Progressive", "progressive": {"minSuccessTime": "soon"}})),
            "spec.placementRefs[0].rolloutStrategy.progressive.minSuccessTime",
        ),
    ] {
        let mut document = replica_set("malformed");
        json_patch::merge(&mut document, &patch);
        let refusal = grpc.rollouts().apply_rollout(grpc.request(apply(&document))).await.unwrap_err();
        assert_eq!(refusal.code(), Code::InvalidArgument, "{refusal}");
        assert_eq!(refusal.get_details_bad_request().unwrap().field_violations[0].field, field);
    }
    assert_unwritten("malformed").await;
}

#[tokio::test]
async fn one_bad_resource_keeps_the_whole_file_from_being_applied() {
    let mut bad = replica_set("second-of-two");
    bad["spec"]["replicas"] = 3.into();
    let file = format!("{}\n{bad}\n", replica_set("first-of-two"));
    let complaint = Cli(sandbox().await).run("apply -f -", &file).await.unwrap_err();
    assert!(
        complaint.contains("standard input:2: rollout default/second-of-two: spec.replicas"),
        "{complaint}"
    );
    assert_unwritten("first-of-two").await;
}

#[tokio::test]
async fn a_rollout_that_cannot_begin_times_out_with_the_reason() {
    let cli = Cli(sandbox().await);
    cli.run("apply -f -", &replica_set("homeless").to_string()).await.unwrap();
    eventually(async || {
        let complaint = cli.run("rollout status homeless --timeout 1s", "").await.unwrap_err();
        ensure!(complaint.contains("not complete after 1s: placement nowhere does not exist"), "{complaint}");
        Ok(())
    })
    .await;
    assert!(cli.run("rollout status absent", "").await.unwrap_err().contains("NotFound"));
}

#[tokio::test]
async fn a_watch_streams_each_change_and_ends_with_the_callers_right() {
    let sandbox = sandbox().await;
    let viewer = sandbox.hub().service_account("watched", "viewer").await.unwrap();
    let kubectl =
        async |line: &str| sandbox.hub().kubectl(line.split(' ').chain(["-n", "watched"])).await.unwrap();
    kubectl("create role viewer --verb=list,watch --resource=manifestworkreplicasets").await;
    kubectl("create rolebinding viewer --role=viewer --serviceaccount=watched:viewer").await;
    let cli = Cli(sandbox);
    let grpc = Grpc::of(sandbox).with_token(viewer.token());
    let request = v1::WatchRolloutsRequest { namespace: "watched".into(), ..Default::default() };
    let stream =
        eventually(async || Ok(grpc.rollouts().watch_rollouts(grpc.request(request.clone())).await?)).await;
    let mut stream = stream.into_inner();
    let mut next = async || stream.message().await.map(|answer| answer.unwrap().change.unwrap());

    assert_eq!(next().await.unwrap(), Change::Synced(true));
    cli.run("apply -n watched -f -", &replica_set("a").to_string()).await.unwrap();
    assert!(matches!(next().await.unwrap(), Change::Rollout(changed) if changed.placements == ["nowhere"]));
    cli.ok("delete rollout a -n watched").await;
    while !matches!(next().await.unwrap(), Change::Deleted(_)) {}
    kubectl("delete rolebinding viewer").await;
    assert_eq!(next().await.unwrap_err().code(), Code::PermissionDenied);
}

#[tokio::test]
async fn health_covers_every_service() {
    let channel = Grpc::of(sandbox().await).channel;
    for service in SERVICES.into_iter().chain([""]) {
        let request = HealthCheckRequest { service: service.into() };
        eventually(async || {
            let answer = HealthClient::new(channel.clone()).check(request.clone()).await?;
            ensure!(answer.get_ref().status() == ServingStatus::Serving, "{service} is not serving");
            assert_eq!(answer.metadata().get("windrose-version").unwrap(), env!("CARGO_PKG_VERSION"));
            Ok(())
        })
        .await;
    }
}

#[tokio::test]
async fn grpcurl_lists_describes_and_calls_by_reflection() {
    let sandbox = sandbox().await;
    let program = Tool::Grpcurl.find().await.unwrap();
    let grpcurl = async |words: &[&str]| {
        let mut command = tokio::process::Command::new(&program);
        command
            .arg("-cacert")
            .arg(sandbox.ca_file())
            .args(["-H", &format!("authorization: Bearer {}", sandbox.token())]);
        let output = command.arg(sandbox.gateway_address().to_string()).args(words).output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let listed = grpcurl(&["list"]).await;
    for (service, method) in SERVICES.into_iter().zip(["ListPlacements", "ListRollouts", "ListWorks"]) {
        assert!(listed.contains(service), "{listed}");
        assert!(grpcurl(&["describe", service]).await.contains(&format!("rpc {method}")));
        assert!(grpcurl(&[&format!("{service}/{method}")]).await.starts_with('{'));
    }
}
