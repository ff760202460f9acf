//! All of the work agent's traffic with the hub, through the hub's Kubernetes API or in CloudEvents.
//!
//! Status reports have their own queue. Applying never waits for them, so a slow or unreachable hub delays no repair,
//! and the hub gets the latest status when it is back.

mod api;
mod events;
mod work_cache;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::future::Either;
use kube::Client;
use sha2::{Digest, Sha256};
use windrose_api::work::{BundleRef, ManifestWorkStatus, WorkDriver};
use windrose_bundle::BundleSlice;
use windrose_cloudevents::DriverConfig;
use windrose_controller::{Queue, QueueRunner, connect_with, load_config};
use windrose_telemetry::Readiness;

use self::api::ApiHub;
use self::events::EventHub;
use crate::applied_work::AppliedWorkStore;
use crate::options::WorkOptions;
use crate::reconcile::WorkKey;
use crate::work::Work;

/// Short, because a read from the hub occupies a worker that repairs may need.
const READ_DEADLINE: Duration = Duration::from_secs(5);

/// Lets a chunk through a link of 300 kbit/s.
const SLICE_DEADLINE: Duration = Duration::from_secs(30);

/// How to reach a hub's works. [`HubClient::new`] consumes it.
pub(crate) struct HubConnection {
    /// Identifies the hub in AppliedManifestWorks: the SHA-256 of its address, exactly as written.
    pub hash: String,
    transport: HubTransport,
}

enum HubTransport {
    Api(Client),
    Events { driver: DriverConfig, client_id: String },
}

impl HubConnection {
    pub(crate) async fn new(
        options: &WorkOptions,
        cluster: &str,
        driver: WorkDriver,
        config: &Path,
    ) -> anyhow::Result<Self> {
        let (address, transport) = if driver == WorkDriver::Kube {
            let client = connect_with(load_config(Some(config)).await?, options.hub_rate_limit())?;
            (api::server(config)?, HubTransport::Api(client))
        } else {
            let driver = DriverConfig::load(driver, config)?;
            if options.requires_tls {
                driver.require_tls()?;
            }
            let client_id = options.cloudevents_client_id.clone().unwrap_or(format!("{cluster}-work-agent"));
            (driver.address().to_owned(), HubTransport::Events { driver, client_id })
        };
        Ok(Self { hash: hex::encode(Sha256::digest(address)), transport })
    }
}

/// Caches the hub's works for this cluster and sends their status, whichever driver is used.
pub(crate) enum HubClient {
    Api(Box<ApiHub>),
    Events(Box<EventHub>),
}

/// The result of looking a work up in the cache.
pub(crate) enum WorkLookup {
    Found(Arc<Work>),
    /// The work cannot be parsed, or the hub has not yet said whether it has the work.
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

impl HubClient {
    /// Works that need a reconcile are added to `work_queue`. Pass the runner to [`Self::run`].
    pub(crate) fn new(
        connection: HubConnection,
        cluster: &str,
        applied_works: &Arc<AppliedWorkStore>,
        work_queue: Queue<WorkKey>,
    ) -> (Self, QueueRunner<Arc<str>>) {
        let (report_queue, runner) = Queue::new("reports");
        let hub = match connection.transport {
            HubTransport::Api(client) => {
                Self::Api(ApiHub::new(client, cluster, report_queue, work_queue).into())
            }
            HubTransport::Events { driver, client_id } => Self::Events(
                EventHub::new(driver, (cluster, client_id), applied_works.clone(), report_queue, work_queue)
                    .into(),
            ),
        };
        (hub, runner)
    }

    /// Watches the works and sends the reports. `synced` is unready from this call until lookups are reliable.
    /// `applied_works_synced` says when the AppliedManifestWorks have been listed.
    pub(crate) fn run<'a>(
        &'a self,
        runner: QueueRunner<Arc<str>>,
        workers: usize,
        synced: &Readiness,
        applied_works_synced: &'a Readiness,
    ) -> impl Future<Output = ((), ())> + use<'a> {
        match self {
            Self::Api(hub) => Either::Left(hub.run(runner, workers, synced)),
            Self::Events(hub) => {
                Either::Right(hub.run(runner, workers, synced.add_check("works"), applied_works_synced))
            }
        }
    }

    pub(crate) fn work(&self, name: &str) -> WorkLookup {
        either!(self, hub => hub.work(name))
    }

    pub(crate) fn works(&self) -> Vec<Arc<Work>> {
        either!(self, hub => hub.works())
    }

    /// Asks the hub whether it has the work, bypassing the cache.
    pub(crate) async fn has(&self, name: &str) -> anyhow::Result<bool> {
        either!(self, hub => hub.has(name).await)
    }

    /// Some of the bundle's bytes from `offset` on. `None` if the hub lacks them.
    pub(crate) async fn bundle_slice(
        &self,
        work: &Work,
        bundle: &BundleRef,
        offset: usize,
    ) -> anyhow::Result<Option<BundleSlice>> {
        let reading = async {
            match self {
                Self::Api(hub) => hub.bundle_slice(bundle, offset).await,
                Self::Events(hub) => hub.bundle_slice(work, bundle, offset).await,
            }
        };
        tokio::time::timeout(SLICE_DEADLINE, reading).await.context("the hub does not answer")?
    }

    /// Whether the work is being deleted only because its namespace or its CRD is.
    pub(crate) async fn is_deleted_in_bulk(&self, work: &Work) -> anyhow::Result<bool> {
        match self {
            Self::Api(hub) => hub.is_deleted_in_bulk(work).await,
            // The broker does not forward such a deletion.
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
