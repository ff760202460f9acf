//! Renders one commit and, unless that needs confirmation, writes it into the template.

use anyhow::Context;
use kube::api::DynamicObject;
use serde_json::{Value, json};
use tracing::{Instrument, Span};
use windrose_api::message::truncated_list;
use windrose_api::work::{Source, SourcePhase, SourceStatus};
use windrose_app_files::AppFiles;
use windrose_controller::{Key, Preconditions};
use windrose_hub_cache::{BundleStoreError, CachedReplicaSet};
use windrose_telemetry::{TraceParent, record_failure};

use super::{PollError, SourceController};
use crate::decide::check_customization;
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

impl SourceController {
    /// Returns the `status` with what has become of the commit. The trace of a new revision begins here.
    pub(super) async fn deliver(
        &self,
        commit: Commit<'_>,
        status: SourceStatus,
    ) -> Result<SourceStatus, PollError> {
        let _rendering = commit.shared.begin_rendering()?;
        let span =
            tracing::info_span!(parent: None, "source", rollout = %commit.key, version = %commit.version);
        let outcome = self.fetch_and_deliver(&commit, status).instrument(span.clone()).await;
        if let Err(PollError::Source(message))
        | Ok(SourceStatus { phase: SourcePhase::Failed, message, .. }) = &outcome
        {
            record_failure(&span, message);
        }
        outcome
    }

    async fn fetch_and_deliver(
        &self,
        commit: &Commit<'_>,
        status: SourceStatus,
    ) -> Result<SourceStatus, PollError> {
        let Commit { key, replica_set, source, shared, version, .. } = commit;
        let ended = |phase, message| SourceStatus { phase, message, ..status.clone() };
        shared.fetch(version).instrument(tracing::info_span!("fetch")).await??;
        let rewritten = commit.rewritten().await?;

        let _permit = RENDER_PERMITS.acquire().await;
        let live = self.live(commit).await?;
        let rendered =
            self.render(commit, &live.data["spec"]).instrument(tracing::info_span!("render")).await;
        let AppFiles { objects, contents, warnings } = match rendered {
            Ok(files) => files,
            Err(problem) => return Ok(ended(SourcePhase::Failed, problem)),
        };
        let ready = ended(SourcePhase::Ready, truncated_list(&warnings, SHOWN_WARNINGS, warnings.len()));
        let packed = self.bundles.pack(&key.namespace, contents).await.context("encrypting the bundle")?;
        let live: CachedReplicaSet =
            serde_json::from_str(&json!(live).to_string()).context("reading the replica set")?;
        let current = live.content.as_ref().and_then(|revision| revision.bundle());
        let is_same = current.is_some_and(|bundle| bundle.name == packed.name);
        let is_delivered =
            replica_set.delivery_from(&source.git).is_some_and(|delivery| delivery.bundle == packed.name);
        if is_delivered && is_same {
            if let Err(BundleStoreError::Unusable(..)) = self.bundles.open(&key.namespace, &packed.name).await
            {
                self.bundles.store(&key.namespace, &packed).await.context("repairing the bundle")?;
            }
            return Ok(ready);
        }
        if is_delivered && live.content.is_some() {
            return Ok(ended(
                SourcePhase::Undone,
                "that holds until the source renders to other objects".to_owned(),
            ));
        }
        if !is_same && replica_set.confirmed.as_ref() != Some(&packed.name) {
            let reasons = rewritten.into_iter().chain(self.reason_to_confirm(key, &live, &objects).await?);
            if let Some(reason) = reasons.reduce(|first, next| format!("{first}, and {next}")) {
                return Ok(SourceStatus {
                    confirmation: Some(packed.name),
                    ..ended(SourcePhase::NeedsConfirmation, reason)
                });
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
        Ok(SourceStatus { observed_generation: generation, ..ready })
    }

    /// The commit's objects, if the replica set with this `spec` can roll them out.
    async fn render(&self, commit: &Commit<'_>, spec: &Value) -> Result<AppFiles, String> {
        let Commit { key, replica_set, source, shared, version, .. } = commit;
        if replica_set.is_split {
            return Err("the app has several parts; deploy its files once, which makes it one".to_owned());
        }
        let files =
            render(&shared.repository, &version.commit, source, &key.namespace, &self.kustomize).await?;
        check_customization(spec, &files.contents)?;
        Ok(files)
    }

    async fn write(&self, commit: &Commit<'_>, template: &NewTemplate) -> Result<(), PollError> {
        for _ in 0..ATTEMPTS {
            let live = self.live(commit).await?;
            let patch = template.patch(&live.data["spec"]["manifestWorkTemplate"]);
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
    /// Says so if the branch or the tag of the last delivery no longer has that commit. A tag that was chosen by its
    /// version is a release, and must not move at all.
    async fn rewritten(&self) -> Result<Option<String>, PollError> {
        let delivered = self.replica_set.delivery_from(&self.source.git).map(|delivery| &delivery.version);
        let Some(GitVersion { r#ref: Some(name), commit }) = delivered else { return Ok(None) };
        let Some(tip) = self.refs.version_of(name) else {
            return Ok(Some(format!("{name} has been deleted")));
        };
        if tip.commit == *commit {
            return Ok(None);
        }
        if self.source.git.version.is_some() {
            return Ok(Some(format!("{name} has been moved")));
        }
        self.shared.fetch(&tip).await??;
        let is_kept = self.shared.repository.is_ancestor(commit, &tip.commit).await?;
        Ok((!is_kept).then(|| "the history has been rewritten since the last rollout".to_owned()))
    }
}
