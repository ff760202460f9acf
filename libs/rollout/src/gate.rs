//! What must hold between two stages of a rollout.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::Value;
use windrose_api::work::{self, GateStatus};
use windrose_expr::cel::{Budget, Compiler, Dialect, Input, Program, Variables};

use crate::strategy::{GroupName, duration};
use crate::{InvalidStrategy, whole_seconds};

#[derive(Clone, Debug, PartialEq)]
pub struct Gate {
    pub name: String,
    pub needs_approval: bool,
    pub(crate) after: Option<GroupName>,
    wait: SignedDuration,
    check: Option<String>,
    timeout: Option<SignedDuration>,
}

/// Checks the expressions of all the gates of one rollout, within one limit.
pub struct GateCompiler(Compiler);

impl Default for GateCompiler {
    fn default() -> Self {
        Self(Compiler::new(Dialect::Gate))
    }
}

/// What decides whether gates open. All of it must be about the revision that is being rolled out.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    pub recorded: &'a [GateStatus],
    /// Who has approved the gate with this name.
    pub approver: &'a dyn Fn(&str) -> Option<String>,
    /// The value of `clusters` in a check.
    pub clusters: &'a dyn Fn() -> Value,
}

/// The way through the gates before a stage.
#[derive(Debug, Default)]
pub(crate) struct Passage {
    /// The gates that open now, and the one that stays shut.
    pub statuses: Vec<GateStatus>,
    pub shut: Option<Shut>,
}

#[derive(Debug)]
pub(crate) struct Shut {
    pub why: String,
    pub has_timed_out: bool,
    pub recheck: Option<Timestamp>,
}

impl Gate {
    pub(crate) fn parse(
        index: usize,
        spec: &work::Gate,
        GateCompiler(compiler): &mut GateCompiler,
    ) -> Result<Self, InvalidStrategy> {
        let at = |field| move |problem| InvalidStrategy { field: format!("gates[{index}]{field}"), problem };
        if spec.wait.is_none() && spec.check.is_none() && !spec.approval {
            return Err(at("")("needs a wait, a check or approval".to_owned()));
        }
        if let Some(source) = &spec.check {
            compiler.compile(source).map_err(|error| at(".check")(error.to_string()))?;
        }
        Ok(Self {
            name: spec.name.clone(),
            needs_approval: spec.approval,
            after: spec.after.clone().map(GroupName::from),
            wait: duration(spec.wait.as_deref().unwrap_or_default()).map_err(at(".wait"))?,
            check: spec.check.clone(),
            timeout: spec.timeout.as_deref().map(duration).transpose().map_err(at(".timeout"))?,
        })
    }

    /// Whether a status or an approval with this name is about this gate.
    pub fn is_named(&self, name: &str) -> bool {
        match (&self.after, name.split_once('.')) {
            (Some(_), _) => name == self.name,
            (None, parts) => {
                parts.is_some_and(|(own, index)| own == self.name && index.parse::<i32>().is_ok())
            }
        }
    }

    fn obstacle(&self, status: &GateStatus, evidence: Evidence<'_>, now: Timestamp) -> Option<Shut> {
        let name = &status.name;
        let later = |time: Timestamp, by| time.checked_add(by).unwrap_or(Timestamp::MAX);
        let waited = later(status.reached_time.0, self.wait);
        if now < waited {
            let why = format!("gate {name} waits until {waited}");
            return Some(Shut { why, has_timed_out: false, recheck: Some(waited) });
        }
        let lack = match self.check.as_ref().map(|source| evaluate(source, &(evidence.clusters)())) {
            Some(Ok(false)) => "its check is false".to_owned(),
            Some(Err(error)) => format!("its check cannot be evaluated: {error}"),
            _ if status.awaits_approval => "it needs approval".to_owned(),
            _ => return None,
        };
        let deadline = self.timeout.map(|timeout| later(waited, timeout));
        let has_timed_out = deadline.is_some_and(|deadline| deadline <= now);
        let why = format!("gate {name} {}: {lack}", if has_timed_out { "has timed out" } else { "is shut" });
        Some(Shut { why, has_timed_out, recheck: deadline.filter(|_| !has_timed_out) })
    }
}

fn evaluate(source: &str, clusters: &Value) -> windrose_expr::Result<bool> {
    let program = Program::compile(Dialect::Gate, source)?;
    program.eval_bool(&Variables::gate(&Input::new(clusters)), &mut Budget::default())
}

/// Goes through `gates`, each under the name given, as far as the first that is shut.
pub(crate) fn pass(gates: Vec<(String, &Gate)>, evidence: Evidence<'_>, now: Timestamp) -> Passage {
    let recorded: HashMap<_, _> = evidence.recorded.iter().map(|it| (it.name.as_str(), it)).collect();
    let mut passage = Passage::default();
    for (name, gate) in gates {
        let earlier = recorded.get(name.as_str());
        if earlier.is_some_and(|it| it.passed_time.is_some()) {
            continue;
        }
        let approved_by = gate.needs_approval.then(|| (evidence.approver)(&name)).flatten();
        let mut status = GateStatus {
            reached_time: Time(earlier.map_or(whole_seconds(now), |it| it.reached_time.0)),
            passed_time: None,
            awaits_approval: gate.needs_approval && approved_by.is_none(),
            approved_by,
            name,
        };
        passage.shut = gate.obstacle(&status, evidence, now);
        status.passed_time = passage.shut.is_none().then(|| Time(whole_seconds(now)));
        passage.statuses.push(status);
        if passage.shut.is_some() {
            break;
        }
    }
    passage
}
