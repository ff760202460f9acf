//! Reconciles a Klusterlet.

mod broker;
mod candidate;
mod cleanup;
mod conditions;
mod connection;
pub(crate) mod shared;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::anyhow;
use k8s_openapi::api::core::v1::Secret;
use kube::Config;
use windrose_api::object::namespace;
use windrose_api::operator::{HUB_CONNECTION_DEGRADED, Klusterlet, KlusterletSpec};
use windrose_controller::{ErrorExt, Key, Requeue};
use windrose_install::agent::{AgentFacts, AgentInstallation, HUB_SECRET, KUBECONFIG_DIR, MANAGED_SECRET};
use windrose_install::operator::InstallKind;
use windrose_takeover::OcmDeployment;

use crate::crds::LiveCrds;
use crate::hosted_kubeconfig::ensure_kubeconfig_secret;
use crate::installation::{InstallationState, ReconcileStage, StageError, StageResult};
use crate::kubeconfig::{connect_remote, secret_value};
use crate::ocm::{check_no_ocm_operator, observe_workloads};
use crate::operator::{Operator, PropagatedConfig, read};
use crate::spans;
use crate::target::{InstallTarget, InstallTargets};

/// On the agent's namespace. Its value is the Klusterlet's name.
const NAMESPACE_LABEL: &str = "operator.open-cluster-management.io/klusterlet";
const FINALIZER: &str = "operator.open-cluster-management.io/klusterlet-cleanup";
/// Present once a hosted agent may have objects on its managed cluster.
const HOSTED_FINALIZER: &str = "operator.open-cluster-management.io/klusterlet-hosted-cleanup";
const DISCONNECTED_REQUEUE: Duration = Duration::from_secs(20);

const PREPARE: ReconcileStage = ReconcileStage("prepare", "KlusterletApplyFailed");
const CRDS: ReconcileStage = ReconcileStage("crds", "CRDApplyFailed");
const MANAGED_RBAC: ReconcileStage = ReconcileStage("managed-rights", "ManagedClusterResourceApplyFailed");
const MANAGEMENT_RBAC: ReconcileStage =
    ReconcileStage("management-rights", "ManagementClusterResourceApplyFailed");
const TOKENS: ReconcileStage = ReconcileStage("tokens", "KlusterletApplyFailed");
const RUNTIME: ReconcileStage = ReconcileStage("runtime", "KlusterletApplyFailed");
const PRUNE: ReconcileStage = ReconcileStage("prune", "KlusterletApplyFailed");

/// The state of one reconcile of a Klusterlet.
struct AgentReconciler<'a> {
    operator: &'a Operator,
    name: &'a str,
    spec: &'a KlusterletSpec,
    agent: AgentInstallation<'a>,
    installation: &'a mut InstallationState,
    targets: InstallTargets,
    /// The client configuration for a hosted agent's managed cluster.
    remote_config: Option<Config>,
}

pub(crate) async fn reconcile(operator: &Operator, name: &str) -> anyhow::Result<Requeue> {
    let Some(klusterlet) = read::<Klusterlet>(&operator.client, "", name).await? else {
        return Ok(Requeue::OnChange);
    };
    let mut installation =
        InstallationState::new(&operator.client, &klusterlet, klusterlet.status.clone(), PREPARE);
    if installation.is_deleted() && !installation.has_finalizer(FINALIZER) {
        return Ok(Requeue::OnChange);
    }
    let outcome = async {
        let owner = operator.owner(InstallKind::Agent, &klusterlet.metadata);
        let targets =
            InstallTargets { local: InstallTarget::load(&operator.client, &owner).await?, remote: None };
        let spec = &klusterlet.spec;
        let agent = AgentInstallation::new(name, &klusterlet.spec);
        let mut reconciler = AgentReconciler {
            operator,
            name,
            spec,
            agent,
            installation: &mut installation,
            targets,
            remote_config: None,
        };
        if reconciler.installation.is_deleted() {
            return reconciler.clean_up().await.map(|()| None);
        }
        let credentials = read::<Secret>(&operator.client, reconciler.agent.namespace(), HUB_SECRET).await?;
        let outcome = reconciler.install(credentials.as_ref()).await;
        reconciler.set_deployment_conditions();
        reconciler.check_candidate(credentials.as_ref()).await?;
        reconciler.check_connection(credentials.as_ref()).await?;
        let is_disconnected = reconciler.installation.status.conditions.is_true(HUB_CONNECTION_DEGRADED);
        outcome.map(|()| is_disconnected.then_some(DISCONNECTED_REQUEUE))
    };
    let outcome = spans::traced(&klusterlet, klusterlet.status.as_ref(), outcome).await;
    installation.finish(outcome).await
}

