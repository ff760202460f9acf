//! What keeps one pod from being ready.

use jiff::{SignedDuration, Timestamp};

use super::views::{ContainerStatus, EventView, PodView, Terminated};

/// A container may crash or fail to pull for this long before its workload is `Degraded`. Many crash once
/// or twice while their database starts.
const TOLERATED_FOR: SignedDuration = SignedDuration::from_secs(45);
/// So many restarts are a lasting crash loop, even if the pod was ready between them.
const TOLERATED_RESTARTS: i32 = 5;
/// The kubelet waits up to 5 minutes between restarts. An older crash is no part of a loop.
const RECENT: SignedDuration = SignedDuration::from_mins(6);

pub(super) struct PodProblem {
    pub(super) text: String,
    /// When the workload becomes `Degraded`. `None` for a problem that may well pass, such as a wait for a new node.
    pub(super) fails_at: Option<Timestamp>,
    is_current: bool,
}

impl PodProblem {
    pub(super) fn of_earlier_revision(self) -> Self {
        let text =
            format!("{} (the pod is of an earlier revision; delete it if it is not replaced)", self.text);
        Self { text, fails_at: None, is_current: false }
    }

    /// The problem with the lowest value is the one to report.
    pub(super) fn precedence(&self) -> (bool, Timestamp) {
        (!self.is_current, self.fails_at.unwrap_or(Timestamp::MAX))
    }
}

/// `warning` is the pod's latest Warning event.
pub(super) fn problem(pod: &PodView, warning: Option<&EventView>, now: Timestamp) -> Option<PodProblem> {
    let PodView { metadata, status } = pod;
    let ready = status.condition("Ready");
    if status.phase == "Succeeded" || ready.is_some_and(|ready| ready.status == "True") {
        return None;
    }
    let unready_since = ready.and_then(|ready| ready.last_transition_time).or(metadata.creation_timestamp);
    let lasting_from = unready_since.and_then(|since| since.checked_add(TOLERATED_FOR).ok());
    let mut containers = status.init_container_statuses.iter().chain(&status.container_statuses);
    let of_container = containers.find_map(|container| container_problem(pod, container, lasting_from, now));
    let name = &metadata.name;
    let unscheduled = status.condition("PodScheduled").filter(|scheduled| scheduled.status == "False");
    let (text, fails_at) = match (of_container, unscheduled, warning) {
        (Some(found), ..) => found,
        (None, Some(scheduled), _) => {
            (format!("pod {name} cannot be scheduled: {}", scheduled.message), None)
        }
        _ if status.phase == "Failed" => (format!("pod {name} has failed: {}", status.message), None),
        (None, None, Some(warning)) => (format!("pod {name}: {}: {}", warning.reason, warning.message), None),
        (None, None, None) => return None,
    };
    Some(PodProblem { text, fails_at, is_current: true })
}

fn container_problem(
    pod: &PodView,
    container: &ContainerStatus,
    lasting_from: Option<Timestamp>,
    now: Timestamp,
) -> Option<(String, Option<Timestamp>)> {
    let subject = format!("container {} of pod {}", container.name, pod.metadata.name);
    let waiting = container.state.waiting.clone().unwrap_or_default();
    let last_exit = container.state.terminated.as_ref().or(container.last_state.terminated.as_ref());
    let crash = last_exit.filter(|exit| exit.exit_code != 0);
    // Between two back-offs the container runs for a moment.
    let keeps_crashing = container.restart_count > 1
        && crash.and_then(|crash| crash.finished_at).is_some_and(|time| now.duration_since(time) < RECENT);
    match waiting.reason.as_str() {
        _ if container.ready => None,
        _ if pod.status.phase == "Failed" => {
            Some((format!("{subject} has ended with {}", exit(crash?)), None))
        }
        reason if reason == "CrashLoopBackOff" || keeps_crashing => {
            let exit = last_exit.map(|last| format!(", {}", exit(last))).unwrap_or_default();
            let is_lasting = container.restart_count >= TOLERATED_RESTARTS;
            let fails_at = if is_lasting { Some(Timestamp::UNIX_EPOCH) } else { lasting_from };
            Some((format!("{subject} is in CrashLoopBackOff{exit}"), fails_at))
        }
        reason @ ("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName") => {
            let text = format!(
                "{subject} cannot pull the image {} ({reason}): {}",
                container.image, waiting.message
            );
            Some((text, lasting_from))
        }
        "CreateContainerConfigError" | "CreateContainerError" | "RunContainerError" => {
            Some((format!("{subject} cannot start: {}", waiting.message), lasting_from))
        }
        _ => None,
    }
}

/// Like "exit code 137 (OOMKilled)".
fn exit(terminated: &Terminated) -> String {
    match terminated.reason.as_str() {
        "" | "Error" | "Completed" => format!("exit code {}", terminated.exit_code),
        reason => format!("exit code {} ({reason})", terminated.exit_code),
    }
}
