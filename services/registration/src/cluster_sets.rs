//! The status of cluster sets and their bindings, and the two default cluster sets.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use windrose_api::cluster::{
    ClusterSetSelector, ClusterSetSelectorType, ManagedCluster, ManagedClusterSet, ManagedClusterSetSpec,
    ManagedNamespaceStatus,
};
use windrose_api::condition::{Condition, ConditionStatus};
use windrose_api::selector::LabelSelector;
use windrose_controller::{Key, Objects, Requeue};
use windrose_hub_cache::ClusterSetRule;

use crate::cache::Cache;
use crate::options::Settings;
use crate::status;

pub(crate) const DEFAULT_CLUSTER_SETS: [&str; 2] = ["default", "global"];
/// `false` keeps an edited selector on a default cluster set, instead of restoring it.
const AUTO_UPDATE_ANNOTATION: &str = "cluster.open-cluster-management.io/autoupdate";
const EMPTY: &str = "ClusterSetEmpty";

/// A cached ManagedClusterSet, with its parsed selector.
#[derive(Clone, Debug)]
pub(crate) struct ClusterSetEntry {
    pub object: Arc<ManagedClusterSet>,
    pub rule: ClusterSetRule,
}

impl ClusterSetEntry {
    pub(crate) fn contains(&self, cluster: &ManagedCluster) -> bool {
        self.rule.contains(|key| cluster.labels().get(key).map(String::as_str))
    }

    /// With an invalid selector, the members of the cluster set are unknown.
    pub(crate) fn has_invalid_selector(&self) -> bool {
        matches!(self.rule, ClusterSetRule::Invalid(_))
    }
}

