//! Taking over a fleet that Open Cluster Management runs, in the middle of a rollout, and giving it back.

mod command;
mod degraded;
mod fleet;
mod node;
mod pod;
mod post_mortem;
mod schemas;
mod snapshot;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, resume_unwind};

use anyhow::ensure;
use futures::FutureExt;
use serde_json::{Value, json};

use self::fleet::{Fleet, FleetCluster, is_condition_true};
use self::pod::Product;
use self::snapshot::FleetSnapshot;
use crate::support::{condition, eventually, upstream};

const SHOP: &str = "/apis/apps/v1/namespaces/shop/deployments/shop";
const REPLICA_SET: &str =
    "/apis/work.open-cluster-management.io/v1alpha1/namespaces/default/manifestworkreplicasets/shop";
const WORKS: &str = "/apis/work.open-cluster-management.io/v1/manifestworks";
const APPLIED_WORKS: &str = "/apis/work.open-cluster-management.io/v1/appliedmanifestworks";
/// This version is served only through a conversion webhook.
const ADDONS: &str = "/apis/addon.open-cluster-management.io/v1beta1/managedclusteraddons";

#[tokio::test]
#[ignore = "needs OCM's programs, in WINDROSE_OCM_BINARIES"]
async fn a_fleet_is_taken_over_mid_rollout_and_given_back() {
    let ocm = upstream::binaries();
    if !upstream::is_in_closed_network().await {
        return;
    }
    let fleet = Box::pin(Fleet::start(&ocm)).await;
    let run = async {
        Box::pin(take_over(&fleet)).await;
        Box::pin(give_back(&fleet)).await;
        Box::pin(take_over_again(&fleet)).await;
        fleet.all_clusters().for_each(|cluster| assert_eq!(cluster.node.state.lock().overlaps, [""; 0]));
    };
    if let Err(panic) = AssertUnwindSafe(run).catch_unwind().await {
        post_mortem::print(&fleet).await;
        resume_unwind(panic);
    }
}

async fn take_over(fleet: &Fleet) {
    fleet.log_stage("OCM joins the clusters, and populates them");
    fleet.join().await;
    let behind = ocm_rolls_out_to_one_cluster(fleet).await;
    // Kubernetes does this after an hour. A cluster that joined since is tied to its agent, which renews its add-ons'
    // certificates.
    fleet.hub.plane.kubectl(["delete", "certificatesigningrequests", "--all"]).await.unwrap();
    let before = FleetSnapshot::of(fleet).await;
    before.assert_complete();

    // One agent goes before the hub and one after it, so each runs under the other product's hub.
    for fleet_cluster in [&fleet.clusters[0], &fleet.hub, &fleet.clusters[1]] {
        command::a_dry_run_writes_nothing(fleet_cluster).await;
        let mut seen = BTreeSet::new();
        while let Some(line) = command::interrupt(fleet_cluster, &mut seen).await {
            fleet.log_stage(&format!("{}: interrupted at: {line}", fleet_cluster.plane.name()));
            before.assert_unchanged(fleet, |_| false).await;
            the_hub_admits_and_converts(&fleet.hub).await;
        }
        assert!(seen.len() > 5, "the command was interrupted only at {seen:?}");
    }
    fleet.log_stage("Windrose holds the rollout where it was");
    runs_alone(fleet, Product::Windrose).await;
    windrose_is_at_work(fleet).await;
    the_hub_admits_and_converts(&fleet.hub).await;
    before.assert_unchanged(fleet, |_| false).await;

    fleet.log_stage("Windrose ends the rollout");
    fleet.clusters.iter().for_each(|cluster| cluster.node.state.lock().unavailable_image = None);
    shop_runs(fleet, 2).await;
    let is_behind = |name: &str| {
        name == format!("{behind} deployments shop/shop")
            || name.starts_with(&format!("hub manifestworks {behind}/shop"))
    };
    before.assert_unchanged(fleet, is_behind).await;
}

