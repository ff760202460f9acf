//! The source of planned works: those of direct delivery, which any replica derives from the plan shards.

mod desired;
mod relevance;
mod status_batcher;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::future::BoxFuture;
use kube::Client;
use parking_lot::RwLock;
use tonic::Status;
use windrose_cloudevents::DataType;
use windrose_cloudevents::work::{Report, is_derived};
use windrose_controller::{Change, Runner};
use windrose_grpc_server::SharedReads;
use windrose_shards::{Answer, Heard, Page, Pages, Slot, Store, bucket_of};
use windrose_telemetry::Readiness;

use self::desired::{offer, placeholder, stamp, stamp_in_doubt, uid_of};
use self::relevance::Bearing;
use self::status_batcher::Scribe;
use crate::source::{Offer, Source, Stamp};
use crate::subscriptions::Lines;

/// How many status shards are written at once. A worker stays occupied during the pause that follows its write.
const PAGES_AT_ONCE: usize = 256;

/// Caches the shards for the feeds, and stores agents' reports in the status shards.
pub(crate) struct PlannedWorks {
    store: Store,
    pages: RwLock<Pages>,
    scribe: Scribe,
    /// Live reads of the plan shards, by bucket. They are shared because a deletion makes every feed of the fleet
    /// read at once.
    live: SharedReads<u8, Arc<Pages>>,
    lines: Arc<Lines>,
}

impl PlannedWorks {
    /// Pass the runner to [`PlannedWorks::run`].
    pub(crate) fn new(client: &Client, subscriptions: &Arc<Lines>) -> (Arc<Self>, Runner<Slot>) {
        let (status_batcher, runner) = Scribe::new();
        let store = Store::new(client, client.default_namespace());
        let (shards, live_reads) = Default::default();
        (
            Arc::new(Self {
                store,
                pages: shards,
                scribe: status_batcher,
                live: live_reads,
                lines: subscriptions.clone(),
            }),
            runner,
        )
    }

    /// Runs the watch and the status writes. `synced` is unready from this call until the initial list is cached.
    pub(crate) fn run(&self, runner: Runner<Slot>, synced: &Readiness) -> impl Future + use<'_> {
        let watching = self.store.feed(synced, |event| self.index(event));
        let writing =
            runner.run(PAGES_AT_ONCE, |shard_key| self.scribe.write(&self.store, &self.pages, shard_key));
        futures::future::join(watching, writing)
    }

    /// The name of the work that the report is about, if that is a planned work. The work may not be in this
    /// replica's cache yet.
    pub(crate) fn subject_of(&self, cluster: &str, report: &Report) -> Option<Arc<str>> {
        let has_uid = |name: &str| uid_of(cluster, name) == report.uid;
        match report.metadata.name.as_deref() {
            _ if !is_derived(&report.uid) => None,
            Some(name) => has_uid(name).then(|| name.into()),
            None => {
                self.pages.read().on_cluster(cluster).map(|work| work.key.name).find(|name| has_uid(name))
            }
        }
    }

    fn index(&self, event: Change<Page>) {
        let Some(change) = self.pages.write().update(event) else { return };
        if change.is_status() {
            self.pages.read().unreported(&change).for_each(|cluster| self.lines.ask_status(cluster));
        } else {
            change.clusters.iter().for_each(|cluster| self.lines.wake(cluster, DataType::Works));
        }
    }

    async fn read(&self, cluster: &str) -> anyhow::Result<Vec<Stamp>> {
        let bucket = bucket_of(cluster);
        let read = || async {
            self.store
                .plans_in(bucket)
                .await
                .map(Arc::new)
                .map_err(|error| Status::unavailable(error.to_string()))
        };
        let shards = self.live.get(bucket, Duration::ZERO, read).await;
        let shards =
            shards.map_err(|status| anyhow::anyhow!("reading the plan shards: {}", status.message()))?;
        let unreadable = shards.in_doubt_on(cluster).map(|(name, _)| stamp_in_doubt(cluster, name));
        let planned = shards.on_cluster(cluster).map(|work| stamp(&uid_of(cluster, &work.key.name), &work));
        Ok(planned.chain(unreadable).collect())
    }

    /// Like [`WorkSource::report`](crate::source::WorkSource::report), for the planned work `name`.
    pub(crate) async fn keep(
        &self,
        (cluster, name): (&str, &str),
        report: &Report,
        epoch: Option<i64>,
    ) -> anyhow::Result<()> {
        let work = self.pages.read().on_cluster(cluster).find(|work| *work.key.name == *name);
        let version = work.as_ref().map(|work| stamp(&report.uid, work));
        let mut relevance = version.as_ref().map(|planned| Bearing::of(report, planned));
        // Another replica may have sent a work that this one has yet to see. Then the agent must try again.
        if matches!(relevance, None | Some(Bearing::Ahead)) {
            let live = self.read(cluster).await?.into_iter().find(|live| *live.uid == *report.uid);
            anyhow::ensure!(
                live.is_none() || live == version,
                "work {cluster}/{name}: this replica's cache is behind the plan shard"
            );
            relevance = relevance.filter(|_| live.is_some());
        }
        let Some((work, relevance)) = work.zip(relevance) else { return Ok(()) };
        let generation = work.entry.order.generation;
        let order = Heard::new(epoch, report.sequence);
        let cluster_report = match relevance {
            Bearing::Outdated => return Ok(()),
            Bearing::Deleted => Answer::deleted(generation, order),
            Bearing::Ahead => Answer::ahead_of(generation, order),
            Bearing::Current => {
                let template = work.template.as_ref().with_context(|| {
                    format!("work {cluster}/{name}: this replica has not cached its revision yet")
                })?;
                Answer::of(&report.status, generation, template.content.has_health_rule(), order)
            }
        };
        self.scribe.keep(Slot::of(&work.set, cluster), &work.key.namespace, cluster_report).await
    }
}

impl Source for PlannedWorks {
    fn list_cached(&self, cluster: &str) -> Vec<Arc<Offer>> {
        let shards = self.pages.read();
        let unreadable = shards.in_doubt_on(cluster).map(|(name, _)| placeholder(cluster, name));
        shards.on_cluster(cluster).map(offer).chain(unreadable).map(Arc::new).collect()
    }

    fn list_live<'a>(&'a self, cluster: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<Stamp>>> {
        Box::pin(self.read(cluster))
    }
}