/// The namespaces that the cluster's cluster sets ask for, sorted by cluster set and name, each with the conditions
/// that the agent has reported for it.
pub(crate) fn managed_namespaces(
    cluster_sets: &BTreeMap<Arc<str>, ClusterSetEntry>,
    cluster: &ManagedCluster,
) -> Vec<ManagedNamespaceStatus> {
    let reported = cluster.status.iter().flat_map(|status| &status.managed_namespaces);
    let mut desired = Vec::new();
    for (set_name, cluster_set) in cluster_sets {
        let of_set = reported.clone().filter(|entry| *entry.cluster_set == **set_name);
        if cluster_set.has_invalid_selector() {
            desired.extend(of_set.cloned());
        } else if cluster_set.contains(cluster) {
            desired.extend(cluster_set.object.spec.managed_namespaces.iter().map(|namespace| {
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

fn default_selector(name: &str) -> Option<ClusterSetSelector> {
    let everything = ClusterSetSelector {
        selector_type: ClusterSetSelectorType::LabelSelector,
        label_selector: Some(LabelSelector::default()),
    };
    DEFAULT_CLUSTER_SETS
        .into_iter()
        .zip([ClusterSetSelector::default(), everything])
        .find(|(known, _)| *known == name)
        .map(|(_, selector)| selector)
}

pub(crate) async fn reconcile_cluster_set(
    client: &Client,
    cache: &Mutex<Cache>,
    settings: &Settings,
    name: Arc<str>,
) -> anyhow::Result<Requeue> {
    let cluster_sets = Objects::of::<ManagedClusterSet>(client);
    let cluster_set = cache.lock().cluster_sets.get(&name).cloned();
    match (cluster_set, default_selector(&name).filter(|_| settings.default_cluster_sets)) {
        (None, None) => {}
        (None, Some(cluster_selector)) => {
            let cluster_set = ManagedClusterSet::new(
                &name,
                ManagedClusterSetSpec { cluster_selector, ..Default::default() },
            );
            let _ = cluster_sets.create("", &cluster_set).await.context("creating the cluster set")?;
        }
        (Some(ClusterSetEntry { object, .. }), Some(selector))
            if object.spec.cluster_selector != selector
                && object.annotations().get(AUTO_UPDATE_ANNOTATION).is_none_or(|value| value != "false") =>
        {
            let patch = json!([
                {"op": "test", "path": "/metadata/resourceVersion", "value": object.resource_version()},
                {"op": "add", "path": "/spec/clusterSelector", "value": selector},
            ]);
            let _ = cluster_sets
                .patch(&Key::of(&object.metadata), &patch)
                .await
                .context("restoring the selector")?;
        }
        (Some(cluster_set), _) => {
            let members =
                cache.lock().clusters.values().filter(|cluster| cluster_set.contains(cluster)).count();
            let condition = match (&cluster_set.rule, members) {
                (ClusterSetRule::Invalid(why), _) => {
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
                &*cluster_set.object,
                cluster_set.object.status.as_ref().map(|status| &status.conditions),
                [condition],
            )
            .await?;
        }
    }
    Ok(Requeue::OnChange)
}

pub(crate) async fn reconcile_binding(
    client: &Client,
    cache: &Mutex<Cache>,
    key: Key,
) -> anyhow::Result<Requeue> {
    let Some(binding) = cache.lock().bindings.get(&key).cloned() else { return Ok(Requeue::OnChange) };
    let cluster_set = binding.spec.cluster_set.as_str();
    let condition = match cache.lock().cluster_sets.contains_key(cluster_set) {
        true => {
            Condition::new("Bound", true, "ClusterSetBound", format!("the cluster set {cluster_set} exists"))
        }
        false => Condition::new(
            "Bound",
            false,
            "ClusterSetNotFound",
            format!("there is no cluster set {cluster_set}"),
        ),
    };
    status::set(client, &*binding, binding.status.as_ref().map(|status| &status.conditions), [condition])
        .await?;
    Ok(Requeue::OnChange)
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use serde_json::Value;

    use super::*;
    use crate::testing::{self, FakeHub, cache_of, cluster};

    fn by_labels(selector: &Value) -> Value {
        json!({"clusterSelector": {"selectorType": "LabelSelector", "labelSelector": selector}})
    }

    fn cluster_set(name: &str, selector: &Value, namespaces: &[&str]) -> (Arc<str>, ClusterSetEntry) {
        let mut spec = by_labels(selector);
        spec["managedNamespaces"] = namespaces.iter().map(|name| json!({"name": name})).collect();
        testing::cluster_set(name, &spec)
    }

    #[test]
    fn namespaces_are_sorted_and_keep_what_the_agent_said_even_past_a_typo() {
        let mut cluster = cluster(true, "");
        let mut cluster_sets = BTreeMap::from([
            cluster_set("y", &json!({}), &["b", "a"]),
            cluster_set("x", &json!({}), &["c"]),
            cluster_set("z", &Value::Null, &["d"]),
        ]);
        let mut listed = managed_namespaces(&cluster_sets, &cluster);
        assert!(
            listed
                .iter()
                .map(|entry| format!("{}/{}", entry.cluster_set, entry.name))
                .eq(["x/c", "y/a", "y/b"])
        );

        listed[1]
            .conditions
            .set(Condition::new("NamespaceAvailable", true, "Why", ""), Timestamp::UNIX_EPOCH);
        cluster.status.as_mut().unwrap().managed_namespaces = listed.clone();
        cluster_sets.extend([cluster_set(
            "x",
            &json!({"matchExpressions": [{"key": "a", "operator": "Inn"}]}),
            &[],
        )]);
        assert_eq!(managed_namespaces(&cluster_sets, &cluster), listed);
    }

    #[tokio::test]
    async fn a_cluster_set_counts_the_clusters_that_its_selector_takes() {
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
            let hub = FakeHub::writable();
            let cache = cache_of(member);
            cache.lock().cluster_sets.extend([testing::cluster_set(name, &spec)]);
            reconcile_cluster_set(&hub.client, &cache, &Settings::default(), name.into()).await.unwrap();
            let write = hub.writes().remove(0);
            let message = write.body["status"]["conditions"][0]["message"].as_str().unwrap();
            let condition = format!("{}: {message}", write.last_condition());
            assert!(
                condition.starts_with(&format!("ClusterSetEmpty {expected}")),
                "{name} {spec}: {condition}"
            );
        }
    }

    #[tokio::test]
    async fn a_default_cluster_set_is_kept_unless_its_gate_or_its_annotation_says_no() {
        let exclusive = "ExclusiveClusterSetLabel";
        let status = "PATCH default/status";
        for (default_cluster_sets, annotation, expected) in [
            (true, None, &["POST v1beta2/managedclustersets"][..]),
            (false, None, &[]),
            (true, Some("true"), &["PATCH managedclustersets/default"]),
            (true, Some("false"), &[status]),
            (false, Some("true"), &[status]),
        ] {
            let hub = FakeHub::writable();
            let cache = cache_of(cluster(true, ""));
            if let Some(value) = annotation {
                let (name, mut edited) = cluster_set("default", &json!({}), &[]);
                let key = "cluster.open-cluster-management.io/autoupdate".to_owned();
                Arc::make_mut(&mut edited.object).annotations_mut().insert(key, value.into());
                cache.lock().cluster_sets.insert(name, edited);
            }
            let settings = Settings { default_cluster_sets, ..Settings::default() };
            reconcile_cluster_set(&hub.client, &cache, &settings, "default".into()).await.unwrap();
            let writes = hub.writes();
            assert!(writes.iter().map(|write| &write.summary).eq(expected), "{writes:?}");
            assert!(
                writes
                    .iter()
                    .all(|write| write.summary == status || write.body.to_string().contains(exclusive))
            );
        }
    }
}
