//! Renders one version of a source and, unless that needs confirmation, writes it into the template.

use anyhow::Context;
use kube::api::DynamicObject;
use serde_json::json;
use tracing::{Instrument, Span};
use windrose_api::work::{BundleRef, Source, SourcePhase, SourceStatus};
use windrose_bundle::BundleContents;
use windrose_controller::{Key, Preconditions};
use windrose_hub_cache::CachedReplicaSet;
use windrose_rollout::history;
use windrose_telemetry::{TraceParent, record_failure};

use super::cache::SeenClusters;
use super::summaries::Summaries;
use super::{PollError, SourceController};
use crate::decide;
use crate::fetch::{Credentials, Files, Located, Location, Poll, SourceVersion};
use crate::helm::CredentialValues;
use crate::rendering::{Rendering, StoredRevision};
use crate::replica_set::{Delivery, NewTemplate, SourcedReplicaSet};

/// How often the write is tried. Each status update causes a conflict, and a busy rollout has a few a second.
const ATTEMPTS: usize = 20;

/// The attempt to deliver the version that a replica set's source points to.
pub(super) struct Attempt<'a> {
    pub key: &'a Key,
    pub replica_set: &'a SourcedReplicaSet,
    pub source: &'a Source,
    pub location: Location,
    pub credentials: Credentials,
    /// `None` for an upload.
    pub located: Option<Located>,
    pub version: SourceVersion,
    /// For each of `helm.values`: its text, if that is in a Secret or a ConfigMap.
    pub referenced: Vec<Option<String>>,
    /// Every credential that the app's chart has ever generated, once that has been read.
    pub remembered: CredentialValues,
    /// Of a chart's dependencies.
    pub dependencies: Poll,
    /// Set once it turns out that no file outside this path matters.
    pub only_path: Option<String>,
    /// Set once the source turns out to depend on the clusters.
    pub clusters: Option<SeenClusters>,
}

impl SourceController {
    /// Returns the `status` with what has become of the version. The trace of a new revision begins here.
    pub(super) async fn deliver(
        &self,
        attempt: &mut Attempt<'_>,
        status: SourceStatus,
    ) -> Result<SourceStatus, PollError> {
        let _rendering = attempt.located.as_ref().map(Located::begin_rendering).transpose()?;
        let span =
            tracing::info_span!(parent: None, "source", rollout = %attempt.key, version = %attempt.version);
        let outcome = self.fetch_and_deliver(attempt, status).instrument(span.clone()).await;
        if let Err(PollError::Fetch(message) | PollError::Render(message)) = &outcome {
            record_failure(&span, message);
        }
        outcome
    }

    async fn fetch_and_deliver(
        &self,
        attempt: &mut Attempt<'_>,
        status: SourceStatus,
    ) -> Result<SourceStatus, PollError> {
        let Attempt { key, replica_set, .. } = *attempt;
        if replica_set.is_split {
            return Err("the app has several parts; deploy its files once, which makes it one"
                .to_owned()
                .into());
        }
        let (files, rewritten) = self.fetch(attempt).instrument(tracing::info_span!("fetch")).await?;
        attempt.remembered = self.remembered_credentials(attempt).await?;
        let mut live = self.live(attempt).await?;
        let cached: CachedReplicaSet =
            serde_json::from_str(&json!(live).to_string()).context("reading the replica set")?;
        let mut summaries = Summaries::new(&self.bundles, &key.namespace, live.data["spec"].take());
        let current = match &cached.content {
            Some(revision) => Some(summaries.of_revision(revision).await?),
            None => None,
        };
        let rendering = self.render(attempt, &files, current.as_ref(), &mut summaries);
        let rendering = rendering.instrument(tracing::info_span!("render")).await?;
        rendering.check_fit()?;

        let ended = |phase, message| SourceStatus { phase, message, ..status.clone() };
        let ready = ended(SourcePhase::Ready, rendering.message());
        let unchanged =
            current.as_ref().filter(|current| rendering.is_in(current)).and_then(StoredRevision::reference);
        let delivered = replica_set
            .delivery_from(&attempt.location)
            .filter(|last| rendering.repeats(last, &attempt.version));
        match delivered.zip(current.as_ref()) {
            Some((last, current)) if !last.is_in(current) => {
                return Ok(ended(
                    SourcePhase::Undone,
                    "that holds until the source renders to other objects".to_owned(),
                ));
            }
            Some(_) if unchanged.is_some() => return summaries.repair().await.map(|()| ready),
            _ => {}
        }
        let confirmation = rendering.fingerprint();
        if unchanged.is_none() && replica_set.confirmed.as_ref() != Some(&confirmation) {
            let last_good = self.last_good(key, &cached, &mut summaries).await?;
            let losses = decide::reasons_to_confirm(
                &rendering,
                current.as_ref(),
                last_good.as_ref(),
                (replica_set.delivery.as_ref(), &attempt.remembered),
            );
            if let Some(reason) =
                rewritten.into_iter().chain(losses).reduce(|first, next| format!("{first}, and {next}"))
            {
                return Ok(SourceStatus {
                    confirmation: Some(confirmation),
                    ..ended(SourcePhase::NeedsConfirmation, reason)
                });
            }
        }

        let observed_generation =
            self.store_and_write(attempt, &files, &rendering, unchanged, summaries).await?;
        Ok(SourceStatus { observed_generation, ..ready })
    }

