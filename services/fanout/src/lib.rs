//! Rolls each ManifestWorkReplicaSet out as one work on each selected cluster.
//!
//! Watches fill the `cache`, and `prepare` takes one replica set's `snapshot` from it. `decide` turns the snapshot into
//! a decision, with no I/O, and `reconcile` applies the decision. A replica set that is being deleted goes through
//! `teardown` instead. `preview` reads the same snapshot to say what a change would do.
//!
//! # Terms
//!
//! - **Work**: what one replica set runs on one cluster. It is a ManifestWork or, under `direct` delivery, a
//!   **planned** work: an entry in a plan shard, which is a ConfigMap that many clusters share. The `Planner` is
//!   unrelated, and decides for both kinds.
//! - **Revision**: one version of a replica set's template, with its overrides, values and replica split. A `Revision`,
//!   such as a replica set's `content`, holds those. A `revision` that is a string is its id, their hash.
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
//! - **Part**: one of the replica sets of an app. See [`windrose_deploy`].

mod archive;
mod cache;
mod controllers;
mod decide;
mod direct;
mod grpc;
mod on_delete;
mod options;
mod payload;
mod rendered;
mod spans;
mod team;
mod writer;

use std::sync::Arc;

use futures::future::LocalBoxFuture;
use windrose_controller::{Queue, Requeue};
use windrose_grpc_server::ServiceRuntime;
use windrose_proto::v1::rollout_service_server::RolloutServiceServer;

use crate::controllers::{expiry, migration};
pub use crate::options::Options;
use crate::controllers::replica_set::Reconciler;

/// Replica sets reconciled at once. Their writes share one limit.
const WORKERS: usize = 16;

pub fn run(runtime: ServiceRuntime, options: Options) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(runtime, options))
}

async fn serve(mut runtime: ServiceRuntime, options: Options) -> anyhow::Result<()> {
    let (queue, runner) = Queue::new("replica-sets");
    let reconciler =
        Arc::new(Reconciler::new(&runtime.client, &runtime.config.default_namespace, options.delivery()?));
    let watches =
        cache::watch(&runtime.client, &runtime.readiness, &reconciler.store, &reconciler.cache, &queue);
    let peers = runtime.join_peers("fanout")?;
    let expiry = options.expires_works()?.then(|| expiry::run(&runtime.client, &peers));
    let runner = runner.shared(&peers, || reconciler.cache.lock().keys()).on_unowned(|key| {
        reconciler.cache.lock().reconcile_states.remove(key);
        Requeue::OnChange
    });
    let reconciles = runner.run(WORKERS, |key| reconciler.reconcile(key));
    let rollouts = grpc::RolloutApi { callers: runtime.callers.clone(), reconciler: reconciler.clone() };
    let api =
        RolloutServiceServer::new(rollouts).max_decoding_message_size(windrose_deploy::MAX_REQUEST_BYTES);
    runtime
        .run(api, async {
            tokio::join!(
                watches,
                reconciles,
                migration::run(&reconciler),
                futures::future::OptionFuture::from(expiry)
            );
        })
        .await
}
