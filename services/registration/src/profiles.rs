//! One ClusterProfile for each cluster, in each namespace that may use it.

use anyhow::Context;
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use windrose_api::cluster::{
    CLUSTER_AVAILABLE, CLUSTER_JOINED, CLUSTER_NAME_LABEL, CLUSTER_SET_LABEL, ClusterProfile,
    ClusterProfileStatus, ManagedCluster, ProfileProperty,
};
use windrose_api::condition::Condition;
use windrose_controller::{Key, Objects, Preconditions, Requeue, Watch, WatchEvent};
use windrose_telemetry::Readiness;

use crate::cache::{Cache, without_managed_fields};
use crate::status;

const MANAGER: &str = "open-cluster-management";
const MIRRORED: [(&str, &str); 2] = [(CLUSTER_AVAILABLE, "ControlPlaneHealthy"), (CLUSTER_JOINED, "Joined")];

pub(crate) fn run_watch<'a>(
    client: &Client,
    readiness: &Readiness,
    cache: &'a Mutex<Cache>,
) -> impl Future<Output = ()> + use<'a> {
    Watch::of::<ClusterProfile>(client).feed(readiness, |event| {
        let mut cache = cache.lock();
        let key = match event {
            WatchEvent::Seen(key, profile) => {
                cache.profiles.entry(key).insert_entry(without_managed_fields(profile)).key().clone()
            }
            WatchEvent::Gone(key) | WatchEvent::Unreadable(key, _) => {
                cache.profiles.remove(&key);
                key
            }
            WatchEvent::Synced | WatchEvent::Interrupted(_) => return,
        };
        cache.queues.profiles.iter().for_each(|queue| queue.add(key.clone()));
    })
}

pub(crate) async fn reconcile(client: &Client, cache: &Mutex<Cache>, key: Key) -> anyhow::Result<Requeue> {
    let (member, profile, is_membership_unknown) = {
        let cache = cache.lock();
        let bindings = cache.bindings.range(Key::new(key.namespace.clone(), "")..);
        let bindings = bindings.take_while(|(binding, _)| binding.namespace == key.namespace);
        let mut bound_cluster_sets =
            bindings.filter_map(|(_, binding)| cache.cluster_sets.get(binding.spec.cluster_set.as_str()));
        let cluster =
            cache.clusters.get(&key.name).filter(|cluster| cluster.metadata.deletion_timestamp.is_none());
        let member = cluster
            .filter(|cluster| bound_cluster_sets.clone().any(|cluster_set| cluster_set.contains(cluster)))
            .cloned();
        (
            member,
            cache.profiles.get(&key).cloned(),
            cluster.is_some() && bound_cluster_sets.any(|cluster_set| cluster_set.has_invalid_selector()),
        )
    };
    let profiles = Objects::of::<ClusterProfile>(client);
    let written = match (member, profile) {
        (_, Some(profile)) if profile.spec.cluster_manager.name != MANAGER => Ok(()),
        (None, Some(profile)) if !is_membership_unknown => {
            profiles.delete(&key, Preconditions::of(&profile.metadata).uid, None).await.map(drop)
        }
        (None, _) => Ok(()),
        (Some(cluster), None) => {
            let profile = json!({
                "apiVersion": "multicluster.x-k8s.io/v1alpha1",
                "kind": "ClusterProfile",
                "metadata": {"name": key.name, "labels": labels(&cluster)},
                "spec": {"clusterManager": {"name": MANAGER}, "displayName": key.name},
            });
            profiles.create(&key.namespace, &profile).await.map(drop)
        }
        (Some(cluster), Some(profile)) => update(&profiles, &key, &cluster, &profile).await,
    };
    written.context("writing the profile").map(|()| Requeue::OnChange)
}

/// Makes at most one write. Its watch event enqueues the profile again for the next.
async fn update(
    profiles: &Objects,
    key: &Key,
    cluster: &ManagedCluster,
    profile: &ClusterProfile,
) -> kube::Result<()> {
    let preconditions = Preconditions::of(&profile.metadata);
    let labels = labels(cluster);
    if labels.as_object().into_iter().flatten().any(|(key, value)| json!(profile.labels().get(key)) != *value)
    {
        return profiles.merge(key, preconditions, json!({"metadata": {"labels": labels}})).await.map(drop);
    }
    let old = profile.status.clone().unwrap_or_default();
    let new = mirrored(cluster, old.clone());
    if new != old {
        let fields =
            json!({"conditions": new.conditions, "version": new.version, "properties": new.properties});
        let _ = profiles.merge_status(key, preconditions, fields).await?;
    }
    Ok(())
}

