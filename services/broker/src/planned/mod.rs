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
use windrose_cloudevents::work::{StatusReport, is_derived};
use windrose_controller::{Queue, QueueRunner, Requeue, WatchEvent};
use windrose_grpc_server::SharedReads;
use windrose_hub_cache::BundleStore;
use windrose_shards::{ClusterReport, ReportOrder, Shard, ShardIndex, ShardKey, ShardStore, bucket_of};
use windrose_telemetry::Readiness;

use self::desired::{desired_work, placeholder, placeholder_version, uid_of, version_of};
use self::relevance::ReportRelevance;
use self::status_batcher::StatusBatcher;
use crate::source::{ObjectVersion, Source, SourceObject};
use crate::subscriptions::Subscriptions;

/// How many status shards are written at once. A worker stays occupied during the pause that follows its write.
const STATUS_WORKERS: usize = 256;

/// Caches the shards for the feeds, and stores agents' reports in the status shards.
pub(crate) struct PlannedWorks {
    store: ShardStore,
    shards: RwLock<ShardIndex>,
    status_batcher: StatusBatcher,
    /// Live reads of the plan shards, by bucket. They are shared because a deletion makes every feed of the fleet
    /// read at once.
    live_reads: SharedReads<u8, Arc<ShardIndex>>,
    subscriptions: Arc<Subscriptions>,
    bundles: BundleStore,
    /// The clusters that wait for a bundle's manifests inline.
    inline_queue: Queue<Arc<str>>,
}

/// The receiving ends of the queues of [`PlannedWorks`].
pub(crate) struct PlannedRunners {
    status: QueueRunner<ShardKey>,
    inline: QueueRunner<Arc<str>>,
}

impl PlannedWorks {
    /// Pass the runners to [`PlannedWorks::run`].
    pub(crate) fn new(client: &Client, subscriptions: &Arc<Subscriptions>) -> (Arc<Self>, PlannedRunners) {
        let (status_batcher, status) = StatusBatcher::new();
        let (inline_queue, inline) = Queue::new("inline-bundles");
        let store = ShardStore::new(client, client.default_namespace());
        (
            Arc::new(Self {
                store,
                shards: Default::default(),
                status_batcher,
                live_reads: Default::default(),
                subscriptions: subscriptions.clone(),
                bundles: BundleStore::new(client, client.default_namespace()),
                inline_queue,
            }),
            PlannedRunners { status, inline },
        )
    }

