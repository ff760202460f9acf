//! One pass over a Klusterlet.

mod cleanup;
pub(crate) mod shared;
mod connection;
mod conditions;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::anyhow;
use k8s_openapi::api::core::v1::Secret;
use kube::Config;
use windrose_api::object::namespace;
use windrose_api::operator::{HUB_CONNECTION_DEGRADED, Klusterlet, KlusterletSpec};
use windrose_controller::{Key, Next};
use windrose_install::agent::{Agent, Facts, HUB_SECRET, KUBECONFIG_DIR, MANAGED_SECRET};
use windrose_install::operator::Side;
use windrose_takeover::Predecessor;

use crate::crds::Crds;
use crate::hosted_kubeconfig::delegate;
use crate::kubeconfig::{entry, open_remote};
use crate::operator::{Operator, Supplies, read};
use crate::ocm::{check_no_other_operator, workloads};
use crate::installation::{Halt, Record, Stage, Step};
use crate::target::{Site, Sites};
use crate::spans;

/// On the agent's namespace. Its value is the Klusterlet's name.
const NAMESPACE_LABEL: &str = "operator.open-cluster-management.io/klusterlet";
const FINALIZER: &str = "operator.open-cluster-management.io/klusterlet-cleanup";
/// Says that a hosted agent has something on its managed cluster.
const HOSTED_FINALIZER: &str = "operator.open-cluster-management.io/klusterlet-hosted-cleanup";
const WHILE_DISCONNECTED: Duration = Duration::from_secs(20);

const PREPARE: Stage = Stage("prepare", "KlusterletApplyFailed");
const CRDS: Stage = Stage("crds", "CRDApplyFailed");
const MANAGED_RIGHTS: Stage = Stage("managed-rights", "ManagedClusterResourceApplyFailed");
const MANAGEMENT_RIGHTS: Stage = Stage("management-rights", "ManagementClusterResourceApplyFailed");
const TOKENS: Stage = Stage("tokens", "KlusterletApplyFailed");
const RUNTIME: Stage = Stage("runtime", "KlusterletApplyFailed");
const PRUNE: Stage = Stage("prune", "KlusterletApplyFailed");

struct Pass<'a> {
    operator: &'a Operator,
    name: &'a str,
    spec: &'a KlusterletSpec,
    agent: Agent<'a>,
    record: &'a mut Record,
    sites: Sites,
    /// How a hosted agent's cluster is reached.
    external: Option<Config>,
}

pub(crate) async fn reconcile(operator: &Operator, name: &str) -> anyhow::Result<Next> {
    let Some(klusterlet) = read::<Klusterlet>(&operator.client, "", name).await? else {
        return Ok(Next::Idle);
    };
    let mut installation = Record::new(&operator.client, &klusterlet, klusterlet.status.clone(), PREPARE);
    if installation.is_deleted() && !installation.has_finalizer(FINALIZER) {
        return Ok(Next::Idle);
    }
    let outcome = async {
        let owner = operator.owner(Side::Agent, &klusterlet.metadata);
        let targets = Sites { home: Site::open(&operator.client, &owner).await?, remote: None };
        let spec = &klusterlet.spec;
        let agent = Agent::new(name, &klusterlet.spec);
        let mut reconciler = Pass { operator, name, spec, agent, record: &mut installation, sites: targets, external: None };
        if reconciler.record.is_deleted() {
            return reconciler.clean_up().await.map(|()| None);
        }
        let credentials = read::<Secret>(&operator.client, reconciler.agent.namespace(), HUB_SECRET).await?;
        let outcome = reconciler.install(credentials.as_ref()).await;
        reconciler.report();
        reconciler.check_connection(credentials.as_ref()).await?;
        let is_disconnected = reconciler.record.status.conditions.is_true(HUB_CONNECTION_DEGRADED);
        outcome.map(|()| is_disconnected.then_some(WHILE_DISCONNECTED))
    };
    let outcome = spans::traced(&klusterlet, klusterlet.status.as_ref(), outcome).await;
    installation.finish(outcome).await
}

