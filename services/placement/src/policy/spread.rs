//! Takes clusters in the order of their rank, as far as that keeps topology domains even.

use std::collections::BTreeMap;

use foldhash::HashMap;
use windrose_api::cluster::{SpreadConstraint, SpreadPolicy, TopologyKeyType, WhenUnsatisfiable};

use crate::cluster::Cluster;

/// A placement's `spreadConstraints`. Each names a label or a claim, whose values are its *domains*.
#[derive(Debug)]
pub(crate) struct Spread(Vec<SpreadConstraint>);

impl Spread {
    pub(super) fn new(policy: SpreadPolicy) -> Self {
        Self(policy.spread_constraints)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn is_affected_by(&self, old: &Cluster, new: &Cluster) -> bool {
        self.0.iter().any(|constraint| domain(constraint, old) != domain(constraint, new))
    }

    /// For each of `ranked`, best first, whether it is among the `wanted` that are taken.
    ///
    /// DoNotSchedule keeps clusters from joining, but never shrinks a selection: otherwise the first
    /// cluster of a new zone would evict nearly all those of the other zones.
    pub(crate) fn take(
        &self,
        ranked: &[&Cluster],
        wanted: usize,
        decided: impl Fn(usize) -> bool,
    ) -> Vec<bool> {
        if self.is_empty() || wanted >= ranked.len() && !self.0.iter().any(is_strict) {
            return (0..ranked.len()).map(|rank| rank < wanted).collect();
        }
        let afresh = SpreadSelection::new(self, ranked, []).fill(wanted);
        let is_short = afresh.iter().filter(|&&taken| taken).count() < wanted;
        let kept = (0..ranked.len()).filter(|&rank| decided(rank));
        if is_short && kept.clone().any(|rank| !afresh[rank]) {
            return SpreadSelection::new(self, ranked, kept.take(wanted)).fill(wanted);
        }
        afresh
    }

    /// For each cluster that was not taken, why the constraints reject it, if they do.
    pub(crate) fn rejection_reasons(&self, ranked: &[&Cluster], taken: &[bool]) -> Vec<Option<String>> {
        let selection = SpreadSelection::new(self, ranked, (0..ranked.len()).filter(|&rank| taken[rank]));
        let last_taken = taken.iter().rposition(|&taken| taken).unwrap_or(0);
        let reason = |rank: usize| {
            let against = selection.topologies.iter().filter(|topology| topology.excess(rank) > 0);
            let mut against = against.filter(|topology| is_strict(topology.constraint) || rank < last_taken);
            let Some(topology) = against.next() else {
                return (rank < last_taken).then(|| "passed over to keep the spread even".to_owned());
            };
            let SpreadConstraint { topology_key: key, topology_key_type, max_skew, .. } = topology.constraint;
            let kind = if *topology_key_type == TopologyKeyType::Label { "label" } else { "claim" };
            Some(match domain(topology.constraint, ranked[rank]) {
                Some(value) => format!("one more with {kind} {key}={value} would exceed maxSkew {max_skew}"),
                None => format!("{kind} {key}, which the spread policy needs, is missing"),
            })
        };
        (0..ranked.len()).map(|rank| if taken[rank] { None } else { reason(rank) }).collect()
    }
}

fn domain<'a>(constraint: &SpreadConstraint, cluster: &'a Cluster) -> Option<&'a str> {
    match constraint.topology_key_type {
        TopologyKeyType::Label => cluster.labels.get(&constraint.topology_key),
        TopologyKeyType::Claim => cluster.claims.get(&constraint.topology_key),
    }
}

fn is_strict(constraint: &SpreadConstraint) -> bool {
    constraint.when_unsatisfiable == WhenUnsatisfiable::DoNotSchedule
}

/// How many clusters one constraint's domains have been given. Clusters are known by their rank.
struct Topology<'a> {
    constraint: &'a SpreadConstraint,
    domain_of: Vec<Option<usize>>,
    counts: Vec<usize>,
    /// The smallest of `counts`, and how many domains have it.
    least: (usize, usize),
}

