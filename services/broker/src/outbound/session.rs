//! One connection to the external server.
//!
//! A cluster gets a feed once its agent has sent an event, or once it has a planned work. ManifestWorks alone start
//! no feed: their agent may read them from the Kubernetes API, and then they should not leave the hub.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::sleep;
use windrose_api::cluster::check_cluster_name;
use windrose_cloudevents::resync::{SpecResync, StatusResync};
use windrose_cloudevents::work::StatusReport;
use windrose_cloudevents::{Action, DataType, Event, OUTBOUND_SOURCE, Publisher, RECONNECT, Subresource};

use super::OutboundSource;
use super::reports::ReportWriter;
use crate::feed::Feed;
use crate::source::WorkSource;
use crate::subscriptions::Subscription;

/// How long an agent gets to list the works that it has, before it is sent everything.
const RESYNC_GRACE_PERIOD: Duration = Duration::from_secs(2);
/// How often one event is tried before the feed goes on to the cluster's other works.
const ATTEMPTS: u32 = 4;

/// The feeds and the agents' state that last as long as one connection.
pub(super) struct OutboundSession<'a> {
    outbound: &'a OutboundSource,
    works: &'a Arc<dyn WorkSource>,
    reports: &'a ReportWriter,
    publisher: Arc<Publisher>,
    subscriptions: HashMap<String, Arc<Subscription>>,
    /// When each agent last asked for a resync, as it does on connecting, or else sent its first event.
    epochs: HashMap<String, i64>,
    /// The clusters that have been asked for their status. `None` if one broadcast has asked them all.
    status_requested: Option<HashSet<Arc<str>>>,
    /// Events are published only in these tasks, because publishing can block until the inbox is read.
    tasks: JoinSet<()>,
}

impl<'a> OutboundSession<'a> {
    /// Connects, and serves until the connection is lost.
    pub(super) async fn run(
        outbound: &'a OutboundSource,
        works: &'a Arc<dyn WorkSource>,
        reports: &'a ReportWriter,
    ) -> Result<Infallible> {
        let (publisher, mut inbox) = outbound.driver.connect(&outbound.role).await?;
        let broadcast = publisher.publish(StatusResync::new([]).event(OUTBOUND_SOURCE, "")).await;
        tracing::info!(
            address = outbound.driver.address(),
            broadcast = broadcast.is_ok(),
            "publishing works"
        );
        outbound.clusters.restart(|cluster| !works.list_cached(cluster).is_empty());
        let mut session = Self {
            outbound,
            works,
            reports,
            publisher: Arc::new(publisher),
            subscriptions: HashMap::new(),
            epochs: HashMap::new(),
            status_requested: broadcast.is_err().then(HashSet::new),
            tasks: JoinSet::new(),
        };
        loop {
            tokio::select! {
                event = inbox.next() => {
                    let event = event?;
                    if let Err(error) = session.receive(&event) {
                        tracing::warn!(?event, %error, "ignoring an event");
                    }
                }
                dirty = outbound.clusters.next_dirty() => dirty.iter().for_each(|cluster| session.on_works_changed(cluster)),
                Some(_) = session.tasks.join_next() => {}
            }
        }
    }

    fn receive(&mut self, event: &Event) -> Result<()> {
        let cluster = event.cluster();
        let now = || Timestamp::now().as_millisecond();
        check_cluster_name(cluster).map_err(|why| anyhow!("the cluster's name {why}"))?;
        match (event.kind.data, event.kind.part, event.kind.action) {
            (DataType::Works, Subresource::Spec, Action::Resync) => {
                let mut request = SpecResync::of(event)?;
                if request.request_id.is_none() {
                    // The agent's list includes other sources' works, and an agent that is not Windrose's would
                    // delete any that we report as missing.
                    let ours: HashSet<_> = self
                        .works
                        .list_cached(cluster)
                        .iter()
                        .map(|desired| desired.version.uid.clone())
                        .collect();
                    request.known.retain(|listed| ours.contains(listed.id.as_str()));
                }
                self.epochs.insert(cluster.to_owned(), now());
                self.ensure_feed(cluster, Some(request));
            }
            (DataType::Works, Subresource::Status, Action::Update | Action::ResyncResponse) => {
                let epoch = *self.epochs.entry(cluster.to_owned()).or_insert_with(now);
                self.reports.add(cluster, StatusReport::of(event)?, epoch);
                self.ensure_feed(cluster, None);
            }
            _ => bail!("an agent cannot send {}", event.kind),
        }
        Ok(())
    }

    /// Asks the cluster's agent for its status if nothing has yet, and starts the feed if the cluster has a planned
    /// work.
    fn on_works_changed(&mut self, cluster: &Arc<str>) {
        if check_cluster_name(cluster).is_err() {
            return;
        }
        if self.status_requested.as_mut().is_some_and(|requested| requested.insert(cluster.clone())) {
            let publisher = self.publisher.clone();
            let event = StatusResync::new([]).event(OUTBOUND_SOURCE, cluster);
            self.tasks.spawn(async move { drop(publish(&publisher, event).await) });
        }
        let is_planned = || self.works.list_cached(cluster).iter().any(|desired| desired.is_planned());
        if !self.subscriptions.contains_key(&**cluster) && is_planned() {
            self.ensure_feed(cluster, None);
        }
    }

    /// Starts the cluster's feed if there is none, and passes the agent's resync request to it.
    fn ensure_feed(&mut self, cluster: &str, request: Option<SpecResync>) {
        if let Some(subscription) = self.subscriptions.get(cluster) {
            return request.into_iter().for_each(|request| subscription.resync(request));
        }
        let guard = self.outbound.subscriptions.open(cluster, DataType::Works, None);
        let mut feed = Feed::new(Some(self.works.clone()), OUTBOUND_SOURCE, guard);
        let delay = if request.is_some() { Duration::ZERO } else { RESYNC_GRACE_PERIOD };
        let publisher = self.publisher.clone();
        // An agent that has not asked for a resync may have missed anything. If it asks in time, its request replaces
        // this empty one.
        feed.subscription().resync(request.unwrap_or_default());
        self.subscriptions.insert(cluster.to_owned(), feed.subscription().clone());
        self.tasks.spawn(async move {
            sleep(delay).await;
            loop {
                if publish(&publisher, feed.next().await).await.is_err() {
                    feed.subscription().resync(SpecResync::default());
                }
            }
        });
    }
}

/// Publishes the event, with a few retries. If the connection is lost, the inbox fails too, which ends the session.
async fn publish(publisher: &Publisher, event: Event) -> Result<()> {
    let mut attempts = 1;
    while let Err(error) = Box::pin(publisher.publish(event.clone())).await {
        tracing::warn!(cluster = event.cluster(), ?event, %error, "cannot publish an event");
        if attempts == ATTEMPTS {
            return Err(error);
        }
        sleep(RECONNECT.after(attempts)).await;
        attempts += 1;
    }
    Ok(())
}
