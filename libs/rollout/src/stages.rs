//! The order in which a strategy takes decision groups, and the gates between them.

use std::collections::{BTreeMap, BTreeSet};

use crate::strategy::StrategyKind;
use crate::{DecisionGroupId, RolloutGate, Strategy};

/// The stages of one placement's rollout, in order. No stage begins before the earlier ones have finished.
pub(crate) struct Stages<'a, 's> {
    strategy: &'s Strategy,
    /// The groups that are a stage each. One more stage follows, with all the other clusters.
    pub groups: Vec<&'a DecisionGroupId>,
    /// For each gate that names a decision group, the last position of that group in `groups`.
    gate_positions: Vec<Option<usize>>,
}

impl<'a, 's> Stages<'a, 's> {
    /// `all` is sorted by index. Fails on a group that is named and missing, so that a typo skips no stage or gate, and
    /// on a canary group that the strategy would ignore.
    pub(crate) fn new(strategy: &'s Strategy, all: &[&'a DecisionGroupId]) -> Result<Self, String> {
        let mut groups = Vec::new();
        for name in &strategy.mandatory {
            let before = groups.len();
            groups.extend(all.iter().copied().filter(|group| name.matches(group)));
            if groups.len() == before {
                return Err(format!("the mandatory decision group {name} has no cluster"));
            }
        }
        groups.extend(all.iter().copied().filter(|_| strategy.kind == StrategyKind::PerGroup));
        if let (StrategyKind::Progressive { .. }, [], [_, _, ..]) = (strategy.kind, &groups[..], all)
            && let Some(named) = all.iter().find(|group| !group.name.is_empty())
        {
            return Err(format!(
                "the type Progressive would not wait for the decision group {:?}; list it in \
                 mandatoryDecisionGroups, or use ProgressivePerGroup",
                named.name
            ));
        }
        let mut seen = BTreeSet::new();
        groups.retain(|group| seen.insert(*group));

        let anchor = |gate: &RolloutGate| {
            let Some(after) = &gate.after else { return Ok(None) };
            groups.iter().rposition(|group| after.matches(group)).map(Some).ok_or_else(|| {
                let is_selected = all.iter().any(|group| after.matches(group));
                let problem = if is_selected { "is not mandatory" } else { "has no cluster" };
                format!("gate {} follows the decision group {after}, which {problem}", gate.name)
            })
        };
        let gate_positions = strategy.gates.iter().map(anchor).collect::<Result<_, _>>()?;
        Ok(Self { strategy, groups, gate_positions })
    }

    /// The gates that must be open for the stage at `position`, in order, each with its name in the status.
    pub(crate) fn gates_before(&self, position: usize) -> Vec<(String, &'s RolloutGate)> {
        let Some(previous) = position.checked_sub(1) else { return Vec::new() };
        let placed =
            self.strategy.gates.iter().zip(&self.gate_positions).filter_map(|(gate, anchor)| match *anchor {
                Some(anchor) => (anchor <= previous).then(|| (anchor, gate.name.clone(), gate)),
                None => Some((previous, format!("{}.{}", gate.name, self.groups.get(previous)?.index), gate)),
            });
        let mut placed: Vec<_> = placed.collect();
        placed.sort_by_key(|&(anchor, ..)| anchor);
        placed.into_iter().map(|(_, name, gate)| (name, gate)).collect()
    }
}

/// Clusters that start together if all goes well.
#[derive(Debug, PartialEq)]
pub struct Wave<'a> {
    /// The gates that must open first.
    pub gates: Vec<String>,
    pub clusters: Vec<&'a str>,
}

/// The waves in which the clusters that `changes` accepts would start, or what blocks them. `selected` are all of a
/// placement's clusters, sorted by name.
pub fn waves<'a>(
    strategy: &Strategy,
    selected: &[(&'a str, &'a DecisionGroupId)],
    changes: impl Fn(&str) -> bool,
) -> Result<Vec<Wave<'a>>, String> {
    let groups: BTreeSet<_> = selected.iter().map(|&(_, group)| group).collect();
    let stages = Stages::new(strategy, &Vec::from_iter(groups))?;
    let positions: BTreeMap<_, _> = stages.groups.iter().copied().zip(0..).collect();
    let last = stages.groups.len();
    let mut by_stage = BTreeMap::<usize, Vec<_>>::new();
    for &(name, group) in selected {
        by_stage.entry(positions.get(group).copied().unwrap_or(last)).or_default().push(name);
    }
    let mut waves = Vec::new();
    let mut passed = BTreeSet::new();
    for (position, mut clusters) in by_stage {
        let size = if position == last { strategy.slots(clusters.len()) } else { clusters.len() };
        clusters.retain(|name| changes(name));
        for wave in clusters.chunks(size.max(1)) {
            let gates = stages.gates_before(position).into_iter().map(|(name, _)| name);
            let gates = gates.filter(|name| passed.insert(name.clone())).collect();
            waves.push(Wave { gates, clusters: wave.to_vec() });
        }
    }
    Ok(waves)
}
