//! One pass over a ClusterManager.

mod admission;
mod cleanup;
mod delivery;
mod conditions;
mod secrets;

use std::time::Duration;

use anyhow::anyhow;
use k8s_openapi::api::core::v1::{ConfigMap, Service};
use kube::config::Kubeconfig;
use kube::{Client, Config, ResourceExt};
use windrose_api::object::namespace;
use windrose_api::operator::ClusterManager;
use windrose_controller::{Key, Next};
use windrose_install::hub::{Facts, Hub, KUBECONFIG_DIR, Part};
use windrose_install::operator::Side;
use windrose_takeover::Predecessor;

use crate::crds::Crds;
use crate::hosted_kubeconfig::delegate;
use crate::kubeconfig::{KUBECONFIG, open_remote};
use crate::storage_migration::migrate;
use crate::operator::{Operator, read};
use crate::ocm::{check_no_other_operator, workloads};
use crate::installation::{Halt, Record, Stage, Step};
use crate::target::{Site, Sites};
use crate::{leftovers, spans};

/// In a hosted hub's namespace: an administrator's kubeconfig for that hub.
pub(crate) const EXTERNAL_SECRET: &str = "external-hub-kubeconfig";
const FINALIZER: &str = "operator.open-cluster-management.io/cluster-manager-cleanup";
const WHILE_MIGRATING: Duration = Duration::from_secs(5);

const PREPARE: Stage = Stage("prepare", "HubResourceApplyFailed");
const CERTIFICATES: Stage = Stage("certificates", "HubResourceApplyFailed");
const CRDS: Stage = Stage("crds", "CRDApplyFailed");
const SECRETS: Stage = Stage("secrets", "HubResourceApplyFailed");
const RIGHTS: Stage = Stage("rights", "HubResourceApplyFailed");
const TOKENS: Stage = Stage("tokens", "ServiceAccountSyncFailed");
const RUNTIME: Stage = Stage("runtime", "RuntimeResourceApplyFailed");
const ADMISSION: Stage = Stage("admission", "WebhookApplyFailed");
const PRUNE: Stage = Stage("prune", "HubResourceApplyFailed");

struct Pass<'a> {
    operator: &'a Operator,
    hub: Hub<'a>,
    record: &'a mut Record,
    sites: Sites,
    /// How a hosted hub is reached.
    external: Option<Config>,
}

pub(crate) async fn reconcile(operator: &Operator, name: &str) -> anyhow::Result<Next> {
    let Some(manager) = read::<ClusterManager>(&operator.client, "", name).await? else {
        return Ok(Next::Idle);
    };
    let mut installation = Record::new(&operator.client, &manager, manager.status.clone(), PREPARE);
    if installation.is_deleted() && !installation.has_finalizer(FINALIZER) {
        return Ok(Next::Idle);
    }
    let outcome = async {
        let owner = operator.owner(Side::Hub, &manager.metadata);
        let targets = Sites { home: Site::open(&operator.client, &owner).await?, remote: None };
        let hub = Hub::new(name, &manager.spec);
        let mut reconciler = Pass { operator, hub, record: &mut installation, sites: targets, external: None };
        if reconciler.record.is_deleted() {
            return reconciler.clean_up().await.map(|()| None);
        }
        let outcome = reconciler.install().await;
        reconciler.report();
        outcome
    };
    let outcome = spans::traced(&manager, manager.status.as_ref(), outcome).await;
    installation.finish(outcome).await
}

