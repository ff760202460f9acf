//! Installs, configures, renders and upgrades add-ons.
//!
//! The `watches` fill one `cache` for all add-ons, and feed the `queues` of four reconcilers. `rollout` reconciles an
//! add-on as a whole: it records the step of each placement's rollout, and leaves an assignment for each cluster.
//! `instance` carries out that assignment, and makes every write that concerns only one instance. `signing` approves
//! and signs the add-ons' CertificateSigningRequests, and `health_labels` shows their health on the ManagedClusters.
//!
//! # Terms
//!
//! - An *add-on* is a ClusterManagementAddOn. This service renders a *template add-on* from an AddOnTemplate into
//!   *works* (ManifestWorks). Any other add-on has a manager of its own that writes them.
//! - An *instance* is a ManagedClusterAddOn: one add-on on one cluster. Its namespace is the cluster, and its name is
//!   the add-on.
//! - A *config* is an object that an add-on or an instance refers to for its content or settings, such as an
//!   AddOnTemplate or an AddOnDeploymentConfig.
//! - An *assignment* is what `rollout` has decided for one add-on on one cluster: whether to install it, which configs
//!   it gets, and whether it may start to apply them. Assignments exist only in memory.
//! - A *hook* is a template's pre-delete Job or Pod, which runs before the add-on is removed from a cluster.

mod cache;
mod configs;
mod grpc;
mod health_labels;
mod instance;
mod lint;
mod permissions;
mod queues;
mod render;
mod rollout;
mod signing;
#[cfg(test)]
mod testing;
mod unknown_fields;
mod view;
mod watches;

use std::sync::Arc;

use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use windrose_controller::{Queue, Requeue};
use windrose_grpc_server::ServiceRuntime;
use windrose_proto::v1::addon_service_server::AddonServiceServer;

use crate::cache::Cache;
pub use crate::lint::{LintFinding, lint};
use crate::queues::Queues;

/// Each worker writes one object at a time, so this is also the number of writes in flight.
const INSTANCE_WORKERS: usize = 32;
const OTHER_WORKERS: usize = 8;

pub fn run(runtime: ServiceRuntime) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(runtime))
}

async fn serve(mut runtime: ServiceRuntime) -> anyhow::Result<()> {
    let (addons, addon_runner) = Queue::new("addons");
    let (instances, instance_runner) = Queue::new("addon-instances");
    let (requests, request_runner) = Queue::new("addon-signing-requests");
    let (clusters, cluster_runner) = Queue::new("addon-labels");
    let queues = Queues { addons, instances, requests, clusters };
    let cache = Arc::new(Mutex::new(Cache::new(runtime.client.default_namespace())));
    let client = runtime.client.clone();
    let peers = runtime.join_peers("addon")?;

    // Assignments are kept in memory, so an add-on's instances and CSRs go to the replica that reconciles the add-on.
    let addon_runner = addon_runner.shared(&peers, || cache.lock().addons.keys().cloned().collect());
    let instance_runner = instance_runner.shared(&peers, || cache.lock().known_instances());
    let instance_runner = instance_runner.grouped_by(|key| key.name.to_string()).on_unowned(|key| {
        cache.lock().attempts.forget(key);
        Requeue::OnChange
    });
    let request_runner = request_runner.shared(&peers, || cache.lock().requests.keys().cloned().collect());
    let request_runner = request_runner.grouped_by(|name| {
        cache.lock().requests.get(name).map(|request| request.instance.name.to_string()).unwrap_or_default()
    });
    let cluster_runner = cluster_runner.shared(&peers, || cache.lock().clusters.keys().cloned().collect());
    let clear_assignments = async {
        let mut peers = peers.clone();
        loop {
            peers.changed().await;
            // Another replica may have recorded a later step meanwhile.
            cache.lock().assignments.clear();
        }
    };

    let watches = watches::run(&client, &runtime.readiness, &cache, &queues);
    let rollout = rollout::AddonReconciler::new(&client, &cache, &queues);
    let instance = instance::InstanceReconciler::new(&client, &cache);
    let reconciles = async {
        tokio::join!(
            biased;
            clear_assignments,
            addon_runner.run(OTHER_WORKERS, |addon| rollout.reconcile(addon)),
            instance_runner.run(INSTANCE_WORKERS, |key| instance.reconcile(key)),
            request_runner.run(OTHER_WORKERS, |request| signing::reconcile(&client, &cache, request)),
            cluster_runner.run(OTHER_WORKERS, |cluster| health_labels::reconcile(&client, &cache, cluster)),
        );
    };
    let api = grpc::AddonApi { callers: runtime.callers.clone(), cache: cache.clone() };
    runtime
        .run(AddonServiceServer::new(api), async {
            tokio::join!(watches, reconciles);
        })
        .await
}
