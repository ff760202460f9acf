//! Wraps ordinary manifests in a placement and a replica set, with the caller's own permissions.
//!
//! An app is nothing but those two resources, tied together by a label. `version` reads the files, `stored` reads
//! what an earlier call left into the types of `specs`, and `settings`, `strategy`, `placement`, `values`, `source`, `helm` and
//! `secret_refs` merge the request into that. `content` decides whether the objects go into a bundle, `removal_checks`
//! and `guards` refuse what would do harm, and `render` builds the resources. Only this file, `content`, `uploads`, `secret_refs`
//! and `writes` do I/O.
//!
//! # Terms
//!
//! - **Stored**: on the hub before this call.
//! - **Pruned**: said of an object that a change takes out of the works of clusters that stay selected. A
//!   **deselected** cluster loses the whole app. In both cases some objects may be kept, such as those that hold data.
//! - **Revision**: one version of the replica set's template. Its id is a hash, and its number is its place in the history.
//! - **Grant**: the namespaces and kinds that a team may use on a cluster. A team is a namespace on the hub.

mod content;
mod gates;
mod grant;
mod guards;
mod helm;
mod json;
mod lifecycle;
mod placement;
mod removal;
mod removal_checks;
mod render;
mod request;
mod reselection;
mod secret_refs;
mod selector;
mod settings;
mod source;
mod specs;
mod stored;
mod strategy;
mod uploads;
mod values;
mod version;
mod writes;

use std::sync::OnceLock;

use jiff::Timestamp;
use kube::api::ListParams;
use serde_json::{Value, json};
use tonic::Status;
use windrose_api::cluster::Placement;
pub use windrose_api::work::APP_LABEL;
use windrose_api::work::{BundleRef, ManifestWorkReplicaSet, is_part};
use windrose_app_files::MAX_APP_BYTES;
use windrose_bundle::BundleContents;
use windrose_controller::Key;
use windrose_grpc_server::{Caller, Permission, Resources, convert, errors};
use windrose_hub_cache::{BundleStore, BundleStoreError, CachedReplicaSet};
use windrose_proto::v1::{ApplyAction, DeployRequest, DeployResponse, ResourceName};
use windrose_render::OpenBundle;

pub use crate::content::to_status as bundle_status;
pub use crate::grant::check_grant;
pub use crate::guards::{app_of, check_abort, check_undo, earlier_parts, pruned_by_abort};
pub use crate::removal::{ClusterImpact, ClusterNames, RemovedObjects};
use crate::removal_checks::DeployRemovals;
pub use crate::removal_checks::{FleetView, confirmation};
pub use crate::render::rollout_settings;
use crate::render::{App, RolloutChanges};
pub use crate::reselection::Reselection;
pub use crate::secret_refs::check_undo_of_secrets;
use crate::settings::SettingsFile;
use crate::stored::StoredApp;
use crate::strategy::AppStrategy;
use crate::version::AppVersion;
use crate::writes::PendingApp;

/// The largest `DeployRequest`: its files, and room for the rest.
pub const MAX_REQUEST_BYTES: usize = MAX_APP_BYTES + (1 << 20);

/// On a replica set: the namespace that objects without one were given.
const TARGET_NAMESPACE_ANNOTATION: &str = "windrose.dev/target-namespace";

/// On the replica set of an app that has had several parts: the number of the first revision that is the whole app.
const SPLIT_UNTIL_ANNOTATION: &str = "windrose.dev/split-until";

/// The result of [`deploy`].
pub struct DeployedApp {
    pub key: Key,
    pub response: DeployResponse,
    /// As it is stored, or would be.
    pub replica_set: Option<CachedReplicaSet>,
    /// Its bundle, unless it has none or the hub had that already.
    pub new_bundle: Option<OpenBundle>,
    /// Its placement and its strategy, before and after. `None` for a new app.
    pub settings: Option<[Value; 2]>,
}

