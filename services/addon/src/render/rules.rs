//! The rules that a work gets for its manifests: which to orphan, and which to report on.

use serde_json::Value;
use windrose_api::work::{
    FeedbackRule, FeedbackType, ManifestConfig, ManifestWorkSpec, PropagationPolicy, ResourceIdentifier,
};

use super::{WorkloadKind, resource_identifier};

pub(super) const ORPHAN_ANNOTATION: &str = "addon.open-cluster-management.io/deletion-orphan";

/// The template's work spec with these manifests, their orphaning rules, and feedback rules for the `watched` kinds.
pub(super) fn with_rules(
    base: &ManifestWorkSpec,
    manifests: Vec<Value>,
    watched: [WorkloadKind; 2],
) -> ManifestWorkSpec {
    let mut spec = base.clone();
    for manifest in &manifests {
        let object = resource_identifier(manifest);
        if manifest["metadata"]["annotations"].get(ORPHAN_ANNOTATION).is_some() {
            let option = spec.delete_option.get_or_insert_default();
            if option.propagation_policy == PropagationPolicy::Foreground {
                (option.propagation_policy, option.selectively_orphans) =
                    (PropagationPolicy::SelectivelyOrphan, None);
            }
            option.selectively_orphans.get_or_insert_default().orphaning_rules.push(object.clone());
        }
        if WorkloadKind::of(manifest).is_some_and(|kind| watched.contains(&kind)) {
            ask_for_feedback(&mut spec.manifest_configs, &object);
        }
    }
    if let Some(option) = &mut spec.delete_option {
        // A work that expired would only be created again.
        option.ttl_seconds_after_finished = None;
    }
    spec.workload.manifests = manifests;
    spec
}

fn ask_for_feedback(configs: &mut Vec<ManifestConfig>, object: &ResourceIdentifier) {
    if configs.iter().all(|config| config.resource_identifier != *object) {
        configs.push(ManifestConfig { resource_identifier: object.clone(), ..ManifestConfig::default() });
    }
    for config in configs.iter_mut().filter(|config| config.resource_identifier == *object) {
        if config.feedback_rules.iter().all(|rule| rule.r#type != FeedbackType::WellKnownStatus) {
            config
                .feedback_rules
                .push(FeedbackRule { r#type: FeedbackType::WellKnownStatus, json_paths: Vec::new() });
        }
    }
}
