//! Reads what a replica set's clusters run, to decide whether a commit needs confirmation.

use anyhow::Context;
use serde_json::Value;
use windrose_app_files::AppObject;
use windrose_controller::Key;
use windrose_hub_cache::{BundleStoreError, CachedReplicaSet};
use windrose_rollout::history;

use super::{PollError, SourceController};
use crate::decide::{drops_any, reason_to_confirm};

impl SourceController {
    /// Why the `new` objects need confirmation, if they do.
    ///
    /// Clusters may still run the last good revision, as during a pause, so small losses add up against that too.
    pub(super) async fn reason_to_confirm(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
        new: &[AppObject],
    ) -> Result<Option<String>, PollError> {
        let lost = || {
            Ok(Some(
                "what the app has now is lost from the hub, so what this drops cannot be listed".to_owned(),
            ))
        };
        if let Some(revision) = &replica_set.content {
            let Some(current) = self.objects_of(key, revision.template.get()).await? else { return lost() };
            let reason = reason_to_confirm(&current, new);
            // What the template has lost already was checked when it did.
            if reason.is_some() || !drops_any(&current, new) {
                return Ok(reason);
            }
        }
        let Some(entry) = history::last_good(&replica_set.status) else { return Ok(None) };
        let good = match self.archive.load((key, &replica_set.uid), entry).await {
            // Only fanout may look for a revision where version 0.1.0 has stored it.
            Err(kube::Error::Api(refusal)) if refusal.is_forbidden() => None,
            loaded => loaded.context("reading the last good revision")?,
        };
        let Some(good) = good else { return lost() };
        self.objects_of(key, good.template.get())
            .await?
            .map_or_else(lost, |good| Ok(reason_to_confirm(&good, new)))
    }

    /// `None` if the template names a bundle that is lost.
    async fn objects_of(&self, key: &Key, template: &str) -> Result<Option<Vec<AppObject>>, PollError> {
        let template: Value = template.parse().context("reading a template")?;
        match self.bundles.outlined(&key.namespace, template).await {
            Ok(template) => {
                let manifests = template["workload"]["manifests"].as_array().into_iter().flatten();
                Ok(Some(manifests.cloned().map(AppObject::new).collect()))
            }
            Err(BundleStoreError::Unusable(..)) => Ok(None),
            Err(error) => Err(PollError::Hub(error.into())),
        }
    }
}
