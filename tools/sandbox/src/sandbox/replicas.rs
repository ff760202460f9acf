//! The replicas of the hub's services: starting them, stopping them, and telling what each has done.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use windrose_api::HubService;
use windrose_rbac::ServiceIdentity;

use super::{SYSTEM_NAMESPACE, Sandbox};
use crate::wait::until;
use crate::{ControlPlane, Process, ProcessGroup, TcpProxy};

/// The gateway is told the address of each possible replica when it starts.
pub const MAX_REPLICAS: usize = 5;

const STREAMS_METRIC: &str = "windrose_broker_streams";

/// The services behind every sandbox's gateway. They share their reconciles out among their replicas.
///
/// The operator is not one of them. It runs only once it is scaled up, and as the Klusterlet operator, since the
/// ClusterManager operator would take over what the sandbox has set up.
pub fn gateway_backends() -> impl Iterator<Item = HubService> {
    HubService::backends()
        .map(|(service, _)| service)
        .filter(|service| !matches!(service, HubService::Operator | HubService::Source))
}

/// Whether the service only answers calls, at an address that all its replicas share.
pub fn is_stateless(service: HubService) -> bool {
    matches!(service, HubService::Gateway | HubService::Webhook)
}

/// The metric that counts the service's work.
fn work_metric(service: HubService) -> &'static str {
    match service {
        HubService::Gateway => "windrose_grpc_calls_total",
        HubService::Webhook => "windrose_webhook_duration_seconds_count",
        _ => "windrose_reconciles_total",
    }
}

/// The readiness and the counters of a running replica.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReplicaStatus {
    /// `fanout`, `fanout-2` and so on. Its log has this name.
    pub name: String,
    pub pid: u32,
    pub ready: bool,
    /// The reconciles that the replica has finished since its service was last scaled.
    pub reconciles: u64,
    /// The calls that a gateway or a webhook has served since it was last scaled.
    pub calls: u64,
    /// The streams that agents have open to the replica, if it is a broker.
    pub streams: u64,
}

/// The name, address and credentials reserved for one replica, which may never run.
pub(super) struct ReplicaSlot {
    pub(super) process: OnceLock<Process>,
    pub(super) service: HubService,
    pub(super) name: String,
    pub(super) address: SocketAddr,
    pub(super) proxy: Option<TcpProxy>,
    pub(super) kubeconfig: Option<PathBuf>,
    /// The replica's pid and the value of its [`work_metric`] when the service was last scaled.
    baseline: Mutex<(u32, u64)>,
}

impl ReplicaSlot {
    /// Reserves [`MAX_REPLICAS`] slots for each service, in order.
    pub(super) async fn all(
        group: &ProcessGroup,
        hub: &ControlPlane,
        services: Vec<HubService>,
        with_proxies: bool,
    ) -> Result<Vec<Self>> {
        let mut slots = Vec::new();
        for service in services {
            let identity = ServiceIdentity::of_service(service, SYSTEM_NAMESPACE);
            let credentials = match service.has_hub_permissions() {
                true => Some(hub.install_identity(&identity).await?),
                false => None,
            };
            for number in 1..=MAX_REPLICAS {
                let (proxy, kubeconfig) = match &credentials {
                    Some(credentials) if with_proxies => {
                        let proxy = TcpProxy::to(group, hub.address())?;
                        let kubeconfig = proxy.kubeconfig(credentials)?;
                        (Some(proxy), Some(kubeconfig))
                    }
                    _ => (None, credentials.as_ref().map(|credentials| credentials.kubeconfig().to_owned())),
                };
                let suffix = if number == 1 { String::new() } else { format!("-{number}") };
                let name = format!("{}{suffix}", service.name());
                let address = group.reserve_address()?;
                slots.push(Self {
                    process: Default::default(),
                    service,
                    name,
                    address,
                    proxy,
                    kubeconfig,
                    baseline: Default::default(),
                });
            }
        }
        Ok(slots)
    }

    fn running(&self) -> Option<&Process> {
        self.process.get().filter(|process| process.exit_status().is_none())
    }

