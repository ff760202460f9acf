//! Writes an app's resources with the caller's permissions.

use kube::api::DynamicObject;
use tonic::{Code, Status};
use windrose_api::cluster::Placement;
use windrose_api::work::ManifestWorkReplicaSet;
use windrose_grpc_server::{Caller, Resources, Validate};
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

/// The result of applying an app's resources.
pub(crate) struct WrittenApp {
    /// What was done to the app as a whole.
    pub action: ApplyAction,
    pub trace_id: String,
    /// The revision of each part.
    pub revisions: Vec<String>,
}

impl AppWrites<'_> {
    pub(crate) async fn send(
        &self,
        caller: &Caller,
        app: &App<'_>,
        stored: &StoredApp,
        dry_run: bool,
        validate: &impl Validate,
    ) -> Result<WrittenApp, Status> {
        let base = Some(stored.placement_generation());
        let placed =
            PLACEMENTS.apply_at_generation(caller, self.placement.clone(), base, dry_run, |_| Ok(())).await?;
        let mut is_changed = placed.action != ApplyAction::Unchanged;
        let mut trace_id = placed.trace_id;
        let mut revisions = Vec::new();
        for (replica_set, part) in self.replica_sets.iter().zip(&self.plan.parts) {
            // The plan holds only if the parts are as they were read. Otherwise two calls could each
            // drop an object from the part to which the other has moved it.
            let base = Some(stored.generation_of(&part.name));
            let applied = REPLICA_SETS
                .apply_at_generation(caller, replica_set.clone(), base, dry_run, validate)
                .await?;
            if applied.action != ApplyAction::Unchanged || !is_changed {
                trace_id = applied.trace_id;
            }
            is_changed |= applied.action != ApplyAction::Unchanged;
            revisions.push(applied.resource);
        }
        for name in self.plan.obsolete.iter().rev() {
            match REPLICA_SETS.delete(caller, app.namespace, name, dry_run).await {
                Err(refusal) if refusal.code() != Code::NotFound => return Err(refusal),
                _ => is_changed = true,
            }
        }
        let action = match (stored.generation_of(app.name), is_changed) {
            (0, _) => ApplyAction::Created,
            (_, true) => ApplyAction::Updated,
            (_, false) => ApplyAction::Unchanged,
        };
        Ok(WrittenApp { action, trace_id, revisions })
    }
}
