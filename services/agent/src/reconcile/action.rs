//! Decides what to do to an object that exists.

use serde_json::Value;

use crate::content::{Desired, Fingerprint, Marks, Novelty};

/// What is known about whether this manifest was applied to this object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum History {
    None,
    /// An earlier agent reported it to the hub as applied.
    Reported,
    /// This process saw it applied, and the object then had this fingerprint.
    Seen(Fingerprint),
}

/// The write that an existing object needs.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Upkeep {
    None,
    /// Only the owner reference or the agent's labels are wrong.
    Mark,
    /// This declared field has drifted, and maybe others.
    Repair(Vec<String>),
    /// The manifest has changed since the object was written.
    Update(Novelty),
    /// The object is from an earlier run of a Job or a hook.
    Recreate,
}

pub(super) fn upkeep(desired: &Desired, live: &Value, marks: Marks<'_>, history: History) -> Upkeep {
    if let Some(change) = desired.novelty(live, history != History::None) {
        Upkeep::Update(change)
    } else if history != History::Seen(desired.fingerprint(live))
        && let Some(field) = desired.difference(live)
    {
        Upkeep::Repair(field)
    } else if marks.owner.marks_on(live) == marks.state {
        Upkeep::None
    } else {
        Upkeep::Mark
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
        let desired = Desired::new(json!({"spec": "0.5"}), Kind::named("a.io/v1 Widget"), None).unwrap();
        let owner = owner();
        let state = MarkState { referenced: true, watched: true, owned: true };
        let annotations = desired.creation(Marks { owner: &owner, state })["metadata"]["annotations"].take();
        let unconverted = object(&["ours"], "0.5");
        let object = |applied_works, value| {
            let mut object = object(applied_works, value);
            object["metadata"]["annotations"] = annotations.clone();
            object
        };
        let seen = History::Seen(desired.fingerprint(&object(&[], "500m")));
        let repair = || Upkeep::Repair(vec!["spec".to_owned()]);
        for (live, history, expected) in [
            (unconverted.clone(), History::None, Upkeep::Update(Novelty::Body)),
            (unconverted, History::Reported, Upkeep::None),
            (object(&["ours"][..], "0.5"), History::None, Upkeep::None),
            (object(&["ours"], "0.5"), History::Reported, Upkeep::None),
            (object(&["ours"], "1"), History::Reported, repair()),
            (object(&["ours"], "500m"), seen, Upkeep::None),
            (object(&["ours"], "1"), seen, repair()),
            (object(&["other"], "500m"), seen, Upkeep::Mark),
        ] {
            assert_eq!(upkeep(&desired, &live, Marks { owner: &owner, state }, history), expected, "{live}");
        }
    }
}
