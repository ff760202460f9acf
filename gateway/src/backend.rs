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
use windrose_controller::root_cause;
use windrose_telemetry::metrics;

use crate::Options;
use crate::call::Call;
use crate::dial::Dialer;
use crate::options::SERVICES;
use crate::replica::{Health, Replica, Target};

/// How many replicas may work on one read. It bounds what retries add to an outage.
const MAX_DELIVERIES: usize = 3;

static RETRIES: LazyLock<Family<[(&str, &str); 1], Counter>> =
    LazyLock::new(|| metrics::register("gateway_retries", "Calls that were tried on another replica"));

pub(crate) struct Backends(Vec<Arc<Backend>>);

pub(crate) struct Backend {
    /// The word after `windrose serve`.
    pub name: &'static str,
    /// From the command line.
    pub given: Vec<Target>,
    service: &'static str,
    dialer: Dialer,
    /// The one that has waited longest for a call comes first.
    members: Mutex<Vec<Member>>,
}

struct Member {
    replica: Arc<Replica>,
    _health: AbortOnDropHandle<()>,
}

impl Backends {
    pub(crate) fn new(options: &Options) -> anyhow::Result<Self> {
        ensure!(!options.backends.is_empty(), "give --backend NAME=URL for at least one service");
        let dialer = Dialer::new(options)?;
        let backend = |(name, service)| {
            let given = options.backends.iter().filter(|it| it.name == name).map(|it| it.target.clone());
            Backend {
                name,
                given: given.collect(),
                service,
                dialer: dialer.clone(),
                members: Mutex::default(),
            }
        };
        let named = SERVICES.into_iter().map(backend).filter(|backend| !backend.given.is_empty());
        let backends = Self(named.map(Arc::new).collect());
        for backend in backends.iter() {
            // So that an alert finds a zero, and not a missing series.
            Health::Serving.gauge(backend.name);
            RETRIES.get_or_create(&[("service", backend.name)]).inc_by(0);
            if !options.discover_replicas {
                backend.set_replicas(&backend.given);
            }
        }
        Ok(backends)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<Backend>> {
        self.0.iter()
    }

    pub(crate) fn services(&self) -> Vec<&'static str> {
        self.iter().map(|backend| backend.service).collect()
    }

    pub(crate) fn serving(&self, service: &str) -> Option<&Arc<Backend>> {
        self.iter().find(|backend| backend.service == service)
    }
}

impl Backend {
    /// Replicas that stay keep their connection, and calls open on one that goes run to their end.
    pub(crate) fn set_replicas(&self, targets: &[Target]) {
        self.enlist(&mut self.members.lock(), targets);
    }

    /// With no replica known, the given address stands in. That of a Service may still lead to one.
    fn members(&self) -> MutexGuard<'_, Vec<Member>> {
        let mut members = self.members.lock();
        if members.is_empty() {
            self.enlist(&mut members, &self.given);
        }
        members
    }

    fn enlist(&self, members: &mut Vec<Member>, targets: &[Target]) {
        members.retain(|member| targets.contains(&member.replica.target));
        for target in targets {
            if members.iter().all(|member| member.replica.target != *target) {
                let replica = Arc::new(Replica::new(self.name, target.clone(), &self.dialer));
                let health = AbortOnDropHandle::new(tokio::spawn(replica.clone().follow_health()));
                members.push(Member { replica, _health: health });
            }
        }
    }

    pub(crate) fn serving_replicas(&self) -> Vec<Arc<Replica>> {
        self.members()
            .iter()
            .map(|it| it.replica.clone())
            .filter(|it| it.health() == Health::Serving)
            .collect()
    }

    /// The first answer that is not worth a retry.
    ///
    /// A write moves on only when it is certain that the replica did nothing with it. A read moves on
    /// whenever it is UNAVAILABLE before its answer has begun.
    pub(crate) async fn forward(&self, call: &Call<'_>) -> Result<Response<Incoming>, Status> {
        let mut deliveries_left = if call.only_reads() { MAX_DELIVERIES } else { 1 };
        let mut tried = Vec::new();
        let mut failure = None;
        while deliveries_left > 0
            && let Some(replica) = self.pick(&tried)
        {
            if !tried.is_empty() {
                RETRIES.get_or_create(&[("service", self.name)]).inc();
            }
            match replica.send(call.to(&replica.target.origin)?).await {
                Ok(answer) if !is_unavailable(&answer) => return Ok(answer),
                // It says less about the service than any failure before it.
                Err(error) if was_not_delivered(&error) => failure = failure.or(Some(Err(error))),
                failed => (failure, deliveries_left) = (Some(failed), deliveries_left - 1),
            }
            tried.push(replica);
        }
        match failure {
            Some(failed) => failed.map_err(|error| unavailable(self.name, &error)),
            None => Err(Status::unavailable(format!("the {} service has no replica", self.name))),
        }
    }

    /// The healthiest, then the least busy, then the one whose turn it is. An unhealthy one is the
    /// last resort: it may have just come back, and if not, it says best what is wrong.
    fn pick(&self, tried: &[Arc<Replica>]) -> Option<Arc<Replica>> {
        let mut members = self.members();
        let (index, replica) = (members.iter().map(|member| &member.replica).enumerate())
            .filter(|(_, replica)| !tried.iter().any(|it| Arc::ptr_eq(it, replica)))
            .min_by_key(|(_, replica)| replica.rank())?;
        let replica = replica.clone();
        members[index..].rotate_left(1);
        Some(replica)
    }
}

fn is_unavailable(answer: &Response<Incoming>) -> bool {
    let code = answer.headers().get(Status::GRPC_STATUS);
    code.is_some_and(|code| Code::from_bytes(code.as_bytes()) == Code::Unavailable)
}

/// There was no connection, or the replica turned the stream away unread (RFC 9113, section 8.7).
fn was_not_delivered(error: &legacy::Error) -> bool {
    let turned_away = |error: &h2::Error| match error.reason() {
        Some(h2::Reason::REFUSED_STREAM) => error.is_remote(),
        Some(h2::Reason::NO_ERROR) => error.is_remote() && error.is_go_away(),
        _ => false,
    };
    error.is_connect() || root_cause(error).downcast_ref().is_some_and(turned_away)
}

/// Names the service and the root cause.
pub(crate) fn unavailable(name: &str, error: &(dyn Error + 'static)) -> Status {
    Status::unavailable(format!("the {name} service is unavailable: {}", root_cause(error)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::Address;
    use crate::tests::rig::parse;

    #[tokio::test]
    async fn the_given_address_is_used_only_while_no_replica_is_known() {
        // Bound, so that the health checks reach nobody else.
        let sockets = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        let [given, found] =
            sockets.each_ref().map(|it| format!("status=http://{}", it.local_addr().unwrap()));
        let backends = Backends::new(&parse(&format!("--discover-replicas --backend={given}"))).unwrap();
        let [given, found] = [given, found].map(|it| it.parse::<Address>().unwrap().target);
        let backend = backends.iter().next().unwrap();
        for (known, used) in [(vec![], &given), (vec![found.clone()], &found), (vec![], &given)] {
            backend.set_replicas(&known);
            let first = backend.pick(&[]).unwrap();
            assert_eq!(first.target, *used);
            assert!(backend.pick(&[first]).is_none());
        }
    }
}
