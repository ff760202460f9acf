//! What one installation has on one cluster.
//!
//! Its labels, and a stamp that no copy matches, say which objects are its own. Nothing else is ever
//! pruned, whatever its name.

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
use windrose_api::operator::{Generation, RelatedResource};
use windrose_controller::{Key, Objects, plain};
use windrose_install::agent::PARKED_ANNOTATION;
use windrose_takeover::has_ended;

use crate::compare::{is_current, marked};
use crate::namespaces;
use crate::operator::read;
use crate::owner::Owner;
use crate::installation::{Halt, Step};
use crate::untyped::{delete_unchanged, id, is_terminating, key, write};

/// The `namespace/name` that an object was applied as. A user's copy has our labels, but another place.
const PLACE_ANNOTATION: &str = "windrose.dev/applied-as";

fn place(object: &Value) -> String {
    let key = key(object);
    format!("{}/{}", key.namespace, key.name)
}

pub(crate) fn is_original(object: &Value) -> bool {
    object["metadata"]["annotations"][PLACE_ANNOTATION] == place(object)
}

pub(crate) struct Site {
    pub client: Client,
    pub owner: Owner,
    live: BTreeMap<RelatedResource, Value>,
    /// What this pass has asked for so far.
    pub wanted: BTreeSet<RelatedResource>,
}

