//! Which steps of a takeover are left, in their order.

use std::collections::BTreeSet;
use std::fmt;

use k8s_openapi::api::apps::v1::Deployment;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use windrose_api::condition::Condition;
use windrose_api::operator::{
    APPLIED, AVAILABLE, ClusterManager, HUB_CONNECTION_DEGRADED, InstallationStatus, Klusterlet,
};
use windrose_install::agent::Agent;
use windrose_install::hub;
use windrose_install::hub::Hub;
use windrose_install::operator::Side;

use super::{
    AWAITING_TAKEOVER, INSTALLED, MUTATING_WEBHOOKS, Predecessor, VALIDATING_WEBHOOKS, Workloads, preflight,
    replicas,
};

const UNREPORTED: &str = "Waiting for Windrose's operator to report";

#[derive(Clone, Debug)]
pub enum Installations {
    Hubs(Vec<ClusterManager>),
    Agents(Vec<Klusterlet>),
}

impl Installations {
    pub fn side(&self) -> Side {
        match self {
            Self::Hubs(_) => Side::Hub,
            Self::Agents(_) => Side::Agent,
        }
    }

    /// The settings that will have no effect.
    pub fn ignored(&self) -> Vec<String> {
        match self {
            Self::Hubs(all) => {
                all.iter().flat_map(|manager| Hub::new(&manager.name_any(), &manager.spec).ignored()).collect()
            }
            Self::Agents(all) => {
                all.iter().flat_map(|klusterlet| Agent::new(&klusterlet.name_any(), &klusterlet.spec).ignored()).collect()
            }
        }
    }

    /// Those whose [`Workloads`] a plan depends on.
    pub fn namespaces(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::from([self.side().name(), self.side().other_operator().0.to_owned()]);
        match self {
            Self::Hubs(_) => names.extend([hub::NAMESPACE.to_owned()]),
            Self::Agents(all) => names.extend(all.iter().map(agent_namespace)),
        }
        names
    }
}

/// What a cluster has now.
#[derive(Clone, Debug)]
pub struct Survey {
    pub installations: Installations,
    pub workloads: Workloads,
    /// The names of its webhook configurations.
    pub webhooks: BTreeSet<String>,
    pub has_replica_sets: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub title: &'static str,
    /// In their order. A step that has none is the operator's to do.
    pub actions: Vec<Action>,
    /// What shows that it is not done.
    pub pending: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Scales it to 0, from where the way back scales it up again.
    Stop {
        deployment: Predecessor,
        replicas: i32,
    },
    /// Ours takes its name, and so only the uid tells them apart.
    Delete {
        deployment: Predecessor,
        uid: String,
    },
    DeleteMutatingWebhooks(&'static str),
    DeleteValidatingWebhooks(&'static str),
    ApplyOperator(Side),
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stop { deployment: Predecessor { namespace, name, .. }, replicas } => {
                write!(f, "scale the Deployment {namespace}/{name} from {replicas} to 0")
            }
            Self::Delete { deployment: Predecessor { namespace, name, .. }, .. } => {
                write!(f, "delete the Deployment {namespace}/{name}")
            }
            Self::DeleteMutatingWebhooks(name) => write!(f, "delete the MutatingWebhookConfiguration {name}"),
            Self::DeleteValidatingWebhooks(name) => {
                write!(f, "delete the ValidatingWebhookConfiguration {name}")
            }
            Self::ApplyOperator(install_kind) => {
                write!(
                    f,
                    "apply the operator {}, with its rights and the CRD {}",
                    install_kind.name(),
                    install_kind.crd().name_any()
                )
            }
        }
    }
}

