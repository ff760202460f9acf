//! The spans of applying a work.

use std::fmt::Display;

use tracing::field::Empty;
use tracing::{Instrument, Span};
use windrose_api::work::{APPLIED, ManifestWorkStatus, PROGRESSING};
use windrose_telemetry::{TraceParent, record_failure};

use super::object_state::ApplyEffect;
use crate::cluster::{Result, TargetObject};
use crate::work::{Work, WorkSpec};

/// How many objects a reconcile has changed.
#[derive(Default)]
pub(super) struct ChangeCounts {
    pub(super) created: i64,
    pub(super) updated: i64,
    pub(super) removed: i64,
}

impl ChangeCounts {
    pub(super) fn add(&mut self, effect: ApplyEffect) {
        self.created += i64::from(effect == ApplyEffect::Created);
        self.updated += i64::from(effect == ApplyEffect::Updated);
    }
}

/// The span of a reconcile that applies a new generation. Later reconciles are not part of that change, and have none.
pub(super) struct ApplySpan<'a> {
    cluster: &'a str,
    work: &'a Work,
    open: Option<(TraceParent, Span)>,
}

impl<'a> ApplySpan<'a> {
    pub(super) fn start(
        cluster: &'a str,
        work: &'a Work,
        spec: &WorkSpec,
        previous: &ManifestWorkStatus,
    ) -> Self {
        let stamp =
            previous.traceparent.as_ref().and_then(|stamp| TraceParent::from_stamp(stamp, work.generation));
        let is_new = stamp.is_none() && previous.conditions.current(APPLIED, work.generation).is_none();
        let open = is_new.then(|| {
            let parent = TraceParent::of_generation(work.trace.as_deref(), &work.uid, work.generation);
            let span = parent.adopt(span(cluster, work));
            span.record("windrose.manifests", i64::try_from(spec.manifests.len()).ok());
            (parent, span)
        });
        Self { cluster, work, open }
    }

    pub(super) fn inner(&self) -> Span {
        self.open.as_ref().map_or_else(Span::none, |(_, span)| span.clone())
    }

    pub(super) fn fail(&self, cause: impl Display) {
        record_failure(&self.inner(), cause);
    }

    /// Records the outcome, and puts the trace context in the status so that the hub's spans are children of this one.
    pub(super) fn finish(
        self,
        mut status: Option<ManifestWorkStatus>,
        counts: &ChangeCounts,
    ) -> Option<ManifestWorkStatus> {
        let Some((parent, mut open)) = self.open else { return status };
        let condition = |name| status.as_ref().and_then(|status| status.conditions.get(name));
        let outcome = match (condition(APPLIED), condition(PROGRESSING)) {
            (None, _) => "the cluster is not ready for the work yet; another attempt follows".to_owned(),
            (Some(failed), _) if failed.is_false() => {
                // A large rollout samples few of its clusters, but a failure is always worth its span.
                if !parent.is_sampled() {
                    open = parent.sampled(true).adopt(span(self.cluster, self.work));
                }
                record_failure(&open, &failed.message);
                format!("failed: {}", failed.message)
            }
            (_, Some(progressing)) if progressing.is_true() => {
                format!("applied; waiting for {}", progressing.message)
            }
            _ => "applied".to_owned(),
        };
        open.record("windrose.outcome", outcome)
            .record("windrose.objects.created", counts.created)
            .record("windrose.objects.updated", counts.updated)
            .record("windrose.objects.removed", counts.removed);
        if let Some(status) = &mut status {
            // Past the sampling cap this span is not recorded, and a later failure needs a parent that is.
            let own =
                TraceParent::of(&open).map(|own| if own.is_sampled() { own } else { parent.sampled(false) });
            status.traceparent = own.map(|own| own.stamp(self.work.generation));
        }
        status
    }
}

fn span(cluster: &str, work: &Work) -> Span {
    tracing::info_span!(
        parent: None,
        "apply",
        otel.name = format!("{cluster}: apply ManifestWork"),
        k8s.cluster.name = cluster,
        windrose.work = &*work.name,
        windrose.generation = work.generation,
        windrose.manifests = Empty,
        windrose.objects.created = Empty,
        windrose.objects.updated = Empty,
        windrose.objects.removed = Empty,
        windrose.outcome = Empty,
    )
}

/// Runs a write in a span that reads like "create Deployment".
pub(super) async fn traced<T>(
    verb: &str,
    target: &TargetObject,
    write: impl Future<Output = Result<T>>,
) -> Result<T> {
    let span = tracing::info_span!(
        "write",
        otel.name = format!("{verb} {}", target.kind.name),
        otel.kind = "client",
        windrose.object = %target,
    );
    let written = write.instrument(span.clone()).await;
    if let Some(error) = written.as_ref().err().filter(|error| !error.is_stale()) {
        record_failure(&span, error);
    }
    written
}
