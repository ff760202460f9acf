//! The replicas of the hub's services: starting them, stopping them, and telling what each has done.

use std::{net::SocketAddr, path::PathBuf, sync::OnceLock};

use anyhow::{Result, ensure};
use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use windrose_install::{Identity, Service};

use super::{SYSTEM_NAMESPACE, Sandbox, with_tls};
use crate::{ControlPlane, Lab, Launch, Link, Process, wait::until};

/// The gateway is told the address of each possible replica when it starts.
pub const MAX_REPLICAS: usize = 5;
/// The services that reconcile, and share that work out among their replicas.
pub const SCALABLE: [Service; 5] =
    [Service::Placement, Service::Fanout, Service::Status, Service::Addon, Service::Registration];

const RECONCILES: &str = "windrose_reconciles_total";
const STREAMS: &str = "windrose_broker_streams";

/// A part of the hub that runs as replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Service(Service),
    Broker,
}

impl From<Service> for Part {
    fn from(service: Service) -> Self {
        Self::Service(service)
    }
}

impl Part {
    pub fn all() -> impl Iterator<Item = Self> {
        Service::ALL.map(Self::Service).into_iter().chain([Self::Broker])
    }

    /// The word after `windrose serve`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Service(service) => service.name(),
            Self::Broker => "broker",
        }
    }

    /// Whether the sandbox can run more than one.
    pub fn is_scalable(self) -> bool {
        self == Self::Broker || SCALABLE.map(Self::Service).contains(&self)
    }

    fn identity(self) -> Identity {
        match self {
            Self::Service(service) => Identity::of_service(service, SYSTEM_NAMESPACE),
            Self::Broker => Identity::of_broker(SYSTEM_NAMESPACE),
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
    kubeconfig: PathBuf,
    /// Its count of reconciles when the service was last scaled, and the process that had counted them.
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
            let credentials = hub.admit(&part.identity()).await?;
            for number in 1..=if part.is_scalable() { MAX_REPLICAS } else { 1 } {
                let link = with_links.then(|| Link::to(lab, hub.address())).transpose()?;
                let kubeconfig = match &link {
                    Some(link) => link.kubeconfig(&credentials)?,
                    None => credentials.kubeconfig().to_owned(),
                };
                let suffix = if number == 1 { String::new() } else { format!("-{number}") };
                let (name, address) = (format!("{}{suffix}", part.name()), lab.address()?);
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
        let (pid, count) = (process.pid(), read(process, RECONCILES).await);
        let (counted_by, before) = *self.baseline.lock();
        Some(Replica {
            name: self.name.clone(),
            pid,
            ready: process.admin_get("/readyz").await.is_ok(),
            reconciles: count.saturating_sub(if counted_by == pid { before } else { 0 }),
            streams: read(process, STREAMS).await,
        })
    }
}

#[expect(clippy::cast_possible_truncation, reason = "a counter holds a whole number")]
async fn read(process: &Process, metric: &str) -> u64 {
    process.metric(metric, &[]).await.unwrap_or_default() as u64
}

impl Sandbox {
    /// Runs the first `count` replicas of a service, and stops the others with SIGTERM. On return the
    /// gateway knows of each that is ready. Calls for one service must not overlap.
    pub async fn scale(&self, part: impl Into<Part>, count: usize) -> Result<Vec<Replica>> {
        let part = part.into();
        ensure!(
            part.is_scalable(),
            "the sandbox has one {}: its API server knows only one address for it",
            part.name()
        );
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
            if let Part::Service(service) = part {
                self.gateway_sees_all(service).await?;
            }
            for slot in self.slots_of(part) {
                if let Some(process) = slot.running() {
                    let baseline = (process.pid(), read(process, RECONCILES).await);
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

    pub(super) fn prepare_replica(&self, slot: &Slot) -> Result<Launch> {
        let launch = self
            .lab
            .windrose(&slot.name, &self.binary, ["serve", slot.part.name()])?
            .flag("--kubeconfig", &slot.kubeconfig)
            .flag("--namespace", SYSTEM_NAMESPACE)
            .flag("--listen", slot.address.to_string());
        let launch = if slot.part == Part::Broker { launch } else { with_tls(launch, &self.tls) };
        let launch = match (slot.part, &self.brokers, &self.agents_link) {
            (Part::Broker, Some(brokers), _) => brokers.as_broker(launch, &slot.name)?,
            (Part::Service(Service::Registration), Some(brokers), _) => brokers.as_signer(launch),
            (Part::Service(Service::Registration), None, Some(link)) => {
                launch.flag("--hub-url", format!("https://{}", link.address()))
            }
            (Part::Service(Service::Fanout), ..) => {
                launch.flag("--work-driver", self.work_driver.lock().name())
            }
            _ => launch,
        };
        Ok(self.jaeger.collect_from(launch))
    }

    /// Stops a replica that runs, or starts one that does not.
    async fn toggle(&self, slot: &Slot) -> Result<()> {
        match slot.process.get() {
            Some(process) if process.exit_status().is_none() => process.stop().await.map(drop),
            Some(process) => process.restart().await,
            None => {
                let process = self.prepare_replica(slot)?.spawn()?;
                slot.process.get_or_init(|| process).ready().await
            }
        }
    }

    pub(super) async fn gateway_sees_all(&self, service: Service) -> Result<()> {
        let count = self.slots_of(service.into()).filter_map(Slot::running).count();
        let Some(gateway) = self.process("gateway").filter(|it| it.exit_status().is_none()) else {
            return Ok(());
        };
        let labels = [("service", service.name()), ("health", "serving")];
        until(&format!("the gateway to find the replicas of {}", service.name()), || async {
            let found = gateway.metric("windrose_gateway_replicas", &labels).await?;
            ensure!(found == count as f64, "it has {found} of {count}");
            Ok(())
        })
        .await
    }
}
