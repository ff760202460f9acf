//! The command line of the work agent. Flags have the names that Open Cluster Management gave them.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::{ArgAction, Args};
use windrose_api::work::WorkDriver;
use windrose_controller::{FeatureGates, RateLimit, RateLimitOptions, parse_period, parse_qps};

/// A grace period this long means never.
const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
/// The ManifestWork CRD refuses a longer `jsonRaw`, and the whole status with it.
const LONGEST_RAW_FEEDBACK: usize = 1024;

/// Settings of the work agent, and those that it shares with the registration agent.
#[derive(Args, Clone, Debug)]
pub(crate) struct WorkOptions {
    /// This cluster's name on the hub [default: for registration, the stored one or else a UUID]
    #[arg(long, visible_alias = "cluster-name", value_name = "NAME", value_parser = not_empty)]
    pub(crate) spoke_cluster_name: Option<String>,
    /// Kubeconfig of the managed cluster [default: as --kubeconfig]
    #[arg(long, value_name = "FILE")]
    pub(crate) spoke_kubeconfig: Option<PathBuf>,
    /// Kubeconfig of the cluster that the agent runs on [default: the pod's own]
    #[arg(long, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// How works arrive: kube, grpc or mqtt [default: grpc with --registration-auth=grpc, or else kube]
    #[arg(long, value_name = "DRIVER", value_parser = source_driver)]
    pub(crate) workload_source_driver: Option<WorkDriver>,
    /// The hub's kubeconfig, or the driver's file [default: kubeconfig or config.yaml in --hub-kubeconfig-dir]
    #[arg(long, value_name = "FILE")]
    pub(crate) workload_source_config: Option<PathBuf>,
    /// The agent's name in its events and to an MQTT broker [default: <cluster>-work-agent]
    #[arg(long, value_name = "ID", value_parser = not_empty)]
    pub(crate) cloudevents_client_id: Option<String>,
    #[arg(skip)]
    pub(crate) requires_tls: bool,
    /// Identifies this agent [default: random in its certificate, and the hub hash in its AppliedManifestWorks]
    #[arg(long, value_name = "ID")]
    pub(crate) agent_id: Option<String>,
    /// How many works are applied at once
    #[arg(long, value_name = "N", default_value = "10")]
    pub(crate) workload_agent_workers: NonZeroUsize,
    /// How often an object is read when it cannot be watched
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_period)]
    pub(crate) status_sync_interval: Duration,
    /// Deletes the objects of a work that the hub has lacked for this long [default: never]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    appliedmanifestwork_eviction_grace_period: Option<Duration>,
    /// The longest JsonRaw feedback value, in bytes, up to 1024
    #[arg(long, value_name = "N", default_value_t = LONGEST_RAW_FEEDBACK)]
    max_json_raw_length: usize,
    /// How many ReadOnly objects are watched. Further ones are read at the sync interval
    #[arg(long, value_name = "N", default_value_t = 50)]
    pub(crate) max_feedback_watch: u16,
    /// Turns optional features on or off
    #[arg(long, value_name = "NAME=BOOL", value_delimiter = ',', value_parser = feature_gate)]
    feature_gates: Vec<(Feature, bool)>,
    /// Exit when one of these files changes, to be started again with the new content
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    pub(crate) terminate_on_files: Vec<PathBuf>,

    #[command(flatten)]
    cluster_rate: RateLimitOptions,
    /// Like --kube-api-qps, which is for the managed cluster, for the hub
    #[arg(long, value_name = "RATE", value_parser = parse_qps)]
    hub_kube_api_qps: Option<f64>,
    /// Like --kube-api-burst, for the hub
    #[arg(long, value_name = "N")]
    hub_kube_api_burst: Option<NonZeroU32>,

    #[command(flatten)]
    pub(crate) election: ElectionOptions,
    #[command(flatten)]
    _ignored: IgnoredOptions,
}

