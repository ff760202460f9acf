//! Chooses the clusters for each Placement, and writes them into PlacementDecisions.
//!
//! `watches` fill the `cache`, which works out which placements each change concerns. A reconcile of one placement
//! goes through `filter` (feasible clusters), `rank` (the selected ones) and `decide` (the writes), none
//! of which does I/O, and `reconcile` carries the result out. `explain` runs the first two for a caller.
//!
//! # Terms
//!
//! - A *candidate* is a cluster in the placement's cluster sets. It is *feasible* if it passes the filters, and
//!   *selected* if the ranking then takes it.
//! - A cluster is *decided* if the placement counts it as selected already: it is in the PlacementDecisions, or is
//!   remembered from an earlier choice.
//! - The *checkpoint* is an annotation in which a placement with `numberOfClusters` keeps the clusters that it has
//!   chosen, so that it chooses them again after a restore from a backup or a mistake that is corrected.
//! - A *batch* is a set of writes to a placement's PlacementDecisions that may run concurrently. It starts only once
//!   all earlier batches have succeeded.
//! - A cluster's *load* is the number of placements that select it.

mod cache;
mod cached_placement;
mod checkpoint;
mod cluster;
mod conditions;
mod decide;
mod decisions;
mod deselected;
mod events;
mod explain;
mod filter;
mod grpc;
mod last_reconcile;
mod live;
mod loads;
#[doc(hidden)]
pub mod model;
mod pairs;
mod policy;
mod rank;
mod reconcile;
mod spans;
#[cfg(test)]
mod tests;
mod watches;
mod writer;

use std::sync::Arc;

use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use windrose_controller::{Queue, Requeue};
use windrose_grpc_server::ServiceRuntime;
use windrose_proto::v1::placement_service_server::PlacementServiceServer;

use crate::cache::Cache;
use crate::grpc::PlacementApi;
use crate::reconcile::Reconciler;

/// Placements scheduled at once. Their writes share one limit.
const WORKERS: usize = 16;

/// Runs the service until the host shuts down.
pub fn run(host: ServiceRuntime) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(host))
}

async fn serve(mut host: ServiceRuntime) -> anyhow::Result<()> {
    let (queue, runner) = Queue::new("placements");
    let cache = Arc::<Mutex<Cache>>::default();
    let reconciler = Reconciler::new(&host.client, Arc::clone(&cache));
    let watches = watches::follow(&host.client, &host.readiness, &cache, &queue);
    let runner = runner.shared(&host.join_peers("placement")?, || cache.lock().placements());
    let runner = runner.on_unowned(|key| {
        cache.lock().hand_over(key);
        Requeue::OnChange
    });
    let reconciles = runner.run(WORKERS, |key| reconciler.reconcile(key));
    let api = PlacementServiceServer::new(PlacementApi::new(host.callers.clone(), Arc::clone(&cache)));
    host.run(api, async {
        tokio::join!(watches, reconciles);
    })
    .await
}
