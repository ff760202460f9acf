//! Data loss on the hub. These tests cannot use the shared hub.

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_api::{HubService, crds};
use windrose_rbac::{ServiceIdentity, cluster_agent};
use windrose_sandbox::{ControlPlane, Controllers, ProcessGroup, SYSTEM_NAMESPACE};

use super::case::{Case, cluster_grant};
use super::drivers::Driver;
use super::objects::*;
use crate::support::eventually;
use crate::support::snapshot::Snapshot;

#[tokio::test]
async fn an_older_snapshot_or_a_deleted_crd_costs_no_object_and_delivery_goes_on() {
    let process_group = ProcessGroup::new().unwrap();
    let hub = ControlPlane::start(&process_group, "hub", &crds::hub(), Controllers::None).await.unwrap();
    let kube = Case::with_hub(&hub, Driver::Kube, "snapshot").await;
    let grpc = Case::with_hub(&hub, Driver::Grpc, "snapshot").await;
    let rules = json!(cluster_agent::work_crd());
    hub.apply(cluster_grant("work-crd", (kube.name, "windrose-agent"), &rules)).await.unwrap();
    let broker_account = hub
        .install_identity(&ServiceIdentity::of_service(HubService::Broker, SYSTEM_NAMESPACE))
        .await
        .unwrap();
    let address = process_group.reserve_address().unwrap();
    let _broker = grpc.world.brokers.replica(address, broker_account.kubeconfig()).start().await.unwrap();
    let _agents = [
        kube.agent(&[]).await,
        grpc.without_leader_election(&grpc.driver_config_for(address)).start().await.unwrap(),
    ];

    let mut works = Vec::new();
    for case in [&kube, &grpc] {
        works.push((case, case.applied(&[&case.map("old", "1")], json!({})).await));
    }
    let snapshot = Snapshot::take(&process_group, &hub).await;
    for (case, work) in &works {
        for value in 2..20 {
            work.set_manifests(&[&case.map("old", &value.to_string()), &case.map("new", "1")]).await;
        }
        work.until("Applied", "True").await;
    }
    snapshot.restore().await;
    for (case, work) in &works {
        work.until("PrunePending", "True WorkRestored").await;
        assert_eq!([case.value("old").await, case.value("new").await], ["1", "1"]);
        work.apply(&[&case.map("old", "later")]).await;
        assert_eq!(case.value("old").await, "later");
        case.cluster.until(&case.map("new", ""), Value::is_null).await;
    }

    let crd = "manifestworks.work.open-cluster-management.io";
    hub.kubectl(["delete", "crd", crd]).await.unwrap();
    for (case, _) in &works {
        let is_untouched = |object: &Value| object["metadata"]["deletionTimestamp"].is_null();
        assert!(case.applied_works().await.iter().map(is_untouched).eq([true]));
        assert_eq!(owners(&case.cluster.get(&case.map("old", "")).await), 1);
    }
    hub.install_crds(&crds::hub()).await.unwrap();
    for (case, _) in &works {
        eventually(async || {
            let applied_works = case.applied_works().await;
            ensure!(
                applied_works[0]["metadata"]["labels"]["windrose.dev/orphaned"] == case.name,
                "{}",
                applied_works[0]
            );
            Ok(())
        })
        .await;
    }
}
