//! Which steps are left, and in what order, to take over an installation of Open Cluster Management (OCM).

use std::collections::BTreeSet;
use std::fmt;

use k8s_openapi::api::apps::v1::Deployment;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use windrose_api::condition::Condition;
use windrose_api::operator::{
    APPLIED, AVAILABLE, ClusterManager, HUB_CONNECTION_DEGRADED, InstallationStatus, Klusterlet,
};
use windrose_install::agent::AgentInstallation;
use windrose_install::hub;
use windrose_install::hub::HubInstallation;
use windrose_install::operator::InstallKind;

use super::{
    AWAITING_TAKEOVER, INSTALLED_MESSAGE, MUTATING_WEBHOOKS, ObservedWorkloads, OcmDeployment,
    VALIDATING_WEBHOOKS, preflight, replicas,
};

const NO_STATUS_YET: &str = "Waiting for Windrose's operator to report";

/// The ClusterManagers or the Klusterlets to take over.
#[derive(Clone, Debug)]
pub enum Installations {
    Hubs(Vec<ClusterManager>),
    Agents(Vec<Klusterlet>),
}

impl Installations {
    pub fn install_kind(&self) -> InstallKind {
        match self {
            Self::Hubs(_) => InstallKind::Hub,
            Self::Agents(_) => InstallKind::Agent,
        }
    }

    /// The settings that will have no effect.
    pub fn ignored_settings(&self) -> Vec<String> {
        match self {
            Self::Hubs(managers) => managers
                .iter()
                .flat_map(|manager| {
                    HubInstallation::new(&manager.name_any(), &manager.spec).ignored_settings()
                })
                .collect(),
            Self::Agents(klusterlets) => klusterlets
                .iter()
                .flat_map(|klusterlet| {
                    AgentInstallation::new(&klusterlet.name_any(), &klusterlet.spec).ignored_settings()
                })
                .collect(),
        }
    }

    /// A sentence for each setting that will have less effect than it has had.
    pub fn warnings(&self) -> Vec<&'static str> {
        let Self::Hubs(all) = self else { return Vec::new() };
        let approves = all.iter().any(|manager| {
            let name = manager.name_any();
            HubInstallation::new(&name, &manager.spec).feature_gates.is_enabled("ManagedClusterAutoApproval")
        });
        Vec::from_iter(approves.then_some(
            "ManagedClusterAutoApproval will accept only a name that has never had an agent or been denied. A cluster \
             that joins again, as after its certificate has expired, will need `windrose cluster accept`.",
        ))
    }

    /// The namespaces whose [`ObservedWorkloads`] a plan depends on.
    pub fn namespaces(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::from([
            self.install_kind().operator_name(),
            self.install_kind().ocm_operator().0.to_owned(),
        ]);
        match self {
            Self::Hubs(_) => names.extend([hub::NAMESPACE.to_owned()]),
            Self::Agents(klusterlets) => names.extend(klusterlets.iter().map(agent_namespace)),
        }
        names
    }
}

/// The current state of the cluster, from which a takeover is planned.
#[derive(Clone, Debug)]
pub struct ClusterSnapshot {
    pub installations: Installations,
    pub workloads: ObservedWorkloads,
    /// The names of the cluster's webhook configurations.
    pub webhooks: BTreeSet<String>,
    pub has_replica_sets: bool,
}

/// One step of a takeover: some writes, and then a wait.
#[derive(Clone, Debug, PartialEq)]
pub struct TakeoverStep {
    pub title: &'static str,
    /// The writes, in order. A step without any only waits for the operator.
    pub actions: Vec<TakeoverAction>,
    /// A message that says what the step still waits for.
    pub pending: String,
}

/// One write that `windrose migrate` makes.
#[derive(Clone, Debug, PartialEq)]
pub enum TakeoverAction {
    /// Scales the Deployment to 0, so that a return to OCM only has to scale it up again.
    Stop {
        deployment: OcmDeployment,
        replicas: i32,
    },
    /// Deletes the Deployment. Windrose's takes the same name, so only the uid tells them apart.
    Delete {
        deployment: OcmDeployment,
        uid: String,
    },
    DeleteMutatingWebhooks(&'static str),
    DeleteValidatingWebhooks(&'static str),
    ApplyOperator(InstallKind),
}

impl fmt::Display for TakeoverAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stop { deployment: OcmDeployment { namespace, name, .. }, replicas } => {
                write!(f, "scale the Deployment {namespace}/{name} from {replicas} to 0")
            }
            Self::Delete { deployment: OcmDeployment { namespace, name, .. }, .. } => {
                write!(f, "delete the Deployment {namespace}/{name}")
            }
            Self::DeleteMutatingWebhooks(name) => write!(f, "delete the MutatingWebhookConfiguration {name}"),
            Self::DeleteValidatingWebhooks(name) => {
                write!(f, "delete the ValidatingWebhookConfiguration {name}")
            }
            Self::ApplyOperator(install_kind) => {
                write!(
                    f,
                    "apply the operator {}, with its RBAC and the CRD {}",
                    install_kind.operator_name(),
                    install_kind.crd().name_any()
                )
            }
        }
    }
}

