//! A placement's spec, checked and compiled once for each generation.

mod groups;
mod predicate;
mod predicates;
mod prioritizer;
mod selector;
mod spread;
mod toleration;

use std::fmt;

use jiff::SignedDuration;
use serde::Deserialize;
use serde_json::Value;
use windrose_api::cluster::{PlacementSpec, SortBy};

pub(crate) use self::groups::Grouping;
pub(crate) use self::predicates::{CelCache, Predicates};
pub(crate) use self::prioritizer::{Prioritizer, PrioritizerSource};
pub(crate) use self::spread::Spread;
pub(crate) use self::toleration::Tolerations;
use crate::cluster::Cluster;

/// The schema does not limit these lists, and a reconcile goes through each of them for every cluster.
const LISTS: [&str; 4] = [
    "spec.predicates",
    "spec.tolerations",
    "spec.prioritizerPolicy.configurations",
    "spec.decisionStrategy.groupStrategy.decisionGroups",
];
const MAX_ITEMS: usize = 1000;

/// A placement's rules for filtering, ranking and grouping clusters.
#[derive(Debug)]
pub(crate) struct SchedulingPolicy {
    /// `None` takes every cluster that passes.
    pub wanted: Option<usize>,
    pub predicates: Predicates,
    pub tolerations: Tolerations,
    pub prioritizers: Vec<Prioritizer>,
    pub spread: Spread,
    pub grouping: Grouping,
    pub sort_by: SortBy,
    pub score_interval: SignedDuration,
}

/// Why a placement cannot be evaluated.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Misconfiguration {
    /// The stage of scheduling that is at fault. It opens the condition's message.
    pub stage: &'static str,
    pub field: String,
    pub problem: String,
}

impl Misconfiguration {
    pub(crate) fn new(stage: &'static str, field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { stage, field: field.into(), problem: problem.into() }
    }
}

impl fmt::Display for Misconfiguration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}: {}", self.stage, self.field, self.problem)
    }
}

impl SchedulingPolicy {
    pub(crate) fn compile(spec: &Value) -> Result<Self, Misconfiguration> {
        let invalid = |field, problem: &str| Misconfiguration::new("Placement", field, problem);
        for field in LISTS {
            let list = field.split('.').skip(1).fold(spec, |part, name| &part[name]);
            if list.as_array().is_some_and(|items| items.len() > MAX_ITEMS) {
                return Err(invalid(field, &format!("must have at most {MAX_ITEMS} items")));
            }
        }
        let spec = PlacementSpec::deserialize(spec).map_err(|error| invalid("spec", &error.to_string()))?;
        let wanted = spec.number_of_clusters.map(usize::try_from).transpose();
        let spread = Spread::new(spec.spread_policy.unwrap_or_default());
        Ok(Self {
            wanted: wanted.map_err(|_| invalid("spec.numberOfClusters", "must not be negative"))?,
            predicates: Predicates::compile(spec.predicates)?,
            tolerations: Tolerations::compile(spec.tolerations)?,
            prioritizers: prioritizer::compile(spec.prioritizer_policy, &spread)?,
            spread,
            grouping: Grouping::compile(spec.decision_strategy.and_then(|strategy| strategy.group_strategy))?,
            sort_by: spec.sort_by,
            score_interval: (spec.score_rate_limit.parse())
                .map_err(|_| invalid("spec.scoreRateLimit", "must be a duration such as 30s, 5m or 1h"))?,
        })
    }

    /// Whether this change to a candidate can alter the decisions. `None` is a cluster that is no
    /// candidate. It runs no CEL, so it is cheap enough to ask of every placement on every change.
    pub(crate) fn is_affected_by(&self, old: Option<&Cluster>, new: Option<&Cluster>) -> bool {
        let may_pass = |cluster: &&Cluster| self.predicates.may_pass(cluster);
        match (old.filter(may_pass), new.filter(may_pass)) {
            (Some(old), Some(new)) => {
                old.taints != new.taints
                    || self.predicates.is_affected_by(old, new)
                    || self.prioritizers.iter().any(|prioritizer| prioritizer.is_affected_by(old, new))
                    || self.spread.is_affected_by(old, new)
                    || self.grouping.position_of(old) != self.grouping.position_of(new)
            }
            (old, new) => old.or(new).is_some(),
        }
    }
}