/// Runs the manual's own commands, and then has OCM carry another rollout.
async fn give_back(fleet: &Fleet) {
    degraded::degrade_a_work(fleet).await;
    let before = FleetSnapshot::of(fleet).await;
    for fleet_cluster in [&fleet.clusters[0], &fleet.hub, &fleet.clusters[1]] {
        fleet.log_stage(&format!("{}: the way back", fleet_cluster.plane.name()));
        command::go_back(fleet_cluster).await;
    }
    runs_alone(fleet, Product::Ocm).await;
    fleet.log_stage("OCM rolls out again");
    release(fleet, 3).await;
    shop_runs(fleet, 3).await;
    eventually(async || {
        let addons = fleet.hub.rest.list(ADDONS).await?;
        ensure!(
            addons.iter().all(|addon| is_condition_true(addon, "Available")),
            "an add-on is not available"
        );
        Ok(())
    })
    .await;
    the_hub_admits_and_converts(&fleet.hub).await;
    let is_released = |name: &str| {
        name.ends_with("deployments shop/shop")
            || name.starts_with("hub manifestwork") && name.contains("/shop")
    };
    before.assert_unchanged(fleet, is_released).await;
    degraded::a_new_spec_clears_degraded(fleet).await;

    fleet.log_stage("OCM removes the rollout, which no finalizer of ours holds up");
    fleet.hub.rest.delete(REPLICA_SET).await;
    let is_shop = |name: &Value| text(name).starts_with("shop");
    eventually(async || {
        for cluster in &fleet.clusters {
            cluster.rest.ensure_absent("/api/v1/namespaces/shop").await?;
            let applied_works = cluster.rest.list(APPLIED_WORKS).await?;
            ensure!(
                !applied_works.iter().any(|applied_work| is_shop(&applied_work["spec"]["manifestWorkName"])),
                "an AppliedManifestWork is left"
            );
        }
        let works = fleet.hub.rest.list(WORKS).await?;
        ensure!(!works.iter().any(|work| is_shop(&work["metadata"]["name"])), "a work is left");
        fleet.hub.rest.ensure_absent(REPLICA_SET).await
    })
    .await;
}

/// Takes over on top of what the way back has left of Windrose.
async fn take_over_again(fleet: &Fleet) {
    fleet.log_stage("Windrose takes over again");
    let before = FleetSnapshot::of(fleet).await;
    for cluster in fleet.all_clusters() {
        command::run_through(cluster).await;
    }
    runs_alone(fleet, Product::Windrose).await;
    fleet.wait_until_available().await;
    the_hub_admits_and_converts(&fleet.hub).await;
    before.assert_unchanged(fleet, |_| false).await;
}

/// Waits until only this product runs, so that admission and conversion must be its own.
async fn runs_alone(fleet: &Fleet, product: Product) {
    eventually(async || {
        for cluster in fleet.all_clusters() {
            let running = cluster.node.products();
            ensure!(running == [product].into(), "{} runs {running:?}", cluster.plane.name());
        }
        Ok(())
    })
    .await;
}

/// Returns the cluster that the rollout has not reached.
async fn ocm_rolls_out_to_one_cluster(fleet: &Fleet) -> String {
    release(fleet, 1).await;
    shop_runs(fleet, 1).await;
    eventually(async || {
        let addons = fleet.hub.rest.list(ADDONS).await?;
        let is_up = |addon: &&Value| is_condition_true(addon, "Available");
        ensure!(
            addons.iter().filter(is_up).count() == 2,
            "{}",
            json!(addons.iter().map(|addon| &addon["status"]).collect::<Vec<_>>())
        );
        for cluster in &fleet.clusters {
            let secret =
                cluster.rest.get("/api/v1/namespaces/greeter/secrets/greeter-hub-kubeconfig").await?;
            ensure!(secret["data"]["tls.crt"].is_string(), "the add-on has no certificate yet");
        }
        Ok(())
    })
    .await;
    fleet.clusters.iter().for_each(|cluster| cluster.node.state.lock().unavailable_image = Some("shop:2"));
    release(fleet, 2).await;
    eventually(async || {
        let works = fleet.hub.rest.list(WORKS).await?;
        ensure!(works.iter().any(|work| is_condition_true(work, "Progressing")), "no work is in flight");
        match images(fleet).await?.each_ref().map(String::as_str) {
            ["shop:2", "shop:1"] => Ok("cluster2".to_owned()),
            ["shop:1", "shop:2"] => Ok("cluster1".to_owned()),
            other => anyhow::bail!("the clusters run {other:?}"),
        }
    })
    .await
}

