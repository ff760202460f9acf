//! Divides a number of replicas among clusters.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use serde_json::Value;
use windrose_api::hash;
use windrose_api::work::{FieldError, ReplicaSplit};
use windrose_expr::cel::ParsedQuantity;

use crate::ClusterFacts;
use crate::renderer::field_error;
use crate::selector::{ClusterMatcher, describe, target_positions};

/// The same limit as in the CRD. It bounds the time that [`divide`] takes.
const MAX_TOTAL: u32 = 100_000;

/// A validated `spec.replicaSplit`.
#[derive(Debug)]
pub(crate) struct CompiledSplit {
    pub total: u32,
    /// The position of the manifest that gets the cluster's share.
    target: usize,
    /// The JSON pointer to the object in that manifest that holds `field`.
    parent: String,
    field: String,
    weight_source: WeightSource,
}

/// Where a cluster's weight comes from.
#[derive(Debug)]
enum WeightSource {
    Even,
    Weights(Vec<(ClusterMatcher, u64)>),
    Allocatable(String),
}

impl CompiledSplit {
    pub(crate) fn compile(spec: &ReplicaSplit, manifests: &[Value]) -> Result<Self, FieldError> {
        let at = |field: &str| field_error(format!("replicaSplit.{field}"));
        let total = u32::try_from(spec.total).ok().filter(|&total| total <= MAX_TOTAL);
        let total = total.ok_or_else(|| at("total")(format!("must be from 0 to {MAX_TOTAL}")))?;
        let [target] = target_positions(Some(&spec.target), manifests).map_err(at("target"))?[..] else {
            return Err(at("target")("names several manifests, and must name one".to_owned()));
        };
        let path = spec.path.as_deref().unwrap_or("/spec/replicas");
        let holds_fields = |parent| manifests[target].pointer(parent).is_some_and(Value::is_object);
        let Some((parent, field)) = path.rsplit_once('/').filter(|(parent, _)| holds_fields(parent)) else {
            return Err(at("path")(format!(
                "{} has no object to hold the field {path}",
                describe(&manifests[target])
            )));
        };
        let weights = spec.weights.iter().enumerate().map(|(index, entry)| {
            let clusters = ClusterMatcher::compile(entry.cluster_selector.as_ref());
            let clusters = clusters.map_err(at(&format!("weights[{index}].clusterSelector")))?;
            Ok((clusters, entry.weight.try_into().unwrap_or(0)))
        });
        let weight_source = match (&spec.by_allocatable, spec.weights.is_empty()) {
            (None, true) => WeightSource::Even,
            (None, false) => WeightSource::Weights(weights.collect::<Result<_, FieldError>>()?),
            (Some(resource), true) => WeightSource::Allocatable(resource.clone()),
            (Some(_), false) => return Err(at("weights")("cannot be used with byAllocatable".to_owned())),
        };
        let field = field.replace("~1", "/").replace("~0", "~");
        Ok(Self { total, target, parent: parent.to_owned(), field, weight_source })
    }

    pub(crate) fn weight(&self, cluster: &str, facts: &ClusterFacts) -> Result<u64, String> {
        match &self.weight_source {
            WeightSource::Even => Ok(1),
            WeightSource::Weights(all) => {
                let first = all.iter().find(|(matcher, _)| matcher.matches(cluster, facts));
                Ok(first.map_or(0, |&(_, weight)| weight))
            }
            WeightSource::Allocatable(resource) => {
                let thousandths =
                    |quantity: ParsedQuantity| u64::try_from(quantity.nanos().max(0) / 1_000_000);
                let amount = facts.allocatable(resource).and_then(ParsedQuantity::parse);
                (amount.map(|quantity| thousandths(quantity).unwrap_or(u64::MAX)))
                    .ok_or_else(|| format!("replicaSplit: the cluster reports no allocatable {resource}"))
            }
        }
    }

