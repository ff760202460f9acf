//! Decides a pod's status from its spec. Every container works, unless its image's tag is `broken` or
//! `missing`.

use k8s_openapi::api::core::v1::{
    Container, ContainerState, ContainerStateRunning, ContainerStateTerminated, ContainerStateWaiting,
    ContainerStatus, Pod, PodCondition, PodStatus,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

/// By then a kubelet's back-off is at its longest, and a Job with the default limit has failed.
const CRASH_LOOP_RESTARTS: i32 = 6;

/// What becomes of a container.
#[derive(Clone, Copy, PartialEq)]
enum ContainerOutcome {
    /// Waits behind an init container that does not succeed.
    Blocked,
    Runs,
    Completes,
    Fails,
    CrashLoops,
    /// Its image cannot be pulled.
    NeverStarts,
}

/// The status that `pod` should have, or `None` if the pod already has that status, has finished or is being deleted.
pub(super) fn next(pod: &Pod, now: Timestamp) -> Option<PodStatus> {
    let spec = pod.spec.as_ref()?;
    let current = pod.status.clone().unwrap_or_default();
    let finished = matches!(current.phase.as_deref(), Some("Succeeded" | "Failed"));
    if finished || pod.metadata.deletion_timestamp.is_some() {
        return None;
    }

    let policy = spec.restart_policy.as_deref().unwrap_or("Always");
    let when_broken = if policy == "Never" { ContainerOutcome::Fails } else { ContainerOutcome::CrashLoops };
    let when_working = if policy == "Always" { ContainerOutcome::Runs } else { ContainerOutcome::Completes };
    let mut initialized = true;
    let mut init = Vec::new();
    for container in spec.init_containers.iter().flatten() {
        let is_sidecar = container.restart_policy.as_deref() == Some("Always");
        let working = if is_sidecar { when_working } else { ContainerOutcome::Completes };
        init.push((container, container_outcome(container, initialized, working, when_broken)));
        initialized &= !has_tag(container, "broken") && !has_tag(container, "missing");
    }
    let main: Vec<_> = spec
        .containers
        .iter()
        .map(|container| (container, container_outcome(container, initialized, when_working, when_broken)))
        .collect();

    let all = |outcome| main.iter().all(|(_, actual)| *actual == outcome);
    let phase = match () {
        () if init.iter().chain(&main).any(|(_, outcome)| *outcome == ContainerOutcome::Fails) => "Failed",
        () if !initialized || main.iter().any(|(_, outcome)| *outcome == ContainerOutcome::NeverStarts) => {
            "Pending"
        }
        () if all(ContainerOutcome::Completes) => "Succeeded",
        () => "Running",
    };
    let unready = match phase {
        "Succeeded" => Some("PodCompleted"),
        "Failed" => Some("PodFailed"),
        _ => (!all(ContainerOutcome::Runs)).then_some("ContainersNotReady"),
    };

    let now = Time(now);
    let conditions = [
        ("PodScheduled", None),
        ("Initialized", (!initialized).then_some("ContainersNotInitialized")),
        ("ContainersReady", unready),
        ("Ready", unready),
    ];
    let statuses = |containers: &[(&Container, ContainerOutcome)]| {
        containers
            .iter()
            .map(|(container, outcome)| container_status(container, *outcome, &current, &now))
            .collect()
    };
    let wanted = PodStatus {
        phase: Some(phase.to_owned()),
        conditions: Some(conditions.map(|(kind, false_reason)| condition(kind, false_reason, &now)).into()),
        init_container_statuses: Some(statuses(&init)),
        container_statuses: Some(statuses(&main)),
        start_time: current.start_time.clone().or(Some(now.clone())),
        ..PodStatus::default()
    };
    (summary(&wanted) != summary(&current)).then_some(wanted)
}

fn container_outcome(
    container: &Container,
    may_start: bool,
    when_working: ContainerOutcome,
    when_broken: ContainerOutcome,
) -> ContainerOutcome {
    match () {
        () if !may_start => ContainerOutcome::Blocked,
        () if has_tag(container, "missing") => ContainerOutcome::NeverStarts,
        () if has_tag(container, "broken") => when_broken,
        () => when_working,
    }
}

fn has_tag(container: &Container, tag: &str) -> bool {
    let without_digest = container.image.as_deref().and_then(|image| image.split('@').next());
    without_digest.and_then(|image| image.rsplit_once(':')).is_some_and(|(_, found)| found == tag)
}

fn containers(status: &PodStatus) -> impl Iterator<Item = &ContainerStatus> {
    status.init_container_statuses.iter().chain(&status.container_statuses).flatten()
}

/// All that can change in a pod's life: each container's image, and why it waits.
fn summary(status: &PodStatus) -> Vec<(&str, Option<&ContainerStateWaiting>)> {
    containers(status)
        .map(|container| {
            (&*container.image, container.state.as_ref().and_then(|state| state.waiting.as_ref()))
        })
        .collect()
}

/// A condition that is true, unless there is a reason why not.
fn condition(kind: &str, false_reason: Option<&str>, now: &Time) -> PodCondition {
    PodCondition {
        type_: kind.to_owned(),
        status: if false_reason.is_some() { "False" } else { "True" }.to_owned(),
        reason: false_reason.map(str::to_owned),
        last_transition_time: Some(now.clone()),
        ..PodCondition::default()
    }
}

fn container_status(
    container: &Container,
    outcome: ContainerOutcome,
    current: &PodStatus,
    now: &Time,
) -> ContainerStatus {
    let image = container.image.clone().unwrap_or_default();
    let waiting = |reason: &str, message| ContainerState {
        waiting: Some(ContainerStateWaiting { reason: Some(reason.to_owned()), message }),
        ..ContainerState::default()
    };
    let exited = |exit_code, reason: &str| ContainerState {
        terminated: Some(ContainerStateTerminated {
            exit_code,
            reason: Some(reason.to_owned()),
            started_at: Some(now.clone()),
            finished_at: Some(now.clone()),
            ..ContainerStateTerminated::default()
        }),
        ..ContainerState::default()
    };
    let state = match outcome {
        ContainerOutcome::Blocked => waiting("PodInitializing", None),
        ContainerOutcome::Runs => ContainerState {
            running: Some(ContainerStateRunning { started_at: Some(now.clone()) }),
            ..ContainerState::default()
        },
        ContainerOutcome::Completes => exited(0, "Completed"),
        ContainerOutcome::Fails => exited(1, "Error"),
        ContainerOutcome::CrashLoops => {
            let message = format!("back-off 5m0s restarting failed container={}", container.name);
            waiting("CrashLoopBackOff", Some(message))
        }
        ContainerOutcome::NeverStarts => {
            let cause = format!("failed to pull and unpack image {image:?}: not found");
            if containers(current).any(|reported| reported.image == image) {
                let message = format!("Back-off pulling image {image:?}: ErrImagePull: {cause}");
                waiting("ImagePullBackOff", Some(message))
            } else {
                waiting("ErrImagePull", Some(cause))
            }
        }
    };
    ContainerStatus {
        name: container.name.clone(),
        image,
        ready: outcome == ContainerOutcome::Runs,
        started: Some(outcome == ContainerOutcome::Runs),
        restart_count: if outcome == ContainerOutcome::CrashLoops { CRASH_LOOP_RESTARTS } else { 0 },
        state: Some(state),
        last_state: (outcome == ContainerOutcome::CrashLoops).then(|| exited(1, "Error")),
        ..ContainerStatus::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(policy: &str, init: &[&str], main: &[&str]) -> Pod {
        let containers = |images: &[&str]| -> Vec<_> {
            images.iter().map(|image| json!({"name": "c", "image": image})).collect()
        };
        let spec = json!({"restartPolicy": policy, "initContainers": containers(init),
                          "containers": containers(main)});
        serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap()
    }

    fn is_ready(status: &PodStatus) -> bool {
        status
            .conditions
            .iter()
            .flatten()
            .any(|condition| condition.type_ == "Ready" && condition.status == "True")
    }

    #[test]
    fn the_tag_and_the_restart_policy_decide_the_phase() {
        for (pod, phase, ready) in [
            (pod("Always", &[], &["app:1"]), "Running", true),
            (pod("Always", &["init:1"], &["app:1"]), "Running", true),
            (pod("Always", &[], &["broken", "broken:5000/app", "app:unbroken"]), "Running", true),
            (pod("Always", &[], &["app:1", "app:broken"]), "Running", false),
            (pod("Always", &[], &["app:broken@sha256:00"]), "Running", false),
            (pod("Always", &["init:broken"], &["app:1"]), "Pending", false),
            (pod("Always", &[], &["app:1", "app:missing"]), "Pending", false),
            (pod("Never", &["init:missing"], &["job:1"]), "Pending", false),
            (pod("Never", &[], &["job:1"]), "Succeeded", false),
            (pod("Never", &[], &["job:broken"]), "Failed", false),
            (pod("Never", &["init:broken"], &["job:1"]), "Failed", false),
            (pod("OnFailure", &[], &["job:1"]), "Succeeded", false),
            (pod("OnFailure", &[], &["job:broken"]), "Running", false),
        ] {
            let status = next(&pod, Timestamp::UNIX_EPOCH).unwrap();
            assert_eq!((status.phase.as_deref(), is_ready(&status)), (Some(phase), ready), "{:?}", pod.spec);
        }
    }

    #[test]
    fn a_failed_pull_turns_into_a_back_off_and_stays_so() {
        let mut pod = pod("Always", &[], &["app:missing"]);
        for reason in ["ErrImagePull", "ImagePullBackOff"] {
            pod.status = next(&pod, Timestamp::UNIX_EPOCH);
            assert_eq!(json!(pod.status)["containerStatuses"][0]["state"]["waiting"]["reason"], reason);
        }
        assert_eq!(next(&pod, Timestamp::now()), None);
    }

    #[test]
    fn a_status_is_written_again_only_when_an_image_changes() {
        let mut broken = pod("Always", &[], &["app:broken"]);
        broken.status = next(&broken, Timestamp::UNIX_EPOCH);
        assert_eq!(next(&broken, Timestamp::now()), None);
        let fixed = Pod { status: broken.status, ..pod("Always", &[], &["app:2"]) };
        assert!(is_ready(&next(&fixed, Timestamp::now()).unwrap()));
    }
}