async fn release(fleet: &Fleet, version: u8) {
    let yaml = include_str!("workloads.yaml").replace("VERSION", &version.to_string());
    eventually(async || fleet.hub.plane.kubectl_with_input(["apply", "-f", "-"], &yaml).await).await;
}

async fn images(fleet: &Fleet) -> anyhow::Result<[String; 2]> {
    let [first, second] = &fleet.clusters;
    let shops = [first.rest.get(SHOP).await?, second.rest.get(SHOP).await?];
    Ok(shops
        .map(|deployment| text(&deployment["spec"]["template"]["spec"]["containers"][0]["image"]).to_owned()))
}

async fn shop_runs(fleet: &Fleet, version: u8) {
    eventually(async || {
        let images = images(fleet).await?;
        let replica_set = fleet.hub.rest.get(REPLICA_SET).await?;
        ensure!(
            images.iter().all(|image| *image == format!("shop:{version}")),
            "{images:?}: {}",
            replica_set["status"]
        );
        ensure!(is_condition_true(&replica_set, "PlacementRolledOut"), "{}", replica_set["status"]);
        Ok(())
    })
    .await;
}

/// At once, and not eventually: there is no moment without admission or conversion.
async fn the_hub_admits_and_converts(hub: &FleetCluster) {
    assert_eq!(hub.rest.list(ADDONS).await.unwrap().len(), 2);
    let create = async |manifests: Value| {
        let work = json!({
            "apiVersion": "work.open-cluster-management.io/v1",
            "kind": "ManifestWork",
            "metadata": {"name": "probe"},
            "spec": {"workload": {"manifests": manifests}},
        });
        let path = "/apis/work.open-cluster-management.io/v1/namespaces/cluster1/manifestworks?dryRun=All";
        hub.rest.send(http::Method::POST, path, Some(work)).await
    };
    create(json!([{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "probe"}}])).await.unwrap();
    let refusal = create(json!([])).await.unwrap_err().to_string();
    assert!(refusal.contains("denied the request"), "{refusal}");
}

/// Waits until Windrose has reconciled the fleet. Before that, an unchanged fleet proves nothing.
async fn windrose_is_at_work(fleet: &Fleet) {
    fleet.wait_until_available().await;
    eventually(async || {
        for cluster in &fleet.clusters {
            for path in [SHOP.to_owned(), SHOP.replace("deployments/shop", "deployments/cache")] {
                let labels = cluster.rest.get(&path).await?["metadata"]["labels"].take();
                ensure!(labels["windrose.dev/watched"].is_string(), "the agent has not taken up {path}");
            }
        }
        let replica_set = fleet.hub.rest.get(REPLICA_SET).await?;
        ensure!(
            replica_set["status"]["rollout"].is_object()
                && condition(&replica_set, "PlacementRolledOut").starts_with("False"),
            "{}",
            replica_set["status"]
        );
        for work in fleet.hub.rest.list(WORKS).await? {
            let is_rendered = work["metadata"]["annotations"]["windrose.dev/addon-rendering"].is_string();
            ensure!(
                is_rendered || !text(&work["metadata"]["name"]).starts_with("addon-"),
                "{}",
                work["metadata"]
            );
            ensure!(condition(&work, "Applied").starts_with("True"), "{}", work["status"]);
        }
        Ok(())
    })
    .await;
    let home = "namespaces/windrose-hub-operator";
    fleet.hub.rest.get(&format!("/api/v1/{home}/secrets/{}", windrose_install::PULL_SECRET)).await.unwrap();
    let operator = fleet.hub.rest.list(&format!("/apis/apps/v1/{home}/deployments")).await.unwrap();
    assert!(operator[0]["spec"].to_string().contains("--skip-remove-crds"));
}

/// Empty unless it is a string.
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
