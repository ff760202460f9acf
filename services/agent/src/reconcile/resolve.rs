//! Resolves each manifest to an object on the cluster, through API discovery.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::Instant;
use windrose_api::work::ResourceMeta;

use super::backoff::{RETRY, RequeueTimer, TRANSIENT_ERROR_TIMEOUT};
use super::{Reconciler, WorkState};
use crate::cluster::TargetObject;
use crate::work::{Manifest, ManifestIdentity, WorkSpec};

/// The address of a manifest's object, or why it has none.
pub(super) struct ResolvedManifest {
    pub(super) meta: ResourceMeta,
    pub(super) target: Result<TargetObject, ResolveError>,
}

pub(super) struct ResolveError {
    pub(super) cause: String,
    /// The kind may yet be served, so this is not reported as a failure.
    pub(super) pending: bool,
}

impl Reconciler {
    /// One entry for each manifest, in the order of the spec.
    pub(super) async fn resolve_manifests(
        &self,
        spec: &WorkSpec,
        generation: i64,
        work_state: &mut WorkState,
        requeue: &mut RequeueTimer,
    ) -> Vec<ResolvedManifest> {
        let since = work_state
            .unresolved
            .take()
            .filter(|(unresolved_generation, _)| *unresolved_generation == generation)
            .map_or_else(Instant::now, |(_, since)| since);
        // Discovery backs off for a kind that stays missing, and all works share its result.
        let is_early = since.elapsed() < TRANSIENT_ERROR_TIMEOUT;
        let retry = (since.elapsed() / 2).max(RETRY.first).min(self.sync_interval);
        let mut resolved = Vec::with_capacity(spec.manifests.len());
        let mut seen = HashSet::new();
        for (ordinal, manifest) in (0..).zip(&spec.manifests) {
            let refused = |cause: &str| Err(ResolveError { cause: cause.to_owned(), pending: false });
            let target = match manifest.validation_error() {
                Some(defect) => refused(defect),
                None => match self.resolve_target(spec, manifest, retry / 2).await {
                    Ok(target) if target.kind.namespaced && target.key.namespace.is_empty() => {
                        refused("the manifest needs a metadata.namespace")
                    }
                    Ok(target) if !seen.insert(target.id()) => {
                        refused("an earlier manifest names the same object")
                    }
                    // An object outside the grant is neither read nor watched, and no other work treats it as shared.
                    Ok(target) => match spec.check_grant(&target.id(), &target.kind.name) {
                        Ok(()) => Ok(target),
                        Err(cause) => refused(&cause),
                    },
                    Err(unresolved) => {
                        work_state.unresolved = Some((generation, since));
                        requeue.within(retry);
                        Err(ResolveError { pending: unresolved.pending && is_early, ..unresolved })
                    }
                },
            };
            resolved.push(ResolvedManifest { meta: meta(ordinal, manifest, target.as_ref().ok()), target });
        }
        resolved
    }

    async fn resolve_target(
        &self,
        spec: &WorkSpec,
        manifest: &Manifest,
        max_age: Duration,
    ) -> Result<TargetObject, ResolveError> {
        let ManifestIdentity { group, kind, namespace, name } = &manifest.identity;
        match self.discovery.kind((group, &manifest.version, kind), max_age).await {
            Ok(Some(kind)) => Ok(TargetObject::new(kind, namespace, name)),
            Ok(None) => {
                let separator = if group.is_empty() { "" } else { "/" };
                Err(ResolveError {
                    cause: format!(
                        "the cluster does not serve {kind} in {group}{separator}{}",
                        manifest.version
                    ),
                    pending: spec.has_stages()
                        || spec.manifests.iter().any(|other| other.defines(&manifest.identity)),
                })
            }
            Err(error) => {
                Err(ResolveError { cause: format!("cannot look up the kind: {error}"), pending: true })
            }
        }
    }
}

fn meta(ordinal: i32, manifest: &Manifest, target: Option<&TargetObject>) -> ResourceMeta {
    let ManifestIdentity { group, kind, namespace, name } = manifest.identity.clone();
    ResourceMeta {
        ordinal,
        group,
        version: manifest.version.clone(),
        kind,
        resource: target.map(|target| target.kind.plural.clone()).unwrap_or_default(),
        namespace: target.map_or(namespace, |target| target.key.namespace.to_string()),
        name,
    }
}
