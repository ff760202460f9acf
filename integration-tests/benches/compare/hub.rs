//! One replica set is created, reported healthy and changed, on clusters that have no agents.

use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Namespace;
use serde_json::{Value, json};
use windrose_api::cluster::{
    CLUSTER_SET_LABEL, ManagedCluster, ManagedClusterSet, ManagedClusterSetBinding, Placement,
};
use windrose_api::crds;
use windrose_api::work::{ManifestWork, ManifestWorkReplicaSet};
use windrose_sandbox::ProcessGroup;

use crate::cluster::{BenchCluster, Goal, for_each};
use crate::product::{Product, ProductProcesses};
use crate::table::{Measurement, Row};
use crate::workload::{HOME, conditions, object, template, work};

/// The name of the cluster set, its binding and the placement.
const FLEET: &str = "fleet";
const APPLICATION: &str = "shop";
const BARE: &str = "bare";
const WORKS: &str = "/apis/work.open-cluster-management.io/v1/manifestworks";

/// The cost of writing every work once.
struct WriteCost {
    time: Duration,
    server_cpu: Duration,
}

pub(crate) async fn measure(product: &Product, size: usize) -> Result<Vec<Row>> {
    let clusters: Vec<_> = (1..=size).map(|number| format!("cluster-{number}")).collect();
    let (bare_created, bare_updated) = without_a_product(&clusters).await?;
    let process_group = ProcessGroup::new()?;
    let hub = &start_hub(&process_group, &clusters).await?;
    let replica_set = replica_set(APPLICATION, FLEET);

    let roll_out = async |services: &ProductProcesses| {
        warm_up(hub, size).await?;
        let requests = hub.requests_when_quiet().await?;
        let cpu = services.cpu()?;
        let created = measure_writes(hub, size, "1", hub.create(replica_set.clone())).await?;
        let is_counted = Goal {
            name: "the replica set counts every work as available",
            count: 1,
            is_met: &|live| live.data["status"]["summary"]["available"] == size,
        };
        hub.time::<ManifestWorkReplicaSet>(report_healthy(hub), is_counted).await?;
        let change =
            hub.merge(&replica_set, json!({"spec": {"manifestWorkTemplate": template(APPLICATION, "2")}}));
        let updated = measure_writes(hub, size, "2", change).await?;
        let requests = hub.requests_when_quiet().await? - requests;
        let costs = [
            ("CPU of the services", Measurement::Time(services.cpu()? - cpu)),
            ("Their heap", Measurement::Mebibytes(services.heap()?)),
            ("API requests for each cluster", Measurement::Quotient(requests / size as f64)),
        ];
        Ok((created, updated, costs))
    };
    let (created, updated, costs) = product.hub(&process_group, hub)?.during(roll_out).await?;
    let works = hub.rest.list(WORKS).await?.len();
    ensure!(works == size, "{size} clusters have {works} works");
    let afterwards = create_with_bare_client(hub, &clusters).await?;

    let times = [
        ("Every work exists", created.time),
        ("The API server's CPU for that", created.server_cpu),
        ("A bare client creates them on a fresh hub", bare_created.time),
        ("The API server's CPU for that", bare_created.server_cpu),
        ("A bare client creates them on the used hub", afterwards.time),
        ("The API server's CPU for that", afterwards.server_cpu),
        ("Every work is updated", updated.time),
        ("The API server's CPU for that", updated.server_cpu),
        ("A bare client updates them", bare_updated.time),
        ("The API server's CPU for that", bare_updated.server_cpu),
    ];
    Ok(times.into_iter().map(|(label, time)| (label, Measurement::Time(time))).chain(costs).collect())
}

/// The same steps on a hub of their own, as an API server gets faster with use.
async fn without_a_product(clusters: &[String]) -> Result<(WriteCost, WriteCost)> {
    let process_group = ProcessGroup::new()?;
    let hub = &start_hub(&process_group, clusters).await?;
    let created = create_with_bare_client(hub, clusters).await?;
    report_healthy(hub).await?;
    let change = json!({"spec": template(BARE, "2")});
    let changes = for_each(clusters, async |cluster| hub.merge(&work(cluster, BARE), change.clone()).await);
    Ok((created, measure_writes(hub, clusters.len(), "2", changes).await?))
}

async fn create_with_bare_client(hub: &BenchCluster, clusters: &[String]) -> Result<WriteCost> {
    let creations = for_each(clusters, async |cluster| hub.create(work(cluster, BARE)).await);
    measure_writes(hub, clusters.len(), "1", creations).await
}

/// Measures from the start of `cause` until `count` works have this release.
async fn measure_writes(
    hub: &BenchCluster,
    count: usize,
    release: &str,
    cause: impl Future<Output = Result<()>>,
) -> Result<WriteCost> {
    let goal = Goal {
        name: "every work is written",
        count,
        is_met: &|work| work.data["spec"]["workload"]["manifests"][0]["data"]["release"] == release,
    };
    // Read when the clock starts, after the observer's list.
    let mut before = Duration::ZERO;
    let cause = async {
        before = hub.cpu()?;
        cause.await
    };
    let time = hub.time::<ManifestWork>(cause, goal).await?;
    Ok(WriteCost { time, server_cpu: hub.cpu()? - before })
}

/// Starts a hub with the objects that registration would have written and that scheduling reads.
async fn start_hub(process_group: &ProcessGroup, clusters: &[String]) -> Result<BenchCluster> {
    let hub = BenchCluster::start(process_group, "hub", &crds::hub()).await?;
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
    hub.merge(&binding, conditions(&[("Bound", "True")])).await?;
    Ok(hub)
}

/// No clock starts before the placement has decided and replica sets get a status.
async fn warm_up(hub: &BenchCluster, size: usize) -> Result<()> {
    let placement = hub.create(object::<Placement>(Some(HOME), FLEET, json!({"spec": {}})));
    let has_decided = Goal {
        name: "the placement has decided",
        count: 1,
        is_met: &|live| live.data["status"]["numberOfSelectedClusters"] == size,
    };
    hub.time::<Placement>(placement, has_decided).await?;
    let is_answered = Goal {
        name: "a replica set has a status",
        count: 1,
        is_met: &|live| live.data["status"]["conditions"].is_array(),
    };
    let stray = hub.create(replica_set("warm-up", "nowhere"));
    hub.time::<ManifestWorkReplicaSet>(stray, is_answered).await.map(drop)
}

/// Reports every work as healthy, in place of the agents.
async fn report_healthy(hub: &BenchCluster) -> Result<()> {
    let healthy = conditions(&[("Applied", "True"), ("Available", "True"), ("Progressing", "False")]);
    for_each(hub.rest.list(WORKS).await?, async |work| hub.merge(&work, healthy.clone()).await).await
}

fn replica_set(name: &str, placement: &str) -> Value {
    let everywhere = json!({"name": placement, "rolloutStrategy": {"type": "All"}});
    let spec = json!({"placementRefs": [everywhere], "manifestWorkTemplate": template(name, "1")});
    object::<ManifestWorkReplicaSet>(Some(HOME), name, json!({"spec": spec}))
}
