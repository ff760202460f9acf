//! Deletes a work `ttlSecondsAfterFinished` after it became Complete.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use kube::Client;
use parking_lot::Mutex;
use windrose_api::work::{COMPLETE, ManifestWork, REPLICA_SET_LABEL};
use windrose_controller::{Key, Objects, Peers, Queue, Requeue, Watch, WatchEvent};
use windrose_telemetry::Readiness;

/// When a Complete work is to be deleted, with the preconditions of the deletion.
#[derive(Clone, Debug, PartialEq)]
struct Expiry {
    at: Timestamp,
    uid: String,
    /// A work that has changed since may no longer be due.
    resource_version: String,
}

impl Expiry {
    fn of(work: ManifestWork) -> Option<Self> {
        let ttl = work.spec.delete_option?.ttl_seconds_after_finished.filter(|&ttl| ttl >= 0)?;
        let finished = work
            .status?
            .conditions
            .get(COMPLETE)
            .filter(|condition| condition.is_true())?
            .last_transition_time;
        work.metadata.deletion_timestamp.is_none().then_some(Self {
            at: finished.checked_add(SignedDuration::from_secs(ttl)).ok()?,
            uid: work.metadata.uid?,
            resource_version: work.metadata.resource_version?,
        })
    }
}

/// Skips the works of replica sets, which would only be created, and run, again.
pub(crate) fn run(client: &Client, peers: &Peers) -> impl Future<Output = ()> + use<> {
    let (queue, runner) = Queue::new("expired-works");
    let due = Arc::new(Mutex::new(HashMap::<Key, Expiry>::new()));
    let index = due.clone();
    let watch = Watch::of::<ManifestWork>(client).labels(&format!("!{REPLICA_SET_LABEL}"));
    // Each deletion depends on one work alone, so nothing has to wait for the initial list.
    let watch = watch.feed(&Readiness::default(), move |change| {
        let (key, expiry) = match change {
            WatchEvent::Seen(key, work) => (key, Expiry::of(work)),
            WatchEvent::Gone(key) | WatchEvent::Unreadable(key, _) => (key, None),
            WatchEvent::Synced | WatchEvent::Interrupted(_) => return,
        };
        index.lock().remove(&key);
        if let Some(expiry) = expiry {
            index.lock().insert(key.clone(), expiry);
            queue.add(key);
        }
    });
    let works = Objects::of::<ManifestWork>(client);
    let peers = peers.clone();
    async move {
        let expire = async |key: Key| {
            let Some(expiry) = due.lock().get(&key).cloned() else { return Ok(Requeue::OnChange) };
            if let Ok(wait) = expiry.at.duration_since(Timestamp::now()).try_into() {
                return Ok(Requeue::After(wait));
            }
            if works.delete(&key, &expiry.uid, Some(&expiry.resource_version)).await? {
                tracing::info!(work = %key, "deleted a Complete work whose TTL has expired");
            }
            Ok(Requeue::OnChange)
        };
        let runner = runner.shared(&peers, || due.lock().keys().cloned().collect());
        tokio::join!(watch, runner.run(4, &expire));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The second at which a work expires whose condition changed at second 100.
    fn expires(ttl: &Value, condition: &str, deleted: Option<Timestamp>) -> Option<i64> {
        let (r#type, status) = condition.split_once('=').unwrap();
        let work = json!({
            "metadata": {"uid": "work", "resourceVersion": "7", "deletionTimestamp": deleted},
            "spec": {"deleteOption": {"propagationPolicy": "Foreground", "ttlSecondsAfterFinished": ttl}},
            "status": {"conditions": [{"type": r#type, "status": status, "reason": "Why", "message": "",
                                       "lastTransitionTime": Timestamp::constant(100, 0)}]},
        });
        Expiry::of(serde_json::from_value(work).unwrap()).map(|expiry| expiry.at.as_second())
    }

    #[test]
    fn only_a_complete_work_with_a_time_to_live_expires() {
        for (ttl, condition, expected) in [
            (json!(30), "Complete=True", Some(130)),
            (json!(0), "Complete=True", Some(100)),
            (json!(null), "Complete=True", None),
            (json!(-1), "Complete=True", None),
            (json!(i64::MAX), "Complete=True", None),
            (json!(30), "Complete=False", None),
            (json!(30), "Available=True", None),
        ] {
            assert_eq!(expires(&ttl, condition, None), expected, "{ttl} {condition}");
        }
        assert_eq!(expires(&json!(30), "Complete=True", Some(Timestamp::UNIX_EPOCH)), None);
    }
}
