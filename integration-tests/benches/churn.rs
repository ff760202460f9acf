//! The memory of each process while clusters, placements and replica sets come and go under new names.
//!
//! `cargo bench -p windrose --bench churn -- [SECONDS]`. It prints ten samples, so by default one a minute.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use tonic::transport::{Certificate, Channel, ClientTlsConfig};
use windrose_proto::v1::rollout_service_client::RolloutServiceClient;
use windrose_proto::v1::status_service_client::StatusServiceClient;
use windrose_proto::v1::{ApplyRolloutRequest, GetRolloutStatusRequest};
use windrose_sandbox::{Options, Process, Sandbox, Usage};

const CLUSTER_API: &str = "cluster.open-cluster-management.io";
const WORK_API: &str = "work.open-cluster-management.io";
/// How many cycles run concurrently.
const WORKERS: usize = 8;
/// Clusters that each cycle adds to the one that has a real agent.
const NEW_CLUSTERS: usize = 2;
const SAMPLES: u32 = 10;
const TIMEOUT: Duration = Duration::from_secs(120);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let length = Duration::from_secs(std::env::args().find_map(|arg| arg.parse().ok()).unwrap_or(600));
    let options = Options { clusters: 1, ..Options::new(env!("CARGO_BIN_EXE_windrose")) };
    let sandbox = Sandbox::start(&options, |_| {}).await?;
    let trusted =
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(std::fs::read(sandbox.ca_file())?));
    let gateway = Channel::from_shared(format!("https://{}", sandbox.gateway_address()))?;
    let churn =
        Churn { hub: sandbox.hub().client()?, gateway: gateway.tls_config(trusted)?.connect_lazy(), sandbox };

    let cycles = Cell::new(0);
    let workers = try_join_all((0..WORKERS).map(async |worker| {
        for cycle in 0_u64.. {
            churn.cycle(&format!("churn-{worker}-{cycle}")).await?;
            cycles.set(cycles.get() + 1);
        }
        anyhow::Ok(())
    }));
    let samples = async {
        println!("anonymous resident memory in KiB");
        print_row("seconds", "cycles", churn.sandbox.processes().map(|process| process.name().to_owned()));
        let began = tokio::time::Instant::now();
        for sample in 0..=SAMPLES {
            tokio::time::sleep_until(began + length * sample / SAMPLES).await;
            let memory = churn.sandbox.processes().map(memory).collect::<Result<Vec<_>>>()?;
            print_row(&began.elapsed().as_secs().to_string(), &cycles.get().to_string(), memory);
        }
        Ok(())
    };
    tokio::select! {
        failed = workers => failed.map(drop),
        done = samples => done,
    }
}

/// The sandbox and the clients with which objects are created and deleted.
struct Churn {
    hub: kube::Client,
    gateway: Channel,
    sandbox: Sandbox,
}

impl Churn {
    /// Joins clusters, rolls out to them and to `cluster1`, and deletes it all again.
    async fn cycle(&self, name: &str) -> Result<()> {
        let mut paths = Vec::new();
        for number in 0..NEW_CLUSTERS {
            let labels = json!({format!("{CLUSTER_API}/clusterset"): "sandbox", "cycle": name});
            let metadata = json!({"name": format!("{name}-{number}"), "labels": labels});
            let cluster =
                json!({"kind": "ManagedCluster", "metadata": metadata, "spec": {"hubAcceptsClient": true}});
            paths.push(self.create("v1", "managedclusters", cluster).await?);
        }
        let having = |labels| json!({"requiredClusterSelector": {"labelSelector": labels}});
        let predicates = [json!({"cycle": name}), json!({"env": "prod"})]
            .map(|labels| having(json!({"matchLabels": labels})));
        let spec = json!({"predicates": predicates, "tolerations": [{"operator": "Exists"}]});
        let placement = json!({"kind": "Placement", "metadata": {"name": name}, "spec": spec});
        paths.push(self.create("v1beta1", "namespaces/default/placements", placement).await?);

        let manifest = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": "default"}});
        let replica_set = json!({
            "apiVersion": format!("{WORK_API}/v1alpha1"), "kind": "ManifestWorkReplicaSet", "metadata": {"name": name},
            "spec": {"placementRefs": [{"name": name}], "manifestWorkTemplate": {"workload": {"manifests": [manifest]}}},
        });
        let apply = ApplyRolloutRequest { document: replica_set.to_string(), ..Default::default() };
        RolloutServiceClient::new(self.gateway.clone()).apply_rollout(self.request(apply)?).await?;
        let rollout_path =
            format!("/apis/{WORK_API}/v1alpha1/namespaces/default/manifestworkreplicasets/{name}");
        self.until(&rollout_path, |replica_set| {
            let counts = replica_set.map(|replica_set| &replica_set["status"]["summary"]);
            counts.is_some_and(|summary| summary["total"] == NEW_CLUSTERS + 1 && summary["available"] == 1)
        })
        .await?;
        let read =
            GetRolloutStatusRequest { namespace: "default".into(), name: name.into(), ..Default::default() };
        StatusServiceClient::new(self.gateway.clone()).get_rollout_status(self.request(read)?).await?;

        for path in [&rollout_path].into_iter().chain(paths.iter().rev()) {
            self.hub.request_text(http::Request::delete(path).body(Vec::new())?).await?;
            self.until(path, |object| object.is_none()).await?;
        }
        // A cluster's namespace outlasts it, and would make the hub itself grow.
        for number in 0..NEW_CLUSTERS {
            let path = format!("/api/v1/namespaces/{name}-{number}");
            self.hub.request_text(http::Request::delete(&path).body(Vec::new())?).await?;
            self.until(&path, |object| object.is_none()).await?;
        }
        Ok(())
    }

    /// Returns the object's path.
    async fn create(&self, version: &str, collection: &str, mut object: Value) -> Result<String> {
        object["apiVersion"] = format!("{CLUSTER_API}/{version}").into();
        let path = format!("/apis/{CLUSTER_API}/{version}/{collection}");
        let request = http::Request::post(&path).header("content-type", "application/json");
        self.hub.request_text(request.body(serde_json::to_vec(&object)?)?).await?;
        Ok(format!("{path}/{}", object["metadata"]["name"].as_str().context("no name")?))
    }

    async fn until(&self, path: &str, holds: impl Fn(Option<&Value>) -> bool) -> Result<()> {
        let began = Instant::now();
        loop {
            let object: Option<Value> =
                match self.hub.request(http::Request::get(path).body(Vec::new())?).await {
                    Err(kube::Error::Api(refusal)) if refusal.is_not_found() => None,
                    found => Some(found?),
                };
            if holds(object.as_ref()) {
                return Ok(());
            }
            ensure!(began.elapsed() < TIMEOUT, "{path} is stuck as {}", json!(object));
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    fn request<M>(&self, message: M) -> Result<tonic::Request<M>> {
        let mut request = tonic::Request::new(message);
        request.metadata_mut().insert("authorization", format!("Bearer {}", self.sandbox.token()).parse()?);
        Ok(request)
    }
}

fn memory(process: &Process) -> Result<String> {
    let usage = Usage::of(process.pid()).context(process.name().to_owned())?;
    Ok((usage.anonymous >> 10).to_string())
}

fn print_row(time: &str, cycles: &str, cells: impl IntoIterator<Item = String>) {
    let cells: String = cells.into_iter().map(|cell| format!("{cell:>15}")).collect();
    println!("{time:>7}{cycles:>7}{cells}");
}