/// Creates or updates an app. `validate` checks the replica set, with the contents of its bundle if it has one.
///
/// Nothing is written unless both resources would be accepted. The bundle is written first and the replica set last, so
/// an interrupted call leaves a state that is safe, and that the next call repairs.
pub async fn deploy(
    caller: &Caller,
    fleet: &impl FleetView,
    bundles: &BundleStore,
    mut request: DeployRequest,
    validate: fn(&Value, Option<&BundleContents>) -> Result<(), Status>,
) -> Result<DeployedApp, Status> {
    let files = std::mem::take(&mut request.files);
    let app = App::new(&request)?;
    caller.require_and_wait_ready(&Permission::to::<ManifestWorkReplicaSet>("list", app.namespace)).await?;
    let stored = read_stored(caller, bundles, &app).await?;
    let base =
        stored.with_settings(&SettingsFile::read(request.settings.as_ref(), app.name, app.namespace)?)?;
    let strategy = AppStrategy::merge(&request, &base)?;
    let placement = placement::spec(&request, &base, &strategy.groups)?;
    let references = placement::references(&request, &base, strategy.rollout);
    secret_refs::require_existing(caller, app.namespace, &request).await?;
    let AppVersion { objects, content, values, secret_refs, source, uploads, mut warnings } =
        AppVersion::read((&request, files), &app, (&stored, &base), bundles).await?;

    let reselection = Reselection::new(app.name, stored.placement_spec(), &placement);
    let impact = removal_checks::forecast(fleet, &stored, reselection.as_ref(), &references).await?;
    let template = stored.template();
    let options = base.spec().map_or(Value::Null, |spec| json!(spec.manifest_work_template));
    let mut removals = DeployRemovals::new(&request, impact, &options, &stored.objects(), &objects);
    removals.check(&request, reselection.is_some() || placement::drops_any(&stored, &references))?;
    warnings.extend(removals.warnings());
    warnings.extend(strategy.warnings);
    warnings.extend(placement::other_selectors(&request, &placement, &references));

    let changes = RolloutChanges {
        placements: references,
        values,
        secret_refs,
        source,
        confirmation: removals.confirmed(&request).map(|clusters| confirmation(clusters, Timestamp::now())),
        allowed_data_loss: removals.allowed_data_loss(),
    };
    let resources = (app.placement(&placement), app.replica_set(&content, &base, changes));
    if request.store_bundle_only {
        render::check_printable(&resources.1)?;
    }
    let settings = stored.replica_set().map(|old| {
        [(stored.placement(), old), (Some(&resources.0), &resources.1)]
            .map(|(placement, replica_set)| render::rollout_settings(placement, replica_set))
    });
    let is_deployed = !request.validate_only && !request.store_bundle_only;
    let documents =
        [&resources.0, &resources.1].into_iter().filter(|_| !is_deployed).map(render::to_document).collect();
    // Admission sets the executor, so the grant can only be checked on the object as the hub would store it.
    let team_grant = OnceLock::new();
    let check = |admitted: &Value| {
        validate(admitted, content.bundle.as_ref().map(|bundle| &bundle.contents))?;
        let Some(grant) = fleet.team_grant(app.namespace, &admitted["spec"]) else { return Ok(()) };
        let manifests = objects.iter().map(|object| &object.manifest);
        check_grant(app.namespace, team_grant.get_or_init(|| grant), &admitted["spec"], manifests)
    };
    let (mut written, pending) = PendingApp::dry_run(caller, resources, &stored, &check).await?;
    let new_bundles = content.bundle.iter().filter_map(|bundle| bundle.packed.as_ref()).chain(&uploads.0);
    for packed in new_bundles.filter(|_| !request.validate_only) {
        bundles.store(app.namespace, packed).await.map_err(bundle_status)?;
    }
    if is_deployed {
        written = pending.commit().await?;
    }
    let action = match (stored.exists(), written.is_changed) {
        (false, _) => ApplyAction::Created,
        (true, true) => ApplyAction::Updated,
        (true, false) => ApplyAction::Unchanged,
    };
    if let Some(grant) = team_grant.into_inner() {
        if template.is_object() && template["executor"].is_null() {
            warnings
                .push(format!("the app ran as administrator, and now runs as the team {}", app.namespace));
        }
        removals.confine_to(grant);
    }
    let name = ResourceName { namespace: app.namespace.to_owned(), name: app.name.to_owned() };
    let response = DeployResponse {
        action: action.into(),
        rollouts: vec![app.name.to_owned()],
        revisions: written
            .replica_set
            .iter()
            .map(|replica_set| replica_set.revision_id.to_string())
            .collect(),
        object_count: convert::count(objects.len()),
        trace_id: written.trace_id,
        warnings,
        has_leftovers: false,
        pruned: removals.pruned(&name),
        deselected: removals.deselected(&name, &request),
        documents,
    };
    Ok(DeployedApp {
        key: Key::new(app.namespace, app.name),
        response,
        replica_set: written.replica_set,
        new_bundle: content.into_new_bundle(),
        settings,
    })
}

async fn read_stored(caller: &Caller, bundles: &BundleStore, app: &App<'_>) -> Result<StoredApp, Status> {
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
    let stored = StoredApp::new(app.name, placement, replica_sets.items)?;
    let Some(bundle) = BundleRef::of(stored.template()) else { return Ok(stored) };
    match bundles.open(app.namespace, &bundle.name).await {
        Ok(bundle) => Ok(stored.with_contents(bundle.contents)),
        // A deploy is how such a bundle is repaired.
        Err(BundleStoreError::Unusable(..)) => Ok(stored),
        Err(error) => Err(bundle_status(error)),
    }
}
