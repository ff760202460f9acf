//! Joins clusters to the hub, watches their heartbeats, and keeps cluster sets.
//!
//! Watches fill one `cache`. Five small controllers read it, each with its own queue: `membership`
//! gives and takes a cluster's rights, `heartbeat` notices silence, `approval` answers signing
//! requests, `sets` reports on cluster sets, and `profiles` mirrors clusters as ClusterProfiles.

mod approval;
mod cache;
mod grpc;
mod heartbeat;
mod join_tokens;
mod marks;
mod membership;
mod options;
mod profiles;
mod request;
mod salvage;
mod sets;
mod signer;
mod spans;
mod status;
#[cfg(test)]
mod testing;

use std::sync::Arc;

use futures::future::{LocalBoxFuture, OptionFuture};
use parking_lot::Mutex;
use windrose_controller::{Next, Queue};
use windrose_grpc_server::Host;
use windrose_proto::v1::cluster_service_server::ClusterServiceServer;

use crate::cache::{Cache, Queues};
pub use crate::options::Options;

/// Keys that each controller reconciles at once.
const WORKERS: usize = 16;

pub fn run(host: Host, options: Options) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(host, options))
}

async fn serve(mut host: Host, options: Options) -> anyhow::Result<()> {
    let settings = options.settings()?;
    let (clusters, due_clusters) = Queue::new("clusters");
    let (heartbeats, due_heartbeats) = Queue::new("heartbeats");
    let (requests, due_requests) = Queue::new("signing-requests");
    let (sets, due_sets) = Queue::new("cluster-sets");
    let (bindings, due_bindings) = Queue::new("set-bindings");
    let (profiles, due_profiles) = Queue::new("cluster-profiles");
    let profiles = settings.profiles.then_some(profiles);
    let cache = Cache::new(Queues { clusters, heartbeats, requests, sets, bindings, profiles });
    let cache = Arc::new(Mutex::new(cache));
    let client = host.client.clone();
    let readiness = host.readiness.clone();

    let watches = cache::follow(&client, &readiness, &cache);
    let profile_watch = settings.profiles.then(|| profiles::follow(&client, &readiness, &cache));
    let membership = membership::Reconciler::new(&client, &cache, &settings);
    let peers = host.join("registration")?;
    let due_clusters = due_clusters.shared(&peers, || cache.lock().known_clusters()).otherwise(|name| {
        cache.lock().leave_cluster_to_another(name);
        Next::Idle
    });
    let due_heartbeats = due_heartbeats.shared(&peers, || cache.lock().clusters.keys().cloned().collect());
    let due_requests = due_requests.shared(&peers, || cache.lock().requests.keys().cloned().collect());
    let due_sets = due_sets.shared(&peers, || cache.lock().known_sets());
    let due_bindings = due_bindings.shared(&peers, || cache.lock().bindings.keys().cloned().collect());
    let due_profiles = due_profiles.shared(&peers, || cache.lock().known_profiles());
    let controllers = async {
        tokio::join!(
            due_clusters.run(WORKERS, |name| membership.reconcile(name)),
            due_heartbeats.run(WORKERS, |name| heartbeat::reconcile(&client, &cache, name)),
            due_requests.run(WORKERS, |name| approval::reconcile(&client, &cache, &settings, name)),
            OptionFuture::from(settings.signer.as_ref().map(|signer| signer.run(&client))),
            due_sets.run(WORKERS, |name| sets::reconcile_set(&client, &cache, &settings, name)),
            due_bindings.run(WORKERS, |key| sets::reconcile_binding(&client, &cache, key)),
            due_profiles.run(WORKERS, |key| profiles::reconcile(&client, &cache, key)),
        );
    };
    let inviter = grpc::Inviter::new(&client, &host.config, &options);
    let plans = windrose_shards::Store::new(&client, client.default_namespace());
    let api = grpc::Clusters { callers: host.callers.clone(), cache: cache.clone(), inviter, plans };
    host.run(ClusterServiceServer::new(api), async {
        tokio::join!(watches, OptionFuture::from(profile_watch), controllers);
    })
    .await
}