    async fn describe(&self) -> Option<ReplicaStatus> {
        let process = self.running()?;
        let pid = process.pid();
        let count = read_metric(process, work_metric(self.service)).await;
        let (counted_by, before) = *self.baseline.lock();
        let done = count.saturating_sub(if counted_by == pid { before } else { 0 });
        let (calls, reconciles) = if is_stateless(self.service) { (done, 0) } else { (0, done) };
        Some(ReplicaStatus {
            name: self.name.clone(),
            pid,
            ready: process.admin_get("/readyz").await.is_ok(),
            reconciles,
            calls,
            streams: read_metric(process, STREAMS_METRIC).await,
        })
    }
}

#[expect(clippy::cast_possible_truncation, reason = "a counter holds a whole number")]
async fn read_metric(process: &Process, metric: &str) -> u64 {
    process.metric(metric, &[]).await.unwrap_or_default() as u64
}

impl Sandbox {
    /// Runs the first `count` replicas of a service, and stops the others with SIGTERM. On return every
    /// gateway knows of each that is ready. Calls for one service must not overlap.
    pub async fn scale(&self, service: HubService, count: usize) -> Result<Vec<ReplicaStatus>> {
        ensure!(
            service != HubService::Broker || self.brokers.is_some(),
            "this sandbox runs no broker; start one with `windrose dev up --work-driver broker`"
        );
        ensure!(count <= MAX_REPLICAS, "a service has at most {MAX_REPLICAS} replicas here, not {count}");
        let changes =
            self.slots_of(service).enumerate().filter(|(n, slot)| slot.running().is_some() != (*n < count));
        let changes: Vec<_> = changes.map(|(_, slot)| self.toggle(slot)).collect();
        if !changes.is_empty() {
            try_join_all(changes).await?;
            for backend in self.backends() {
                if service == backend || service == HubService::Gateway {
                    self.wait_for_gateway_discovery(backend).await?;
                }
            }
            for slot in self.slots_of(service) {
                if let Some(process) = slot.running() {
                    let baseline = (process.pid(), read_metric(process, work_metric(service)).await);
                    *slot.baseline.lock() = baseline;
                }
            }
        }
        Ok(self.replicas(service).await)
    }

    /// The [`gateway_backends`], and the source service if this sandbox has it.
    pub(super) fn backends(&self) -> impl Iterator<Item = HubService> {
        gateway_backends().chain(self.slots_of(HubService::Source).next().map(|slot| slot.service))
    }

    /// The replicas of a service that are running.
    pub async fn replicas(&self, service: HubService) -> Vec<ReplicaStatus> {
        join_all(self.slots_of(service).map(ReplicaSlot::describe)).await.into_iter().flatten().collect()
    }

    pub(super) fn slots_of(&self, service: HubService) -> impl Iterator<Item = &ReplicaSlot> {
        self.slots.iter().filter(move |slot| slot.service == service)
    }

    /// Stops a replica that runs, or starts one that does not.
    async fn toggle(&self, slot: &ReplicaSlot) -> Result<()> {
        match slot.process.get() {
            Some(process) if process.exit_status().is_none() => process.stop().await.map(drop),
            Some(process) => process.restart().await,
            None => {
                let process = self.prepare_replica(slot).await?.spawn()?;
                slot.process.get_or_init(|| process).ready().await
            }
        }
    }

    pub(super) async fn wait_for_gateway_discovery(&self, service: HubService) -> Result<()> {
        let count = self.slots_of(service).filter_map(ReplicaSlot::running).count();
        let labels = [("service", service.name()), ("health", "serving")];
        for gateway in self.slots_of(HubService::Gateway).filter_map(ReplicaSlot::running) {
            until(&format!("{} to find the replicas of {}", gateway.name(), service.name()), || async {
                let found = gateway.metric("windrose_gateway_replicas", &labels).await?;
                ensure!(found == count as f64, "the gateway has found {found} of {count} replicas");
                Ok(())
            })
            .await?;
        }
        Ok(())
    }
}
