//! Says for each cluster why a placement selects it or not. It runs the scheduler's own steps.

mod cluster_change;

use std::sync::Arc;

use foldhash::HashMap;
use jiff::Timestamp;
use parking_lot::Mutex;
use tonic::Status;
use windrose_api::condition::Conditions;
use windrose_grpc_server::convert::{self, count};
use windrose_grpc_server::paging;
use windrose_proto::v1::{self, ClusterExplanation, ClusterOutcome, ExplainPlacementResponse};

pub(crate) use self::cluster_change::selection_change;
use crate::cache::Cache;
use crate::cached_placement::{CachedPlacement, RawPlacement, cache_key};
use crate::cluster::Cluster;
use crate::conditions;
use crate::filter::{FilterResult, Rejection, SchedulingSnapshot};
use crate::policy::{CelCache, Misconfiguration, SchedulingPolicy};
use crate::rank::Ranking;

/// The clusters to explain.
pub(crate) struct ExplainQuery {
    /// Empty means all.
    pub cluster: String,
    /// Whether the caller may learn of clusters outside the placement's cluster sets.
    pub sees_all: bool,
    pub page_size: i32,
    pub page_token: String,
}

/// With CEL this can take seconds.
pub(crate) fn explain(
    cache: &Mutex<Cache>,
    raw: RawPlacement,
    query: &ExplainQuery,
    now: Timestamp,
) -> Result<ExplainPlacementResponse, Status> {
    let placement = Arc::new(CachedPlacement::new(raw, None));
    let decisions = cache.lock().decisions(&cache_key(&placement.key));
    let snapshot = cache.lock().snapshot(placement, &decisions, now);
    match (&snapshot.placement.spec.policy, &snapshot.filter(&mut CelCache::default())) {
        (Ok(policy), Ok(filtered)) => {
            let loads = cache.lock().loads().excluding(&cache_key(&snapshot.placement.key));
            let ranking = Ranking::new(policy, &snapshot, filtered, &loads);
            explain_clusters(policy, &snapshot, filtered, &ranking, query)
        }
        (Err(invalid), _) | (_, Err(invalid)) => Ok(summary(&snapshot, Err(invalid))),
    }
}

/// A response with no clusters.
fn summary(
    snapshot: &SchedulingSnapshot,
    outcome: Result<usize, &Misconfiguration>,
) -> ExplainPlacementResponse {
    let mut conditions = Conditions::default();
    for condition in conditions::for_outcome(snapshot, outcome) {
        conditions.set(condition, snapshot.now);
    }
    let mut conditions = convert::conditions(&conditions);
    conditions.iter_mut().for_each(|condition| condition.transition_time = None);
    ExplainPlacementResponse {
        conditions,
        cluster_sets: snapshot.scope.cluster_sets.iter().map(|(name, _)| name.to_string()).collect(),
        selected_cluster_count: count(outcome.unwrap_or(snapshot.decided.clusters().len())),
        not_scheduled_reason: snapshot.placement.skip_reason.unwrap_or_default().to_owned(),
        ..ExplainPlacementResponse::default()
    }
}

fn explain_clusters(
    policy: &SchedulingPolicy,
    snapshot: &SchedulingSnapshot,
    filtered: &FilterResult,
    ranking: &Ranking<'_>,
    query: &ExplainQuery,
) -> Result<ExplainPlacementResponse, Status> {
    let is_shown = |(cluster, rejection): &(&Cluster, Option<Rejection>)| {
        let is_outside = matches!(rejection, Some(Rejection::OutOfScope | Rejection::Unreadable));
        (query.cluster.is_empty() || query.cluster == *cluster.name)
            && (query.sees_all || !is_outside || snapshot.decided.contains(&cluster.name))
    };
    let rejections = snapshot.clusters.iter().zip(filtered.rejections.iter().copied());
    let name = |(cluster, _): &(&Cluster, _)| cluster.name.to_string();
    let (page, next_page_token) =
        paging::page(rejections.filter(is_shown), name, query.page_size, &query.page_token)?;

    let explainer = RankExplainer::new(policy, ranking);
    let clusters = page.into_iter().map(|(cluster, rejection)| ClusterExplanation {
        cluster: cluster.name.to_string(),
        in_decisions: snapshot.decided.contains(&cluster.name),
        ..match rejection {
            Some(rejection) => rejected(policy, cluster, rejection),
            None => explainer.of(cluster).unwrap_or_default(),
        }
    });
    let prioritizers = policy.prioritizers.iter();
    Ok(ExplainPlacementResponse {
        prioritizers: prioritizers
            .map(|prioritizer| v1::Prioritizer {
                name: prioritizer.source.to_string(),
                weight: prioritizer.weight,
            })
            .collect(),
        clusters: clusters.collect(),
        next_page_token,
        ..summary(snapshot, Ok(ranking.selected().count()))
    })
}