#[derive(Args, Clone, Debug)]
pub(crate) struct ElectionOptions {
    /// Start at once, without holding the Lease. Only for a single replica
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value_t = false, default_missing_value = "true")]
    pub(crate) disable_leader_election: bool,
    /// The namespace of the Lease [default: the pod's or the kubeconfig's]
    #[arg(long)]
    pub(crate) namespace: Option<String>,
    /// How long a standby waits for a silent leader
    #[arg(long = "leader-election-lease-duration", value_name = "DURATION")]
    #[arg(default_value = "137s", value_parser = parse_period)]
    pub(crate) lease_duration: Duration,
    /// How long a leader goes on without renewing the Lease
    #[arg(long = "leader-election-renew-deadline", value_name = "DURATION")]
    #[arg(default_value = "107s", value_parser = parse_period)]
    pub(crate) renew_deadline: Duration,
    /// How often the Lease is renewed, or tried for
    #[arg(long = "leader-election-retry-period", value_name = "DURATION")]
    #[arg(default_value = "26s", value_parser = parse_period)]
    pub(crate) retry_period: Duration,
}

/// Accepted so that a Deployment written for Open Cluster Management's agent starts.
#[derive(Args, Clone, Debug)]
struct IgnoredOptions {
    #[arg(long = "cloudevents-client-codecs", hide = true)]
    _client_codecs: Vec<String>,
    #[arg(long = "hub-kubeconfig", hide = true)]
    _hub_kubeconfig: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Feature {
    ExecutorValidatingCaches,
    RawFeedbackJsonString,
    AddonManagement,
    ClusterClaim,
    ClusterProperty,
    MultipleHubs,
    /// For hubs before Kubernetes 1.19. It has no effect.
    V1beta1CSRAPICompatibility,
}

/// Each feature gate, with its default.
const FEATURES: [(Feature, bool); 7] = [
    (Feature::ExecutorValidatingCaches, false),
    (Feature::RawFeedbackJsonString, false),
    (Feature::AddonManagement, true),
    (Feature::ClusterClaim, true),
    (Feature::ClusterProperty, false),
    (Feature::MultipleHubs, false),
    (Feature::V1beta1CSRAPICompatibility, false),
];

/// An agent reaches the hub's own broker by `grpc`.
fn source_driver(name: &str) -> Result<WorkDriver, String> {
    WorkDriver::parse_among(name, &[WorkDriver::Kube, WorkDriver::Grpc, WorkDriver::Mqtt])
}

impl WorkOptions {
    /// Checks what no single flag's parser can.
    pub(crate) fn validate(&self) -> anyhow::Result<()> {
        let ElectionOptions { lease_duration, renew_deadline, retry_period, .. } = self.election;
        ensure!(
            retry_period < renew_deadline && renew_deadline < lease_duration,
            "leader election needs its retry period below its renew deadline, and that below its lease duration"
        );
        Ok(())
    }

    pub(crate) fn is_enabled(&self, feature: Feature) -> bool {
        FEATURES
            .iter()
            .chain(&self.feature_gates)
            .rfind(|(gate, _)| *gate == feature)
            .is_some_and(|(_, on)| *on)
    }

    /// `None` if nothing is ever evicted.
    pub(crate) fn eviction_grace(&self) -> Option<Duration> {
        self.appliedmanifestwork_eviction_grace_period.filter(|grace| *grace < NEVER)
    }

    /// `None` if feedback is never raw JSON.
    pub(crate) fn raw_feedback_limit(&self) -> Option<usize> {
        self.is_enabled(Feature::RawFeedbackJsonString)
            .then(|| self.max_json_raw_length.min(LONGEST_RAW_FEEDBACK))
    }

    pub(crate) fn cluster_rate_limit(&self) -> Option<RateLimit> {
        self.cluster_rate.limit()
    }

    pub(crate) fn hub_rate_limit(&self) -> Option<RateLimit> {
        RateLimitOptions { kube_api_qps: self.hub_kube_api_qps, kube_api_burst: self.hub_kube_api_burst }
            .limit()
    }
}

fn not_empty(text: &str) -> Result<String, &'static str> {
    if text.is_empty() { Err("must not be empty") } else { Ok(text.to_owned()) }
}

fn feature_gate(text: &str) -> Result<(Feature, bool), String> {
    let (name, on) = FeatureGates::parse_setting(text)?;
    let names = FEATURES.map(|(feature, _)| format!("{feature:?}"));
    let position = names.iter().position(|known| *known == name);
    position
        .map(|index| (FEATURES[index].0, on))
        .ok_or_else(|| format!("the feature gates are {}", names.join(", ")))
}

#[cfg(test)]
mod tests;
