//! Removes a hub: its resources while the services can still finalize them, and then the services.

use anyhow::Context;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::{PartialObjectMeta, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use windrose_api::cluster::{BOOTSTRAP_ACCOUNT, CLUSTER_NAME_LABEL};
use windrose_api::operator::{REMOVE_WORKLOADS_ANNOTATION, SKIP_REMOVE_CRDS_ANNOTATION};
use windrose_controller::{Key, Objects, plain};
use windrose_install::operator::Side;

use super::{FINALIZER, Pass};
use crate::crds::{self, Crds};
use crate::owner::{HOME_LABEL, owner_label};
use crate::installation::{Halt, Stage, Step};
use crate::untyped::{self};
use crate::{leftovers, namespaces};

const RESOURCES: Stage = Stage("remove-resources", "CleanupFailed");
const RUNTIME: Stage = Stage("remove-runtime", "CleanupFailed");

/// What makes objects goes before what it makes. Finalizing one kind takes the next, so no CRD goes yet.
const EMPTIED_FIRST: [&str; 4] =
    ["ManifestWorkReplicaSet", "ClusterManagementAddOn", "ManagedClusterAddOn", "ManifestWork"];

impl Pass<'_> {
    pub(super) async fn clean_up(&mut self) -> Step {
        self.record.stage = RESOURCES;
        // The first of a hub's objects to come and the last to go are those beside the operator.
        if !self.sites.home.is_empty() || !self.hub.is_hosted() {
            self.connect().await?;
            let owns_hub = self.remove_resources().await?;

            self.record.stage = RUNTIME;
            self.sites.served().remove(|id| id.group == "admissionregistration.k8s.io").await?;
            if owns_hub {
                self.sites.home.stop(self.hub.namespace).await?;
                // From here on, no agent can ask to join again.
                self.sites.served().remove(|id| id.resource == "clusterrolebindings").await?;
                let hub = self.sites.served().client.clone();
                // Clusters that stay need all of it, be they kept or another hub's that we never took over.
                if !self.keeps_crds() && leftovers::clusters_crd(&hub).await?.is_none() {
                    leftovers::remove(&hub, &leftovers::of_hub()).await?;
                    leftovers::remove(&hub, &leftovers::of_services(&hub, self.hub.namespace).await?).await?;
                    forget_clusters(&hub).await?;
                }
            }
            // Another ClusterManager may begin as soon as the claim has gone.
            self.sites
                .served()
                .remove(|id| id.resource != "clusterroles" || id.name != BOOTSTRAP_ACCOUNT)
                .await?;
            self.sites.served().remove(|_| true).await?;
            self.sites.home.remove(|_| true).await?;
        }
        self.record.release(&[FINALIZER]).await
    }

    fn keeps_crds(&self) -> bool {
        self.operator.options.skip_remove_crds
            || self.record.annotation(SKIP_REMOVE_CRDS_ANNOTATION).is_some_and(|value| value != "false")
    }

    /// Touches only the CRDs that carry this ClusterManager's label. Returns whether the hub is its own.
    async fn remove_resources(&mut self) -> Step<bool> {
        let keeps_crds = self.keeps_crds();
        let target = self.sites.served();
        let is_own = target.all::<ClusterRole>().next().is_some();
        let mut definitions = windrose_api::crds::hub();
        let mut crds = Crds::read(&target.client, &definitions).await?;
        crds.live.retain(|_, crd| target.owner.owns(crd));

        if keeps_crds {
            // What stays must not depend on a webhook that does not.
            definitions
                .retain(|crd| crd.metadata.name.as_ref().is_some_and(|name| crds.live.contains_key(name)));
            let labels = target.owner.labels.clone();
            crds.install(target, &definitions, &labels).await?;
            crds.disown(&[owner_label(Side::Hub), HOME_LABEL]).await?;
            return Ok(is_own);
        }
        let is_of = |crd: &Value, kind: &str| crd["spec"]["names"]["kind"] == kind;
        if self.record.annotation(REMOVE_WORKLOADS_ANNOTATION) != Some("true") {
            let deploys = |crd: &&Value| is_of(crd, "ManifestWork") || is_of(crd, "ManifestWorkReplicaSet");
            for crd in crds.live.values().filter(deploys).filter(|crd| !untyped::is_terminating(crd)) {
                require_none(&target.client, crd).await?;
            }
        }
        for kind in EMPTIED_FIRST {
            for crd in crds.live.values().filter(|crd| is_of(crd, kind) && !untyped::is_terminating(crd)) {
                empty(&target.client, crd).await?;
            }
        }
        if !crds.live.is_empty() {
            self.await_removals().await?;
        }
        // While its CRD is being deleted, no agent can register its cluster again.
        crds.remove(|crd| is_of(crd, "ManagedCluster")).await?;
        crds.remove(|_| true).await.map(|()| is_own)
    }
}

/// A ClusterManager can be deleted by accident, and that alone must not empty a fleet.
async fn require_none(hub: &Client, crd: &Value) -> Step {
    let resource = crds::resource(crd);
    let all = Objects::of_resource(hub, resource.clone()).list::<PartialObjectMeta>("", "").await;
    match all.map_err(plain).with_context(|| format!("listing {}", resource.plural))?.len() {
        0 => Ok(()),
        count => Err(Halt::Waits(format!(
            "consent to delete {count} {} and what they have deployed: annotate the ClusterManager with \
             {REMOVE_WORKLOADS_ANNOTATION}=true, or with {SKIP_REMOVE_CRDS_ANNOTATION}=true to keep them",
            resource.plural
        ))),
    }
}

/// Deletes every object of a kind, and goes on once they are gone.
async fn empty(hub: &Client, crd: &Value) -> Step {
    let resource = crds::resource(crd);
    let objects = Objects::of_resource(hub, resource.clone());
    let list = async || {
        let all = objects.list::<PartialObjectMeta>("", "").await;
        all.map_err(plain).with_context(|| format!("listing {}", resource.plural))
    };
    for object in list().await? {
        untyped::delete(hub, &resource, &json!({"metadata": object.metadata})).await?;
    }
    match &list().await?[..] {
        [] => Ok(()),
        all @ [first, ..] => {
            let count = all.len();
            let key = Key::of(&first.metadata);
            let finalizers = first.metadata.finalizers.clone().unwrap_or_default().join(", ");
            Err(Halt::Waits(format!("{count} {} to go; {key} is held by {finalizers}", resource.plural)))
        }
    }
}

/// A cluster's namespace outlasts the cluster. Without a hub it is an ordinary one, if it must stay.
async fn forget_clusters(hub: &Client) -> anyhow::Result<()> {
    let (names, objects) = leftovers::of_clusters(hub).await?;
    leftovers::remove(hub, &objects).await?;
    let unlabel = Patch::Merge(json!({"metadata": {"labels": {CLUSTER_NAME_LABEL: null}}}));
    for name in namespaces::remove(hub, names.iter().map(String::as_str)).await?.keys() {
        let patched =
            Api::<Namespace>::all(hub.clone()).patch_metadata(name, &PatchParams::default(), &unlabel).await;
        patched
            .map_err(plain)
            .with_context(|| format!("taking the cluster's label off the namespace {name}"))?;
    }
    Ok(())
}
