//! The replicas of the hub's services: starting them, stopping them, and telling what each has done.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use windrose_api::Service;
use windrose_rbac::Identity;

use super::{SYSTEM_NAMESPACE, Sandbox};
use crate::wait::until;
use crate::{ControlPlane, Lab, Link, Process};

/// The gateway is told the address of each possible replica when it starts.
pub const MAX_REPLICAS: usize = 5;
/// The services behind the gateway. They share their reconciles out among their replicas.
pub const SCALABLE: [Service; 5] =
    [Service::Placement, Service::Fanout, Service::Status, Service::Addon, Service::Registration];

const STREAMS: &str = "windrose_broker_streams";

/// A part of the hub that runs as replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Service(Service),
    Broker,
    /// That of Klusterlets, on the hub. A hub's own would take over all that the sandbox has set up.
    Operator,
    Gateway,
}

impl From<Service> for Part {
    fn from(service: Service) -> Self {
        Self::Service(service)
    }
}

impl Part {
    pub fn all() -> impl Iterator<Item = Self> {
        Service::ALL.map(Self::Service).into_iter().chain([Self::Broker, Self::Operator, Self::Gateway])
    }

    /// The word after `windrose serve`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Service(service) => service.name(),
            Self::Broker => "broker",
            Self::Operator => "operator",
            Self::Gateway => "gateway",
        }
    }

    /// Whether it only answers calls, at an address that all its replicas share.
    pub fn is_stateless(self) -> bool {
        matches!(self, Self::Gateway | Self::Service(Service::Webhook))
    }

    /// The metric that counts its work.
    fn counter(self) -> &'static str {
        match self {
            Self::Gateway => "windrose_grpc_calls_total",
            Self::Service(Service::Webhook) => "windrose_webhook_duration_seconds_count",
            _ => "windrose_reconciles_total",
        }
    }

    /// The gateway needs none, and the operator gets its far-reaching one only if it is started.
    fn identity(self) -> Option<Identity> {
        match self {
            Self::Service(service) => Some(Identity::of_service(service, SYSTEM_NAMESPACE)),
            Self::Broker => Some(Identity::of_broker(SYSTEM_NAMESPACE)),
            Self::Operator | Self::Gateway => None,
        }
    }
}

/// How a running replica stands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replica {
    /// `fanout`, `fanout-2` and so on. Its log has this name.
    pub name: String,
    pub pid: u32,
    pub ready: bool,
    /// Those that it has finished since its service was last scaled.
    pub reconciles: u64,
    /// The same for the calls to a gateway or a webhook.
    pub calls: u64,
    /// Those that agents have open to it, if it is a broker.
    pub streams: u64,
}

/// The place of one replica, which may never run.
pub(super) struct Slot {
    pub(super) process: OnceLock<Process>,
    pub(super) part: Part,
    pub(super) name: String,
    pub(super) address: SocketAddr,
    pub(super) link: Option<Link>,
    pub(super) kubeconfig: Option<PathBuf>,
    /// Its [`Part::counter`] when the service was last scaled, and the process that had counted.
    baseline: Mutex<(u32, u64)>,
}

impl Slot {
    /// Those of the parts, each part's in order.
    pub(super) async fn all(
        lab: &Lab,
        hub: &ControlPlane,
        parts: Vec<Part>,
        with_links: bool,
    ) -> Result<Vec<Self>> {
        let mut slots = Vec::new();
        for part in parts {
            let credentials = match part.identity() {
                Some(identity) => Some(hub.admit(&identity).await?),
                None => None,
            };
            for number in 1..=MAX_REPLICAS {
                let (link, kubeconfig) = match &credentials {
                    Some(credentials) if with_links => {
                        let link = Link::to(lab, hub.address())?;
                        let kubeconfig = link.kubeconfig(credentials)?;
                        (Some(link), Some(kubeconfig))
                    }
                    _ => (None, credentials.as_ref().map(|it| it.kubeconfig().to_owned())),
                };
                let suffix = if number == 1 { String::new() } else { format!("-{number}") };
                let name = format!("{}{suffix}", part.name());
                let address = lab.address()?;
                let (process, baseline) = Default::default();
                slots.push(Self { process, part, name, address, link, kubeconfig, baseline });
            }
        }
        Ok(slots)
    }