impl AgentReconciler<'_> {
    async fn install(&mut self, credentials: Option<&Secret>) -> StageResult {
        let propagated = self.operator.propagated_config().await?;
        self.prepare(&propagated).await?;

        // Several Klusterlets may share the CRDs, so the CRDs get no owner labels.
        self.installation.stage = CRDS;
        let target = self.targets.served();
        let crds = self.agent.crds();
        LiveCrds::read(&target.client, &crds).await?.install(target, &crds, &BTreeMap::new()).await?;

        self.installation.stage = MANAGED_RBAC;
        target.apply(self.agent.managed_cluster_rbac()).await?;

        self.installation.stage = MANAGEMENT_RBAC;
        self.targets.local.apply(self.agent.management_cluster_rbac()).await?;

        self.installation.stage = TOKENS;
        self.ensure_kubeconfigs().await?;

        self.installation.stage = RUNTIME;
        let running = observe_workloads(&self.operator.client, [self.agent.namespace()]).await?;
        if let Some(blocker) =
            running.first_blocker(&OcmDeployment::agents(self.name, self.agent.namespace()))
        {
            return Err(StageError::AwaitingTakeover(blocker));
        }
        let facts = AgentFacts {
            environment: self.operator.environment(&propagated, self.agent.is_hosted()).await?,
            agent_id: self.installation.meta.uid.clone().unwrap_or_default(),
            joined_cluster_name: credentials
                .filter(|secret| secret_value(secret, self.agent.connection_key()).is_some())
                .and_then(|secret| self.cluster_name(secret)),
        };
        // A singleton and separate agents use different Leases, so after a change of mode the old Deployments are
        // deleted before the new ones start.
        let runtime = self.agent.runtime(&facts);
        let is_desired = |namespace: &str, name: &str| {
            runtime.iter().any(|object| (object.namespace(), object.name()) == (namespace, name))
        };
        self.targets
            .local
            .remove(|id| id.resource == "deployments" && !is_desired(&id.namespace, &id.name))
            .await?;
        self.targets.local.apply(runtime).await?;

        self.installation.stage = PRUNE;
        self.targets.prune().await?;
        self.installation.mark_applied(&self.targets, "KlusterletApplied");
        Ok(())
    }

    /// Connects to the managed cluster, and creates the namespaces.
    async fn prepare(&mut self, propagated: &PropagatedConfig) -> StageResult {
        self.installation.add_finalizer(FINALIZER).await?;
        self.installation.report_ignored_settings(&self.agent.feature_gates, &self.agent.ignored_settings());
        if let Some(problem) = self.agent.validation_error() {
            return Err(anyhow!(problem).into());
        }
        check_no_ocm_operator(&self.operator.client, InstallKind::Agent).await?;
        if self.agent.is_hosted() {
            let connected = self.connect().await;
            match &connected {
                Ok(()) => {
                    self.installation.set_condition(
                        "ReadyToApply",
                        true,
                        "KlusterletPrepared",
                        "The managed cluster answers",
                    );
                }
                Err(error) => {
                    self.installation.set_condition(
                        "ReadyToApply",
                        false,
                        "KlusterletPrepareFailed",
                        error.one_line(),
                    );
                }
            }
            connected?;
            self.installation.add_finalizer(HOSTED_FINALIZER).await?;
        } else {
            self.installation.remove_condition("ReadyToApply");
        }
        let target = self.targets.served();
        let managed = self.agent.managed_namespace();
        let own = self.agent.namespace();
        let claim = namespace(managed, &[(NAMESPACE_LABEL, self.name)]);
        let description = format!("the namespace {managed}");
        let is_new = target.claim::<Klusterlet>(&self.operator.client, claim, &description).await?;
        self.targets.local.apply(propagated.pull_secret_for(own)).await?;
        self.propagate_to_addon_namespaces(propagated, is_new).await
    }

    async fn connect(&mut self) -> anyhow::Result<()> {
        let InstallTarget { client, owner, .. } = &self.targets.local;
        let (target, config) = connect_remote(client, self.agent.namespace(), MANAGED_SECRET, owner).await?;
        self.targets.remote = Some(target);
        self.remote_config = Some(config);
        Ok(())
    }

    /// Gives each pod of a hosted agent a kubeconfig for the managed cluster.
    async fn ensure_kubeconfigs(&mut self) -> StageResult {
        let Some(config) = &self.remote_config else { return Ok(()) };
        for &component in self.agent.components() {
            let account = Key::new(self.agent.managed_namespace(), self.agent.service_account(component));
            let secret = Key::new(self.agent.namespace(), component.kubeconfig_secret());
            ensure_kubeconfig_secret(&mut self.targets, config, &account, &secret, KUBECONFIG_DIR).await?;
        }
        Ok(())
    }

    fn cluster_name(&self, credentials: &Secret) -> Option<String> {
        let stored = || {
            secret_value(credentials, "cluster-name").map(|name| String::from_utf8_lossy(name).into_owned())
        };
        self.spec.cluster_name.clone().or_else(stored)
    }
}
