//! The works of direct delivery, as a source. Any replica derives them from the plan's pages.

mod bearing;
mod offer;
mod scribe;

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

use self::bearing::Bearing;
use self::offer::{offer, placeholder, stamp, stamp_in_doubt, uid_of};
use self::scribe::Scribe;
use crate::lines::Lines;
use crate::source::{Offer, Source, Stamp};

/// Pages written at once. A writer keeps its place during the pause that follows.
const PAGES_AT_ONCE: usize = 256;

pub(crate) struct PlannedWorks {
    store: Store,
    pages: RwLock<Pages>,
    scribe: Scribe,
    /// By bucket. A deletion sends a whole fleet here at once.
    live: SharedReads<u8, Arc<Pages>>,
    lines: Arc<Lines>,
}

impl PlannedWorks {
    /// Pass the runner to [`PlannedWorks::run`].
    pub(crate) fn new(client: &Client, lines: &Arc<Lines>) -> (Arc<Self>, Runner<Slot>) {
        let (scribe, runner) = Scribe::new();
        let store = Store::new(client, client.default_namespace());
        let (pages, live) = Default::default();
        (Arc::new(Self { store, pages, scribe, live, lines: lines.clone() }), runner)
    }

    /// `listed` waits from this call for the first listing.
    pub(crate) fn run(&self, due: Runner<Slot>, listed: &Readiness) -> impl Future + use<'_> {
        let following = self.store.feed(listed, |change| self.index(change));
        let writing = due.run(PAGES_AT_ONCE, |slot| self.scribe.write(&self.store, &self.pages, slot));
        futures::future::join(following, writing)
    }

    /// The name of the work that the report is about, if that is a planned one. This replica may have
    /// yet to see it.
    pub(crate) fn subject_of(&self, cluster: &str, report: &Report) -> Option<Arc<str>> {
        let is_it = |name: &str| uid_of(cluster, name) == report.uid;
        match report.metadata.name.as_deref() {
            _ if !is_derived(&report.uid) => None,
            Some(name) => is_it(name).then(|| name.into()),
            None => self.pages.read().on_cluster(cluster).map(|it| it.key.name).find(|name| is_it(name)),
        }
    }

    fn index(&self, change: Change<Page>) {
        let Some(news) = self.pages.write().update(change) else { return };
        if news.is_status() {
            self.pages.read().unreported(&news).for_each(|cluster| self.lines.ask_status(cluster));
        } else {
            news.clusters.iter().for_each(|cluster| self.lines.wake(cluster, DataType::Works));
        }
    }

    async fn read(&self, cluster: &str) -> anyhow::Result<Vec<Stamp>> {
        let bucket = bucket_of(cluster);
        let read = || async {
            self.store.plans_in(bucket).await.map(Arc::new).map_err(|it| Status::unavailable(it.to_string()))
        };
        let pages = self.live.get(bucket, Duration::ZERO, read).await;
        let pages = pages.map_err(|it| anyhow::anyhow!("reading the plans: {}", it.message()))?;
        let in_doubt = pages.in_doubt_on(cluster).map(|(name, _)| stamp_in_doubt(cluster, name));
        let planned = pages.on_cluster(cluster).map(|it| stamp(&uid_of(cluster, &it.key.name), &it));
        Ok(planned.chain(in_doubt).collect())
    }

    /// As [`WorkSource::report`](crate::source::WorkSource::report), for the report's subject.
    pub(crate) async fn keep(
        &self,
        (cluster, name): (&str, &str),
        report: &Report,
        epoch: Option<i64>,
    ) -> anyhow::Result<()> {
        let work = self.pages.read().on_cluster(cluster).find(|it| *it.key.name == *name);
        let stamp = work.as_ref().map(|it| stamp(&report.uid, it));
        let mut bearing = stamp.as_ref().map(|it| Bearing::of(report, it));
        // Another replica may have sent a work that this one has yet to see. Then the agent must try again.
        if matches!(bearing, None | Some(Bearing::Ahead)) {
            let live = self.read(cluster).await?.into_iter().find(|it| *it.uid == *report.uid);
            anyhow::ensure!(live.is_none() || live == stamp, "this replica is behind the plan");
            bearing = bearing.filter(|_| live.is_some());
        }
        let Some((work, bearing)) = work.zip(bearing) else { return Ok(()) };
        let generation = work.entry.order.generation;
        let heard = Heard::new(epoch, report.sequence);
        let answer = match bearing {
            Bearing::Outdated => return Ok(()),
            Bearing::Deleted => Answer::deleted(generation, heard),
            Bearing::Ahead => Answer::ahead_of(generation, heard),
            Bearing::Current => {
                let template = work.template.as_ref().context("this replica has yet to see the revision")?;
                Answer::of(&report.status, generation, template.content.has_health_rule(), heard)
            }
        };
        self.scribe.keep(Slot::of(&work.set, cluster), &work.key.namespace, answer).await
    }
}

impl Source for PlannedWorks {
    fn offers(&self, cluster: &str) -> Vec<Arc<Offer>> {
        let pages = self.pages.read();
        let in_doubt = pages.in_doubt_on(cluster).map(|(name, _)| placeholder(cluster, name));
        pages.on_cluster(cluster).map(offer).chain(in_doubt).map(Arc::new).collect()
    }

    fn stored<'a>(&'a self, cluster: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<Stamp>>> {
        Box::pin(self.read(cluster))
    }
}
