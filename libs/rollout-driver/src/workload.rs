//! What a controller tells the driver about its clusters.

use windrose_api::cluster::Connectivity;
use windrose_rollout::ProgressReport;

/// What is being rolled out, as one placement's rollout sees it: a replica set's works, or an add-on's
/// ManagedClusterAddOns.
pub trait RolloutWorkload {
    /// Every cluster that the placement selects, sorted by name. Other clusters may be among them.
    fn clusters(&self) -> impl Iterator<Item = ObservedCluster<'_>>;

    /// A cluster that has a recorded failure, and is not among [`RolloutWorkload::clusters`].
    fn departed<'a>(&'a self, cluster: &'a str) -> ObservedCluster<'a>;

    /// The cluster's feedback for a rollout gate's check: a JSON list of objects for each of its works.
    fn feedback(&self, cluster: &str) -> impl Iterator<Item = &str>;

    /// Whether the cluster may take a concurrency slot.
    fn is_ready(&self, _cluster: &str) -> bool {
        true
    }
}

/// The state of the workload on one cluster.
#[derive(Clone, Copy, Debug, Default)]
pub struct ObservedCluster<'a> {
    pub name: &'a str,
    /// The position of the placement whose strategy the cluster follows. With `None` no rollout waits for it.
    pub follows: Option<usize>,
    /// The cluster follows no placement, and has its copy of the workload from this one.
    pub has_left: bool,
    pub connectivity: Connectivity,
    /// `None` if the cluster does not have the revision that it should have.
    pub report: Option<ProgressReport<'a>>,
}