/// The steps that are left. Only the first may be taken before a new snapshot is read. `image` is the one that the user
/// has named. The error says why the takeover is refused.
pub fn plan(snapshot: &ClusterSnapshot, image: Option<&str>) -> Result<Vec<TakeoverStep>, String> {
    let install_kind = snapshot.installations.install_kind();
    let workloads = &snapshot.workloads;
    let rest = match &snapshot.installations {
        Installations::Hubs(managers) => match &managers[..] {
            [manager] => hub_steps(manager, snapshot)?,
            _ => {
                return Err(format!("a hub has one ClusterManager, and this cluster has {}", managers.len()));
            }
        },
        Installations::Agents(klusterlets) if klusterlets.is_empty() => {
            return Err("this cluster has no Klusterlet".to_owned());
        }
        Installations::Agents(klusterlets) => agent_steps(klusterlets, workloads)?,
    };
    let (namespace, name) = install_kind.ocm_operator();
    let our_operator = workloads.deployment(&install_kind.operator_name(), &install_kind.operator_name());
    let ocm_operator = OcmDeployment::new(namespace, name);
    if workloads.deployment_of(&ocm_operator).is_none() && our_operator.is_none() {
        return Err(format!(
            "Open Cluster Management's operator is not the Deployment {namespace}/{name}, and one that runs \
             elsewhere would undo the takeover"
        ));
    }
    let first = [
        stop_step("Stop OCM's operator", &[ocm_operator], workloads),
        start_operator(install_kind, our_operator, image),
    ];
    Ok(first.into_iter().flatten().chain(rest).collect())
}

fn hub_steps(manager: &ClusterManager, snapshot: &ClusterSnapshot) -> Result<Vec<TakeoverStep>, String> {
    let name = manager.name_any();
    let workloads = &snapshot.workloads;
    let controllers = OcmDeployment::hub_controllers(&name, hub::NAMESPACE);
    let stop_controllers = stop_step("Stop OCM's controllers", &controllers, workloads);
    let reported = ReportedStatus::of(&manager.metadata, manager.status.as_ref());
    // Once Windrose runs the hub, the spec may use anything that Windrose supports.
    if let Some(reason) = preflight::hub_refusal(manager, snapshot.has_replica_sets)
        && (stop_controllers.is_some() || !workloads.runs_windrose())
    {
        return Err(format!("the ClusterManager {name} cannot be taken over: {reason}"));
    }
    let remove_admission = remove_admission(&snapshot.webhooks);
    let prepare =
        reported.pending_preparation().filter(|_| remove_admission.is_some() || stop_controllers.is_some());
    let start = reported
        .pending_installation()
        .or_else(|| reported.status.hub_waits_for(reported.generation).map(String::from));
    let steps = [
        wait_step("Start Windrose's webhook, and point admission and conversion at it", prepare),
        remove_admission,
        stop_controllers,
        wait_step("Start Windrose's services", start),
        // Last, when no API server can still be calling them.
        stop_step("Stop OCM's webhooks", &OcmDeployment::hub_webhooks(&name, hub::NAMESPACE), workloads),
    ];
    Ok(steps.into_iter().flatten().collect())
}

fn agent_steps(
    klusterlets: &[Klusterlet],
    workloads: &ObservedWorkloads,
) -> Result<Vec<TakeoverStep>, String> {
    let mut agents = Vec::new();
    let mut prepare = None;
    let mut start = None;
    for klusterlet in klusterlets {
        let name = klusterlet.name_any();
        if let Some(reason) = preflight::agent_refusal(klusterlet) {
            return Err(format!("the Klusterlet {name} cannot be taken over: {reason}"));
        }
        let ocm_agents = OcmDeployment::agents(&name, &agent_namespace(klusterlet));
        let reported = ReportedStatus::of(&klusterlet.metadata, klusterlet.status.as_ref());
        prepare = prepare
            .or_else(|| workloads.first_blocker(&ocm_agents).and_then(|_| reported.pending_preparation()));
        start = start
            .or_else(|| reported.pending_installation())
            .or_else(|| reported.pending_condition(AVAILABLE, true));
        start = start.or_else(|| reported.pending_condition(HUB_CONNECTION_DEGRADED, false));
        agents.extend(ocm_agents);
    }
    // Scaling would leave the cluster with no agent if `windrose migrate` were interrupted. After a deletion, the
    // operator starts Windrose's agent unaided, well before the cluster's lease expires.
    let delete = |agent: &OcmDeployment| {
        Some(TakeoverAction::Delete {
            deployment: agent.clone(),
            uid: workloads.deployment_of(agent)?.uid()?,
        })
    };
    let replace = workloads.first_blocker(&agents).map(|blocker| TakeoverStep {
        title: "Stop OCM's agent",
        actions: agents.iter().filter_map(delete).collect(),
        pending: format!("Waiting for {blocker} to end"),
    });
    let steps = [
        wait_step("Install the agent's CRDs and RBAC", prepare),
        replace,
        wait_step("Start Windrose's agent", start),
    ];
    Ok(steps.into_iter().flatten().collect())
}

