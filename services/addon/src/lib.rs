//! Installs, configures, renders and upgrades add-ons.
//!
//! One set of `watches` fills the `cache` for all add-ons. `fleet` looks at one add-on as a whole: it
//! records the step of each rollout, and leaves an order for each cluster. `instance` follows that
//! order for one add-on on one cluster, and makes every write that concerns only that pair. `signing`
//! answers the add-ons' signing requests, and `labels` shows their health on the clusters.

mod cache;
mod configs;
mod fleet;
mod grpc;
mod instance;
mod labels;
mod lint;
mod owned;
mod render;
mod rights;
mod signing;
#[cfg(test)]
mod testing;
mod view;
mod watches;

use std::sync::Arc;

use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use windrose_controller::{Next, Queue};
use windrose_grpc_server::Host;
use windrose_proto::v1::addon_service_server::AddonServiceServer;

use crate::cache::{Cache, Queues};
pub use crate::lint::{Finding, lint};

/// Each writes one object at a time, so this is also the number of writes in flight.
const INSTANCE_WORKERS: usize = 32;
const OTHER_WORKERS: usize = 8;

pub fn run(host: Host) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(host))
}

async fn serve(mut host: Host) -> anyhow::Result<()> {
    let (addons, addon_runner) = Queue::new("addons");
    let (instances, instance_runner) = Queue::new("addon-instances");
    let (requests, request_runner) = Queue::new("addon-signing-requests");
    let (clusters, cluster_runner) = Queue::new("addon-labels");
    let queues = Queues { addons, instances, requests, clusters };
    let cache = Arc::new(Mutex::new(Cache::new(queues, host.client.default_namespace())));
    let client = host.client.clone();
    let peers = host.join("addon")?;

    // Orders are kept in memory, so all that follows an add-on's goes to the replica that gave them.
    let addon_runner = addon_runner.shared(&peers, || cache.lock().addons.keys().cloned().collect());
    let instance_runner = instance_runner.shared(&peers, || cache.lock().known_instances());
    let instance_runner = instance_runner.grouped_by(|key| key.name.to_string()).otherwise(|key| {
        cache.lock().forget_attempts(key);
        Next::Idle
    });
    let request_runner = request_runner.shared(&peers, || cache.lock().requests.keys().cloned().collect());
    let request_runner = request_runner.grouped_by(|name| {
        cache.lock().requests.get(name).map(|request| request.instance.name.to_string()).unwrap_or_default()
    });
    let cluster_runner = cluster_runner.shared(&peers, || cache.lock().clusters.keys().cloned().collect());
    let withdraw_orders = async {
        let mut peers = peers.clone();
        loop {
            peers.changed().await;
            // Another replica may have recorded a later step meanwhile.
            cache.lock().orders.clear();
        }
    };

    let watches = watches::follow(&client, &host.readiness, &cache);
    let fleet = fleet::Reconciler::new(&client, &cache);
    let instance = instance::Reconciler::new(&client, &cache);
    let reconciles = async {
        tokio::join!(
            biased;
            withdraw_orders,
            addon_runner.run(OTHER_WORKERS, |addon| fleet.reconcile(addon)),
            instance_runner.run(INSTANCE_WORKERS, |key| instance.reconcile(key)),
            request_runner.run(OTHER_WORKERS, |request| signing::reconcile(&client, &cache, request)),
            cluster_runner.run(OTHER_WORKERS, |cluster| labels::reconcile(&client, &cache, cluster)),
        );
    };
    let api = grpc::Addons { callers: host.callers.clone(), cache: cache.clone() };
    host.run(AddonServiceServer::new(api), async {
        tokio::join!(watches, reconciles);
    })
    .await
}
