//! A rollout strategy, checked and with its defaults filled in.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use windrose_api::amount::CountOrPercent;
use windrose_api::work::{MandatoryGroup, ReplicaSetStrategy, RolloutGateSpec, RolloutStrategy, RolloutType};

use crate::{DecisionGroupId, GateCompiler, RolloutGate};

/// A validated `rolloutStrategy`.
#[derive(Clone, Debug, PartialEq)]
pub struct Strategy {
    pub(crate) kind: StrategyKind,
    pub(crate) mandatory: Vec<GroupRef>,
    max_failures: CountOrPercent,
    /// `minSuccessTime`: how long a cluster must stay healthy before it frees its concurrency slot.
    pub(crate) soak: SignedDuration,
    deadline: Option<SignedDuration>,
    pub gates: Vec<RolloutGate>,
    /// Too many failures return the clusters to the last good revision.
    pub aborts_on_failure: bool,
}

/// `rolloutStrategy.type`, with the setting that only one type has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum StrategyKind {
    All,
    Progressive { max_concurrency: CountOrPercent },
    PerGroup,
}

/// A reference to a decision group, by name or by index.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum GroupRef {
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
        refuse_ignored_section(spec)?;
        let (section, limits, mandatory, max_concurrency) = match spec.r#type {
            RolloutType::All => ("all", spec.all.clone().unwrap_or_default(), Vec::new(), None),
            RolloutType::Progressive => {
                let settings = spec.progressive.clone().unwrap_or_default();
                ("progressive", settings.limits, settings.mandatory_decision_groups, settings.max_concurrency)
            }
            RolloutType::ProgressivePerGroup => {
                let settings = spec.progressive_per_group.clone().unwrap_or_default();
                ("progressivePerGroup", settings.limits, settings.mandatory_decision_groups, None)
            }
        };
        let at = |field| move |problem| InvalidStrategy { field: format!("{section}.{field}"), problem };
        let kind = match spec.r#type {
            RolloutType::All => StrategyKind::All,
            RolloutType::ProgressivePerGroup => StrategyKind::PerGroup,
            RolloutType::Progressive => {
                let amount =
                    max_concurrency.as_ref().map_or(Ok(CountOrPercent::Count(0)), CountOrPercent::parse);
                StrategyKind::Progressive { max_concurrency: amount.map_err(at("maxConcurrency"))? }
            }
        };
        let soak = parse_duration(&limits.min_success_time).map_err(at("minSuccessTime"))?;
        if kind == StrategyKind::All && !soak.is_zero() {
            return Err(at("minSuccessTime")("needs the type Progressive or ProgressivePerGroup".to_owned()));
        }
        Ok(Self {
            kind,
            mandatory: mandatory.into_iter().map(GroupRef::from).collect(),
            max_failures: CountOrPercent::parse(&limits.max_failures).map_err(at("maxFailures"))?,
            soak,
            deadline: match limits.progress_deadline.as_str() {
                "" | "None" => None,
                text => Some(parse_duration(text).map_err(at("progressDeadline"))?),
            },
            gates: Vec::new(),
            aborts_on_failure: false,
        })
    }

    pub fn of_replica_set(
        spec: &ReplicaSetStrategy,
        compiler: &mut GateCompiler,
    ) -> Result<Self, InvalidStrategy> {
        let strategy = Self::parse(&spec.base)?.with_gates(&spec.gates, compiler)?;
        Ok(Self { aborts_on_failure: spec.failure_strategy.is_some(), ..strategy })
    }

    /// Adds rollout gates, unless the strategy has no stages to put them between.
    pub fn with_gates(
        self,
        gates: &[RolloutGateSpec],
        compiler: &mut GateCompiler,
    ) -> Result<Self, InvalidStrategy> {
        if !gates.is_empty() && self.kind != StrategyKind::PerGroup && self.mandatory.is_empty() {
            let problem = "need the type ProgressivePerGroup, or Progressive with mandatoryDecisionGroups";
            return Err(InvalidStrategy { field: "gates".to_owned(), problem: problem.to_owned() });
        }
        let gates = gates.iter().enumerate().map(|(index, gate)| RolloutGate::parse(index, gate, compiler));
        Ok(Self { gates: gates.collect::<Result<_, _>>()?, ..self })
    }

    /// Whether later clusters wait for this group as a whole.
    pub fn is_stage(&self, group: &DecisionGroupId) -> bool {
        self.kind == StrategyKind::PerGroup || self.is_mandatory(group)
    }

    /// Whether the strategy tolerates the failures in these groups, each given with its size and its number of
    /// failures.
    pub fn tolerates_in(&self, groups: &[(DecisionGroupId, usize, usize)]) -> bool {
        let (total, failures) = groups
            .iter()
            .fold((0, 0), |(total, failures), (_, size, failed)| (total + size, failures + failed));
        groups.iter().all(|(group, _, failed)| *failed == 0 || !self.is_mandatory(group))
            && match self.kind {
                StrategyKind::PerGroup => {
                    groups.iter().all(|&(_, size, failed)| self.tolerates(failed, size))
                }
                StrategyKind::All | StrategyKind::Progressive { .. } => self.tolerates(failures, total),
            }
    }

    /// Whether `maxFailures` allows this many among `total` clusters.
    pub(crate) fn tolerates(&self, failures: usize, total: usize) -> bool {
        failures <= resolve_amount(self.max_failures, total)
    }

    /// How many of the `total` clusters outside the mandatory groups may be in progress at once.
    pub(crate) fn slots(&self, total: usize) -> usize {
        match self.kind {
            StrategyKind::Progressive { max_concurrency } => {
                Some(resolve_amount(max_concurrency, total)).filter(|&slots| slots > 0)
            }
            StrategyKind::All | StrategyKind::PerGroup => None,
        }
        .unwrap_or(total)
    }

    /// When a cluster that has been in progress from `since` counts as failed, if ever.
    pub fn deadline_from(&self, since: Timestamp) -> Option<Timestamp> {
        since.checked_add(self.deadline?).ok()
    }

    pub fn is_mandatory(&self, group: &DecisionGroupId) -> bool {
        self.mandatory.iter().any(|name| name.matches(group))
    }
}

