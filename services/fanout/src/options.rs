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
    #[command(flatten)]
    feature_gates: FeatureGates,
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
