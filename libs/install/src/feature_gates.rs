//! Feature gates, as a ClusterManager or a Klusterlet sets them.

use windrose_api::operator::{FeatureGate, FeatureGateMode};

/// A feature gate that only the operator reads. It is passed to no other process.
pub(crate) const NETWORK_POLICIES: &str = "NetworkPolicies";

/// The feature gates of one spec, with the defaults filled in.
#[derive(Clone, Debug, Default)]
pub struct FeatureGateSet {
    /// Each feature gate's name, default and value.
    known: Vec<(&'static str, bool, bool)>,
    /// The names in the spec that are not feature gates. They are ignored.
    pub unknown: Vec<String>,
}

impl FeatureGateSet {
    /// Adds the feature gates of one section of the spec. The last setting for a name wins.
    pub(crate) fn with_section(
        mut self,
        defaults: &[(&'static str, bool)],
        settings: &[FeatureGate],
    ) -> Self {
        for &(name, default) in defaults {
            let setting = settings.iter().rfind(|gate| gate.feature == name);
            self.known.push((
                name,
                default,
                setting.map_or(default, |gate| gate.mode == FeatureGateMode::Enable),
            ));
        }
        let unknown = settings.iter().filter(|gate| defaults.iter().all(|(name, _)| *name != gate.feature));
        self.unknown.extend(unknown.map(|gate| gate.feature.clone()));
        self
    }

    pub fn is_enabled(&self, name: &str) -> bool {
        self.known.iter().any(|&(known, _, on)| known == name && on)
    }

    /// The flag `--feature-gates`, with each of `names` that differs from its default.
    pub(crate) fn flag(&self, names: &[&str]) -> Option<String> {
        let changed = self.known.iter().filter(|(name, default, on)| default != on && names.contains(name));
        crate::workload::list_flag("feature-gates", changed.map(|(name, _, on)| format!("{name}={on}")))
    }
}
