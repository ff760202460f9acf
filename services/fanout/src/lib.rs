//! Rolls each ManifestWorkReplicaSet out as one work on each selected cluster.
//!
//! Watches fill the `cache`, and `prepare` takes one replica set's `snapshot` from it. `decide` turns the snapshot into
//! a decision, with no I/O, and `reconcile` applies the decision. A replica set that is being deleted goes through
//! `teardown` instead. `preview` reads the same snapshot to say what a change would do. A work is a ManifestWork or,
//! under `direct` delivery, an entry in a plan shard.

mod archive;
mod cache;
mod clusters;
mod confirm;
mod decide;
mod dependencies;
mod direct;
mod expiry;
mod grpc;
mod state;
mod migration;
mod on_delete;
mod options;
mod prepare;
mod preview;
mod reconcile;
mod regrant;
mod payload;
mod rendered;
#[cfg(test)]
mod simulation;
mod snapshot;
mod spans;
mod team;
mod teardown;
mod validate;
mod conditions;
mod writer;

use std::sync::Arc;

use futures::future::LocalBoxFuture;
use windrose_controller::{Next, Queue};
use windrose_grpc_server::Host;
use windrose_proto::v1::rollout_service_server::RolloutServiceServer;

pub use crate::options::Options;
use crate::reconcile::Reconciler;

/// Replica sets reconciled at once. Their writes share one limit.
const WORKERS: usize = 16;

pub fn run(runtime: Host, options: Options) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(runtime, options))
}

async fn serve(mut runtime: Host, options: Options) -> anyhow::Result<()> {
    let (queue, runner) = Queue::new("replica-sets");
    let reconciler =
        Arc::new(Reconciler::new(&runtime.client, &runtime.config.default_namespace, options.delivery()?));
    let watches = cache::follow(&runtime.client, &runtime.readiness, &reconciler.store, &reconciler.cache, &queue);
    let peers = runtime.join("fanout")?;
    let expiry = options.expires_works()?.then(|| expiry::run(&runtime.client, &peers));
    let runner = runner.shared(&peers, || reconciler.cache.lock().keys()).otherwise(|key| {
        reconciler.cache.lock().ledgers.remove(key);
        Next::Idle
    });
    let reconciles = runner.run(WORKERS, |key| reconciler.reconcile(key));
    let rollouts = grpc::Rollouts { callers: runtime.callers.clone(), reconciler: reconciler.clone() };
    let api =
        RolloutServiceServer::new(rollouts).max_decoding_message_size(windrose_deploy::MAX_REQUEST_BYTES);
    runtime.run(api, async {
        tokio::join!(
            watches,
            reconciles,
            migration::run(&reconciler),
            futures::future::OptionFuture::from(expiry)
        );
    })
    .await
}
