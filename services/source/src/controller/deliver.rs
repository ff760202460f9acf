//! Renders one commit and, unless that needs confirmation, writes it into the template.

use anyhow::Context;
use kube::api::DynamicObject;
use serde_json::Value;
use tracing::{Instrument, Span};
use windrose_api::message::truncated_list;
use windrose_api::work::{Source, SourcePhase};
use windrose_app_files::{AppFiles, AppObject};
use windrose_controller::{Key, Preconditions};
use windrose_hub_cache::BundleStoreError;
use windrose_telemetry::{TraceParent, record_failure};

use super::{PollError, SourceController};
use crate::decide::reason_to_confirm;
use crate::git::{GitVersion, Refs, SharedRepository};
use crate::render::{RENDER_PERMITS, render};
use crate::replica_set::{Delivery, NewTemplate, SourcedReplicaSet, location_of};

/// How often the write is tried. Each status update causes a conflict, and a busy rollout has a few a second.
const ATTEMPTS: usize = 20;
const SHOWN_WARNINGS: usize = 3;

/// The commit that a replica set's source points to.
pub(super) struct Commit<'a> {
    pub key: &'a Key,
    pub replica_set: &'a SourcedReplicaSet,
    pub source: &'a Source,
    pub shared: &'a SharedRepository,
    /// The listing in which it was found.
    pub refs: &'a Refs,
    pub version: GitVersion,
}

/// What has become of a commit that was fetched.
pub(super) struct DeliveryOutcome {
    pub phase: SourcePhase,
    pub message: String,
    /// The replica set's, which a delivery raises.
    pub generation: i64,
}

impl SourceController {
    /// The trace of a new revision begins here.
    pub(super) async fn deliver(&self, commit: Commit<'_>) -> Result<DeliveryOutcome, PollError> {
        let _rendering = commit.shared.begin_rendering()?;
        let span =
            tracing::info_span!(parent: None, "source", rollout = %commit.key, version = %commit.version);
        let outcome = self.fetch_and_deliver(&commit).instrument(span.clone()).await;
        if let Err(PollError::Source(message))
        | Ok(DeliveryOutcome { phase: SourcePhase::Failed, message, .. }) = &outcome
        {
            record_failure(&span, message);
        }
        outcome
    }

    async fn fetch_and_deliver(&self, commit: &Commit<'_>) -> Result<DeliveryOutcome, PollError> {
        let Commit { key, replica_set, source, shared, version, .. } = commit;
        let unchanged =
            |phase, message| Ok(DeliveryOutcome { phase, message, generation: replica_set.generation });
        if replica_set.is_split {
            return unchanged(
                SourcePhase::Failed,
                "the app has several parts; deploy its files once, which makes it one".into(),
            );
        }
        shared.fetch(version).instrument(tracing::info_span!("fetch")).await??;
        let is_rewritten = commit.is_rewritten().await?;

        let _permit = RENDER_PERMITS.acquire().await;
        let rendering = render(&shared.repository, &version.commit, source, &key.namespace, &self.kustomize);
        let AppFiles { objects, contents, warnings } =
            match rendering.instrument(tracing::info_span!("render")).await {
                Ok(files) => files,
                Err(problem) => return unchanged(SourcePhase::Failed, problem),
            };
        let warnings = truncated_list(&warnings, SHOWN_WARNINGS, warnings.len());
        let packed = self.bundles.pack(&key.namespace, contents).await.context("encrypting the bundle")?;
        let delivered =
            replica_set.delivery_from(&source.git).filter(|delivery| delivery.bundle == packed.name);
        match &replica_set.bundle {
            Some(current) if *current != packed.name && delivered.is_some() => {
                let message =
                    "the rollout has been undone, which holds until the source renders to something else";
                return unchanged(SourcePhase::Ready, message.to_owned());
            }
            Some(current) if *current == packed.name && delivered.is_some() => {
                if let Err(BundleStoreError::Unusable(..)) = self.bundles.open(&key.namespace, current).await
                {
                    self.bundles.store(&key.namespace, &packed).await.context("repairing the bundle")?;
                }
                return unchanged(SourcePhase::Ready, warnings);
            }
            _ => {}
        }

        let is_same = replica_set.bundle.as_ref() == Some(&packed.name);
        if !is_same && source.confirmed_commit.as_ref() != Some(&version.commit) {
            let rewritten =
                is_rewritten.then(|| "the history has been rewritten since the last rollout".to_owned());
            let dropped = self.reason_to_confirm(commit, &objects).await?;
            if let Some(reason) =
                rewritten.into_iter().chain(dropped).reduce(|first, next| format!("{first}, and {next}"))
            {
                return unchanged(SourcePhase::NeedsConfirmation, reason);
            }
        }
        self.bundles.store(&key.namespace, &packed).await.context("storing the bundle")?;
        let generation = replica_set.generation + i64::from(!is_same);
        let (bundle, placeholders) = AppFiles::in_bundle(&objects, packed.name.clone());
        let template = NewTemplate {
            delivery: Delivery {
                location: location_of(&source.git),
                version: version.clone(),
                bundle: packed.name,
            },
            bundle,
            placeholders,
            subject: shared.repository.subject(&version.commit).await?,
            trace_stamp: TraceParent::of(&Span::current()).map(|trace| trace.stamp(generation)),
        };
        self.write(commit, &template).await?;
        tracing::info!(rollout = %key, %version, "delivered a commit");
        Ok(DeliveryOutcome { phase: SourcePhase::Ready, message: warnings, generation })
    }

