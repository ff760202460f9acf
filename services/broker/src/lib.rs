//! Serves works and registration to agents that speak CloudEvents, and so need no Kubernetes API on the hub.
//!
//! A `source` knows what each cluster should have: `works` for ManifestWorks, `planned` for direct
//! delivery, `objects` for what registration needs. A `feed` turns that into the events for one agent. It
//! keeps what it has sent and queues nothing, so an agent that stalls costs no memory and delays nobody.
//! Feeds are read by the gRPC `service`, which asks `access` first, and by the `outpost`, which dials out.
//! A replica has no state that its agents could miss.

mod access;
mod all_works;
mod feed;
mod lines;
mod listener;
mod objects;
mod options;
mod outpost;
mod planned;
mod service;
mod source;
mod tls;
mod turnstile;
mod works;
mod writes;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use futures::future::{LocalBoxFuture, OptionFuture};
use tokio_util::sync::CancellationToken;
use windrose_cloudevents::DataType;
use windrose_controller::Presence;
use windrose_telemetry::Readiness;

use crate::access::Access;
use crate::all_works::AllWorks;
use crate::lines::Lines;
use crate::objects::Mirror;
pub use crate::options::Options;
use crate::outpost::Outpost;
use crate::planned::PlannedWorks;
use crate::service::Broker;
use crate::works::ManifestWorks;

/// Runs until `shutdown`. Stopping waits for nothing, as agents repeat whatever was not answered.
pub fn run(
    options: Options,
    readiness: Readiness,
    shutdown: CancellationToken,
) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(options, readiness, shutdown))
}

async fn serve(options: Options, readiness: Readiness, shutdown: CancellationToken) -> anyhow::Result<()> {
    let listening = readiness.gate("listener");
    let settings = options.settings()?;
    let driver = options.outpost.driver()?;
    let listens = driver.is_none() || options.wants_listener(&settings);
    let tls = listens.then(|| settings.tls.clone().follow()).transpose()?;
    let mut config = windrose_controller::load_config(options.kubeconfig.as_deref()).await?;
    config.default_namespace = options.namespace.clone().unwrap_or(config.default_namespace);
    let client = windrose_controller::connect_with(config.clone(), None)?;

    let lines = Arc::<Lines>::default();
    let listed = readiness.apart();
    // Replicas on one host differ in their port, or else in their process.
    let address =
        if listens { settings.listen } else { SocketAddr::from((Ipv4Addr::from(std::process::id()), 0)) };
    // On a connection of its own, the Lease's renewal waits behind no other request.
    let home = windrose_controller::connect_with(config, None)?;
    // A replica that cannot renew it is unready. Those that dial also take turns by theirs.
    let service = if driver.is_some() { "broker-source" } else { "broker" };
    let presence = Presence::new(home, service, address, options.lease.clone(), &readiness);
    let outpost = driver.map(|driver| Outpost::new(&options.outpost, driver, presence.peers(), &lines));
    let access = Access::new(client.clone(), options.always_review_access);
    let (works, claims) = ManifestWorks::new(&client, &lines);
    let (planned, due_pages) = PlannedWorks::new(&client, &lines);
    let mirror = |data| Mirror::new(&client, &lines, data);
    let broker = Arc::new(Broker {
        works: Arc::new(AllWorks { stored: works.clone(), planned: planned.clone() }),
        clusters: mirror(DataType::Clusters),
        requests: mirror(DataType::SigningRequests),
        leases: mirror(DataType::Leases),
        addons: mirror(DataType::Addons),
        heartbeat: settings.heartbeat,
        client: client.clone(),
        lines: lines.clone(),
        access,
    });
    let mirrors = [&broker.clusters, &broker.requests, &broker.leases, &broker.addons];
    let watches = futures::future::join4(
        works.run(claims, &listed),
        planned.run(due_pages, &listed),
        broker.access.follow(&listed),
        futures::future::join_all(mirrors.map(|it| it.follow(&listed))),
    );
    let serving = async {
        // Until then the port stays closed, which sends agents on to a replica that knows the answers.
        listed.ready().await;
        match tls {
            Some(tls) => listener::serve(&settings, tls, broker.clone(), &listening).await,
            None => {
                listening.open();
                std::future::pending().await
            }
        }
    };
    // It begins once the replica is ready.
    let dialling = OptionFuture::from(outpost.as_ref().map(|it| it.run(broker.works.clone())));
    let ended = tokio::select! {
        ended = serving => ended,
        Some(()) = dialling => Ok(()),
        _ = futures::future::join(watches, presence.keep()) => Ok(()),
        () = shutdown.cancelled() => Ok(()),
    };
    presence.leave().await;
    ended
}
