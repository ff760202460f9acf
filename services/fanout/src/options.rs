use std::time::Duration;

use anyhow::ensure;
use windrose_api::operator::WORK_FEATURE_GATES;
use windrose_api::work::{DeliveryMode, WorkDriver};
use windrose_controller::FeatureGates;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "fanout")]
pub struct Options {
    /// How the works of new replica sets reach the clusters: as ManifestWorks (kube), from the broker that the agents
    /// connect to (broker), or through a server that the broker dials (mqtt, grpc)
    #[arg(long, value_name = "DRIVER", default_value = "kube")]
    work_driver: WorkDriver,
    /// How long a bundle stays on the hub once no rollout, revision or work names it
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = at_least_a_second)]
    pub(crate) bundle_grace_period: Duration,
    #[command(flatten)]
    feature_gates: FeatureGates,
}

fn at_least_a_second(text: &str) -> anyhow::Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(duration.as_secs() > 0, "must be at least 1s");
    Ok(duration)
}

impl Options {
    pub(crate) fn delivery(&self) -> DeliveryMode {
        self.work_driver.delivery()
    }

    /// Whether a Complete work is deleted after its `ttlSecondsAfterFinished`.
    pub(crate) fn expires_works(&self) -> anyhow::Result<bool> {
        // The last two are Open Cluster Management's, and change nothing in this service.
        let [replica_sets, expires, ..] = self.feature_gates.resolve(WORK_FEATURE_GATES)?;
        ensure!(replica_sets, "replica sets are always on; stop this service instead");
        Ok(expires)
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    fn parse(flags: &str) -> Options {
        let words = ["fanout"].into_iter().chain(flags.split_whitespace());
        Options::from_arg_matches(&Options::augment_args(Command::new("fanout")).get_matches_from(words))
            .unwrap()
    }

    #[test]
    fn only_expiry_needs_a_feature_gate() {
        for (flags, expected) in [
            ("", Some(false)),
            ("--feature-gates CleanUpCompletedManifestWork=true", Some(true)),
            ("--feature-gates ManifestWorkReplicaSet=true,CloudEventsDrivers=true", Some(false)),
            ("--feature-gates NilExecutorValidating=true", Some(false)),
            ("--feature-gates ManifestWorkReplicaSet=false", None),
        ] {
            assert_eq!(parse(flags).expires_works().ok(), expected, "{flags}");
        }
    }

    #[test]
    fn the_driver_alone_decides_the_delivery() {
        for (flags, expected) in [
            ("", DeliveryMode::ManifestWorks),
            ("--work-driver mqtt", DeliveryMode::Direct),
            ("--work-driver grpc", DeliveryMode::Direct),
        ] {
            assert_eq!(parse(flags).delivery(), expected, "{flags}");
        }
    }
}
