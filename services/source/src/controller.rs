//! Polls the source of each replica set, and reports the outcome in `status.source`.

mod cache;
mod deliver;
mod gather;
mod references;
mod summaries;
mod variants;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::Client;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;
use windrose_api::work::{ManifestWorkReplicaSet, Source, SourcePhase, SourceStatus};
use windrose_controller::{Key, Objects, Peers, Queue, Requeue};
use windrose_hub_cache::{BundleStore, RevisionArchive, merge_patch};
use windrose_telemetry::Readiness;

pub(crate) use self::cache::Cache;
use self::cache::{Outcome, PollState};
use self::deliver::Attempt;
use crate::Options;
use crate::fetch::{FetchError, Location, LocationKind, Poll, Repositories, SourceVersion};
use crate::helm::CredentialValues;

/// Each slow repository takes at most one.
const WORKERS: usize = 64;
const DEFAULT_INTERVAL_SECONDS: u32 = 60;
/// How soon to look again at a repository that is busy. Those who wait must not all come back at once.
const BUSY_RETRY_MILLIS: Range<u64> = 50..500;
/// A version that has failed to render is tried again after this, since a limit on time may have been the cause.
const RENDER_RETRY_INTERVAL: Duration = Duration::from_secs(5 * 60);

/// The controller of the replica sets that have a source.
pub(crate) struct SourceController {
    client: Client,
    replica_sets: Objects,
    secrets: Objects,
    config_maps: Objects,
    bundles: BundleStore,
    archive: RevisionArchive,
    repositories: Repositories,
    options: Options,
    pub cache: Arc<Mutex<Cache>>,
}

/// Why a poll has ended early.
enum PollError {
    /// The source, or something that it names, cannot be had. The status says why, and the next poll tries again.
    Fetch(String),
    /// The files and the values give no objects to roll out. The same would come of trying again.
    Render(String),
    Busy,
    /// The chart depends on the clusters, and its placements are still being scheduled.
    Unscheduled,
    /// The replica set has changed meanwhile.
    Outdated,
    /// A request to the hub has failed.
    Hub(anyhow::Error),
}

impl SourceController {
    /// `namespace` is the one that Windrose runs in.
    pub(crate) fn new(client: &Client, namespace: &str, options: Options) -> Self {
        Self {
            client: client.clone(),
            replica_sets: Objects::of::<ManifestWorkReplicaSet>(client),
            secrets: Objects::of::<Secret>(client),
            config_maps: Objects::of::<ConfigMap>(client),
            bundles: BundleStore::new(client, namespace),
            archive: RevisionArchive::new(client, namespace),
            repositories: Repositories::new(&options.allowed_networks),
            options,
            cache: Arc::default(),
        }
    }

