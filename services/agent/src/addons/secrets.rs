//! Labels the Secrets that hold add-ons' credentials, and deletes those that no add-on needs any more.
//!
//! The label is the only state, so an add-on that was deleted while the agent was down is cleaned up too. An add-on
//! that the hub has merely lost, as in a restore, still runs, and keeps its Secrets.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::core::PartialObjectMeta;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;
use windrose_api::hash;
use windrose_api::work::AppliedManifestWork;
use windrose_controller::{Backoff, ErrorExt, Key, Objects};

use super::{AddonController, RETRY};

/// The label's value distinguishes this agent's Secrets from those of agents for other hubs or clusters.
const LABEL: &str = "windrose.dev/addon-credentials";

/// The backoff between checks of whether an add-on that the hub lacks still runs.
const RECHECK: Backoff = Backoff { first: Duration::from_millis(250), limit: Duration::from_secs(5 * 60) };

/// The Secrets that the hub's ManagedClusterAddOns need.
#[derive(Clone, Default, PartialEq)]
pub(super) struct DesiredSecrets {
    /// Pairs of whether the Secret is on the hosting cluster, and its key.
    pub secrets: BTreeSet<(bool, Key)>,
    /// The add-ons whose status says which credentials they need.
    pub addons: BTreeSet<String>,
}

impl AddonController<'_> {
    /// Hosted Secrets get a different value, because the hosting cluster may be the managed cluster.
    fn label_value(&self, is_hosted: bool) -> String {
        hash::of_json(json!([self.member.hub.server(), self.member.identity.cluster, is_hosted]))
    }

    /// Adds the label, and creates an empty Secret if there is none.
    pub(super) async fn label_secret(&self, is_hosted: bool, key: &Key) -> Result<()> {
        let secrets = Objects::of::<Secret>(self.client_for(is_hosted));
        let label_value = self.label_value(is_hosted);
        let live: Option<PartialObjectMeta> =
            secrets.get(key).await.with_context(|| format!("reading the Secret {key}"))?;
        if live.is_none_or(|secret| secret.labels().get(LABEL) != Some(&label_value)) {
            let marked = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": key.name, "labels": {LABEL: label_value}}});
            secrets
                .apply(key, "windrose-agent-addons", &marked)
                .await
                .with_context(|| format!("writing the Secret {key}"))?;
        }
        Ok(())
    }

    /// Runs for as long as it is polled.
    pub(super) async fn collect_garbage(&self, mut desired: watch::Receiver<Option<DesiredSecrets>>) {
        let mut failures = 0;
        let mut rechecks = 0;
        loop {
            desired.mark_unchanged();
            let on_cluster = self.delete_unused_secrets(false, &desired).await;
            let on_host = self.delete_unused_secrets(true, &desired).await;
            match on_cluster.and_then(|is_done| Ok(on_host? && is_done)) {
                Ok(is_done) => {
                    failures = 0;
                    rechecks += 1;
                    tokio::select! {
                        changed = desired.changed() => match changed {
                            Ok(()) => rechecks = 0,
                            Err(_) => return,
                        },
                        () = sleep(RECHECK.after(rechecks)), if !is_done => {}
                    }
                }
                Err(error) => {
                    failures += 1;
                    tracing::warn!("cannot remove the credentials of former add-ons: {}", error.one_line());
                    sleep(RETRY.after(failures)).await;
                }
            }
        }
    }

    /// Returns false if it kept an unwanted Secret because the add-on still runs.
    async fn delete_unused_secrets(
        &self,
        is_hosted: bool,
        desired: &watch::Receiver<Option<DesiredSecrets>>,
    ) -> Result<bool> {
        if desired.borrow().is_none() {
            return Ok(true);
        }
        let secrets = Objects::of::<Secret>(self.client_for(is_hosted));
        let marked: Vec<PartialObjectMeta> =
            match secrets.list("", &format!("{LABEL}={}", self.label_value(is_hosted))).await {
                // An agent that has no hosted add-on needs no permissions on the hosting cluster.
                Err(kube::Error::Api(status)) if is_hosted && status.code == 403 => return Ok(true),
                listed => listed?,
            };
        let is_unwanted = |key: &Key| {
            desired
                .borrow()
                .as_ref()
                .is_some_and(|desired| !desired.secrets.contains(&(is_hosted, key.clone())))
        };
        if !marked.iter().any(|secret| is_unwanted(&Key::of(&secret.metadata))) {
            return Ok(true);
        }
        let mut lost = self.running_addons().await?;
        lost.retain(|addon| desired.borrow().as_ref().is_none_or(|desired| !desired.addons.contains(addon)));
        let mut is_done = true;
        for secret in marked {
            let key = Key::of(&secret.metadata);
            if is_unwanted(&key) && lost.iter().any(|addon| key.name.starts_with(&format!("{addon}-"))) {
                is_done = false;
            } else if is_unwanted(&key) {
                secrets.delete(&key, &secret.uid().unwrap_or_default(), None).await?;
            }
        }
        Ok(is_done)
    }

    /// The add-ons that have an AppliedManifestWork on the cluster, named `<hub hash>-addon-<name>-deploy-<n>`.
    async fn running_addons(&self) -> Result<Vec<String>> {
        let applied_works = Objects::of::<AppliedManifestWork>(self.cluster);
        let all = applied_works.empty_if_unserved(applied_works.list_metadata("", "").await).await?;
        let addon_of = |name: &str| Some(name.split_once("-addon-")?.1.rsplit_once("-deploy")?.0.to_owned());
        Ok(all.iter().filter_map(|metadata| addon_of(metadata.name.as_deref()?)).collect())
    }
}
