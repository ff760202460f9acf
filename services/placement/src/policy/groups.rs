//! Divides a selection into the groups that a rollout takes in turn.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use windrose_api::amount::CountOrPercent;
use windrose_api::cluster::GroupStrategy;

use super::Misconfiguration;
use super::selector::Selector;
use crate::cluster::Cluster;

const STAGE: &str = "DecisionStrategy";
const FIELD: &str = "spec.decisionStrategy.groupStrategy";

/// A placement's compiled `groupStrategy`.
#[derive(Debug)]
pub(crate) struct Grouping {
    named: Vec<(String, Selector)>,
    size: CountOrPercent,
}

impl Grouping {
    pub(super) fn compile(strategy: Option<GroupStrategy>) -> Result<Self, Misconfiguration> {
        let Some(strategy) = strategy else {
            return Ok(Self { named: Vec::new(), size: CountOrPercent::Percent(100) });
        };
        let named = strategy.decision_groups.into_iter().enumerate().map(|(index, group)| {
            let field = format!("{FIELD}.decisionGroups[{index}].groupClusterSelector");
            let tests = group.group_cluster_selector;
            Ok((
                group.group_name,
                Selector::compile(STAGE, &field, tests.label_selector, tests.claim_selector)?,
            ))
        });
        let size = match strategy.clusters_per_decision_group {
            IntOrString::Int(..=0) => Some(CountOrPercent::Percent(100)),
            size => CountOrPercent::parse(&size)
                .ok()
                .filter(|amount| !matches!(amount, CountOrPercent::Count(0) | CountOrPercent::Percent(0))),
        };
        let no_size = || {
            Misconfiguration::new(
                STAGE,
                format!("{FIELD}.clustersPerDecisionGroup"),
                "must be a count or a percentage",
            )
        };
        Ok(Self { named: named.collect::<Result<_, _>>()?, size: size.ok_or_else(no_size)? })
    }

    /// The position of the first named group that matches the cluster, or the position after them all.
    pub(super) fn position_of(&self, cluster: &Cluster) -> usize {
        self.named
            .iter()
            .position(|(_, selector)| selector.check(cluster).is_ok())
            .unwrap_or(self.named.len())
    }

    /// The groups in rollout order, with their names. None is empty, unless it is the only one.
    /// `selected` must come in the order of the clusters' names.
    pub(crate) fn divide<T: Clone>(
        &self,
        selected: Vec<T>,
        cluster: impl Fn(&T) -> &Cluster,
    ) -> Vec<(&str, Vec<T>)> {
        if selected.is_empty() {
            return vec![("", selected)];
        }
        let size = self.size.resolve(selected.len());
        let mut claimed = vec![Vec::new(); self.named.len() + 1];
        for member in selected {
            claimed[self.position_of(cluster(&member))].push(member);
        }
        let names = self.named.iter().map(|(name, _)| name.as_str()).chain([""]);
        (names.zip(&claimed))
            .flat_map(|(name, members)| members.chunks(size.max(1)).map(move |piece| (name, piece.to_vec())))
            .collect()
    }
}
