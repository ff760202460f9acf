//! Writes an app's resources with the caller's permissions.

use kube::api::DynamicObject;
use tonic::{Code, Status};
use windrose_api::cluster::Placement;
use windrose_api::work::ManifestWorkReplicaSet;
use windrose_grpc_server::{ApplyResult, Caller, PendingApply, Resources, Validate};
use windrose_hub_cache::CachedReplicaSet;
use windrose_proto::v1::ApplyAction;

use crate::parts::PartPlan;
use crate::render::App;
use crate::stored::StoredApp;

const PLACEMENTS: Resources<Placement, ()> = Resources::new(drop);
/// Applying a replica set returns its revision.
const REPLICA_SETS: Resources<ManifestWorkReplicaSet, String> = Resources::new(|stored| {
    serde_json::from_str::<CachedReplicaSet>(&stored.document)
        .map(|replica_set| replica_set.revision_id.to_string())
        .unwrap_or_default()
});

/// The resources that one deploy applies, and the plan that names the obsolete parts.
pub(crate) struct AppWrites<'a> {
    pub placement: DynamicObject,
    pub replica_sets: Vec<DynamicObject>,
    pub plan: &'a PartPlan,
}

/// An app's resources once all have passed their dry runs.
pub(crate) struct PendingApp<'a> {
    placement: PendingApply,
    replica_sets: Vec<PendingApply>,
    obsolete: &'a [String],
}

/// The result of applying an app's resources, or of a dry run of that.
pub(crate) struct WrittenApp {
    /// Whether any resource is created, updated or deleted.
    pub is_changed: bool,
    /// The trace of the last resource that changes or, if none does, of the last part.
    pub trace_id: String,
    /// The revision of each part.
    pub revisions: Vec<String>,
}

impl<'a> AppWrites<'a> {
    /// Checks every write and deletion, and makes none.
    pub(crate) async fn dry_run(
        &self,
        caller: &Caller,
        app: &App<'_>,
        stored: &StoredApp,
        validate: &impl Validate,
    ) -> Result<(WrittenApp, PendingApp<'a>), Status> {
        let base = stored.placement_generation();
        let (placed, placement) =
            PLACEMENTS.dry_run(caller, self.placement.clone(), base, |_| Ok(())).await?;
        let mut preview = WrittenApp::new(placed);
        let mut replica_sets = Vec::new();
        for (replica_set, part) in self.replica_sets.iter().zip(&self.plan.parts) {
            // The plan holds only if the parts are as they were read. Otherwise two calls could each
            // drop an object from the part to which the other has moved it.
            let base = stored.generation_of(&part.name);
            let (applied, pending) =
                REPLICA_SETS.dry_run(caller, replica_set.clone(), base, validate).await?;
            preview.add_part(applied);
            replica_sets.push(pending);
        }
        let obsolete = &self.plan.obsolete;
        preview.is_changed |= delete_parts(caller, app, obsolete, true).await?;
        Ok((preview, PendingApp { placement, replica_sets, obsolete }))
    }
}

impl PendingApp<'_> {
    /// Writes the resources in the order in which clusters get them, and then deletes the obsolete parts.
    pub(crate) async fn commit(self, caller: &Caller, app: &App<'_>) -> Result<WrittenApp, Status> {
        let mut written = WrittenApp::new(PLACEMENTS.commit(self.placement).await?);
        for replica_set in self.replica_sets {
            written.add_part(REPLICA_SETS.commit(replica_set).await?);
        }
        written.is_changed |= delete_parts(caller, app, self.obsolete, false).await?;
        Ok(written)
    }
}

impl WrittenApp {
    fn new(placement: ApplyResult<()>) -> Self {
        let is_changed = placement.action != ApplyAction::Unchanged;
        Self { is_changed, trace_id: placement.trace_id, revisions: Vec::new() }
    }

    fn add_part(&mut self, part: ApplyResult<String>) {
        let is_changed = part.action != ApplyAction::Unchanged;
        if is_changed || !self.is_changed {
            self.trace_id = part.trace_id;
        }
        self.is_changed |= is_changed;
        self.revisions.push(part.resource);
    }
}

/// Deletes the parts, the last first. Returns whether there are any.
async fn delete_parts(
    caller: &Caller,
    app: &App<'_>,
    names: &[String],
    dry_run: bool,
) -> Result<bool, Status> {
    for name in names.iter().rev() {
        match REPLICA_SETS.delete(caller, app.namespace, name, dry_run).await {
            Err(refusal) if refusal.code() != Code::NotFound => return Err(refusal),
            _ => {}
        }
    }
    Ok(!names.is_empty())
}
