//! How long add-ons take to install, against a bare client that makes the same writes.
//!
//! `cargo bench --bench addons -- [ADD-ONS] [CLUSTERS]`, by default 10 and 1000. Each side gets a
//! fresh hub. The clusters have no agents, so an add-on counts as installed once it has its
//! ManagedClusterAddOn with a status, its RoleBinding, its work and its label on the cluster.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use http::{Method, Request};
use kube::Client;
use serde_json::{Value, json};
use windrose_api::{HubService, crds};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{ControlPlane, Controllers, Process, ProcessGroup, Usage};

const EXAMPLE: &str = include_str!("../../examples/addon.yaml");
const ROLE: &str = include_str!("../../examples/addon-role.yaml");
const CLUSTER_API: &str = "cluster.open-cluster-management.io";
/// As many requests as the add-on service has in flight.
const CONCURRENCY: usize = 32;
const QUIET_PERIOD: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
struct Size {
    addons: usize,
    clusters: usize,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut numbers = std::env::args().filter_map(|arg| arg.parse().ok());
    let size = Size { addons: numbers.next().unwrap_or(10), clusters: numbers.next().unwrap_or(1000) };
    println!("{} add-ons over {} clusters", size.addons, size.clusters);
    let (ours, sample) = with_the_service(size).await?;
    let bare = with_a_bare_client(size, &sample).await?;
    println!("bare client: {bare:.1?}\nratio: {:.2}", ours.div_duration_f64(bare));
    Ok(())
}

/// Also returns the objects that the service wrote for the first add-on on the first cluster.
async fn with_the_service(size: Size) -> Result<(Duration, Value)> {
    let process_group = ProcessGroup::new()?;
    let hub = prepare(&process_group, size).await?;
    let client = hub.client()?;
    let service = start(&process_group, &hub, HubService::Addon).await?;
    let began = Instant::now();
    hub.apply(
        (0..size.addons)
            .map(|addon| definition(addon, "ClusterManagementAddOn"))
            .collect::<Result<Vec<_>>>()?,
    )
    .await?;
    until(async || Ok(requests(&service, "POST").await? >= 3 * size.addons * size.clusters)).await?;
    let labels: Vec<_> = (0..size.addons)
        .map(|addon| format!("feature.open-cluster-management.io/addon-addon{addon}"))
        .collect();
    let labelled = format!("/apis/{CLUSTER_API}/v1/managedclusters?labelSelector={}", labels.join(","));
    until(async || Ok(count(&client, &labelled).await? == size.clusters)).await?;
    let elapsed = began.elapsed();
    let works = count(&client, "/apis/work.open-cluster-management.io/v1/manifestworks?").await?;
    ensure!(works == size.addons * size.clusters, "there are {works} works");

    let writes = async || {
        anyhow::Ok(
            requests(&service, "POST").await?
                + requests(&service, "PATCH").await?
                + requests(&service, "DELETE").await?,
        )
    };
    // After a minute each rollout names the cluster that it waits for, since no agent answers.
    until(async || {
        let addons = "/apis/addon.open-cluster-management.io/v1alpha1/clustermanagementaddons";
        let text = send(&client, Method::GET, addons, &Value::Null).await?.to_string();
        Ok(text.matches("; waiting for").count() == size.addons)
    })
    .await?;
    let installing = writes().await?;
    tokio::time::sleep(QUIET_PERIOD).await;
    let peak = Usage::of(service.pid())?.peak >> 20;
    println!("service: {elapsed:.1?}, {installing} writes, peak memory {peak} MiB");
    println!("writes in the next {QUIET_PERIOD:?}: {}", writes().await? - installing);

    let mut sample = Vec::new();
    for (collection, name) in collections("c0").iter().zip([
        "addon0",
        "open-cluster-management:addon0:clusterrole:agent",
        "addon-addon0-deploy-0",
    ]) {
        let mut object = send(&client, Method::GET, &format!("{collection}/{name}"), &Value::Null).await?;
        let kept = ["name", "labels", "annotations", "ownerReferences"];
        object["metadata"]
            .as_object_mut()
            .context("no metadata")?
            .retain(|field, _| kept.contains(&field.as_str()));
        sample.push(object);
    }
    Ok((elapsed, sample.into()))
}

