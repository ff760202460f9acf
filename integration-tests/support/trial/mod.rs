//! Progressive rollouts on a sandbox that a test is about to disturb, with their history checked.
//!
//! The fleet is the sandbox's real clusters, and any number whose `agents` are simulated. The test acts as
//! the user, the `history` is recorded from the store, and the `checker` judges it. In a sandbox with a broker
//! the simulated agents connect to that, and the history has their `sightings`.

mod agents;
mod checker;
mod history;
mod sightings;
mod workload;

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use http::Method;
use serde_json::{Value, json};
use tokio::time::sleep;
use windrose_sandbox::{SYSTEM_NAMESPACE, Sandbox, gateway_backends};
use windrose_simulator::Agent;

use self::agents::StatusSimulator;
use self::checker::Checker;
use self::history::History;
pub(crate) use self::workload::{Kind, Workload};
use super::{Fleet, Rest, eventually};

/// The cluster set and its namespace. The names of the simulated clusters begin with it.
const FLEET: &str = "trial";
const SET_LABEL: &str = "cluster.open-cluster-management.io/clusterset";
const ADDONS: &str = "/apis/addon.open-cluster-management.io";
const CLUSTERS: &str = "/apis/cluster.open-cluster-management.io";
const WORKS: &str = "/apis/work.open-cluster-management.io";

/// The size and timing of a [`Trial`].
pub(crate) struct TrialOptions {
    /// The number of clusters, real ones included.
    pub clusters: usize,
    pub max_concurrency: usize,
    /// A simulated cluster reports after a random fraction of this.
    pub longest_delay: Duration,
    pub seed: u64,
}

/// A fleet on which a test runs rollouts and injects faults, while every write is checked.
pub(crate) struct Trial<'a> {
    pub sandbox: &'a Sandbox,
    pub fleet: Fleet,
    pub history: History,
    /// The simulated agents that are connected to the broker.
    pub simulated_agents: Vec<Agent>,
    real: Vec<(&'a str, Rest)>,
    max_concurrency: usize,
    /// How many workloads there have been.
    started: Cell<usize>,
}

impl<'a> Trial<'a> {
    /// No other test may use the sandbox meanwhile.
    pub(crate) async fn begin(sandbox: &'a Sandbox, setting: TrialOptions) -> Self {
        let TrialOptions { clusters, max_concurrency, longest_delay, seed } = setting;
        let agents = sandbox
            .brokers()
            .is_none()
            .then(|| StatusSimulator::new(Rest::of(sandbox.hub()), seed, longest_delay));
        let history = History::record(sandbox, Checker::new(max_concurrency), agents).await;
        let real: Vec<_> =
            sandbox.clusters().iter().map(|cluster| (cluster.name(), Rest::of(cluster))).collect();
        let fleet = Fleet::new(sandbox.hub(), FLEET, clusters - real.len()).await;
        let followers = fleet
            .start_simulated_agents(sandbox, clusters - real.len(), longest_delay, &history.observer())
            .await;
        let trial = Self {
            sandbox,
            fleet,
            history,
            simulated_agents: followers,
            real,
            max_concurrency,
            started: Cell::new(0),
        };
        for (cluster, _) in &trial.real {
            trial.select(cluster, true).await;
        }
        trial
    }

    /// Puts a cluster into the fleet, or takes it out.
    pub(crate) async fn select(&self, cluster: &str, selected: bool) {
        let patch = json!({"metadata": {"labels": {SET_LABEL: if selected { FLEET } else { "default" }}}});
        self.write_with_retries(
            Method::PATCH,
            &format!("{CLUSTERS}/v1/managedclusters/{cluster}"),
            Some(patch),
        )
        .await;
    }

    /// Waits until the hub and the real clusters have these workloads complete, and no other. Times out only
    /// when the history gets no new events.
    pub(crate) async fn settle(&self, workloads: &[Workload]) {
        loop {
            let seen = self.history.events();
            let look = async || match self.is_settled(workloads).await {
                Err(_) if self.history.events() > seen => Ok(false),
                result => result.map(|()| true),
            };
            if eventually(look).await {
                return;
            }
            sleep(Duration::from_millis(200)).await;
        }
    }

    async fn is_settled(&self, workloads: &[Workload]) -> Result<()> {
        for Workload { name, version, .. } in workloads {
            let behind = self.history.checked().behind(name, *version).join(", ");
            ensure!(behind.is_empty(), "version {version} of {name} has not reached {behind}");
        }
        self.history.checked().converged().map_err(|why| anyhow!(why))?;
        for workload in workloads {
            self.confirm(workload).await?;
        }
        Ok(())
    }

    /// Withdraws the workloads, and waits until nothing is left of any, or of a replica that has gone.
    pub(crate) async fn end(&self, workloads: Vec<Workload>) {
        for workload in workloads {
            self.withdraw(workload).await;
        }
        self.settle(&[]).await;
        let decisions = "placementdecisions?labelSelector=cluster.open-cluster-management.io/placement!=all";
        let on_hub = [
            format!("{WORKS}/v1/manifestworks"),
            format!("{WORKS}/v1alpha1/manifestworkreplicasets"),
            format!("/api/v1/namespaces/{SYSTEM_NAMESPACE}/configmaps?labelSelector=windrose.dev/page"),
            format!("{ADDONS}/v1alpha1/managedclusteraddons"),
            format!("{CLUSTERS}/v1beta1/{decisions}"),
        ];
        let on_cluster =
            [format!("{WORKS}/v1/appliedmanifestworks"), "/api/v1/namespaces/default/configmaps".into()];
        let places = self.real.iter().flat_map(|(_, api)| on_cluster.iter().map(move |path| (api, path)));
        for (api, path) in on_hub.iter().map(|path| (&self.fleet.hub, path)).chain(places) {
            eventually(async || match api.list(path).await?.first() {
                Some(left) => Err(anyhow!("left over in {path}: {left}")),
                None => Ok(()),
            })
            .await;
        }
        self.each_replica_has_one_lease().await;
        for process in self.sandbox.processes() {
            assert!(!process.log().contains("panicked at"), "{} panicked", process.name());
        }
        drop(self.history.checked());
    }

    async fn each_replica_has_one_lease(&self) {
        let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{SYSTEM_NAMESPACE}/leases");
        for service in gateway_backends() {
            let selected_leases =
                format!("{leases}?labelSelector=windrose.dev/replica-of={}", service.name());
            eventually(async || {
                let leases = self.fleet.hub.list(&selected_leases).await?;
                let replicas = self.sandbox.replicas(service).await;
                ensure!(leases.len() == replicas.len(), "{replicas:?} have the Leases {leases:?}");
                Ok(())
            })
            .await;
        }
    }

    /// Repeats a write until it is known to have happened. The API server or the webhook may be down.
    async fn write_with_retries(&self, method: Method, path: &str, body: Option<Value>) {
        let done_before = if method == Method::DELETE { "NotFound" } else { "AlreadyExists" };
        eventually(async || match self.fleet.hub.send(method.clone(), path, body.clone()).await {
            Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.reason == done_before) => Ok(()),
            answer => answer.map(drop),
        })
        .await;
    }
}