/// Only the first step may be taken before the next survey. `image` is the one that the user has named.
/// The error says why the takeover is refused.
pub fn plan(snapshot: &Survey, image: Option<&str>) -> Result<Vec<Step>, String> {
    let install_kind = snapshot.installations.side();
    let workloads = &snapshot.workloads;
    let rest = match &snapshot.installations {
        Installations::Hubs(all) => match &all[..] {
            [manager] => of_hub(manager, snapshot)?,
            all => return Err(format!("a hub has one ClusterManager, and this cluster has {}", all.len())),
        },
        Installations::Agents(all) if all.is_empty() => {
            return Err("this cluster has no Klusterlet".to_owned());
        }
        Installations::Agents(all) => of_agents(all, workloads)?,
    };
    let (namespace, name) = install_kind.other_operator();
    let our_operator = workloads.deployment(&install_kind.name(), &install_kind.name());
    let ocm_operator = Predecessor::new(namespace, name);
    if workloads.of(&ocm_operator).is_none() && our_operator.is_none() {
        return Err(format!(
            "Open Cluster Management's operator is not the Deployment {namespace}/{name}, and one that runs \
             elsewhere would undo the takeover"
        ));
    }
    let first = [stop("Stop OCM's operator", &[ocm_operator], workloads), start_operator(install_kind, our_operator, image)];
    Ok(first.into_iter().flatten().chain(rest).collect())
}

fn of_hub(manager: &ClusterManager, snapshot: &Survey) -> Result<Vec<Step>, String> {
    let name = manager.name_any();
    let workloads = &snapshot.workloads;
    let controllers = Predecessor::hub_controllers(&name, hub::NAMESPACE);
    let stop_controllers = stop("Stop OCM's controllers", &controllers, workloads);
    let reported = Report::of(&manager.metadata, manager.status.as_ref());
    // Once Windrose has the hub, its spec may ask for anything that Windrose does.
    if let Some(reason) = preflight::of_hub(manager, snapshot.has_replica_sets)
        && (stop_controllers.is_some() || !workloads.runs_windrose())
    {
        return Err(format!("the ClusterManager {name} cannot be taken over: {reason}"));
    }
    let remove_admission = remove_admission(&snapshot.webhooks);
    let prepare = reported.unprepared().filter(|_| remove_admission.is_some() || stop_controllers.is_some());
    let start =
        reported.uninstalled().or_else(|| reported.status.hub_waits_for(reported.generation).map(String::from));
    let steps = [
        wait("Start Windrose's webhook, and point admission and conversion at it", prepare),
        remove_admission,
        stop_controllers,
        wait("Start Windrose's services", start),
        // Last, when no API server can still be calling them.
        stop("Stop OCM's webhooks", &Predecessor::hub_webhooks(&name, hub::NAMESPACE), workloads),
    ];
    Ok(steps.into_iter().flatten().collect())
}

fn of_agents(klusterlets: &[Klusterlet], workloads: &Workloads) -> Result<Vec<Step>, String> {
    let mut agents = Vec::new();
    let mut prepare = None;
    let mut start = None;
    for klusterlet in klusterlets {
        let name = klusterlet.name_any();
        if let Some(reason) = preflight::of_agent(klusterlet) {
            return Err(format!("the Klusterlet {name} cannot be taken over: {reason}"));
        }
        let ocm_agents = Predecessor::agents(&name, &agent_namespace(klusterlet));
        let reported = Report::of(&klusterlet.metadata, klusterlet.status.as_ref());
        prepare = prepare.or_else(|| workloads.in_the_way(&ocm_agents).and_then(|_| reported.unprepared()));
        start = start.or_else(|| reported.uninstalled()).or_else(|| reported.unless(AVAILABLE, true));
        start = start.or_else(|| reported.unless(HUB_CONNECTION_DEGRADED, false));
        agents.extend(ocm_agents);
    }
    // Scaling would leave the cluster with no agent if we were interrupted. After a deletion the operator
    // starts ours without us, well before the hub misses the cluster.
    let delete =
        |agent: &Predecessor| Some(Action::Delete { deployment: agent.clone(), uid: workloads.of(agent)?.uid()? });
    let replace = workloads.in_the_way(&agents).map(|blocker| Step {
        title: "Stop OCM's agent",
        actions: agents.iter().filter_map(delete).collect(),
        pending: format!("Waiting for {blocker} to end"),
    });
    let steps = [
        wait("Install the agent's CRDs and rights", prepare),
        replace,
        wait("Start Windrose's agent", start),
    ];
    Ok(steps.into_iter().flatten().collect())
}

