//! What an app of 5 MB and 300 objects costs the hub, and one real agent.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use http::Request;
use serde_json::{Map, Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use windrose_api::work::WorkDriver;
use windrose_sandbox::{Options, Sandbox, Usage};

use crate::{BINARY, setup, until};

const CRDS: usize = 10;
const OBJECTS: usize = 300;

pub(crate) async fn run(clusters: usize) -> Result<()> {
    on_the_hub(clusters).await?;
    on_one_cluster().await
}

/// No agent runs, so no work gets a status.
async fn on_the_hub(clusters: usize) -> Result<()> {
    let sandbox = &Sandbox::start(&Options { clusters: 0, ..Options::new(BINARY) }, |_| {}).await?;
    setup::create_clusters(sandbox, clusters, WorkDriver::Kube, true).await?;
    let client = sandbox.hub().client()?;
    let etcd = sandbox.process_group().etcd_client().await?;
    let stored =
        async || anyhow::Ok(etcd.object_sizes().await?.into_iter().map(|(_, bytes)| bytes).sum::<usize>());
    let works = || count(&client, "/apis/work.open-cluster-management.io/v1/manifestworks?limit=1");

    let apps = [("small", config_map("small", 0, "1").to_string()), ("large", files("large", "1"))];
    for (number, (name, files)) in (1..).zip(apps) {
        let before = stored().await?;
        let began = Instant::now();
        deploy(sandbox, &format!("{name} --no-wait"), &files).await?;
        until("every work to exist", async || Ok(works().await? >= number * clusters as u64)).await?;
        let took = began.elapsed();
        let added = stored().await?.saturating_sub(before);
        println!(
            "{name} app of {} bytes: {clusters} works exist after {took:.2?}, and add {added} bytes",
            files.len()
        );
    }
    for service in sandbox.processes().filter(|service| service.exit_status().is_none()) {
        println!("peak memory of {}: {} MiB", service.name(), Usage::of(service.pid())?.peak >> 20);
    }
    Ok(())
}

/// kubectl gets a cluster of its own, since an API server that has large CRDs is slower to take more.
async fn on_one_cluster() -> Result<()> {
    let start = async || Sandbox::start(&Options { clusters: 1, ..Options::new(BINARY) }, |_| {}).await;
    let first = files("large", "1");
    let sandbox = start().await?;
    let began = Instant::now();
    sandbox.clusters()[0].kubectl_with_input(["apply", "--server-side", "-f", "-"], &first).await?;
    println!("kubectl apply --server-side: {:.2?}", began.elapsed());
    drop(sandbox);

    let sandbox = &start().await?;
    let cluster = &sandbox.clusters()[0];
    let client = cluster.client()?;
    let config_maps = || count(&client, "/api/v1/namespaces/default/configmaps?limit=1");
    let expected = config_maps().await? + (OBJECTS - CRDS) as u64;
    let began = Instant::now();
    let uploaded = deploy(sandbox, "large --no-wait", &first).await?;
    // The agent applies the ConfigMaps last.
    until("every object to exist", async || Ok(config_maps().await? >= expected)).await?;
    println!("windrose deploy: stored after {uploaded:.2?}, and applied after {:.2?}", began.elapsed());
    deploy(sandbox, "large", &first).await?;

    let versions = async || {
        let columns = "custom-columns=:.metadata.name,:.metadata.resourceVersion";
        let listed = cluster.kubectl(["get", "configmaps,crds", "-o", columns]).await?;
        anyhow::Ok(listed.lines().map(str::to_owned).collect::<Vec<_>>())
    };
    let before = versions().await?;
    let took = deploy(sandbox, "large", &files("large", "2")).await?;
    let written = versions().await?.into_iter().filter(|object| !before.contains(object)).count();
    println!("an upgrade of one object: {took:.2?}, with {written} written");
    Ok(())
}

/// The size of a collection, from a list of one item.
async fn count(client: &kube::Client, path: &str) -> Result<u64> {
    let page: Value = client.request(Request::get(path).body(Vec::new())?).await?;
    let listed = page["items"].as_array().map_or(0, Vec::len) as u64;
    Ok(page["metadata"]["remainingItemCount"].as_u64().unwrap_or_default() + listed)
}

async fn deploy(sandbox: &Sandbox, args: &str, files: &str) -> Result<Duration> {
    let began = Instant::now();
    let mut command = Command::new(BINARY);
    command.args(["deploy", "-f", "-"]).args(args.split(' ')).envs(sandbox.env());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    if let Some(mut input) = child.stdin.take() {
        input.write_all(files.as_bytes()).await?;
    }
    ensure!(child.wait().await?.success(), "deploying {args} has failed");
    Ok(began.elapsed())
}

/// As in kube-prometheus-stack, a few CRDs are most of it. `version` is in one ConfigMap.
fn files(app: &str, version: &str) -> String {
    let config_maps =
        (CRDS..OBJECTS).map(|number| config_map(app, number, if number == CRDS { version } else { "1" }));
    (0..CRDS).map(|number| crd(app, number)).chain(config_maps).map(|object| format!("{object}\n")).collect()
}

fn config_map(app: &str, number: usize, version: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("{app}-{number}")},
           "data": {"version": version, "text": prose(number, 400)}})
}

fn crd(app: &str, number: usize) -> Value {
    let field = |index| (format!("field{index}"), json!({"type": "string", "description": prose(index, 33)}));
    let schema = json!({"type": "object", "properties": (0..1400).map(field).collect::<Map<_, _>>()});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("kind{number}s.{app}.example.com")},
        "spec": {
            "group": format!("{app}.example.com"), "scope": "Namespaced",
            "names": {"kind": format!("Kind{number}"), "plural": format!("kind{number}s")},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
        },
    })
}

/// Words from a vocabulary of 1,000, so that it compresses as text does.
fn prose(seed: usize, words: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..words).map(|_| format!("word{:03} ", random.u16(..1000))).collect()
}
