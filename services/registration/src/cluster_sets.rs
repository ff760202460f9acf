//! The status of cluster sets and their bindings, and the two sets that always exist.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use windrose_api::cluster::{
    ManagedCluster, ManagedClusterSet, ManagedClusterSetSpec, ManagedNamespaceStatus, SetSelector,
    SetSelectorType,
};
use windrose_api::condition::{Condition, ConditionStatus};
use windrose_api::selector::LabelSelector;
use windrose_controller::{Key, Next, Objects};
use windrose_hub_cache::SetRule;

use crate::cache::Cache;
use crate::options::Settings;
use crate::status;

pub(crate) const DEFAULT_SETS: [&str; 2] = ["default", "global"];
/// `false` leaves the selector of a default set to whoever has edited it.
const AUTO_UPDATE: &str = "cluster.open-cluster-management.io/autoupdate";
const EMPTY: &str = "ClusterSetEmpty";

#[derive(Clone, Debug)]
pub(crate) struct Set {
    pub object: Arc<ManagedClusterSet>,
    pub rule: SetRule,
}

impl Set {
    pub(crate) fn contains(&self, cluster: &ManagedCluster) -> bool {
        self.rule.contains(|key| cluster.labels().get(key).map(String::as_str))
    }

    /// Its selector makes no sense, so who belongs to it is unknown.
    pub(crate) fn is_broken(&self) -> bool {
        matches!(self.rule, SetRule::Broken(_))
    }
}

/// The namespaces that the cluster's sets ask for, by set and name, each with what the agent has
/// said of it.
pub(crate) fn managed_namespaces(
    cluster_sets: &BTreeMap<Arc<str>, Set>,
    cluster: &ManagedCluster,
) -> Vec<ManagedNamespaceStatus> {
    let reported = cluster.status.iter().flat_map(|status| &status.managed_namespaces);
    let mut desired = Vec::new();
    for (set_name, set) in cluster_sets {
        let of_set = reported.clone().filter(|entry| *entry.cluster_set == **set_name);
        if set.is_broken() {
            desired.extend(of_set.cloned());
        } else if set.contains(cluster) {
            desired.extend(set.object.spec.managed_namespaces.iter().map(|namespace| {
                ManagedNamespaceStatus {
                    name: namespace.name.clone(),
                    cluster_set: set_name.to_string(),
                    conditions: of_set
                        .clone()
                        .find(|entry| entry.name == namespace.name)
                        .map(|entry| entry.conditions.clone())
                        .unwrap_or_default(),
                }
            }));
        }
    }
    desired.sort_by(|a, b| (&a.cluster_set, &a.name).cmp(&(&b.cluster_set, &b.name)));
    desired
}

fn default_selector(name: &str) -> Option<SetSelector> {
    let everything = SetSelector {
        selector_type: SetSelectorType::LabelSelector,
        label_selector: Some(LabelSelector::default()),
    };
    DEFAULT_SETS
        .into_iter()
        .zip([SetSelector::default(), everything])
        .find(|(known, _)| *known == name)
        .map(|(_, selector)| selector)
}

pub(crate) async fn reconcile_set(
    client: &Client,
    cache: &Mutex<Cache>,
    settings: &Settings,
    name: Arc<str>,
) -> anyhow::Result<Next> {
    let sets = Objects::of::<ManagedClusterSet>(client);
    let set = cache.lock().sets.get(&name).cloned();
    match (set, default_selector(&name).filter(|_| settings.default_sets)) {
        (None, None) => {}
        (None, Some(cluster_selector)) => {
            let set = ManagedClusterSet::new(
                &name,
                ManagedClusterSetSpec { cluster_selector, ..Default::default() },
            );
            let _ = sets.create("", &set).await.context("creating the set")?;
        }
        (Some(Set { object, .. }), Some(selector))
            if object.spec.cluster_selector != selector
                && object.annotations().get(AUTO_UPDATE).is_none_or(|value| value != "false") =>
        {
            let patch = json!([
                {"op": "test", "path": "/metadata/resourceVersion", "value": object.resource_version()},
                {"op": "add", "path": "/spec/clusterSelector", "value": selector},
            ]);
            let _ = sets.patch(&Key::of(&object.metadata), &patch).await.context("restoring the selector")?;
        }
        (Some(set), _) => {
            let members = cache.lock().clusters.values().filter(|cluster| set.contains(cluster)).count();
            let condition = match (&set.rule, members) {
                (SetRule::Broken(why), _) => {
                    Condition::new(EMPTY, ConditionStatus::Unknown, "InvalidSelector", why)
                }
                (_, 0) => Condition::new(EMPTY, true, "NoClusterMatched", "0 ManagedClusters selected"),
                (_, _) => Condition::new(
                    EMPTY,
                    false,
                    "ClustersSelected",
                    format!("{members} ManagedClusters selected"),
                ),
            };
            status::set(
                client,
                &*set.object,
                set.object.status.as_ref().map(|status| &status.conditions),
                [condition],
            )
            .await?;
        }
    }
    Ok(Next::Idle)
}

