//! Reconciles a ClusterManager.

mod admission;
mod cleanup;
mod conditions;
mod delivery;
mod secrets;

use std::time::Duration;

use anyhow::anyhow;
use k8s_openapi::api::core::v1::{ConfigMap, Service};
use kube::config::Kubeconfig;
use kube::{Client, Config, ResourceExt};
use windrose_api::HubService;
use windrose_api::object::namespace;
use windrose_api::operator::ClusterManager;
use windrose_certs::is_external_url;
use windrose_controller::{Key, Requeue};
use windrose_install::hub::{HubFacts, HubInstallation, KUBECONFIG_DIR};
use windrose_install::operator::InstallKind;
use windrose_takeover::OcmDeployment;

use crate::crds::LiveCrds;
use crate::hosted_kubeconfig::ensure_kubeconfig_secret;
use crate::installation::{InstallationState, ReconcileStage, StageError, StageResult};
use crate::kubeconfig::{KUBECONFIG, connect_remote};
use crate::ocm::{check_no_ocm_operator, observe_workloads};
use crate::operator::{Operator, check_kubernetes, read};
use crate::storage_migration::migrate;
use crate::target::{InstallTarget, InstallTargets};
use crate::{leftovers, spans};

/// In a hosted hub's namespace: an administrator's kubeconfig for that hub.
pub(crate) const EXTERNAL_SECRET: &str = "external-hub-kubeconfig";
const FINALIZER: &str = "operator.open-cluster-management.io/cluster-manager-cleanup";
const MIGRATION_REQUEUE: Duration = Duration::from_secs(5);

const PREPARE: ReconcileStage = ReconcileStage("prepare", "HubResourceApplyFailed");
const CERTIFICATES: ReconcileStage = ReconcileStage("certificates", "HubResourceApplyFailed");
const CRDS: ReconcileStage = ReconcileStage("crds", "CRDApplyFailed");
const SECRETS: ReconcileStage = ReconcileStage("secrets", "HubResourceApplyFailed");
const RBAC: ReconcileStage = ReconcileStage("rights", "HubResourceApplyFailed");
const TOKENS: ReconcileStage = ReconcileStage("tokens", "ServiceAccountSyncFailed");
const RUNTIME: ReconcileStage = ReconcileStage("runtime", "RuntimeResourceApplyFailed");
const ADMISSION: ReconcileStage = ReconcileStage("admission", "WebhookApplyFailed");
const PRUNE: ReconcileStage = ReconcileStage("prune", "HubResourceApplyFailed");

/// The state of one reconcile of a ClusterManager.
struct HubReconciler<'a> {
    operator: &'a Operator,
    hub: HubInstallation<'a>,
    installation: &'a mut InstallationState,
    targets: InstallTargets,
    /// The client configuration for a hosted hub's API server.
    remote_config: Option<Config>,
}

pub(crate) async fn reconcile(operator: &Operator, name: &str) -> anyhow::Result<Requeue> {
    let Some(manager) = read::<ClusterManager>(&operator.client, "", name).await? else {
        return Ok(Requeue::OnChange);
    };
    let mut installation =
        InstallationState::new(&operator.client, &manager, manager.status.clone(), PREPARE);
    if installation.is_deleted() && !installation.has_finalizer(FINALIZER) {
        return Ok(Requeue::OnChange);
    }
    let outcome = async {
        let owner = operator.owner(InstallKind::Hub, &manager.metadata);
        let targets =
            InstallTargets { local: InstallTarget::load(&operator.client, &owner).await?, remote: None };
        let hub = HubInstallation::new(name, &manager.spec);
        let mut reconciler =
            HubReconciler { operator, hub, installation: &mut installation, targets, remote_config: None };
        if reconciler.installation.is_deleted() {
            return reconciler.clean_up().await.map(|()| None);
        }
        let outcome = reconciler.install().await;
        reconciler.set_deployment_conditions();
        outcome
    };
    let outcome = spans::traced(&manager, manager.status.as_ref(), outcome).await;
    installation.finish(outcome).await
}

