use serde_json::json;
use windrose_api::condition::ConditionStatus::{False, True, Unknown};

use super::*;
use crate::cluster::Kind;
use crate::status::ConditionRules;

fn finding(name: &str) -> ManifestResult {
    ManifestResult {
        meta: ResourceMeta { kind: "Pod".to_owned(), name: name.to_owned(), ..ResourceMeta::default() },
        applied: ApplyState::Yes,
        presence: ObjectPresence::Present,
        observation: Observation::default(),
        has_completion_rule: false,
        repeated_drift: None,
    }
}

fn ruled(name: &str, status: ConditionStatus) -> ManifestResult {
    let conditions = vec![Condition::new(name, status, "ConditionRuleEvaluated", "its own words")];
    ManifestResult { observation: Observation { conditions, ..Observation::default() }, ..finding("ruled") }
}

fn with_health(health: ObjectHealth, mut finding: ManifestResult) -> ManifestResult {
    finding.observation.assessment = Some(health.into());
    finding
}

fn after(
    previous: &ManifestWorkStatus,
    generation: i64,
    second: i64,
    findings: Vec<ManifestResult>,
) -> ManifestWorkStatus {
    report(
        &PreviousStatus::new(previous),
        generation,
        findings,
        None,
        Timestamp::from_second(second).unwrap(),
    )
}

fn first(findings: Vec<ManifestResult>) -> ManifestWorkStatus {
    after(&ManifestWorkStatus::default(), 1, 1, findings)
}

fn said(conditions: &Conditions, name: &str) -> String {
    conditions
        .get(name)
        .map(|condition| format!("{:?} {}", condition.status, condition.reason))
        .unwrap_or_default()
}

#[test]
fn one_failure_fails_the_work_and_is_named() {
    let failed = |applied| ManifestResult { applied, ..finding("b") };
    let failures = [ApplyState::Failed("no".to_owned()), ApplyState::BadIgnoreFields(String::new())];
    let status = first([finding("a")].into_iter().chain(failures.map(failed)).collect());
    let manifests =
        status.resource_status.manifests.iter().map(|manifest| said(&manifest.conditions, APPLIED));
    assert_eq!(
        manifests.collect::<Vec<_>>(),
        [
            "True AppliedManifestComplete",
            "False AppliedManifestFailed",
            "False AppliedManifestSSAIgnoreFieldError"
        ]
    );
    assert_eq!(said(&status.conditions, APPLIED), "False AppliedManifestWorkFailed");
    assert_eq!(status.conditions.get(APPLIED).unwrap().message, "Pod b: no (and 1 more)");
}

#[test]
fn available_is_about_existence() {
    let unreadable = || ObjectPresence::Unreadable(String::new());
    for (presences, last, work) in [
        (vec![ObjectPresence::Present], "True ResourceAvailable", "True ResourcesAvailable"),
        (
            vec![unreadable(), ObjectPresence::Absent],
            "False ResourceNotAvailable",
            "False ResourcesNotAvailable",
        ),
        (
            vec![ObjectPresence::Present, unreadable()],
            "Unknown FetchingResourceFailed",
            "Unknown ResourcesStatusUnknown",
        ),
        (
            vec![ObjectPresence::Unresolved],
            "Unknown IncompleteResourceMeta",
            "Unknown ResourcesStatusUnknown",
        ),
    ] {
        let status = first(
            presences.into_iter().map(|presence| ManifestResult { presence, ..finding("a") }).collect(),
        );
        assert_eq!(said(&status.resource_status.manifests.last().unwrap().conditions, AVAILABLE), last);
        assert_eq!(said(&status.conditions, AVAILABLE), work);
    }
    assert_eq!(said(&first(Vec::new()).conditions, AVAILABLE), "Unknown ResourcesStatusUnknown");
}

#[test]
fn rule_conditions_roll_up_to_the_worst() {
    for (name, statuses, expected) in [
        ("Up", &[True, True][..], True),
        ("Up", &[True, Unknown], Unknown),
        ("Up", &[True, Unknown, False], False),
        (PROGRESSING, &[False, Unknown, True], True),
        (PROGRESSING, &[False, Unknown], Unknown),
    ] {
        let status =
            first(statuses.iter().map(|status| ruled(name, *status)).chain([finding("plain")]).collect());
        assert_eq!(said(&status.conditions, name), format!("{expected:?} ConditionRulesAggregated"));
    }
    assert_eq!(first(vec![ruled("Up", True)]).conditions.get("Up").unwrap().message, "its own words");
}

#[test]
fn health_counts_unless_a_rule_replaces_it_and_degraded_is_progressing() {
    let slow = || ObjectHealth::Progressing(String::new());
    let broken = || ObjectHealth::Degraded(String::new());
    let plain = |health| with_health(health, finding("plain"));
    for (case, (findings, expected)) in (1..).zip([
        (vec![finding("a")], [None, None]),
        (vec![plain(ObjectHealth::Healthy)], [Some(False), Some(False)]),
        (vec![plain(ObjectHealth::Healthy), plain(slow())], [Some(True), Some(False)]),
        (vec![plain(ObjectHealth::Healthy), plain(broken())], [Some(True), Some(True)]),
        (vec![with_health(slow(), ruled(PROGRESSING, False))], [Some(False), Some(False)]),
        (vec![ruled(PROGRESSING, False), plain(slow())], [Some(True), Some(False)]),
        (vec![with_health(ObjectHealth::Healthy, ruled(DEGRADED, True))], [Some(True), Some(True)]),
        (vec![with_health(broken(), ruled(DEGRADED, False))], [Some(True), Some(False)]),
    ]) {
        let status = first(findings);
        let found = [PROGRESSING, DEGRADED]
            .map(|name| status.conditions.current(name, 1).map(|condition| condition.status));
        assert_eq!(found, expected, "case {case}");
        let mut health = [PROGRESSING, DEGRADED].into_iter().filter_map(|name| status.conditions.get(name));
        assert!(health.all(is_from_rule), "case {case}: an agent of Open Cluster Management would leave it");
    }
}

