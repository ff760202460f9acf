//! Work for every service, and calls to every service.

use std::time::Duration;

use tokio::time::sleep;
use windrose_proto::v1::addon_service_client::AddonServiceClient;
use windrose_proto::v1::cluster_service_client::ClusterServiceClient;
use windrose_sandbox::Sandbox;

use crate::support::trial::{Kind, Trial, TrialOptions, Workload};
use crate::support::{Fleet, Grpc};

/// Simulated clusters, beside the sandbox's real one. Their agents connect to the broker.
const SIMULATED: usize = 2;
const WORKLOADS: usize = 4;

/// The rollouts and add-ons that keep the services busy.
pub(super) struct Load<'a> {
    trial: Trial<'a>,
    workloads: Vec<Workload>,
    waves: usize,
}

impl<'a> Load<'a> {
    pub(super) async fn new(sandbox: &'a Sandbox) -> Self {
        let setting = TrialOptions {
            clusters: 1 + SIMULATED,
            max_concurrency: 2,
            longest_delay: Duration::from_millis(200),
            seed: 0,
        };
        Self { trial: Trial::begin(sandbox, setting).await, workloads: Vec::new(), waves: 0 }
    }

    /// Changes every object there is, brings new ones of each kind, and waits until all that is done.
    pub(super) async fn wave(&mut self) {
        let trial = &self.trial;
        let workloads = &mut self.workloads;
        self.waves += 1;
        for workload in workloads.iter_mut() {
            trial.upgrade(workload).await;
        }
        workloads.extend([trial.start(Kind::ReplicaSet).await, trial.start(Kind::Addon).await]);
        while workloads.len() > WORKLOADS {
            trial.withdraw(workloads.remove(0)).await;
        }
        // A key for `registration`. It has no agent, and is never selected.
        Fleet { name: "newcomer", ..trial.fleet.clone() }.join(self.waves).await;
        for number in 1..=SIMULATED {
            trial.select(&trial.fleet.cluster(number), number != 1 + self.waves % SIMULATED).await;
        }
        trial.settle(workloads).await;
    }

    pub(super) async fn end(self) {
        self.trial.end(self.workloads).await;
    }
}

/// Reads from every service through the gateway without end, and panics at the first failure.
pub(super) async fn keep_calling(sandbox: &Sandbox) {
    let grpc = Grpc::of(sandbox);
    let mut addons = AddonServiceClient::new(grpc.channel.clone());
    let mut clusters = ClusterServiceClient::new(grpc.channel.clone());
    loop {
        grpc.placements().list_placements(grpc.request(Default::default())).await.unwrap();
        grpc.rollouts().list_rollouts(grpc.request(Default::default())).await.unwrap();
        grpc.status().list_works(grpc.request(Default::default())).await.unwrap();
        addons.list_addons(grpc.request(Default::default())).await.unwrap();
        clusters.list_clusters(grpc.request(Default::default())).await.unwrap();
        sleep(Duration::from_millis(200)).await;
    }
}
