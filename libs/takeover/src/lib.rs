//! Taking over what Open Cluster Management's operator has installed.
//!
//! `windrose migrate` only stops things, in the order of the [`plan`]. The operator starts ours, and never
//! while a [`Predecessor`] runs. Neither keeps a record: both go by what the cluster has now.

mod plan;
mod preflight;
#[cfg(test)]
mod tests;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use windrose_install::hub::Part;
use windrose_install::{PART_OF, hub};

pub use self::plan::{Action, Installations, Step, Survey, plan};

/// The reason of `Applied` once the operator has done all that it can beside the predecessors.
pub const AWAITING_TAKEOVER: &str = "AwaitingTakeover";
/// The message of `Applied` once it is True. Open Cluster Management's has the same reason.
pub const INSTALLED: &str = "Every stage is done";

pub const MUTATING_WEBHOOKS: [&str; 1] =
    ["managedclustermutators.admission.cluster.open-cluster-management.io"];
pub const VALIDATING_WEBHOOKS: [&str; 3] = [
    "managedclustervalidators.admission.cluster.open-cluster-management.io",
    "managedclustersetbindingvalidators.admission.cluster.open-cluster-management.io",
    "manifestworkvalidators.admission.work.open-cluster-management.io",
];

/// One of Open Cluster Management's Deployments, which may not exist.
#[derive(Clone, Debug, PartialEq)]
pub struct Predecessor {
    pub namespace: String,
    pub name: String,
    /// The label `app` of its pods, where those must be found after the Deployment has gone.
    app: Option<&'static str>,
}

impl Predecessor {
    /// In the order to stop them: what deletes works goes before what it takes its cues from.
    pub fn hub_controllers(manager: &str, namespace: &str) -> Vec<Self> {
        let names = ["work", "addon-manager", "placement", "registration"];
        names.map(|controller| Self::new(namespace, format!("{manager}-{controller}-controller"))).into()
    }

    /// In the order to delete them: while the last runs, the hub takes the cluster for available.
    pub fn agents(klusterlet: &str, namespace: &str) -> Vec<Self> {
        let agents = [
            ("work-agent", "klusterlet-manifestwork-agent"),
            ("registration-agent", "klusterlet-registration-agent"),
            ("agent", "klusterlet-agent"),
        ];
        agents
            .map(|(suffix, app)| Self { app: Some(app), ..Self::new(namespace, format!("{klusterlet}-{suffix}")) })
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

/// What runs in some namespaces.
#[derive(Clone, Debug, Default)]
pub struct Workloads {
    pub deployments: Vec<Deployment>,
    pub pods: Vec<Pod>,
}

impl Workloads {
    pub fn deployment(&self, namespace: &str, name: &str) -> Option<&Deployment> {
        self.deployments.iter().find(|deployment| is_in(&deployment.metadata, namespace) && deployment.name_any() == name)
    }

    /// Names the first of them that can still act, or that holds a name which ours needs.
    pub fn in_the_way(&self, ocm_deployments: &[Predecessor]) -> Option<String> {
        ocm_deployments.iter().find_map(|ocm_deployment| {
            let blocks = |deployment| ocm_deployment.app.is_some() || replicas(deployment) > 0;
            if self.of(ocm_deployment).is_some_and(blocks) {
                return Some(format!("the Deployment {}/{}", ocm_deployment.namespace, ocm_deployment.name));
            }
            self.pod_of(ocm_deployment).map(|pod| format!("the pod {}/{}", ocm_deployment.namespace, pod.name_any()))
        })
    }

    fn runs_windrose(&self) -> bool {
        self.deployment(hub::NAMESPACE, &Part::Gateway.name()).is_some()
    }

    /// An agent of ours has the name of its predecessor.
    fn of(&self, ocm_deployment: &Predecessor) -> Option<&Deployment> {
        let found = self.deployment(&ocm_deployment.namespace, &ocm_deployment.name);
        found.filter(|deployment| deployment.labels().get(PART_OF.0).is_none_or(|product| product != PART_OF.1))
    }

    /// A Deployment's status does not count a pod that is still ending.
    fn pod_of(&self, ocm_deployment: &Predecessor) -> Option<&Pod> {
        let selector = self.of(ocm_deployment).and_then(|deployment| deployment.spec.as_ref()?.selector.match_labels.as_ref());
        let is_selected = |pod: &Pod| match (ocm_deployment.app, selector) {
            (Some(app), _) => pod.labels().get("app").is_some_and(|label| label == app),
            (None, Some(labels)) => labels.iter().all(|(key, value)| pod.labels().get(key) == Some(value)),
            (None, None) => false,
        };
        self.pods
            .iter()
            .find(|pod| is_in(&pod.metadata, &ocm_deployment.namespace) && is_selected(pod) && !has_ended(pod))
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
