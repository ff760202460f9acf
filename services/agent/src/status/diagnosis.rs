//! Finds why an object is not healthy from related objects: pods, events and a claim's StorageClass.

mod pod;
mod views;

use jiff::Timestamp;
use serde_json::Value;

pub(crate) use self::views::{EventView, PodView, ReplicaSetView, StorageClassView};
use super::health::{HealthAssessment, ObjectHealth};
use crate::cluster::{Kind, ListSelector};
use crate::json;

const DEPLOYMENT_REVISION: &str = "deployment.kubernetes.io/revision";

/// Says which related objects to read in order to explain why an object is not healthy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RelatedQuery {
    uid: String,
    namespace: String,
    selector: RelatedSelector,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum RelatedSelector {
    Pods {
        query: ListSelector,
        current: CurrentPods,
    },
    /// `class` is empty once a pod has been scheduled for the claim.
    Claim {
        class: String,
    },
}

/// Which pods run the workload's current template. Pods of an earlier template never make it `Degraded`, or a rollback
/// would fail for the fault that it repairs.
#[derive(Clone, Debug, PartialEq, Eq)]
enum CurrentPods {
    All,
    None,
    OfReplicaSet { revision: String },
    Labelled { key: &'static str, value: String },
}

/// The objects that a [`RelatedQuery`] has found.
#[derive(Default)]
pub(crate) struct RelatedObjects<'a> {
    pub(crate) pods: Vec<&'a PodView>,
    pub(crate) replica_sets: Vec<&'a ReplicaSetView>,
    pub(crate) warnings: Vec<&'a EventView>,
    pub(crate) storage_class: Option<&'a StorageClassView>,
}

impl RelatedQuery {
    pub(super) fn of(kind: &Kind, object: &Value) -> Option<Self> {
        let metadata = &object["metadata"];
        let namespace = json::text(&metadata["namespace"]).to_owned();
        let annotation = |key: &str| json::text(&metadata["annotations"][key]).to_owned();
        let selected = |selector: &Value, current| {
            let query = ListSelector {
                namespace: namespace.clone(),
                labels: label_query(selector),
                ..ListSelector::default()
            };
            RelatedSelector::Pods { query, current }
        };
        let selector = &object["spec"]["selector"];
        let source = match kind.group_kind() {
            ("apps", "Deployment") if object["spec"]["paused"] == true => return None,
            // Until a replica is updated, the revision in the annotation may still be the earlier one.
            ("apps", "Deployment") if object["status"]["updatedReplicas"].is_null() => {
                selected(selector, CurrentPods::None)
            }
            ("apps", "Deployment") => {
                selected(selector, CurrentPods::OfReplicaSet { revision: annotation(DEPLOYMENT_REVISION) })
            }
            ("apps", "StatefulSet") => {
                let value = json::text(&object["status"]["updateRevision"]).to_owned();
                selected(selector, CurrentPods::Labelled { key: "controller-revision-hash", value })
            }
            ("apps", "DaemonSet") => {
                let value = annotation("deprecated.daemonset.template.generation");
                selected(selector, CurrentPods::Labelled { key: "pod-template-generation", value })
            }
            ("apps", "ReplicaSet") | ("batch", "Job") => selected(selector, CurrentPods::All),
            ("", "ReplicationController") => {
                selected(&serde_json::json!({"matchLabels": selector}), CurrentPods::All)
            }
            ("", "Pod") => {
                let query =
                    ListSelector { namespace: namespace.clone(), ..by_name(json::text(&metadata["name"])) };
                RelatedSelector::Pods { query, current: CurrentPods::All }
            }
            ("", "PersistentVolumeClaim") => {
                let has_consumer = !annotation("volume.kubernetes.io/selected-node").is_empty();
                let is_unassigned = !has_consumer && object["spec"]["volumeName"].is_null();
                let class = object["spec"]["storageClassName"].as_str().filter(|_| is_unassigned);
                RelatedSelector::Claim { class: class.unwrap_or_default().to_owned() }
            }
            _ => return None,
        };
        Some(Self { uid: json::text(&metadata["uid"]).to_owned(), namespace, selector: source })
    }

    pub(crate) fn pods(&self) -> Option<&ListSelector> {
        if let RelatedSelector::Pods { query, .. } = &self.selector { Some(query) } else { None }
    }

    pub(crate) fn replica_sets(&self) -> Option<&ListSelector> {
        match &self.selector {
            RelatedSelector::Pods { query, current: CurrentPods::OfReplicaSet { .. } } => Some(query),
            _ => None,
        }
    }

