//! Writes a rendered add-on to an instance's works.

use anyhow::{Context, Result, bail};
use kube::ResourceExt;
use serde_json::json;
use tracing::{Instrument, Span};
use windrose_api::TRACE_ANNOTATION;
use windrose_api::cluster::ADDON_NAME_LABEL;
use windrose_api::work::ManifestWork;
use windrose_controller::{Key, Objects, WriteOutcome};
use windrose_telemetry::{TraceParent, record_failure};

use super::{InstanceReconciler, condition_message};
use crate::render::{HOOK_ANNOTATION, RenderedAddon, deploy_work_index};
use crate::view::AddonInstance;

/// The works that deploy the add-on, read from the API server.
pub(crate) async fn live_works(works: &Objects, key: &Key) -> kube::Result<Vec<ManifestWork>> {
    let mut all: Vec<ManifestWork> =
        works.list(&key.namespace, &format!("{ADDON_NAME_LABEL}={}", key.name)).await?;
    all.retain(|work| deploy_work_index(&key.name, &work.name_any()).is_some());
    Ok(all)
}

impl InstanceReconciler<'_> {
    /// If the API server rejects a write, the error is cached, and the next reconcile reports it in a condition.
    pub(super) async fn deliver(
        &self,
        key: &Key,
        instance: &AddonInstance,
        rendering: &RenderedAddon,
        trace: TraceParent,
    ) -> Result<()> {
        let span = trace.adopt(span_of(key));
        let outcome = self.write_works(key, instance, rendering).instrument(span.clone()).await;
        let mut cache = self.cache.lock();
        match &outcome {
            Ok(()) => drop(cache.attempts.work_errors.remove(key)),
            Err(error) => {
                // A cluster that fails is always in the trace.
                let span = if trace.is_sampled() { span } else { trace.sampled(true).adopt(span_of(key)) };
                record_failure(&span, condition_message(error));
                // Trouble in reaching the API server is not the cluster's failure.
                if error
                    .downcast_ref()
                    .is_none_or(|error| matches!(error, kube::Error::Api(status) if status.code < 429))
                {
                    cache.attempts.work_errors.insert(key.clone(), condition_message(error));
                }
            }
        }
        outcome
    }

    async fn write_works(
        &self,
        key: &Key,
        instance: &AddonInstance,
        rendering: &RenderedAddon,
    ) -> Result<()> {
        let is_first = self.cache.lock().works.of(key).is_empty();
        let existing = if is_first {
            Vec::new()
        } else {
            live_works(&self.works, key).await.context("listing the add-on's works")?
        };
        if existing.iter().any(|work| work.metadata.deletion_timestamp.is_some()) {
            // A work is being deleted. Its watch event enqueues the instance when it can be created again.
            return Ok(());
        }
        let wanted = rendering.works(key, &existing);
        for mut work in wanted.iter().cloned() {
            let name = Key::of(&work.metadata);
            let old = existing.iter().find(|old| old.metadata.name == work.metadata.name);
            let generation = work.metadata.generation.take().unwrap_or_default();
            let stamp = TraceParent::of(&Span::current())
                .map(|trace| (TRACE_ANNOTATION.to_owned(), trace.stamp(generation)));
            work.annotations_mut().extend(stamp);
            work.metadata.owner_references =
                serde_json::from_value(json!([instance.as_owner(&key.name)])).ok();
            let outcome = match old {
                None => self.write(key, self.works.create(&key.namespace, &work)).await,
                Some(old) => self.write(key, self.works.patch(&name, &update_patch(old, work))).await,
            };
            if outcome.with_context(|| format!("writing the work {}", name.name))? == WriteOutcome::Stale {
                return self.check_name_conflict(key, &name).await;
            }
        }
        for old in
            existing.iter().filter(|old| wanted.iter().all(|work| work.metadata.name != old.metadata.name))
        {
            let uid = old.uid().unwrap_or_default();
            self.delete(key, &self.works, &Key::of(&old.metadata), &uid)
                .await
                .context("deleting an empty work")?;
        }
        Ok(())
    }

    /// Call after a write conflict. The other writer's change enqueues the instance again, unless the work lacks the
    /// label that the watch selects on, which is an error.
    async fn check_name_conflict(&self, key: &Key, work: &Key) -> Result<()> {
        let live: Option<ManifestWork> =
            self.works.get(work).await.with_context(|| format!("reading the work {}", work.name))?;
        if live.is_some_and(|live| live.labels().get(ADDON_NAME_LABEL).map(String::as_str) != Some(&key.name))
        {
            bail!("the name {} is taken by a work that lacks the add-on's label", work.name);
        }
        Ok(())
    }
}

/// A JSON patch that applies only if the work is still the one that was read.
fn update_patch(old: &ManifestWork, new: ManifestWork) -> serde_json::Value {
    let mut annotations = old.annotations().clone();
    annotations.remove(HOOK_ANNOTATION);
    annotations.extend(new.metadata.annotations.into_iter().flatten());
    json!([
        {"op": "test", "path": "/metadata/resourceVersion", "value": old.metadata.resource_version},
        {"op": "add", "path": "/metadata/annotations", "value": annotations},
        {"op": "add", "path": "/metadata/ownerReferences", "value": new.metadata.owner_references},
        {"op": "add", "path": "/spec", "value": new.spec},
    ])
}

fn span_of(Key { namespace: cluster, name: addon }: &Key) -> Span {
    tracing::info_span!(
        "deliver",
        otel.name = format!("{cluster}: deliver add-on"),
        k8s.cluster.name = %cluster,
        windrose.name = %addon,
    )
}
