//! Everything in a replica set that decides what its clusters run. Its form and its id are stored.

mod hashed;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use windrose_api::hash;
use windrose_api::work::{BundleRef, ClusterValue, Executor, Override, ReplicaSplit, SecretRef, ValueSource};

/// A version of a replica set's template, with all that is needed to render it. It serializes to the spec's
/// `REVISION_FIELDS`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Revision {
    /// Kept as JSON text, so that fields we do not know reach the works.
    #[serde(rename = "manifestWorkTemplate")]
    pub template: Arc<RawValue>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overrides: Vec<Override>,
    #[serde(rename = "clusterValues", default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<ClusterValue>,
    #[serde(rename = "secretRefs", default, skip_serializing_if = "Vec::is_empty")]
    pub secret_refs: Vec<SecretRef>,
    #[serde(rename = "replicaSplit", skip_serializing_if = "Option::is_none")]
    pub split: Option<ReplicaSplit>,
}

impl Revision {
    /// Whether every cluster runs the same manifests.
    pub fn is_uniform(&self) -> bool {
        self.overrides.is_empty()
            && self.values.is_empty()
            && self.secret_refs.is_empty()
            && self.split.is_none()
    }

    /// Whether it refers to Secrets in its hub namespace.
    pub fn reads_secrets(&self) -> bool {
        !self.secret_refs.is_empty() || self.values.iter().any(|value| value.from == ValueSource::Secret)
    }

    /// The bundle that has the template's manifests, if they are not inline.
    pub fn bundle(&self) -> Option<BundleRef> {
        #[derive(Deserialize)]
        struct Template {
            bundle: Option<BundleRef>,
        }
        serde_json::from_str::<Template>(self.template.get()).ok()?.bundle
    }

    /// Whether the template's executor is the team of the hub namespace `team`.
    pub fn runs_as(&self, team: &str) -> bool {
        #[derive(Deserialize)]
        struct Template {
            executor: Executor,
        }
        serde_json::from_str::<Template>(self.template.get())
            .is_ok_and(|template| template.executor.team() == Some(team))
    }

    /// The id of a uniform revision is the [`content_hash`] of its works, so that a work that another controller has
    /// written is recognized.
    pub fn id(&self) -> String {
        let template = content_hash(serde_json::from_str(self.template.get()).unwrap_or_default());
        match self.is_uniform() {
            true => template,
            false => hash::of_json(hashed::revision(self, &template)),
        }
    }
}

/// The hash of a work's spec.
pub fn content_hash(mut spec: Value) -> String {
    // Go clients and older API servers add `creationTimestamp` to what they store.
    for manifest in items(spec.pointer_mut("/workload/manifests")) {
        for metadata in ["/metadata", "/spec/template/metadata"] {
            if let Some(Value::Object(metadata)) = manifest.pointer_mut(metadata) {
                metadata.remove("creationTimestamp");
            }
        }
    }
    // A Go client writes unset messages as empty strings.
    for config in items(spec.get_mut("manifestConfigs")) {
        for rule in items(config.get_mut("conditionRules")).filter_map(Value::as_object_mut) {
            rule.retain(|name, value| {
                !(["message", "messageExpression"].contains(&name.as_str()) && value == "")
            });
        }
    }
    hash::of_json(spec)
}

fn items(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}

#[cfg(test)]
mod tests;
