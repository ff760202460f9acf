//! What this process remembers about one replica set between reconciles.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use windrose_controller::{Expectations, Key, Requeue};
use windrose_hub_cache::{CachedReplicaSet, Targets};
use windrose_render::RenderedRevision;

use crate::secrets::SecretSubscription;
use crate::spans::GenerationTrace;

const ARCHIVE_RETRY_INTERVAL: Duration = Duration::from_secs(15);

/// The memory of each step of a reconcile. Losing it only costs a few requests and renders.
#[derive(Debug, Default)]
pub(crate) struct ReconcileState {
    subject: Subject,
    pub archive: ArchiveProgress,
    pub rendered: RenderCache,
    /// By work.
    pub expectations: Expectations<Key>,
    pub trace: GenerationTrace,
    /// A selected cluster is in no cluster set that is bound to the namespace.
    pub awaits_binding: bool,
    /// Set once a revision that refers to Secrets has been rendered.
    pub secrets: Option<SecretSubscription>,
}

/// The version of the replica set that a [`ReconcileState`] is for.
#[derive(Debug, Default, PartialEq)]
struct Subject {
    uid: String,
    generation: i64,
    is_aborted: bool,
}

impl ReconcileState {
    /// Clears the state if the replica set has changed.
    pub(crate) fn reset_if_changed(&mut self, replica_set: &CachedReplicaSet) {
        let subject = Subject {
            uid: replica_set.uid.clone(),
            generation: replica_set.generation,
            is_aborted: replica_set.desired_revision().is_aborted(&replica_set.status),
        };
        if self.subject != subject {
            *self = Self { subject, ..Self::default() };
        }
    }

    pub(crate) fn replica_set_uid(&self) -> &str {
        &self.subject.uid
    }

    /// When to repeat a request that has failed, or that the watch has not shown.
    pub(crate) fn next_retry(&self, now: Instant) -> Requeue {
        let archive = (self.archive.has_failed || self.archive.lacks_last_good || self.archive.lacks_bundle)
            .then_some(ARCHIVE_RETRY_INTERVAL);
        self.expectations
            .shortest_wait(now)
            .into_iter()
            .chain(archive)
            .min()
            .map_or(Requeue::OnChange, Requeue::After)
    }
}

/// How the last requests to the revision archive went.
#[derive(Debug, Default)]
pub(crate) struct ArchiveProgress {
    /// The number under which the spec's revision has been stored.
    pub stored_as: Option<i64>,
    /// Storing the spec's revision has failed.
    pub has_failed: bool,
    /// The last good revision is needed, and is not in the archive. A restore may still bring it back.
    pub lacks_last_good: bool,
    /// A bundle is missing or damaged. A deploy or a restore may repair it, with no change to the replica set.
    pub lacks_bundle: bool,
}

/// The revisions as they were last rendered, and whether the desired one still holds.
#[derive(Debug, Default)]
pub(crate) struct RenderCache {
    /// With the selections that it was rendered for.
    desired: Option<(Arc<RenderedRevision>, Targets)>,
    /// For clusters that join during a rollout.
    pub last_good: Option<Arc<RenderedRevision>>,
    depends_on_facts: bool,
    /// A selected cluster's facts, the bindings or the Secrets have changed since the last render began.
    has_new_facts: bool,
}

/// What the [`RenderCache`] has for the desired revision.
pub(crate) enum CachedRender {
    Current(Arc<RenderedRevision>),
    /// It must be rendered, which may reuse the works of an earlier render.
    Outdated {
        earlier: Option<Arc<RenderedRevision>>,
    },
}

impl RenderCache {
    pub(crate) fn desired(&self) -> Option<&Arc<RenderedRevision>> {
        self.desired.as_ref().map(|(rendered, _)| rendered)
    }

    /// After `Outdated`, the caller renders and calls [`RenderCache::set_desired`]. Facts that change in between
    /// outdate that render in turn.
    pub(crate) fn look_up_desired(&mut self, id: &str, targets: &Targets) -> CachedRender {
        let earlier = self.desired.take().filter(|(rendered, _)| *rendered.id == *id);
        let has_new_facts = std::mem::take(&mut self.has_new_facts);
        self.depends_on_facts = earlier.as_ref().is_none_or(|(rendered, _)| rendered.depends_on_facts());
        match earlier {
            Some((rendered, rendered_for))
                if !self.depends_on_facts || (rendered_for.ptr_eq(targets) && !has_new_facts) =>
            {
                self.set_desired(rendered.clone(), targets);
                CachedRender::Current(rendered)
            }
            earlier => CachedRender::Outdated { earlier: earlier.map(|(rendered, _)| rendered) },
        }
    }

    pub(crate) fn set_desired(&mut self, rendered: Arc<RenderedRevision>, targets: &Targets) {
        self.depends_on_facts = rendered.depends_on_facts();
        self.desired = Some((rendered, targets.clone()));
    }

    /// Notes a change to some clusters' facts. Returns whether it outdates the desired revision.
    pub(crate) fn invalidate(&mut self, concerns_selected_cluster: impl FnOnce() -> bool) -> bool {
        let is_outdated = self.depends_on_facts && concerns_selected_cluster();
        self.has_new_facts |= is_outdated;
        is_outdated
    }
}