    async fn reason_to_confirm(
        &self,
        commit: &Commit<'_>,
        new: &[AppObject],
    ) -> Result<Option<String>, PollError> {
        let template = self.live(commit).await?.data["spec"]["manifestWorkTemplate"].take();
        match self.bundles.outlined(&commit.key.namespace, template).await {
            Ok(template) => {
                let manifests = template["workload"]["manifests"].as_array().into_iter().flatten();
                Ok(reason_to_confirm(&manifests.cloned().map(AppObject::new).collect::<Vec<_>>(), new))
            }
            Err(BundleStoreError::Unusable(..)) => Ok(Some(
                "the current revision's bundle is lost, so what this drops cannot be listed".to_owned(),
            )),
            Err(error) => Err(PollError::Hub(error.into())),
        }
    }

    async fn write(&self, commit: &Commit<'_>, template: &NewTemplate) -> Result<(), PollError> {
        for _ in 0..ATTEMPTS {
            let live = self.live(commit).await?;
            let patch: Value = template.patch(&live.data["spec"]["manifestWorkTemplate"]);
            let written = self.replica_sets.merge(commit.key, Preconditions::of(&live.metadata), patch).await;
            if written.context("writing the template")?.is_written() {
                return Ok(());
            }
        }
        Err(PollError::Outdated)
    }

    /// The replica set, if its spec is still the one that the commit was rendered for.
    async fn live(&self, Commit { key, replica_set, .. }: &Commit<'_>) -> Result<DynamicObject, PollError> {
        let live = self.replica_sets.get::<DynamicObject>(key).await.context("reading the replica set")?;
        let is_same = |live: &DynamicObject| {
            let metadata = &live.metadata;
            (metadata.uid.as_ref(), metadata.generation)
                == (Some(&replica_set.uid), Some(replica_set.generation))
        };
        live.filter(is_same).ok_or(PollError::Outdated)
    }
}

impl Commit<'_> {
    /// Whether the branch or the tag of the last delivery no longer has that commit.
    async fn is_rewritten(&self) -> Result<bool, PollError> {
        let delivered = self.replica_set.delivery_from(&self.source.git).map(|delivery| &delivery.version);
        let Some(GitVersion { r#ref: Some(name), commit }) = delivered else { return Ok(false) };
        match self.refs.version_of(name) {
            None => Ok(true),
            Some(tip) if tip.commit == *commit => Ok(false),
            Some(tip) => {
                self.shared.fetch(&tip).await??;
                Ok(!self.shared.repository.is_ancestor(commit, &tip.commit).await?)
            }
        }
    }
}
