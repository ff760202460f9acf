//! The replicas of each service: which one gets a call, and when another may be tried.

use std::error::Error;
use std::sync::{Arc, LazyLock};

use anyhow::ensure;
use http::Response;
use hyper::body::Incoming;
use hyper_util::client::legacy;
use parking_lot::{Mutex, MutexGuard};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};
use windrose_api::HubService;
use windrose_controller::root_cause;
use windrose_telemetry::metrics;

use crate::Options;
use crate::call::BufferedCall;
use crate::dial::Dialer;
use crate::replica::{Replica, ReplicaAddress, ReplicaHealth};

/// How many replicas one read may reach. This bounds the load that retries add to an outage.
const MAX_READ_ATTEMPTS: usize = 3;

static RETRIES: LazyLock<Family<[(&str, &str); 1], Counter>> =
    LazyLock::new(|| metrics::register("gateway_retries", "Calls that were tried on another replica"));

/// The services that have a `--backend` flag.
pub(crate) struct Backends(Vec<Arc<Backend>>);

/// One service behind the gateway, and its replicas.
pub(crate) struct Backend {
    /// The word after `windrose serve`.
    pub name: &'static str,
    /// The addresses from `--backend`.
    pub configured: Vec<ReplicaAddress>,
    /// The full name of the gRPC service.
    grpc_service: &'static str,
    dialer: Dialer,
    /// The least recently picked replica comes first.
    replicas: Mutex<Vec<MonitoredReplica>>,
}

/// A replica, and the task that watches its health.
struct MonitoredReplica {
    replica: Arc<Replica>,
    _health: AbortOnDropHandle<()>,
}

impl Backends {
    pub(crate) fn new(options: &Options) -> anyhow::Result<Self> {
        ensure!(!options.backends.is_empty(), "give --backend NAME=URL for at least one service");
        let dialer = Dialer::new(options)?;
        let backend = |(service, grpc_service): (HubService, _)| {
            let configured = options
                .backends
                .iter()
                .filter(|flag| flag.service == service)
                .map(|flag| flag.target.clone());
            Backend {
                name: service.name(),
                configured: configured.collect(),
                grpc_service,
                dialer: dialer.clone(),
                replicas: Mutex::default(),
            }
        };
        let named = HubService::backends().map(backend).filter(|backend| !backend.configured.is_empty());
        let backends = Self(named.map(Arc::new).collect());
        for backend in backends.iter() {
            // So that an alert finds a zero, and not a missing series.
            ReplicaHealth::Serving.gauge(backend.name);
            RETRIES.get_or_create(&[("service", backend.name)]).inc_by(0);
            if !options.discover_replicas {
                backend.set_replicas(&backend.configured);
            }
        }
        Ok(backends)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<Backend>> {
        self.0.iter()
    }

    pub(crate) fn services(&self) -> Vec<&'static str> {
        self.iter().map(|backend| backend.grpc_service).collect()
    }

    pub(crate) fn by_grpc_service(&self, service: &str) -> Option<&Arc<Backend>> {
        self.iter().find(|backend| backend.grpc_service == service)
    }
}

impl Backend {
    /// Replicas that stay keep their connection. Calls that are open on a removed replica run to their end.
    pub(crate) fn set_replicas(&self, targets: &[ReplicaAddress]) {
        self.sync_replicas(&mut self.replicas.lock(), targets);
    }

