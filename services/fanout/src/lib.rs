//! Rolls each ManifestWorkReplicaSet out as one work on each selected cluster.
//!
//! Watches fill the `cache`. `decide` turns one replica set's snapshot of it into a decision, with no I/O, and one of
//! the `controllers` carries that out. `grpc` takes the same snapshots to say what a change would do. Revisions are
//! stored in the [`RevisionArchive`], and works in the [`WorkStore`].
//!
//! # Terms
//!
//! - **Work**: what one replica set runs on one cluster: a ManifestWork, or its equivalent under direct delivery.
//! - **Revision**: one version of a replica set's template, with its overrides, values, references to Secrets and
//!   replica split. A `Revision`, such as a replica set's `content`, holds those. A `revision` that is a string is its
//!   id, their hash.
//! - **Content hash**: the hash of one cluster's spec, without its grant. It equals the id of a **uniform** revision,
//!   which is one that is not rendered for each cluster.
//! - **Last good** revision: the one that was last rolled out to the end, which is `status.currentRevision`. The
//!   **desired** revision is the spec's or, after an abort, the last good one.
//! - **Step**: `status.rollout`, which names the desired revision and, under a progressive strategy, the clusters that
//!   are in flight and those that have failed.
//! - **Recorded**: of a step, a rollout gate or a removal, written to the replica set's status. That is done by
//!   compare-and-swap before the works are written.
//! - **Facts**: what is cached of a ManagedCluster, such as its labels, its claims and whether it is online.
//! - **Grant**: the namespaces and kinds that a team may use on a cluster. A team is a namespace on the hub.
//! - **Bundle**: a revision's manifests, stored once and encrypted. See [`windrose_bundle`].

mod cache;
mod controllers;
mod decide;
mod grpc;
mod options;
mod render;
mod secrets;
mod spans;
mod team;

use std::sync::Arc;

use futures::future::{LocalBoxFuture, OptionFuture};
use parking_lot::Mutex;
use windrose_api::work::ManifestWorkReplicaSet;
use windrose_controller::{Objects, Queue};
use windrose_grpc_server::ServiceRuntime;
use windrose_hub_cache::{BundleStore, RevisionArchive};
use windrose_proto::v1::rollout_service_server::RolloutServiceServer;
use windrose_work_store::WorkStore;

use crate::cache::Cache;
use crate::controllers::bundle_gc::BundleCollector;
use crate::controllers::expiry::ExpiryController;
use crate::controllers::migration;
use crate::controllers::replica_set::Reconciler;
use crate::grpc::RolloutApi;
pub use crate::options::Options;
use crate::secrets::SecretCache;

pub fn run(runtime: ServiceRuntime, options: Options) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(runtime, options))
}

async fn serve(mut runtime: ServiceRuntime, options: Options) -> anyhow::Result<()> {
    let client = runtime.client.clone();
    let cache = Arc::new(Mutex::new(Cache::new(options.delivery())));
    let works = WorkStore::new(&client, &runtime.config.default_namespace);
    let archive = RevisionArchive::new(&client, &runtime.config.default_namespace);
    let bundles = BundleStore::new(&client, &runtime.config.default_namespace);

    let (queue, runner) = Queue::new("replica-sets");
    let watches = cache::watches::run(&client, &runtime.readiness, &works, &cache, &queue);
    let (secrets, secret_watcher) = SecretCache::new();
    let peers = runtime.join_peers("fanout")?;
    let reconciler = Reconciler::new(&client, &cache, &works, &archive, &bundles, &secrets);
    let collector =
        BundleCollector::new(&client, &runtime.config.default_namespace, options.bundle_grace_period);
    let expiry = options.expires_works()?.then(|| ExpiryController::new(&client).run(&peers));
    let controllers = async {
        tokio::join!(
            watches,
            secret_watcher.run(&client, |namespace| cache.lock().enqueue_for_secrets(namespace, &queue)),
            reconciler.run(runner, &peers),
            migration::run(&archive, &works),
            collector.run(&peers),
            OptionFuture::from(expiry),
        );
    };

    let rollouts = RolloutApi {
        callers: runtime.callers.clone(),
        cache: cache.clone(),
        works: works.clone(),
        archive: archive.clone(),
        bundles: bundles.clone(),
        secrets: secrets.clone(),
        replica_sets: Objects::of::<ManifestWorkReplicaSet>(&client),
    };
    let api =
        RolloutServiceServer::new(rollouts).max_decoding_message_size(windrose_deploy::MAX_REQUEST_BYTES);
    runtime.run(api, controllers).await
}