    pub(crate) fn warnings(&self) -> ListSelector {
        ListSelector {
            namespace: self.namespace.clone(),
            fields: "type=Warning".to_owned(),
            ..ListSelector::default()
        }
    }

    pub(crate) fn storage_class(&self) -> Option<ListSelector> {
        match &self.selector {
            RelatedSelector::Claim { class } if !class.is_empty() => Some(by_name(class)),
            _ => None,
        }
    }

    /// Refines `health`, which comes from the object's own status, with what the related objects show.
    pub(crate) fn explain(
        &self,
        health: &ObjectHealth,
        related: &RelatedObjects<'_>,
        now: Timestamp,
    ) -> HealthAssessment {
        if related.storage_class.is_some_and(StorageClassView::waits_for_consumer) {
            return ObjectHealth::Healthy.into();
        }
        let problems = self.owned_pods(related).filter_map(|(pod, is_current)| {
            let problem = pod::problem(pod, related.latest_warning(&pod.metadata.uid), now)?;
            Some(if is_current { problem } else { problem.of_earlier_revision() })
        });
        // Of equal problems the first counts, so that the message does not change with each reconcile.
        let problem = problems.min_by_key(pod::PodProblem::precedence);
        let fails_at = problem.as_ref().and_then(|problem| problem.fails_at);
        let health = match (health, problem, related.latest_warning(&self.uid)) {
            (ObjectHealth::Degraded(own), Some(problem), _) => {
                ObjectHealth::Degraded(format!("{own}: {}", problem.text))
            }
            (_, Some(problem), _) if fails_at.is_some_and(|time| time <= now) => {
                ObjectHealth::Degraded(problem.text)
            }
            (_, Some(problem), _) => ObjectHealth::Progressing(problem.text),
            (ObjectHealth::Progressing(own), None, Some(warning)) => {
                ObjectHealth::Progressing(format!("{own}: {}", warning.message))
            }
            _ => health.clone(),
        };
        HealthAssessment { health, expires: fails_at.filter(|time| *time > now), related_query: None }
    }

    /// The object's pods, each with whether it is current. A selector may match the pods of other workloads too.
    fn owned_pods<'a>(&self, related: &RelatedObjects<'a>) -> impl Iterator<Item = (&'a PodView, bool)> {
        let current = if let RelatedSelector::Pods { current, .. } = &self.selector {
            current
        } else {
            &CurrentPods::None
        };
        let is_current_set = move |replica_set: &&&ReplicaSetView| {
            matches!(current, CurrentPods::OfReplicaSet { revision }
                if replica_set.metadata.is_owned_by(&self.uid)
                    && replica_set.metadata.annotations.revision.as_ref() == Some(revision))
        };
        let current_set =
            related.replica_sets.iter().find(is_current_set).map(|replica_set| &replica_set.metadata.uid);
        let live = related.pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
        live.filter_map(move |&pod| {
            let is_ours = pod.metadata.uid == self.uid || pod.metadata.is_owned_by(&self.uid);
            match current {
                CurrentPods::None => None,
                CurrentPods::All => is_ours.then_some((pod, true)),
                CurrentPods::OfReplicaSet { .. } => {
                    pod.metadata.is_owned_by(current_set?).then_some((pod, true))
                }
                CurrentPods::Labelled { key, value } => {
                    is_ours.then(|| (pod, pod.metadata.labels.get(*key) == Some(value)))
                }
            }
        })
    }
}

impl RelatedObjects<'_> {
    fn latest_warning(&self, uid: &str) -> Option<&EventView> {
        let about = self.warnings.iter().copied().filter(|event| event.involved_object.uid == uid);
        about.max_by_key(|event| event.time())
    }
}

fn by_name(name: &str) -> ListSelector {
    ListSelector { fields: format!("metadata.name={name}"), ..ListSelector::default() }
}

/// A LabelSelector in the syntax of `kubectl --selector`.
fn label_query(selector: &Value) -> String {
    let labels =
        json::entries(&selector["matchLabels"]).map(|(key, value)| format!("{key}={}", json::text(value)));
    let expressions = json::items(&selector["matchExpressions"]).iter().map(|expression| {
        let key = json::text(&expression["key"]);
        let values: Vec<_> = json::items(&expression["values"]).iter().map(json::text).collect();
        match json::text(&expression["operator"]) {
            "In" => format!("{key} in ({})", values.join(",")),
            "NotIn" => format!("{key} notin ({})", values.join(",")),
            "DoesNotExist" => format!("!{key}"),
            _ => key.to_owned(),
        }
    });
    labels.chain(expressions).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests;
