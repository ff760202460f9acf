//! Wraps ordinary manifests in a placement and replica sets, with the caller's own permissions.
//!
//! An app is nothing but those resources, tied together by a label. `manifests` reads the files, `stored` reads what an
//! earlier call left into the types of `specs`, and `strategy` and `placement` merge the request into that. `parts`
//! decides which replica set carries which object, `removal_checks` and `guards` refuse what would do harm, and
//! `render` builds the resources. Only this file and `writes` do I/O.
//!
//! # Terms
//!
//! - **Part**: one of an app's replica sets, with the objects that it carries. An app that is too large for one work is
//!   **split** into several. Each depends on those before it, and the **last** has the app's name.
//! - **Leftover**: an object that has left the app, but stays in a part other than the last, since the old workloads
//!   may still use it. A later deploy drops it once every selected cluster runs every part.
//! - **Stored**: on the hub before this call.
//! - **Pruned**: said of an object that a change takes out of the works of clusters that stay selected. A
//!   **deselected** cluster loses the whole app. In both cases some objects may be kept, such as those that hold data.
//! - **Revision**: one version of a part's template. Its id is a hash, and its number is its place in the history.
//! - **Grant**: the namespaces and kinds that a team may use on a cluster. A team is a namespace on the hub.

mod exports;
mod fields;
mod grant;
mod guards;
mod json;
mod lifecycle;
mod manifests;
mod parts;
mod placement;
mod removal;
mod removal_checks;
mod render;
mod request;
mod reselection;
mod selector;
mod specs;
mod stored;
mod strategy;
mod writes;

use std::sync::OnceLock;

use jiff::Timestamp;
use kube::api::ListParams;
use serde_json::Value;
use tokio::sync::Semaphore;
use tonic::Status;
use windrose_api::cluster::Placement;
pub use windrose_api::work::APP_LABEL;
use windrose_api::work::{MAX_MANIFEST_BYTES, ManifestWorkReplicaSet};
use windrose_grpc_server::{Caller, Permission, Resources, Validate, convert, errors};
use windrose_proto::v1::{ApplyAction, DeployRequest, DeployResponse, ManifestFile, ResourceName};

pub use crate::fields::check_embedded_manifests;
pub use crate::grant::check_grant;
pub use crate::guards::{app_of, check_abort, check_undo, earlier_parts, pruned_by_abort};
use crate::parts::AppObject;
pub use crate::removal::{ClusterImpact, ClusterNames, RemovedObjects};
use crate::removal_checks::DeployRemovals;
pub use crate::removal_checks::{FleetView, confirmation};
use crate::render::{App, PartSettings};
pub use crate::reselection::Reselection;
use crate::stored::StoredApp;
use crate::strategy::AppStrategy;
use crate::writes::AppWrites;

/// The largest total size of an app's files.
pub const MAX_APP_BYTES: usize = windrose_document::MAX_BYTES;
/// The largest `DeployRequest`: its files, and room for the rest.
pub const MAX_REQUEST_BYTES: usize = MAX_APP_BYTES + (1 << 20);

/// The annotation on a replica set that counts the manifests at the end of its list which have left the app.
const LEFTOVERS_ANNOTATION: &str = "windrose.dev/leftovers";

/// On a replica set: the namespace that objects without one were given.
const TARGET_NAMESPACE_ANNOTATION: &str = "windrose.dev/target-namespace";

/// On the only part of an app that has had several: the number of the first revision that is the whole app.
const SPLIT_UNTIL_ANNOTATION: &str = "windrose.dev/split-until";

/// Limits how many apps are parsed at once. A large app takes a thread for seconds, and many times its size in memory.
static PARSE_PERMITS: Semaphore = Semaphore::const_new(2);

