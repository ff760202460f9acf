//! A placement's predicates over the whole fleet: what they cost, and which may hold a typo.

use std::cell::OnceCell;

use foldhash::HashMap;
use windrose_api::cluster as api;
use windrose_expr::Error;
use windrose_expr::cel::{Compiler, Dialect, Program};

use super::Misconfiguration;
use super::predicate::{FailedExpression, Predicate, STAGE, field_of};
use crate::cluster::Cluster;

/// For one placement over the whole fleet. The limit for one cluster alone would let a placement
/// hold a thread for hours.
const MAX_FLEET_COST: usize = 100_000_000;
/// For one cluster. An explanation has a reason for each of up to a thousand clusters.
const MAX_REASON_BYTES: usize = 1000;

/// A placement's compiled `predicates`. They are alternatives: a cluster passes if any one holds, or if there are none.
#[derive(Debug)]
pub(crate) struct Predicates(Vec<Predicate>);

/// The CEL results of a placement's last reconcile, so that the next evaluates only the clusters that changed.
#[derive(Debug, Default)]
pub(crate) struct CelCache {
    /// By the revision of a cluster, which no other cluster has.
    earlier: HashMap<u64, CelResult>,
    latest: HashMap<u64, CelResult>,
    /// Of `latest`. Remembered results count, so the outcome does not depend on what is remembered.
    cost: usize,
}

/// Whether one cluster passed the predicates, and what evaluating their expressions cost.
#[derive(Clone, Copy, Debug)]
struct CelResult {
    passes: bool,
    cost: usize,
}

/// The results of one expression over all candidate clusters.
#[derive(Clone, Default)]
struct ExpressionOutcomes<'a> {
    was_true: bool,
    was_false: bool,
    failure: Option<(&'a str, Error)>,
    fails_on_leaving_cluster: bool,
}

impl CelCache {
    pub(crate) fn begin_reconcile(&mut self) {
        std::mem::swap(&mut self.earlier, &mut self.latest);
        self.latest.clear();
        self.cost = 0;
    }
}

impl Predicates {
    pub(super) fn compile(predicates: Vec<api::Predicate>) -> Result<Self, Misconfiguration> {
        let mut compiler = Compiler::new(Dialect::Cluster);
        let compile = |(index, predicate)| Predicate::compile(index, predicate, &mut compiler);
        let compiled = predicates.into_iter().enumerate().map(compile);
        compiled.collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn uses_cel(&self) -> bool {
        self.expressions().next().is_some()
    }

    /// Whether the cluster passes, CEL aside.
    pub(super) fn may_pass(&self, cluster: &Cluster) -> bool {
        self.0.is_empty() || self.0.iter().any(|predicate| predicate.selector.check(cluster).is_ok())
    }

    pub(crate) fn passes(
        &self,
        cluster: &Cluster,
        cel_cache: &mut CelCache,
    ) -> Result<bool, Misconfiguration> {
        let may_pass = self.may_pass(cluster);
        if !may_pass || !self.uses_cel() {
            return Ok(may_pass);
        }
        let result = cel_cache.earlier.get(&cluster.revision).copied().unwrap_or_else(|| {
            let input = OnceCell::new();
            let mut cost = 0;
            let passes = self.0.iter().any(|predicate| {
                cost > MAX_FLEET_COST || predicate.check(cluster, &input, &mut cost).is_ok()
            });
            CelResult { passes, cost }
        });
        cel_cache.latest.insert(cluster.revision, result);
        cel_cache.cost += result.cost;
        check_cost(cel_cache.cost)?;
        Ok(result.passes)
    }

    /// Looks for an expression that may hold a typo, which shows only when it runs. Such a one is true
    /// for no cluster, and fails on a cluster that would leave or on all that it is tried on.
    ///
    /// Each candidate comes with whether it is in the decisions and no longer passes.
    pub(crate) fn check_expressions<'a>(
        &self,
        candidates: impl Iterator<Item = (&'a Cluster, bool)>,
    ) -> Result<(), Misconfiguration> {
        let mut outcomes: Vec<_> = self
            .0
            .iter()
            .map(|predicate| vec![ExpressionOutcomes::default(); predicate.expressions.len()])
            .collect();
        let mut cost = 0;
        for (cluster, is_leaving) in candidates {
            let input = OnceCell::new();
            for (predicate, outcomes) in self.0.iter().zip(&mut outcomes) {
                if outcomes.iter().all(|expression| expression.was_true)
                    || predicate.selector.check(cluster).is_err()
                {
                    continue;
                }
                let failed = predicate.evaluate(cluster, &input, &mut cost).err();
                check_cost(cost)?;
                let true_count = failed.as_ref().map_or(outcomes.len(), |failed| failed.index);
                outcomes[..true_count].iter_mut().for_each(|expression| expression.was_true = true);
                let Some(FailedExpression { index, error }) = failed else { continue };
                let outcome = &mut outcomes[index];
                match error {
                    None => outcome.was_false = true,
                    Some(error)
                        if outcome.failure.is_none() || is_leaving && !outcome.fails_on_leaving_cluster =>
                    {
                        (outcome.failure, outcome.fails_on_leaving_cluster) =
                            (Some((&*cluster.name, error)), is_leaving);
                    }
                    Some(_) => {}
                }
            }
        }
        for (predicate, outcomes) in outcomes.iter().enumerate() {
            for (index, ExpressionOutcomes { was_true, was_false, failure, fails_on_leaving_cluster }) in
                outcomes.iter().enumerate()
            {
                if let Some((cluster, error)) = failure
                    && !was_true
                    && (*fails_on_leaving_cluster || !was_false)
                {
                    let field = format!("{}.celSelector.celExpressions[{index}]", field_of(predicate));
                    let problem = format!("is true for no cluster, and on {cluster}: {error}");
                    return Err(Misconfiguration::new(STAGE, field, problem));
                }
            }
        }
        Ok(())
    }

    /// For a cluster that does not pass, why each predicate rejects it.
    pub(crate) fn rejection_reason(&self, cluster: &Cluster) -> String {
        let input = OnceCell::new();
        let mut text = String::new();
        for (index, predicate) in self.0.iter().enumerate() {
            let Err(why) = predicate.check(cluster, &input, &mut 0) else { continue };
            let separator = if text.is_empty() { "" } else { "; " };
            text += &if self.0.len() == 1 { why } else { format!("{separator}predicates[{index}]: {why}") };
            if text.len() > MAX_REASON_BYTES {
                return format!("{}...", &text[..text.floor_char_boundary(MAX_REASON_BYTES)]);
            }
        }
        text
    }

    /// Whether a CEL expression could give different results for `old` and `new`.
    pub(super) fn is_affected_by(&self, old: &Cluster, new: &Cluster) -> bool {
        self.uses_cel()
            && (old.document != new.document
                || self.expressions().any(Program::uses_scores) && old.scores != new.scores)
    }

    fn expressions(&self) -> impl Iterator<Item = &Program> {
        self.0.iter().flat_map(|predicate| &predicate.expressions)
    }
}

fn check_cost(cost: usize) -> Result<(), Misconfiguration> {
    if cost > MAX_FLEET_COST {
        let problem = format!("the CEL expressions cost more than {MAX_FLEET_COST} over all clusters");
        return Err(Misconfiguration::new(STAGE, "spec.predicates", problem));
    }
    Ok(())
}
