use jiff::Timestamp;
use serde::Deserialize;

use super::{CLUSTER_AVAILABLE, Taint, UNAVAILABLE_TAINT, UNREACHABLE_TAINT};
use crate::condition::Conditions;

/// Whether a cluster can act on its works. It deserializes from a ManagedCluster's JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire")]
pub enum Connectivity {
    Online {
        since: Timestamp,
    },
    /// The hub has tainted the cluster as unreachable or unavailable.
    Offline,
}

impl Connectivity {
    pub fn of(taints: &[Taint], conditions: &Conditions) -> Self {
        match conditions.get(CLUSTER_AVAILABLE) {
            _ if taints.iter().any(Taint::marks_offline) => Self::Offline,
            Some(available) if available.is_true() => Self::Online { since: available.last_transition_time },
            _ => Self::default(),
        }
    }

    pub fn is_offline(self) -> bool {
        self == Self::Offline
    }

    /// From when to count a timeout that began at `start`. The time that a cluster was offline does not count.
    pub fn count_from(self, start: Timestamp) -> Timestamp {
        match self {
            Self::Online { since } => start.max(since),
            Self::Offline => start,
        }
    }
}

impl Default for Connectivity {
    fn default() -> Self {
        Self::Online { since: Timestamp::MIN }
    }
}

impl Taint {
    pub fn marks_offline(&self) -> bool {
        [UNREACHABLE_TAINT, UNAVAILABLE_TAINT].contains(&self.key.as_str())
    }
}

/// The fields of a ManagedCluster that [`Connectivity`] is derived from.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Conditions,
}

impl From<Wire> for Connectivity {
    fn from(Wire { spec, status }: Wire) -> Self {
        Self::of(&spec.taints, &status.conditions)
    }
}
