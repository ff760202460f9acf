//! Finds the `manifestConfigs` that apply to an object.

use std::collections::HashMap;
use std::sync::Arc;

use windrose_api::work::{
    ManifestConfig, ResourceIdentifier, ServerSideApply, UpdateStrategy, UpdateStrategyType,
};
use windrose_expr::cel::{Compiler, Dialect};

use crate::status::{ConditionRules, FeedbackRules};

/// A work's `manifestConfigs`, indexed by the objects that they select.
pub(super) struct ConfigIndex {
    all: Vec<CompiledConfig>,
    /// Positions in `all`, so that a work with a config for each manifest is not quadratic.
    exact: HashMap<ResourceIdentifier, Vec<usize>>,
    patterns: Vec<(ResourceIdentifier, usize)>,
}

/// One entry of `manifestConfigs`, with its rules compiled.
struct CompiledConfig {
    strategy: Option<UpdateStrategy>,
    feedback: Option<Arc<FeedbackRules>>,
    rules: Option<Arc<ConditionRules>>,
}

/// What the `manifestConfigs` say about one object. Each field comes from the first config that sets it.
#[derive(Clone, Copy, Default)]
pub(crate) struct ObjectSettings<'a> {
    pub(crate) update: Option<&'a UpdateStrategy>,
    pub(crate) feedback: Option<&'a Arc<FeedbackRules>>,
    pub(crate) rules: Option<&'a Arc<ConditionRules>>,
}

impl ConfigIndex {
    pub(super) fn new(configs: Vec<ManifestConfig>) -> Self {
        let mut index =
            Self { all: Vec::with_capacity(configs.len()), exact: HashMap::new(), patterns: Vec::new() };
        let mut compiler = Compiler::new(Dialect::Manifest);
        for (position, config) in configs.into_iter().enumerate() {
            let ManifestConfig { resource_identifier: id, feedback_rules, condition_rules, .. } = config;
            if id.name.contains('*') || id.namespace.contains('*') {
                index.patterns.push((id, position));
            } else {
                index.exact.entry(id).or_default().push(position);
            }
            index.all.push(CompiledConfig {
                strategy: config.update_strategy,
                feedback: (!feedback_rules.is_empty()).then(|| Arc::new(FeedbackRules::new(feedback_rules))),
                rules: (!condition_rules.is_empty())
                    .then(|| Arc::new(ConditionRules::new(condition_rules, &mut compiler))),
            });
        }
        index
    }

    pub(super) fn settings(&self, id: &ResourceIdentifier) -> ObjectSettings<'_> {
        let covering = self.patterns.iter().filter(|(pattern, _)| {
            (&pattern.group, &pattern.resource) == (&id.group, &id.resource)
                && glob(&pattern.namespace, &id.namespace)
                && glob(&pattern.name, &id.name)
        });
        let mut positions: Vec<_> = covering.map(|(_, position)| *position).collect();
        positions.extend(self.exact.get(id).into_iter().flatten());
        positions.sort_unstable();
        let matches = || positions.iter().map(|&position| &self.all[position]);
        ObjectSettings {
            update: matches().find_map(|config| config.strategy.as_ref()),
            feedback: matches().find_map(|config| config.feedback.as_ref()),
            rules: matches().find_map(|config| config.rules.as_ref()),
        }
    }

    pub(super) fn has_rule_for(&self, condition: &str) -> bool {
        self.all.iter().filter_map(|config| config.rules.as_ref()).any(|rules| rules.mentions(condition))
    }
}

impl<'a> ObjectSettings<'a> {
    pub(crate) fn strategy(self) -> UpdateStrategyType {
        self.update.map(|update| update.r#type).unwrap_or_default()
    }

    /// `None` unless the object is written by server-side apply.
    pub(crate) fn field_manager(self) -> Option<String> {
        let named = self.server_side().filter(|settings| !settings.field_manager.is_empty());
        (self.strategy() == UpdateStrategyType::ServerSideApply)
            .then(|| named.cloned().unwrap_or_default().field_manager)
    }

    pub(crate) fn server_side(self) -> Option<&'a ServerSideApply> {
        self.update
            .filter(|update| update.r#type == UpdateStrategyType::ServerSideApply)?
            .server_side_apply
            .as_ref()
    }
}

/// In `pattern`, * matches any text.
pub(super) fn glob(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(inner) = text.strip_prefix(first).and_then(|text| text.strip_suffix(last)) else { return false };
    middle.split('*').try_fold(inner, |text, part| Some(text.split_once(part)?.1)).is_some()
}
