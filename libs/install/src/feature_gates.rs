//! Feature gates, as a ClusterManager or a Klusterlet sets them.

use windrose_api::operator::{FeatureGate, GateMode};

/// The operator's own gate, which no other process is told of.
pub(crate) const NETWORK_POLICIES: &str = "NetworkPolicies";

#[derive(Clone, Debug, Default)]
pub struct Gates {
    /// Each with its default and its value.
    known: Vec<(&'static str, bool, bool)>,
    /// These are ignored.
    pub unknown: Vec<String>,
}

impl Gates {
    /// Adds the gates of one part of the spec. The last setting for a name holds.
    pub(crate) fn with(mut self, defaults: &[(&'static str, bool)], settings: &[FeatureGate]) -> Self {
        for &(name, default) in defaults {
            let setting = settings.iter().rfind(|gate| gate.feature == name);
            self.known.push((name, default, setting.map_or(default, |gate| gate.mode == GateMode::Enable)));
        }
        let unknown = settings.iter().filter(|gate| defaults.iter().all(|(name, _)| *name != gate.feature));
        self.unknown.extend(unknown.map(|gate| gate.feature.clone()));
        self
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.known.iter().any(|&(known, _, on)| known == name && on)
    }

    /// `--feature-gates`, for those of `names` that differ from their default.
    pub(crate) fn flag(&self, names: &[&str]) -> Option<String> {
        let changed = self.known.iter().filter(|(name, default, on)| default != on && names.contains(name));
        crate::workload::list_flag("feature-gates", changed.map(|(name, _, on)| format!("{name}={on}")))
    }
}
