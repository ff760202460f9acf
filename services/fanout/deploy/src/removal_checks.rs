//! What a deploy removes, and whether its request has asked for that.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::DynamicObject;
use serde_json::{Value, json};
use tonic::Status;
use windrose_api::work::{Grant, ObjectReference, RemovalConfirmation};
use windrose_app_files::{AppObject, AppObjectId};
use windrose_proto::v1::{DeployRequest, Removal, ResourceName};

use crate::removal::{ClusterImpact, RemovedObjects, abbreviate};
use crate::reselection::Reselection;
use crate::specs::PlacementRef;
use crate::stored::StoredApp;

/// How long a `confirmRemoval` is valid. Long enough for the services to act, and too short to cover a later mistake.
const CONFIRMATION_LIFETIME: SignedDuration = SignedDuration::from_mins(10);

/// What a deploy needs from the hub's cache: where rollouts run, and what teams are granted.
pub trait FleetView: Sync {
    /// Everything that the team `namespace` is granted on at least one cluster. `None` unless a rollout with this spec
    /// runs as that team.
    fn team_grant(&self, namespace: &str, spec: &Value) -> Option<Grant>;

    /// The clusters that the `rollout` would gain, keep and lose with the given spec, and with its placement changed if
    /// there is a `reselection`.
    fn cluster_impact(
        &self,
        rollout: &DynamicObject,
        reselection: Option<&Reselection>,
    ) -> impl Future<Output = Result<ClusterImpact, Status>> + Send;
}

/// A `confirmRemoval` for these clusters.
pub fn confirmation(clusters: Vec<String>, now: Timestamp) -> RemovalConfirmation {
    let expires = Timestamp::from_second(now.as_second() + CONFIRMATION_LIFETIME.as_secs());
    RemovalConfirmation { clusters, expires: Time(expires.unwrap_or(now)) }
}

/// The impact on the stored app's clusters once it has these `references` to placements.
pub(crate) async fn forecast(
    fleet: &impl FleetView,
    stored: &StoredApp,
    reselection: Option<&Reselection>,
    references: &[PlacementRef],
) -> Result<ClusterImpact, Status> {
    let Some(mut replica_set) = stored.replica_set().cloned() else { return Ok(ClusterImpact::default()) };
    replica_set.data["spec"]["placementRefs"] = json!(references);
    fleet.cluster_impact(&replica_set, reselection).await
}

/// What a deploy removes: objects from the app, and the app from clusters.
pub(crate) struct DeployRemovals {
    impact: ClusterImpact,
    /// The objects that leave the app.
    pruned: RemovedObjects,
    /// The objects that a cluster loses when it is no longer selected.
    deselected: RemovedObjects,
}

impl DeployRemovals {
    /// `template` has the options that hold from now on, and `before` are the stored app's objects.
    pub(crate) fn new(
        request: &DeployRequest,
        impact: ClusterImpact,
        template: &Value,
        before: &[AppObject],
        wanted: &[AppObject],
    ) -> Self {
        let earlier = impact.earlier_objects();
        let stored = || before.iter().chain(&earlier);
        Self {
            pruned: RemovedObjects::pruned(stored(), wanted, template, request.allow_data_loss),
            deselected: RemovedObjects::pruned(stored(), &[], template, false),
            impact,
        }
    }

    /// Refuses the removals that the request has not asked for.
    ///
    /// `reselects` says that the request changes what chooses the app's clusters. A removal that something else has
    /// begun does not block a new version.
    pub(crate) fn check(&self, request: &DeployRequest, reselects: bool) -> Result<(), Status> {
        let ClusterImpact { leaving, staying, arriving, blocked, .. } = &self.impact;
        if reselects && !blocked.is_empty() && !request.confirm_removal {
            let remaining = staying | arriving;
            return Err(Status::failed_precondition(format!(
                "this would take the app off {} of its {} clusters ({}), and leave it on {}{}; check the selector, or \
                 give --confirm-removal (confirm_removal in the API)",
                leaving.len(),
                leaving.len() + staying.len(),
                abbreviate(leaving),
                if remaining.is_empty() { "none".to_owned() } else { abbreviate(&remaining) },
                self.deselected.summary(),
            )));
        }
        if request.allow_data_loss {
            return self.impact.check_agents(staying, &self.pruned.in_use(), "keep it in the files");
        }
        let remedy = "give --allow-data-loss (allow_data_loss in the API)";
        if reselects || request.confirm_removal {
            self.impact.check_agents(leaving, &self.deselected, remedy)?;
        }
        check_pruning(&self.impact, &self.pruned, &format!("keep it in the files, or {remedy}"))
    }

    /// The clusters to write into `confirmRemoval`.
    pub(crate) fn confirmed(&self, request: &DeployRequest) -> Option<Vec<String>> {
        let ClusterImpact { blocked, needs_approval, .. } = &self.impact;
        (request.confirm_removal && !needs_approval && !blocked.is_empty())
            .then(|| blocked.iter().cloned().collect())
    }

    /// The objects to write into `lifecycle.allowDataLoss`.
    pub(crate) fn allowed_data_loss(&self) -> Vec<ObjectReference> {
        self.pruned.deleted_with_data().into_iter().map(AppObjectId::reference).collect()
    }

    /// Sets the team's grant, for an app that runs as a team from this deploy on.
    pub(crate) fn confine_to(&mut self, grant: Grant) {
        self.impact.grant = Some(grant);
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let pruned = (!self.pruned.is_empty())
            .then(|| format!("no longer in the app: {}", abbreviate(self.pruned.all())));
        let extra = self.impact.extra_objects_on(&self.impact.staying);
        pruned.into_iter().chain(
            extra.map(|extra| format!("a new version also prunes, unless it includes them, the {extra}")),
        )
    }

    pub(crate) fn pruned(&self, app: &ResourceName) -> Option<Removal> {
        (!self.pruned.is_empty()).then(|| self.impact.pruning(app.clone(), &self.pruned))
    }

    pub(crate) fn deselected(&self, app: &ResourceName, request: &DeployRequest) -> Option<Removal> {
        let mut removal = self.impact.removal(app.clone(), &self.deselected);
        if request.confirm_removal && !self.impact.needs_approval {
            removal.blocked = None;
            removal.block_message.clear();
        }
        (!self.impact.leaving.is_empty()).then_some(removal)
    }
}

/// Refuses pruning that would delete data. Applying an object again brings it back, but not what it held.
pub(crate) fn check_pruning(
    impact: &ClusterImpact,
    pruned: &RemovedObjects,
    remedy: &str,
) -> Result<(), Status> {
    impact.check_agents(&impact.staying, pruned, remedy)?;
    match pruned.deleted_with_data() {
        none if none.is_empty() => Ok(()),
        lost => Err(Status::failed_precondition(format!(
            "this would delete {} from the clusters, with all the data inside, as the app's deleteOption says; \
             {remedy}",
            abbreviate(lost)
        ))),
    }
}
