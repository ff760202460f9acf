//! What direct delivery asks of the operator. A replica set keeps the delivery that it began with.

use anyhow::Context;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::PartialObjectMeta;
use serde_json::json;
use windrose_api::PAGE_LABEL;
use windrose_api::operator::WorkDriver;
use windrose_controller::{Objects, plain};

use super::Pass;
use crate::installation::{Halt, Step};

/// On the ClusterManager: its last work driver other than `kube`.
const DRIVER_ANNOTATION: &str = "windrose.dev/direct-driver";
const DRIVER_KEPT: &str = "WorkDriverKept";

impl Pass<'_> {
    /// After a return to `kube`, the broker stays as it was for as long as it has anything to deliver.
    pub(super) async fn keep_driver(&mut self) -> Step {
        let last = self.record.annotation(DRIVER_ANNOTATION).map(str::to_owned);
        let driver = self.hub.work_driver();
        if driver != WorkDriver::Kube {
            if last.as_deref() != Some(driver.word()) {
                self.record.patch(json!({"annotations": {DRIVER_ANNOTATION: driver.word()}})).await?;
            }
        } else if let Some(last) = last {
            if !self.plans().await?.is_empty() {
                let kept = serde_json::from_value(last.as_str().into());
                self.hub.kept_driver = Some(kept.with_context(|| format!("reading {DRIVER_ANNOTATION}"))?);
                let message =
                    format!("The broker keeps the driver {last} for the replica sets that began under it");
                self.record.say(DRIVER_KEPT, true, "DirectReplicaSetsRemain", message);
                return Ok(());
            }
            self.record.patch(json!({"annotations": {DRIVER_ANNOTATION: null}})).await?;
        }
        self.record.unsay(DRIVER_KEPT);
        Ok(())
    }

    /// A plan outlasts its replica set, until every cluster has said that the work is deleted.
    pub(super) async fn await_removals(&mut self) -> Step {
        match &self.plans().await?[..] {
            [] => Ok(()),
            all @ [first, ..] => Err(Halt::Waits(format!(
                "clusters to delete the works of {} plan pages; to give up on one, \
                 delete the ConfigMap {}/{first}",
                all.len(),
                self.hub.namespace
            ))),
        }
    }

    async fn plans(&mut self) -> anyhow::Result<Vec<String>> {
        let config_maps = Objects::of::<ConfigMap>(&self.sites.served().client);
        let selector = format!("{PAGE_LABEL}=plan");
        let found = config_maps.list::<PartialObjectMeta>(self.hub.namespace, &selector).await.map_err(plain);
        Ok(found.context("listing plan pages")?.iter().map(ResourceExt::name_any).collect())
    }
}
