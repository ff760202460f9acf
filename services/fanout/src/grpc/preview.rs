//! The RPCs that show what a rollout would do. They write nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde_json::Value;
use tonic::Status;
use windrose_api::work::{ManifestWorkReplicaSet, mask_for_export};
use windrose_controller::Key;
use windrose_grpc_server::{Caller, Permission, errors};
use windrose_hub_cache::{CachedReplicaSet, DecisionConsistency, Selection, Targets};
use windrose_proto::v1::diff_rollout_request::Rollout;
use windrose_proto::v1::{self};
use windrose_render::{ClustersWithFacts, RenderedRevision};
use windrose_rollout::DecisionGroupId;
use windrose_work_store::StoreError;

use super::diff::{self, ClusterChange, DiffGroups, DiffOutline};
use super::edit::SpecEditor;
use super::validate::validate;
use super::{ROLLOUTS, RolloutApi};
use crate::render::render;

/// How many works one RPC reads at once.
const CONCURRENT_READS: usize = 8;

impl RolloutApi {
    pub(super) async fn render(
        &self,
        caller: &Caller,
        request: v1::RenderRolloutRequest,
    ) -> Result<v1::RenderRolloutResponse, Status> {
        let replica_set = SpecEditor::new(caller, &request.namespace, &request.name, false)?.read().await?;
        errors::require("cluster", &request.cluster)?;
        let key = admit(caller, &request.namespace, &request.name).await?;
        let cluster = request.cluster.as_str();
        let (clusters, selected) = {
            let cache = self.cache.lock();
            let facts = cache.bound_cluster(&key.namespace, cluster).ok_or_else(|| {
                Status::not_found(format!(
                    "there is no cluster {cluster} in the cluster sets bound to {}",
                    key.namespace
                ))
            })?;
            let targets = cache.selections.targets(&key.namespace, &replica_set);
            let mut clusters = cache.selected_clusters(&key.namespace, &targets);
            let selected = targets.placement_of(cluster).is_some();
            // Only a split makes one cluster's work depend on the others.
            clusters.retain(|(name, _)| {
                **name != *cluster
                    && replica_set.content.as_ref().is_some_and(|revision| revision.split.is_some())
            });
            clusters.push((cluster.into(), facts.clone()));
            (clusters, selected)
        };
        let spec = diff::spec_of(&*self.render_revision(&key, &replica_set, clusters).await?, cluster);
        let mut spec =
            spec.map_err(|why| Status::failed_precondition(format!("{cluster} can get no work: {why}")))?;
        mask_for_export(&mut spec);
        let work_spec = spec.to_string();
        Ok(v1::RenderRolloutResponse { work_spec, revision: replica_set.revision_id.to_string(), selected })
    }

    pub(super) async fn diff(
        &self,
        caller: &Caller,
        request: v1::DiffRolloutRequest,
    ) -> Result<v1::DiffRolloutResponse, Status> {
        let rollout = match request.rollout {
            Some(Rollout::Name(name)) => ROLLOUTS.get(caller, &request.namespace, &name).await?,
            Some(Rollout::Document(text)) => {
                ROLLOUTS.apply(caller, &text, &request.namespace, true, validate).await?.resource
            }
            None => return Err(errors::invalid("name", "give the name of a rollout, or a document")),
        };
        let replica_set = serde_json::from_str::<CachedReplicaSet>(&rollout.document);
        let replica_set = replica_set
            .map_err(|error| Status::failed_precondition(format!("the rollout cannot be read: {error}")))?;
        let metadata = rollout.metadata.unwrap_or_default();
        let key = admit(caller, &metadata.namespace, &metadata.name).await?;

        let mut targets = self.cache.lock().selections.targets(&key.namespace, &replica_set);
        apply_assumed_placements(&mut targets, &replica_set, &request.placements);
        let clusters = self.cache.lock().selected_clusters(&key.namespace, &targets);
        let rendered = self.render_revision(&key, &replica_set, clusters).await?;
        let snapshot = self.cache.lock().snapshot(&key, Arc::new(replica_set), targets, Ok(rendered.clone()));
        let outline = diff::outline(&snapshot, Timestamp::now()).map_err(Status::failed_precondition)?;
        let DiffOutline { changes, response } = outline;

        let described =
            stream::iter(changes).map(|change| self.describe(&rendered, change)).buffered(CONCURRENT_READS);
        let groups = described
            .try_fold(DiffGroups::default(), |groups, diff| std::future::ready(Ok(groups.with(diff))));
        Ok(groups.await?.complete(response))
    }

    pub(super) async fn render_revision(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
        clusters: ClustersWithFacts,
    ) -> Result<Arc<RenderedRevision>, Status> {
        let content = replica_set.content.clone();
        let content =
            content.ok_or_else(|| Status::failed_precondition("manifestWorkTemplate has no manifest"))?;
        let grants = self.cache.lock().grants(key, &content, &clusters);
        render(key, (replica_set.revision_id.clone(), content), clusters, grants, None)
            .await
            .map_err(Status::failed_precondition)
    }

    /// The field-by-field diff of one change. The cache keeps no manifests, so one work stands in for all that have the
    /// same content.
    async fn describe(
        &self,
        rendered: &RenderedRevision,
        change: ClusterChange,
    ) -> Result<v1::ClusterDiff, Status> {
        tokio::task::yield_now().await;
        let old = match &change.sample {
            None => Value::Null,
            Some(work) => self.spec_of(work).await.map_err(|error| {
                Status::unavailable(format!("cannot read the work on {}: {error}", work.namespace))
            })?,
        };
        Ok(change.describe(rendered, &old))
    }

    /// Null for a work that is gone.
    async fn spec_of(&self, work: &Key) -> Result<Value, StoreError> {
        let delivery = self.cache.lock().works.get(work).map(|cached| cached.delivery);
        let Some(delivery) = delivery else { return Ok(Value::Null) };
        let found = self.works.get(work, delivery).await?;
        Ok(found.map(|mut work| work.data["spec"].take()).unwrap_or_default())
    }
}

/// Checks that the caller may get the replica set. A response from the cache needs this, as it bypasses the API
/// server's RBAC.
async fn admit(caller: &Caller, namespace: &str, name: &str) -> Result<Key, Status> {
    caller
        .require_and_wait_ready(&Permission::to::<ManifestWorkReplicaSet>("get", namespace).named(name))
        .await?;
    Ok(Key::new(namespace, name))
}

fn apply_assumed_placements(
    targets: &mut Targets,
    replica_set: &CachedReplicaSet,
    assumed: &[v1::AssumedPlacement],
) {
    for (placement, selection) in replica_set.placements.iter().zip(&mut targets.0) {
        let Some(assumed) = assumed.iter().find(|candidate| candidate.name == placement.name) else {
            continue;
        };
        let member = |cluster: &v1::AssumedCluster| {
            (
                Arc::from(cluster.cluster.as_str()),
                DecisionGroupId { index: cluster.group_index, name: cluster.group_name.as_str().into() },
            )
        };
        let members: BTreeMap<_, _> = assumed.clusters.iter().map(member).collect();
        *selection = Arc::new(Selection::of(members, DecisionConsistency::Unverified, Timestamp::UNIX_EPOCH));
    }
}
