//! How long a service's keys wait when a replica starts, stops or dies.
//!
//! `cargo bench -p windrose --bench takeover -- [ROUNDS] [SERVICE]...`, by default 5 rounds of each service
//! that reconciles. Each time runs from the signal or the start until the remaining replica has the keys
//! to itself, and has finished as many reconciles as there are keys.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::time::sleep;
use windrose_api::{HubService, crds};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{ControlPlane, Controllers, Process, ProcessGroup, SYSTEM_NAMESPACE};

/// Enough keys that each of two replicas gets some, except in one run of 30,000.
const KEYS: u32 = 16;
const POLL: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(60);
/// A replica that finishes no reconcile for this long has none left.
const QUIET: Duration = Duration::from_millis(500);
const OPERATOR: &str = "windrose-agent-operator";

#[tokio::main]
async fn main() -> Result<()> {
    let rounds: u32 = std::env::args().find_map(|word| word.parse().ok()).unwrap_or(5);
    let services = || HubService::backends().map(|(service, _)| service.name());
    let named: Vec<_> = services().filter(|service| std::env::args().any(|word| word == *service)).collect();
    let process_group = ProcessGroup::new()?;
    let hub = ControlPlane::start(&process_group, "hub", &crds::hub(), Controllers::None).await?;
    for service in services().filter(|service| named.is_empty() || named.contains(service)) {
        measure(&process_group, &hub, service, rounds).await?;
    }
    Ok(())
}

async fn measure(process_group: &ProcessGroup, hub: &ControlPlane, service: &str, rounds: u32) -> Result<()> {
    let (credentials, flags) =
        match HubService::from_name(service).filter(|known| known.has_hub_permissions()) {
            Some(hub_service) => (
                hub.install_identity(&ServiceIdentity::of_service(hub_service, SYSTEM_NAMESPACE)).await?,
                vec!["--namespace", SYSTEM_NAMESPACE],
            ),
            None => {
                hub.kubectl(["apply", "-k", concat!(env!("CARGO_MANIFEST_DIR"), "/../k8s/agent/operator")])
                    .await?;
                let flags = vec!["--namespace", OPERATOR, "--installs=agent", "--image=windrose:1"];
                (hub.service_account(OPERATOR, OPERATOR).await?, flags)
            }
        };
    let start = async |name: &str| {
        (process_group.windrose(
            &format!("{service}-{name}"),
            env!("CARGO_BIN_EXE_windrose"),
            ["serve", service],
        )?)
        .args(&flags)
        .flag("--kubeconfig", credentials.kubeconfig())
        .flag("--listen", process_group.reserve_address()?.to_string())
        .start()
        .await
    };
    let mut pair = [start("a").await?, start("b").await?];
    both_share(&pair).await?;
    // One operator has every installation, so one is enough.
    let keys = if service == "operator" { 1 } else { KEYS };
    hub.apply((0..keys).map(|number| object(service, &format!("{service}-{number}")))).await?;
    until(async || reconciles(&pair[0]).await + reconciles(&pair[1]).await >= keys.into()).await?;
    if settled_reconciles(&pair[0]).await > settled_reconciles(&pair[1]).await {
        pair.reverse();
    }
    let [survivor, busier] = &pair;
    let takes_over = async |before: f64, began: Instant| {
        until(async || {
            sees_replicas(survivor, 1).await && reconciles(survivor).await >= before + f64::from(keys)
        })
        .await?;
        anyhow::Ok(began.elapsed())
    };

    let mut times = ["SIGTERM", "kill -9", "a lone start"].map(|what| (what, Vec::new()));
    for _ in 0..rounds {
        let before = settled_reconciles(survivor).await;
        let began = Instant::now();
        times[0].1.push(tokio::try_join!(busier.stop(), takes_over(before, began))?.1);

        // The replica dies just after it first wrote its Lease, when its death takes longest to notice.
        busier.restart().await?;
        both_share(&pair).await?;
        let began = Instant::now();
        busier.kill();
        times[1].1.push(takes_over(settled_reconciles(survivor).await, began).await?);

        survivor.stop().await?;
        let began = Instant::now();
        survivor.restart().await?;
        times[2].1.push(takes_over(0.0, began).await?);
        busier.restart().await?;
        both_share(&pair).await?;
    }
    for (what, mut times) in times {
        times.sort();
        if let (Some(median), Some(longest)) = (times.get(times.len() / 2), times.last()) {
            println!("{service} after {what}: median {median:.2?}, longest {longest:.2?} of {rounds}");
        }
    }
    Ok(())
}

/// An object of a kind that the service reconciles.
fn object(service: &str, name: &str) -> Value {
    let map =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": "default"}});
    let replica_set = json!({"placementRefs": [{"name": "none"}],
        "manifestWorkTemplate": {"workload": {"manifests": [map]}}});
    let (api, kind, namespace, spec) = match service {
        "placement" => ("cluster/v1beta1", "Placement", Some("default"), json!({})),
        "fanout" | "status" => ("work/v1alpha1", "ManifestWorkReplicaSet", Some("default"), replica_set),
        "addon" => ("addon/v1alpha1", "ClusterManagementAddOn", None, json!({})),
        "registration" => ("cluster/v1beta2", "ManagedClusterSet", None, json!({})),
        _ => ("operator/v1", "Klusterlet", None, json!({"deployOption": {"mode": "Singleton"}})),
    };
    let api = api.replace('/', ".open-cluster-management.io/");
    json!({"apiVersion": api, "kind": kind, "metadata": {"name": name, "namespace": namespace}, "spec": spec})
}

async fn reconciles(replica: &Process) -> f64 {
    replica.metric("windrose_reconciles_total", &[]).await.unwrap_or_default()
}

/// The replica's count of reconciles, once the count has stopped rising.
async fn settled_reconciles(replica: &Process) -> f64 {
    loop {
        let before = reconciles(replica).await;
        sleep(QUIET).await;
        if reconciles(replica).await == before {
            return before;
        }
    }
}

async fn sees_replicas(replica: &Process, count: u8) -> bool {
    replica.metric("windrose_replicas", &[]).await.is_ok_and(|seen| seen == f64::from(count))
}

async fn both_share([one, other]: &[Process; 2]) -> Result<()> {
    until(async || sees_replicas(one, 2).await && sees_replicas(other, 2).await).await
}

async fn until(holds: impl AsyncFn() -> bool) -> Result<()> {
    let began = Instant::now();
    while !holds().await {
        ensure!(began.elapsed() < TIMEOUT, "the replicas did not share or take over the keys");
        sleep(POLL).await;
    }
    Ok(())
}
