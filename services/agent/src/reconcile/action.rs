//! Decides what to do to an object that exists.

use serde_json::Value;

use crate::content::{DesiredObject, Fingerprint, ManifestChange, OwnershipMarks};

/// What is known about whether this manifest was applied to this object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ApplyHistory {
    None,
    /// An earlier agent reported it to the hub as applied.
    Reported,
    /// This process saw it applied, and the object then had this fingerprint.
    Seen(Fingerprint),
}

/// The write that an existing object needs.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum SyncAction {
    None,
    /// Only the owner reference or the agent's labels are wrong.
    Mark,
    /// This declared field has drifted, and maybe others.
    Repair(Vec<String>),
    /// The manifest has changed since the object was written.
    Update(ManifestChange),
    /// The object is from an earlier run of a Job or a hook.
    Recreate,
}

pub(super) fn decide(
    desired: &DesiredObject,
    live: &Value,
    marks: OwnershipMarks<'_>,
    history: ApplyHistory,
) -> SyncAction {
    if let Some(change) = desired.pending_change(live, history != ApplyHistory::None) {
        SyncAction::Update(change)
    } else if history != ApplyHistory::Seen(desired.fingerprint(live))
        && let Some(field) = desired.difference(live)
    {
        SyncAction::Repair(field)
    } else if marks.owner.marks_on(live) == marks.state {
        SyncAction::None
    } else {
        SyncAction::Mark
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::Kind;
    use crate::content::{MarkState, Owner, WATCH_LABEL};

    fn owner() -> Owner {
        Owner { name: "ours".into(), uid: "ours".to_owned(), ..Owner::default() }
    }

    /// A labelled object that these AppliedManifestWorks own.
    fn object(applied_works: &[&str], value: &str) -> Value {
        let api = "work.open-cluster-management.io/v1";
        let reference =
            |name| json!({"apiVersion": api, "kind": "AppliedManifestWork", "name": name, "uid": name});
        let owners: Vec<_> = applied_works.iter().map(reference).collect();
        json!({"metadata": {"uid": "u", "labels": {WATCH_LABEL: "true"}, "ownerReferences": owners},
               "spec": value})
    }

    #[test]
    fn an_object_is_written_only_for_a_reason() {
        let desired =
            DesiredObject::new(json!({"spec": "0.5"}), Kind::named("a.io/v1 Widget"), None).unwrap();
        let owner = owner();
        let state = MarkState { referenced: true, watched: true, owned: true };
        let annotations =
            desired.create_body(OwnershipMarks { owner: &owner, state })["metadata"]["annotations"].take();
        let unconverted = object(&["ours"], "0.5");
        let object = |applied_works, value| {
            let mut object = object(applied_works, value);
            object["metadata"]["annotations"] = annotations.clone();
            object
        };
        let seen = ApplyHistory::Seen(desired.fingerprint(&object(&[], "500m")));
        let repair = || SyncAction::Repair(vec!["spec".to_owned()]);
        for (live, history, expected) in [
            (unconverted.clone(), ApplyHistory::None, SyncAction::Update(ManifestChange::Body)),
            (unconverted, ApplyHistory::Reported, SyncAction::None),
            (object(&["ours"][..], "0.5"), ApplyHistory::None, SyncAction::None),
            (object(&["ours"], "0.5"), ApplyHistory::Reported, SyncAction::None),
            (object(&["ours"], "1"), ApplyHistory::Reported, repair()),
            (object(&["ours"], "500m"), seen, SyncAction::None),
            (object(&["ours"], "1"), seen, repair()),
            (object(&["other"], "500m"), seen, SyncAction::Mark),
        ] {
            assert_eq!(
                decide(&desired, &live, OwnershipMarks { owner: &owner, state }, history),
                expected,
                "{live}"
            );
        }
    }
}