/// Whether a replica set that has the app's label is a part of it, and not a copy that someone has made.
pub fn is_part(app: &str, replica_set: &str) -> bool {
    let hash = replica_set.strip_prefix(app).and_then(|rest| rest.strip_prefix('-'));
    replica_set == app
        || hash.is_some_and(|hash| hash.len() == 8 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Creates or updates an app. `validate` checks each replica set.
///
/// Nothing is written unless every resource would be accepted. The resources are written in the order in which clusters
/// get them, so an interrupted call leaves a state that is safe, and that the next call repairs.
pub async fn deploy(
    caller: &Caller,
    fleet: &impl FleetView,
    mut request: DeployRequest,
    validate: impl Validate,
) -> Result<DeployResponse, Status> {
    let files = std::mem::take(&mut request.files);
    let app = App::new(&request)?;
    caller.require_and_wait_ready(&Permission::to::<ManifestWorkReplicaSet>("list", app.namespace)).await?;
    let stored = read_stored(caller, &app).await?;
    let strategy = AppStrategy::merge(&request, &stored)?;
    let placement = placement::spec(&request, &stored, &strategy.groups)?;
    let references = placement::references(&request, &stored, strategy.rollout);
    let (objects, mut warnings) =
        read_files(files, app.target_namespace(&stored).to_owned(), !request.allow_unknown_fields).await?;
    let object_count = convert::count(objects.len());

    let before = stored.parts();
    let reselection = Reselection::new(app.name, stored.placement_spec(), &placement);
    let impact = removal_checks::forecast(fleet, &stored, reselection.as_ref(), &references).await?;
    let template = stored.template();
    let mut removals = DeployRemovals::new(&request, impact, template, &before, &objects);
    removals.check(&request, reselection.is_some() || placement::drops_any(&stored, &references))?;
    warnings.extend(removals.warnings());

    let plan = parts::plan(app.name, objects, &before, stored.is_complete(), MAX_MANIFEST_BYTES);
    guards::check_split(&plan.parts, &before, &stored)?;
    warnings.extend(strategy.warnings);
    warnings.extend(placement::other_selectors(&request, &placement, &references));

    let changes = PartSettings {
        placements: references,
        confirmation: removals.confirmed(&request).map(|clusters| confirmation(clusters, Timestamp::now())),
        allowed_data_loss: removals.allowed_data_loss(),
    };
    let replica_sets = app.replica_sets(&plan.parts, &stored, &changes)?;
    let writes = AppWrites { placement: app.placement(&placement), replica_sets, plan: &plan };
    // Admission sets the executor, so the grant can only be checked on the object as the hub would store it.
    let team_grant = OnceLock::new();
    let check = |admitted: &Value| {
        validate(admitted)?;
        let Some(grant) = fleet.team_grant(app.namespace, &admitted["spec"]) else { return Ok(()) };
        let specs = writes.replica_sets.iter().map(|replica_set| &replica_set.data["spec"]);
        check_grant(app.namespace, team_grant.get_or_init(|| grant), specs)
    };
    let (preview, pending) = writes.dry_run(caller, &app, &stored, &check).await?;
    let written = if request.validate_only { preview } else { pending.commit(caller, &app).await? };
    let action = match (stored.generation_of(app.name), written.is_changed) {
        (0, _) => ApplyAction::Created,
        (_, true) => ApplyAction::Updated,
        (_, false) => ApplyAction::Unchanged,
    };
    if let Some(grant) = team_grant.into_inner() {
        if template.is_object() && template["executor"].is_null() {
            warnings
                .push(format!("the app ran as administrator, and now runs as the team {}", app.namespace));
        }
        removals.confine_to(grant);
    }
    let name = ResourceName { namespace: app.namespace.to_owned(), name: app.name.to_owned() };
    Ok(DeployResponse {
        action: action.into(),
        rollouts: plan.parts.iter().map(|part| part.name.clone()).collect(),
        revisions: written.revisions,
        object_count,
        trace_id: written.trace_id,
        warnings,
        has_leftovers: plan.has_leftovers,
        pruned: removals.pruned(&name),
        deselected: removals.deselected(&name, &request),
    })
}

/// The objects, and warnings about the files.
async fn read_files(
    files: Vec<ManifestFile>,
    target_namespace: String,
    is_strict: bool,
) -> Result<(Vec<AppObject>, Vec<String>), Status> {
    let permit = PARSE_PERMITS.acquire().await;
    let read = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        manifests::read(&files, &target_namespace, is_strict)
    });
    read.await.map_err(|_| Status::internal("parsing the app's files was interrupted"))?
}

async fn read_stored(caller: &Caller, app: &App<'_>) -> Result<StoredApp, Status> {
    let placements = Resources::<Placement, ()>::api(caller, app.namespace);
    let replica_sets = Resources::<ManifestWorkReplicaSet, ()>::api(caller, app.namespace);
    let ours = ListParams::default().labels(&format!("{APP_LABEL}={}", app.name));
    let (placement, same_name, mut replica_sets) = tokio::try_join!(
        placements.get_opt(app.name),
        replica_sets.get_metadata_opt(app.name),
        replica_sets.list(&ours)
    )
    .map_err(errors::from_kubernetes)?;
    stored::require_ours(app.name, "placement", placement.as_ref().map(|placement| &placement.metadata))?;
    stored::require_ours(app.name, "rollout", same_name.as_ref().map(|replica_set| &replica_set.metadata))?;
    replica_sets
        .items
        .retain(|replica_set| is_part(app.name, replica_set.metadata.name.as_deref().unwrap_or_default()));
    StoredApp::new(app.name, placement, replica_sets.items)
}
