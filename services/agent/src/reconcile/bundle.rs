//! Gives a work the manifests of its bundle and its sealed Secrets, before anything is applied or pruned.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use windrose_api::work::Hook;

use super::backoff::{RequeueTimer, retry_after};
use super::{Reconciler, WorkKey, WorkState};
use crate::bundles::LoadError;
use crate::work::Work;

/// How long a bundle may be out of reach before its work fails. A kubelet takes over a minute to update the file with
/// the agent's key.
const UNREACHABLE_TIMEOUT: Duration = Duration::from_secs(2 * 60);

impl Reconciler {
    /// The work with all its objects. `None` if they are needed and not known, and then nothing may be done.
    pub(super) async fn with_bundle(
        &self,
        work: Arc<Work>,
        work_state: &mut WorkState,
        requeue: &mut RequeueTimer,
    ) -> Option<Arc<Work>> {
        let Ok(spec) = &work.spec else { return Some(work) };
        let Some(sealed) = &spec.sealed else {
            self.bundles.forget(&work.name);
            return Some(work);
        };
        // Removing objects needs only the inventory. Deleting the AppliedManifestWork skips the hooks.
        let applied_work = self.applied_works.get(&WorkKey::Work(work.name.clone()));
        let has_delete_hooks = sealed.bundle.as_ref().is_some_and(|bundle| bundle.has_delete_hooks)
            || spec.manifests.iter().any(|manifest| manifest.hook().is_some_and(Hook::runs_on_delete));
        let applied_work = applied_work.filter(|applied_work| !applied_work.deleting && has_delete_hooks);
        if work.deleting && applied_work.is_none() {
            return Some(work);
        }
        let error = match self.bundles.load(&self.hub, (&work, spec), sealed).await {
            Ok(expanded) => {
                work_state.bundle_failing_since = None;
                return Some(Arc::new(Work { spec: Ok(expanded), ..Work::clone(&work) }));
            }
            Err(error) => error,
        };
        let failing_for = work_state.bundle_failing_since.get_or_insert_with(Instant::now).elapsed();
        requeue.within(retry_after(failing_for));
        let (mut cause, is_reported) = match error {
            LoadError::Unusable(cause) => (cause, true),
            LoadError::Transient(error) => (format!("{error:#}"), failing_for >= UNREACHABLE_TIMEOUT),
        };
        tracing::warn!(work = &*work.name, cause, "cannot load the work's bundle");
        if let Some(applied_work) = applied_work.filter(|_| work.deleting) {
            let name = &applied_work.owner.name;
            cause += &format!(
                "; to skip the delete hooks, run `kubectl delete appliedmanifestwork {name}` on the cluster"
            );
        }
        if is_reported {
            self.report_failure(&work, &cause);
        }
        None
    }
}
