//! From the status of an add-on's works to the conditions of its instance.

use serde_json::{Value, json};
use windrose_api::addon::{AVAILABLE, MANIFEST_APPLIED, ManagedClusterAddOnStatus, PROGRESSING};

use super::status_and_reason;
use crate::instance::observe::{DeliveryState, WorkObservation};
use crate::testing::{NOW, conditions, read};
use crate::view::AddonWork;

const HEALTHY: &str = "Applied=True Available=True";

/// A work of one manifest, rendered from the hash `h`. `feedback` is like `Replicas=1 PodPhase=Failed`.
fn work(kind: &str, condition_text: &str, feedback: &str) -> Value {
    let value = |(name, text): (&str, &str)| match text.parse::<i64>() {
        Ok(number) => json!({"name": name, "fieldValue": {"type": "Integer", "integer": number}}),
        Err(_) => json!({"name": name, "fieldValue": {"type": "String", "string": text}}),
    };
    let values: Value =
        feedback.split_whitespace().filter_map(|pair| pair.split_once('=')).map(value).collect();
    let report = json!({"resourceMeta": {"ordinal": 0}, "statusFeedback": {"values": values}});
    let version = match kind {
        "Deployment" | "DaemonSet" => "apps/v1",
        "Job" => "batch/v1",
        _ => "v1",
    };
    let mut work = json!({
        "metadata": {"name": "w", "namespace": "c", "uid": "w", "resourceVersion": "1", "generation": 1,
            "creationTimestamp": NOW},
        "spec": {"workload": {"manifests": [{"apiVersion": version, "kind": kind}]}},
        "status": {"conditions": conditions(condition_text), "resourceStatus": {"manifests": [report]}},
    });
    set_hash(&mut work, "h");
    work
}

fn set_hash(work: &mut Value, hash: &str) {
    let hashes = json!({"secrets/n/s": hash}).to_string();
    work["metadata"]["annotations"] = json!({"open-cluster-management.io/config-spec-hash": hashes});
}

fn observed(works: &[Value]) -> WorkObservation {
    WorkObservation {
        works: works.iter().map(read).collect(),
        is_template: true,
        is_hosted: false,
        is_cluster_unknown: false,
        own_configs: Vec::new(),
        delivery: if works.is_empty() { DeliveryState::Unknown } else { DeliveryState::Current },
    }
}

/// The status of an instance that has been given the hash `desired`, and had the conditions `before`.
fn reported(observation: &WorkObservation, desired: &str, before: &str) -> ManagedClusterAddOnStatus {
    let config = json!({"namespace": "n", "name": "s", "specHash": desired});
    let reference = json!({"resource": "secrets", "name": "s", "desiredConfig": config});
    let mut status = read(&json!({"configReferences": [reference], "conditions": conditions(before),
        "supportedConfigs": [{"resource": "secrets"}]}));
    observation.update_status(&mut status, 1, NOW);
    status
}

#[test]
fn availability_needs_a_pod_of_each_deployment_and_all_of_each_daemon_set() {
    let deployment = |feedback| work("Deployment", HEALTHY, feedback);
    let daemons = |feedback| work("DaemonSet", HEALTHY, feedback);
    let mut scaled_down = deployment("");
    scaled_down["spec"]["workload"]["manifests"][0]["spec"] = json!({"replicas": 0});
    for (works, expected) in [
        (vec![], "Unknown WorkNotFound"),
        (vec![work("Deployment", "", "")], "Unknown WorkNotApplied"),
        (vec![work("Deployment", "Applied=True Available=False", "")], "False WorkNotApplied"),
        (vec![deployment("")], "Unknown NoProbeResult"),
        (vec![deployment("Replicas=2")], "False ProbeUnavailable"),
        (vec![deployment("Replicas=2 ReadyReplicas=1")], "True ProbeAvailable"),
        (vec![deployment("ReadyReplicas=1"), deployment("Replicas=1")], "False ProbeUnavailable"),
        (vec![scaled_down], "True ProbeAvailable"),
        (vec![daemons("DesiredNumberScheduled=2 NumberReady=1")], "False ProbeUnavailable"),
        (vec![daemons("DesiredNumberScheduled=2 NumberReady=2")], "True ProbeAvailable"),
    ] {
        let status = reported(&observed(&works), "h", "");
        assert_eq!(status_and_reason(&status.state.conditions, AVAILABLE), expected, "{works:?}");
    }
}

