use clap::Parser;

use super::*;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    options: WorkOptions,
}

fn parse(flags: &str) -> Result<WorkOptions, String> {
    let words = ["agent", "--cluster-name=edge"].into_iter().chain(flags.split_whitespace());
    let options = Command::try_parse_from(words).map_err(|error| error.to_string())?.options;
    options.validate().map(|()| options).map_err(|error| error.to_string())
}

#[test]
fn the_defaults_are_those_of_open_cluster_management_but_for_rate_limits() {
    let options = parse("").unwrap();
    let ElectionOptions { lease_duration, renew_deadline, retry_period, .. } = options.election;
    let durations = [options.status_sync_interval, lease_duration, renew_deadline, retry_period];
    assert_eq!(durations.map(|duration| duration.as_secs()), [10, 137, 107, 26]);
    assert_eq!(options.eviction_grace(), None);
    assert_eq!((options.max_feedback_watch, options.workload_agent_workers.get()), (50, 10));
    assert!(!options.is_enabled(Feature::ExecutorValidatingCaches) && options.raw_feedback_limit().is_none());
    assert!(options.cluster_rate_limit().is_none() && options.hub_rate_limit().is_none());
    assert_eq!((options.max_json_raw_length, options.election.disable_leader_election), (1024, false));
}

#[test]
fn works_come_from_the_mounted_kubeconfig_by_default() {
    use clap::FromArgMatches;

    let matches =
        crate::Options::augment_args(clap::Command::new("agent")).get_matches_from(["agent", "work"]);
    let options = crate::Options::from_arg_matches(&matches).unwrap();
    assert_eq!(options.work_source().unwrap(), (WorkDriver::Kube, "/spoke/hub-kubeconfig/kubeconfig".into()));
}

#[test]
fn the_flags_of_an_existing_deployment_are_accepted() {
    let options = parse(
        "--workload-source-driver=kube --agent-id=a --hub-kubeconfig=f \
         --terminate-on-files=f,g --cloudevents-client-id=c --cloudevents-client-codecs=manifestbundle \
         --kube-api-qps=20.5 --hub-kube-api-burst=7 \
         --disable-leader-election --status-sync-interval=1m0s --max-json-raw-length=5000 \
         --appliedmanifestwork-eviction-grace-period=876000h0m0s --feature-gates=RawFeedbackJsonString=true",
    )
    .unwrap();
    assert!(options.cluster_rate_limit().is_some() && options.hub_rate_limit().is_some());
    assert_eq!((options.eviction_grace(), options.raw_feedback_limit()), (None, Some(1024)));
    assert_eq!((options.status_sync_interval.as_secs(), options.terminate_on_files.len()), (60, 2));
}

#[test]
fn a_bad_flag_is_named() {
    for (flag, says) in [
        ("--workload-agent-workers=0", "--workload-agent-workers"),
        ("--status-sync-interval=0s", "above 0"),
        ("--kube-api-qps=-1", "at least 0.01"),
        ("--feature-gates=Other=true", "the feature gates are"),
        ("--workload-source-driver=pubsub", "pubsub (Google Pub/Sub) is not supported"),
        ("--leader-election-renew-deadline=1h", "below its lease duration"),
    ] {
        let error = parse(flag).unwrap_err();
        assert!(error.contains(says), "{flag}: {error}");
    }
}