impl<'a> Topology<'a> {
    fn new(constraint: &'a SpreadConstraint, ranked: &[&Cluster]) -> Self {
        let mut numbers = HashMap::default();
        let mut number = |name| {
            let next = numbers.len();
            *numbers.entry(name).or_insert(next)
        };
        let domain_of = ranked.iter().map(|cluster| domain(constraint, cluster).map(&mut number)).collect();
        Self { constraint, domain_of, counts: vec![0; numbers.len()], least: (0, numbers.len()) }
    }

    /// By how much taking the cluster would exceed the skew. One with no domain is worse than any.
    fn excess(&self, rank: usize) -> usize {
        let allowed = self.least.0 + usize::try_from(self.constraint.max_skew).unwrap_or(1);
        self.domain_of[rank].map_or(usize::MAX, |domain| (self.counts[domain] + 1).saturating_sub(allowed))
    }

    fn add(&mut self, rank: usize) {
        let Some(domain) = self.domain_of[rank] else { return };
        self.counts[domain] += 1;
        let least = self.least.0 + 1;
        if self.counts[domain] == least {
            self.least.1 -= 1;
        }
        if self.least.1 == 0 {
            self.least = (least, self.counts.iter().filter(|&&count| count == least).count());
        }
    }
}

/// A selection that is being built, with its counts for each spread constraint.
struct SpreadSelection<'a> {
    topologies: Vec<Topology<'a>>,
    taken: Vec<bool>,
    count: usize,
}

impl<'a> SpreadSelection<'a> {
    fn new(spread: &'a Spread, ranked: &[&Cluster], taken: impl IntoIterator<Item = usize>) -> Self {
        let topologies = spread.0.iter().map(|constraint| Topology::new(constraint, ranked)).collect();
        let mut selection = Self { topologies, taken: vec![false; ranked.len()], count: 0 };
        taken.into_iter().for_each(|rank| selection.add(rank));
        selection
    }

    fn add(&mut self, rank: usize) {
        self.topologies.iter_mut().for_each(|topology| topology.add(rank));
        self.taken[rank] = true;
        self.count += 1;
    }

    fn fill(mut self, wanted: usize) -> Vec<bool> {
        // Clusters that share all their domains form one queue, and only the best of each queue is considered.
        let mut queues = HashMap::<Vec<_>, Vec<_>>::default();
        let mut domains = Vec::new();
        for rank in (0..self.taken.len()).rev().filter(|&rank| !self.taken[rank]) {
            domains.clear();
            domains.extend(self.topologies.iter().map(|topology| topology.domain_of[rank]));
            match queues.get_mut(&domains) {
                Some(queue) => queue.push(rank),
                None => drop(queues.insert(domains.clone(), vec![rank])),
            }
        }
        let pop_head = |mut queue: Vec<usize>| Some((queue.pop()?, queue));
        let mut heads: BTreeMap<_, _> = queues.into_values().filter_map(pop_head).collect();
        while self.count < wanted
            && let Some(rank) = self.best(heads.keys().copied())
        {
            self.add(rank);
            let next_in_queue = heads.remove(&rank).and_then(pop_head);
            heads.extend(next_in_queue);
        }
        self.taken
    }

    /// The first that exceeds no skew, or else the one that does least harm, an earlier constraint
    /// counting for more than all later ones.
    fn best(&self, ranks: impl Iterator<Item = usize>) -> Option<usize> {
        let excesses = |rank| self.topologies.iter().map(move |topology| topology.excess(rank));
        let is_allowed = |&rank: &usize| {
            self.topologies
                .iter()
                .all(|topology| !is_strict(topology.constraint) || topology.excess(rank) == 0)
        };
        let mut best = None;
        for rank in ranks.filter(is_allowed) {
            if excesses(rank).all(|excess| excess == 0) {
                return Some(rank);
            }
            best = best.filter(|&best| excesses(best).le(excesses(rank))).or(Some(rank));
        }
        best
    }
}
