//! The install, upgrade, rollback or deletion that an app is going through on this cluster.

use serde::{Deserialize, Serialize};

/// On the AppliedManifestWork of an app that has hooks or sync waves: an [`Operation`], as JSON.
pub(crate) const OPERATION_ANNOTATION: &str = "windrose.dev/operation";

const HISTORY_LIMIT: usize = 100;

/// One install, upgrade, rollback or deletion, and how far it has got.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Operation {
    /// Random. It distinguishes this operation's hooks from those that an earlier one has left on the cluster.
    pub(crate) id: String,
    pub(crate) kind: OperationKind,
    /// The hash of the manifests that the operation applies.
    pub(crate) version: String,
    /// The current stage. Every earlier one has ended.
    pub(crate) stage: Stage,
    /// An install was superseded before its post hooks began, so they run in place of this operation's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) finishes_install: bool,
    /// The versions that have run on this cluster before, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    history: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum OperationKind {
    Install,
    Upgrade,
    Rollback,
    Delete,
}

/// The stages of an operation, in the order in which they happen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Stage {
    PreHooks,
    /// A deletion has the one wave 0, in which its objects are removed.
    Wave(i32),
    PostHooks,
    Done,
}

/// What a cluster has of an app for which no operation is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExistingInstall {
    Nothing,
    /// Another version, or a Helm release.
    OtherVersion,
    /// An agent that stores no operations has applied exactly these manifests.
    SameVersion,
}

impl Operation {
    pub(crate) fn first(id: String, version: &str, existing: ExistingInstall) -> Self {
        let (kind, stage) = match existing {
            ExistingInstall::Nothing => (OperationKind::Install, Stage::PreHooks),
            ExistingInstall::OtherVersion => (OperationKind::Upgrade, Stage::PreHooks),
            ExistingInstall::SameVersion => (OperationKind::Upgrade, Stage::Done),
        };
        Self { id, kind, version: version.to_owned(), stage, finishes_install: false, history: Vec::new() }
    }

    pub(crate) fn deletion(id: String) -> Self {
        Self { kind: OperationKind::Delete, ..Self::first(id, "", ExistingInstall::Nothing) }
    }

    /// The operation that replaces this one when the manifests change.
    ///
    /// Once an install has applied anything, its pre hooks never run again: they may have generated a password.
    /// What the hub calls a rollback is an upgrade for a cluster that has never run that version.
    pub(crate) fn next(&self, id: String, version: &str, is_rollback: bool) -> Self {
        let mut history = self.history.clone();
        if self.kind != OperationKind::Delete && self.stage >= Stage::PostHooks {
            history.retain(|earlier| *earlier != self.version);
            history.push(self.version.clone());
            history.drain(..history.len().saturating_sub(HISTORY_LIMIT));
        }
        let kind = match self.kind {
            OperationKind::Install if self.stage == Stage::PreHooks => OperationKind::Install,
            OperationKind::Delete if self.stage > Stage::PreHooks => OperationKind::Install,
            _ if is_rollback && history.iter().any(|earlier| earlier == version) => OperationKind::Rollback,
            _ => OperationKind::Upgrade,
        };
        let finishes_install = kind != OperationKind::Install
            && (self.kind == OperationKind::Install || self.finishes_install)
            && self.stage < Stage::PostHooks;
        Self { id, kind, version: version.to_owned(), stage: Stage::PreHooks, finishes_install, history }
    }
}

#[cfg(test)]
mod tests {
    use super::OperationKind::{Install, Rollback, Upgrade};
    use super::*;

    fn at(stage: Stage, operation: Operation) -> Operation {
        Operation { stage, ..operation }
    }

    #[test]
    fn each_cluster_decides_by_what_it_has_run() {
        let install = Operation::first(String::new(), "v1", ExistingInstall::Nothing);
        assert_eq!(install.next(String::new(), "v2", false).kind, Install);
        let correction = at(Stage::Wave(0), install.clone()).next(String::new(), "v2", false);
        assert_eq!((correction.kind, correction.finishes_install), (Upgrade, true));
        assert!(correction.next(String::new(), "v3", false).finishes_install);
        assert!(!at(Stage::Done, correction).next(String::new(), "v3", false).finishes_install);

        let upgrade = at(Stage::Done, install).next(String::new(), "v2", false);
        assert_eq!((upgrade.kind, upgrade.stage), (Upgrade, Stage::PreHooks));
        for (version, is_rollback, expected) in
            [("v1", true, Rollback), ("v1", false, Upgrade), ("v0", true, Upgrade)]
        {
            assert_eq!(upgrade.next(String::new(), version, is_rollback).kind, expected, "{version}");
        }
    }

    #[test]
    fn a_work_that_returns_during_its_deletion_is_installed_only_if_its_objects_went() {
        for (stage, expected) in [(Stage::PreHooks, Upgrade), (Stage::Wave(0), Install)] {
            let deletion = at(stage, Operation::deletion(String::new()));
            assert_eq!(deletion.next(String::new(), "v1", false).kind, expected);
        }
    }

    #[test]
    fn the_stored_form_is_read() {
        let stored = r#"{"id":"a","kind":"Upgrade","version":"v2","stage":{"Wave":-1},"history":["v1"]}"#;
        let operation: Operation = serde_json::from_str(stored).unwrap();
        assert_eq!(operation.stage, Stage::Wave(-1));
        assert_eq!(serde_json::to_string(&operation).unwrap(), stored);
    }
}