async fn with_a_bare_client(size: Size, sample: &Value) -> Result<Duration> {
    let process_group = ProcessGroup::new()?;
    let hub = prepare(&process_group, size).await?;
    let credentials =
        hub.install_identity(&ServiceIdentity::of_service(HubService::Addon, "windrose-system")).await?;
    let client = &windrose_controller::connect(Some(credentials.kubeconfig())).await?;
    let sample = &sample.to_string();
    let began = Instant::now();
    let pairs = (0..size.addons).flat_map(|addon| (0..size.clusters).map(move |cluster| (addon, cluster)));
    let install = async |(addon, cluster)| {
        let text =
            sample.replace("addon0", &format!("addon{addon}")).replace(":c0:", &format!(":c{cluster}:"));
        let [mut instance, binding, work] = serde_json::from_str::<[Value; 3]>(&text)?;
        let status = instance["status"].take();
        let [instances, bindings, works] = collections(&format!("c{cluster}"));
        send(client, Method::POST, &instances, &instance).await?;
        send(client, Method::POST, &bindings, &binding).await?;
        send(client, Method::PATCH, &format!("{instances}/addon{addon}/status"), &json!({"status": status}))
            .await?;
        send(client, Method::POST, &works, &work).await.map(drop)
    };
    stream::iter(pairs).map(Ok).try_for_each_concurrent(CONCURRENCY, &install).await?;
    let labels = (0..size.addons)
        .map(|addon| (format!("feature.open-cluster-management.io/addon-addon{addon}"), "unreachable"));
    let patch = json!({"metadata": {"labels": labels.collect::<Value>()}});
    let label = async |cluster| {
        send(client, Method::PATCH, &format!("/apis/{CLUSTER_API}/v1/managedclusters/c{cluster}"), &patch)
            .await
            .map(drop)
    };
    stream::iter(0..size.clusters).map(Ok).try_for_each_concurrent(CONCURRENCY, &label).await?;
    Ok(began.elapsed())
}

/// A hub with the clusters, a scheduled placement of them all, and the add-ons' configs.
async fn prepare(process_group: &ProcessGroup, size: Size) -> Result<ControlPlane> {
    let hub = ControlPlane::start(process_group, "hub", &crds::hub(), Controllers::None).await?;
    let client = &windrose_controller::connect(Some(hub.kubeconfig())).await?;
    let join = async |cluster| {
        let metadata =
            json!({"name": format!("c{cluster}"), "labels": {format!("{CLUSTER_API}/clusterset"): "all"}});
        send(client, Method::POST, "/api/v1/namespaces", &json!({"metadata": metadata})).await?;
        let object = json!({"apiVersion": format!("{CLUSTER_API}/v1"), "kind": "ManagedCluster", "metadata": metadata,
                            "spec": {"hubAcceptsClient": true}});
        send(client, Method::POST, &format!("/apis/{CLUSTER_API}/v1/managedclusters"), &object)
            .await
            .map(drop)
    };
    stream::iter(0..size.clusters).map(Ok).try_for_each_concurrent(CONCURRENCY, &join).await?;
    let cluster_set = |kind, spec| json!({"apiVersion": format!("{CLUSTER_API}/v1beta2"), "kind": kind, "metadata": {"name": "all"}, "spec": spec});
    let mut objects = vec![
        cluster_set("ManagedClusterSet", json!({})),
        cluster_set("ManagedClusterSetBinding", json!({"clusterSet": "all"})),
    ];
    objects.push(definition(0, "Placement")?);
    for addon in 0..size.addons {
        for kind in ["ClusterRole", "AddOnTemplate", "AddOnDeploymentConfig"] {
            objects.push(definition(addon, kind)?);
        }
    }
    hub.apply(objects).await?;
    let _scheduler = start(process_group, &hub, HubService::Placement).await?;
    let placement = format!("/apis/{CLUSTER_API}/v1beta1/namespaces/default/placements/everywhere");
    until(async || {
        Ok(send(client, Method::GET, &placement, &Value::Null).await?["status"]["numberOfSelectedClusters"]
            == size.clusters)
    })
    .await?;
    Ok(hub)
}

