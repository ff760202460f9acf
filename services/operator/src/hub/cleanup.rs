//! Removes a hub: first its custom resources, while the services can still finalize them, and then the services.

use anyhow::Context;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::{PartialObjectMeta, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use windrose_api::cluster::{BOOTSTRAP_ACCOUNT, CLUSTER_NAME_LABEL};
use windrose_api::operator::{REMOVE_WORKLOADS_ANNOTATION, SKIP_REMOVE_CRDS_ANNOTATION};
use windrose_controller::{Key, Objects, simplify_api_error};
use windrose_install::operator::InstallKind;

use super::{FINALIZER, HubReconciler};
use crate::crds::{self, LiveCrds};
use crate::installation::{ReconcileStage, StageError, StageResult};
use crate::owner::{OPERATOR_CLUSTER_LABEL, owner_label};
use crate::untyped::{self};
use crate::{leftovers, namespaces};

const RESOURCES: ReconcileStage = ReconcileStage("remove-resources", "CleanupFailed");
const RUNTIME: ReconcileStage = ReconcileStage("remove-runtime", "CleanupFailed");

/// Each kind goes before the kinds that are created from it. Finalizing one kind needs the next, so no CRD is deleted
/// until all of these are empty.
const EMPTIED_FIRST: [&str; 4] =
    ["ManifestWorkReplicaSet", "ClusterManagementAddOn", "ManagedClusterAddOn", "ManifestWork"];

impl HubReconciler<'_> {
    pub(super) async fn clean_up(&mut self) -> StageResult {
        self.installation.stage = RESOURCES;
        // The local objects are created first and deleted last, so a hosted hub without any has nothing to clean up.
        if !self.targets.local.is_empty() || !self.hub.is_hosted() {
            self.connect().await?;
            let owns_hub = self.remove_resources().await?;

            self.installation.stage = RUNTIME;
            self.targets.served().remove(|id| id.group == "admissionregistration.k8s.io").await?;
            if owns_hub {
                self.targets.local.stop_pods(self.hub.namespace).await?;
                // From here on, no agent can ask to join again.
                self.targets.served().remove(|id| id.resource == "clusterrolebindings").await?;
                let hub = self.targets.served().client.clone();
                // Remaining ManagedClusters need these objects, whether they are kept on purpose or belong to a hub
                // that was never taken over.
                if !self.keeps_crds() && leftovers::managed_cluster_crd(&hub).await?.is_none() {
                    leftovers::remove(&hub, &leftovers::of_hub()).await?;
                    leftovers::remove(&hub, &leftovers::of_services(&hub, self.hub.namespace).await?).await?;
                    remove_cluster_leftovers(&hub).await?;
                }
            }
            // The claim goes last, since another ClusterManager may start as soon as it is gone.
            self.targets
                .served()
                .remove(|id| id.resource != "clusterroles" || id.name != BOOTSTRAP_ACCOUNT)
                .await?;
            self.targets.served().remove(|_| true).await?;
            self.targets.local.remove(|_| true).await?;
        }
        self.installation.remove_finalizers(&[FINALIZER]).await
    }

    fn keeps_crds(&self) -> bool {
        self.operator.options.skip_remove_crds
            || self.installation.annotation(SKIP_REMOVE_CRDS_ANNOTATION).is_some_and(|value| value != "false")
    }

    /// Touches only the CRDs that carry this ClusterManager's label. Returns whether the ClusterManager owns the hub.
    async fn remove_resources(&mut self) -> StageResult<bool> {
        let keeps_crds = self.keeps_crds();
        let target = self.targets.served();
        let is_own = target.objects_of::<ClusterRole>().next().is_some();
        let mut definitions = windrose_api::crds::hub();
        let mut crds = LiveCrds::read(&target.client, &definitions).await?;
        crds.live.retain(|_, crd| target.owner.owns(crd));

        if keeps_crds {
            // The CRDs that stay must not depend on the conversion webhook, which is being removed.
            definitions
                .retain(|crd| crd.metadata.name.as_ref().is_some_and(|name| crds.live.contains_key(name)));
            let labels = target.owner.labels.clone();
            crds.install(target, &definitions, &labels).await?;
            crds.disown(&[owner_label(InstallKind::Hub), OPERATOR_CLUSTER_LABEL]).await?;
            return Ok(is_own);
        }
        let is_of = |crd: &Value, kind: &str| crd["spec"]["names"]["kind"] == kind;
        if self.installation.annotation(REMOVE_WORKLOADS_ANNOTATION) != Some("true") {
            let deploys = |crd: &&Value| is_of(crd, "ManifestWork") || is_of(crd, "ManifestWorkReplicaSet");
            for crd in crds.live.values().filter(deploys).filter(|crd| !untyped::is_terminating(crd)) {
                require_no_objects(&target.client, crd).await?;
            }
        }
        for kind in EMPTIED_FIRST {
            for crd in crds.live.values().filter(|crd| is_of(crd, kind) && !untyped::is_terminating(crd)) {
                delete_all(&target.client, crd).await?;
            }
        }
        if !crds.live.is_empty() {
            self.wait_for_plan_shards().await?;
        }
        // While its CRD is being deleted, no agent can register its cluster again.
        crds.remove(|crd| is_of(crd, "ManagedCluster")).await?;
        crds.remove(|_| true).await.map(|()| is_own)
    }
}

/// A ClusterManager can be deleted by accident, and that alone must not empty a fleet.
async fn require_no_objects(hub: &Client, crd: &Value) -> StageResult {
    let resource = crds::storage_resource(crd);
    let all = Objects::of_resource(hub, resource.clone()).list::<PartialObjectMeta>("", "").await;
    match all.map_err(simplify_api_error).with_context(|| format!("listing {}", resource.plural))?.len() {
        0 => Ok(()),
        count => Err(StageError::Waiting(format!(
            "consent to delete {count} {} and what they have deployed: annotate the ClusterManager with \
             {REMOVE_WORKLOADS_ANNOTATION}=true, or with {SKIP_REMOVE_CRDS_ANNOTATION}=true to keep them",
            resource.plural
        ))),
    }
}

/// Deletes every object of a CRD. The stage waits until they are gone.
async fn delete_all(hub: &Client, crd: &Value) -> StageResult {
    let resource = crds::storage_resource(crd);
    let objects = Objects::of_resource(hub, resource.clone());
    let list = async || {
        let all = objects.list::<PartialObjectMeta>("", "").await;
        all.map_err(simplify_api_error).with_context(|| format!("listing {}", resource.plural))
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
            Err(StageError::Waiting(format!(
                "{count} {} to go; {key} has the finalizers {finalizers}",
                resource.plural
            )))
        }
    }
}

/// Deletes the namespaces, Leases and CSRs that outlast the ManagedClusters. A namespace that must stay loses its
/// cluster label.
async fn remove_cluster_leftovers(hub: &Client) -> anyhow::Result<()> {
    let (names, objects) = leftovers::of_clusters(hub).await?;
    leftovers::remove(hub, &objects).await?;
    let unlabel = Patch::Merge(json!({"metadata": {"labels": {CLUSTER_NAME_LABEL: null}}}));
    for name in namespaces::remove(hub, names.iter().map(String::as_str)).await?.keys() {
        let patched =
            Api::<Namespace>::all(hub.clone()).patch_metadata(name, &PatchParams::default(), &unlabel).await;
        patched
            .map_err(simplify_api_error)
            .with_context(|| format!("removing the cluster label from the namespace {name}"))?;
    }
    Ok(())
}
