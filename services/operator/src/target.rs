//! Applies and prunes one installation's objects on a target cluster.
//!
//! An object belongs to the installation if it has the owner's labels, and an annotation that no copy of it matches.
//! Nothing else is ever pruned, whatever its name.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ApiResource;
use kube::{Client, Resource, ResourceExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use windrose_api::cluster::CLUSTER_NAME_LABEL;
use windrose_api::object::{Object, namespace};
use windrose_api::operator::{DeploymentGeneration, RelatedResource};
use windrose_controller::{Key, Objects, simplify_api_error};
use windrose_install::agent::PARKED_ANNOTATION;
use windrose_takeover::has_ended;

use crate::compare::{is_up_to_date, with_labels_and_hash};
use crate::installation::{StageError, StageResult};
use crate::namespaces;
use crate::operator::read;
use crate::owner::Owner;
use crate::untyped::{delete_unchanged, id, is_terminating, key, server_side_apply};

/// The `namespace/name` that an object was applied as. A user's copy has the same labels, but another namespace or
/// name.
const APPLIED_AS_ANNOTATION: &str = "windrose.dev/applied-as";

fn namespaced_name(object: &Value) -> String {
    let key = key(object);
    format!("{}/{}", key.namespace, key.name)
}

/// Whether the operator applied this very object, rather than a user copying it.
pub(crate) fn is_original(object: &Value) -> bool {
    object["metadata"]["annotations"][APPLIED_AS_ANNOTATION] == namespaced_name(object)
}

/// A cluster that an installation has objects on, and those objects during one reconcile.
pub(crate) struct InstallTarget {
    pub client: Client,
    pub owner: Owner,
    live: BTreeMap<RelatedResource, Value>,
    /// The objects that this reconcile has applied so far, including those that needed no write.
    pub desired: BTreeSet<RelatedResource>,
}

impl InstallTarget {
    /// Lists the objects that `owner` has on the cluster.
    pub(crate) async fn load(client: &Client, owner: &Owner) -> Result<Self> {
        let selector = owner.selector();
        let list = async |kind: ApiResource| {
            let found = Objects::of_resource(client, kind.clone()).list::<Value>("", &selector).await;
            let found = found.with_context(|| format!("listing {}", kind.plural))?;
            anyhow::Ok(
                found
                    .into_iter()
                    .filter(is_original)
                    .map(|object| (id(&kind, &object), object))
                    .collect::<Vec<_>>(),
            )
        };
        let live = try_join_all(owner.kinds().into_iter().map(list)).await?.into_iter().flatten().collect();
        Ok(Self { client: client.clone(), owner: owner.clone(), live, desired: BTreeSet::new() })
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = RelatedResource> {
        self.live.keys().cloned()
    }

    /// Whether nothing is left to delete.
    pub(crate) fn is_empty(&self) -> bool {
        self.live.values().all(is_terminating)
    }

    /// The installation's objects of one kind, as this reconcile last read or wrote them.
    pub(crate) fn objects_of<K: Resource<DynamicType = ()> + DeserializeOwned>(
        &self,
    ) -> impl Iterator<Item = K> {
        let found = self.live.iter().filter(|(id, _)| id.resource == K::plural(&()));
        found.filter_map(|(_, object)| K::deserialize(object).ok())
    }

    pub(crate) fn generations(&self) -> Vec<DeploymentGeneration> {
        let deployments = self.desired.iter().filter(|id| id.resource == "deployments");
        let generation = |id: &RelatedResource| {
            let last_generation = self.live.get(id)?["metadata"]["generation"].as_i64()?;
            Some(DeploymentGeneration { object: id.clone(), last_generation })
        };
        deployments.filter_map(generation).collect()
    }

    /// A live read of any object, whoever owns it.
    pub(crate) async fn read(&self, kind: &ApiResource, key: &Key) -> Result<Option<Value>> {
        let live = Objects::of_resource(&self.client, kind.clone()).get(key).await;
        live.map_err(simplify_api_error).with_context(|| format!("reading the {} {key}", kind.kind))
    }

    /// Writes the objects that differ from the live ones, in order. Returns whether any was written.
    pub(crate) async fn apply(&mut self, objects: impl IntoIterator<Item = Object>) -> StageResult<bool> {
        let mut wrote = false;
        for object in objects {
            wrote |= self.apply_one(object, None).await?;
        }
        Ok(wrote)
    }

    /// Writes `object` if it differs from the live one. With a `precondition`, the write succeeds only over that exact
    /// version.
    pub(crate) async fn apply_one(
        &mut self,
        mut object: Object,
        precondition: Option<&Value>,
    ) -> StageResult<bool> {
        let id = id(&object.resource, &object.body);
        self.desired.insert(id.clone());
        object.body["metadata"]["annotations"][APPLIED_AS_ANNOTATION] = namespaced_name(&object.body).into();
        object.body = with_labels_and_hash(object.body, &self.owner.labels);
        let live = precondition.or(self.live.get(&id));
        if live.is_some_and(|live| is_up_to_date(live, &object.body)) {
            return Ok(false);
        }
        if id.resource == "namespaces" && live.is_none() {
            namespaces::create(&self.client, &id.name).await?;
        }
        if let Some(initial) = object.initial_replicas {
            self.preserve_replicas(&mut object, initial).await?;
        } else if let Some(live) = live.filter(|_| precondition.is_some() || id.resource == "secrets") {
            // If two operators each write a claim or a new key, one of them must get a conflict.
            object.body["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
        }
        self.live.insert(id, server_side_apply(&self.client, &object).await?);
        Ok(true)
    }

    /// Omitting `spec.replicas` would reset it, so the write repeats the live value, and fails if the Deployment has
    /// changed since.
    async fn preserve_replicas(&self, object: &mut Object, initial: i32) -> Result<()> {
        let live: Option<Deployment> = read(&self.client, object.namespace(), object.name()).await?;
        let live = live.filter(|deployment| !deployment.annotations().contains_key(PARKED_ANNOTATION));
        object.body["spec"]["replicas"] =
            live.as_ref().and_then(|deployment| deployment.spec.as_ref()?.replicas).unwrap_or(initial).into();
        if let Some(version) = live.and_then(|deployment| deployment.metadata.resource_version) {
            object.body["metadata"]["resourceVersion"] = version.into();
        }
        Ok(())
    }

    /// Deletes the installation's objects that `should_delete` selects.
    pub(crate) async fn remove(&mut self, should_delete: impl Fn(&RelatedResource) -> bool) -> StageResult {
        for kind in self.owner.kinds() {
            let picked =
                |id: &RelatedResource, _: &mut Value| id.resource == kind.plural && should_delete(id);
            for (_, object) in self.live.extract_if(.., picked).collect::<Vec<_>>() {
                self.remove_one(&kind, &object).await?;
            }
        }
        Ok(())
    }

    /// Keeps this reconcile from deleting the objects that `is_excluded` selects.
    pub(crate) fn exclude_from_removal(&mut self, is_excluded: impl Fn(&RelatedResource) -> bool) {
        self.live.retain(|id, _| !is_excluded(id));
    }

    /// Another installation may have taken the object over since it was listed.
    async fn remove_one(&self, kind: &ApiResource, listed: &Value) -> StageResult {
        let is_namespace = kind.kind == "Namespace";
        if !is_namespace && delete_unchanged(&self.client, kind, listed).await? {
            return Ok(());
        }
        let is_ours =
            |live: &Value| live["metadata"]["uid"] == listed["metadata"]["uid"] && self.owner.owns(live);
        match self.read(kind, &key(listed)).await?.filter(is_ours) {
            Some(live) if is_namespace => self.delete_or_disown_namespace(&live).await,
            Some(live) if !delete_unchanged(&self.client, kind, &live).await? => Err(StageError::Conflict),
            _ => Ok(()),
        }
    }

    /// Deletes a namespace if Windrose created it and it is unused. Otherwise removes the installation's labels from
    /// it.
    async fn delete_or_disown_namespace(&self, live: &Value) -> StageResult {
        let is_cluster_namespace = !live["metadata"]["labels"][CLUSTER_NAME_LABEL].is_null();
        let found = [Deserialize::deserialize(live)?];
        if is_cluster_namespace
            || !is_terminating(live) && !namespaces::remove_found(&self.client, &found).await?.is_empty()
        {
            let mut bare = namespace(&key(live).name, &[]);
            bare.body["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
            server_side_apply(&self.client, &bare).await?;
        }
        Ok(())
    }

    /// Deletes the installation's Deployments. The stage waits until all their pods have ended.
    pub(crate) async fn stop_pods(&mut self, namespace: &str) -> StageResult {
        self.remove(|id| id.resource == "deployments").await?;
        let pods = Objects::of::<Pod>(&self.client)
            .list::<Pod>(namespace, "app.kubernetes.io/part-of=windrose")
            .await;
        match pods.context("listing pods")?.iter().find(|pod| !has_ended(pod)) {
            Some(pod) => Err(StageError::Waiting(format!("the pod {namespace}/{} to end", pod.name_any()))),
            None => Ok(()),
        }
    }
}

/// The target clusters of one installation: the local one, where the pods run, and the remote one that they serve if
/// they are hosted.
pub(crate) struct InstallTargets {
    pub local: InstallTarget,
    pub remote: Option<InstallTarget>,
}

impl InstallTargets {
    /// The cluster that the pods serve: the hub, or the managed cluster.
    pub(crate) fn served(&mut self) -> &mut InstallTarget {
        self.remote.as_mut().unwrap_or(&mut self.local)
    }

    pub(crate) fn desired(&self) -> BTreeSet<RelatedResource> {
        self.remote.iter().chain([&self.local]).flat_map(|target| target.desired.iter().cloned()).collect()
    }

    /// Deletes the objects that this reconcile has not applied. Both targets may be the same cluster, so neither
    /// deletes what was applied to the other.
    pub(crate) async fn prune(&mut self) -> StageResult {
        let desired = self.desired();
        for target in self.remote.iter_mut().chain([&mut self.local]) {
            target.remove(|id| !desired.contains(id)).await?;
        }
        Ok(())
    }
}