pub(crate) async fn reconcile_binding(
    client: &Client,
    cache: &Mutex<Cache>,
    key: Key,
) -> anyhow::Result<Next> {
    let Some(binding) = cache.lock().bindings.get(&key).cloned() else { return Ok(Next::Idle) };
    let set = binding.spec.cluster_set.as_str();
    let condition = match cache.lock().sets.contains_key(set) {
        true => Condition::new("Bound", true, "ClusterSetBound", format!("the set {set} exists")),
        false => Condition::new("Bound", false, "ClusterSetNotFound", format!("there is no set {set}")),
    };
    status::set(client, &*binding, binding.status.as_ref().map(|status| &status.conditions), [condition]).await?;
    Ok(Next::Idle)
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use serde_json::Value;

    use super::*;
    use crate::testing::{self, Hub, cache_of, cluster};

    fn by_labels(selector: &Value) -> Value {
        json!({"clusterSelector": {"selectorType": "LabelSelector", "labelSelector": selector}})
    }

    fn set(name: &str, selector: &Value, namespaces: &[&str]) -> (Arc<str>, Set) {
        let mut spec = by_labels(selector);
        spec["managedNamespaces"] = namespaces.iter().map(|name| json!({"name": name})).collect();
        testing::set(name, &spec)
    }

    #[test]
    fn namespaces_are_sorted_and_keep_what_the_agent_said_even_past_a_typo() {
        let mut cluster = cluster(true, "");
        let mut sets = BTreeMap::from([
            set("y", &json!({}), &["b", "a"]),
            set("x", &json!({}), &["c"]),
            set("z", &Value::Null, &["d"]),
        ]);
        let mut listed = managed_namespaces(&sets, &cluster);
        assert!(listed.iter().map(|entry| format!("{}/{}", entry.cluster_set, entry.name)).eq(["x/c", "y/a", "y/b"]));

        listed[1]
            .conditions
            .set(Condition::new("NamespaceAvailable", true, "Why", ""), Timestamp::UNIX_EPOCH);
        cluster.status.as_mut().unwrap().managed_namespaces = listed.clone();
        sets.extend([set("x", &json!({"matchExpressions": [{"key": "a", "operator": "Inn"}]}), &[])]);
        assert_eq!(managed_namespaces(&sets, &cluster), listed);
    }

    #[tokio::test]
    async fn a_set_counts_the_clusters_that_its_selector_takes() {
        let one = "False ClustersSelected: 1 ";
        let none = "True NoClusterMatched: 0 ";
        let typo = json!({"matchExpressions": [{"key": "a", "operator": "Inn"}]});
        for (name, spec, expected) in [
            ("own", json!({}), one),
            ("other", json!({}), none),
            ("other", by_labels(&json!({})), one),
            ("own", by_labels(&Value::Null), none),
            ("other", by_labels(&json!({"matchLabels": {"env": "prod"}})), one),
            ("own", by_labels(&json!({"matchLabels": {"env": "test"}})), none),
            ("own", by_labels(&typo), "Unknown InvalidSelector"),
        ] {
            let mut member = cluster(true, "");
            let labels = [(windrose_api::cluster::CLUSTER_SET_LABEL, "own"), ("env", "prod")];
            member.labels_mut().extend(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
            let hub = Hub::willing();
            let cache = cache_of(member);
            cache.lock().sets.extend([testing::set(name, &spec)]);
            reconcile_set(&hub.client, &cache, &Settings::default(), name.into()).await.unwrap();
            let write = hub.writes().remove(0);
            let message = write.body["status"]["conditions"][0]["message"].as_str().unwrap();
            let condition = format!("{}: {message}", write.said());
            assert!(condition.starts_with(&format!("ClusterSetEmpty {expected}")), "{name} {spec}: {condition}");
        }
    }

    #[tokio::test]
    async fn a_default_set_is_kept_unless_its_gate_or_its_annotation_says_no() {
        let exclusive = "ExclusiveClusterSetLabel";
        let status = "PATCH default/status";
        for (default_cluster_sets, annotation, expected) in [
            (true, None, &["POST v1beta2/managedclustersets"][..]),
            (false, None, &[]),
            (true, Some("true"), &["PATCH managedclustersets/default"]),
            (true, Some("false"), &[status]),
            (false, Some("true"), &[status]),
        ] {
            let hub = Hub::willing();
            let cache = cache_of(cluster(true, ""));
            if let Some(value) = annotation {
                let (name, mut edited) = set("default", &json!({}), &[]);
                let key = "cluster.open-cluster-management.io/autoupdate".to_owned();
                Arc::make_mut(&mut edited.object).annotations_mut().insert(key, value.into());
                cache.lock().sets.insert(name, edited);
            }
            let settings = Settings { default_sets: default_cluster_sets, ..Settings::default() };
            reconcile_set(&hub.client, &cache, &settings, "default".into()).await.unwrap();
            let writes = hub.writes();
            assert!(writes.iter().map(|write| &write.what).eq(expected), "{writes:?}");
            assert!(writes.iter().all(|write| write.what == status || write.body.to_string().contains(exclusive)));
        }
    }
}
