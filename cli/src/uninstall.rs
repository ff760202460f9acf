//! `windrose uninstall`.

mod listing;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, PartialObjectMeta, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use windrose_api::crds;
use windrose_api::object::Object;
use windrose_api::operator::{
    APPLIED, InstallationStatus, REMOVE_WORKLOADS_ANNOTATION, SKIP_REMOVE_CRDS_ANNOTATION,
};
use windrose_controller::{Key, Objects, REPLICA_LABEL, simplify_api_error};
use windrose_install::operator::{IMAGE, InstallKind};
use windrose_operator::inventory::InstallationInventory;
use windrose_operator::namespaces;

use crate::consent::ConsentOptions;
use crate::install::target::{self, InstallTarget};
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Uninstall {
    /// Which operator to remove, with all that it has installed
    #[arg(value_enum)]
    side: InstallKind,
    /// Keep the hub's CRDs, and so its clusters, its works and all that those have deployed
    #[arg(long)]
    skip_remove_crds: bool,
    #[command(flatten)]
    consent: ConsentOptions,
}

impl Uninstall {
    pub(crate) async fn run(self) -> Result<()> {
        let target = self.consent.connect().await?;
        let side = self.side;
        target.check_no_other_operator(side).await?;
        let installations = self.installations(&target).await?;
        let operator = target.get::<Deployment>(&side.operator_name(), &side.operator_name()).await?;
        ensure!(
            installations.is_empty() || operator.is_some(),
            "the Deployment {0}/{0} is missing, and only it can clean up; install it again first",
            side.operator_name()
        );
        let always_keeps = self.skip_remove_crds || target::keeps_crds(&json!(operator));
        let own = existing(&target, side.objects(IMAGE, None)).await?;
        let shared_crds = agent_crds().into_iter().filter(|_| side == InstallKind::Agent);
        let shared_crds = existing(&target, shared_crds.map(|crd| Object::of(&crd)).collect()).await?;
        if own.is_empty() && shared_crds.is_empty() {
            return output::line(format!("On {}, no {} is installed.", target.server, side.short_name()));
        }
        output::line(format!("On {}, this deletes:", target.server))?;
        let keeps_crds = |installation: &DynamicObject| {
            always_keeps
                || installation
                    .annotations()
                    .get(SKIP_REMOVE_CRDS_ANNOTATION)
                    .is_some_and(|value| value != "false")
        };
        let mut used = BTreeSet::new();
        for installation in &installations {
            used.extend(
                self.describe(&target, installation, keeps_crds(installation)).await?.local.namespaces,
            );
        }
        own.iter().try_for_each(|object| output::line(format!("  {object}")))?;
        for crd in &shared_crds {
            output::line(format!("  {crd}, if it is ours and unused"))?;
        }
        output::line("A namespace goes only if Windrose created it, and nothing else is in it.")?;
        if !self.consent.allows("Delete them?")? {
            return Ok(());
        }

        for installation in &installations {
            self.remove(&target, installation, keeps_crds(installation)).await?;
        }
        if side == InstallKind::Agent {
            remove_unused_crds(&target).await?;
        }
        remove_operator(&target, side, &own).await?;
        used.insert(side.operator_name());
        target.wait(async || terminating(&target, &used).await).await?;
        for (name, reason) in
            namespaces::preview_kept(&target.client, used.iter().map(String::as_str)).await?
        {
            output::line(format!("The namespace {name} stays: {reason}."))?;
        }
        output::line(format!("The {} is uninstalled.", side.short_name()))
    }

    async fn installations(&self, target: &InstallTarget) -> Result<Vec<DynamicObject>> {
        let crd = self.side.crd();
        match target.get::<CustomResourceDefinition>("", &crd.name_any()).await? {
            Some(_) => Objects::of_resource(&target.client, resource(&crd))
                .list("", "")
                .await
                .map_err(simplify_api_error),
            None => Ok(Vec::new()),
        }
    }

    async fn describe(
        &self,
        target: &InstallTarget,
        installation: &DynamicObject,
        keeps_crds: bool,
    ) -> Result<InstallationInventory> {
        let name = installation.name_any();
        let inventory = match self.side {
            InstallKind::Hub => InstallationInventory::of_hub(&target.client, &name, keeps_crds).await?,
            InstallKind::Agent => InstallationInventory::of_agent(&target.client, &name).await?,
        };
        output::line(format!("  {} {name}, and what it has installed:", self.side.crd().spec.names.kind))?;
        listing::print(&inventory)?;
        output::line(match self.side {
            InstallKind::Agent => "  What works have deployed stays.",
            InstallKind::Hub if keeps_crds => "  The hub's CRDs stay, and so do its clusters and works.",
            InstallKind::Hub => {
                "  WARNING: every cluster then deletes what its works have deployed. --skip-remove-crds keeps it."
            }
        })?;
        Ok(inventory)
    }

