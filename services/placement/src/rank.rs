//! The second stage of scheduling: scores the clusters that passed the filters, and selects the best.

use std::cmp::Reverse;

use jiff::Timestamp;
use windrose_api::cluster::{AddOnScore, Taint};

use crate::cluster::Cluster;
use crate::decisions::DecidedCluster;
use crate::filter::{FilterResult, SchedulingSnapshot};
use crate::loads::OtherLoads;
use crate::policy::{Prioritizer, PrioritizerSource, SchedulingPolicy};

const MAX_SCORE: i32 = 100;

/// A cluster that passed the filters, with its score and rank.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RankedCluster<'a> {
    pub cluster: &'a Cluster,
    /// The cluster's current entry in the PlacementDecisions, if it has one.
    pub decided: Option<DecidedCluster>,
    pub total: i64,
    /// The total once the cluster is in the decisions, where Steady favours it. Recording this spares every
    /// PlacementDecision a second write.
    pub settled_total: i64,
    /// From 0.
    pub rank: usize,
    pub selected: bool,
}

/// The feasible clusters of one placement, scored, ranked and marked as selected or not.
#[derive(Debug)]
pub(crate) struct Ranking<'a> {
    /// In the order of their names.
    pub clusters: Vec<RankedCluster<'a>>,
    /// For each of the policy's prioritizers, the unweighted score of each cluster.
    pub scores: Vec<Vec<i32>>,
    /// When the first toleration or score runs out.
    pub recheck: Timestamp,
}

/// What clusters are ranked by, in this order. The greatest comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Precedence {
    /// The cluster is selected and offline. Its scores expire, and that must not displace it.
    is_pinned: bool,
    /// The total, with the best score that Balance gives if the cluster is selected. So Balance chooses among new
    /// clusters, and moves no workload.
    at_best_balance: i64,
    wins_tie: bool,
    total: i64,
}

impl<'a> Ranking<'a> {
    pub(crate) fn new(
        policy: &SchedulingPolicy,
        snapshot: &'a SchedulingSnapshot,
        filtered: &FilterResult,
        loads: &OtherLoads,
    ) -> Self {
        let mut ranked_clusters = Vec::with_capacity(snapshot.clusters.len());
        ranked_clusters.extend(snapshot.feasible(filtered).map(|cluster| {
            let decided = snapshot.decided.of(&cluster.name);
            RankedCluster { cluster, decided, total: 0, settled_total: 0, rank: 0, selected: false }
        }));
        let mut ranking = Self { clusters: ranked_clusters, scores: Vec::new(), recheck: filtered.recheck };
        for prioritizer in &policy.prioritizers {
            let scores = ranking.scores_from(&prioritizer.source, snapshot, loads);
            for (ranked_cluster, &score) in ranking.clusters.iter_mut().zip(&scores) {
                let settled = if prioritizer.source == PrioritizerSource::Steady { MAX_SCORE } else { score };
                ranked_cluster.total += i64::from(prioritizer.weight) * i64::from(score);
                ranked_cluster.settled_total += i64::from(prioritizer.weight) * i64::from(settled);
            }
            ranking.scores.push(scores);
        }
        ranking.select(policy);
        ranking
    }

