use anyhow::{bail, ensure};
use clap::ValueEnum;
use windrose_api::operator::WORK_FEATURE_GATES;
use windrose_api::work::DeliveryMode;
use windrose_controller::FeatureGates;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "fanout")]
pub struct Options {
    /// How the works of new replica sets reach the clusters
    #[arg(long, value_enum, default_value = "kube")]
    work_driver: Driver,
    #[command(flatten)]
    feature_gates: FeatureGates,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Driver {
    /// As ManifestWorks on the hub
    Kube,
    /// Directly, to the agents that connect to the broker
    Broker,
    /// Directly, through an MQTT broker that the broker dials
    Mqtt,
    /// Directly, through a CloudEvents server that the broker dials
    Grpc,
    #[value(hide = true)]
    Pubsub,
}

impl Options {
    pub(crate) fn delivery(&self) -> anyhow::Result<DeliveryMode> {
        match self.work_driver {
            Driver::Kube => Ok(DeliveryMode::ManifestWorks),
            Driver::Broker | Driver::Mqtt | Driver::Grpc => Ok(DeliveryMode::Direct),
            Driver::Pubsub => {
                bail!("Google Pub/Sub is not supported; use --work-driver broker, mqtt or grpc")
            }
        }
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
            ("", Some(DeliveryMode::ManifestWorks)),
            ("--work-driver mqtt", Some(DeliveryMode::Direct)),
            ("--work-driver grpc", Some(DeliveryMode::Direct)),
            ("--work-driver pubsub", None),
        ] {
            assert_eq!(parse(flags).delivery().ok(), expected, "{flags}");
        }
    }
}
