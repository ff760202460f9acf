use windrose_install::PULL_SECRET;
use windrose_install::operator::InstallKind;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "operator")]
pub struct Options {
    /// What to install. Without it, the process only serves OperatorService
    #[arg(long, value_enum)]
    pub(crate) installs: Option<InstallKind>,
    /// The image for a spec that names none [default: that of the operator's own pod]
    #[arg(long)]
    pub(crate) image: Option<String>,
    /// The Secret, in the operator's namespace, that pods pull the image with
    #[arg(long, value_name = "NAME", default_value = PULL_SECRET)]
    pub(crate) image_pull_secret_name: String,
    /// The replicas of a new Deployment. With 0 it is 3 if several nodes run the control plane, else 1
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) deployment_replicas: u16,
    /// Selects the nodes that run the control plane
    #[arg(long, value_name = "SELECTOR", default_value = "node-role.kubernetes.io/control-plane")]
    pub(crate) control_plane_node_label_selector: String,
    /// Copy the labels of a ClusterManager or a Klusterlet to what is installed for it
    #[arg(long)]
    pub(crate) enable_sync_labels: bool,
    /// When a ClusterManager is deleted, keep the hub's CRDs, and so all its clusters and works
    #[arg(long)]
    pub(crate) skip_remove_crds: bool,
    /// Do not create the namespace open-cluster-management-agent-addon
    #[arg(long)]
    pub(crate) disable_default_addon_namespace: bool,
}
