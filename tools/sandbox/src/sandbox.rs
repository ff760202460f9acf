//! A hub, its clusters, Jaeger and every component of Windrose, each in its own process.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Result, bail, ensure};
use futures::future::try_join_all;
use parking_lot::Mutex;
use windrose_api::work::WorkDriver;
use windrose_api::{HubService, crds};
use windrose_rbac::ServiceIdentity;

use crate::credentials::write_private;
use crate::{
    ControlPlane, Controllers, Credentials, Jaeger, Process, ProcessGroup, ProcessSpec, ServingCertificate,
    TcpProxy, Tool,
};

mod brokers;
mod control;
mod env_file;
mod fleet;
mod joining;
mod process_specs;
mod replicas;
mod upgrade;

pub use brokers::{Brokers, WORK_DRIVERS};
use control::ControlServer;
pub use control::scale;
pub use env_file::shell_word;
use replicas::ReplicaSlot;
pub use replicas::{MAX_REPLICAS, ReplicaStatus, gateway_backends, is_stateless};

/// Each cluster costs about 400 MiB and several seconds of processor time to start.
pub const MAX_CLUSTERS: usize = 20;
/// Where the accounts of Windrose's own components live, on the hub and on each cluster.
pub const SYSTEM_NAMESPACE: &str = "windrose-system";

/// The settings for [`Sandbox::start`].
#[derive(Clone, Debug)]
pub struct Options {
    /// The `windrose` binary, as an absolute path.
    pub binary: PathBuf,
    /// How many managed clusters, named from `cluster1` on.
    pub clusters: usize,
    /// The folder for kubeconfigs, `env` and logs. With `None`, they are deleted when the sandbox stops.
    pub dir: Option<PathBuf>,
    /// The longest life of a certificate that the hub signs.
    pub certificate_seconds: u32,
    /// Whether the services and the agents reach the hub through proxies, which [`Sandbox::proxy`] returns.
    pub proxies: bool,
    /// The work driver of `fanout`, until [`Sandbox::set_work_driver`]. Any but `Kube` implies `broker`.
    pub work_driver: WorkDriver,
    /// Whether the broker runs. The agents then join through it, and never reach the hub's API.
    pub broker: bool,
    /// Whether the source service runs. It may fetch from 127.0.0.1, beside the public internet.
    pub source: bool,
    /// The paths of the webhooks that `binary` is too old to serve. They are configured by [`Sandbox::upgrade_hub`].
    pub unserved_webhooks: &'static [&'static str],
}

impl Options {
    /// Three clusters, no folder, no proxies, no broker, no source service, and certificates for a year.
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self {
            binary: binary.into(),
            clusters: 3,
            dir: None,
            certificate_seconds: 365 * 24 * 60 * 60,
            proxies: false,
            work_driver: WorkDriver::Kube,
            broker: false,
            source: false,
            unserved_webhooks: &[],
        }
    }
}

/// A step of the startup that has finished. Steps run concurrently, so their order varies.
#[derive(Clone, Copy, Debug)]
pub enum StartupStep<'a> {
    /// Every program is installed. Until then a download may be drawing its own progress bar.
    Tools,
    Jaeger,
    ControlPlane(&'a str),
    /// The gateway, a service or an agent.
    Process(&'a str),
}

impl fmt::Display for StartupStep<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tools => write!(f, "found etcd, Kubernetes and Jaeger"),
            Self::Jaeger => write!(f, "Jaeger is ready"),
            Self::ControlPlane(name) => write!(f, "the control plane of {name} is ready"),
            Self::Process(name) => write!(f, "{name} is ready"),
        }
    }
}

/// A running fleet. Dropping it ends every process and waits until they are gone.
pub struct Sandbox {
    agents: Vec<Process>,
    slots: Vec<ReplicaSlot>,
    agents_proxy: Option<TcpProxy>,
    brokers: Option<Brokers>,
    work_driver: Mutex<WorkDriver>,
    control: Option<ControlServer>,
    binary: PathBuf,
    /// Like Services, `gateway` and `webhook` lead to any replica that runs.
    gateway: TcpProxy,
    webhook: TcpProxy,
    /// The serving certificate of the gateway and of every service.
    tls: ServingCertificate,
    ca_file: PathBuf,
    user: Credentials,
    clusters: Vec<ControlPlane>,
    hub: ControlPlane,
    jaeger: Jaeger,
    group: ProcessGroup,
}

