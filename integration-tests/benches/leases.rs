//! What the registration service costs while a fleet does nothing but renew its leases.
//!
//! `cargo bench -p windrose --bench leases -- [CLUSTERS]`. The clusters exist on the hub only.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::json;
use windrose_api::cluster::{CLUSTER_LEASE, ManagedCluster, ManagedClusterSpec};
use windrose_api::{HubService, crds};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{ControlPlane, Controllers, Process, ProcessGroup, SYSTEM_NAMESPACE, Usage};

const LEASE_DURATION: Duration = Duration::from_secs(60);
const WRITERS: usize = 16;

#[tokio::main]
async fn main() -> Result<()> {
    let size: u32 = std::env::args().find_map(|word| word.parse().ok()).unwrap_or(5000);
    let process_group = ProcessGroup::new()?;
    let hub = ControlPlane::start(&process_group, "hub", &crds::hub(), Controllers::None).await?;
    let credentials = hub
        .install_identity(&ServiceIdentity::of_service(HubService::Registration, SYSTEM_NAMESPACE))
        .await?;
    let service =
        process_group.windrose("registration", env!("CARGO_BIN_EXE_windrose"), ["serve", "registration"])?;
    let service = service
        .flag("--kubeconfig", credentials.kubeconfig())
        .flag("--namespace", SYSTEM_NAMESPACE)
        .flag("--listen", process_group.reserve_address()?.to_string());
    let service = service.start().await?;
    let client = &hub.client()?;

    let create = async |number| {
        // Longer than the renewals need, so that none is overdue however long the set-up takes.
        let spec = ManagedClusterSpec {
            hub_accepts_client: true,
            lease_duration_seconds: 600,
            ..Default::default()
        };
        let cluster = ManagedCluster::new(&format!("cluster-{number}"), spec);
        Api::all(client.clone()).create(&PostParams::default(), &cluster).await.map(drop)
    };
    let began = Instant::now();
    stream::iter(0..size).map(Ok).try_for_each_concurrent(WRITERS, &create).await?;
    settle(&service).await?;
    println!("accepting {size} clusters took {:.0?}", began.elapsed());

    let renew_all = async |over: Duration| {
        let start = tokio::time::Instant::now();
        let renew = async |number: u32| {
            tokio::time::sleep_until(start + over * number / size).await;
            let patch = Patch::Merge(json!({"spec": {"renewTime": format!("{:.6}", Timestamp::now())}}));
            let leases = Api::<Lease>::namespaced(client.clone(), &format!("cluster-{number}"));
            leases.patch(CLUSTER_LEASE, &PatchParams::default(), &patch).await.map(drop)
        };
        stream::iter(0..size).map(Ok).try_for_each_concurrent(WRITERS, &renew).await
    };
    // The first renewal of each cluster has its clock checked, which is one write.
    renew_all(Duration::ZERO).await?;
    settle(&service).await?;

    let cpu = Usage::of(service.pid())?.cpu;
    let sent = writes(&service).await?;
    let began = Instant::now();
    renew_all(LEASE_DURATION).await?;
    let usage = Usage::of(service.pid())?;
    let share = (usage.cpu - cpu).div_duration_f64(began.elapsed());
    println!(
        "{size} renewals in {:.0?}: {:.2}% of a core, {} writes",
        began.elapsed(),
        share * 100.0,
        writes(&service).await? - sent
    );
    println!("resident memory: {} MiB", usage.resident >> 20);
    Ok(())
}

/// Waits until the service has stopped writing.
async fn settle(service: &Process) -> Result<()> {
    loop {
        let before = writes(service).await?;
        tokio::time::sleep(Duration::from_secs(3)).await;
        if writes(service).await? == before {
            return Ok(());
        }
    }
}

async fn writes(service: &Process) -> Result<u64> {
    let metrics = service.admin_get("/metrics").await?;
    let lines = metrics
        .lines()
        .filter(|line| line.starts_with("windrose_kubernetes_requests") && !line.contains("GET"))
        // The replica renews its own lease whatever the fleet does.
        .filter(|line| !(line.contains("\"leases\"") && line.contains("PATCH")));
    Ok(lines.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum())
}