#[test]
fn a_failure_to_apply_says_on_which_side_it_lies() {
    for (agent, delivery, expected) in [
        ("", DeliveryState::Current, ["", "False WaitingForManifestApplied"]),
        (HEALTHY, DeliveryState::Current, ["True AddonManifestApplied", "False Completed"]),
        ("Applied=False", DeliveryState::Current, ["False AddonManifestAppliedFailed", "True Failed"]),
        (HEALTHY, DeliveryState::Failed("refused".into()), ["False ManifestWorkApplyFailed", "True Failed"]),
    ] {
        let status =
            reported(&WorkObservation { delivery, ..observed(&[work("Secret", agent, "")]) }, "h", "");
        assert_eq!(
            [MANIFEST_APPLIED, PROGRESSING]
                .map(|condition| status_and_reason(&status.state.conditions, condition)),
            expected
        );
    }
}

#[test]
fn the_first_obstacle_to_progress_is_named() {
    let unsupported = vec![read(&json!({"resource": "others", "name": "o"}))];
    for (own_configs, before, expected) in [
        (unsupported, "", "False ConfigurationUnsupported"),
        (vec![], "", "False WaitingForManifestApplied"),
        (vec![], "ManifestApplied=True", "False WaitingForHostingManifestApplied"),
        (vec![], "ManifestApplied=True HostingManifestApplied=True", "True Progressing"),
    ] {
        let observation =
            WorkObservation { own_configs, is_template: false, is_hosted: true, ..observed(&[]) };
        assert_eq!(
            status_and_reason(&reported(&observation, "h", before).state.conditions, PROGRESSING),
            expected
        );
    }
}

#[test]
fn completing_needs_every_work_to_be_current_and_healthy() {
    let good = work("Secret", HEALTHY, "");
    let [mut edited, mut unhashed] = [good.clone(), good.clone()];
    edited["metadata"]["generation"] = 2.into();
    set_hash(&mut unhashed, "");
    for (works, desired, completes) in [
        (vec![good.clone(), good.clone()], "h", true),
        (vec![], "h", false),
        (vec![good.clone()], "newer", false),
        (vec![unhashed], "", false),
        (vec![good.clone(), edited], "h", false),
        (vec![good.clone(), work("Secret", "Applied=True", "")], "h", false),
        (vec![good, work("Secret", "Available=True", "")], "h", false),
        (vec![work("DaemonSet", HEALTHY, "DesiredNumberScheduled=0 NumberReady=0")], "h", false),
    ] {
        let status = reported(&observed(&works), desired, "ManifestApplied=True");
        let expected = if completes { "False Completed" } else { "True Progressing" };
        assert_eq!(status_and_reason(&status.state.conditions, PROGRESSING), expected, "{works:?}");
        let config = &status.config_references[0].reference;
        assert_eq!(config.last_applied_config == config.desired_config, completes);
    }
}

#[test]
fn a_hook_has_run_once_it_is_there_and_has_succeeded() {
    for (kind, condition_text, feedback, expected) in [
        ("Job", HEALTHY, "JobComplete=True", true),
        ("Job", HEALTHY, "JobComplete=False", false),
        ("Job", HEALTHY, "", false),
        ("Job", "Applied=True", "JobComplete=True", false),
        ("Pod", HEALTHY, "PodPhase=Succeeded", true),
        ("Pod", HEALTHY, "PodPhase=Failed", false),
    ] {
        assert_eq!(
            read::<AddonWork>(&work(kind, condition_text, feedback)).has_run,
            expected,
            "{kind} {feedback}"
        );
    }
}
