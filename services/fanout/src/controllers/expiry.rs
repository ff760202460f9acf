//! The controller that deletes a ManifestWork `ttlSecondsAfterFinished` after it became Complete. It skips the works of
//! replica sets, which would only be created, and run, again.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use kube::Client;
use parking_lot::Mutex;
use windrose_api::work::{COMPLETE, ManifestWork, REPLICA_SET_LABEL};
use windrose_controller::{Key, Objects, Peers, Queue, Requeue, Watch, WatchEvent};
use windrose_telemetry::Readiness;

const WORKERS: usize = 4;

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

/// Deletes expired works. It has its own watch, cache and queue, and shares nothing with the rollouts.
pub(crate) struct ExpiryController {
    client: Client,
    works: Objects,
    expiries: Mutex<HashMap<Key, Expiry>>,
}

impl ExpiryController {
    pub(crate) fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            works: Objects::of::<ManifestWork>(client),
            expiries: Mutex::default(),
        }
    }

    /// Runs for as long as the future is polled.
    pub(crate) async fn run(self, peers: &Peers) {
        let (queue, runner) = Queue::new("expired-works");
        // Each deletion depends on one work alone, so nothing has to wait for the initial list.
        let watch = Watch::of::<ManifestWork>(&self.client)
            .labels(&format!("!{REPLICA_SET_LABEL}"))
            .feed(&Readiness::default(), |event| self.update(event, &queue));
        let runner = runner.shared(peers, || self.expiries.lock().keys().cloned().collect());
        tokio::join!(watch, runner.run(WORKERS, |key| self.reconcile(key)));
    }

    fn update(&self, event: WatchEvent<ManifestWork>, queue: &Queue<Key>) {
        let (key, expiry) = match event {
            WatchEvent::Seen(key, work) => (key, Expiry::of(work)),
            WatchEvent::Gone(key) | WatchEvent::Unreadable(key, _) => (key, None),
            WatchEvent::Synced | WatchEvent::Interrupted(_) => return,
        };
        if let Some(expiry) = expiry {
            self.expiries.lock().insert(key.clone(), expiry);
            queue.add(key);
        } else {
            self.expiries.lock().remove(&key);
        }
    }

    async fn reconcile(&self, key: Key) -> anyhow::Result<Requeue> {
        let Some(expiry) = self.expiries.lock().get(&key).cloned() else { return Ok(Requeue::OnChange) };
        if let Ok(wait) = expiry.at.duration_since(Timestamp::now()).try_into() {
            return Ok(Requeue::After(wait));
        }
        if self.works.delete(&key, &expiry.uid, Some(&expiry.resource_version)).await? {
            tracing::info!(work = %key, "deleted a Complete work whose TTL has expired");
        }
        Ok(Requeue::OnChange)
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
