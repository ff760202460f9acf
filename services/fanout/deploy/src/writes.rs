//! Writes an app's resources with the caller's permissions.

use kube::api::DynamicObject;
use tonic::Status;
use windrose_api::cluster::Placement;
use windrose_api::work::ManifestWorkReplicaSet;
use windrose_grpc_server::{ApplyResult, Caller, PendingApply, Resources, Validate};
use windrose_hub_cache::CachedReplicaSet;
use windrose_proto::v1::ApplyAction;

use crate::stored::StoredApp;

const PLACEMENTS: Resources<Placement, ()> = Resources::new(drop);
const REPLICA_SETS: Resources<ManifestWorkReplicaSet, Option<CachedReplicaSet>> =
    Resources::new(|stored| serde_json::from_str(&stored.document).ok());

/// An app's resources once both have passed their dry runs.
pub(crate) struct PendingApp {
    placement: PendingApply,
    replica_set: PendingApply,
}

/// The result of applying an app's resources, or of a dry run of that.
pub(crate) struct WrittenApp {
    /// Whether either resource is created or updated.
    pub is_changed: bool,
    /// The trace of the replica set, unless only the placement changes.
    pub trace_id: String,
    pub replica_set: Option<CachedReplicaSet>,
}

impl PendingApp {
    /// Checks both writes, and makes neither. They fail unless the app is still as it is `stored`.
    pub(crate) async fn dry_run(
        caller: &Caller,
        (placement, replica_set): (DynamicObject, DynamicObject),
        stored: &StoredApp,
        validate: &impl Validate,
    ) -> Result<(WrittenApp, Self), Status> {
        let (placed, placement) =
            PLACEMENTS.dry_run(caller, placement, stored.placement_generation(), |_| Ok(())).await?;
        let (applied, replica_set) =
            REPLICA_SETS.dry_run(caller, replica_set, stored.generation(), validate).await?;
        Ok((WrittenApp::new(placed, applied), Self { placement, replica_set }))
    }

    pub(crate) async fn commit(self) -> Result<WrittenApp, Status> {
        let placed = PLACEMENTS.commit(self.placement).await?;
        Ok(WrittenApp::new(placed, REPLICA_SETS.commit(self.replica_set).await?))
    }
}

impl WrittenApp {
    fn new(placement: ApplyResult<()>, replica_set: ApplyResult<Option<CachedReplicaSet>>) -> Self {
        let [moves, changes] =
            [placement.action, replica_set.action].map(|action| action != ApplyAction::Unchanged);
        let trace_id = if moves && !changes { placement.trace_id } else { replica_set.trace_id };
        Self { is_changed: moves || changes, trace_id, replica_set: replica_set.resource }
    }
}
