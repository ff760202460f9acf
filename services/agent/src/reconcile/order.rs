use std::hash::{DefaultHasher, Hash, Hasher};

use windrose_api::work::{COMPLETE, Executor, UpdateStrategyType};

use super::evaluate;
use super::setback::Trouble;
use crate::cluster::Target;
use crate::content::{Desired, Unusable};
use crate::lifecycle::Run;
use crate::work::{Manifest, Settings};

/// What a work asks for one object.
pub(super) struct Order<'a> {
    pub(super) generation: i64,
    pub(super) manifest: &'a Manifest,
    pub(super) settings: Settings<'a>,
    pub(super) executor: Option<&'a Executor>,
    /// The object goes when the work does.
    pub(super) owned: bool,
    /// The hub was told that this generation of the manifest is applied.
    pub(super) reported: bool,
    /// It has run to its end, and is neither updated nor created again.
    pub(super) frozen: bool,
    /// Set for a Job or a hook, which runs once.
    pub(super) run: Option<Run>,
    /// A webhook that does not answer may be the work's own, which is still starting.
    pub(super) awaits_webhooks: bool,
}

impl Order<'_> {
    pub(super) fn is_read_only(&self) -> bool {
        self.settings.strategy() == UpdateStrategyType::ReadOnly
    }

    pub(super) fn can_complete(&self) -> bool {
        self.settings.rules.is_some_and(|rules| rules.mentions(COMPLETE))
    }

    /// Changes with what is to be written, and with how.
    pub(super) fn content(&self) -> u64 {
        let strategy = self.settings.update.and_then(|strategy| serde_json::to_string(strategy).ok());
        digest((self.manifest.text(), strategy, self.run.as_ref().map(|run| (&run.id, run.retry))))
    }

    pub(super) async fn desired(&self, target: &Target) -> Result<Desired, Trouble> {
        let mut body = self.manifest.parse().map_err(Unusable::Manifest)?;
        if let Some(run) = &self.run {
            run.label(&mut body);
        }
        let (kind, strategy) = (target.kind.clone(), self.settings.update.cloned());
        let has_expressions = self.settings.server_side().is_some_and(|it| !it.ignore_fields.is_empty());
        let desired =
            evaluate(has_expressions, move || Desired::new(body, kind, strategy.as_ref())).await??;
        Ok(if self.run.is_some() && target.kind.name == "Job" { desired.keeping_result() } else { desired })
    }
}

/// For comparing within one process. It is never stored.
pub(super) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
