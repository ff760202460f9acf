//! How long a service's keys wait when a replica starts, stops or dies.
//!
//! `cargo bench -p windrose --bench takeover -- [ROUNDS]`. Every service shares its keys by the same code;
//! this runs `placement`. Each time ends when the status of every placement shows a change that was made as
//! the replica started or ended.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use kube::Api;
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::json;
use tokio::time::sleep;
use windrose_api::cluster::Placement;
use windrose_api::crds;
use windrose_install::{Identity, Service};
use windrose_sandbox::{ControlPlane, Controllers, Lab, Process, SYSTEM_NAMESPACE};

/// Enough that each of two replicas has some, but for one time in 30,000.
const PLACEMENTS: usize = 16;
const POLL: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(60);

#[tokio::main]
async fn main() -> Result<()> {
    let rounds: u32 = std::env::args().find_map(|word| word.parse().ok()).unwrap_or(5);
    let lab = Lab::new()?;
    let hub = ControlPlane::start(&lab, "hub", &crds::hub(), Controllers::None).await?;
    let credentials = hub.admit(&Identity::of_service(Service::Placement, SYSTEM_NAMESPACE)).await?;
    let start = async |name| {
        lab.windrose(name, env!("CARGO_BIN_EXE_windrose"), ["serve", "placement"])?
            .flag("--kubeconfig", credentials.kubeconfig())
            .flag("--namespace", SYSTEM_NAMESPACE)
            .flag("--listen", lab.address()?.to_string())
            .start()
            .await
    };
    let (first, second) = (start("first").await?, start("second").await?);
    let mut placements = Placements { api: Api::namespaced(hub.client()?, "default"), changes: 0 };

    let mut times = ["SIGTERM", "kill -9", "a lone start"].map(|what| (what, Vec::new()));
    for _ in 0..rounds {
        both_share(&first, &second).await?;
        times[0].1.push(placements.wait_after(async { second.stop().await.map(drop) }).await?);

        second.restart().await?;
        both_share(&first, &second).await?;
        let kill = async {
            second.kill();
            Ok(())
        };
        times[1].1.push(placements.wait_after(kill).await?);

        first.stop().await?;
        times[2].1.push(placements.wait_after(first.restart()).await?);
        second.restart().await?;
    }
    for (what, mut times) in times {
        times.sort();
        if let (Some(median), Some(longest)) = (times.get(times.len() / 2), times.last()) {
            println!("after {what}: median {median:.2?}, longest {longest:.2?} of {rounds}");
        }
    }
    Ok(())
}

struct Placements {
    api: Api<Placement>,
    changes: u32,
}

impl Placements {
    /// From the start of `event` until a change to every placement, made at its end, has been scheduled.
    async fn wait_after(&mut self, event: impl Future<Output = Result<()>>) -> Result<Duration> {
        let began = Instant::now();
        event.await?;
        self.changes += 1;
        let change = async |number| {
            let name = format!("placement-{number}");
            let placement = json!({"apiVersion": "cluster.open-cluster-management.io/v1beta1", "kind": "Placement",
                                   "metadata": {"name": name}, "spec": {"numberOfClusters": self.changes}});
            self.api.patch(&name, &PatchParams::apply("takeover"), &Patch::Apply(placement)).await
        };
        try_join_all((0..PLACEMENTS).map(&change)).await?;
        let is_scheduled = |placement: &Placement| {
            let placement = json!(placement);
            placement["status"]["conditions"][0]["observedGeneration"] == placement["metadata"]["generation"]
        };
        while !self.api.list(&ListParams::default()).await?.iter().all(is_scheduled) {
            ensure!(began.elapsed() < PATIENCE, "no replica took over");
            sleep(POLL).await;
        }
        Ok(began.elapsed())
    }
}

/// Returns just after `second` first wrote its Lease, when its death takes longest to be noticed.
async fn both_share(first: &Process, second: &Process) -> Result<()> {
    let began = Instant::now();
    for replica in [first, second] {
        while replica.metric("windrose_replicas", &[]).await? != 2.0 {
            ensure!(began.elapsed() < PATIENCE, "{} does not see the other replica", replica.name());
            sleep(POLL).await;
        }
    }
    Ok(())
}
