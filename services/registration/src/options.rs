use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use jiff::SignedDuration;
use kube::api::{ApiResource, GroupVersionKind};
use windrose_api::operator::REGISTRATION_FEATURE_GATES;
use windrose_api::selector::is_label_value;
use windrose_controller::FeatureGates;

use crate::signer::GrpcSigner;

const ADDONS_THEN_WORKS: [&str; 2] = [
    "addon.open-cluster-management.io/v1alpha1/managedclusteraddons",
    "work.open-cluster-management.io/v1/manifestworks",
];

#[derive(Clone, Debug, clap::Args)]
#[group(id = "registration")]
pub struct Options {
    /// The URL at which agents reach the hub's API server, for join tokens [default: the service's own]
    #[arg(long, value_name = "URL")]
    pub(crate) hub_url: Option<String>,
    /// The CA certificates of that URL, as PEM [default: those that the service trusts]
    #[arg(long, value_name = "FILE")]
    pub(crate) hub_ca_file: Option<PathBuf>,
    /// The address at which agents reach the broker, for join tokens
    #[arg(long, value_name = "HOST:PORT", requires = "broker_ca_file")]
    pub(crate) broker_address: Option<String>,
    /// The CA certificates of that address, as PEM
    #[arg(long, value_name = "FILE", requires = "broker_address")]
    pub(crate) broker_ca_file: Option<PathBuf>,
    /// How agents prove who they are: csr, and grpc for those that come through the broker
    #[arg(long, value_name = "DRIVERS", value_delimiter = ',', default_value = "csr")]
    pub(crate) enabled_registration_drivers: Vec<String>,
    /// With the feature gate ManagedClusterAutoApproval, these users' new clusters are accepted automatically
    #[arg(long, value_name = "USERS", value_delimiter = ',')]
    auto_approved_csr_users: Vec<String>,
    /// The same for the driver grpc
    #[arg(long, value_name = "USERS", value_delimiter = ',')]
    auto_approved_grpc_users: Vec<String>,
    /// For the driver grpc: the certificate of the CA that signs agents' certificates, as PEM
    #[arg(long, value_name = "FILE", requires = "grpc_key_file")]
    grpc_ca_file: Option<PathBuf>,
    /// The private key of that CA, as PEM
    #[arg(long, value_name = "FILE", requires = "grpc_ca_file")]
    grpc_key_file: Option<PathBuf>,
    /// The longest lifetime of those certificates
    #[arg(long, value_name = "DURATION", default_value = "720h")]
    grpc_signing_duration: SignedDuration,
    #[arg(long, value_delimiter = ',', hide = true)]
    cluster_auto_approval_users: Vec<String>,
    /// What to delete, in this order, from the namespace of a cluster that is removed
    #[arg(long, value_name = "GROUP/VERSION/PLURAL", value_delimiter = ',', value_parser = resource)]
    #[arg(default_values = ADDONS_THEN_WORKS)]
    gc_resource_list: Vec<ApiResource>,
    /// Labels for the namespaces, roles and leases that are created for clusters
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    labels: Vec<(String, String)>,
    #[command(flatten)]
    gates: FeatureGates,
}

/// The options after validation, with the feature gates applied.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub default_cluster_sets: bool,
    pub profiles: bool,
    /// The users whose new clusters are accepted automatically. Empty if that is off.
    pub trusted_users: Vec<String>,
    pub trusted_grpc_users: Vec<String>,
    /// `None` without the driver grpc.
    pub signer: Option<GrpcSigner>,
    /// The kinds to delete from a removed cluster's namespace, in order. Empty if the namespace is left as it is.
    pub gc_resources: Vec<ApiResource>,
    pub labels: BTreeMap<String, String>,
}

