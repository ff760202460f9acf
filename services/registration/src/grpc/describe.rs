//! A cluster's state, and which step of joining is missing. No I/O.

use jiff::Timestamp;
use kube::ResourceExt;
use windrose_api::cluster::{
    CLOCK_SYNCED, CLUSTER_ACCEPTED, CLUSTER_AVAILABLE, KEEPS_DATA_FEATURE, ManagedCluster,
};
use windrose_api::condition::ConditionStatus;
use windrose_api::work::DELETING;
use windrose_grpc_server::{StoredResource, convert};
use windrose_proto::v1::{self, ClusterState};

use crate::cache::Cache;
use crate::{lenient, metadata, status};

/// A ManagedCluster as it was read with a caller's token, both parsed and as it is stored.
pub(super) struct StoredCluster {
    pub object: ManagedCluster,
    stored: StoredResource,
}

/// What the cache knows about a cluster's agent, beyond the ManagedCluster.
#[derive(Clone, Copy, Default)]
struct AgentActivity {
    has_open_csr: bool,
    lease_age_seconds: Option<i64>,
}

impl StoredCluster {
    pub(super) fn new(stored: StoredResource) -> Self {
        let object = ManagedCluster {
            metadata: stored.object_meta.clone(),
            spec: lenient::spec(stored.field("/spec")).unwrap_or_default(),
            status: lenient::status(stored.field("/status")),
        };
        Self { object, stored }
    }

    pub(super) fn into_message(self, cache: &Cache, now: Timestamp) -> v1::Cluster {
        let Self { object, stored } = &self;
        let name = self.object.name_any();
        let renewed = cache.heartbeats.get(name.as_str()).and_then(|heartbeat| heartbeat.renew_time());
        let activity = AgentActivity {
            has_open_csr: cache.open_csrs_of(&name).any(|(_, csr)| {
                !csr.is_renewal()
                    && csr.object.metadata.uid.as_ref()
                        != object.annotations().get(metadata::APPROVED_REQUEST_ANNOTATION)
            }),
            lease_age_seconds: renewed.map(|renew_time| now.duration_since(renew_time).as_secs()),
        };
        let (state, message) = state_and_message(object, activity);
        let is_waiting = matches!(state, ClusterState::Joining | ClusterState::Unreachable);
        let unsigned_request = cache.unsigned_csr(&name, now).filter(|_| is_waiting);
        let message = unsigned_request.map_or(message, |request| {
            format!("its request {request} is approved, but the hub has not signed it")
        });
        let reported = object.status.clone().unwrap_or_default();
        let taints = object.spec.taints.iter();
        v1::Cluster {
            metadata: stored.metadata.clone(),
            conditions: convert::conditions(&reported.conditions),
            state: state.into(),
            message,
            kubernetes_version: reported.version.unwrap_or_default().kubernetes,
            taints: taints
                .map(|taint| v1::Taint {
                    key: taint.key.clone(),
                    value: taint.value.clone(),
                    effect: format!("{:?}", taint.effect),
                })
                .collect(),
            keeps_data: reported.agent_features.iter().any(|feature| feature == KEEPS_DATA_FEATURE),
            orphans: super::orphans::messages(object),
            unsigned_request: unsigned_request.unwrap_or_default().to_owned(),
            document: self.stored.document,
        }
    }
}

fn state_and_message(cluster: &ManagedCluster, activity: AgentActivity) -> (ClusterState, String) {
    use ClusterState::{Available, Denied, Joining, Pending, Removing, Unavailable, Unreachable};
    let condition = |r#type| status::condition(cluster, r#type);
    let accepted = condition(CLUSTER_ACCEPTED);
    let available = condition(CLUSTER_AVAILABLE);
    let has_reported = condition(windrose_api::cluster::CLUSTER_JOINED).is_some();
    let (state, message) = match (available.map(|condition| condition.status), condition(CLOCK_SYNCED)) {
        _ if cluster.metadata.deletion_timestamp.is_some() => {
            (Removing, condition(DELETING).map_or("", |deleting| &deleting.message))
        }
        _ if !cluster.spec.hub_accepts_client
            && (accepted.is_some() || cluster.annotations().contains_key(metadata::DENIED_ANNOTATION)) =>
        {
            (Denied, "")
        }
        _ if !cluster.spec.hub_accepts_client && activity.has_open_csr => (Pending, "awaiting acceptance"),
        _ if !cluster.spec.hub_accepts_client => (Pending, "awaiting acceptance; no agent has asked yet"),
        (Some(ConditionStatus::True), _) if activity.has_open_csr => {
            (Available, "another agent asks for this name")
        }
        _ if activity.has_open_csr => (Pending, "accepted, but its agent's request awaits approval"),
        _ if !status::is_true(cluster, CLUSTER_ACCEPTED) => (
            Joining,
            accepted
                .filter(|condition| condition.reason == "Error")
                .map_or("the hub is setting up its access", |condition| &condition.message),
        ),
        (Some(ConditionStatus::True), Some(clock)) if clock.is_false() => (Available, &*clock.message),
        (Some(ConditionStatus::True), _) => (Available, ""),
        (Some(ConditionStatus::False), _) => {
            (Unavailable, available.map_or("", |condition| &condition.message))
        }
        (_, Some(clock)) if clock.is_false() => (Unreachable, &*clock.message),
        (Some(ConditionStatus::Unknown), _) if has_reported => {
            return (Unreachable, activity.lease_age_seconds.map_or("it has no lease".to_owned(), lease_age));
        }
        _ => (Joining, "waiting for its agent to connect"),
    };
    (state, message.to_owned())
}

fn lease_age(seconds: i64) -> String {
    let units = [(86_400, "days"), (3_600, "h"), (60, "min")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, "s"));
    format!("lease {} {unit} old", seconds.max(0) / length)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::cluster;

    #[test]
    fn a_cluster_says_which_step_is_missing() {
        let member =
            "HubAcceptedManagedCluster=True ManagedClusterJoined=True ManagedClusterConditionAvailable";
        for (accepted, conditions, has_open_csr, expected) in [
            (false, String::new(), true, "Pending: awaiting acceptance"),
            (false, String::new(), false, "Pending: awaiting acceptance; no agent has asked yet"),
            (true, String::new(), true, "Pending: accepted, but its agent's request awaits approval"),
            (true, String::new(), false, "Joining: the hub is setting up its access"),
            (
                true,
                "HubAcceptedManagedCluster=True".into(),
                false,
                "Joining: waiting for its agent to connect",
            ),
            (true, format!("{member}=True"), false, "Available: "),
            (true, format!("{member}=True"), true, "Available: another agent asks for this name"),
            (true, format!("{member}=False"), false, "Unavailable: because"),
            (true, format!("{member}=Unknown"), false, "Unreachable: lease 6 min old"),
            (false, format!("{member}=True"), false, "Denied: "),
        ] {
            let (state, message) = state_and_message(
                &cluster(accepted, &conditions),
                AgentActivity { has_open_csr, lease_age_seconds: Some(400) },
            );
            assert_eq!(format!("{state:?}: {message}"), expected);
        }
    }
}