fn agent_namespace(klusterlet: &Klusterlet) -> String {
    Agent::new(&klusterlet.name_any(), &klusterlet.spec).namespace().to_owned()
}

fn wait(title: &'static str, pending: Option<String>) -> Option<Step> {
    pending.map(|pending| Step { title, actions: Vec::new(), pending })
}

fn stop(title: &'static str, ocm_deployments: &[Predecessor], workloads: &Workloads) -> Option<Step> {
    let pending = format!("Waiting for {} to end", workloads.in_the_way(ocm_deployments)?);
    let scale = |ocm_deployment: &Predecessor| {
        let replicas = replicas(workloads.of(ocm_deployment)?);
        (replicas > 0).then(|| Action::Stop { deployment: ocm_deployment.clone(), replicas })
    };
    Some(Step { title, actions: ocm_deployments.iter().filter_map(scale).collect(), pending })
}

/// Its pod also shows that the image can be pulled, before anything that serves is stopped.
fn start_operator(install_kind: Side, live: Option<&Deployment>, image: Option<&str>) -> Option<Step> {
    let has_image = |deployment: &Deployment| {
        let mut containers = deployment.spec.iter().flat_map(|spec| &spec.template.spec).flat_map(|pod| &pod.containers);
        image.is_none() || containers.any(|container| container.image.as_deref() == image)
    };
    let applied = live.filter(|deployment| replicas(deployment) > 0 && has_image(deployment));
    let runs = applied.is_some_and(|deployment| {
        let status = deployment.status.clone().unwrap_or_default();
        status.observed_generation >= deployment.metadata.generation
            && [status.replicas, status.updated_replicas, status.available_replicas]
                == [Some(replicas(deployment)); 3]
    });
    (!runs).then(|| Step {
        title: "Start Windrose's operator",
        actions: applied.is_none().then_some(Action::ApplyOperator(install_kind)).into_iter().collect(),
        pending: format!("Waiting for the operator's pod in the namespace {}", install_kind.name()),
    })
}

fn remove_admission(live: &BTreeSet<String>) -> Option<Step> {
    let is_live = |name: &&str| live.contains(*name);
    let mutating = MUTATING_WEBHOOKS.into_iter().filter(is_live).map(Action::DeleteMutatingWebhooks);
    let validating = VALIDATING_WEBHOOKS.into_iter().filter(is_live).map(Action::DeleteValidatingWebhooks);
    // The validating ones rely on what the mutating one fills in.
    let actions: Vec<_> = validating.chain(mutating).collect();
    let pending = "Waiting for OCM's webhook configurations to go".to_owned();
    (!actions.is_empty()).then_some(Step { title: "Turn OCM's admission off", actions, pending })
}

/// An installation's status, which either operator may have written.
struct Report {
    status: InstallationStatus,
    generation: i64,
}

impl Report {
    fn of(metadata: &ObjectMeta, status: Option<&InstallationStatus>) -> Self {
        Self {
            status: status.cloned().unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
        }
    }

    fn get(&self, r#type: &str) -> Option<&Condition> {
        self.status.conditions.current(r#type, self.generation)
    }

    fn unprepared(&self) -> Option<String> {
        self.uninstalled().filter(|_| self.get(APPLIED).is_none_or(|applied| applied.reason != AWAITING_TAKEOVER))
    }

    fn uninstalled(&self) -> Option<String> {
        match self.get(APPLIED) {
            Some(applied) if applied.message == INSTALLED => None,
            Some(applied) if !applied.is_true() => Some(applied.message.clone()),
            _ => Some(UNREPORTED.to_owned()),
        }
    }

    fn unless(&self, r#type: &str, expected: bool) -> Option<String> {
        self.get(r#type)
            .map_or(Some(UNREPORTED.to_owned()), |condition| (condition.is_true() != expected).then(|| condition.message.clone()))
    }
}
