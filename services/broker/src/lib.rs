//! Serves works and registration to agents that speak CloudEvents, and so need no Kubernetes API on the hub.
//!
//! A `source` knows what each cluster should have: `works` for ManifestWorks, `objects` for what
//! registration needs. A `feed` turns that into the events for one agent. It keeps what it has sent and
//! queues nothing, so an agent that stalls costs no memory and delays nobody. Feeds are read by the gRPC
//! `service`, which asks `access` first, and by `mqtt`. A replica has no state that its agents could miss.

mod access;
mod feed;
mod lines;
mod listener;
mod mqtt;
mod objects;
mod options;
mod service;
mod source;
mod tls;
mod works;
mod writes;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use windrose_cloudevents::DataType;
use windrose_telemetry::Readiness;

use crate::access::Access;
use crate::lines::Lines;
use crate::objects::Mirror;
pub use crate::options::Options;
use crate::service::Broker;
use crate::tls::Tls;
use crate::works::ManifestWorks;

/// Runs until `shutdown`. Stopping waits for nothing, as agents repeat whatever was not answered.
pub async fn run(options: Options, readiness: Readiness, shutdown: CancellationToken) -> anyhow::Result<()> {
    let listening = readiness.gate("listener");
    let settings = options.settings()?;
    let tls = Tls::load(settings.tls.clone())?;
    let outpost = options.mqtt_config.as_deref().map(mqtt::Outpost::load).transpose()?;
    let client = windrose_controller::connect(options.kubeconfig.as_deref()).await?;

    let (lines, listed) = (Arc::<Lines>::default(), Readiness::default());
    let access = Access::new(client.clone());
    let (works, claims) = ManifestWorks::new(&client, &lines);
    let mirror = |data| Mirror::new(&client, &lines, data);
    let broker = Arc::new(Broker {
        works: works.clone(),
        clusters: mirror(DataType::Clusters),
        requests: mirror(DataType::SigningRequests),
        leases: mirror(DataType::Leases),
        addons: mirror(DataType::Addons),
        heartbeat: settings.heartbeat,
        client: client.clone(),
        lines: lines.clone(),
        access,
    });
    let watches = futures::future::join5(
        works.run(claims, &listed),
        broker.clusters.follow(&listed, |name, cluster| broker.access.observe(name, cluster)),
        broker.requests.follow(&listed, |_, _| {}),
        broker.leases.follow(&listed, |_, _| {}),
        broker.addons.follow(&listed, |_, _| {}),
    );
    let serving = async {
        // Until then the port stays closed, which sends agents on to a replica that knows the answers.
        listed.ready().await;
        let dialling = async {
            match &outpost {
                Some(outpost) => outpost.run(broker.works.clone(), &lines).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            ended = listener::serve(&settings, tls, broker.clone(), &listening) => ended,
            () = dialling => Ok(()),
        }
    };
    tokio::select! {
        ended = serving => ended,
        _ = watches => Ok(()),
        () = shutdown.cancelled() => Ok(()),
    }
}
