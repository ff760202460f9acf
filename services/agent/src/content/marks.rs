//! What the agent adds to an object: an owner reference to its AppliedManifestWork, and two labels.

use std::sync::Arc;

use serde_json::{Value, json};

use super::fields::AGENT_MANAGERS;
use crate::json;

/// The label that the agent's watches select.
pub(crate) const WATCH_LABEL: &str = "windrose.dev/watched";
/// An agent has created the object, or was told to take ownership of it. It is never removed, so an object that
/// one work has left behind is still ours for the next.
pub(super) const OWNED_LABEL: &str = "windrose.dev/owned";

const OWNER_API_VERSION: &str = "work.open-cluster-management.io/v1";
const OWNER_KIND: &str = "AppliedManifestWork";
const OWNERS: &[&str] = &["metadata", "ownerReferences"];

/// An AppliedManifestWork, as the owner of objects.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Owner {
    pub(crate) name: Arc<str>,
    pub(crate) uid: String,
    /// Its `creationTimestamp`. The server writes every time in one form, so times compare as text.
    pub(crate) created: String,
}

/// The owner reference and labels that one work wants on an object.
#[derive(Clone, Copy)]
pub(crate) struct OwnershipMarks<'a> {
    pub(crate) owner: &'a Owner,
    pub(crate) state: MarkState,
}

/// Which of the agent's owner reference and two labels an object has, or should have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MarkState {
    /// The object has this work's owner reference, so the garbage collector would delete it with the work.
    pub(crate) referenced: bool,
    /// The object has [`WATCH_LABEL`].
    pub(crate) watched: bool,
    /// Windrose may delete the object. That is not so for one that existed before it was first applied.
    pub(crate) owned: bool,
}

impl Owner {
    pub(crate) fn marks_on(&self, object: &Value) -> MarkState {
        let has_label = |label: &str| !object["metadata"]["labels"][label].is_null();
        let referenced = self.is_referenced_by(object);
        MarkState {
            referenced,
            watched: has_label(WATCH_LABEL),
            owned: has_label(OWNED_LABEL)
                || self.shares(object)
                || (owners(object).any(is_applied_work) && !self.has_adopted(object)),
        }
    }

    pub(crate) fn is_referenced_by(&self, object: &Value) -> bool {
        owners(object).any(|owner| owner["uid"] == self.uid)
    }

    /// Whether the object has another work's owner reference.
    pub(crate) fn shares(&self, object: &Value) -> bool {
        self.other_work_references(object).next().is_some()
    }

    /// The owner references to other works' AppliedManifestWorks.
    pub(super) fn other_work_references<'a>(&self, object: &'a Value) -> impl Iterator<Item = &'a Value> {
        owners(object).filter(|owner| is_applied_work(owner) && !self.matches_reference(owner))
    }

    /// An earlier AppliedManifestWork of the same name matches too, so that a dangling reference is removed.
    fn matches_reference(&self, owner: &Value) -> bool {
        is_applied_work(owner) && owner["name"] == *self.name
    }

    /// Whether someone else created an object to which an earlier agent has added this owner. Earlier agents added it
    /// to every object without recording who created it, so this goes by the times in `managedFields`.
    fn has_adopted(&self, object: &Value) -> bool {
        let created = json::text(&object["metadata"]["creationTimestamp"]);
        let mut by_agents = Vec::new();
        let mut by_others = Vec::new();
        for entry in json::items(&object["metadata"]["managedFields"]) {
            match json::text(&entry["manager"]) {
                _ if !entry["subresource"].is_null() => {}
                "kube-controller-manager" => {}
                manager if AGENT_MANAGERS.contains(&manager) || manager.starts_with("work-agent") => {
                    by_agents.push(json::text(&entry["time"]));
                }
                _ => by_others.push(json::text(&entry["time"])),
            }
        }
        let was_written_before_the_work = by_others.iter().any(|time| **time < *self.created);
        let was_written_first = by_others.contains(&created) && !by_agents.contains(&created);
        was_written_before_the_work || (was_written_first && !by_agents.is_empty())
    }
}

impl OwnershipMarks<'_> {
    pub(super) fn add_to(self, object: &mut Value) {
        json::set(object, OWNERS, self.owners_for(object).into());
        json::set(object, &["metadata", "labels", WATCH_LABEL], "true".into());
        if self.state.owned {
            json::set(object, &["metadata", "labels", OWNED_LABEL], "true".into());
        }
    }

    /// The merge patch that gives `live` these marks and changes nothing else.
    pub(crate) fn patch(self, live: &Value) -> Value {
        let labels = json!({
            WATCH_LABEL: self.state.watched.then_some("true"),
            OWNED_LABEL: self.state.owned.then_some("true"),
        });
        json!({"metadata": {"ownerReferences": self.owners_for(live), "labels": labels}})
    }

    fn owners_for(self, object: &Value) -> Vec<Value> {
        let Owner { name, uid, .. } = self.owner;
        let stays = |owner: &&Value| {
            !self.owner.matches_reference(owner) || (self.state.referenced && owner["uid"] == *uid)
        };
        let mut owners: Vec<_> = owners(object).filter(stays).cloned().collect();
        if self.state.referenced && !self.owner.is_referenced_by(object) {
            owners
                .push(json!({"apiVersion": OWNER_API_VERSION, "kind": OWNER_KIND, "name": name, "uid": uid}));
        }
        owners
    }
}

fn owners(object: &Value) -> impl Iterator<Item = &Value> {
    json::items(json::get(object, OWNERS)).iter()
}

fn is_applied_work(owner: &Value) -> bool {
    owner["kind"] == OWNER_KIND && owner["apiVersion"] == OWNER_API_VERSION
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_an_earlier_agent_adopted_is_told_by_its_field_managers() {
        let owner = Owner { name: "work".into(), uid: "u".to_owned(), created: "5".to_owned() };
        let reference =
            json!({"apiVersion": OWNER_API_VERSION, "kind": OWNER_KIND, "name": "work", "uid": "u"});
        for (created, writes, is_owned) in [
            ("5", &[("work", "5")][..], true),
            ("5", &[("work", "7"), ("kube-controller-manager", "5"), ("kubectl-edit", "6")], true),
            ("5", &[("windrose-agent", "5"), ("cainjector", "5")], true),
            ("1", &[("work", "1")], true),
            ("1", &[("helm", "3"), ("work", "5")], false),
            ("6", &[("kubectl-create", "6"), ("windrose-agent", "8")], false),
        ] {
            let managed: Vec<_> =
                writes.iter().map(|(manager, time)| json!({"manager": manager, "time": time})).collect();
            let metadata = json!({"creationTimestamp": created, "managedFields": managed, "ownerReferences": [reference]});
            assert_eq!(owner.marks_on(&json!({"metadata": metadata})).owned, is_owned, "{writes:?}");
        }
    }
}