fn labels(cluster: &ManagedCluster) -> Value {
    json!({
        "x-k8s.io/cluster-manager": MANAGER,
        "multicluster.x-k8s.io/clusterset": cluster.labels().get(CLUSTER_SET_LABEL).map_or("", String::as_str),
        CLUSTER_NAME_LABEL: cluster.name_any(),
    })
}

/// Copies the cluster's status into the profile's, and keeps what other controllers have written there.
fn mirrored(cluster: &ManagedCluster, mut status: ClusterProfileStatus) -> ClusterProfileStatus {
    for (source, r#type) in MIRRORED {
        let Some(source) = status::condition(cluster, source) else { continue };
        let copy = Condition { r#type: r#type.to_owned(), observed_generation: None, ..source.clone() };
        match status.conditions.iter_mut().find(|condition| condition.r#type == r#type) {
            Some(old) => *old = copy,
            None => status.conditions.push(copy),
        }
    }
    let reported = cluster.status.clone().unwrap_or_default();
    let claims =
        reported.cluster_claims.into_iter().filter(|claim| !claim.name.is_empty() && !claim.value.is_empty());
    let properties = claims.map(|claim| ProfileProperty {
        name: claim.name,
        value: claim.value,
        last_observed_time: None,
    });
    let version = reported.version.filter(|version| !version.kubernetes.is_empty());
    ClusterProfileStatus { version, properties: properties.collect(), ..status }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::testing::{FakeHub, RecordedWrite, cache_of, cluster, cluster_set};

    /// The writes for the cluster `a` of the cluster set `own`, in a namespace that is bound to the cluster set
    /// `bound`.
    async fn writes(bound: &str, manager: Option<&str>) -> Vec<RecordedWrite> {
        let mut member =
            json!(cluster(true, "ManagedClusterConditionAvailable=False ManagedClusterJoined=True"));
        member["metadata"]["labels"] = json!({CLUSTER_SET_LABEL: "own"});
        member["status"]["version"] = json!({"kubernetes": "v1.2.3"});
        member["status"]["clusterClaims"] = json!([{"name": "zone", "value": "north"}]);
        let member: ManagedCluster = serde_json::from_value(member).unwrap();
        let profile = json!({"metadata": {"labels": labels(&member)},
            "spec": {"clusterManager": {"name": manager}}});
        let hub = FakeHub::writable();
        let cache = cache_of(member);
        let key = Key::new("team", "a");
        {
            let mut cache = cache.lock();
            cache.cluster_sets.extend(["own", "other"].map(|name| cluster_set(name, &json!({}))));
            for (namespace, cluster_set) in [("team", bound), ("team-b", "own")] {
                let binding =
                    serde_json::from_value(json!({"metadata": {}, "spec": {"clusterSet": cluster_set}}));
                cache.bindings.insert(Key::new(namespace, cluster_set), Arc::new(binding.unwrap()));
            }
            let profile = manager.map(|_| Arc::new(serde_json::from_value(profile).unwrap()));
            cache.profiles.extend(profile.map(|profile| (key.clone(), profile)));
        }
        reconcile(&hub.client, &cache, key).await.unwrap();
        hub.writes()
    }

    #[tokio::test]
    async fn a_member_of_a_bound_cluster_set_has_a_profile_and_another_managers_is_left_alone() {
        for (bound, manager, expected) in [
            ("own", None, &["POST team/clusterprofiles"][..]),
            ("other", None, &[]),
            ("other", Some(MANAGER), &["DELETE clusterprofiles/a"]),
            ("other", Some("another"), &[]),
            ("own", Some("another"), &[]),
        ] {
            let writes = writes(bound, manager).await;
            assert!(
                writes.iter().map(|write| &write.summary).eq(expected),
                "{bound} {manager:?}: {writes:?}"
            );
        }
    }

    #[tokio::test]
    async fn a_profile_mirrors_its_cluster() {
        let created = writes("own", None).await.remove(0).body;
        let labels = json!({"x-k8s.io/cluster-manager": "open-cluster-management",
            "multicluster.x-k8s.io/clusterset": "own", "open-cluster-management.io/cluster-name": "a"});
        assert_eq!(created["metadata"], json!({"name": "a", "labels": labels}));
        assert_eq!(created["spec"]["clusterManager"]["name"], "open-cluster-management");
        let status = writes("own", Some(MANAGER)).await.remove(0).body["status"].take();
        assert_eq!(status["version"], json!({"kubernetes": "v1.2.3"}));
        assert_eq!(status["properties"], json!([{"name": "zone", "value": "north"}]));
        let conditions =
            [0, 1].map(|index| ["type", "status"].map(|field| &status["conditions"][index][field]));
        assert_eq!(conditions, [["ControlPlaneHealthy", "False"], ["Joined", "True"]]);
    }
}
