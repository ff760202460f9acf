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
mod metadata;
mod membership;
mod options;
mod profiles;
mod csr;
mod lenient;
mod cluster_sets;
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
    let (clusters, cluster_runner) = Queue::new("clusters");
    let (heartbeats, heartbeat_runner) = Queue::new("heartbeats");
    let (csrs, csr_runner) = Queue::new("signing-requests");
    let (cluster_sets, cluster_set_runner) = Queue::new("cluster-sets");
    let (bindings, binding_runner) = Queue::new("set-bindings");
    let (profiles, profile_runner) = Queue::new("cluster-profiles");
    let profiles = settings.profiles.then_some(profiles);
    let cache = Cache::new(Queues { clusters, heartbeats, requests: csrs, sets: cluster_sets, bindings, profiles });
    let cache = Arc::new(Mutex::new(cache));
    let client = host.client.clone();
    let readiness = host.readiness.clone();

    let watches = cache::follow(&client, &readiness, &cache);
    let profile_watch = settings.profiles.then(|| profiles::follow(&client, &readiness, &cache));
    let membership = membership::Reconciler::new(&client, &cache, &settings);
    let peers = host.join("registration")?;
    let cluster_runner = cluster_runner.shared(&peers, || cache.lock().known_clusters()).otherwise(|name| {
        cache.lock().leave_cluster_to_another(name);
        Next::Idle
    });
    let heartbeat_runner = heartbeat_runner.shared(&peers, || cache.lock().clusters.keys().cloned().collect());
    let csr_runner = csr_runner.shared(&peers, || cache.lock().requests.keys().cloned().collect());
    let cluster_set_runner = cluster_set_runner.shared(&peers, || cache.lock().known_sets());
    let binding_runner = binding_runner.shared(&peers, || cache.lock().bindings.keys().cloned().collect());
    let profile_runner = profile_runner.shared(&peers, || cache.lock().known_profiles());
    let controllers = async {
        tokio::join!(
            cluster_runner.run(WORKERS, |name| membership.reconcile(name)),
            heartbeat_runner.run(WORKERS, |name| heartbeat::reconcile(&client, &cache, name)),
            csr_runner.run(WORKERS, |name| approval::reconcile(&client, &cache, &settings, name)),
            OptionFuture::from(settings.signer.as_ref().map(|signer| signer.run(&client))),
            cluster_set_runner.run(WORKERS, |name| cluster_sets::reconcile_set(&client, &cache, &settings, name)),
            binding_runner.run(WORKERS, |key| cluster_sets::reconcile_binding(&client, &cache, key)),
            profile_runner.run(WORKERS, |key| profiles::reconcile(&client, &cache, key)),
        );
    };
    let join_tokens = grpc::Inviter::new(&client, &host.config, &options);
    let shards = windrose_shards::Store::new(&client, client.default_namespace());
    let api = grpc::Clusters { callers: host.callers.clone(), cache: cache.clone(), inviter: join_tokens, plans: shards };
    host.run(ClusterServiceServer::new(api), async {
        tokio::join!(watches, OptionFuture::from(profile_watch), controllers);
    })
    .await
}
