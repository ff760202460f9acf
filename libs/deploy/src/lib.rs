//! Wraps ordinary manifests in a placement and replica sets, with the caller's own rights.
//!
//! An app is nothing but those resources, tied together by a label. `manifests` reads the files, `stored`
//! reads what an earlier call left, `parts` decides which replica set carries which object, `guards`
//! refuses what would do harm, and `render` writes the resources out. Only this file does I/O.

mod exports;
mod fields;
mod guards;
mod lifecycle;
mod manifests;
mod parts;
mod render;
mod selector;
mod stored;

use std::slice::from_ref;

use kube::api::{DynamicObject, ListParams};
use tokio::sync::Semaphore;
use tonic::{Code, Status};
use windrose_api::cluster::Placement;
use windrose_api::work::{MAX_MANIFEST_BYTES, ManifestWorkReplicaSet};
use windrose_proto::v1::{ApplyAction, DeployRequest, DeployResponse};
use windrose_serve::{Access, Caller, Resources, Validate, convert, errors};

pub use windrose_api::work::APP_LABEL;

pub use crate::fields::check_carried;
pub use crate::guards::{app_of, check_abort, check_undo, earlier_parts};
use crate::parts::{Object, Part};
use crate::render::App;
use crate::stored::Stored;

/// The most that an app's files may come to.
pub const MAX_APP_BYTES: usize = windrose_document::MAX_BYTES;
/// The largest `DeployRequest`: its files, and room for the rest.
pub const MAX_REQUEST_BYTES: usize = MAX_APP_BYTES + (1 << 20);

/// On a replica set: how many manifests at the end of its list have left the app.
const LEFTOVERS_ANNOTATION: &str = "windrose.dev/leftovers";

/// On a replica set: the namespace that objects without one were given.
const TARGET_ANNOTATION: &str = "windrose.dev/target-namespace";

/// On the only part of an app that has had several: the number of the first revision that is the whole app.
const SPLIT_UNTIL_ANNOTATION: &str = "windrose.dev/split-until";

const PLACEMENTS: Resources<Placement, ()> = Resources::new(drop);
const SETS: Resources<ManifestWorkReplicaSet, ()> = Resources::new(drop);

/// Reading a large app takes a thread for seconds, and many times its size in memory.
static READING: Semaphore = Semaphore::const_new(2);

/// Whether a replica set that has the app's label is a part of it, and not a copy that someone has made.
pub fn is_part(app: &str, set: &str) -> bool {
    let hash = set.strip_prefix(app).and_then(|rest| rest.strip_prefix('-'));
    set == app || hash.is_some_and(|it| it.len() == 8 && it.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Creates or updates an app. `validate` checks each replica set.
///
/// Nothing is written unless every resource would be accepted. They are written in the order in which
/// clusters get them, so a call that is cut short leaves a state that is safe, and that the next one mends.
pub async fn deploy(
    caller: &Caller,
    mut request: DeployRequest,
    validate: Validate,
) -> Result<DeployResponse, Status> {
    let files = std::mem::take(&mut request.files);
    let app = App::new(&request)?;
    caller.admit(&Access::to::<ManifestWorkReplicaSet>("list", app.namespace)).await?;
    let stored = read_stored(caller, &app).await?;

    let (target, is_strict) = (app.target_namespace(&stored).to_owned(), !request.allow_unknown_fields);
    let turn = READING.acquire().await;
    let read = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        manifests::read(&files, &target, is_strict)
    });
    let (objects, mut warnings) =
        read.await.map_err(|_| Status::internal("reading the files was cut short"))??;
    let object_count = convert::count(objects.len());

    let before = stored.parts();
    if !request.allow_data_loss {
        let remedy = "keep it in the files, or give --allow-data-loss (allow_data_loss in the API)";
        guards::refuse_data_loss(parts::removed(&before, &objects), remedy)?;
    }
    warnings.extend(parts::removed(&before, &objects).map(|Object { identity, directives, .. }| {
        match directives.keep {
            true => format!(
                "{identity} is no longer in the app, and stays on the clusters, as its annotation asks"
            ),
            false => format!("{identity} is no longer in the app, and is deleted once the rest is healthy"),
        }
    }));

    let plan = parts::plan(app.name, objects, &before, stored.is_complete(), MAX_MANIFEST_BYTES);
    guards::check_split(&plan.parts, &before, &stored)?;
    if app.strategy(&stored)?["type"].as_str().is_some_and(|pace| pace != "All") {
        warnings.extend(paced_apart(&plan.parts, &before));
    }
    let writes =
        Writes { placement: app.placement(&stored)?, sets: app.sets(&plan.parts, &stored)?, plan: &plan };
    let mut outcome = writes.send(caller, &app, &stored, true, validate).await?;
    if !request.validate_only {
        outcome = writes.send(caller, &app, &stored, false, validate).await?;
    }
    let (action, trace_id) = outcome;
    Ok(DeployResponse {
        action: action.into(),
        rollouts: plan.parts.iter().map(|part| part.name.clone()).collect(),
        object_count,
        trace_id,
        warnings,
        has_leftovers: plan.has_leftovers,
    })
}

