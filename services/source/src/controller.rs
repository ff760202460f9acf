//! Polls the source of each replica set, and reports the outcome in `status.source`.

mod confirmation;
mod deliver;

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::Client;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;
use windrose_api::work::{ManifestWorkReplicaSet, Source, SourcePhase, SourceStatus};
use windrose_controller::{Key, Objects, Peers, Queue, Requeue, Watch, WatchEvent};
use windrose_hub_cache::{BundleStore, RevisionArchive, merge_patch};
use windrose_telemetry::Readiness;

use self::deliver::Commit;
use crate::Options;
use crate::git::{Busy, Credentials, Repositories, SharedRepository};
use crate::replica_set::SourcedReplicaSet;

/// Each slow repository takes at most one.
const WORKERS: usize = 64;
const DEFAULT_INTERVAL_SECONDS: u32 = 60;
/// How soon to look again at a repository that is busy. Those who wait must not all come back at once.
const BUSY_RETRY_MILLIS: Range<u64> = 50..500;
/// A commit that has failed to render is tried again after this, since a limit on time may have been the cause.
const RENDER_RETRY_INTERVAL: Duration = Duration::from_secs(5 * 60);

/// The controller of the replica sets that have a source.
pub(crate) struct SourceController {
    client: Client,
    replica_sets: Objects,
    secrets: Objects,
    bundles: BundleStore,
    archive: RevisionArchive,
    repositories: Repositories,
    kustomize: PathBuf,
    states: Mutex<HashMap<Key, PollState>>,
}

/// A replica set, with what this process remembers of its last poll.
#[derive(Clone)]
struct PollState {
    replica_set: Arc<SourcedReplicaSet>,
    /// When its source or its request for a refresh was first seen. An earlier listing is too old for it.
    requested: Instant,
    /// Keeps the clone between polls.
    repository: Option<Arc<SharedRepository>>,
    /// The status for the last commit that was rendered, and when. It holds for one generation and one refresh.
    rendered: Option<(SourceStatus, Instant)>,
}

