//! The garbage collector deletes an instance's works with the instance. This module orphans the works where nobody has
//! asked for the add-on to be removed, and has a recreated instance adopt them.

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::CustomResourceExt;
use kube::api::ObjectMeta;
use kube::core::PartialObjectMeta;
use serde_json::{Value, json};
use windrose_api::addon::ClusterManagementAddOn;
use windrose_api::cluster::{ADDON_NAME_LABEL, ManagedCluster};
use windrose_controller::{Key, Objects, Preconditions, WriteOutcome};

use super::{InstanceReconciler, live_works};
use crate::view::{AddonInstance, LabelledCluster};

/// How long after a CRD is recreated the garbage collector may still delete the dependents of its old objects.
const GARBAGE_COLLECTION_DELAY: SignedDuration = SignedDuration::from_mins(5);

impl InstanceReconciler<'_> {
    /// Whether the instance is being deleted only because a CRD, its namespace or its cluster is.
    pub(super) async fn is_deleted_indirectly(&self, key: &Key, instance: &AddonInstance) -> Result<bool> {
        let addons = Objects::of::<ClusterManagementAddOn>(self.client);
        let clusters = Objects::of::<ManagedCluster>(self.client);
        let cluster = Key::new("", key.namespace.clone());
        let (with_instances, with_addons, cluster) = tokio::try_join!(
            self.instances.are_deleted_in_bulk(&key.namespace),
            addons.are_deleted_in_bulk(&key.namespace),
            clusters.get::<LabelledCluster>(&cluster),
        )
        .context("finding out why the ManagedClusterAddOn is being deleted")?;
        let with_cluster =
            cluster.is_some_and(|live| live.cluster.terminating && !live.cluster.removes_workloads);
        Ok(with_instances
            || with_addons
            || with_cluster
            || self.lost_its_owner_with_the_crd(key, instance).await?)
    }

    /// Whether the instance's add-on was deleted with its CRD. The garbage collector may reach the instance only after
    /// that CRD has been recreated.
    async fn lost_its_owner_with_the_crd(&self, key: &Key, instance: &AddonInstance) -> Result<bool> {
        let Some(owner) = &instance.owner else { return Ok(false) };
        let crds = Objects::of::<CustomResourceDefinition>(self.client);
        let crd = Key::new("", ClusterManagementAddOn::crd_name());
        let (crd, live) = tokio::try_join!(crds.get(&crd), self.instances.get(key))
            .context("reading the creation times of the ManagedClusterAddOn and its owner's CRD")?;
        let created = |object: Option<PartialObjectMeta>| Some(object?.metadata.creation_timestamp?.0);
        let is_crd_new = created(crd).zip(created(live)).is_some_and(|(crd, instance)| {
            crd > instance && Timestamp::now().duration_since(crd) < GARBAGE_COLLECTION_DELAY
        });
        Ok(is_crd_new && !self.can_own(key, Some(owner)).await?)
    }

    pub(super) async fn orphan_works(&self, key: &Key, instance: &AddonInstance) -> Result<()> {
        let selector = format!("{ADDON_NAME_LABEL}={}", key.name);
        let works = self.works.list_metadata(&key.namespace, &selector).await;
        for work in self.works.empty_if_unserved(works).await.context("listing the add-on's works")? {
            if work.owner_references.iter().flatten().any(|owner| *owner.uid == *instance.uid) {
                self.set_owner(key, &work, None).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn adopt_works(&self, key: &Key, instance: &AddonInstance) -> Result<()> {
        for work in live_works(&self.works, key).await.context("listing the add-on's works")? {
            if work.metadata.owner_references.iter().flatten().all(|owner| *owner.uid != *instance.uid) {
                self.set_owner(key, &work.metadata, Some(instance.as_owner(&key.name))).await?;
            }
        }
        Ok(())
    }

    async fn set_owner(&self, key: &Key, work: &ObjectMeta, instance: Option<Value>) -> Result<()> {
        let is_other = |owner: &&OwnerReference| owner.kind != "ManagedClusterAddOn";
        let others = work.owner_references.iter().flatten().filter(is_other).map(|owner| json!(owner));
        let patch = json!({"metadata": {"ownerReferences": others.chain(instance).collect::<Value>()}});
        let name = Key::of(work);
        let outcome = self.write(key, self.works.merge(&name, Preconditions::of(work), patch)).await;
        let outcome = outcome.with_context(|| format!("changing the owner of the work {name}"))?;
        ensure!(outcome != WriteOutcome::Stale, "the work {name} has changed meanwhile");
        Ok(())
    }
}
