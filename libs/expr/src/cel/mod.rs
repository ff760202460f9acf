//! The Common Expression Language, with the libraries that Kubernetes adds to it.
//!
//! The parser and the evaluator are ours, because the `cel` crate's cannot be bounded and give wrong answers:
//! it reads `!!x` as `!x` and parses nested `!!` in exponential time, fails on `a.?b` when `b` is absent,
//! copies the operand of every selection, and panics on `a{}`.

mod ast;
mod check;
mod eval;
mod lexer;
mod library;
mod operators;
mod parser;
#[cfg(test)]
mod tests;
mod value;

use self::ast::Expr;
pub use self::library::ParsedQuantity;
use self::value::Value;
use crate::limits::{self, Meter};
use crate::{Error, Limit, Result};

/// Kubernetes' limit on the length of an expression.
const MAX_SOURCE_BYTES: usize = 100_000;
const DEFAULT_BUDGET: usize = 10_000_000;

/// The variables and functions that an expression may name, beyond the common libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Condition rules: `object`, `hasConditions()` and, for messages, `result`.
    Manifest,
    /// Cluster selectors: `managedCluster`, `managedCluster.scores()` and `parseJSON()`.
    Cluster,
    /// Rollout gates: `clusters`.
    Gate,
}

/// A compiled expression.
#[derive(Debug)]
pub struct Program {
    root: Expr,
    dialect: Dialect,
    uses_scores: bool,
}

/// Compiles the expressions of one object, which share a limit on time and memory.
pub struct Compiler {
    dialect: Dialect,
    meter: Meter,
}

impl Compiler {
    pub fn new(dialect: Dialect) -> Self {
        Self { dialect, meter: Meter::for_compiling() }
    }

    /// Parses `source` and checks that every variable and function it names exists in the dialect. Once the limit
    /// is reached, every call fails at once.
    pub fn compile(&mut self, source: &str) -> Result<Program> {
        limits::check_length(source, MAX_SOURCE_BYTES)?;
        parser::parse(self.dialect, source, &mut self.meter)
    }

    /// Fails once the object's expressions together have passed the limit.
    pub fn check_limit(&self) -> Result<()> {
        if self.meter.left() == 0 { Err(Error::Compile(Limit::Size.to_string())) } else { Ok(()) }
    }
}

impl Program {
    /// Compiles an expression by itself. An object that may have many needs a [`Compiler`].
    pub fn compile(dialect: Dialect, source: &str) -> Result<Self> {
        Compiler::new(dialect).compile(source)
    }

    /// Whether the result can depend on a cluster's scores.
    pub fn uses_scores(&self) -> bool {
        self.uses_scores
    }

    /// Evaluates a predicate. What it costs is taken from `budget`, also when it fails.
    pub fn eval_bool(&self, variables: &Variables<'_>, budget: &mut CostBudget) -> Result<bool> {
        match self.eval(variables, budget)? {
            Value::Bool(result) => Ok(result),
            other => Err(Error::WrongType { expected: "bool", found: other.type_name() }),
        }
    }

    /// Evaluates a message. It may be megabytes long: cut it to fit where it goes.
    pub fn eval_string(&self, variables: &Variables<'_>, budget: &mut CostBudget) -> Result<String> {
        match self.eval(variables, budget)? {
            Value::String(result) => Ok(result.to_string()),
            other => Err(Error::WrongType { expected: "string", found: other.type_name() }),
        }
    }

    fn eval(&self, variables: &Variables<'_>, budget: &mut CostBudget) -> Result<Value> {
        if variables.dialect != self.dialect {
            return Err(Error::runtime("the variables are those of another dialect"));
        }
        let mut meter = Meter::within(budget.left);
        let granted = meter.left();
        let result = eval::evaluate(&self.root, variables, &mut meter);
        budget.left -= granted - meter.left();
        result
    }
}

/// An object in the form that programs read. Convert it once for any number of them; clones share it.
#[derive(Clone, Debug)]
pub struct InputObject(Value);

impl InputObject {
    /// Whole numbers become `int` and all others `double`, as in Kubernetes.
    pub fn new(object: &serde_json::Value) -> Self {
        Self(Value::from_json(object, |number| number.as_i64()))
    }
}

/// Looks up the `name` and `value` items of one cluster's AddOnPlacementScore, by the name of that object.
pub type Scores<'a> = dyn Fn(&str) -> Option<Vec<(String, i64)>> + Sync + 'a;

/// The values of a dialect's variables for one evaluation. They are borrowed, so this is cheap to build.
#[derive(Clone, Copy)]
pub struct Variables<'a> {
    dialect: Dialect,
    input: &'a InputObject,
    result: Option<bool>,
    scores: Option<&'a Scores<'a>>,
}

impl<'a> Variables<'a> {
    /// Sets `object`.
    pub fn manifest(object: &'a InputObject) -> Self {
        Self { dialect: Dialect::Manifest, input: object, result: None, scores: None }
    }

    /// Sets `managedCluster`.
    pub fn cluster(managed_cluster: &'a InputObject) -> Self {
        Self { dialect: Dialect::Cluster, input: managed_cluster, result: None, scores: None }
    }

    /// Sets `clusters`.
    pub fn gate(clusters: &'a InputObject) -> Self {
        Self { dialect: Dialect::Gate, input: clusters, result: None, scores: None }
    }

    /// Sets `result`. Without it, reading `result` is a run-time error.
    pub fn with_result(self, result: bool) -> Self {
        Self { result: Some(result), ..self }
    }

    /// Feeds `managedCluster.scores()`. Without it, the cluster has no scores.
    pub fn with_scores(self, scores: &'a Scores<'a>) -> Self {
        Self { scores: Some(scores), ..self }
    }
}

/// The cost that several evaluations may have together. Each is also limited to 1,000,000 on its own.
#[derive(Clone, Debug)]
pub struct CostBudget {
    left: usize,
}

impl CostBudget {
    /// A budget of `cost` units.
    pub fn new(cost: usize) -> Self {
        Self { left: cost }
    }

    /// What has not been spent.
    pub fn remaining(&self) -> usize {
        self.left
    }
}

/// 10,000,000: the budget for one manifest, or for one predicate on one cluster.
impl Default for CostBudget {
    fn default() -> Self {
        Self::new(DEFAULT_BUDGET)
    }
}
