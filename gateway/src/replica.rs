//! One process of a service, and the health that it last reported.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper_util::client::legacy::Error;
use parking_lot::Mutex;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use rustls::pki_types::ServerName;
use tonic::Status;
use tonic::body::Body;
use tonic::metadata::AsciiMetadataValue;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use windrose_controller::root_cause;
use windrose_grpc_server::VERSION_HEADER;
use windrose_telemetry::metrics;

use crate::dial::{Dialer, ReplicaClient};

const RECHECK_UNREADY: Duration = Duration::from_millis(250);
const RECHECK_UNREACHABLE: Duration = Duration::from_secs(1);

static REPLICAS: LazyLock<Family<[(&str, &str); 2], Gauge>> =
    LazyLock::new(|| metrics::register("gateway_replicas", "The replicas that the gateway knows of"));

/// Where a replica listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ReplicaAddress {
    /// Has a scheme and a host, and no path.
    pub origin: Uri,
    /// The name that the replica's certificate must be for.
    pub server_name: ServerName<'static>,
}

/// A replica's last known health, ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ReplicaHealth {
    Serving,
    Unready,
    Unreachable,
}

impl ReplicaHealth {
    pub(crate) fn gauge(self, service: &'static str) -> Gauge {
        let health = match self {
            Self::Serving => "serving",
            Self::Unready => "unready",
            Self::Unreachable => "unreachable",
        };
        REPLICAS.get_or_create(&[("service", service), ("health", health)]).clone()
    }
}

/// The connection to one process of a service, with its health and load.
pub(crate) struct Replica {
    pub target: ReplicaAddress,
    service: &'static str,
    client: ReplicaClient,
    health: Mutex<ReplicaHealth>,
    version: Mutex<Option<AsciiMetadataValue>>,
    /// Counts the calls whose response has not begun: each holds a clone.
    waiting: Arc<()>,
}

impl Replica {
    pub(crate) fn new(service: &'static str, target: ReplicaAddress, dialer: &Dialer) -> Self {
        ReplicaHealth::Unreachable.gauge(service).inc();
        Self {
            client: dialer.client(target.server_name.clone()),
            target,
            service,
            health: Mutex::new(ReplicaHealth::Unreachable),
            version: Mutex::default(),
            waiting: Arc::default(),
        }
    }

    pub(crate) fn health(&self) -> ReplicaHealth {
        *self.health.lock()
    }

    pub(crate) fn version(&self) -> Option<AsciiMetadataValue> {
        self.version.lock().clone()
    }

    /// The key by which a replica is chosen for a call, lowest first: its health, then how many calls await a response.
    /// Open watches do not count: they are idle most of the time.
    pub(crate) fn rank(&self) -> (ReplicaHealth, usize) {
        (self.health(), Arc::strong_count(&self.waiting))
    }

    pub(crate) async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>, Error> {
        let _waiting = self.waiting.clone();
        self.client.request(request).await
    }

    /// Tracks the replica's health until the future is dropped. A problem is logged once, and not at each attempt.
    pub(crate) async fn track_health(self: Arc<Self>) {
        let service = self.service;
        let origin = &self.target.origin;
        let mut logged = String::new();
        loop {
            let (health, problem, pause) = match self.watch_while_serving().await {
                Ok(()) => (ReplicaHealth::Unready, "it is not ready".to_owned(), RECHECK_UNREADY),
                Err(status) => {
                    (ReplicaHealth::Unreachable, root_cause(&status).to_string(), RECHECK_UNREACHABLE)
                }
            };
            if self.set_health(health) != health || problem != logged {
                tracing::info!(service, %origin, problem, "avoiding a replica");
                logged = problem;
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// The health watch uses the same connection as the calls, so it fails when they would. It is not kept open on an
    /// unready replica, whose drain it would hold up.
    async fn watch_while_serving(&self) -> Result<(), Status> {
        let mut client = HealthClient::with_origin(self.client.clone(), self.target.origin.clone());
        let response = client.watch(HealthCheckRequest::default()).await?;
        *self.version.lock() = response.metadata().get(VERSION_HEADER).cloned();
        let mut reports = response.into_inner();
        while reports.message().await?.is_some_and(|report| report.status() == ServingStatus::Serving) {
            if self.set_health(ReplicaHealth::Serving) != ReplicaHealth::Serving {
                tracing::info!(service = self.service, origin = %self.target.origin, "using a replica");
            }
        }
        Ok(())
    }

    /// Returns the previous health.
    fn set_health(&self, health: ReplicaHealth) -> ReplicaHealth {
        let before = std::mem::replace(&mut *self.health.lock(), health);
        if before != health {
            before.gauge(self.service).dec();
            health.gauge(self.service).inc();
        }
        before
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.health().gauge(self.service).dec();
    }
}
