//! What the operator does for direct delivery.

use super::hub::{HUB, MANAGER};
use super::*;

pub(super) async fn the_broker_stays_while_it_has_plans(plane: &ControlPlane, rest: &Rest) {
    let [fanout, broker] = ["windrose-fanout", "windrose-broker"].map(|name| deployment(HUB, name));
    let has = |flag: &'static str| move |live: &Value| live["spec"].to_string().contains(flag);
    let drive = async |driver: &str| {
        let gates = json!([{"feature": "CloudEventsDrivers", "mode": "Enable"}]);
        let settings = json!({"workDriver": driver, "featureGates": gates});
        rest.merge(MANAGER, json!({"spec": {"workConfiguration": settings}})).await;
    };
    drive("broker").await;
    wait_for_object(rest, &fanout, has("--work-driver=broker")).await;
    wait_for_object(rest, &broker, has("--client-ca-file")).await;

    put_secret(plane, "windrose-hub-operator", "work-driver-config", "config.yaml", "{}").await;
    drive("mqtt").await;
    wait_for_object(rest, &broker, has("--work-driver=mqtt")).await;

    plane.apply([shard(HUB, "plan")]).await.unwrap();
    drive("kube").await;
    wait_for_condition(rest, MANAGER, "WorkDriverKept", "True DirectReplicaSetsRemain").await;
    wait_for_object(rest, &fanout, |live| !has("--work-driver")(live)).await;
    assert!(has("--work-driver=mqtt")(&rest.get(&broker).await.unwrap()));

    rest.delete(&format!("/api/v1/namespaces/{HUB}/configmaps/windrose-plan-0")).await;
    rest.merge(MANAGER, json!({"spec": {"workConfiguration": {"featureGates": null}}})).await;
    let manager = wait_for_condition(rest, MANAGER, "Applied", "waits for a pod").await;
    assert!(!manager["status"].to_string().contains("WorkDriverKept"), "{}", manager["status"]);
    rest.delete(&secret("windrose-hub-operator", "work-driver-config")).await;
}

pub(super) async fn services_write_only_their_shards(plane: &ControlPlane) {
    for (service, name, is_allowed) in [
        ("fanout", "windrose-plan-1", true),
        ("fanout", "windrose-revision-1", true),
        ("fanout", "grpc-server-config", false),
        ("broker", "windrose-status-1", true),
        ("broker", "windrose-plan-1", false),
    ] {
        let line = format!(
            "-n {HUB} create configmap {name} --dry-run=server \
             --as=system:serviceaccount:{HUB}:windrose-{service}"
        );
        eventually(async || {
            let refusal = plane.kubectl(line.split(' ')).await.err().map(|error| error.to_string());
            let is_right = refusal
                .as_ref()
                .map_or(is_allowed, |message| !is_allowed && message.contains("may write only"));
            ensure!(is_right, "{line}: {refusal:?}");
            Ok(())
        })
        .await;
    }
}