impl HubReconciler<'_> {
    /// Returns the delay until the next reconcile, if it should come before the periodic resync.
    async fn install(&mut self) -> StageResult<Option<Duration>> {
        let propagated = self.operator.propagated_config().await?;
        self.prepare().await?;
        let facts = HubFacts {
            environment: self.operator.environment(&propagated, self.hub.is_hosted()).await?,
            hub_url: published_url(&self.targets.served().client).await?,
            cluster_ips: self.targets.local.objects_of::<Service>().filter_map(cluster_ip).collect(),
            load_balancers: self.targets.local.objects_of::<Service>().filter_map(load_balancer).collect(),
        };

        self.installation.stage = CERTIFICATES;
        let ca = self.ensure_certificates(&facts).await?;

        self.installation.stage = CRDS;
        let target = self.targets.served();
        let converted = self.hub.crds(Some(&ca));
        let labels = target.owner.labels.clone();
        let mut crds = LiveCrds::read(&target.client, &converted).await?;
        let mut initial = if crds.use_a_webhook() { converted.clone() } else { self.hub.crds(None) };
        // Open Cluster Management's webhook keeps converting until Windrose's answers.
        initial.retain(|crd| !crds.has_foreign_webhook(&crd.name_any()));
        let mut changed = crds.install(target, &initial, &labels).await?;

        self.installation.stage = SECRETS;
        self.targets.local.apply(propagated.pull_secret_for(self.hub.namespace)).await?;
        self.copy_work_driver_secret().await?;

        self.installation.stage = RBAC;
        self.targets.served().apply(self.hub.rbac()).await?;

        self.installation.stage = TOKENS;
        self.ensure_kubeconfigs().await?;

        self.installation.stage = RUNTIME;
        let name = self.installation.meta.name.clone().unwrap_or_default();
        let hub_namespace = self.hub.namespace;
        let running = observe_workloads(&self.operator.client, [hub_namespace]).await?;
        let blocker = running.first_blocker(&OcmDeployment::hub_controllers(&name, hub_namespace));
        let mut runtime = self.hub.runtime(&facts);
        runtime.retain(|object| blocker.is_none() || object.name() == HubService::Webhook.object_name());
        self.targets.local.apply(runtime).await?;

        self.installation.stage = ADMISSION;
        self.enforce_admission(&ca).await?;
        changed |= crds.install(self.targets.served(), &converted, &labels).await?;
        if let Some(blocker) = blocker {
            return Err(StageError::AwaitingTakeover(blocker));
        }

        self.installation.stage = PRUNE;
        self.targets.prune().await?;
        if !self.hub.feature_gates.is_enabled("AddonManagement") {
            leftovers::remove_addon_finalizers(&self.targets.served().client).await?;
        }
        self.installation.mark_applied(&self.targets, "ClusterManagerApplied");

        let is_migrating = migrate(&self.targets.served().client, &crds, changed, self.installation).await?;
        Ok(is_migrating.then_some(MIGRATION_REQUEUE))
    }

    /// Claims the hub, and makes the namespace and the Services, whose addresses later stages need.
    async fn prepare(&mut self) -> StageResult {
        self.installation.add_finalizer(FINALIZER).await?;
        self.installation.report_ignored_settings(&self.hub.feature_gates, &self.hub.ignored_settings());
        if let Some(problem) = self.hub.validation_error() {
            return Err(anyhow!(problem).into());
        }
        self.connect().await?;
        check_kubernetes(&self.targets.served().client, InstallKind::Hub).await?;
        check_no_ocm_operator(&self.targets.served().client, InstallKind::Hub).await?;
        self.keep_previous_driver().await?;
        if self.hub.is_hosted() {
            // The Services come before the claim: clean-up connects to the hub only if it finds local objects.
            self.targets.local.apply(self.hub.services()).await?;
        }
        self.claim().await?;
        let hub_namespace = namespace(self.hub.namespace, &[]);
        self.targets
            .served()
            .apply([hub_namespace.clone()].into_iter().chain(self.hub.bootstrap_rbac()))
            .await?;
        // A hosted hub's local namespace belongs to the user, who created it for the kubeconfig.
        let hub_namespace = (!self.hub.is_hosted()).then_some(hub_namespace);
        self.targets.local.apply(hub_namespace.into_iter().chain(self.hub.services())).await.map(drop)
    }

    async fn connect(&mut self) -> anyhow::Result<()> {
        if self.hub.is_hosted() {
            let InstallTarget { client, owner, .. } = &self.targets.local;
            let (target, config) = connect_remote(client, self.hub.namespace, EXTERNAL_SECRET, owner).await?;
            self.targets.remote = Some(target);
            self.remote_config = Some(config);
        }
        Ok(())
    }

    /// A cluster can be only one hub, which belongs to the ClusterManager that owns the bootstrap ClusterRole.
    async fn claim(&mut self) -> StageResult {
        for role in
            self.hub.bootstrap_rbac().into_iter().filter(|object| object.resource.kind == "ClusterRole")
        {
            self.targets.served().claim::<ClusterManager>(&self.operator.client, role, "the hub").await?;
        }
        Ok(())
    }

    /// Gives each pod of a hosted hub, except the gateway, a kubeconfig for the hub's API server.
    async fn ensure_kubeconfigs(&mut self) -> StageResult {
        let Some(config) = &self.remote_config else { return Ok(()) };
        for component in
            self.hub.components().into_iter().filter(|&component| component != HubService::Gateway)
        {
            let [account, secret] = [component.object_name(), component.kubeconfig_secret()]
                .map(|name| Key::new(self.hub.namespace, name));
            ensure_kubeconfig_secret(&mut self.targets, config, &account, &secret, KUBECONFIG_DIR).await?;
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

/// The API server's URL, which kubeadm and similar tools publish for new nodes.
async fn published_url(hub: &Client) -> anyhow::Result<Option<String>> {
    let published = read::<ConfigMap>(hub, "kube-public", "cluster-info").await?;
    let config =
        published.and_then(|config_map| Kubeconfig::from_yaml(config_map.data?.get(KUBECONFIG)?).ok());
    Ok(config
        .and_then(|kubeconfig| kubeconfig.clusters.into_iter().next()?.cluster?.server)
        .filter(|url| is_external_url(url)))
}