    /// Reconciles this replica's share of the replica sets, for as long as the future is polled.
    pub(crate) fn run<'a>(
        &'a self,
        readiness: &Readiness,
        peers: &'a Peers,
    ) -> impl Future<Output = ()> + use<'a> {
        let (queue, runner) = Queue::new("sources");
        let watches = cache::watch(&self.client, readiness, &self.cache, &queue);
        let runner = runner.shared(peers, || self.cache.lock().keys()).on_unowned(|key| {
            self.cache.lock().remember(key, PollState::forget);
            Requeue::OnChange
        });
        async {
            tokio::join!(watches, runner.run(WORKERS, |key| self.reconcile(key)));
        }
    }

    async fn reconcile(&self, key: Key) -> Result<Requeue> {
        let state = self.cache.lock().state(&key);
        let Some(state) = state.filter(|state| !state.replica_set.terminating) else {
            return Ok(Requeue::OnChange);
        };
        let replica_set = &*state.replica_set;
        let Some(source) = &replica_set.source else {
            let is_cleared = self.write_status(&key, None).await?;
            return Ok(if is_cleared { Requeue::OnChange } else { Requeue::WHEN_CAUGHT_UP });
        };
        let retry_soon = Requeue::After(Duration::from_millis(fastrand::u64(BUSY_RETRY_MILLIS)));
        // This saves reading the Secrets at each retry.
        if state.repositories.iter().any(|shared| shared.is_busy()) {
            return Ok(retry_soon);
        }
        let interval =
            Duration::from_secs(source.interval_seconds.unwrap_or(DEFAULT_INTERVAL_SECONDS).into());
        let mut poll = Poll::new(state.requested, interval);
        let mut status = SourceStatus {
            observed_generation: replica_set.generation,
            observed_source: Some(source.hash()),
            observed_refresh: replica_set.refresh.clone(),
            ..SourceStatus::default()
        };
        let polled = self.poll(&key, &state, source, &mut poll, &mut status).await;
        let next_poll =
            Requeue::After(poll.next.map_or(interval, |next| next.saturating_duration_since(Instant::now())));
        self.cache.lock().remember(&key, |state| state.repositories = poll.repositories);
        match polled {
            Ok(()) => {}
            Err(PollError::Fetch(message) | PollError::Render(message)) => {
                status = SourceStatus { phase: SourcePhase::Failed, message, ..status };
            }
            Err(PollError::Busy) => return Ok(retry_soon),
            Err(PollError::Unscheduled) => return Ok(next_poll),
            Err(PollError::Outdated) => return Ok(Requeue::WHEN_CAUGHT_UP),
            Err(PollError::Hub(error)) => return Err(error),
        }
        Ok(if self.write_status(&key, Some(&status)).await? { next_poll } else { Requeue::WHEN_CAUGHT_UP })
    }

    /// Fills in `status` as far as it gets.
    async fn poll(
        &self,
        key: &Key,
        state: &PollState,
        source: &Source,
        poll: &mut Poll,
        status: &mut SourceStatus,
    ) -> Result<(), PollError> {
        let replica_set = &*state.replica_set;
        let location = Location::of(source);
        let credentials = self.credentials(key, location.secret_name.as_deref()).await?;
        let located = match location.kind {
            LocationKind::Upload => None,
            _ => Some(self.repositories.locate(&replica_set.pinned(&location), &credentials, poll).await?),
        };
        let uploaded = || SourceVersion { r#ref: Some("upload".to_owned()), digest: location.url.clone() };
        let version = located.as_ref().map_or_else(uploaded, |located| located.version.clone());
        status.latest = Some(version.to_string());
        let referenced = self.referenced_values(key, source).await?;
        let values_hash = windrose_api::hash::of_json(json!(referenced));
        let is_current = |known: &&Arc<Outcome>| {
            (known.status.observed_generation, &known.status.latest, &known.values_hash)
                == (status.observed_generation, &status.latest, &values_hash)
                && (known.status.phase != SourcePhase::Failed || known.time.elapsed() < RENDER_RETRY_INTERVAL)
                && known.clusters.as_ref().is_none_or(|seen| seen.is_current(self.selected_clusters(key)))
        };
        if let Some(known) = state.outcome.as_ref().filter(is_current) {
            status.clone_from(&known.status);
            return Ok(());
        }
        // In a repository with many apps, a commit leaves most of them as they are.
        let ready = state.outcome.as_deref().filter(|known| {
            (known.status.observed_generation, known.status.phase)
                == (status.observed_generation, SourcePhase::Ready)
                && source.public_keys.is_empty()
        });
        if let Some((known @ Outcome { only_path: Some(path), .. }, located)) = ready.zip(located.as_ref())
            && located.is_same_at(&known.digest, path).await?
        {
            status.message.clone_from(&known.status.message);
            let outcome = Outcome { status: status.clone(), digest: version.digest, ..known.clone() };
            self.cache.lock().remember_outcome(key, replica_set, outcome);
            return Ok(());
        }
        let mut attempt = Attempt {
            key,
            replica_set,
            source,
            location,
            credentials,
            located,
            version,
            referenced,
            remembered: CredentialValues::new(),
            dependencies: poll.another(),
            only_path: None,
            clusters: None,
        };
        *status = match self.deliver(&mut attempt, status.clone()).await {
            Err(PollError::Render(message)) => {
                SourceStatus { phase: SourcePhase::Failed, message, ..status.clone() }
            }
            delivered => delivered?,
        };
        let outcome = Outcome {
            status: status.clone(),
            time: Instant::now(),
            values_hash,
            digest: attempt.version.digest,
            only_path: attempt.only_path,
            clusters: attempt.clusters,
            _dependencies: attempt.dependencies.repositories,
        };
        self.cache.lock().remember_outcome(key, replica_set, outcome);
        Ok(())
    }

    /// Returns false if the cache is behind.
    async fn write_status(&self, key: &Key, status: Option<&SourceStatus>) -> Result<bool> {
        let Some(cached) = self.cache.lock().state(key).map(|state| state.replica_set) else {
            return Ok(true);
        };
        if cached.status.as_ref() == status {
            return Ok(true);
        }
        if status.is_some_and(|status| status.observed_generation != cached.generation) {
            return Ok(false);
        }
        if let Some(failed) = status.filter(|status| status.phase == SourcePhase::Failed) {
            tracing::warn!(rollout = %key, cause = failed.message, "the source is not rolled out");
        }
        let fields = merge_patch::between(&json!({"source": cached.status}), &json!({"source": status}));
        let written = self.replica_sets.merge_status(key, cached.preconditions(), fields).await;
        Ok(written.context("updating the source's status")?.is_written())
    }
}

impl From<String> for PollError {
    fn from(problem: String) -> Self {
        Self::Render(problem)
    }
}

impl From<FetchError> for PollError {
    fn from(error: FetchError) -> Self {
        match error {
            FetchError::Busy => Self::Busy,
            FetchError::Failed(problem) => Self::Fetch(problem),
        }
    }
}

impl From<anyhow::Error> for PollError {
    fn from(error: anyhow::Error) -> Self {
        Self::Hub(error)
    }
}
