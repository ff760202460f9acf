//! Finds which object on the cluster each manifest is about.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::Instant;
use windrose_api::work::ResourceMeta;

use super::pace::{Alarm, PATIENCE, RETRY};
use super::{Agent, Memory};
use crate::cluster::Target;
use crate::work::{Identity, Manifest, Spec};

pub(super) struct Placed {
    pub(super) meta: ResourceMeta,
    pub(super) target: Result<Target, Unplaced>,
}

pub(super) struct Unplaced {
    pub(super) cause: String,
    /// It is too early to call this a failure.
    pub(super) pending: bool,
}

impl Agent {
    /// One entry for each manifest, in the order of the spec.
    pub(super) async fn place(
        &self,
        spec: &Spec,
        generation: i64,
        memory: &mut Memory,
        alarm: &mut Alarm,
    ) -> Vec<Placed> {
        let since =
            memory.unplaced.take().filter(|(of, _)| *of == generation).map_or_else(Instant::now, |it| it.1);
        // A kind that has been missing for long is asked for seldom, and by one work for all.
        let is_early = since.elapsed() < PATIENCE;
        let retry = (since.elapsed() / 2).max(RETRY.first).min(self.sync_interval);
        let mut placed = Vec::with_capacity(spec.manifests.len());
        let mut seen = HashSet::new();
        for (ordinal, manifest) in (0..).zip(&spec.manifests) {
            let refused = |cause: &str| Err(Unplaced { cause: cause.to_owned(), pending: false });
            let target = match manifest.defect() {
                Some(defect) => refused(defect),
                None => match self.find(spec, manifest, retry / 2).await {
                    Ok(it) if it.kind.namespaced && it.key.namespace.is_empty() => {
                        refused("the manifest needs a metadata.namespace")
                    }
                    Ok(it) if !seen.insert(it.id()) => {
                        refused("an earlier manifest is about the same object")
                    }
                    // It is then neither read nor watched, and no other work takes it for shared.
                    Ok(target) => match spec.check_grant(&target.id(), &target.kind.name) {
                        Ok(()) => Ok(target),
                        Err(cause) => refused(&cause),
                    },
                    Err(unplaced) => {
                        memory.unplaced = Some((generation, since));
                        alarm.within(retry);
                        Err(Unplaced { pending: unplaced.pending && is_early, ..unplaced })
                    }
                },
            };
            placed.push(Placed { meta: meta(ordinal, manifest, target.as_ref().ok()), target });
        }
        placed
    }

    async fn find(&self, spec: &Spec, manifest: &Manifest, patience: Duration) -> Result<Target, Unplaced> {
        let Identity { group, kind, namespace, name } = &manifest.identity;
        match self.discovery.kind((group, &manifest.version, kind), patience).await {
            Ok(Some(kind)) => Ok(Target::new(kind, namespace, name)),
            Ok(None) => {
                let separator = if group.is_empty() { "" } else { "/" };
                Err(Unplaced {
                    cause: format!(
                        "the cluster does not serve {kind} in {group}{separator}{}",
                        manifest.version
                    ),
                    pending: spec.has_stages()
                        || spec.manifests.iter().any(|other| other.defines(&manifest.identity)),
                })
            }
            Err(error) => Err(Unplaced { cause: format!("cannot look up the kind: {error}"), pending: true }),
        }
    }
}

fn meta(ordinal: i32, manifest: &Manifest, target: Option<&Target>) -> ResourceMeta {
    let Identity { group, kind, namespace, name } = manifest.identity.clone();
    ResourceMeta {
        ordinal,
        group,
        version: manifest.version.clone(),
        kind,
        resource: target.map(|it| it.kind.plural.clone()).unwrap_or_default(),
        namespace: target.map_or(namespace, |it| it.key.namespace.to_string()),
        name,
    }
}