impl Sandbox {
    /// Starts everything and waits until it is ready. If this fails or is dropped, no process remains.
    pub async fn start(options: &Options, report: impl Fn(StartupStep<'_>) + Sync) -> Result<Self> {
        let clusters = options.clusters;
        ensure!(clusters <= MAX_CLUSTERS, "a sandbox has at most {MAX_CLUSTERS} clusters, not {clusters}");
        let driver = options.work_driver;
        ensure!(WORK_DRIVERS.contains(&driver), "a sandbox cannot run the work driver {}", driver.name());
        let group = ProcessGroup::with_home(options.dir.as_deref())?;
        let start = async {
            Self::find_tools().await?;
            if options.work_driver == WorkDriver::Mqtt {
                Tool::Mosquitto.find().await?;
            }
            if options.source {
                Tool::Kustomize.find().await?;
                Tool::Helm.find().await?;
            }
            report(StartupStep::Tools);
            let mut sandbox = Self::start_infrastructure(&group, options, &report).await?;
            sandbox.start_windrose(options, &report).await?;
            write_private(&group.home().file("env")?, env_file::render(&sandbox.env()))?;
            sandbox.control = options.dir.as_ref().map(|_| ControlServer::open(&group)).transpose()?;
            Ok(sandbox)
        };
        tokio::select! {
            started = Box::pin(start) => started,
            () = group.home().stop_requested() => bail!("the sandbox was told to stop while it was starting"),
        }
    }

    /// Finds or installs the programs that a sandbox runs. [`Self::start`] does this too.
    pub async fn find_tools() -> Result<()> {
        try_join_all([Tool::Etcd, Tool::ApiServer, Tool::Kubectl, Tool::Jaeger].map(Tool::find)).await?;
        Ok(())
    }

    async fn start_infrastructure(
        group: &ProcessGroup,
        options: &Options,
        report: &(impl Fn(StartupStep<'_>) + Sync),
    ) -> Result<Self> {
        let names: Vec<_> = (1..=options.clusters).map(fleet::cluster_name).collect();
        let hub_crds = crds::hub();
        let agent_crds = crds::agent();
        let hub = async {
            let controllers = Controllers::Hub { certificate_seconds: options.certificate_seconds };
            let hub = ControlPlane::start(group, "hub", &hub_crds, controllers).await?;
            hub.apply(fleet::objects()).await?;
            hub.install_identity(&ServiceIdentity::of_bootstrap(SYSTEM_NAMESPACE)).await?;
            hub.install_identity(&ServiceIdentity::of_clusteradm()).await?;
            report(StartupStep::ControlPlane("hub"));
            Ok(hub)
        };
        let clusters = try_join_all(names.iter().map(|name| async {
            let cluster =
                ControlPlane::start(group, name, &agent_crds, Controllers::WorkloadsWithoutWebhooks).await?;
            report(StartupStep::ControlPlane(name));
            anyhow::Ok(cluster)
        }));
        let jaeger = async { Jaeger::start(group).await.inspect(|_| report(StartupStep::Jaeger)) };
        let (hub, clusters, jaeger) = tokio::try_join!(hub, clusters, jaeger)?;

        let has_broker = options.broker || options.work_driver != WorkDriver::Kube;
        let services = HubService::ALL.into_iter().filter(|service| match service {
            HubService::Broker => has_broker,
            HubService::Source => options.source,
            _ => true,
        });
        let slots = ReplicaSlot::all(group, &hub, services.collect(), options.proxies).await?;
        let addresses = |service: HubService| {
            slots.iter().filter(|slot| slot.service == service).map(|slot| slot.address).collect()
        };
        let brokers = if has_broker {
            Some(Brokers::start(group, addresses(HubService::Broker), options.work_driver).await?)
        } else {
            None
        };
        Ok(Self {
            agents: Vec::new(),
            gateway: TcpProxy::across(group, addresses(HubService::Gateway))?,
            webhook: TcpProxy::across(group, addresses(HubService::Webhook))?,
            slots,
            brokers,
            work_driver: Mutex::new(options.work_driver),
            agents_proxy: options.proxies.then(|| TcpProxy::to(group, hub.address())).transpose()?,
            control: None,
            binary: options.binary.clone(),
            tls: group.issue_certificate("windrose")?,
            ca_file: group.home().file("ca.crt")?,
            user: hub.service_account(SYSTEM_NAMESPACE, fleet::USER).await?,
            clusters,
            hub,
            jaeger,
            group: group.clone(),
        })
    }

    async fn start_windrose(
        &mut self,
        options: &Options,
        report: &(impl Fn(StartupStep<'_>) + Sync),
    ) -> Result<()> {
        let announce = |process: &Process| report(StartupStep::Process(process.name()));
        write_private(&self.ca_file, fs::read(&self.tls.ca_file)?)?;
        let services = HubService::ALL.into_iter().filter(|&service| service != HubService::Operator);
        try_join_all(services.filter_map(|service| self.slots_of(service).next()).map(async |slot| {
            let process = self.prepare_replica(slot).await?.start().await?;
            announce(slot.process.get_or_init(|| process));
            anyhow::Ok(())
        }))
        .await?;

        self.enforce_admission(options.unserved_webhooks).await?;
        let agents = (1..)
            .zip(&self.clusters)
            .map(async |(number, cluster)| self.join(number, cluster).await.inspect(announce));
        self.agents = try_join_all(agents).await?;
        Ok(())
    }

    /// The folder with the kubeconfigs, `env` and `logs`, as an absolute path.
    pub fn dir(&self) -> &Path {
        self.group.home().dir()
    }

    /// The variables that the `env` file exports.
    pub fn env(&self) -> [(&'static str, String); 4] {
        [
            ("WINDROSE_SERVER", self.gateway_address().to_string()),
            ("WINDROSE_CA", self.ca_file.to_string_lossy().into_owned()),
            ("WINDROSE_TOKEN", self.token().to_owned()),
            ("JAEGER_URL", self.jaeger.url()),
        ]
    }

    /// Where the gateway's replicas serve gRPC over TLS.
    pub fn gateway_address(&self) -> SocketAddr {
        self.gateway.address()
    }

    /// The PEM file of the CA that signed the gateway's certificate.
    pub fn ca_file(&self) -> &Path {
        &self.ca_file
    }

    /// A token that may do everything with the hub's cluster and work resources, and nothing else.
    pub fn token(&self) -> &str {
        self.user.token()
    }

    /// Where the first replica of a service listens. All but the broker have the certificate of [`Self::ca_file`] there.
    pub fn service_address(&self, service: HubService) -> Option<SocketAddr> {
        self.slots_of(service).next().map(|slot| slot.address)
    }

    /// A replica such as `gateway` or `fanout-2`, or an agent such as `cluster1-agent`.
    pub fn process(&self, name: &str) -> Option<&Process> {
        self.processes().find(|process| process.name() == name)
    }

    /// Every process of Windrose that the sandbox has started, whether it still runs or not.
    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.slots.iter().filter_map(|slot| slot.process.get()).chain(&self.agents)
    }

    /// The agents of [`Self::clusters`], in the same order.
    pub fn agents(&self) -> &[Process] {
        &self.agents
    }

    /// The proxy between a replica and the hub, or the one that all `agents` share. See [`Options::proxies`].
    pub fn proxy(&self, name: &str) -> Option<&TcpProxy> {
        match name {
            "agents" => self.brokers().map(Brokers::load_balancer).or(self.agents_proxy.as_ref()),
            _ => self.slots.iter().find(|slot| slot.name == name)?.proxy.as_ref(),
        }
    }

    pub fn hub(&self) -> &ControlPlane {
        &self.hub
    }

    /// The managed clusters, `cluster1` first.
    pub fn clusters(&self) -> &[ControlPlane] {
        &self.clusters
    }

    pub fn jaeger(&self) -> &Jaeger {
        &self.jaeger
    }

    /// For starting more processes beside the sandbox's own.
    pub fn process_group(&self) -> &ProcessGroup {
        &self.group
    }

    /// Returns when [`down`](crate::down) asks for this sandbox to stop. The owner then drops it.
    ///
    /// Until then it carries out what [`scale`] asks for.
    pub async fn stop_requested(&self) {
        let serve_control = async {
            if let Some(control) = &self.control
                && let Err(error) = control.serve(self).await
            {
                tracing::error!("the sandbox can no longer be scaled: {error:#}");
            }
            std::future::pending::<()>().await;
        };
        tokio::select! {
            () = self.group.home().stop_requested() => {}
            () = serve_control => {}
        }
    }
}

fn with_tls(spec: ProcessSpec, tls: &ServingCertificate) -> ProcessSpec {
    spec.flag("--tls-cert-file", &tls.cert_file).flag("--tls-private-key-file", &tls.key_file)
}
