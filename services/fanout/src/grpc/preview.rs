//! The RPCs that show what a rollout would do. They write nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde_json::Value;
use tonic::Status;
use windrose_api::work::{ManifestWorkReplicaSet, mask_for_export};
use windrose_controller::Key;
use windrose_grpc_server::{Caller, Permission, Resources, errors};
use windrose_hub_cache::{CachedReplicaSet, DecisionConsistency, Selection, Targets};
use windrose_proto::v1::diff_rollout_request::Rollout;
use windrose_proto::v1::{self};
use windrose_render::{ClustersWithFacts, OpenBundle, RenderedRevision, RevisionSources};
use windrose_rollout::DecisionGroupId;
use windrose_work_store::StoreError;

use super::bundles::SpecExpander;
use super::diff::{self, ClusterChange, DiffGroups, DiffOutline};
use super::edit::SpecEditor;
use super::validate::validate;
use super::{ROLLOUTS, RolloutApi};
use crate::render::{SECRETS_UNREADABLE, open_bundles, render, secret_source};

/// How many works one RPC reads at once.
const CONCURRENT_READS: usize = 8;

/// The rollout that a diff is about, as it is stored or would be.
struct DiffSubject {
    key: Key,
    replica_set: CachedReplicaSet,
    /// Its bundle, if the hub does not have that.
    new_bundle: Option<OpenBundle>,
    settings: Vec<v1::FieldDiff>,
}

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
        let spec = diff::spec_of(&*self.render_revision(&key, &replica_set, None, clusters).await?, cluster);
        let spec =
            spec.map_err(|why| Status::failed_precondition(format!("{cluster} can get no work: {why}")))?;
        let spec = SpecExpander::new(&self.bundles, &key.namespace).expand(&spec).await?;
        let mut spec: Value = spec.parse().map_err(|_| Status::internal("the work's spec cannot be read"))?;
        mask_for_export(&mut spec);
        let work_spec = spec.to_string();
        Ok(v1::RenderRolloutResponse { work_spec, revision: replica_set.revision_id.to_string(), selected })
    }

    pub(super) async fn diff(
        &self,
        caller: &Caller,
        request: v1::DiffRolloutRequest,
    ) -> Result<v1::DiffRolloutResponse, Status> {
        let rollout = request
            .rollout
            .ok_or_else(|| errors::invalid("name", "give the name of a rollout, a document or an app"))?;
        let DiffSubject { key, replica_set, new_bundle, settings } =
            self.rollout_to_diff(caller, &request.namespace, rollout).await?;
        let key = admit(caller, &key.namespace, &key.name).await?;
        let mut expander = SpecExpander::new(&self.bundles, &key.namespace);
        new_bundle.iter().for_each(|bundle| expander.add(bundle));

        let mut targets = self.cache.lock().selections.targets(&key.namespace, &replica_set);
        apply_assumed_placements(&mut targets, &replica_set, &request.placements);
        let clusters = self.cache.lock().selected_clusters(&key.namespace, &targets);
        let rendered = self.render_revision(&key, &replica_set, new_bundle, clusters).await?;
        let snapshot = self.cache.lock().snapshot(&key, Arc::new(replica_set), targets, Ok(rendered.clone()));
        let outline = diff::outline(&snapshot, Timestamp::now()).map_err(Status::failed_precondition)?;
        let DiffOutline { changes, mut response } = outline;
        if settings.iter().any(|field| field.path.starts_with("/rollout/source")) {
            response
                .notes
                .push("the new source is not fetched, so what it would change is not shown".to_owned());
        }

        let described = stream::iter(changes)
            .map(|change| self.describe(&rendered, &expander, change))
            .buffered(CONCURRENT_READS);
        let groups = described
            .try_fold(DiffGroups::default(), |groups, diff| std::future::ready(Ok(groups.with(diff))));
        Ok(groups.await?.complete(v1::DiffRolloutResponse { settings, ..response }))
    }

    async fn rollout_to_diff(
        &self,
        caller: &Caller,
        namespace: &str,
        rollout: Rollout,
    ) -> Result<DiffSubject, Status> {
        let unreadable =
            |why: String| Status::failed_precondition(format!("the rollout cannot be read{why}"));
        let mut settings = Vec::new();
        let rollout = match rollout {
            Rollout::Name(name) => ROLLOUTS.get(caller, namespace, &name).await?,
            Rollout::Document(text) => {
                let desired = Resources::<ManifestWorkReplicaSet, v1::Rollout>::read(&text, namespace)?;
                let contents = self.bundle_of(caller, &desired).await?;
                let check = |admitted: &Value| validate(admitted, contents.as_ref());
                let key = Key::of(&desired.metadata);
                let admitted = ROLLOUTS.apply_object(caller, desired, true, check).await?.resource;
                if let Ok(stored) = ROLLOUTS.get(caller, &key.namespace, &key.name).await {
                    let [old, new] = [&stored, &admitted].map(settings_of);
                    settings = diff::compare::fields(&old, &new);
                }
                admitted
            }
            Rollout::App(request) => {
                let request = v1::DeployRequest { validate_only: true, ..request };
                let app = windrose_deploy::deploy(caller, self, &self.bundles, request, validate).await?;
                return Ok(DiffSubject {
                    key: app.key,
                    replica_set: app.replica_set.ok_or_else(|| unreadable(String::new()))?,
                    new_bundle: app.new_bundle,
                    settings: app
                        .settings
                        .map(|[old, new]| diff::compare::fields(&old, &new))
                        .unwrap_or_default(),
                });
            }
        };
        let replica_set =
            serde_json::from_str(&rollout.document).map_err(|error| unreadable(format!(": {error}")))?;
        let metadata = rollout.metadata.unwrap_or_default();
        let key = Key::new(metadata.namespace, metadata.name);
        Ok(DiffSubject { key, replica_set, new_bundle: None, settings })
    }

    /// `new_bundle` is the revision's, if the hub does not have it.
    pub(super) async fn render_revision(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
        new_bundle: Option<OpenBundle>,
        clusters: ClustersWithFacts,
    ) -> Result<Arc<RenderedRevision>, Status> {
        let content = replica_set.content.clone();
        let content =
            content.ok_or_else(|| Status::failed_precondition("manifestWorkTemplate has no manifest"))?;
        let grants = self.cache.lock().grants(key, &content, &clusters);
        let source = (replica_set.revision_id.clone(), content);
        let bundles = match new_bundle {
            None => open_bundles(&self.bundles, key, &source, None)
                .await
                .map_err(windrose_deploy::bundle_status)?,
            Some(new) => vec![new],
        };
        let mut sources = RevisionSources { bundles, secrets: None };
        if source.1.reads_secrets() {
            let secrets = secret_source(&self.bundles, key, self.secrets.subscribe(&key.namespace)).await;
            let secrets = secrets.map_err(windrose_deploy::bundle_status)?;
            sources.secrets = Some(secrets.ok_or_else(|| Status::unavailable(SECRETS_UNREADABLE))?);
        }
        render(key, source, sources, clusters, grants, None).await.map_err(Status::failed_precondition)
    }

    /// The field-by-field diff of one change. The cache keeps no manifests, so one work stands in for all that have the
    /// same content.
    async fn describe(
        &self,
        rendered: &RenderedRevision,
        expander: &SpecExpander<'_>,
        change: ClusterChange,
    ) -> Result<v1::ClusterDiff, Status> {
        tokio::task::yield_now().await;
        let old = match &change.sample {
            None => Value::Null,
            Some(work) => self.spec_of(work).await.map_err(|error| {
                Status::unavailable(format!("cannot read the work on {}: {error}", work.namespace))
            })?,
        };
        let new = change.new_spec(rendered);
        Ok(change.describe(&expander.expand(&old).await?, &expander.expand(&new).await?))
    }

    /// Null for a work that is gone.
    async fn spec_of(&self, work: &Key) -> Result<Value, StoreError> {
        let delivery = self.cache.lock().works.get(work).map(|cached| cached.delivery);
        let Some(delivery) = delivery else { return Ok(Value::Null) };
        let found = self.works.get(work, delivery).await?;
        Ok(found.map(|mut work| work.data["spec"].take()).unwrap_or_default())
    }
}

fn settings_of(rollout: &v1::Rollout) -> Value {
    let replica_set = serde_json::from_str(&rollout.document);
    replica_set.map(|replica_set| windrose_deploy::rollout_settings(None, &replica_set)).unwrap_or_default()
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
