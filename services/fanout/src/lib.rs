//! Rolls each ManifestWorkReplicaSet out as one work on each selected cluster.
//!
//! Watches fill the `cache`, and `prepare` takes one set's `snapshot` from it. `decide` turns that into a
//! decision, with no I/O, and `reconcile` carries it out. A set that is deleted goes through `teardown`
//! instead. `preview` reads the same snapshot to say what a change would do. A work is a ManifestWork or,
//! under `direct` delivery, an entry in a plan.

mod archive;
mod cache;
mod clusters;
mod confirm;
mod decide;
mod dependencies;
mod direct;
mod expiry;
mod grpc;
mod ledger;
mod migration;
mod on_delete;
mod options;
mod prepare;
mod preview;
mod reconcile;
mod regrant;
mod render;
mod serving;
#[cfg(test)]
mod simulation;
mod snapshot;
mod spans;
mod team;
mod teardown;
mod validate;
mod verdict;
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

pub fn run(host: Host, options: Options) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(host, options))
}

async fn serve(mut host: Host, options: Options) -> anyhow::Result<()> {
    let (queue, runner) = Queue::new("replica-sets");
    let reconciler =
        Arc::new(Reconciler::new(&host.client, &host.config.default_namespace, options.delivery()?));
    let watches = cache::follow(&host.client, &host.readiness, &reconciler.store, &reconciler.cache, &queue);
    let peers = host.join("fanout")?;
    let expiry = options.expires_works()?.then(|| expiry::run(&host.client, &peers));
    let runner = runner.shared(&peers, || reconciler.cache.lock().keys()).otherwise(|key| {
        reconciler.cache.lock().ledgers.remove(key);
        Next::Idle
    });
    let reconciles = runner.run(WORKERS, |key| reconciler.reconcile(key));
    let rollouts = grpc::Rollouts { callers: host.callers.clone(), reconciler: reconciler.clone() };
    let api =
        RolloutServiceServer::new(rollouts).max_decoding_message_size(windrose_deploy::MAX_REQUEST_BYTES);
    host.run(api, async {
        tokio::join!(
            watches,
            reconciles,
            migration::run(&reconciler),
            futures::future::OptionFuture::from(expiry)
        );
    })
    .await
}
