//! The part of a replica set's status that must survive a restore from a backup, which drops the status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, Serialize};
use windrose_api::work::{DeliveryMode, ReplicaSetStatus, RevisionHistoryEntry};
use windrose_controller::Key;

/// A copy of the status fields that a rollout cannot do without. It is stored as JSON in the replica set's annotation
/// [`Checkpoint::ANNOTATION`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    /// `<namespace>/<name>`. A copy of the replica set under another name must not inherit its history.
    replica_set: String,
    delivery: Option<DeliveryMode>,
    current_revision: Option<String>,
    update_revision: String,
    history: Vec<RevisionHistoryEntry>,
    aborted_time: Option<Time>,
    abort_cause: Option<String>,
    observed_retry: Option<i64>,
}

impl Checkpoint {
    pub const ANNOTATION: &str = "windrose.dev/checkpoint";

    /// `None` for a status that fan-out has not written yet.
    pub fn of(key: &Key, uid: &str, status: &ReplicaSetStatus) -> Option<Self> {
        let mut history = status.history.clone();
        for entry in &mut history {
            entry.stored_under.get_or_insert_with(|| uid.to_owned());
        }
        Some(Self {
            replica_set: key.to_string(),
            delivery: status.delivery,
            current_revision: status.current_revision.clone(),
            update_revision: status.update_revision.clone()?,
            history,
            aborted_time: status.aborted_time.clone(),
            abort_cause: status.abort_cause.clone(),
            observed_retry: status.observed_retry,
        })
    }

    /// Returns `status` with the lost fields filled in, or `None` if nothing was lost.
    pub fn restore(&self, key: &Key, status: &ReplicaSetStatus) -> Option<ReplicaSetStatus> {
        (status.update_revision.is_none() && self.replica_set == key.to_string()).then(|| ReplicaSetStatus {
            delivery: self.delivery,
            current_revision: self.current_revision.clone(),
            update_revision: Some(self.update_revision.clone()),
            history: self.history.clone(),
            aborted_time: self.aborted_time.clone(),
            abort_cause: self.abort_cause.clone(),
            observed_retry: self.observed_retry,
            ..status.clone()
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_stored_form_restores_a_lost_status_of_the_same_replica_set_only() {
        let entry = json!({"number": 1, "revision": "a", "time": "2026-01-01T00:00:00Z",
            "traceId": "", "storedUnder": "old"});
        let mut stored = json!({"delivery": "Direct", "currentRevision": "a", "updateRevision": "b", "history": [entry],
                                "abortedTime": "2026-01-01T00:00:00Z", "abortCause": "it broke", "observedRetry": 2});
        let status: ReplicaSetStatus = serde_json::from_value(stored.clone()).unwrap();
        stored["replicaSet"] = "shop/web".into();
        let key = Key::new("shop", "web");
        let checkpoint = Checkpoint::of(&key, "new", &status).unwrap();
        assert_eq!(json!(checkpoint), stored);
        assert_eq!(checkpoint.restore(&key, &status), None);
        assert_eq!(checkpoint.restore(&Key::new("shop", "copy"), &ReplicaSetStatus::default()), None);
        assert_eq!(checkpoint.restore(&key, &ReplicaSetStatus::default()), Some(status));
    }
}