    pub(crate) fn assign(&self, manifests: &mut [Value], share: u32) -> Result<(), String> {
        let parent = manifests.get_mut(self.target).and_then(|manifest| manifest.pointer_mut(&self.parent));
        let fields = parent.and_then(Value::as_object_mut);
        let fields =
            fields.ok_or_else(|| format!("replicaSplit: an override has removed {}", self.parent))?;
        fields.insert(self.field.clone(), share.into());
        Ok(())
    }
}

/// The share of each cluster, by Webster's method: each replica goes to the cluster with the highest
/// `weight / (2 * share + 1)`. No cluster's priority depends on another's, so a cluster that joins only takes replicas,
/// one that leaves only gives them, and none moves between the rest.
///
/// A hash with `salt` breaks ties, so that small replica sets do not all land on the first cluster by name.
pub(crate) fn divide(total: u32, weights: &[(&str, u64)], salt: &str) -> Vec<u32> {
    let empty_share = |(position, &(cluster, weight))| ClusterShare {
        weight,
        share: 0,
        tie_breaker: hash::of_bytes(format!("{salt}/{cluster}")),
        position,
    };
    let mut heap: BinaryHeap<_> =
        weights.iter().enumerate().map(empty_share).filter(|share| share.weight > 0).collect();
    for _ in 0..total {
        if let Some(mut next) = heap.peek_mut() {
            next.share += 1;
        }
    }
    let mut shares = vec![0; weights.len()];
    heap.into_iter().for_each(|cluster| shares[cluster.position] = cluster.share);
    shares
}

/// A cluster's share so far. The greatest in the order gets the next replica.
#[derive(PartialEq, Eq)]
struct ClusterShare {
    weight: u64,
    share: u32,
    tie_breaker: String,
    position: usize,
}

impl Ord for ClusterShare {
    fn cmp(&self, other: &Self) -> Ordering {
        let against = |a: &Self, b: &Self| u128::from(a.weight) * (2 * u128::from(b.share) + 1);
        against(self, other).cmp(&against(other, self)).then_with(|| self.tie_breaker.cmp(&other.tie_breaker))
    }
}

impl PartialOrd for ClusterShare {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_follow_the_weights() {
        assert_eq!(divide(10, &[("a", 2), ("b", 3), ("c", 5)], ""), [2, 3, 5]);
        assert_eq!(divide(3, &[("a", 0), ("b", u64::MAX)], ""), [0, 3]);
    }

    #[test]
    fn single_replicas_of_many_replica_sets_spread_out() {
        let on_first = (0..100).filter(|set| divide(1, &[("a", 1), ("b", 1)], &set.to_string())[0] == 1);
        assert!((30..70).contains(&on_first.count()));
    }

    #[test]
    fn the_sum_is_kept_and_only_the_replicas_that_must_move_do() {
        let names: Vec<_> = (0..12).map(|number| number.to_string()).collect();
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let total = random.u32(0..200);
            let size = random.usize(2..=names.len());
            let all: Vec<_> = names[..size].iter().map(|name| (&**name, random.u64(1..6))).collect();
            let with = divide(total, &all, "set");
            let without = divide(total, &all[1..], "set");
            assert_eq!([with.iter().sum::<u32>(), without.iter().sum()], [total; 2], "seed {seed}");
            let moved: u32 = with[1..].iter().zip(&without).map(|(a, b)| a.abs_diff(*b)).sum();
            assert_eq!(moved, with[0], "seed {seed}");

            let grown = divide(total + 1, &all, "set");
            assert_eq!(grown.iter().zip(&with).map(|(a, b)| a.abs_diff(*b)).sum::<u32>(), 1, "seed {seed}");
            let weight: u64 = all.iter().map(|(_, weight)| weight).sum();
            let exact = divide(u32::try_from(weight).unwrap() * 3, &all, "set");
            assert!(
                exact.iter().zip(&all).all(|(&share, (_, weight))| u64::from(share) == weight * 3),
                "seed {seed}"
            );
        }
    }
}