impl Site {
    pub(crate) async fn open(client: &Client, owner: &Owner) -> Result<Self> {
        let selector = owner.selector();
        let list = async |kind: ApiResource| {
            let found = Objects::of_resource(client, kind.clone()).list::<Value>("", &selector).await;
            let found = found.with_context(|| format!("listing {}", kind.plural))?;
            anyhow::Ok(
                found.into_iter().filter(is_original).map(|object| (id(&kind, &object), object)).collect::<Vec<_>>(),
            )
        };
        let live = try_join_all(owner.kinds().into_iter().map(list)).await?.into_iter().flatten().collect();
        Ok(Self { client: client.clone(), owner: owner.clone(), live, wanted: BTreeSet::new() })
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = RelatedResource> {
        self.live.keys().cloned()
    }

    /// Whether nothing is left to delete.
    pub(crate) fn is_empty(&self) -> bool {
        self.live.values().all(is_terminating)
    }

    /// As of this pass's last read or write.
    pub(crate) fn all<K: Resource<DynamicType = ()> + DeserializeOwned>(&self) -> impl Iterator<Item = K> {
        let found = self.live.iter().filter(|(id, _)| id.resource == K::plural(&()));
        found.filter_map(|(_, object)| K::deserialize(object).ok())
    }

    pub(crate) fn generations(&self) -> Vec<Generation> {
        let deployments = self.wanted.iter().filter(|id| id.resource == "deployments");
        let generation = |id: &RelatedResource| {
            let last_generation = self.live.get(id)?["metadata"]["generation"].as_i64()?;
            Some(Generation { object: id.clone(), last_generation })
        };
        deployments.filter_map(generation).collect()
    }

    /// A live read of any object, be it ours or not.
    pub(crate) async fn read(&self, kind: &ApiResource, key: &Key) -> Result<Option<Value>> {
        let live = Objects::of_resource(&self.client, kind.clone()).get(key).await;
        live.map_err(plain).with_context(|| format!("reading the {} {key}", kind.kind))
    }

    /// Writes those that differ, in order. Returns whether there were any.
    pub(crate) async fn apply(&mut self, objects: impl IntoIterator<Item = Object>) -> Step<bool> {
        let mut wrote = false;
        for object in objects {
            wrote |= self.put(object, None).await?;
        }
        Ok(wrote)
    }

    /// Writes it if it differs and, where `over` is given, only over that very version.
    pub(crate) async fn put(&mut self, mut object: Object, precondition: Option<&Value>) -> Step<bool> {
        let id = id(&object.resource, &object.body);
        self.wanted.insert(id.clone());
        object.body["metadata"]["annotations"][PLACE_ANNOTATION] = place(&object.body).into();
        object.body = marked(object.body, &self.owner.labels);
        let live = precondition.or(self.live.get(&id));
        if live.is_some_and(|live| is_current(live, &object.body)) {
            return Ok(false);
        }
        if id.resource == "namespaces" && live.is_none() {
            namespaces::create(&self.client, &id.name).await?;
        }
        if let Some(initial) = object.first_replicas {
            self.keep_replicas(&mut object, initial).await?;
        } else if let Some(live) = live.filter(|_| precondition.is_some() || id.resource == "secrets") {
            // Of two operators that each make a claim or a key, one must learn that it lost.
            object.body["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
        }
        self.live.insert(id, write(&self.client, &object).await?);
        Ok(true)
    }

    /// Leaving the field out would reset it, so the write repeats the number, and fails if that has moved.
    async fn keep_replicas(&self, object: &mut Object, initial: i32) -> Result<()> {
        let live: Option<Deployment> = read(&self.client, object.namespace(), object.name()).await?;
        let live = live.filter(|deployment| !deployment.annotations().contains_key(PARKED_ANNOTATION));
        object.body["spec"]["replicas"] =
            live.as_ref().and_then(|deployment| deployment.spec.as_ref()?.replicas).unwrap_or(initial).into();
        if let Some(version) = live.and_then(|deployment| deployment.metadata.resource_version) {
            object.body["metadata"]["resourceVersion"] = version.into();
        }
        Ok(())
    }

    /// Deletes those of its objects that `doomed` picks.
    pub(crate) async fn remove(&mut self, should_delete: impl Fn(&RelatedResource) -> bool) -> Step {
        for kind in self.owner.kinds() {
            let picked = |id: &RelatedResource, _: &mut Value| id.resource == kind.plural && should_delete(id);
            for (_, object) in self.live.extract_if(.., picked).collect::<Vec<_>>() {
                self.remove_one(&kind, &object).await?;
            }
        }
        Ok(())
    }

    /// Leaves those of its objects that `spared` picks out of whatever this pass removes.
    pub(crate) fn spare(&mut self, is_excluded: impl Fn(&RelatedResource) -> bool) {
        self.live.retain(|id, _| !is_excluded(id));
    }

    /// Another installation may have taken the object over since it was listed.
    async fn remove_one(&self, kind: &ApiResource, listed: &Value) -> Step {
        let is_namespace = kind.kind == "Namespace";
        if !is_namespace && delete_unchanged(&self.client, kind, listed).await? {
            return Ok(());
        }
        let is_ours = |live: &Value| live["metadata"]["uid"] == listed["metadata"]["uid"] && self.owner.owns(live);
        match self.read(kind, &key(listed)).await?.filter(is_ours) {
            Some(live) if is_namespace => self.leave(&live).await,
            Some(live) if !delete_unchanged(&self.client, kind, &live).await? => Err(Halt::Raced),
            _ => Ok(()),
        }
    }

    /// Deletes a namespace if nobody can miss it, and else takes our labels off.
    async fn leave(&self, live: &Value) -> Step {
        let is_cluster_namespace = !live["metadata"]["labels"][CLUSTER_NAME_LABEL].is_null();
        let found = [Deserialize::deserialize(live)?];
        if is_cluster_namespace
            || !is_terminating(live) && !namespaces::remove_found(&self.client, &found).await?.is_empty()
        {
            let mut bare = namespace(&key(live).name, &[]);
            bare.body["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
            write(&self.client, &bare).await?;
        }
        Ok(())
    }

    /// Deletes its Deployments, and goes on once none of their pods can act any more.
    pub(crate) async fn stop(&mut self, namespace: &str) -> Step {
        self.remove(|id| id.resource == "deployments").await?;
        let pods = Objects::of::<Pod>(&self.client)
            .list::<Pod>(namespace, "app.kubernetes.io/part-of=windrose")
            .await;
        match pods.context("listing pods")?.iter().find(|pod| !has_ended(pod)) {
            Some(pod) => Err(Halt::Waits(format!("the pod {namespace}/{} to end", pod.name_any()))),
            None => Ok(()),
        }
    }
}

/// The cluster that the pods run on and, if they are hosted, the one that they serve.
pub(crate) struct Sites {
    pub home: Site,
    pub remote: Option<Site>,
}

impl Sites {
    /// The hub, or the managed cluster.
    pub(crate) fn served(&mut self) -> &mut Site {
        self.remote.as_mut().unwrap_or(&mut self.home)
    }

    pub(crate) fn wanted(&self) -> BTreeSet<RelatedResource> {
        self.remote.iter().chain([&self.home]).flat_map(|target| target.wanted.iter().cloned()).collect()
    }

    /// Deletes what this pass has not asked for. The two may be one cluster, so each spares the other's.
    pub(crate) async fn prune(&mut self) -> Step {
        let desired = self.wanted();
        for target in self.remote.iter_mut().chain([&mut self.home]) {
            target.remove(|id| !desired.contains(id)).await?;
        }
        Ok(())
    }
}