    pub(crate) fn selected(&self) -> impl Iterator<Item = &RankedCluster<'a>> {
        self.clusters.iter().filter(|ranked_cluster| ranked_cluster.selected)
    }

    fn scores_from(
        &mut self,
        source: &PrioritizerSource,
        snapshot: &SchedulingSnapshot,
        loads: &OtherLoads,
    ) -> Vec<i32> {
        let clusters = self.clusters.iter().map(|ranked_cluster| ranked_cluster.cluster);
        match source {
            PrioritizerSource::Steady => self
                .clusters
                .iter()
                .map(|ranked_cluster| if ranked_cluster.decided.is_some() { MAX_SCORE } else { 0 })
                .collect(),
            PrioritizerSource::Balance => {
                let heaviest = f64::from(loads.heaviest().unwrap_or(1));
                let mut load_of = loads.reader();
                let score = |load: u32| 2 * truncate(100.0 * (0.5 - f64::from(load) / heaviest));
                clusters.map(|cluster| load_of(&cluster.name).map_or(MAX_SCORE, score)).collect()
            }
            PrioritizerSource::Cpu => normalize(clusters.map(|cluster| cluster.cpu)),
            PrioritizerSource::Memory => normalize(clusters.map(|cluster| cluster.memory)),
            PrioritizerSource::AddOn(AddOnScore { resource_name, score_name }) => {
                let mut score = |cluster: &Cluster| {
                    let scores = cluster.scores.get(resource_name.as_str())?;
                    let expiry =
                        Some(scores.valid_until.unwrap_or(Timestamp::MAX)).filter(|&at| at > snapshot.now)?;
                    self.recheck = self.recheck.min(expiry);
                    let (_, value) = scores.items.iter().find(|(name, _)| name == score_name)?;
                    i32::try_from(*value).ok()
                };
                clusters.map(|cluster| score(cluster).unwrap_or(0)).collect()
            }
        }
    }

    fn precedences(&self, policy: &SchedulingPolicy) -> impl Iterator<Item = Precedence> {
        let mut prioritizers = policy.prioritizers.iter().zip(&self.scores);
        let balance = prioritizers.find(|(prioritizer, _)| prioritizer.source == PrioritizerSource::Balance);
        self.clusters.iter().enumerate().map(move |(position, ranked_cluster)| {
            let may_be_displaced = ranked_cluster.decided.is_some() && policy.wanted.is_some();
            let shortfall =
                balance.filter(|_| may_be_displaced).map(|(Prioritizer { weight, .. }, scores)| {
                    let weight = i64::from(*weight);
                    weight.abs() * i64::from(MAX_SCORE) - weight * i64::from(scores[position])
                });
            Precedence {
                is_pinned: may_be_displaced && ranked_cluster.cluster.taints.iter().any(Taint::marks_offline),
                at_best_balance: ranked_cluster.total + shortfall.unwrap_or(0),
                wins_tie: shortfall.is_some(),
                total: ranked_cluster.total,
            }
        })
    }

    fn select(&mut self, policy: &SchedulingPolicy) {
        let mut order: Vec<_> = self.precedences(policy).zip(0..).collect();
        // The sort is stable, so names break ties.
        order.sort_by_key(|&(precedence, _)| Reverse(precedence));
        let order: Vec<usize> = order.into_iter().map(|(_, position)| position).collect();
        let ranked: Vec<_> = order.iter().map(|&position| self.clusters[position].cluster).collect();
        let decided = |rank: usize| self.clusters[order[rank]].decided.is_some();
        let taken = policy.spread.take(&ranked, policy.wanted.unwrap_or(usize::MAX), decided);
        for (rank, (position, selected)) in order.into_iter().zip(taken).enumerate() {
            let ranked_cluster = &mut self.clusters[position];
            (ranked_cluster.rank, ranked_cluster.selected) = (rank, selected);
        }
    }
}

/// The least amount scores -100 and the greatest 100. An unknown one scores 0.
fn normalize(amounts: impl Iterator<Item = Option<f64>> + Clone) -> Vec<i32> {
    let least = amounts.clone().flatten().fold(f64::INFINITY, f64::min);
    let range = amounts.clone().flatten().fold(f64::NEG_INFINITY, f64::max) - least;
    let score = |amount: f64| {
        if range > 0.0 { truncate(((amount - least) / range - 0.5) * 2.0 * 100.0) } else { MAX_SCORE }
    };
    amounts.map(|amount| amount.map_or(0, score)).collect()
}

#[expect(clippy::cast_possible_truncation, reason = "scores are defined as cut toward zero")]
fn truncate(score: f64) -> i32 {
    score as i32
}