impl Options {
    pub(crate) fn settings(&self) -> anyhow::Result<Settings> {
        let mut signer = None;
        for driver in &self.enabled_registration_drivers {
            match driver.as_str() {
                "csr" => {}
                "grpc" => signer = Some(self.signer()?),
                "awsirsa" => {
                    bail!("the registration driver awsirsa (AWS IAM) is not supported; use csr or grpc")
                }
                other => bail!("the registration driver {other} is not supported; use csr or grpc"),
            }
        }
        let [default_cluster_sets, cleanup, auto_approval, profiles, importer, _] =
            self.gates.resolve(REGISTRATION_FEATURE_GATES)?;
        ensure!(
            !importer,
            "the feature gate ClusterImporter is not supported; use a join token for each cluster"
        );
        let users = [&self.auto_approved_csr_users, &self.cluster_auto_approval_users];
        Ok(Settings {
            default_cluster_sets,
            profiles,
            trusted_users: users
                .into_iter()
                .find(|list| auto_approval && !list.is_empty())
                .cloned()
                .unwrap_or_default(),
            trusted_grpc_users: if auto_approval {
                self.auto_approved_grpc_users.clone()
            } else {
                Vec::new()
            },
            signer,
            gc_resources: if cleanup { self.gc_resource_list.clone() } else { Vec::new() },
            labels: self.labels.iter().cloned().collect(),
        })
    }

    fn signer(&self) -> anyhow::Result<GrpcSigner> {
        let files = self.grpc_ca_file.clone().zip(self.grpc_key_file.clone());
        let (certificate, key) = files.context("the driver grpc needs --grpc-ca-file and --grpc-key-file")?;
        ensure!(self.grpc_signing_duration.is_positive(), "--grpc-signing-duration must be above 0");
        let signer = GrpcSigner { certificate, key, max_lifetime: self.grpc_signing_duration };
        signer.load_ca().map(|_| signer)
    }
}

fn resource(text: &str) -> Result<ApiResource, &'static str> {
    match text.split('/').collect::<Vec<_>>()[..] {
        [group, version, plural] if !version.is_empty() && !plural.is_empty() => {
            Ok(ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, ""), plural))
        }
        _ => Err("write it as GROUP/VERSION/PLURAL"),
    }
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').filter(|(key, value)| !key.is_empty() && is_label_value(value));
    parts.map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write it as KEY=VALUE, a valid label")
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn options(line: &str) -> anyhow::Result<Options> {
        let command = Options::augment_args(clap::Command::new("").no_binary_name(true));
        Ok(Options::from_arg_matches(&command.try_get_matches_from(line.split_whitespace())?)?)
    }

    fn settings(line: &str) -> anyhow::Result<Settings> {
        options(line)?.settings()
    }

    #[test]
    fn trusted_users_need_their_gate_and_the_newer_flag_wins() {
        let both = "--auto-approved-csr-users=a,b --cluster-auto-approval-users=c";
        let gate = "--feature-gates=ManagedClusterAutoApproval=true";
        assert!(settings(both).unwrap().trusted_users.is_empty());
        assert_eq!(settings(&format!("{both} {gate}")).unwrap().trusted_users, ["a", "b"]);
        assert_eq!(
            settings(&format!("--cluster-auto-approval-users=c {gate}")).unwrap().trusted_users,
            ["c"]
        );
    }

    #[test]
    fn what_is_not_supported_is_named() {
        for (line, message) in [
            ("--enabled-registration-drivers=csr,awsirsa", "awsirsa (AWS IAM) is not supported"),
            ("--enabled-registration-drivers=grpc", "needs --grpc-ca-file"),
            ("--feature-gates=ClusterImporter=true", "ClusterImporter is not supported"),
            ("--gc-resource-list=manifestworks", "GROUP/VERSION/PLURAL"),
        ] {
            assert!(settings(line).unwrap_err().to_string().contains(message), "{line}");
        }
    }

    #[test]
    fn the_gates_and_lists_default_as_in_open_cluster_management() {
        let gc_resources = |line| {
            Vec::from_iter(settings(line).unwrap().gc_resources.into_iter().map(|resource| resource.plural))
        };
        let plain = settings("").unwrap();
        assert!(plain.default_cluster_sets && !plain.profiles && plain.signer.is_none());
        assert_eq!(options("").unwrap().grpc_signing_duration, SignedDuration::from_hours(720));
        assert_eq!(gc_resources(""), ["managedclusteraddons", "manifestworks"]);
        assert_eq!(gc_resources("--gc-resource-list=/v1/secrets,a.io/v1/things"), ["secrets", "things"]);
        assert_eq!(
            gc_resources("--feature-gates=ResourceCleanup=false,V1beta1CSRAPICompatibility=true"),
            [""; 0]
        );
        assert!(!settings("--feature-gates=DefaultClusterSet=false").unwrap().default_cluster_sets);
    }
}
