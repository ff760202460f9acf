//! One replica set is created, reported healthy and changed, on clusters that have no agents.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Namespace;
use serde_json::{Value, json};
use windrose_api::cluster::{
    CLUSTER_SET_LABEL, ManagedCluster, ManagedClusterSet, ManagedClusterSetBinding, Placement,
};
use windrose_api::crds;
use windrose_api::work::{ManifestWork, ManifestWorkReplicaSet};
use windrose_sandbox::Lab;

use crate::product::{Product, Running};
use crate::site::{Goal, Site, for_each};
use crate::table::{Figure, Row};
use crate::workload::{HOME, conditions, object, template, work};

/// The cluster set, its binding and the placement.
const FLEET: &str = "fleet";
const APPLICATION: &str = "shop";
const WORKS: &str = "/apis/work.open-cluster-management.io/v1/manifestworks";

pub(crate) async fn measure(product: &Product, size: usize) -> Result<Vec<Row>> {
    let lab = Lab::new()?;
    let hub = &Site::start(&lab, "hub", &crds::hub()).await?;
    let clusters: Vec<_> = (1..=size).map(|number| format!("cluster-{number}")).collect();
    add_fleet(hub, &clusters).await?;
    let set = replica_set(APPLICATION, FLEET);
    let exists = || Goal { name: "every work exists", count: size, is_met: &|_| true };

    let roll_out = async |services: &Running| {
        warm_up(hub, size).await?;
        let (requests, cpu) = (hub.requests_when_quiet().await?, services.cpu()?);
        let created = hub.time::<ManifestWork>(hub.create(set.clone()), exists()).await?;
        report_healthy(hub, size).await?;
        let change = hub.merge(&set, json!({"spec": {"manifestWorkTemplate": template(APPLICATION, "2")}}));
        let is_updated = Goal {
            name: "every work is updated",
            count: size,
            is_met: &|it| it.data["spec"]["workload"]["manifests"][0]["data"]["release"] == "2",
        };
        let updated = hub.time::<ManifestWork>(change, is_updated).await?;
        let requests = hub.requests_when_quiet().await? - requests;
        let rows = [
            ("Every work is updated", Figure::Time(updated)),
            ("CPU of the services", Figure::Time(services.cpu()? - cpu)),
            ("Their heap", Figure::Mebibytes(services.heap()?)),
            ("API requests for each cluster", Figure::Quotient(requests / size as f64)),
        ];
        Ok((created, rows))
    };
    let (created, later) = product.hub(&lab, hub)?.during(roll_out).await?;
    let works = hub.rest.list(WORKS).await?.len();
    ensure!(works == size, "{size} clusters have {works} works");

    let barely = for_each(&clusters, async |cluster| hub.create(work(cluster, "bare")).await);
    let floor = hub.time::<ManifestWork>(barely, exists()).await?;
    let first = [
        ("Every work exists", Figure::Time(created)),
        ("A bare client creates the same works", Figure::Time(floor)),
        ("The first over the second", Figure::Quotient(created.div_duration_f64(floor))),
    ];
    Ok(first.into_iter().chain(later).collect())
}

/// All that registration would have written, as far as scheduling reads it.
async fn add_fleet(hub: &Site, clusters: &[String]) -> Result<()> {
    let member =
        json!({"metadata": {"labels": {CLUSTER_SET_LABEL: FLEET}}, "spec": {"hubAcceptsClient": true}});
    for_each(clusters, async |name| {
        hub.create(object::<ManagedCluster>(None, name, member.clone())).await?;
        hub.create(object::<Namespace>(None, name, json!({}))).await
    })
    .await?;
    hub.create(object::<ManagedClusterSet>(None, FLEET, json!({"spec": {}}))).await?;
    let binding =
        object::<ManagedClusterSetBinding>(Some(HOME), FLEET, json!({"spec": {"clusterSet": FLEET}}));
    hub.create(binding.clone()).await?;
    hub.merge(&binding, conditions(&[("Bound", "True")])).await
}

/// No clock starts before the placement has decided and replica sets are answered.
async fn warm_up(hub: &Site, size: usize) -> Result<()> {
    let placement = hub.create(object::<Placement>(Some(HOME), FLEET, json!({"spec": {}})));
    let has_decided = Goal {
        name: "the placement has decided",
        count: 1,
        is_met: &|it| it.data["status"]["numberOfSelectedClusters"] == size,
    };
    hub.time::<Placement>(placement, has_decided).await?;
    let is_answered = Goal {
        name: "a replica set has a status",
        count: 1,
        is_met: &|it| it.data["status"]["conditions"].is_array(),
    };
    let stray = hub.create(replica_set("warm-up", "nowhere"));
    hub.time::<ManifestWorkReplicaSet>(stray, is_answered).await.map(drop)
}

/// In place of the agents. Returns when the replica set has counted every report.
async fn report_healthy(hub: &Site, size: usize) -> Result<()> {
    let works = hub.rest.list(WORKS).await?;
    let healthy = conditions(&[("Applied", "True"), ("Available", "True"), ("Progressing", "False")]);
    let reports = for_each(&works, async |work| hub.merge(work, healthy.clone()).await);
    let is_counted = Goal {
        name: "the replica set counts every work as available",
        count: 1,
        is_met: &|it| it.data["status"]["summary"]["available"] == size,
    };
    hub.time::<ManifestWorkReplicaSet>(reports, is_counted).await.map(drop)
}

fn replica_set(name: &str, placement: &str) -> Value {
    let everywhere = json!({"name": placement, "rolloutStrategy": {"type": "All"}});
    let spec = json!({"placementRefs": [everywhere], "manifestWorkTemplate": template(name, "1")});
    object::<ManifestWorkReplicaSet>(Some(HOME), name, json!({"spec": spec}))
}