/// A warning, if a part changes that does not wait for the verdict on the last one.
fn paced_apart(parts: &[Part], before: &[Part]) -> Option<String> {
    let (_, earlier) = parts.split_last()?;
    let is_stored = |part: &Part| {
        before
            .iter()
            .any(|old| old.name == part.name && lifecycle::is_same_version(from_ref(part), from_ref(old)))
    };
    let changed: Vec<_> = earlier.iter().filter(|part| !is_stored(part)).map(|part| &*part.name).collect();
    (!changed.is_empty()).then(|| {
        format!(
            "the app is split, and each part is paced by itself: a canary that fails in a later part does \
             not hold back {}",
            changed.join(", ")
        )
    })
}

async fn read_stored(caller: &Caller, app: &App<'_>) -> Result<Stored, Status> {
    let placements = Resources::<Placement, ()>::api(caller, app.namespace);
    let sets = Resources::<ManifestWorkReplicaSet, ()>::api(caller, app.namespace);
    let ours = ListParams::default().labels(&format!("{APP_LABEL}={}", app.name));
    let (placement, namesake, mut sets) =
        tokio::try_join!(placements.get_opt(app.name), sets.get_metadata_opt(app.name), sets.list(&ours))
            .map_err(errors::from_kubernetes)?;
    stored::require_ours(app.name, "placement", placement.as_ref().map(|it| &it.metadata))?;
    stored::require_ours(app.name, "rollout", namesake.as_ref().map(|it| &it.metadata))?;
    sets.items.retain(|set| is_part(app.name, set.metadata.name.as_deref().unwrap_or_default()));
    Ok(Stored::new(app.name, placement, sets.items))
}

struct Writes<'a> {
    placement: DynamicObject,
    sets: Vec<DynamicObject>,
    plan: &'a parts::Plan,
}

impl Writes<'_> {
    /// Returns what was done to the app as a whole, and the id of the trace.
    async fn send(
        &self,
        caller: &Caller,
        app: &App<'_>,
        stored: &Stored,
        dry_run: bool,
        validate: Validate,
    ) -> Result<(ApplyAction, String), Status> {
        let base = Some(stored.placement_generation());
        let placed = PLACEMENTS.apply_over(caller, self.placement.clone(), base, dry_run, |_| Ok(())).await?;
        let (mut is_changed, mut trace_id) = (placed.action != ApplyAction::Unchanged, placed.trace_id);
        for (set, part) in self.sets.iter().zip(&self.plan.parts) {
            // The plan holds only if the parts are as they were read. Otherwise two calls could each
            // drop an object from the part to which the other has moved it.
            let base = Some(stored.generation_of(&part.name));
            let applied = SETS.apply_over(caller, set.clone(), base, dry_run, validate).await?;
            if applied.action != ApplyAction::Unchanged || !is_changed {
                trace_id = applied.trace_id;
            }
            is_changed |= applied.action != ApplyAction::Unchanged;
        }
        for name in self.plan.obsolete.iter().rev() {
            match SETS.delete(caller, app.namespace, name, dry_run).await {
                Err(refusal) if refusal.code() != Code::NotFound => return Err(refusal),
                _ => is_changed = true,
            }
        }
        let action = match (stored.generation_of(app.name), is_changed) {
            (0, _) => ApplyAction::Created,
            (_, true) => ApplyAction::Updated,
            (_, false) => ApplyAction::Unchanged,
        };
        Ok((action, trace_id))
    }
}