    /// With no replica discovered, falls back to the configured address. A Service's address may still reach a replica.
    fn lock_replicas(&self) -> MutexGuard<'_, Vec<MonitoredReplica>> {
        let mut replicas = self.replicas.lock();
        if replicas.is_empty() {
            self.sync_replicas(&mut replicas, &self.configured);
        }
        replicas
    }

    fn sync_replicas(&self, replicas: &mut Vec<MonitoredReplica>, targets: &[ReplicaAddress]) {
        replicas.retain(|monitored| targets.contains(&monitored.replica.target));
        for target in targets {
            if replicas.iter().all(|monitored| monitored.replica.target != *target) {
                let replica = Arc::new(Replica::new(self.name, target.clone(), &self.dialer));
                let health = AbortOnDropHandle::new(tokio::spawn(replica.clone().track_health()));
                replicas.push(MonitoredReplica { replica, _health: health });
            }
        }
    }

    pub(crate) fn serving_replicas(&self) -> Vec<Arc<Replica>> {
        self.lock_replicas()
            .iter()
            .map(|monitored| monitored.replica.clone())
            .filter(|replica| replica.health() == ReplicaHealth::Serving)
            .collect()
    }

    /// Sends the call to a replica, and returns the first response that is not worth a retry.
    ///
    /// A write is retried on another replica only when it is certain that the first did nothing with it. A read is
    /// retried whenever it is UNAVAILABLE before its response has begun.
    pub(crate) async fn forward(&self, call: &BufferedCall<'_>) -> Result<Response<Incoming>, Status> {
        let mut attempts_left = if call.is_read_only() { MAX_READ_ATTEMPTS } else { 1 };
        let mut tried = Vec::new();
        let mut failure = None;
        while attempts_left > 0
            && let Some(replica) = self.pick(&tried)
        {
            if !tried.is_empty() {
                RETRIES.get_or_create(&[("service", self.name)]).inc();
            }
            match replica.send(call.request_for(&replica.target.origin)?).await {
                Ok(response) if !is_unavailable(&response) => return Ok(response),
                // A failure to connect says less about the service than any earlier failure does.
                Err(error) if was_not_delivered(&error) => failure = failure.or(Some(Err(error))),
                failed => (failure, attempts_left) = (Some(failed), attempts_left - 1),
            }
            tried.push(replica);
        }
        match failure {
            Some(failed) => failed.map_err(|error| unavailable(self.name, &error)),
            None => Err(Status::unavailable(format!("the {} service has no replica", self.name))),
        }
    }

    /// Picks the healthiest replica, then the least busy, then the least recently picked. An unhealthy replica is the
    /// last resort: it may have just come back, and if not, its error says best what is wrong.
    fn pick(&self, tried: &[Arc<Replica>]) -> Option<Arc<Replica>> {
        let mut replicas = self.lock_replicas();
        let (index, replica) = replicas
            .iter()
            .map(|monitored| &monitored.replica)
            .enumerate()
            .filter(|(_, replica)| !tried.iter().any(|earlier| Arc::ptr_eq(earlier, replica)))
            .min_by_key(|(_, replica)| replica.rank())?;
        let replica = replica.clone();
        replicas[index..].rotate_left(1);
        Some(replica)
    }
}

fn is_unavailable(response: &Response<Incoming>) -> bool {
    let code = response.headers().get(Status::GRPC_STATUS);
    code.is_some_and(|code| Code::from_bytes(code.as_bytes()) == Code::Unavailable)
}

/// Whether the replica cannot have seen the call: there was no connection, or it refused the stream unread (RFC 9113,
/// section 8.7).
fn was_not_delivered(error: &legacy::Error) -> bool {
    let was_refused = |error: &h2::Error| match error.reason() {
        Some(h2::Reason::REFUSED_STREAM) => error.is_remote(),
        Some(h2::Reason::NO_ERROR) => error.is_remote() && error.is_go_away(),
        _ => false,
    };
    error.is_connect() || root_cause(error).downcast_ref().is_some_and(was_refused)
}

/// An UNAVAILABLE status whose message names the service and the root cause of `error`.
pub(crate) fn unavailable(name: &str, error: &(dyn Error + 'static)) -> Status {
    Status::unavailable(format!("the {name} service is unavailable: {}", root_cause(error)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::BackendFlag;
    use crate::tests::fixture::parse;

    #[tokio::test]
    async fn the_given_address_is_used_only_while_no_replica_is_known() {
        // Bound, so that the health checks reach nobody else.
        let sockets = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        let [given, found] =
            sockets.each_ref().map(|socket| format!("status=http://{}", socket.local_addr().unwrap()));
        let backends = Backends::new(&parse(&format!("--discover-replicas --backend={given}"))).unwrap();
        let [given, found] = [given, found].map(|flag| flag.parse::<BackendFlag>().unwrap().target);
        let backend = backends.iter().next().unwrap();
        for (known, used) in [(vec![], &given), (vec![found.clone()], &found), (vec![], &given)] {
            backend.set_replicas(&known);
            let first = backend.pick(&[]).unwrap();
            assert_eq!(first.target, *used);
            assert!(backend.pick(&[first]).is_none());
        }
    }
}