    /// Returns the replica set's new generation. `unchanged` is the template's bundle, if that has the same objects.
    async fn store_and_write(
        &self,
        attempt: &Attempt<'_>,
        files: &Files,
        rendering: &Rendering,
        unchanged: Option<&BundleRef>,
        mut summaries: Summaries<'_>,
    ) -> Result<i64, PollError> {
        let Attempt { key, replica_set, .. } = attempt;
        let credentials = match &Vec::from_iter(rendering.remembered_after(&attempt.remembered))[..] {
            [] => None,
            all => Some(summaries.pack(BundleContents::of_text(&json!(all).to_string())).await?),
        };
        summaries.store_all().await?;
        let generation = replica_set.generation + i64::from(unchanged.is_none());
        let (bundle, placeholders) = rendering.to_template();
        let delivery = Delivery::new(
            &attempt.location,
            &attempt.version,
            unchanged.unwrap_or(&bundle),
            rendering,
            credentials,
        );
        let change = replica_set.delivery.as_ref().and_then(|last| delivery.change_since(last));
        let template = NewTemplate {
            delivery,
            content: unchanged.is_none().then_some((bundle, placeholders)),
            subject: change.unwrap_or(files.subject().await?),
            trace_stamp: TraceParent::of(&Span::current()).map(|trace| trace.stamp(generation)),
        };
        self.write(attempt, &template).await?;
        tracing::info!(rollout = %key, version = %attempt.version, "delivered a version");
        Ok(generation)
    }

    /// Also says so if the repository no longer has the last version that was delivered.
    async fn fetch(&self, attempt: &Attempt<'_>) -> Result<(Files, Option<String>), PollError> {
        let Attempt { key, replica_set, source, location, .. } = attempt;
        let Some(located) = &attempt.located else {
            return Ok((self.uploaded_chart(key, &location.url).await?, None));
        };
        let files = located.files(&source.public_keys).await?;
        let Some(delivery) = replica_set.delivery_from(location) else { return Ok((files, None)) };
        Ok((files, located.rewritten(&delivery.version, location.range.is_some()).await?))
    }

    /// The revision that was last rolled out to the end, unless that is the spec's.
    async fn last_good(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
        summaries: &mut Summaries<'_>,
    ) -> Result<Option<StoredRevision>, PollError> {
        let good =
            history::last_good(&replica_set.status).filter(|good| *good.revision != *replica_set.revision_id);
        let Some(entry) = good else { return Ok(None) };
        let good = match self.archive.load((key, &replica_set.uid), entry).await {
            // Only fanout may look for a revision where version 0.1.0 has stored it.
            Err(kube::Error::Api(refusal)) if refusal.is_forbidden() => None,
            loaded => loaded.context("reading the last good revision")?,
        };
        match good {
            Some(revision) => summaries.of_revision(&revision).await.map(Some),
            None => Ok(Some(StoredRevision::lost())),
        }
    }

    async fn write(&self, attempt: &Attempt<'_>, template: &NewTemplate) -> Result<(), PollError> {
        for _ in 0..ATTEMPTS {
            let live = self.live(attempt).await?;
            let patch = template.patch(&live.data["spec"]["manifestWorkTemplate"]);
            let written =
                self.replica_sets.merge(attempt.key, Preconditions::of(&live.metadata), patch).await;
            if written.context("writing the template")?.is_written() {
                return Ok(());
            }
        }
        Err(PollError::Outdated)
    }

    /// The replica set, if its spec is still the one that the version was rendered for.
    async fn live(&self, Attempt { key, replica_set, .. }: &Attempt<'_>) -> Result<DynamicObject, PollError> {
        let live = self.replica_sets.get::<DynamicObject>(key).await.context("reading the replica set")?;
        let is_same = |live: &DynamicObject| {
            let metadata = &live.metadata;
            (metadata.uid.as_ref(), metadata.generation)
                == (Some(&replica_set.uid), Some(replica_set.generation))
        };
        live.filter(is_same).ok_or(PollError::Outdated)
    }
}