/// Only the section that `type` names is read, so settings in another are refused. A section with only the schema's
/// defaults is allowed, as an API server leaves it behind when the type changes. With the type `All` even that is
/// refused, as the rollout would look progressive and go to every cluster at once.
fn refuse_ignored_section(spec: &RolloutStrategy) -> Result<(), InvalidStrategy> {
    fn has_settings<T: Default + PartialEq>(section: Option<&T>) -> bool {
        section.is_some_and(|section| *section != T::default())
    }
    let is_all = spec.r#type == RolloutType::All;
    let sections = [
        ("all", RolloutType::All, has_settings(spec.all.as_ref())),
        (
            "progressive",
            RolloutType::Progressive,
            has_settings(spec.progressive.as_ref()) || is_all && spec.progressive.is_some(),
        ),
        (
            "progressivePerGroup",
            RolloutType::ProgressivePerGroup,
            has_settings(spec.progressive_per_group.as_ref())
                || is_all && spec.progressive_per_group.is_some(),
        ),
    ];
    match sections.into_iter().find(|&(_, owner, is_set)| is_set && owner != spec.r#type) {
        None => Ok(()),
        Some((section, owner, _)) => Err(InvalidStrategy {
            field: section.to_owned(),
            problem: format!(
                "would be ignored, since the type is {:?}; set type: {owner:?}, or remove it",
                spec.r#type
            ),
        }),
    }
}

/// Go's durations, such as 90s or 1h30m.
pub(crate) fn parse_duration(text: &str) -> Result<SignedDuration, String> {
    match text {
        "" | "0" => Ok(SignedDuration::ZERO),
        _ => (text.parse().ok())
            .filter(|duration: &SignedDuration| !duration.is_negative())
            .ok_or_else(|| format!("{text:?} is not a duration such as 90s, 5m or 2h")),
    }
}

/// A count or a percentage as a number of clusters. A count above the total acts as 0, as in Open Cluster Management.
fn resolve_amount(amount: CountOrPercent, total: usize) -> usize {
    Some(amount.resolve(total)).filter(|&count| count <= total).unwrap_or(0)
}

impl GroupRef {
    pub(crate) fn matches(&self, group: &DecisionGroupId) -> bool {
        match self {
            Self::Name(name) => **name == *group.name,
            Self::Index(index) => *index == group.index,
        }
    }
}

impl From<MandatoryGroup> for GroupRef {
    fn from(group: MandatoryGroup) -> Self {
        match group.group_name.is_empty() {
            true => Self::Index(group.group_index.unwrap_or(0)),
            false => Self::Name(group.group_name),
        }
    }
}

impl fmt::Display for GroupRef {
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
    fn a_setting_that_would_be_ignored_is_refused() {
        let canary = json!({"mandatoryDecisionGroups": [{"groupName": "canary"}]});
        for (spec, field) in [
            (json!({"progressive": {"maxConcurrency": 1}}), Some("progressive")),
            (json!({"progressivePerGroup": {}}), Some("progressivePerGroup")),
            (json!({"type": "Progressive", "progressivePerGroup": canary}), Some("progressivePerGroup")),
            (json!({"type": "ProgressivePerGroup", "progressive": canary}), Some("progressive")),
            (json!({"type": "Progressive", "all": {"progressDeadline": "1m"}}), Some("all")),
            (json!({"all": {"minSuccessTime": "1m"}}), Some("all.minSuccessTime")),
            (
                json!({"type": "Progressive", "all": {"progressDeadline": "None"}, "progressive": canary}),
                None,
            ),
        ] {
            let parsed = Strategy::parse(&serde_json::from_value(spec.clone()).unwrap());
            assert_eq!(parsed.err().map(|invalid| invalid.field).as_deref(), field, "{spec}");
        }
    }

    #[test]
    fn percentages_round_up_and_a_count_above_the_total_is_zero() {
        assert_eq!(
            [CountOrPercent::Percent(25), CountOrPercent::Count(5), CountOrPercent::Count(6)]
                .map(|amount| resolve_amount(amount, 5)),
            [2, 5, 0]
        );
    }
}