impl Pass<'_> {
    /// Returns when the next pass is due, if that is soon.
    async fn install(&mut self) -> Step<Option<Duration>> {
        let propagated = self.operator.supplies().await?;
        self.prepare().await?;
        let facts = Facts {
            surroundings: self.operator.surroundings(&propagated, self.hub.is_hosted()).await,
            hub_url: published_url(&self.sites.served().client).await?,
            addresses: self.sites.home.all::<Service>().filter_map(cluster_ip).collect(),
            load_balancers: self.sites.home.all::<Service>().filter_map(load_balancer).collect(),
        };

        self.record.stage = CERTIFICATES;
        let ca = self.keep_certificates(&facts).await?;

        self.record.stage = CRDS;
        let target = self.sites.served();
        let converted = self.hub.crds(Some(&ca));
        let labels = target.owner.labels.clone();
        let mut crds = Crds::read(&target.client, &converted).await?;
        let mut initial = if crds.use_a_webhook() { converted.clone() } else { self.hub.crds(None) };
        // Our predecessor's webhook goes on converting until ours answers.
        initial.retain(|crd| !crds.is_converted_by_another(&crd.name_any()));
        let mut changed = crds.install(target, &initial, &labels).await?;

        self.record.stage = SECRETS;
        self.sites.home.apply(propagated.pull_secret_for(self.hub.namespace)).await?;
        self.copy_work_driver_secret().await?;

        self.record.stage = RIGHTS;
        self.sites.served().apply(self.hub.identities()).await?;

        self.record.stage = TOKENS;
        self.keep_tokens().await?;

        self.record.stage = RUNTIME;
        let name = self.record.meta.name.clone().unwrap_or_default();
        let hub_namespace = self.hub.namespace;
        let running = workloads(&self.operator.client, [hub_namespace]).await?;
        let blocker = running.in_the_way(&Predecessor::hub_controllers(&name, hub_namespace));
        let mut runtime = self.hub.runtime(&facts);
        runtime.retain(|object| blocker.is_none() || object.name() == Part::WEBHOOK.name());
        self.sites.home.apply(runtime).await?;

        self.record.stage = ADMISSION;
        self.enforce_admission(&ca).await?;
        changed |= crds.install(self.sites.served(), &converted, &labels).await?;
        if let Some(blocker) = blocker {
            return Err(Halt::Yields(blocker));
        }

        self.record.stage = PRUNE;
        self.sites.prune().await?;
        if !self.hub.gates.is_on("AddonManagement") {
            leftovers::remove_addon_finalizers(&self.sites.served().client).await?;
        }
        self.record.complete(&self.sites, "ClusterManagerApplied");

        let is_migrating = migrate(&self.sites.served().client, &crds, changed, self.record).await?;
        Ok(is_migrating.then_some(WHILE_MIGRATING))
    }

    /// Claims the hub, and makes the namespace and the Services, whose addresses later stages need.
    async fn prepare(&mut self) -> Step {
        self.record.hold(FINALIZER).await?;
        self.record.review(&self.hub.gates, &self.hub.ignored());
        if let Some(problem) = self.hub.fault() {
            return Err(anyhow!(problem).into());
        }
        self.connect().await?;
        check_no_other_operator(&self.sites.served().client, Side::Hub).await?;
        self.keep_driver().await?;
        if self.hub.is_hosted() {
            // The clean-up looks at the hub only if something of ours is here.
            self.sites.home.apply(self.hub.services()).await?;
        }
        self.claim().await?;
        let hub_namespace = namespace(self.hub.namespace, &[]);
        self.sites.served().apply([hub_namespace.clone()].into_iter().chain(self.hub.bootstrap())).await?;
        // A hosted hub's namespace is the user's, who made it for the kubeconfig.
        let hub_namespace = (!self.hub.is_hosted()).then_some(hub_namespace);
        self.sites.home.apply(hub_namespace.into_iter().chain(self.hub.services())).await.map(drop)
    }

    async fn connect(&mut self) -> anyhow::Result<()> {
        if self.hub.is_hosted() {
            let Site { client, owner, .. } = &self.sites.home;
            let (target, config) = open_remote(client, self.hub.namespace, EXTERNAL_SECRET, owner).await?;
            (self.sites.remote, self.external) = (Some(target), Some(config));
        }
        Ok(())
    }

    /// A cluster is one hub. It belongs to whichever ClusterManager has the bootstrap role.
    async fn claim(&mut self) -> Step {
        for role in self.hub.bootstrap().into_iter().filter(|object| object.resource.kind == "ClusterRole") {
            self.sites.served().claim::<ClusterManager>(&self.operator.client, role, "the hub").await?;
        }
        Ok(())
    }

    async fn keep_tokens(&mut self) -> Step {
        let Some(config) = &self.external else { return Ok(()) };
        for part in self.hub.parts().into_iter().filter(|&component| component != Part::Gateway) {
            let [account, secret] =
                [part.name(), part.kubeconfig_secret()].map(|name| Key::new(self.hub.namespace, name));
            delegate(&mut self.sites, config, &account, &secret, KUBECONFIG_DIR).await?;
        }
        Ok(())
    }
}

fn cluster_ip(service: Service) -> Option<(String, String)> {
    Some((service.name_any(), service.spec?.cluster_ip?))
}

fn load_balancer(service: Service) -> Option<(String, Vec<String>)> {
    let name = service.name_any();
    let addresses = service.status?.load_balancer?.ingress?;
    Some((name, addresses.into_iter().flat_map(|ingress| [ingress.hostname, ingress.ip]).flatten().collect()))
}

/// The address that kubeadm and its like publish for new nodes.
async fn published_url(hub: &Client) -> anyhow::Result<Option<String>> {
    let published = read::<ConfigMap>(hub, "kube-public", "cluster-info").await?;
    let config = published.and_then(|config_map| Kubeconfig::from_yaml(config_map.data?.get(KUBECONFIG)?).ok());
    Ok(config
        .and_then(|kubeconfig| kubeconfig.clusters.into_iter().next()?.cluster?.server)
        .filter(|url| url.starts_with("https://")))
}
