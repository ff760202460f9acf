//! The taints and finalizers that a cluster should have. No I/O.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde_json::{Value, json};
use windrose_api::cluster::{
    CLUSTER_AVAILABLE, ManagedCluster, Taint, TaintEffect, UNAVAILABLE_TAINT, UNREACHABLE_TAINT,
};
use windrose_api::condition::ConditionStatus;

use crate::options::Settings;
use crate::{metadata, status};

/// The merge patch that sets them, or `None` if the cluster needs no change.
pub(super) fn patch(cluster: &ManagedCluster, settings: &Settings, now: Timestamp) -> Option<Value> {
    let needed = [
        (metadata::CONTENT_FINALIZER, !settings.gc_resources.is_empty()),
        (metadata::ACCESS_FINALIZER, cluster.spec.hub_accepts_client),
    ];
    let mut finalizers = cluster.finalizers().to_vec();
    for (finalizer, is_needed) in needed {
        if is_needed && !finalizers.iter().any(|name| name == finalizer) {
            finalizers.push(finalizer.to_owned());
        }
    }
    let taints = taints(cluster, now);
    (finalizers != cluster.finalizers() || taints != cluster.spec.taints)
        .then(|| json!({"metadata": {"finalizers": finalizers}, "spec": {"taints": taints}}))
}

fn taints(cluster: &ManagedCluster, now: Timestamp) -> Vec<Taint> {
    let desired = match status::condition(cluster, CLUSTER_AVAILABLE).map(|condition| condition.status) {
        Some(ConditionStatus::True) => None,
        Some(ConditionStatus::False) => Some(UNAVAILABLE_TAINT),
        // A new cluster gets its taint along with its finalizers, so this one has lost its status, as in a restore from
        // a backup. A taint would evict its workloads, so the heartbeat controller decides.
        None if cluster.spec.hub_accepts_client
            && cluster.finalizers().iter().any(|name| name == metadata::ACCESS_FINALIZER) =>
        {
            return cluster.spec.taints.clone();
        }
        Some(ConditionStatus::Unknown) | None => Some(UNREACHABLE_TAINT),
    };
    let mut taints = cluster.spec.taints.clone();
    taints.retain(|taint| {
        Some(taint.key.as_str()) == desired
            || ![UNAVAILABLE_TAINT, UNREACHABLE_TAINT].contains(&taint.key.as_str())
    });
    if let Some(key) = desired.filter(|key| taints.iter().all(|taint| taint.key != *key)) {
        let key = key.to_owned();
        let value = String::new();
        taints.push(Taint { key, value, effect: TaintEffect::NoSelect, time_added: Some(Time(now)) });
    }
    taints
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::cluster;

    #[test]
    fn availability_decides_one_taint_and_leaves_the_others() {
        let own = Taint {
            key: "own".into(),
            value: String::new(),
            effect: TaintEffect::NoSelectIfNew,
            time_added: None,
        };
        let mut previous = vec![own];
        for (available, expected) in [
            ("", &["own", UNREACHABLE_TAINT][..]),
            ("ManagedClusterConditionAvailable=False", &["own", UNAVAILABLE_TAINT]),
            ("ManagedClusterConditionAvailable=Unknown", &["own", UNREACHABLE_TAINT]),
            ("ManagedClusterConditionAvailable=True", &["own"]),
        ] {
            let mut cluster = cluster(false, available);
            cluster.spec.taints = previous;
            cluster.spec.taints = taints(&cluster, Timestamp::UNIX_EPOCH);
            assert!(cluster.spec.taints.iter().map(|taint| &taint.key).eq(expected), "{available}");
            assert!(cluster.spec.taints[1..].iter().all(|taint| taint.effect == TaintEffect::NoSelect));
            assert_eq!(patch(&cluster, &Settings::default(), Timestamp::MAX), None);
            previous = cluster.spec.taints;
        }
    }
}