/// One object of the shipped example under another name, without its hook, to be installed all at once.
fn definition(addon: usize, kind: &str) -> Result<Value> {
    let text = format!("{EXAMPLE}---\n{ROLE}").replace("greeter", &format!("addon{addon}"));
    let mut object = windrose_document::parse(&text)?
        .into_iter()
        .map(|document| document.value)
        .find(|candidate| candidate["kind"] == kind)
        .context("no such kind")?;
    if let Some(Value::Array(manifests)) = object.pointer_mut("/spec/agentSpec/workload/manifests") {
        manifests.retain(|manifest| manifest["kind"] != "Job");
    }
    if kind == "ClusterManagementAddOn" {
        object["spec"]["installStrategy"] =
            json!({"type": "Placements", "placements": [{"namespace": "default", "name": "everywhere"}]});
        object =
            windrose_api::addon::convert(object, windrose_api::addon::ALPHA).map_err(anyhow::Error::msg)?;
    }
    Ok(object)
}

fn collections(cluster: &str) -> [String; 3] {
    [
        format!("/apis/addon.open-cluster-management.io/v1alpha1/namespaces/{cluster}/managedclusteraddons"),
        format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{cluster}/rolebindings"),
        format!("/apis/work.open-cluster-management.io/v1/namespaces/{cluster}/manifestworks"),
    ]
}

async fn start(process_group: &ProcessGroup, hub: &ControlPlane, service: HubService) -> Result<Process> {
    let credentials = hub.install_identity(&ServiceIdentity::of_service(service, "windrose-system")).await?;
    let process_spec = process_group.windrose(
        service.name(),
        Path::new(env!("CARGO_BIN_EXE_windrose")),
        ["serve", service.name()],
    )?;
    process_spec
        .flag("--kubeconfig", credentials.kubeconfig())
        .flag("--namespace", "windrose-system")
        .flag("--listen", process_group.reserve_address()?.to_string())
        .start()
        .await
}

/// Like the service, asks for only metadata in the response to a write.
async fn send(client: &Client, method: Method, path: &str, body: &Value) -> Result<Value> {
    let content_type =
        if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let accept = if body.is_null() {
        "application/json"
    } else {
        "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
    };
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header("content-type", content_type)
        .header("accept", accept);
    let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
    client.request(request.body(body)?).await.with_context(|| path.to_owned())
}

async fn count(client: &Client, list: &str) -> Result<usize> {
    let request = Request::get(list)
        .header("accept", "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1");
    Ok(client.request::<Value>(request.body(Vec::new())?).await?["items"].as_array().map_or(0, Vec::len))
}

/// How many requests with this method the service has made, apart from those for its own lease.
async fn requests(service: &Process, method: &str) -> Result<usize> {
    let metrics = service.admin_get("/metrics").await?;
    let lines = metrics
        .lines()
        .filter(|line| line.contains("kubernetes_requests") && line.contains(&format!("\"{method}\"")))
        .filter(|line| !line.contains("\"leases\""));
    Ok(lines.filter_map(|line| line.rsplit(' ').next()?.parse::<usize>().ok()).sum())
}

async fn until(holds: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !holds().await? {
        ensure!(began.elapsed() < Duration::from_secs(3600), "gave up waiting");
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}
