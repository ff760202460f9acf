//! The operator's part in direct delivery. A replica set keeps the work driver that it started with.

use anyhow::Context;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::PartialObjectMeta;
use serde_json::json;
use windrose_api::SHARD_LABEL;
use windrose_api::work::WorkDriver;
use windrose_controller::{Objects, simplify_api_error};

use super::HubReconciler;
use crate::installation::{StageError, StageResult};

/// On the ClusterManager: its last work driver other than `kube`.
const DRIVER_ANNOTATION: &str = "windrose.dev/direct-driver";
const DRIVER_KEPT: &str = "WorkDriverKept";

impl HubReconciler<'_> {
    /// After the spec returns to `kube`, the broker keeps its previous driver while any plan shard exists.
    pub(super) async fn keep_previous_driver(&mut self) -> StageResult {
        let last = self.installation.annotation(DRIVER_ANNOTATION).map(str::to_owned);
        let driver = self.hub.work_driver();
        if driver != WorkDriver::Kube {
            if last.as_deref() != Some(driver.name()) {
                self.installation
                    .patch_metadata(json!({"annotations": {DRIVER_ANNOTATION: driver.name()}}))
                    .await?;
            }
        } else if let Some(last) = last {
            if !self.list_plan_shards().await?.is_empty() {
                let kept = serde_json::from_value(last.as_str().into());
                self.hub.kept_driver = Some(kept.with_context(|| format!("reading {DRIVER_ANNOTATION}"))?);
                let message =
                    format!("The broker keeps the driver {last} for the replica sets that began under it");
                self.installation.set_condition(DRIVER_KEPT, true, "DirectReplicaSetsRemain", message);
                return Ok(());
            }
            self.installation.patch_metadata(json!({"annotations": {DRIVER_ANNOTATION: null}})).await?;
        }
        self.installation.remove_condition(DRIVER_KEPT);
        Ok(())
    }

    /// A plan shard outlasts its replica set, until every cluster in it has reported that the work is deleted.
    pub(super) async fn wait_for_plan_shards(&mut self) -> StageResult {
        match &self.list_plan_shards().await?[..] {
            [] => Ok(()),
            all @ [first, ..] => Err(StageError::Waiting(format!(
                "clusters to delete the works of {} plan shards; to give up on one, \
                 delete the ConfigMap {}/{first}",
                all.len(),
                self.hub.namespace
            ))),
        }
    }

    async fn list_plan_shards(&mut self) -> anyhow::Result<Vec<String>> {
        let config_maps = Objects::of::<ConfigMap>(&self.targets.served().client);
        let selector = format!("{SHARD_LABEL}=plan");
        let found = config_maps
            .list::<PartialObjectMeta>(self.hub.namespace, &selector)
            .await
            .map_err(simplify_api_error);
        Ok(found.context("listing plan shards")?.iter().map(ResourceExt::name_any).collect())
    }
}