    /// Runs the watch and the status writes. `synced` is unready from this call until the initial list is cached.
    pub(crate) fn run(&self, runners: PlannedRunners, synced: &Readiness) -> impl Future + use<'_> {
        let watching = self.store.feed(synced, |event| self.index(event));
        let writing = runners
            .status
            .run(STATUS_WORKERS, |shard_key| self.status_batcher.write(&self.store, &self.shards, shard_key));
        // With one worker, the clusters that wait for a bundle share one read.
        let inlining = runners.inline.run(1, |cluster| self.load_inline_bundles(cluster));
        futures::future::join3(watching, writing, inlining)
    }

    async fn load_inline_bundles(&self, cluster: Arc<str>) -> anyhow::Result<Requeue> {
        let works: Vec<_> = self.shards.read().on_cluster(&cluster).collect();
        let mut outcome = Ok(Requeue::OnChange);
        for work in &works {
            let Some(revision) = work.lacks_contents() else { continue };
            match self.bundles.open(&work.replica_set.namespace, work.bundle_name().unwrap_or_default()).await
            {
                Ok(bundle) => revision.set_contents(bundle),
                Err(error) => outcome = Err(error.into()),
            }
        }
        if outcome.is_ok() {
            self.subscriptions.mark_dirty(&cluster, DataType::Works);
        }
        outcome
    }

    /// The name of the work that the report is about, if that is a planned work. The work may not be in this
    /// replica's cache yet.
    pub(crate) fn work_name_of(&self, cluster: &str, report: &StatusReport) -> Option<Arc<str>> {
        let has_uid = |name: &str| uid_of(cluster, name) == report.uid;
        match report.metadata.name.as_deref() {
            _ if !is_derived(&report.uid) => None,
            Some(name) => has_uid(name).then(|| name.into()),
            None => {
                self.shards.read().on_cluster(cluster).map(|work| work.key.name).find(|name| has_uid(name))
            }
        }
    }

    fn index(&self, event: WatchEvent<Shard>) {
        let Some(change) = self.shards.write().update(event) else { return };
        if change.is_status() {
            self.shards
                .read()
                .unreported(&change)
                .for_each(|cluster| self.subscriptions.request_status(cluster));
        } else {
            change
                .clusters
                .iter()
                .for_each(|cluster| self.subscriptions.mark_dirty(cluster, DataType::Works));
        }
    }

    async fn read_live(&self, cluster: &str) -> anyhow::Result<Vec<ObjectVersion>> {
        let bucket = bucket_of(cluster);
        let read = || async {
            self.store
                .plans_in(bucket)
                .await
                .map(Arc::new)
                .map_err(|error| Status::unavailable(error.to_string()))
        };
        let shards = self.live_reads.get(bucket, Duration::ZERO, read).await;
        let shards =
            shards.map_err(|status| anyhow::anyhow!("reading the plan shards: {}", status.message()))?;
        let unreadable =
            shards.unreadable_plans_on(cluster).map(|(name, _)| placeholder_version(cluster, name));
        let planned =
            shards.on_cluster(cluster).map(|work| version_of(&uid_of(cluster, &work.key.name), &work));
        Ok(planned.chain(unreadable).collect())
    }

    /// Like [`WorkSource::report`](crate::source::WorkSource::report), for the planned work `name`.
    pub(crate) async fn store_report(
        &self,
        (cluster, name): (&str, &str),
        report: &StatusReport,
        epoch: Option<i64>,
    ) -> anyhow::Result<()> {
        let work = self.shards.read().on_cluster(cluster).find(|work| *work.key.name == *name);
        let version = work.as_ref().map(|work| version_of(&report.uid, work));
        let mut relevance = version.as_ref().map(|planned| ReportRelevance::of(report, planned));
        // Another replica may have sent a work that this one has yet to see. Then the agent must try again.
        if matches!(relevance, None | Some(ReportRelevance::Ahead)) {
            let live = self.read_live(cluster).await?.into_iter().find(|live| *live.uid == *report.uid);
            anyhow::ensure!(
                live.is_none() || live == version,
                "work {cluster}/{name}: this replica's cache is behind the plan shard"
            );
            relevance = relevance.filter(|_| live.is_some());
        }
        let Some((work, relevance)) = work.zip(relevance) else { return Ok(()) };
        let generation = work.entry.assignment.generation;
        let order = ReportOrder::new(epoch, report.sequence);
        let cluster_report = match relevance {
            ReportRelevance::Outdated => return Ok(()),
            ReportRelevance::Deleted => ClusterReport::deleted(generation, order),
            ReportRelevance::Ahead => ClusterReport::ahead_of(generation, order),
            ReportRelevance::Current => {
                let template = work.template.as_ref().with_context(|| {
                    format!("work {cluster}/{name}: this replica has not cached its revision yet")
                })?;
                ClusterReport::of(&report.status, generation, template.content.has_health_rule(), order)
            }
        };
        self.status_batcher
            .submit(ShardKey::of(&work.replica_set, cluster), &work.key.namespace, cluster_report)
            .await
    }
}

impl Source for PlannedWorks {
    fn list_cached(&self, cluster: &str) -> Vec<Arc<SourceObject>> {
        let shards = self.shards.read();
        let unreadable = shards.unreadable_plans_on(cluster).map(|(name, _)| placeholder(cluster, name));
        shards.on_cluster(cluster).map(desired_work).chain(unreadable).map(Arc::new).collect()
    }

    fn list_live<'a>(&'a self, cluster: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<ObjectVersion>>> {
        Box::pin(self.read_live(cluster))
    }

    fn prepare(&self, cluster: &str, desired: &SourceObject) {
        if desired.bundle.is_some() {
            self.inline_queue.add(cluster.into());
        } else {
            tracing::warn!(
                cluster,
                work = &*desired.name,
                "not sending a work: its plan shard or its revision cannot be read"
            );
        }
    }
}
