//! Decides what becomes of an object that has left a work. No I/O.

use serde_json::Value;
use windrose_api::work::{Directives, Retention};

use super::sharing::OtherWorksUse;
use crate::cluster::{Kind, TargetObject};
use crate::content::{MarkState, Owner, holds_data};
use crate::work::WorkSpec;

/// What the work wants for an object that it no longer applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RemovalPolicy {
    /// Delete the object, as far as its [`Retention`] allows.
    Delete,
    /// Delete the object even if it holds data, as the user has asked.
    DeleteWithData,
    /// The object stays on the cluster and leaves the inventory.
    Orphan,
    /// The object stays on the cluster and in the inventory, as the work may still refer to it.
    Keep,
    /// The object leaves the inventory, and is not written.
    Forget,
}

impl RemovalPolicy {
    pub(super) fn from_spec(spec: &WorkSpec, target: &TargetObject) -> Self {
        let id = target.id();
        if spec.orphans(&id) || spec.only_reads(&id) || spec.check_grant(&id, &target.kind.name).is_err() {
            Self::Orphan
        } else if spec.deletes_data() {
            Self::DeleteWithData
        } else if spec.manifests.is_empty() {
            Self::without_spec(target)
        } else {
            Self::Delete
        }
    }

    /// The policy when the spec is unknown. The spec may have orphaned the object, and only for some kinds does a
    /// missing owner reference show that.
    pub(super) fn without_spec(target: &TargetObject) -> Self {
        if holds_data(&target.kind) { Self::Orphan } else { Self::Delete }
    }

    pub(super) fn deletes(self) -> bool {
        matches!(self, Self::Delete | Self::DeleteWithData)
    }
}

/// What to do with an object, given the work's [`RemovalPolicy`] and the object's live state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RemovalAction {
    /// The object stays, with these marks.
    Release(MarkState),
    Delete,
    /// For a Namespace or a CRD. If it still has objects, it stays, with these marks.
    DeleteIfUnused(MarkState),
    /// The object is already terminating.
    Wait,
}

/// An object that has left a work, as the cluster and the agent know it.
pub(super) struct RemovalCandidate<'a> {
    pub(super) kind: &'a Kind,
    pub(super) object: &'a Value,
    pub(super) owner: &'a Owner,
    /// The uid in the inventory. Empty if the agent never learnt how its write ended.
    pub(super) recorded_uid: &'a str,
    pub(super) other_works: OtherWorksUse,
}

impl RemovalCandidate<'_> {
    pub(super) fn action(&self, policy: RemovalPolicy) -> RemovalAction {
        let marks = self.owner.marks_on(self.object);
        let is_recorded = self.object["metadata"]["uid"] == self.recorded_uid;
        let was_written = marks.referenced || (is_recorded && marks.watched);
        if !was_written {
            return RemovalAction::Release(marks);
        }
        let other_works = if self.owner.shares(self.object) { OtherWorksUse::Need } else { self.other_works };
        // If our owner reference stayed, the garbage collector would delete the object.
        let released = MarkState {
            referenced: false,
            watched: marks.watched && other_works != OtherWorksUse::None,
            ..marks
        };
        let is_ours = marks.owned && (is_recorded || self.recorded_uid.is_empty());
        if !policy.deletes() || !is_ours || other_works == OtherWorksUse::Need {
            return RemovalAction::Release(released);
        }
        let disposal =
            match Retention::of(&self.kind.group, &self.kind.name, &Directives::of_manifest(self.object)) {
                // An earlier spec has orphaned the object.
                Retention::Delete if !marks.referenced => return RemovalAction::Release(released),
                Retention::Delete => RemovalAction::Delete,
                _ if policy == RemovalPolicy::DeleteWithData => RemovalAction::Delete,
                Retention::KeepWhileInUse => RemovalAction::DeleteIfUnused(released),
                Retention::Keep => return RemovalAction::Release(released),
            };
        if self.object["metadata"]["deletionTimestamp"].is_null() { disposal } else { RemovalAction::Wait }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// `words` are the object's kind and traits. Returns a description of the action.
    fn action(words: &str, policy: RemovalPolicy) -> &'static str {
        let has = |word: &str| words.split(' ').any(|found| found == word);
        let api = "work.open-cluster-management.io/v1";
        let reference =
            |name| json!({"apiVersion": api, "kind": "AppliedManifestWork", "name": name, "uid": name});
        let references: Vec<_> =
            ["ours", "peer"].into_iter().filter(|name| has(name)).map(reference).collect();
        let object = json!({"metadata": {
            "uid": "u",
            "labels": {"windrose.dev/watched": "true", "windrose.dev/owned": has("created").then_some("true")},
            "annotations": {"helm.sh/resource-policy": has("keep").then_some("keep")},
            "ownerReferences": references,
        }});
        let owner = Owner { name: "ours".into(), uid: "ours".to_owned(), ..Owner::default() };
        let candidate = RemovalCandidate {
            kind: &Kind::named(&format!("v1 {}", words.split(' ').next().unwrap())),
            object: &object,
            owner: &owner,
            recorded_uid: if has("unrecorded") {
                ""
            } else if has("replaced") {
                "earlier"
            } else {
                "u"
            },
            other_works: if has("needed") { OtherWorksUse::Need } else { OtherWorksUse::None },
        };
        match candidate.action(policy) {
            RemovalAction::Release(marks) if marks == owner.marks_on(&object) => "untouched",
            RemovalAction::Release(MarkState { referenced: false, .. }) => "released",
            RemovalAction::Delete => "deleted",
            RemovalAction::DeleteIfUnused(_) => "deleted if unused",
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn only_what_is_ours_alone_is_deleted_and_data_only_on_request() {
        for (object, by_default, with_data) in [
            ("ConfigMap created ours", "deleted", "deleted"),
            ("ConfigMap ours", "deleted", "deleted"),
            ("ConfigMap created ours unrecorded", "deleted", "deleted"),
            ("ConfigMap created ours replaced", "released", "released"),
            ("ConfigMap created ours peer", "released", "released"),
            ("ConfigMap created ours needed", "released", "released"),
            ("ConfigMap created peer", "untouched", "untouched"),
            ("ConfigMap created", "released", "released"),
            ("ConfigMap", "released", "released"),
            ("ConfigMap unrecorded", "untouched", "untouched"),
            ("ConfigMap created keep", "released", "deleted"),
            ("PersistentVolumeClaim created", "released", "deleted"),
            ("PersistentVolumeClaim ours", "released", "deleted"),
            ("PersistentVolumeClaim", "released", "released"),
            ("Namespace created", "deleted if unused", "deleted"),
            ("Namespace ours", "deleted if unused", "deleted"),
            ("Namespace created needed", "untouched", "untouched"),
            ("Namespace", "released", "released"),
        ] {
            assert_eq!(action(object, RemovalPolicy::Delete), by_default, "{object}");
            assert_eq!(action(object, RemovalPolicy::DeleteWithData), with_data, "{object}");
            assert!(!action(object, RemovalPolicy::Orphan).starts_with("deleted"), "{object}");
        }
    }
}