fn agent_namespace(klusterlet: &Klusterlet) -> String {
    AgentInstallation::new(&klusterlet.name_any(), &klusterlet.spec).namespace().to_owned()
}

fn wait_step(title: &'static str, pending: Option<String>) -> Option<TakeoverStep> {
    pending.map(|pending| TakeoverStep { title, actions: Vec::new(), pending })
}

fn stop_step(
    title: &'static str,
    ocm_deployments: &[OcmDeployment],
    workloads: &ObservedWorkloads,
) -> Option<TakeoverStep> {
    let pending = format!("Waiting for {} to end", workloads.first_blocker(ocm_deployments)?);
    let scale = |ocm_deployment: &OcmDeployment| {
        let replicas = replicas(workloads.deployment_of(ocm_deployment)?);
        (replicas > 0).then(|| TakeoverAction::Stop { deployment: ocm_deployment.clone(), replicas })
    };
    Some(TakeoverStep { title, actions: ocm_deployments.iter().filter_map(scale).collect(), pending })
}

/// The step that starts Windrose's operator. Its pod also proves that the image can be pulled, before anything that
/// serves is stopped.
fn start_operator(
    install_kind: InstallKind,
    live: Option<&Deployment>,
    image: Option<&str>,
) -> Option<TakeoverStep> {
    let has_image = |deployment: &Deployment| {
        let mut containers =
            deployment.spec.iter().flat_map(|spec| &spec.template.spec).flat_map(|pod| &pod.containers);
        image.is_none() || containers.any(|container| container.image.as_deref() == image)
    };
    let applied = live.filter(|deployment| replicas(deployment) > 0 && has_image(deployment));
    let runs = applied.is_some_and(|deployment| {
        let status = deployment.status.clone().unwrap_or_default();
        status.observed_generation >= deployment.metadata.generation
            && [status.replicas, status.updated_replicas, status.available_replicas]
                == [Some(replicas(deployment)); 3]
    });
    (!runs).then(|| TakeoverStep {
        title: "Start Windrose's operator",
        actions: applied
            .is_none()
            .then_some(TakeoverAction::ApplyOperator(install_kind))
            .into_iter()
            .collect(),
        pending: format!("Waiting for the operator's pod in the namespace {}", install_kind.operator_name()),
    })
}

fn remove_admission(live: &BTreeSet<String>) -> Option<TakeoverStep> {
    let is_live = |name: &&str| live.contains(*name);
    let mutating = MUTATING_WEBHOOKS.into_iter().filter(is_live).map(TakeoverAction::DeleteMutatingWebhooks);
    let validating =
        VALIDATING_WEBHOOKS.into_iter().filter(is_live).map(TakeoverAction::DeleteValidatingWebhooks);
    // The validating webhooks go first, since they rely on the defaults that the mutating one sets.
    let actions: Vec<_> = validating.chain(mutating).collect();
    let pending = "Waiting for OCM's webhook configurations to go".to_owned();
    (!actions.is_empty()).then_some(TakeoverStep { title: "Turn OCM's admission off", actions, pending })
}

/// An installation's status, which either operator may have written. The `pending_` methods return a message while
/// there is something to wait for.
struct ReportedStatus {
    status: InstallationStatus,
    generation: i64,
}

impl ReportedStatus {
    fn of(metadata: &ObjectMeta, status: Option<&InstallationStatus>) -> Self {
        Self {
            status: status.cloned().unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
        }
    }

    fn get(&self, r#type: &str) -> Option<&Condition> {
        self.status.conditions.current(r#type, self.generation)
    }

    fn pending_preparation(&self) -> Option<String> {
        self.pending_installation()
            .filter(|_| self.get(APPLIED).is_none_or(|applied| applied.reason != AWAITING_TAKEOVER))
    }

    fn pending_installation(&self) -> Option<String> {
        match self.get(APPLIED) {
            Some(applied) if applied.message == INSTALLED_MESSAGE => None,
            Some(applied) if !applied.is_true() => Some(applied.message.clone()),
            _ => Some(NO_STATUS_YET.to_owned()),
        }
    }

    fn pending_condition(&self, r#type: &str, expected: bool) -> Option<String> {
        self.get(r#type).map_or(Some(NO_STATUS_YET.to_owned()), |condition| {
            (condition.is_true() != expected).then(|| condition.message.clone())
        })
    }
}