/// Why a poll has ended early.
enum PollError {
    /// The source cannot be used. The status says why, and the next poll tries again.
    Source(String),
    Busy,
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
            bundles: BundleStore::new(client, namespace),
            archive: RevisionArchive::new(client, namespace),
            repositories: Repositories::new(&options.allowed_networks),
            kustomize: options.kustomize,
            states: Mutex::default(),
        }
    }

    /// Reconciles this replica's share of the replica sets, for as long as the future is polled.
    pub(crate) fn run<'a>(
        &'a self,
        readiness: &Readiness,
        peers: &'a Peers,
    ) -> impl Future<Output = ()> + use<'a> {
        let (queue, runner) = Queue::new("sources");
        let watch = Watch::of::<ManifestWorkReplicaSet>(&self.client)
            .feed(readiness, move |event| self.update(event, &queue));
        let runner =
            runner.shared(peers, || self.states.lock().keys().cloned().collect()).on_unowned(|key| {
                self.remember(key, |state| state.repository = None);
                Requeue::OnChange
            });
        async {
            tokio::join!(watch, runner.run(WORKERS, |key| self.reconcile(key)));
        }
    }

    fn update(&self, event: WatchEvent<SourcedReplicaSet>, queue: &Queue<Key>) {
        let mut states = self.states.lock();
        match event {
            WatchEvent::Seen(key, new) if new.source.is_some() || new.status.is_some() => {
                let is_same_request = |state: &PollState| {
                    let old = &state.replica_set;
                    (&old.uid, &old.source, &old.refresh, &old.confirmed)
                        == (&new.uid, &new.source, &new.refresh, &new.confirmed)
                };
                let old = states.remove(&key);
                let url =
                    |replica_set: &SourcedReplicaSet| Some(replica_set.source.as_ref()?.git.url.clone());
                let repository = old
                    .as_ref()
                    .filter(|old| url(&old.replica_set) == url(&new))
                    .and_then(|old| old.repository.clone());
                let old = old.filter(is_same_request);
                // The rollout's progress changes the rest of its status all the time.
                if old.as_ref().is_none_or(|old| {
                    (old.replica_set.generation, &old.replica_set.status) != (new.generation, &new.status)
                }) {
                    queue.add(key.clone());
                }
                let requested = old.as_ref().map_or_else(Instant::now, |old| old.requested);
                let rendered = old.and_then(|old| old.rendered);
                states.insert(key, PollState { replica_set: Arc::new(new), requested, repository, rendered });
            }
            WatchEvent::Seen(key, _) | WatchEvent::Unreadable(key, _) | WatchEvent::Gone(key) => {
                states.remove(&key);
            }
            WatchEvent::Synced | WatchEvent::Interrupted(_) => {}
        }
    }

    async fn reconcile(&self, key: Key) -> Result<Requeue> {
        let state = self.states.lock().get(&key).cloned();
        let Some(state) = state.filter(|state| !state.replica_set.terminating) else {
            return Ok(Requeue::OnChange);
        };
        let replica_set = &*state.replica_set;
        let Some(source) = &replica_set.source else {
            let is_cleared = self.write_status(&key, None).await?;
            return Ok(if is_cleared { Requeue::OnChange } else { Requeue::WHEN_CAUGHT_UP });
        };
        let interval =
            Duration::from_secs(source.interval_seconds.unwrap_or(DEFAULT_INTERVAL_SECONDS).into());
        let mut next_poll = Instant::now() + interval;
        let mut status = SourceStatus {
            observed_generation: replica_set.generation,
            observed_refresh: replica_set.refresh.clone(),
            ..SourceStatus::default()
        };
        match self.poll(&key, &state, (source, interval), &mut status, &mut next_poll).await {
            Ok(()) => {}
            Err(PollError::Source(message)) => {
                status = SourceStatus { phase: SourcePhase::Failed, message, ..status };
            }
            Err(PollError::Busy) => {
                return Ok(Requeue::After(Duration::from_millis(fastrand::u64(BUSY_RETRY_MILLIS))));
            }
            Err(PollError::Outdated) => return Ok(Requeue::WHEN_CAUGHT_UP),
            Err(PollError::Hub(error)) => return Err(error),
        }
        match self.write_status(&key, Some(&status)).await? {
            true => Ok(Requeue::After(next_poll.saturating_duration_since(Instant::now()))),
            false => Ok(Requeue::WHEN_CAUGHT_UP),
        }
    }

    /// Fills in `status` and `next_poll` as far as it gets.
    async fn poll(
        &self,
        key: &Key,
        state: &PollState,
        (source, interval): (&Source, Duration),
        status: &mut SourceStatus,
        next_poll: &mut Instant,
    ) -> Result<(), PollError> {
        // This saves reading the Secret at each retry.
        if state.repository.as_ref().is_some_and(|shared| shared.is_busy()) {
            return Err(PollError::Busy);
        }
        let shared = self.repositories.open(&source.git.url, self.credentials(key, source).await?)?;
        self.remember(key, |state| state.repository = Some(shared.clone()));
        let refs;
        (refs, *next_poll) = shared.refs(state.requested, interval).await?;
        let refs = refs?;
        let version = refs.resolve(&source.git)?;
        status.commit = Some(version.commit.clone());
        let is_current = |(known, since): &&(SourceStatus, Instant)| {
            (known.observed_generation, &known.observed_refresh, &known.commit)
                == (status.observed_generation, &status.observed_refresh, &status.commit)
                && (known.phase != SourcePhase::Failed || since.elapsed() < RENDER_RETRY_INTERVAL)
        };
        if let Some((known, _)) = state.rendered.as_ref().filter(is_current) {
            status.clone_from(known);
            return Ok(());
        }
        let commit =
            Commit { key, replica_set: &state.replica_set, source, shared: &shared, refs: &refs, version };
        *status = self.deliver(commit, status.clone()).await?;
        self.remember(key, |state| state.rendered = Some((status.clone(), Instant::now())));
        Ok(())
    }

    async fn credentials(&self, key: &Key, source: &Source) -> Result<Credentials, PollError> {
        let Some(name) = &source.git.secret_name else { return Ok(Credentials::default()) };
        let secret = self.secrets.get(&Key::new(key.namespace.clone(), name.as_str())).await;
        let missing = || format!("the Secret {name} is missing from the rollout's hub namespace");
        Ok(Credentials::from_secret(secret.context("reading the source's Secret")?.ok_or_else(missing)?)?)
    }

    /// Returns false if the cache is behind.
    async fn write_status(&self, key: &Key, status: Option<&SourceStatus>) -> Result<bool> {
        let Some(cached) = self.states.lock().get(key).map(|state| state.replica_set.clone()) else {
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

    fn remember(&self, key: &Key, change: impl FnOnce(&mut PollState)) {
        self.states.lock().get_mut(key).map(change);
    }
}

impl From<String> for PollError {
    fn from(problem: String) -> Self {
        Self::Source(problem)
    }
}

impl From<Busy> for PollError {
    fn from(_: Busy) -> Self {
        Self::Busy
    }
}

impl From<anyhow::Error> for PollError {
    fn from(error: anyhow::Error) -> Self {
        Self::Hub(error)
    }
}