#[test]
fn times_move_only_with_a_generation_or_a_value() {
    let counting = |count: i64| {
        let values = json!([{"name": "n", "fieldValue": {"type": "Integer", "integer": count}}]);
        let conditions = vec![Condition::new(STATUS_FEEDBACK_SYNCED, true, "StatusFeedbackSynced", "")];
        let observation =
            Observation { values: serde_json::from_value(values).unwrap(), conditions, assessment: None };
        ManifestResult { observation, ..finding("a") }
    };
    let before = first(vec![finding("b"), counting(1)]);
    assert_eq!(after(&before, 1, 5, vec![finding("b"), counting(1)]), before);
    for (generation, count, expected) in [(1, 1, [1, 1, 1]), (2, 1, [5, 1, 1]), (1, 2, [1, 1, 5])] {
        let reordered = after(&before, generation, 5, vec![counting(count), finding("b")]);
        let time =
            |name| reordered.resource_status.manifests[0].conditions.get(name).unwrap().last_transition_time;
        assert_eq!([APPLIED, AVAILABLE, STATUS_FEEDBACK_SYNCED].map(|name| time(name).as_second()), expected);
    }
}

#[test]
fn a_condition_goes_with_its_rule() {
    let before = first(vec![ruled("Up", True)]);
    let mut observation = Observation::from_status(before.resource_status.manifests.first());
    assert_eq!(observation.conditions.len(), 1);
    observation.limit_to(None);
    let status = after(&before, 2, 2, vec![ManifestResult { observation, ..finding("ruled") }]);
    assert_eq!(
        status.conditions.get("Up").or(status.resource_status.manifests[0].conditions.get("Up")),
        None
    );
}

#[test]
fn a_job_that_could_not_be_created_keeps_the_work_from_completing() {
    let failed = ManifestResult {
        applied: ApplyState::Failed(String::new()),
        has_completion_rule: true,
        ..finding("a")
    };
    assert_eq!(first(vec![ruled(COMPLETE, True), failed]).conditions.get(COMPLETE).unwrap().status, Unknown);
}

#[test]
fn a_job_that_removes_itself_keeps_its_ending() {
    for (health, expected) in
        [(ObjectHealth::Healthy, False), (ObjectHealth::Degraded("failed".to_owned()), True)]
    {
        let ended = first(vec![with_health(health, ruled(COMPLETE, True))]);
        let gone = ManifestResult { presence: ObjectPresence::Absent, ..ruled(COMPLETE, True) };
        let conditions = after(&ended, 2, 2, vec![gone]).conditions;
        assert_eq!(
            [PROGRESSING, DEGRADED].map(|name| conditions.current(name, 2).unwrap().status),
            [expected; 2]
        );
    }
}

#[test]
fn a_job_that_goes_the_moment_it_ends_is_no_longer_progressing() {
    let rule = json!([{"type": "WellKnownConditions", "condition": "Complete"}]);
    let rules = ConditionRules::of(rule);
    let kind = Kind::named("batch/v1 Job");
    let seen = |job, presence| {
        let observation = Observation::new(&kind, &job, (None, None), Some(&rules), Timestamp::UNIX_EPOCH);
        vec![ManifestResult { observation, presence, ..finding("job") }]
    };
    let running = first(seen(json!({}), ObjectPresence::Present));
    for presence in [ObjectPresence::Present, ObjectPresence::Absent] {
        for (ending, expected) in [("Complete", False), ("Failed", True)] {
            let job = json!({"metadata": {"deletionTimestamp": Timestamp::UNIX_EPOCH},
                             "status": {"conditions": [{"type": ending, "status": "True"}]}});
            let conditions = after(&running, 1, 2, seen(job, presence.clone())).conditions;
            let found = [PROGRESSING, DEGRADED].map(|name| conditions.get(name).unwrap().status);
            assert_eq!(found, [expected; 2], "{ending}, {presence:?}");
        }
    }
}

#[test]
fn a_large_status_keeps_its_failures_and_counts_every_object() {
    let of_number = |number: usize| match number {
        4_000.. => {
            ManifestResult { applied: ApplyState::Failed("no".to_owned()), ..finding(&number.to_string()) }
        }
        _ => finding(&number.to_string()),
    };
    let findings = || (0..4_010).map(of_number).collect();
    let status = first(findings());
    assert!(serde_json::to_string(&status).unwrap().len() < 600_000);
    let manifests = &status.resource_status.manifests;
    assert_eq!(manifests.iter().filter(|entry| !entry.conditions.is_true(APPLIED)).count(), 10);
    assert_eq!(status.conditions.get(APPLIED).unwrap().message, "Pod 4000: no (and 9 more)");
    assert_eq!(after(&status, 1, 99, findings()), status, "the same entries are kept each time");
}