    fn running(&self) -> Option<&Process> {
        self.process.get().filter(|process| process.exit_status().is_none())
    }

    async fn describe(&self) -> Option<Replica> {
        let process = self.running()?;
        let pid = process.pid();
        let count = read(process, self.part.counter()).await;
        let (counted_by, before) = *self.baseline.lock();
        let done = count.saturating_sub(if counted_by == pid { before } else { 0 });
        let (calls, reconciles) = if self.part.is_stateless() { (done, 0) } else { (0, done) };
        Some(Replica {
            name: self.name.clone(),
            pid,
            ready: process.admin_get("/readyz").await.is_ok(),
            reconciles,
            calls,
            streams: read(process, STREAMS).await,
        })
    }
}

#[expect(clippy::cast_possible_truncation, reason = "a counter holds a whole number")]
async fn read(process: &Process, metric: &str) -> u64 {
    process.metric(metric, &[]).await.unwrap_or_default() as u64
}

impl Sandbox {
    /// Runs the first `count` replicas of a service, and stops the others with SIGTERM. On return every
    /// gateway knows of each that is ready. Calls for one service must not overlap.
    pub async fn scale(&self, part: impl Into<Part>, count: usize) -> Result<Vec<Replica>> {
        let part = part.into();
        ensure!(
            part != Part::Broker || self.brokers.is_some(),
            "this sandbox runs no broker; start one with `windrose dev up --work-driver broker`"
        );
        ensure!(count <= MAX_REPLICAS, "a service has at most {MAX_REPLICAS} replicas here, not {count}");
        let changes =
            self.slots_of(part).enumerate().filter(|(n, it)| it.running().is_some() != (*n < count));
        let changes: Vec<_> = changes.map(|(_, slot)| self.toggle(slot)).collect();
        if !changes.is_empty() {
            try_join_all(changes).await?;
            for service in SCALABLE.into_iter().filter(|&it| part == it.into() || part == Part::Gateway) {
                self.gateways_see_all(service).await?;
            }
            for slot in self.slots_of(part) {
                if let Some(process) = slot.running() {
                    let baseline = (process.pid(), read(process, part.counter()).await);
                    *slot.baseline.lock() = baseline;
                }
            }
        }
        Ok(self.replicas(part).await)
    }

    /// The replicas of a service that are running.
    pub async fn replicas(&self, part: impl Into<Part>) -> Vec<Replica> {
        join_all(self.slots_of(part.into()).map(Slot::describe)).await.into_iter().flatten().collect()
    }

    pub(super) fn slots_of(&self, part: Part) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(move |slot| slot.part == part)
    }

    /// Stops a replica that runs, or starts one that does not.
    async fn toggle(&self, slot: &Slot) -> Result<()> {
        match slot.process.get() {
            Some(process) if process.exit_status().is_none() => process.stop().await.map(drop),
            Some(process) => process.restart().await,
            None => {
                let process = self.prepare_replica(slot).await?.spawn()?;
                slot.process.get_or_init(|| process).ready().await
            }
        }
    }

    pub(super) async fn gateways_see_all(&self, service: Service) -> Result<()> {
        let count = self.slots_of(service.into()).filter_map(Slot::running).count();
        let labels = [("service", service.name()), ("health", "serving")];
        for gateway in self.slots_of(Part::Gateway).filter_map(Slot::running) {
            until(&format!("{} to find the replicas of {}", gateway.name(), service.name()), || async {
                let found = gateway.metric("windrose_gateway_replicas", &labels).await?;
                ensure!(found == count as f64, "it has {found} of {count}");
                Ok(())
            })
            .await?;
        }
        Ok(())
    }
}
