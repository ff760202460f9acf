//! Taking over what Open Cluster Management's operator has installed.
//!
//! `windrose migrate` only stops things, in the order of the [`plan`]. The operator starts ours, and never
//! while a [`Predecessor`] runs. Neither keeps a record: both go by what the cluster has now.

mod plan;
mod refusals;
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
        names.map(|it| Self::new(namespace, format!("{manager}-{it}-controller"))).into()
    }

    /// In the order to delete them: while the last runs, the hub takes the cluster for available.
    pub fn agents(klusterlet: &str, namespace: &str) -> Vec<Self> {
        let agents = [
            ("work-agent", "klusterlet-manifestwork-agent"),
            ("registration-agent", "klusterlet-registration-agent"),
            ("agent", "klusterlet-agent"),
        ];
        agents
            .map(|(it, app)| Self { app: Some(app), ..Self::new(namespace, format!("{klusterlet}-{it}")) })
            .into()
    }

    fn hub_webhooks(manager: &str, namespace: &str) -> Vec<Self> {
        ["registration", "work", "addon"]
            .map(|it| Self::new(namespace, format!("{manager}-{it}-webhook")))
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
        self.deployments.iter().find(|it| is_in(&it.metadata, namespace) && it.name_any() == name)
    }

    /// Names the first of them that can still act, or that holds a name which ours needs.
    pub fn in_the_way(&self, predecessors: &[Predecessor]) -> Option<String> {
        predecessors.iter().find_map(|it| {
            let must_go = |deployment| it.app.is_some() || replicas(deployment) > 0;
            if self.of(it).is_some_and(must_go) {
                return Some(format!("the Deployment {}/{}", it.namespace, it.name));
            }
            self.pod_of(it).map(|pod| format!("the pod {}/{}", it.namespace, pod.name_any()))
        })
    }

    fn runs_windrose(&self) -> bool {
        self.deployment(hub::NAMESPACE, &Part::Gateway.name()).is_some()
    }

    /// An agent of ours has the name of its predecessor.
    fn of(&self, predecessor: &Predecessor) -> Option<&Deployment> {
        let found = self.deployment(&predecessor.namespace, &predecessor.name);
        found.filter(|it| it.labels().get(PART_OF.0).is_none_or(|product| product != PART_OF.1))
    }

    /// A Deployment's status does not count a pod that is still ending.
    fn pod_of(&self, predecessor: &Predecessor) -> Option<&Pod> {
        let selector = self.of(predecessor).and_then(|it| it.spec.as_ref()?.selector.match_labels.as_ref());
        let is_its = |pod: &Pod| match (predecessor.app, selector) {
            (Some(app), _) => pod.labels().get("app").is_some_and(|it| it == app),
            (None, Some(labels)) => labels.iter().all(|(key, value)| pod.labels().get(key) == Some(value)),
            (None, None) => false,
        };
        self.pods
            .iter()
            .find(|it| is_in(&it.metadata, &predecessor.namespace) && is_its(it) && !has_ended(it))
    }
}

pub fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|it| it.phase.as_deref()), Some("Failed" | "Succeeded"))
}

fn is_in(object: &ObjectMeta, namespace: &str) -> bool {
    object.namespace.as_deref() == Some(namespace)
}

fn replicas(deployment: &Deployment) -> i32 {
    deployment.spec.as_ref().and_then(|it| it.replicas).unwrap_or(1)
}