    /// Deletes a ClusterManager or a Klusterlet, and waits until it is gone. The operator must still run, since it does
    /// the cleanup.
    async fn remove(
        &self,
        target: &InstallTarget,
        installation: &DynamicObject,
        keeps_crds: bool,
    ) -> Result<()> {
        let resource = resource(&self.side.crd());
        let name = installation.name_any();
        let api = Api::<DynamicObject>::all_with(target.client.clone(), &resource);
        if self.side == InstallKind::Hub {
            // The annotation binds the operator to what was printed, even if its flags change.
            let choice = if keeps_crds { SKIP_REMOVE_CRDS_ANNOTATION } else { REMOVE_WORKLOADS_ANNOTATION };
            let patch = Patch::Merge(json!({"metadata": {"annotations": {choice: "true"}}}));
            api.patch(&name, &PatchParams::default(), &patch).await.map_err(simplify_api_error)?;
        }
        let objects = Objects::of_resource(&target.client, resource.clone());
        let key = Key::of(&installation.metadata);
        objects
            .delete(&key, &installation.uid().unwrap_or_default(), None)
            .await
            .map_err(simplify_api_error)?;
        target
            .wait(async || {
                Ok(api.get_opt(&name).await.map_err(simplify_api_error)?.map(|live| {
                    let applied = status(&live)
                        .conditions
                        .current(APPLIED, live.metadata.generation.unwrap_or_default())
                        .cloned();
                    applied.map_or_else(
                        || format!("Waiting for the operator to remove {name}"),
                        |condition| condition.message,
                    )
                }))
            })
            .await
    }
}

/// Those of the objects that the cluster has.
async fn existing(target: &InstallTarget, objects: Vec<Object>) -> Result<Vec<Object>> {
    let mut found = Vec::new();
    for object in objects {
        let key = Key::new(object.namespace(), object.name());
        let live = Objects::of_resource(&target.client, object.resource.clone())
            .get::<PartialObjectMeta>(&key)
            .await;
        if live.map_err(simplify_api_error).with_context(|| format!("reading the {object}"))?.is_some() {
            found.push(object);
        }
    }
    Ok(found)
}

fn status(installation: &DynamicObject) -> InstallationStatus {
    serde_json::from_value(installation.data["status"].clone()).unwrap_or_default()
}

fn resource(crd: &CustomResourceDefinition) -> ApiResource {
    let version = crd.spec.versions.first().map(|version| version.name.as_str()).unwrap_or_default();
    let kind = GroupVersionKind::gvk(&crd.spec.group, version, &crd.spec.names.kind);
    ApiResource::from_gvk_with_plural(&kind, &crd.spec.names.plural)
}

async fn count(target: &InstallTarget, crd: &CustomResourceDefinition) -> Result<usize> {
    let all = Objects::of_resource(&target.client, resource(crd)).list::<PartialObjectMeta>("", "").await;
    Ok(all.map_err(simplify_api_error).with_context(|| format!("counting {}", crd.spec.names.plural))?.len())
}

/// ClusterProperty is a Kubernetes SIG's, and others may rely on it.
fn agent_crds() -> Vec<CustomResourceDefinition> {
    crds::agent().into_iter().filter(|crd| crd.spec.group.ends_with("open-cluster-management.io")).collect()
}

/// AppliedManifestWorks own what the agent has applied, so a CRD is deleted only if it has no objects.
async fn remove_unused_crds(target: &InstallTarget) -> Result<()> {
    for crd in &agent_crds() {
        let live = target.get::<CustomResourceDefinition>("", &crd.name_any()).await?;
        let Some(live) = live.filter(windrose_operator::is_abandoned) else { continue };
        match count(target, &live).await? {
            0 => delete(target, &Object::of(crd)).await?,
            count => {
                output::line(format!("The CRD {} stays, with its {count} objects.", crd.name_any()))?;
            }
        }
    }
    Ok(())
}

async fn remove_operator(target: &InstallTarget, side: InstallKind, own: &[Object]) -> Result<()> {
    for object in own.iter().rev().filter(|object| object.resource.kind != "Namespace") {
        delete(target, object).await?;
    }
    // The operator's pod has lost the permission to delete its own Lease.
    let name = side.operator_name();
    let leases = Objects::of::<Lease>(&target.client);
    for lease in leases.list::<Lease>(&name, REPLICA_LABEL).await.map_err(simplify_api_error)? {
        delete(target, &Object::of(&lease)).await?;
    }
    namespaces::remove(&target.client, [name.as_str()]).await.map(drop)
}

pub(crate) async fn delete(target: &InstallTarget, object: &Object) -> Result<()> {
    let objects = Objects::of_resource(&target.client, object.resource.clone());
    let key = Key::new(object.namespace(), object.name());
    let deleting = async {
        let Some(live) = objects.get::<PartialObjectMeta>(&key).await? else { return Ok(false) };
        objects.delete(&key, &live.metadata.uid.unwrap_or_default(), None).await
    };
    deleting.await.map(drop).map_err(simplify_api_error).with_context(|| format!("deleting the {object}"))
}

async fn terminating(target: &InstallTarget, names: &BTreeSet<String>) -> Result<Option<String>> {
    let all = Objects::of::<Namespace>(&target.client)
        .list::<Namespace>("", "")
        .await
        .map_err(simplify_api_error)?;
    let mut deleting_names = all
        .iter()
        .filter(|namespace| namespace.metadata.deletion_timestamp.is_some())
        .map(ResourceExt::name_any);
    Ok(deleting_names
        .find(|name| names.contains(name))
        .map(|name| format!("Waiting for the namespace {name} to go")))
}
