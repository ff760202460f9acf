//! The kinds of resource that the API serves, and the calls that are alike for all of them.

use std::ffi::OsStr;
use std::fmt;

use clap::ValueEnum;
use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use tonic::Status;
use windrose_proto::v1::{self, AddonResourceKind, ApplyAction};

use crate::client::GatewayClient;

/// The kinds, each before the kinds that refer to it. The variants with
/// `#[value(skip)]` are applied and deleted from files only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub(crate) enum Kind {
    #[value(skip)]
    ClusterManager,
    #[value(skip)]
    ClusterSet,
    #[value(skip)]
    ClusterSetBinding,
    /// A ManagedCluster (mcl). `windrose cluster` changes and removes them
    #[value(aliases = ["clusters", "mcl", "mcls", "managedcluster", "managedclusters"])]
    Cluster,
    #[value(skip)]
    PlacementScore,
    /// A Placement (pl)
    #[value(aliases = ["placements", "pl"])]
    Placement,
    #[value(skip)]
    PlacementDecision,
    /// A ManifestWorkReplicaSet (mwrs, ro)
    #[value(aliases = ["rollouts", "ro", "mwrs", "manifestworkreplicaset", "manifestworkreplicasets"])]
    Rollout,
    /// A ManifestWork (mw). Its namespace is its cluster
    #[value(aliases = ["works", "mw", "manifestwork", "manifestworks"])]
    Work,
    /// What `windrose deploy` made: a placement and its rollouts
    #[value(alias = "apps")]
    App,
    /// An add-on, on all its clusters. For `describe` only; `windrose addon` lists and changes them
    #[value(aliases = ["addons", "cma"])]
    Addon,
    #[value(skip)]
    AddonTemplate,
    #[value(skip)]
    AddonConfig,
    #[value(skip)]
    ClusterManagementAddon,
    #[value(skip)]
    ManagedClusterAddon,
}

/// The `kind` that each has in a manifest.
const KUBERNETES_KINDS: [(Kind, &str); 13] = [
    (Kind::ClusterManager, "ClusterManager"),
    (Kind::ClusterSet, "ManagedClusterSet"),
    (Kind::ClusterSetBinding, "ManagedClusterSetBinding"),
    (Kind::Cluster, "ManagedCluster"),
    (Kind::PlacementScore, "AddOnPlacementScore"),
    (Kind::Placement, "Placement"),
    (Kind::PlacementDecision, "PlacementDecision"),
    (Kind::Rollout, "ManifestWorkReplicaSet"),
    (Kind::Work, "ManifestWork"),
    (Kind::AddonTemplate, "AddOnTemplate"),
    (Kind::AddonConfig, "AddOnDeploymentConfig"),
    (Kind::ClusterManagementAddon, "ClusterManagementAddOn"),
    (Kind::ManagedClusterAddon, "ManagedClusterAddOn"),
];

impl Kind {
    pub(crate) fn of_document(kind: &str) -> Option<Self> {
        KUBERNETES_KINDS.iter().find(|(_, name)| *name == kind).map(|(kind, _)| *kind)
    }

