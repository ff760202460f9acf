//! Keeps the garbage collector from deleting PersistentVolumeClaims along with an object that owns them.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use serde_json::{Value, json};
use windrose_controller::{Key, Objects, Preconditions, WriteOutcome};

use super::Reconciler;
use crate::cluster::{Error, LiveObject, Result, TrackedObject};

const WHEN_DELETED: &str = "/spec/persistentVolumeClaimRetentionPolicy/whenDeleted";

impl Reconciler {
    /// Removes the object's owner reference from claims. A StatefulSet can own its claims, and an operator may make a
    /// custom resource the owner of those that it creates.
    ///
    /// After a write for a StatefulSet this fails as stale, so that the next attempt sees what its controller has done.
    /// For a custom resource it succeeds, so that the deletion follows before the operator restores its references.
    /// It also fails as stale if a claim changed before its write, since that claim still has the reference.
    pub(super) async fn detach_claims(
        &self,
        tracked: &TrackedObject,
        live: &LiveObject,
        object: &Value,
    ) -> Result<()> {
        let target = &tracked.target;
        let is_stateful_set = target.kind.group_kind() == ("apps", "StatefulSet");
        if !target.kind.namespaced || (target.kind.is_built_in() && !is_stateful_set) {
            return Ok(());
        }
        // The StatefulSet controller would restore the owner references for as long as it sees this policy.
        if is_stateful_set && object.pointer(WHEN_DELETED).is_some_and(|policy| policy == "Delete") {
            let patch = json!({"spec": {"persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain"}}});
            tracked.write(self.api.merge(target, live.preconditions(), patch)).await?;
            return Err(Error::Conflict);
        }
        if is_stateful_set && controller_lags(object) {
            return Err(Error::Conflict);
        }
        let claims = Objects::of::<PersistentVolumeClaim>(self.api.client());
        let failed = |error| Error::new(error, None);
        let mut outcome = Ok(());
        for claim in claims.list_metadata(&target.key.namespace, "").await.map_err(failed)? {
            let owners = claim.owner_references.as_deref().unwrap_or_default();
            let others: Vec<_> = owners.iter().filter(|owner| owner.uid != live.uid).collect();
            if others.len() < owners.len() {
                tracing::info!(object = %target, claim = claim.name, "keeping a PersistentVolumeClaim that the object owns");
                let patch = json!({"metadata": {"ownerReferences": others}});
                let written =
                    claims.merge(&Key::of(&claim), Preconditions::of(&claim), patch).await.map_err(failed)?;
                if is_stateful_set || written == WriteOutcome::Stale {
                    outcome = Err(Error::Conflict);
                }
            }
        }
        outcome
    }
}

/// Whether the StatefulSet's controller may still act on an earlier spec, and so give its claims an owner.
fn controller_lags(stateful_set: &Value) -> bool {
    let observed = stateful_set["status"]["observedGeneration"].as_i64();
    stateful_set["spec"]["volumeClaimTemplates"].is_array()
        && observed.is_some_and(|observed| Some(observed) < stateful_set["metadata"]["generation"].as_i64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_controller_that_has_seen_an_earlier_spec_with_claims_is_waited_for() {
        for (templates, observed, expected) in [
            (json!([{}]), json!(1), true),
            (json!([{}]), json!(2), false),
            (json!([{}]), Value::Null, false),
            (Value::Null, json!(1), false),
        ] {
            let stateful_set = json!({"metadata": {"generation": 2}, "spec": {"volumeClaimTemplates": templates},
                                      "status": {"observedGeneration": observed}});
            assert_eq!(controller_lags(&stateful_set), expected, "{stateful_set}");
        }
    }
}
