//! Which taints keep a cluster out, and from when.

use jiff::{SignedDuration, Timestamp};
use windrose_api::cluster::{Taint, TaintEffect, Toleration};

use super::Misconfiguration;

#[derive(Debug)]
pub(crate) struct Tolerations(Vec<Toleration>);

impl Tolerations {
    pub(super) fn compile(tolerations: Vec<Toleration>) -> Result<Self, Misconfiguration> {
        for (index, Toleration { key, operator, value, .. }) in tolerations.iter().enumerate() {
            let (field, problem) = match operator.as_str() {
                "Exists" if !value.is_empty() => ("value", "must be empty when the operator is Exists"),
                "" | "Equal" if key.is_empty() => ("operator", "must be Exists when the key is empty"),
                "" | "Equal" | "Exists" => continue,
                _ => ("operator", "must be Equal or Exists"),
            };
            return Err(Misconfiguration::new(
                "TaintToleration",
                format!("spec.tolerations[{index}].{field}"),
                problem,
            ));
        }
        Ok(Self(tolerations))
    }

    /// The time from which the taint keeps its cluster out: [`Timestamp::MAX`] if it never does, and
    /// [`Timestamp::MIN`] if it always has. `decided` says that the cluster is in the decisions.
    pub(crate) fn deadline(&self, taint: &Taint, decided: bool) -> Timestamp {
        match taint.effect {
            TaintEffect::PreferNoSelect => Timestamp::MAX,
            TaintEffect::NoSelectIfNew if decided => Timestamp::MAX,
            _ => {
                // An outage is no reason to remove a workload, unless tolerationSeconds says so.
                let untolerated =
                    if decided && taint.marks_offline() { Timestamp::MAX } else { Timestamp::MIN };
                self.matching(taint).map(|toleration| expiry(toleration, taint)).max().unwrap_or(untolerated)
            }
        }
    }

    /// For a taint that keeps its cluster out, why it does.
    pub(crate) fn rejection_reason(&self, taint: &Taint) -> String {
        let Taint { key, value, effect, time_added } = taint;
        let name =
            if value.is_empty() { format!("{key}:{effect:?}") } else { format!("{key}={value}:{effect:?}") };
        match (self.matching(taint).next(), time_added) {
            (None, _) => format!("taint {name} is not tolerated"),
            (Some(_), None) => format!("taint {name} has no timeAdded for tolerationSeconds to count from"),
            (Some(_), Some(_)) => format!("taint {name} was tolerated until {}", self.deadline(taint, false)),
        }
    }

    fn matching(&self, taint: &Taint) -> impl Iterator<Item = &Toleration> {
        self.0.iter().filter(|toleration| {
            toleration.effect.is_none_or(|effect| effect == taint.effect)
                && (toleration.key.is_empty() || toleration.key == taint.key)
                && (toleration.operator == "Exists" || toleration.value == taint.value)
        })
    }
}

fn expiry(toleration: &Toleration, taint: &Taint) -> Timestamp {
    match (toleration.toleration_seconds, &taint.time_added) {
        (None, _) => Timestamp::MAX,
        (Some(_), None) => Timestamp::MIN,
        (Some(seconds), Some(added)) => {
            added.0.checked_add(SignedDuration::from_secs(seconds.max(0))).unwrap_or(Timestamp::MAX)
        }
    }
}
