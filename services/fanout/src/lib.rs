//! Rolls each ManifestWorkReplicaSet out as one ManifestWork on each selected cluster.
//!
//! Watches fill the `cache`. `decide` turns one set's part of it into a decision, with no I/O, and
//! `reconcile` carries that out. A set that is deleted goes through `teardown` instead.

mod cache;
mod decide;
mod expiry;
mod grpc;
mod ledger;
mod options;
mod reconcile;
mod render;
#[cfg(test)]
mod simulation;
mod teardown;
mod verdict;
mod writer;

use windrose_controller::{Next, Queue};
use windrose_proto::v1::rollout_service_server::RolloutServiceServer;
use windrose_serve::Host;

pub use crate::options::Options;
use crate::reconcile::Reconciler;

/// Replica sets reconciled at once. Their writes share one limit.
const WORKERS: usize = 16;

pub async fn run(mut host: Host, options: Options) -> anyhow::Result<()> {
    let (queue, runner) = Queue::new("replica-sets");
    let reconciler = Reconciler::new(&host.client);
    let watches = cache::follow(&host.client, &host.readiness, &reconciler.cache, &queue);
    let peers = host.join("fanout")?;
    let expiry = options.expires_works()?.then(|| expiry::run(&host.client, &peers));
    let runner = runner.shared(&peers, || reconciler.cache.lock().keys()).otherwise(|key| {
        reconciler.cache.lock().ledgers.remove(key);
        Next::Idle
    });
    let reconciles = runner.run(WORKERS, |key| reconciler.reconcile(key));
    let api = RolloutServiceServer::new(grpc::Rollouts { callers: host.callers.clone() });
    host.run(api, async {
        tokio::join!(watches, reconciles, futures::future::OptionFuture::from(expiry));
    })
    .await
}