impl Pass<'_> {
    async fn install(&mut self, credentials: Option<&Secret>) -> Step {
        let propagated = self.operator.supplies().await?;
        self.prepare(&propagated).await?;

        // Several Klusterlets may share the CRDs, so those carry no label of this one.
        self.record.stage = CRDS;
        let target = self.sites.served();
        let crds = self.agent.crds();
        Crds::read(&target.client, &crds).await?.install(target, &crds, &BTreeMap::new()).await?;

        self.record.stage = MANAGED_RIGHTS;
        target.apply(self.agent.managed_rights()).await?;

        self.record.stage = MANAGEMENT_RIGHTS;
        self.sites.home.apply(self.agent.management_rights()).await?;

        self.record.stage = TOKENS;
        self.keep_tokens().await?;

        self.record.stage = RUNTIME;
        let running = workloads(&self.operator.client, [self.agent.namespace()]).await?;
        if let Some(blocker) = running.in_the_way(&Predecessor::agents(self.name, self.agent.namespace()))
        {
            return Err(Halt::Yields(blocker));
        }
        let facts = Facts {
            surroundings: self.operator.surroundings(&propagated, self.agent.is_hosted()).await,
            agent_id: self.record.meta.uid.clone().unwrap_or_default(),
            joined_as: credentials
                .filter(|secret| entry(secret, self.agent.connection_entry()).is_some())
                .and_then(|secret| self.cluster_name(secret)),
        };
        // The two forms hold different Leases, so the old one is told to stop before the new one starts.
        let runtime = self.agent.runtime(&facts);
        let is_desired = |namespace: &str, name: &str| {
            runtime.iter().any(|object| (object.namespace(), object.name()) == (namespace, name))
        };
        self.sites
            .home
            .remove(|id| id.resource == "deployments" && !is_desired(&id.namespace, &id.name))
            .await?;
        self.sites.home.apply(runtime).await?;

        self.record.stage = PRUNE;
        self.sites.prune().await?;
        self.record.complete(&self.sites, "KlusterletApplied");
        Ok(())
    }

    /// Reaches the managed cluster, and makes the namespaces.
    async fn prepare(&mut self, propagated: &Supplies) -> Step {
        self.record.hold(FINALIZER).await?;
        self.record.review(&self.agent.gates, &self.agent.ignored());
        if let Some(problem) = self.agent.fault() {
            return Err(anyhow!(problem).into());
        }
        check_no_other_operator(&self.operator.client, Side::Agent).await?;
        if self.agent.is_hosted() {
            let connected = self.connect().await;
            match &connected {
                Ok(()) => {
                    self.record.say(
                        "ReadyToApply",
                        true,
                        "KlusterletPrepared",
                        "The managed cluster answers",
                    );
                }
                Err(error) => {
                    self.record.say("ReadyToApply", false, "KlusterletPrepareFailed", format!("{error:#}"));
                }
            }
            connected?;
            self.record.hold(HOSTED_FINALIZER).await?;
        } else {
            self.record.unsay("ReadyToApply");
        }
        let target = self.sites.served();
        let managed = self.agent.managed_namespace();
        let own = self.agent.namespace();
        let claim = namespace(managed, &[(NAMESPACE_LABEL, self.name)]);
        let description = format!("the namespace {managed}");
        let is_new = target.claim::<Klusterlet>(&self.operator.client, claim, &description).await?;
        self.sites.home.apply(propagated.pull_secret_for(own)).await?;
        self.supply_addons(propagated, is_new).await
    }

    async fn connect(&mut self) -> anyhow::Result<()> {
        let Site { client, owner, .. } = &self.sites.home;
        let (target, config) = open_remote(client, self.agent.namespace(), MANAGED_SECRET, owner).await?;
        (self.sites.remote, self.external) = (Some(target), Some(config));
        Ok(())
    }

    async fn keep_tokens(&mut self) -> Step {
        let Some(config) = &self.external else { return Ok(()) };
        for &component in self.agent.halves() {
            let account = Key::new(self.agent.managed_namespace(), self.agent.account(component));
            let secret = Key::new(self.agent.namespace(), component.kubeconfig_secret());
            delegate(&mut self.sites, config, &account, &secret, KUBECONFIG_DIR).await?;
        }
        Ok(())
    }

    fn cluster_name(&self, credentials: &Secret) -> Option<String> {
        let stored = || entry(credentials, "cluster-name").map(|name| String::from_utf8_lossy(name).into_owned());
        self.spec.cluster_name.clone().or_else(stored)
    }
}
