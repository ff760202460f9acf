//! The only part of the work half that talks to the hub: to its Kubernetes API, or in CloudEvents.
//!
//! Reports go out from a queue of their own. Applying never waits for them, so a hub that is slow or
//! gone delays no repair, and it gets the latest status when it is back.

mod api;
mod events;
mod inventory;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::future::Either;
use kube::Client;
use sha2::{Digest, Sha256};
use windrose_api::work::ManifestWorkStatus;
use windrose_cloudevents::Driver;
use windrose_controller::{Queue, Runner, connect_with, load_config};
use windrose_telemetry::Readiness;

use self::api::ApiHub;
use self::events::EventHub;
use crate::options::WorkOptions;
use crate::reconcile::Subject;
use crate::record::Records;
use crate::work::Work;

/// Reading from the hub occupies a worker that repairs may need.
const READ_DEADLINE: Duration = Duration::from_secs(5);

/// The way to a hub's works.
pub(crate) struct Route {
    /// Names the hub in the records on the cluster. It is of the address, exactly as written.
    pub hash: String,
    way: Way,
}

enum Way {
    Api(Client),
    Events { driver: Driver, client_id: String },
}

impl Route {
    pub(crate) async fn new(
        options: &WorkOptions,
        cluster: &str,
        driver: &str,
        config: &Path,
    ) -> anyhow::Result<Self> {
        let (address, way) = if driver == "kube" {
            let client = connect_with(load_config(Some(config)).await?, options.hub_rate_limit())?;
            (api::server(config)?, Way::Api(client))
        } else {
            let driver = Driver::load(driver, config)?;
            let client_id = options.cloudevents_client_id.clone().unwrap_or(format!("{cluster}-work-agent"));
            (driver.address().to_owned(), Way::Events { driver, client_id })
        };
        Ok(Self { hash: hex::encode(Sha256::digest(address)), way })
    }
}

pub(crate) enum Hub {
    Api(Box<ApiHub>),
    Events(Box<EventHub>),
}

pub(crate) enum Lookup {
    Found(Arc<Work>),
    /// It cannot be read, or the hub has yet to say whether it has it.
    Unknown,
    Missing,
}

/// Runs the same expression on either kind of hub.
macro_rules! either {
    ($self:ident, $hub:ident => $call:expr) => {
        match $self {
            Self::Api($hub) => $call,
            Self::Events($hub) => $call,
        }
    };
}

impl Hub {
    /// Works that need a look are added to `agent`. Pass the runner to [`Hub::run`].
    pub(crate) fn new(
        route: Route,
        cluster: &str,
        records: &Arc<Records>,
        agent: Queue<Subject>,
    ) -> (Self, Runner<Arc<str>>) {
        let (outgoing, runner) = Queue::new("reports");
        let hub = match route.way {
            Way::Api(client) => Self::Api(ApiHub::new(client, cluster, outgoing, agent).into()),
            Way::Events { driver, client_id } => Self::Events(
                EventHub::new(driver, (cluster, client_id), records.clone(), outgoing, agent).into(),
            ),
        };
        (hub, runner)
    }

    /// Follows the works and sends the reports. `synced` waits from this call until lookups can be
    /// believed, and `recorded` says when the records can.
    pub(crate) fn run<'a>(
        &'a self,
        runner: Runner<Arc<str>>,
        workers: usize,
        synced: &Readiness,
        recorded: &'a Readiness,
    ) -> impl Future<Output = ((), ())> + use<'a> {
        match self {
            Self::Api(hub) => Either::Left(hub.run(runner, workers, synced)),
            Self::Events(hub) => Either::Right(hub.run(runner, workers, synced.gate("works"), recorded)),
        }
    }

    pub(crate) fn work(&self, name: &str) -> Lookup {
        either!(self, hub => hub.work(name))
    }

    pub(crate) fn works(&self) -> Vec<Arc<Work>> {
        either!(self, hub => hub.works())
    }

    /// Asks the hub itself.
    pub(crate) async fn has(&self, name: &str) -> anyhow::Result<bool> {
        either!(self, hub => hub.has(name).await)
    }

    /// Whether the work is being deleted only because its namespace or its CRD is.
    pub(crate) async fn is_deleted_in_bulk(&self, work: &Work) -> anyhow::Result<bool> {
        match self {
            Self::Api(hub) => hub.is_deleted_in_bulk(work).await,
            // The broker passes no such deletion on.
            Self::Events(_) => Ok(false),
        }
    }

    /// The last status that an agent gave the work, whether or not the hub has it yet.
    pub(crate) fn last_report(&self, work: &Work) -> Arc<ManifestWorkStatus> {
        either!(self, hub => hub.last_report(work))
    }

    pub(crate) fn report(&self, work: &Work, status: Arc<ManifestWorkStatus>) {
        either!(self, hub => hub.report(work, status));
    }

    /// Lets the hub drop a work that is being deleted, after the last report on it.
    pub(crate) fn release(&self, work: &Work) {
        either!(self, hub => hub.release(work));
    }
}
