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
    AWAITING_TAKEOVER, INSTALLED, MUTATING_WEBHOOKS, Predecessor, VALIDATING_WEBHOOKS, Workloads, refusals,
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
                all.iter().flat_map(|it| Hub::new(&it.name_any(), &it.spec).ignored()).collect()
            }
            Self::Agents(all) => {
                all.iter().flat_map(|it| Agent::new(&it.name_any(), &it.spec).ignored()).collect()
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
            Self::ApplyOperator(side) => {
                write!(
                    f,
                    "apply the operator {}, with its rights and the CRD {}",
                    side.name(),
                    side.crd().name_any()
                )
            }
        }
    }
}

/// Only the first step may be taken before the next survey. `image` is the one that the user has named.
/// The error says why the takeover is refused.
pub fn plan(survey: &Survey, image: Option<&str>) -> Result<Vec<Step>, String> {
    let side = survey.installations.side();
    let workloads = &survey.workloads;
    let rest = match &survey.installations {
        Installations::Hubs(all) => match &all[..] {
            [manager] => of_hub(manager, survey)?,
            all => return Err(format!("a hub has one ClusterManager, and this cluster has {}", all.len())),
        },
        Installations::Agents(all) if all.is_empty() => {
            return Err("this cluster has no Klusterlet".to_owned());
        }
        Installations::Agents(all) => of_agents(all, workloads)?,
    };
    let (namespace, name) = side.other_operator();
    let ours = workloads.deployment(&side.name(), &side.name());
    let theirs = Predecessor::new(namespace, name);
    if workloads.of(&theirs).is_none() && ours.is_none() {
        return Err(format!(
            "Open Cluster Management's operator is not the Deployment {namespace}/{name}, and one that runs \
             elsewhere would undo the takeover"
        ));
    }
    let first = [stop("Stop OCM's operator", &[theirs], workloads), start_operator(side, ours, image)];
    Ok(first.into_iter().flatten().chain(rest).collect())
}

fn of_hub(manager: &ClusterManager, survey: &Survey) -> Result<Vec<Step>, String> {
    let name = manager.name_any();
    let workloads = &survey.workloads;
    let controllers = Predecessor::hub_controllers(&name, hub::NAMESPACE);
    let stop_controllers = stop("Stop OCM's controllers", &controllers, workloads);
    let report = Report::of(&manager.metadata, manager.status.as_ref());
    // Once Windrose has the hub, its spec may ask for anything that Windrose does.
    if let Some(reason) = refusals::of_hub(manager, survey.has_replica_sets)
        && (stop_controllers.is_some() || !workloads.runs_windrose())
    {
        return Err(format!("the ClusterManager {name} cannot be taken over: {reason}"));
    }
    let remove_admission = remove_admission(&survey.webhooks);
    let prepare = report.unprepared().filter(|_| remove_admission.is_some() || stop_controllers.is_some());
    let start =
        report.uninstalled().or_else(|| report.status.hub_waits_for(report.generation).map(String::from));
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
        if let Some(reason) = refusals::of_agent(klusterlet) {
            return Err(format!("the Klusterlet {name} cannot be taken over: {reason}"));
        }
        let own = Predecessor::agents(&name, &agent_namespace(klusterlet));
        let report = Report::of(&klusterlet.metadata, klusterlet.status.as_ref());
        prepare = prepare.or_else(|| workloads.in_the_way(&own).and_then(|_| report.unprepared()));
        start = start.or_else(|| report.uninstalled()).or_else(|| report.unless(AVAILABLE, true));
        start = start.or_else(|| report.unless(HUB_CONNECTION_DEGRADED, false));
        agents.extend(own);
    }
    // Scaling would leave the cluster with no agent if we were interrupted. After a deletion the operator
    // starts ours without us, well before the hub misses the cluster.
    let delete =
        |it: &Predecessor| Some(Action::Delete { deployment: it.clone(), uid: workloads.of(it)?.uid()? });
    let replace = workloads.in_the_way(&agents).map(|what| Step {
        title: "Stop OCM's agent",
        actions: agents.iter().filter_map(delete).collect(),
        pending: format!("Waiting for {what} to end"),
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

fn stop(title: &'static str, predecessors: &[Predecessor], workloads: &Workloads) -> Option<Step> {
    let pending = format!("Waiting for {} to end", workloads.in_the_way(predecessors)?);
    let scale = |it: &Predecessor| {
        let replicas = replicas(workloads.of(it)?);
        (replicas > 0).then(|| Action::Stop { deployment: it.clone(), replicas })
    };
    Some(Step { title, actions: predecessors.iter().filter_map(scale).collect(), pending })
}

/// Its pod also shows that the image can be pulled, before anything that serves is stopped.
fn start_operator(side: Side, live: Option<&Deployment>, image: Option<&str>) -> Option<Step> {
    let has_image = |it: &Deployment| {
        let mut containers = it.spec.iter().flat_map(|it| &it.template.spec).flat_map(|it| &it.containers);
        image.is_none() || containers.any(|it| it.image.as_deref() == image)
    };
    let applied = live.filter(|it| replicas(it) > 0 && has_image(it));
    let runs = applied.is_some_and(|it| {
        let status = it.status.clone().unwrap_or_default();
        status.observed_generation >= it.metadata.generation
            && [status.replicas, status.updated_replicas, status.available_replicas]
                == [Some(replicas(it)); 3]
    });
    (!runs).then(|| Step {
        title: "Start Windrose's operator",
        actions: applied.is_none().then_some(Action::ApplyOperator(side)).into_iter().collect(),
        pending: format!("Waiting for the operator's pod in the namespace {}", side.name()),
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
        self.uninstalled().filter(|_| self.get(APPLIED).is_none_or(|it| it.reason != AWAITING_TAKEOVER))
    }

    fn uninstalled(&self) -> Option<String> {
        match self.get(APPLIED) {
            Some(it) if it.message == INSTALLED => None,
            Some(it) if !it.is_true() => Some(it.message.clone()),
            _ => Some(UNREPORTED.to_owned()),
        }
    }

    fn unless(&self, r#type: &str, holds: bool) -> Option<String> {
        self.get(r#type)
            .map_or(Some(UNREPORTED.to_owned()), |it| (it.is_true() != holds).then(|| it.message.clone()))
    }
}
