//! A rollout strategy, checked and with its defaults filled in.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use windrose_api::amount::Amount;
use windrose_api::work::{MandatoryGroup, ReplicaSetStrategy, RolloutStrategy, RolloutType};

use crate::{Gate, Group};

#[derive(Clone, Debug, PartialEq)]
pub struct Strategy {
    pub(crate) pace: Pace,
    pub(crate) mandatory: Vec<GroupName>,
    max_failures: Amount,
    pub(crate) soak: SignedDuration,
    deadline: Option<SignedDuration>,
    pub gates: Vec<Gate>,
    /// Too many failures return the clusters to the last good revision.
    pub aborts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pace {
    All,
    Progressive { max_concurrency: Amount },
    PerGroup,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum GroupName {
    Name(String),
    Index(i32),
}

/// A setting that the schema lets through but that has no meaning.
#[derive(Clone, Debug, PartialEq)]
pub struct InvalidStrategy {
    /// Its path inside `rolloutStrategy`.
    pub field: String,
    pub problem: String,
}

impl Strategy {
    pub fn parse(spec: &RolloutStrategy) -> Result<Self, InvalidStrategy> {
        let (section, limits, mandatory, max_concurrency) = match spec.r#type {
            RolloutType::All => ("all", spec.all.clone().unwrap_or_default(), Vec::new(), None),
            RolloutType::Progressive => {
                let it = spec.progressive.clone().unwrap_or_default();
                ("progressive", it.limits, it.mandatory_decision_groups, it.max_concurrency)
            }
            RolloutType::ProgressivePerGroup => {
                let it = spec.progressive_per_group.clone().unwrap_or_default();
                ("progressivePerGroup", it.limits, it.mandatory_decision_groups, None)
            }
        };
        let at = |field| move |problem| InvalidStrategy { field: format!("{section}.{field}"), problem };
        let pace = match spec.r#type {
            RolloutType::All => Pace::All,
            RolloutType::ProgressivePerGroup => Pace::PerGroup,
            RolloutType::Progressive => {
                let amount = max_concurrency.as_ref().map_or(Ok(Amount::Count(0)), Amount::parse);
                Pace::Progressive { max_concurrency: amount.map_err(at("maxConcurrency"))? }
            }
        };
        let soak = duration(&limits.min_success_time).map_err(at("minSuccessTime"))?;
        Ok(Self {
            pace,
            mandatory: mandatory.into_iter().map(GroupName::from).collect(),
            max_failures: Amount::parse(&limits.max_failures).map_err(at("maxFailures"))?,
            soak: if pace == Pace::All { SignedDuration::ZERO } else { soak },
            deadline: match limits.progress_deadline.as_str() {
                "" | "None" => None,
                text => Some(duration(text).map_err(at("progressDeadline"))?),
            },
            gates: Vec::new(),
            aborts: false,
        })
    }

    pub fn of_replica_set(spec: &ReplicaSetStrategy) -> Result<Self, InvalidStrategy> {
        let strategy = Self::parse(&spec.pace)?;
        if !spec.gates.is_empty() && strategy.pace != Pace::PerGroup && strategy.mandatory.is_empty() {
            let problem = "need the type ProgressivePerGroup, or Progressive with mandatoryDecisionGroups";
            return Err(InvalidStrategy { field: "gates".to_owned(), problem: problem.to_owned() });
        }
        let gates = spec.gates.iter().enumerate().map(|(index, gate)| Gate::parse(index, gate));
        Ok(Self {
            gates: gates.collect::<Result<_, _>>()?,
            aborts: spec.failure_strategy.is_some(),
            ..strategy
        })
    }

    /// Whether later clusters wait for this group as a whole.
    pub fn is_stage(&self, group: &Group) -> bool {
        self.pace == Pace::PerGroup || self.is_mandatory(group)
    }

    /// Whether `maxFailures` allows this many among `total` clusters.
    pub(crate) fn tolerates(&self, failures: usize, total: usize) -> bool {
        failures <= share(self.max_failures, total)
    }

    /// How many of the `total` clusters outside the mandatory groups may be under way at once.
    pub(crate) fn slots(&self, total: usize) -> usize {
        match self.pace {
            Pace::Progressive { max_concurrency } => Some(share(max_concurrency, total)).filter(|&it| it > 0),
            Pace::All | Pace::PerGroup => None,
        }
        .unwrap_or(total)
    }

    /// When a cluster that has been under way `since` then counts as failed, if ever.
    pub fn deadline_from(&self, since: Timestamp) -> Option<Timestamp> {
        since.checked_add(self.deadline?).ok()
    }

    pub(crate) fn is_mandatory(&self, group: &Group) -> bool {
        self.mandatory.iter().any(|name| name.covers(group))
    }
}

/// Go's durations, such as 90s or 1h30m.
pub(crate) fn duration(text: &str) -> Result<SignedDuration, String> {
    match text {
        "" | "0" => Ok(SignedDuration::ZERO),
        _ => (text.parse().ok())
            .filter(|duration: &SignedDuration| !duration.is_negative())
            .ok_or_else(|| format!("{text:?} is not a duration such as 90s, 5m or 2h")),
    }
}

/// A count above the total acts as 0, as in Open Cluster Management.
fn share(amount: Amount, total: usize) -> usize {
    Some(amount.of(total)).filter(|&it| it <= total).unwrap_or(0)
}

impl GroupName {
    pub(crate) fn covers(&self, group: &Group) -> bool {
        match self {
            Self::Name(name) => **name == *group.name,
            Self::Index(index) => *index == group.index,
        }
    }
}

impl From<MandatoryGroup> for GroupName {
    fn from(group: MandatoryGroup) -> Self {
        match group.group_name.is_empty() {
            true => Self::Index(group.group_index.unwrap_or(0)),
            false => Self::Name(group.group_name),
        }
    }
}

impl fmt::Display for GroupName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => write!(f, "{name:?}"),
            Self::Index(index) => write!(f, "at index {index}"),
        }
    }
}

impl fmt::Display for InvalidStrategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.field, self.problem)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn progressive(settings: &Value) -> Result<Strategy, InvalidStrategy> {
        Strategy::parse(
            &serde_json::from_value(json!({"type": "Progressive", "progressive": settings})).unwrap(),
        )
    }

    #[test]
    fn durations_are_read_as_go_writes_them() {
        for (text, seconds) in
            [("0", 0), ("0s", 0), ("90s", 90), ("5m", 300), ("1h30m0s", 5400), ("1.5h", 5400)]
        {
            assert_eq!(
                progressive(&json!({"minSuccessTime": text})).unwrap().soak.as_secs(),
                seconds,
                "{text}"
            );
        }
    }

    #[test]
    fn a_senseless_setting_is_named() {
        for (settings, field) in [
            (json!({"minSuccessTime": "soon"}), "progressive.minSuccessTime"),
            (json!({"minSuccessTime": "-5s"}), "progressive.minSuccessTime"),
            (json!({"progressDeadline": "5|"}), "progressive.progressDeadline"),
            (json!({"maxConcurrency": -1}), "progressive.maxConcurrency"),
            (json!({"maxFailures": "101%"}), "progressive.maxFailures"),
        ] {
            assert_eq!(progressive(&settings).unwrap_err().field, field);
        }
    }

    #[test]
    fn percentages_round_up_and_a_count_above_the_total_is_zero() {
        assert_eq!(
            [Amount::Percent(25), Amount::Count(5), Amount::Count(6)].map(|it| share(it, 5)),
            [2, 5, 0]
        );
    }
}