fn rejected(policy: &SchedulingPolicy, cluster: &Cluster, rejection: Rejection) -> ClusterExplanation {
    let (outcome, reason) = match rejection {
        Rejection::Unreadable => {
            (ClusterOutcome::NotCandidate, "its ManagedCluster cannot be read".to_owned())
        }
        Rejection::OutOfScope => {
            (ClusterOutcome::NotCandidate, "not in any of the placement's cluster sets".to_owned())
        }
        Rejection::Terminating => (ClusterOutcome::NotCandidate, "being deleted".to_owned()),
        Rejection::NeverAccepted => (ClusterOutcome::NotCandidate, "not accepted by the hub".to_owned()),
        Rejection::Predicates => (ClusterOutcome::Unmatched, policy.predicates.rejection_reason(cluster)),
        Rejection::Taint(at) => {
            (ClusterOutcome::Tainted, policy.tolerations.rejection_reason(&cluster.taints[at]))
        }
    };
    ClusterExplanation { outcome: outcome.into(), reason, ..ClusterExplanation::default() }
}

/// Explains the rank and the outcome of each cluster that passed the filters.
struct RankExplainer<'a> {
    policy: &'a SchedulingPolicy,
    ranking: &'a Ranking<'a>,
    groups: HashMap<&'a str, (i32, &'a str)>,
    /// By rank.
    spread_reasons: Vec<Option<String>>,
}

impl<'a> RankExplainer<'a> {
    fn new(policy: &'a SchedulingPolicy, ranking: &'a Ranking<'a>) -> Self {
        let groups =
            policy.grouping.divide(ranking.selected().collect(), |ranked_cluster| ranked_cluster.cluster);
        let groups = groups.into_iter().zip(0..).flat_map(|((name, members), index)| {
            members.into_iter().map(move |member| (&*member.cluster.name, (index, name)))
        });
        let mut ranked: Vec<_> = ranking.clusters.iter().collect();
        ranked.sort_unstable_by_key(|ranked_cluster| ranked_cluster.rank);
        let (clusters, taken): (Vec<_>, Vec<_>) =
            ranked.iter().map(|ranked_cluster| (ranked_cluster.cluster, ranked_cluster.selected)).unzip();
        let spread_reasons = policy.spread.rejection_reasons(&clusters, &taken);
        Self { policy, ranking, groups: groups.collect(), spread_reasons }
    }

    fn of(&self, cluster: &Cluster) -> Option<ClusterExplanation> {
        let Ranking { clusters: ranked_clusters, scores, .. } = self.ranking;
        let position = ranked_clusters
            .binary_search_by(|ranked_cluster| ranked_cluster.cluster.name.cmp(&cluster.name))
            .ok()?;
        let ranked_cluster = &ranked_clusters[position];
        let place = format!("ranks {} of {}", ranked_cluster.rank + 1, ranked_clusters.len());
        let (outcome, reason) =
            match (ranked_cluster.selected, &self.spread_reasons[ranked_cluster.rank], self.policy.wanted) {
                (true, ..) if cluster.document.is_none() => {
                    (ClusterOutcome::Selected, "kept, since its ManagedCluster cannot be read".to_owned())
                }
                (true, _, None) => (ClusterOutcome::Selected, "passes every test".to_owned()),
                (true, _, Some(_)) => (ClusterOutcome::Selected, format!("passes every test and {place}")),
                (false, Some(objection), _) => (ClusterOutcome::Skewed, objection.clone()),
                (false, None, wanted) => (
                    ClusterOutcome::Outranked,
                    format!("{place}, and numberOfClusters is {}", wanted.unwrap_or(0)),
                ),
            };
        let (group_index, group_name) = self.groups.get(&*cluster.name).copied().unwrap_or_default();
        Some(ClusterExplanation {
            outcome: outcome.into(),
            reason,
            rank: count(ranked_cluster.rank + 1),
            total_score: ranked_cluster.total,
            scores: scores.iter().map(|scores| scores[position]).collect(),
            group_index,
            group_name: group_name.to_owned(),
            ..ClusterExplanation::default()
        })
    }
}
