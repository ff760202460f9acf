//! Joins clusters to the hub, watches their heartbeats, and maintains cluster sets.
//!
//! Watches fill one `cache`. Five small controllers read it, each with its own queue: `membership` grants and revokes a
//! cluster's permissions, `heartbeat` detects expired leases, `approval` approves certificate signing requests (CSRs),
//! `cluster_sets` writes the status of cluster sets, and `profiles` mirrors clusters as ClusterProfiles.

mod approval;
mod cache;
mod cluster_sets;
mod csr;
mod grpc;
mod heartbeat;
mod join_tokens;
mod lenient;
mod membership;
mod metadata;
mod options;
mod profiles;
mod signer;
mod spans;
mod status;
#[cfg(test)]
mod testing;

use std::sync::Arc;

use futures::future::{LocalBoxFuture, OptionFuture};
use parking_lot::Mutex;
use windrose_controller::{Queue, Requeue};
use windrose_grpc_server::ServiceRuntime;
use windrose_proto::v1::cluster_service_server::ClusterServiceServer;
use windrose_work_store::WorkStore;

use crate::cache::{Cache, Queues};
pub use crate::options::Options;

/// Keys that each controller reconciles at once.
const WORKERS: usize = 16;

pub fn run(host: ServiceRuntime, options: Options) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(host, options))
}

async fn serve(mut host: ServiceRuntime, options: Options) -> anyhow::Result<()> {
    let settings = options.settings()?;
    let (clusters, cluster_runner) = Queue::new("clusters");
    let (heartbeats, heartbeat_runner) = Queue::new("heartbeats");
    let (csrs, csr_runner) = Queue::new("signing-requests");
    let (cluster_sets, cluster_set_runner) = Queue::new("cluster-sets");
    let (bindings, binding_runner) = Queue::new("set-bindings");
    let (profiles, profile_runner) = Queue::new("cluster-profiles");
    let profiles = settings.profiles.then_some(profiles);
    let cache = Cache::new(Queues { clusters, heartbeats, csrs, cluster_sets, bindings, profiles });
    let cache = Arc::new(Mutex::new(cache));
    let client = host.client.clone();
    let readiness = host.readiness.clone();

    let watches = cache::run_watches(&client, &readiness, &cache);
    let profile_watch = settings.profiles.then(|| profiles::run_watch(&client, &readiness, &cache));
    let membership = membership::Reconciler::new(&client, &cache, &settings);
    let peers = host.join_peers("registration")?;
    let cluster_runner = cluster_runner.shared(&peers, || cache.lock().known_clusters()).on_unowned(|name| {
        cache.lock().skip_unowned_cluster(name);
        Requeue::OnChange
    });
    let heartbeat_runner =
        heartbeat_runner.shared(&peers, || cache.lock().clusters.keys().cloned().collect());
    let csr_runner = csr_runner.shared(&peers, || cache.lock().open_csrs.keys().cloned().collect());
    let cluster_set_runner = cluster_set_runner.shared(&peers, || cache.lock().known_cluster_sets());
    let binding_runner = binding_runner.shared(&peers, || cache.lock().bindings.keys().cloned().collect());
    let profile_runner = profile_runner.shared(&peers, || cache.lock().known_profiles());
    let controllers = async {
        tokio::join!(
            cluster_runner.run(WORKERS, |name| membership.reconcile(name)),
            heartbeat_runner.run(WORKERS, |name| heartbeat::reconcile(&client, &cache, name)),
            csr_runner.run(WORKERS, |name| approval::reconcile(&client, &cache, &settings, name)),
            OptionFuture::from(settings.signer.as_ref().map(|signer| signer.run(&client))),
            cluster_set_runner
                .run(WORKERS, |name| cluster_sets::reconcile_cluster_set(&client, &cache, &settings, name)),
            binding_runner.run(WORKERS, |key| cluster_sets::reconcile_binding(&client, &cache, key)),
            profile_runner.run(WORKERS, |key| profiles::reconcile(&client, &cache, key)),
        );
    };
    let join_tokens = grpc::JoinTokenHandler::new(&client, &host.config, &options);
    let works = WorkStore::new(&client, client.default_namespace());
    let bundles = windrose_hub_cache::BundleStore::new(&client, client.default_namespace());
    let api = grpc::RegistrationApi {
        callers: host.callers.clone(),
        cache: cache.clone(),
        join_tokens,
        works,
        bundles,
    };
    host.run(ClusterServiceServer::new(api), async {
        tokio::join!(watches, OptionFuture::from(profile_watch), controllers);
    })
    .await
}