    fn kubernetes_kind(self) -> &'static str {
        KUBERNETES_KINDS.iter().find(|(kind, _)| *kind == self).map_or("", |(_, name)| name)
    }

    /// Whether the kind lives in a cluster's namespace, for which no default would be right.
    pub(crate) fn belongs_to_cluster(self) -> bool {
        matches!(self, Self::Work | Self::ManagedClusterAddon | Self::PlacementScore)
    }

    pub(crate) fn is_addon_config_or_instance(self) -> bool {
        matches!(self, Self::AddonTemplate | Self::AddonConfig | Self::ManagedClusterAddon)
    }

    pub(crate) fn has_namespace(self) -> bool {
        !matches!(
            self,
            Self::ClusterManager
                | Self::ClusterSet
                | Self::Cluster
                | Self::Addon
                | Self::AddonTemplate
                | Self::ClusterManagementAddon
        )
    }

    /// Like `placement default/production`.
    pub(crate) fn describe(self, namespace: &str, name: &str) -> String {
        if self.has_namespace() { format!("{self} {namespace}/{name}") } else { format!("{self} {name}") }
    }

    /// Returns what was done, and the id of its trace if it has one.
    pub(crate) async fn apply(
        self,
        client: &GatewayClient,
        document: String,
        namespace: String,
        validate_only: bool,
    ) -> Result<(ApplyAction, String), Status> {
        Ok(match self {
            Self::App => return Err(Status::invalid_argument("an app is made by `windrose deploy`")),
            Self::Addon => {
                return Err(Status::invalid_argument("an add-on is applied as a ClusterManagementAddOn"));
            }
            Self::ClusterManager => {
                let request = v1::ApplyInstallationRequest { document, validate_only };
                (client.operator().apply_installation(request).await?.into_inner().action(), String::new())
            }
            Self::ClusterSet
            | Self::ClusterSetBinding
            | Self::Cluster
            | Self::PlacementScore
            | Self::PlacementDecision => {
                let request = v1::ApplyClusterResourceRequest { document, namespace, validate_only };
                let response = client.clusters().apply_cluster_resource(request).await?.into_inner();
                (response.action(), response.trace_id)
            }
            Self::Placement => {
                let request = v1::ApplyPlacementRequest { document, namespace, validate_only };
                let response = client.placements().apply_placement(request).await?.into_inner();
                (response.action(), response.trace_id)
            }
            Self::Rollout => {
                let request = v1::ApplyRolloutRequest { document, namespace, validate_only };
                let response = client.rollouts().apply_rollout(request).await?.into_inner();
                (response.action(), response.trace_id)
            }
            Self::AddonTemplate
            | Self::AddonConfig
            | Self::ClusterManagementAddon
            | Self::ManagedClusterAddon => {
                let request = v1::ApplyAddonResourceRequest { document, namespace, validate_only };
                let response = client.addons().apply_addon_resource(request).await?.into_inner();
                (response.action(), response.trace_id)
            }
            Self::Work => {
                let request = v1::ApplyWorkRequest { document, cluster: namespace, validate_only };
                let response = client.status().apply_work(request).await?.into_inner();
                (response.action(), response.trace_id)
            }
        })
    }

    /// Why `windrose delete` does not take this kind, if it does not.
    pub(crate) fn other_way_to_delete(self) -> Option<&'static str> {
        match self {
            Self::Cluster => Some("use `windrose cluster remove`, which says what would go"),
            Self::ClusterManager => Some("use `windrose uninstall hub`"),
            Self::Addon => Some("use `windrose addon disable`, or delete its files with -f"),
            _ => None,
        }
    }

    /// Deletes a resource of any kind but apps and rollouts, whose deletion has options.
    pub(crate) async fn delete(
        self,
        client: &GatewayClient,
        namespace: String,
        name: String,
        validate_only: bool,
    ) -> Result<(), Status> {
        let addon_kind = match self {
            Self::Cluster | Self::ClusterManager | Self::Addon => {
                return Err(Status::invalid_argument(self.other_way_to_delete().unwrap_or_default()));
            }
            Self::App | Self::Rollout => {
                return Err(Status::invalid_argument(format!(
                    "{self} {name} must be deleted with DeleteRollout"
                )));
            }
            Self::ClusterSet | Self::ClusterSetBinding | Self::PlacementScore | Self::PlacementDecision => {
                let kind = self.kubernetes_kind().to_owned();
                let request = v1::DeleteClusterResourceRequest { kind, namespace, name, validate_only };
                return client.clusters().delete_cluster_resource(request).await.map(drop);
            }
            Self::Placement => {
                let request = v1::DeletePlacementRequest { namespace, name, validate_only };
                return client.placements().delete_placement(request).await.map(drop);
            }
            Self::Work => {
                let request = v1::DeleteWorkRequest { cluster: namespace, name, validate_only };
                return client.status().delete_work(request).await.map(drop);
            }
            Self::AddonTemplate => AddonResourceKind::AddOnTemplate,
            Self::AddonConfig => AddonResourceKind::AddOnDeploymentConfig,
            Self::ClusterManagementAddon => AddonResourceKind::ClusterManagementAddOn,
            Self::ManagedClusterAddon => AddonResourceKind::ManagedClusterAddOn,
        };
        let request =
            v1::DeleteAddonResourceRequest { kind: addon_kind.into(), namespace, name, validate_only };
        client.addons().delete_addon_resource(request).await.map(drop)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_possible_value() {
            Some(word) => f.write_str(word.get_name()),
            None => f.write_str(&self.kubernetes_kind().to_lowercase()),
        }
    }
}

/// `KIND` or `KIND/NAME` on the command line.
#[derive(Clone, Debug)]
pub(crate) struct ResourceArg {
    pub kind: Kind,
    name: Option<String>,
}

impl ResourceArg {
    /// This argument's name, if any, and then `more`. Each may be `KIND/NAME`, as `get -o name` prints it.
    pub(crate) fn names(&self, more: &[String]) -> anyhow::Result<Vec<String>> {
        let bare = |word: &String| match word.split_once('/') {
            None => Ok(word.clone()),
            Some((kind, name)) if Kind::from_str(kind, true) == Ok(self.kind) => Ok(name.to_owned()),
            Some(_) => anyhow::bail!("{word} is not the name of a {}; give a namespace with -n", self.kind),
        };
        self.name.iter().chain(more).map(bare).collect()
    }
}

/// A kind and the names of some of its resources, on the command line.
#[derive(Debug, clap::Args)]
pub(crate) struct ResourceArgs {
    /// KIND/NAME works too
    #[arg(value_name = "KIND", value_parser = ResourceArgParser)]
    subject: ResourceArg,
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

impl ResourceArgs {
    pub(crate) fn kind(&self) -> Kind {
        self.subject.kind
    }

    pub(crate) fn names(&self) -> anyhow::Result<Vec<String>> {
        self.subject.names(&self.names)
    }
}

#[derive(Clone)]
pub(crate) struct ResourceArgParser;

impl TypedValueParser for ResourceArgParser {
    type Value = ResourceArg;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        word: &OsStr,
    ) -> Result<ResourceArg, clap::Error> {
        let word = word.to_string_lossy();
        let (kind, name) = word.split_once('/').map_or((&*word, None), |(kind, name)| (kind, Some(name)));
        let kind =
            EnumValueParser::<Kind>::new().parse_ref(command, argument, kind.to_lowercase().as_ref())?;
        Ok(ResourceArg { kind, name: name.map(String::from) })
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(Kind::value_variants().iter().filter_map(Kind::to_possible_value)))
    }
}
