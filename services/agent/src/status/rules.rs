//! Computes conditions from an object, as its condition rules ask.

use std::cell::LazyCell;

use serde_json::Value;
use windrose_api::condition::Condition;
use windrose_api::work::{APPLIED, COMPLETE, ConditionRule, ConditionRuleType, DELETING};
use windrose_expr::cel::{Compiler, CostBudget, InputObject, Program, Variables};

use super::health;
use crate::cluster::Kind;
use crate::json;

/// The condition rules of one entry of `manifestConfigs`, compiled.
pub(crate) struct ConditionRules(Vec<CompiledConditionRule>);

struct CompiledConditionRule {
    condition: String,
    /// `None` for a well-known condition.
    expressions: Option<Vec<Compiled>>,
    message: String,
    message_expression: Option<Compiled>,
}

type Compiled = windrose_expr::Result<Program>;

/// Whether a rule set the condition, on a manifest or on the work.
pub(super) fn is_from_rule(condition: &Condition) -> bool {
    condition.reason.starts_with("ConditionRule")
}

impl ConditionRules {
    pub(crate) fn new(rules: Vec<ConditionRule>, compiler: &mut Compiler) -> Self {
        let compile = |rule: ConditionRule| CompiledConditionRule {
            expressions: (rule.r#type == ConditionRuleType::Cel)
                .then(|| compile_all(&rule.cel_expressions, compiler)),
            message_expression: (!rule.message_expression.is_empty())
                .then(|| compiler.compile(&rule.message_expression)),
            condition: rule.condition,
            message: rule.message,
        };
        Self(rules.into_iter().map(compile).collect())
    }

    #[cfg(test)]
    pub(super) fn of(rules: Value) -> Self {
        let mut compiler = Compiler::new(windrose_expr::cel::Dialect::Manifest);
        Self::new(serde_json::from_value(rules).unwrap(), &mut compiler)
    }

    pub(crate) fn mentions(&self, condition: &str) -> bool {
        self.0.iter().any(|rule| rule.condition == condition)
    }

    pub(crate) fn has_expressions(&self) -> bool {
        self.0.iter().any(|rule| rule.expressions.is_some() || rule.message_expression.is_some())
    }

    /// Rejects a rule for a type that the agent sets itself, or that would make the hub refuse the status.
    pub(crate) fn validation_error(&self) -> Option<String> {
        let rule = self.0.iter().find(|rule| rule.expressions.is_some() && !is_settable(&rule.condition))?;
        Some(format!("a condition rule cannot set the type {:?}", rule.condition))
    }

    pub(super) fn evaluate(&self, kind: &Kind, object: &Value) -> Vec<Condition> {
        let input = LazyCell::new(|| InputObject::new(object));
        let mut budget = CostBudget::default();
        let evaluate = |rule: &CompiledConditionRule| {
            let name = &rule.condition;
            let (holds, plain) = match &rule.expressions {
                None if name == COMPLETE => completion(kind, object)?,
                None => return None,
                Some(expressions) => match all_hold(expressions, &input, &mut budget) {
                    Ok(holds) => (holds, format!("Manifest is {}{name}", if holds { "" } else { "not " })),
                    Err(error) => {
                        return Some(Condition::new(
                            name,
                            false,
                            "ConditionRuleExpressionError",
                            error.to_string(),
                        ));
                    }
                },
            };
            let computed = rule.message_expression.as_ref().map(|compiled| {
                let variables = Variables::manifest(&input).with_result(holds);
                let message =
                    program(compiled).and_then(|program| program.eval_string(&variables, &mut budget));
                message.unwrap_or_else(|error| format!("messageExpression: {error}"))
            });
            let message = computed.into_iter().chain([rule.message.clone()]).find(|text| !text.is_empty());
            Some(Condition::new(name, holds, "ConditionRuleEvaluated", message.unwrap_or(plain)))
        };
        self.0.iter().filter(|rule| is_settable(&rule.condition)).filter_map(evaluate).collect()
    }
}

/// A rule that is too large to compile has only that error, so it says so even while its first expression is false.
fn compile_all(sources: &[String], compiler: &mut Compiler) -> Vec<Compiled> {
    let compiled = sources.iter().map(|source| compiler.compile(source)).collect();
    compiler.check_limit().map_or_else(|error| vec![Err(error)], |()| compiled)
}

fn program(compiled: &Compiled) -> windrose_expr::Result<&Program> {
    compiled.as_ref().map_err(Clone::clone)
}

fn all_hold(
    expressions: &[Compiled],
    input: &InputObject,
    budget: &mut CostBudget,
) -> windrose_expr::Result<bool> {
    for compiled in expressions {
        if !program(compiled)?.eval_bool(&Variables::manifest(input), budget)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn completion(kind: &Kind, object: &Value) -> Option<(bool, String)> {
    match kind.group_kind() {
        ("batch", "Job") => {
            let finished =
                ["Complete", "Failed"].iter().any(|name| health::true_condition(object, name).is_some());
            Some((finished, format!("Job is {}finished", if finished { "" } else { "not " })))
        }
        ("", "Pod") => {
            let phase = json::text(&object["status"]["phase"]);
            Some((matches!(phase, "Succeeded" | "Failed"), format!("the pod's phase is {phase}")))
        }
        _ => None,
    }
}

/// A condition's type has the form of a label's key.
fn is_settable(name: &str) -> bool {
    let is_word = |word: &str, inner: &str| {
        let is_end = |c: char| c.is_ascii_alphanumeric();
        word.starts_with(is_end)
            && word.ends_with(is_end)
            && word.chars().all(|c| is_end(c) || inner.contains(c))
    };
    let (domain, word) = name.split_once('/').map_or((None, name), |(domain, word)| (Some(domain), word));
    let is_domain =
        |domain: &str| domain.split('.').all(|label| is_word(label, "-") && label == label.to_lowercase());
    name.len() <= 316
        && ![APPLIED, DELETING].contains(&name)
        && is_word(word, "-_.")
        && domain.is_none_or(is_domain)
}

#[cfg(test)]
mod tests;
