//! What a work asks for one object.

use std::hash::{DefaultHasher, Hash, Hasher};

use windrose_api::work::{COMPLETE, Executor, UpdateStrategyType};

use super::evaluate;
use super::failure::ApplyError;
use crate::cluster::TargetObject;
use crate::content::{DesiredObject, InvalidManifest, MarkState};
use crate::lifecycle::Run;
use crate::work::{Manifest, ObjectSettings, Work};

/// One manifest, and all that the work says about how to apply it in this reconcile.
pub(super) struct ApplyTask<'a> {
    pub(super) work: &'a Work,
    pub(super) manifest: &'a Manifest,
    pub(super) settings: ObjectSettings<'a>,
    pub(super) executor: Option<&'a Executor>,
    /// The work may come to delete the object, so its executor must be allowed to.
    pub(super) may_delete: bool,
    /// The object, if it is ours, is deleted with the work even if it holds data. The garbage collector may do that.
    pub(super) is_deleted_with_work: bool,
    pub(super) takes_ownership: bool,
    /// The hub was told that this generation of the manifest is applied.
    pub(super) is_reported_applied: bool,
    /// The object or its whole work is `Complete`, so it is neither updated nor created again.
    pub(super) is_finished: bool,
    /// Set for a Job or a hook, which runs once.
    pub(super) run: Option<Run>,
    /// A webhook that does not answer may be the work's own, which is still starting.
    pub(super) awaits_webhooks: bool,
}

impl ApplyTask<'_> {
    pub(super) fn is_read_only(&self) -> bool {
        self.settings.strategy() == UpdateStrategyType::ReadOnly
    }

    pub(super) fn can_complete(&self) -> bool {
        self.settings.rules.is_some_and(|rules| rules.mentions(COMPLETE))
    }

    /// `is_owned` says that the object is ours already, or is about to be created.
    pub(super) fn marks(&self, is_owned: bool) -> MarkState {
        let owned = is_owned || self.takes_ownership;
        MarkState { referenced: owned && self.is_deleted_with_work, watched: true, owned }
    }

    /// Changes with what is to be written, and with how.
    pub(super) fn content_hash(&self) -> u64 {
        let strategy = self.settings.update.and_then(|strategy| serde_json::to_string(strategy).ok());
        hash_of((self.manifest.text(), strategy, self.run.as_ref().map(|run| (&run.id, run.retry))))
    }

    pub(super) async fn desired(&self, target: &TargetObject) -> Result<DesiredObject, ApplyError> {
        let mut body = self.manifest.parse().map_err(InvalidManifest::Manifest)?;
        if let Some(run) = &self.run {
            run.annotate(&mut body);
        }
        let kind = target.kind.clone();
        let strategy = self.settings.update.cloned();
        let has_expressions =
            self.settings.server_side().is_some_and(|settings| !settings.ignore_fields.is_empty());
        let desired =
            evaluate(has_expressions, move || DesiredObject::new(body, kind, strategy.as_ref())).await??;
        Ok(if self.run.is_some() && target.kind.name == "Job" {
            desired.with_result_finalizer()
        } else {
            desired
        })
    }
}

/// A hash for comparing within one process. It is never stored.
pub(super) fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
