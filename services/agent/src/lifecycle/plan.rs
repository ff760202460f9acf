//! Sorts an app's manifests into the stages of an operation.

use std::collections::BTreeMap;

use windrose_api::work::HookEvent;

use super::{Operation, OperationKind, Stage, is_runnable};
use crate::work::{Manifest, WorkSpec, apply_rank};

/// The steps of an operation in order. `Stage::Done` has none.
pub(crate) struct OperationPlan {
    pub(crate) steps: Vec<OperationStep>,
    /// The hooks that run when the operation fails.
    pub(crate) on_failure: OperationStep,
}

/// The manifests of one stage, by their positions in the spec.
pub(crate) struct OperationStep {
    pub(crate) stage: Stage,
    /// The objects that are not hooks. They are applied together.
    pub(crate) objects: Vec<usize>,
    /// The hooks run one after the other.
    pub(crate) hooks: Vec<usize>,
    pub(crate) event: HookEvent,
}

impl OperationPlan {
    pub(crate) fn new(spec: &WorkSpec, operation: &Operation) -> Self {
        let kind = operation.kind;
        let (before, after) = match kind {
            OperationKind::Install => (HookEvent::PreInstall, HookEvent::PostInstall),
            OperationKind::Upgrade => (HookEvent::PreUpgrade, HookEvent::PostUpgrade),
            OperationKind::Rollback => (HookEvent::PreRollback, HookEvent::PostRollback),
            OperationKind::Delete => (HookEvent::PreDelete, HookEvent::PostDelete),
        };
        let after = if operation.finishes_install { HookEvent::PostInstall } else { after };
        let hooks_only =
            |stage, event| OperationStep { stage, objects: Vec::new(), hooks: hooks(spec, event), event };
        let empty_wave = |wave| OperationStep {
            stage: Stage::Wave(wave),
            objects: Vec::new(),
            hooks: Vec::new(),
            event: HookEvent::Sync,
        };
        let mut waves = BTreeMap::new();
        if kind == OperationKind::Delete {
            waves.insert(0, empty_wave(0));
        } else {
            let wave_of = |position: usize| spec.manifests[position].directives.wave;
            for position in spec.apply_order().into_iter().filter(|&at| spec.manifests[at].hook().is_none()) {
                waves
                    .entry(wave_of(position))
                    .or_insert_with_key(|&wave| empty_wave(wave))
                    .objects
                    .push(position);
            }
            for position in hooks(spec, HookEvent::Sync) {
                waves
                    .entry(wave_of(position))
                    .or_insert_with_key(|&wave| empty_wave(wave))
                    .hooks
                    .push(position);
            }
        }
        let mut steps = vec![hooks_only(Stage::PreHooks, before)];
        steps.extend(waves.into_values());
        steps.push(hooks_only(Stage::PostHooks, after));
        Self { steps, on_failure: hooks_only(Stage::Done, HookEvent::SyncFail) }
    }

    /// The step that follows a stage, if any.
    pub(crate) fn after(&self, stage: Stage) -> Option<&OperationStep> {
        self.steps.iter().find(|step| step.stage > stage)
    }
}

/// The hooks of an event, by weight and then by name. Within one weight, what a Job may need comes before the Jobs.
fn hooks(spec: &WorkSpec, event: HookEvent) -> Vec<usize> {
    let runs = |manifest: &Manifest| manifest.hook().is_some_and(|hook| hook.events.contains(&event));
    let mut positions: Vec<_> = (0..spec.manifests.len()).filter(|&at| runs(&spec.manifests[at])).collect();
    positions.sort_by_key(|&position| {
        let Manifest { identity, directives, .. } = &spec.manifests[position];
        let rank =
            if is_runnable(&identity.group, &identity.kind) { u8::MAX } else { apply_rank(&identity.kind) };
        (directives.wave, rank, &identity.name)
    });
    positions
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn manifest(kind: &str, name: &str, annotations: &Value) -> Value {
        let version = if kind == "Job" { "batch/v1" } else { "v1" };
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "annotations": annotations}})
    }

    fn describe(kind: OperationKind) -> String {
        let helm =
            |events: &str, weight: &str| json!({"helm.sh/hook": events, "helm.sh/hook-weight": weight});
        let wave = |wave: &str| json!({"argocd.argoproj.io/sync-wave": wave});
        let manifests = [
            manifest("Job", "a-migrate", &helm("pre-install,pre-upgrade", "0")),
            manifest("ServiceAccount", "b-account", &helm("pre-install,post-install", "0")),
            manifest("Job", "z-first", &helm("pre-install", "-1")),
            manifest("Service", "web", &json!(null)),
            manifest("ConfigMap", "settings", &json!(null)),
            manifest("Secret", "late", &wave("2")),
            manifest("Job", "beside", &json!({"argocd.argoproj.io/hook": "Sync"})),
        ];
        let lifecycle = json!({"hooks": [manifest("Job", "backup", &helm("pre-delete,pre-rollback", "0"))]});
        let spec = json!({"workload": {"manifests": manifests}, "lifecycle": lifecycle});
        let spec = WorkSpec::parse(&spec.to_string()).unwrap();
        let names = |step: &OperationStep| {
            let names = step
                .objects
                .iter()
                .chain(&step.hooks)
                .map(|&position| spec.manifests[position].identity.name.as_str());
            names.collect::<Vec<_>>().join(" ")
        };
        let mut operation = Operation::deletion(String::new());
        operation.kind = kind;
        OperationPlan::new(&spec, &operation).steps.iter().map(names).collect::<Vec<_>>().join(" | ")
    }

    #[test]
    fn each_operation_has_its_own_hooks_around_the_waves() {
        for (kind, expected) in [
            (OperationKind::Install, "z-first b-account a-migrate | settings web beside | late | b-account"),
            (OperationKind::Upgrade, "a-migrate | settings web beside | late | "),
            (OperationKind::Rollback, "backup | settings web beside | late | "),
            (OperationKind::Delete, "backup |  | "),
        ] {
            assert_eq!(describe(kind), expected);
        }
    }
}
