//! One predicate: a selector, and expressions in CEL.

use std::cell::OnceCell;

use windrose_api::cluster as api;
use windrose_expr::Error;
use windrose_expr::cel::{Compiler, CostBudget, InputObject, Program, Variables};

use super::Misconfiguration;
use super::selector::Selector;
use crate::cluster::Cluster;

pub(super) const STAGE: &str = "Predicate";

#[derive(Debug)]
pub(super) struct Predicate {
    pub(super) selector: Selector,
    pub(super) expressions: Vec<Program>,
}

/// The first of a predicate's expressions that is not true.
pub(super) struct FailedExpression {
    pub(super) index: usize,
    /// `None` if it is false.
    pub(super) error: Option<Error>,
}

impl Predicate {
    pub(super) fn compile(
        index: usize,
        predicate: api::Predicate,
        compiler: &mut Compiler,
    ) -> Result<Self, Misconfiguration> {
        let field = field_of(index);
        let api::ClusterSelector { label_selector, claim_selector, cel_selector } =
            predicate.required_cluster_selector.unwrap_or_default();
        let sources = cel_selector.unwrap_or_default().cel_expressions;
        let expressions = sources.iter().enumerate().map(|(index, source)| {
            compiler.compile(source).map_err(|error| {
                Misconfiguration::new(
                    STAGE,
                    format!("{field}.celSelector.celExpressions[{index}]"),
                    error.to_string(),
                )
            })
        });
        Ok(Self {
            selector: Selector::compile(STAGE, &field, label_selector, claim_selector)?,
            expressions: expressions.collect::<Result<_, _>>()?,
        })
    }

    pub(super) fn check(
        &self,
        cluster: &Cluster,
        input: &OnceCell<InputObject>,
        cost: &mut usize,
    ) -> Result<(), String> {
        self.selector.check(cluster).map_err(|mismatch| mismatch.to_string())?;
        self.evaluate(cluster, input, cost).map_err(|FailedExpression { index, error }| match error {
            None => format!("celExpressions[{index}] is false"),
            Some(error) => format!("celExpressions[{index}]: {error}"),
        })
    }

    /// `input` keeps the parsed cluster for the next predicate. Adds what the expressions cost to `cost`.
    pub(super) fn evaluate(
        &self,
        cluster: &Cluster,
        input: &OnceCell<InputObject>,
        cost: &mut usize,
    ) -> Result<(), FailedExpression> {
        if self.expressions.is_empty() {
            return Ok(());
        }
        let document = cluster.document.as_deref().unwrap_or_default();
        let input =
            input.get_or_init(|| InputObject::new(&serde_json::from_str(document).unwrap_or_default()));
        let scores = |name: &str| cluster.scores.get(name).map(|add_on| add_on.items.clone());
        let variables = Variables::cluster(input).with_scores(&scores);
        let mut budget = CostBudget::default();
        let result = self.expressions.iter().enumerate().try_for_each(|(index, expression)| match expression
            .eval_bool(&variables, &mut budget)
        {
            Ok(true) => Ok(()),
            other => Err(FailedExpression { index, error: other.err() }),
        });
        *cost += CostBudget::default().remaining() - budget.remaining();
        result
    }
}

pub(super) fn field_of(predicate: usize) -> String {
    format!("spec.predicates[{predicate}].requiredClusterSelector")
}
