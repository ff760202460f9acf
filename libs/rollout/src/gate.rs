//! Rollout gates: what must be true before a rollout goes from one stage to the next.

use std::collections::{HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::Value;
use windrose_api::work::{self, GateStatus};
use windrose_expr::cel::{Compiler, CostBudget, Dialect, InputObject, Program, Variables};

use crate::strategy::{GroupRef, parse_duration};
use crate::{InvalidStrategy, Strategy, whole_seconds};

/// A validated entry of `rolloutStrategy.gates`.
#[derive(Clone, Debug, PartialEq)]
pub struct RolloutGate {
    pub name: String,
    pub needs_approval: bool,
    /// The decision group that the gate follows. With `None` it follows every stage, as `<name>.<group index>`.
    pub(crate) after: Option<GroupRef>,
    wait: SignedDuration,
    check: Option<String>,
    timeout: Option<SignedDuration>,
}

/// Validates all the gates of one replica set or add-on. Their names must differ, and their checks share one limit.
pub struct GateCompiler {
    checks: Compiler,
    names: HashSet<String>,
}

impl Default for GateCompiler {
    fn default() -> Self {
        Self { checks: Compiler::new(Dialect::Gate), names: HashSet::new() }
    }
}

/// What decides whether gates open. All of it must be about the revision that is being rolled out.
#[derive(Clone, Copy)]
pub struct GateInputs<'a> {
    /// The gates' statuses as last recorded.
    pub recorded: &'a [GateStatus],
    /// Who has approved the gate with this name.
    pub approver: &'a dyn Fn(&str) -> Option<String>,
    /// The value of `clusters` in a check.
    pub clusters: &'a dyn Fn() -> Value,
}

/// The result of evaluating the gates before a stage.
#[derive(Debug, Default)]
pub(crate) struct GateEvaluation {
    /// The gates that open now, and the one that stays closed.
    pub statuses: Vec<GateStatus>,
    pub closed: Option<ClosedGate>,
}

/// The gate that a rollout waits at.
#[derive(Debug)]
pub(crate) struct ClosedGate {
    pub message: String,
    pub has_timed_out: bool,
    pub recheck: Option<Timestamp>,
}

impl RolloutGate {
    pub(crate) fn parse(
        index: usize,
        spec: &work::RolloutGateSpec,
        compiler: &mut GateCompiler,
    ) -> Result<Self, InvalidStrategy> {
        let at = |field| move |problem| InvalidStrategy { field: format!("gates[{index}]{field}"), problem };
        if !compiler.names.insert(spec.name.clone()) {
            return Err(at(".name")("another gate has this name".to_owned()));
        }
        if spec.wait.is_none() && spec.check.is_none() && !spec.approval {
            return Err(at("")("needs a wait, a check or approval".to_owned()));
        }
        if let Some(source) = &spec.check {
            compiler.checks.compile(source).map_err(|error| at(".check")(error.to_string()))?;
        }
        Ok(Self {
            name: spec.name.clone(),
            needs_approval: spec.approval,
            after: spec.after.clone().map(GroupRef::from),
            wait: parse_duration(spec.wait.as_deref().unwrap_or_default()).map_err(at(".wait"))?,
            check: spec.check.clone(),
            timeout: spec.timeout.as_deref().map(parse_duration).transpose().map_err(at(".timeout"))?,
        })
    }

    /// Whether a status or an approval with this name is about this gate.
    pub(crate) fn is_named(&self, name: &str) -> bool {
        match (&self.after, name.split_once('.')) {
            (Some(_), _) => name == self.name,
            (None, parts) => {
                parts.is_some_and(|(own, index)| own == self.name && index.parse::<i32>().is_ok())
            }
        }
    }

    fn why_closed(&self, status: &GateStatus, inputs: GateInputs<'_>, now: Timestamp) -> Option<ClosedGate> {
        let name = &status.name;
        let later = |time: Timestamp, by| time.checked_add(by).unwrap_or(Timestamp::MAX);
        let waited = later(status.reached_time.0, self.wait);
        if now < waited {
            let message = format!("gate {name} waits until {waited}");
            return Some(ClosedGate { message, has_timed_out: false, recheck: Some(waited) });
        }
        let reason = match self.check.as_ref().map(|source| evaluate_check(source, &(inputs.clusters)())) {
            Some(Ok(false)) => "its check is false".to_owned(),
            Some(Err(error)) => format!("its check cannot be evaluated: {error}"),
            _ if status.awaits_approval => "it needs approval".to_owned(),
            _ => return None,
        };
        let deadline = self.timeout.map(|timeout| later(waited, timeout));
        let has_timed_out = deadline.is_some_and(|deadline| deadline <= now);
        let message =
            format!("gate {name} {}: {reason}", if has_timed_out { "has timed out" } else { "is shut" });
        Some(ClosedGate { message, has_timed_out, recheck: deadline.filter(|_| !has_timed_out) })
    }
}

/// The gate that a request to approve means: the `named` one or, if that is empty, the only one that is `awaited`. A
/// gate that is named may be approved before the rollout reaches it.
pub fn gate_to_approve<'a>(
    named: &str,
    awaited: &[String],
    strategies: impl IntoIterator<Item = &'a Strategy>,
) -> Result<String, String> {
    let mut gates = strategies.into_iter().flat_map(|strategy| &strategy.gates);
    match (named, awaited) {
        ("", [only]) => Ok(only.clone()),
        ("", []) => Err("no gate awaits approval".to_owned()),
        ("", _) => Err(format!("several gates await approval; name one of {}", awaited.join(", "))),
        _ if awaited.iter().any(|gate| gate == named)
            || gates.any(|gate| gate.needs_approval && gate.is_named(named)) =>
        {
            Ok(named.to_owned())
        }
        _ => Err(format!("the rollout has no gate {named} that needs approval")),
    }
}

fn evaluate_check(source: &str, clusters: &Value) -> windrose_expr::Result<bool> {
    let program = Program::compile(Dialect::Gate, source)?;
    program.eval_bool(&Variables::gate(&InputObject::new(clusters)), &mut CostBudget::default())
}

/// Evaluates `gates` in order, up to the first that is closed. Each comes with its name in the status.
pub(crate) fn evaluate_gates(
    gates: Vec<(String, &RolloutGate)>,
    inputs: GateInputs<'_>,
    now: Timestamp,
) -> GateEvaluation {
    let recorded: HashMap<_, _> =
        inputs.recorded.iter().map(|status| (status.name.as_str(), status)).collect();
    let mut evaluation = GateEvaluation::default();
    for (name, gate) in gates {
        let earlier = recorded.get(name.as_str());
        if earlier.is_some_and(|status| status.passed_time.is_some()) {
            continue;
        }
        let approved_by = gate.needs_approval.then(|| (inputs.approver)(&name)).flatten();
        let mut status = GateStatus {
            reached_time: Time(earlier.map_or(whole_seconds(now), |status| status.reached_time.0)),
            passed_time: None,
            awaits_approval: gate.needs_approval && approved_by.is_none(),
            approved_by,
            name,
        };
        evaluation.closed = gate.why_closed(&status, inputs, now);
        status.passed_time = evaluation.closed.is_none().then(|| Time(whole_seconds(now)));
        evaluation.statuses.push(status);
        if evaluation.closed.is_some() {
            break;
        }
    }
    evaluation
}
