//! Serves works and registration to agents that speak CloudEvents, and so need no Kubernetes API on the hub.
//!
//! A `source` lists the objects that each cluster should have: `works` for ManifestWorks, `planned` for direct
//! delivery, `objects` for what registration needs. A `feed` turns those objects into the events for one agent. It
//! remembers what it has sent and queues nothing, so an agent that stalls costs no memory and delays nobody. Feeds
//! are read by the gRPC `service`, which first authorizes the caller through `access`, and by `outbound`, which
//! publishes to an external server. A replica has no state that its agents could miss, so they may connect to any
//! other.
//!
//! # Terms
//!
//! - A *work* is a ManifestWork or a planned work. A *report* is a work's status, as its agent sends it.
//! - A *planned work* is a work of direct delivery. It is no Kubernetes object: the broker renders it from a
//!   *revision*, which is one version of a rollout's template, and from the cluster's entry in a plan shard.
//! - A *shard* is a ConfigMap with entries for many clusters. A *plan shard* says what each should run, and a *status
//!   shard* stores their reports.
//! - A *tombstone* is an entry in a plan shard that marks its work as deleted. It stays until the agent reports that it
//!   has cleaned up.
//! - A *resync* is how an agent catches up: it lists the versions that it has, and its feed sends what differs.

mod access;
mod all_works;
mod bundles;
mod feed;
mod handshake_limiter;
mod listener;
mod objects;
mod options;
mod outbound;
mod planned;
mod service;
mod source;
mod subscriptions;
mod tls;
mod works;
mod writes;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use futures::future::{LocalBoxFuture, OptionFuture};
use tokio_util::sync::CancellationToken;
use windrose_cloudevents::{DataType, DriverConfig};
use windrose_controller::PeerLease;
use windrose_hub_cache::BundleStore;
use windrose_telemetry::Readiness;

use crate::access::AgentAuthorizer;
use crate::all_works::AllWorks;
use crate::bundles::BundleServer;
use crate::objects::ObjectSource;
pub use crate::options::Options;
use crate::outbound::OutboundSource;
use crate::planned::PlannedWorks;
use crate::service::Broker;
use crate::subscriptions::Subscriptions;
use crate::works::ManifestWorkSource;

/// Runs until `shutdown`. Stopping waits for nothing, because agents repeat any request that got no response.
pub fn run(
    options: Options,
    readiness: Readiness,
    shutdown: CancellationToken,
) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(options, readiness, shutdown))
}

async fn serve(options: Options, readiness: Readiness, shutdown: CancellationToken) -> anyhow::Result<()> {
    let listening = readiness.add_check("listener");
    let settings = options.settings()?;
    let driver = options.outbound.driver()?;
    let listens = driver.is_none() || options.wants_listener(&settings);
    if !listens && options.profile.is_set() {
        driver.iter().try_for_each(DriverConfig::require_tls)?;
    }
    let tls = listens.then(|| settings.tls.clone().watch()).transpose()?;
    let mut config = windrose_controller::load_config(options.kubeconfig.as_deref()).await?;
    config.default_namespace = options.namespace.clone().unwrap_or(config.default_namespace);
    let client = windrose_controller::connect_with(config.clone(), None)?;

    let subscriptions = Arc::<Subscriptions>::default();
    let synced = readiness.with_own_checks();
    // The Lease is named after this address. Replicas on one host differ in their port, or else in their process id.
    let address =
        if listens { settings.listen } else { SocketAddr::from((Ipv4Addr::from(std::process::id()), 0)) };
    // On a connection of its own, the Lease's renewal waits behind no other request.
    let lease_client = windrose_controller::connect_with(config, None)?;
    // A replica that cannot renew its Lease is unready. With an outbound driver, the Leases also decide which replica
    // dials.
    let service = if driver.is_some() { "broker-source" } else { "broker" };
    let lease = PeerLease::new(lease_client, service, address, options.lease.clone(), &readiness);
    let authorizer = AgentAuthorizer::new(client.clone(), options.always_review_access);
    let (works, finalizer_runner) = ManifestWorkSource::new(&client, &subscriptions);
    let (planned, planned_runners) = PlannedWorks::new(&client, &subscriptions);
    let object_source = |data| ObjectSource::new(&client, &subscriptions, data);
    let all_works = Arc::new(AllWorks { manifest_works: works.clone(), planned: planned.clone() });
    let bundles =
        Arc::new(BundleServer::new(BundleStore::new(&client, client.default_namespace()), all_works.clone()));
    let outbound = driver.map(|driver| {
        OutboundSource::new(&options.outbound, driver, lease.peers(), &subscriptions, bundles.clone())
    });
    let broker = Arc::new(Broker {
        works: all_works,
        bundles,
        clusters: object_source(DataType::Clusters),
        signing_requests: object_source(DataType::SigningRequests),
        leases: object_source(DataType::Leases),
        addons: object_source(DataType::Addons),
        heartbeat: settings.heartbeat,
        client: client.clone(),
        subscriptions: subscriptions.clone(),
        authorizer,
    });
    let object_sources = [&broker.clusters, &broker.signing_requests, &broker.leases, &broker.addons];
    let watches = futures::future::join4(
        works.run(finalizer_runner, &synced),
        planned.run(planned_runners, &synced),
        broker.authorizer.run(&synced),
        futures::future::join_all(object_sources.map(|source| source.run(&synced))),
    );
    let serving = async {
        // The port stays closed until the caches have synced, which sends agents on to a replica that is ready.
        synced.ready().await;
        match tls {
            Some(tls) => listener::serve(&settings, tls, broker.clone(), &listening).await,
            None => {
                listening.set_ready();
                std::future::pending().await
            }
        }
    };
    // Dialling begins once the replica is ready.
    let dialling = OptionFuture::from(outbound.as_ref().map(|outbound| outbound.run(broker.works.clone())));
    let ended = tokio::select! {
        ended = serving => ended,
        Some(()) = dialling => Ok(()),
        _ = futures::future::join(watches, lease.run()) => Ok(()),
        () = shutdown.cancelled() => Ok(()),
    };
    lease.release().await;
    ended
}
