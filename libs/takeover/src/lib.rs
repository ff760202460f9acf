//! Taking over what Open Cluster Management's operator has installed.
//!
//! `windrose migrate` only stops Open Cluster Management (OCM), in the order of the [`plan`]. Windrose's operator
//! starts the replacements, but never while an [`OcmDeployment`] runs. Neither stores its progress: both decide from
//! the cluster's current state.

mod plan;
mod preflight;
#[cfg(test)]
mod tests;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use windrose_api::HubService;
use windrose_install::{PART_OF, hub};

pub use self::plan::{ClusterSnapshot, Installations, TakeoverAction, TakeoverStep, plan};

/// The reason of `Applied` once the operator has done all that it can while OCM still runs.
pub const AWAITING_TAKEOVER: &str = "AwaitingTakeover";
/// The message of `Applied` once it is True. OCM uses the same reason, so only the message tells who wrote it.
pub const INSTALLED_MESSAGE: &str = "Every stage is done";

pub const MUTATING_WEBHOOKS: [&str; 1] =
    ["managedclustermutators.admission.cluster.open-cluster-management.io"];
pub const VALIDATING_WEBHOOKS: [&str; 3] = [
    "managedclustervalidators.admission.cluster.open-cluster-management.io",
    "managedclustersetbindingvalidators.admission.cluster.open-cluster-management.io",
    "manifestworkvalidators.admission.work.open-cluster-management.io",
];

/// One of Open Cluster Management's Deployments, which may not exist.
#[derive(Clone, Debug, PartialEq)]
pub struct OcmDeployment {
    pub namespace: String,
    pub name: String,
    /// The label `app` of its pods, if they must still be found after the Deployment is deleted.
    app: Option<&'static str>,
}

impl OcmDeployment {
    /// OCM's hub controllers, in the order to stop them: one that deletes works stops before those whose output it
    /// reads.
    pub fn hub_controllers(manager: &str, namespace: &str) -> Vec<Self> {
        let names = ["work", "addon-manager", "placement", "registration"];
        names.map(|controller| Self::new(namespace, format!("{manager}-{controller}-controller"))).into()
    }

    /// OCM's agents, in the order to delete them: the cluster stays available on the hub until the last one stops.
    pub fn agents(klusterlet: &str, namespace: &str) -> Vec<Self> {
        let agents = [
            ("work-agent", "klusterlet-manifestwork-agent"),
            ("registration-agent", "klusterlet-registration-agent"),
            ("agent", "klusterlet-agent"),
        ];
        agents
            .map(|(suffix, app)| Self {
                app: Some(app),
                ..Self::new(namespace, format!("{klusterlet}-{suffix}"))
            })
            .into()
    }

    fn hub_webhooks(manager: &str, namespace: &str) -> Vec<Self> {
        ["registration", "work", "addon"]
            .map(|webhook| Self::new(namespace, format!("{manager}-{webhook}-webhook")))
            .into()
    }

    fn new(namespace: &str, name: impl Into<String>) -> Self {
        Self { namespace: namespace.to_owned(), name: name.into(), app: None }
    }
}

/// The Deployments and pods in the namespaces that a takeover concerns.
#[derive(Clone, Debug, Default)]
pub struct ObservedWorkloads {
    pub deployments: Vec<Deployment>,
    pub pods: Vec<Pod>,
}

impl ObservedWorkloads {
    pub fn deployment(&self, namespace: &str, name: &str) -> Option<&Deployment> {
        self.deployments
            .iter()
            .find(|deployment| is_in(&deployment.metadata, namespace) && deployment.name_any() == name)
    }

    /// Describes the first Deployment or pod of `ocm_deployments` that can still act, or whose name Windrose needs.
    pub fn first_blocker(&self, ocm_deployments: &[OcmDeployment]) -> Option<String> {
        ocm_deployments.iter().find_map(|ocm_deployment| {
            let blocks = |deployment| ocm_deployment.app.is_some() || replicas(deployment) > 0;
            if self.deployment_of(ocm_deployment).is_some_and(blocks) {
                return Some(format!("the Deployment {}/{}", ocm_deployment.namespace, ocm_deployment.name));
            }
            self.pod_of(ocm_deployment)
                .map(|pod| format!("the pod {}/{}", ocm_deployment.namespace, pod.name_any()))
        })
    }

    fn runs_windrose(&self) -> bool {
        self.deployment(hub::NAMESPACE, &HubService::Gateway.object_name()).is_some()
    }

    /// Skips Windrose's own agent, whose Deployment has the same name as OCM's.
    fn deployment_of(&self, ocm_deployment: &OcmDeployment) -> Option<&Deployment> {
        let found = self.deployment(&ocm_deployment.namespace, &ocm_deployment.name);
        found.filter(|deployment| {
            deployment.labels().get(PART_OF.0).is_none_or(|product| product != PART_OF.1)
        })
    }

    /// Looks at pods, because a Deployment's status does not count a pod that is terminating.
    fn pod_of(&self, ocm_deployment: &OcmDeployment) -> Option<&Pod> {
        let selector = self
            .deployment_of(ocm_deployment)
            .and_then(|deployment| deployment.spec.as_ref()?.selector.match_labels.as_ref());
        let is_selected = |pod: &Pod| match (ocm_deployment.app, selector) {
            (Some(app), _) => pod.labels().get("app").is_some_and(|label| label == app),
            (None, Some(labels)) => labels.iter().all(|(key, value)| pod.labels().get(key) == Some(value)),
            (None, None) => false,
        };
        self.pods.iter().find(|pod| {
            is_in(&pod.metadata, &ocm_deployment.namespace) && is_selected(pod) && !has_ended(pod)
        })
    }
}

pub fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Failed" | "Succeeded"))
}

fn is_in(object: &ObjectMeta, namespace: &str) -> bool {
    object.namespace.as_deref() == Some(namespace)
}

fn replicas(deployment: &Deployment) -> i32 {
    deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1)
}
