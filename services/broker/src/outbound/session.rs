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
use parking_lot::Mutex;
use tokio::task::JoinSet;
use windrose_api::cluster::check_cluster_name;
use windrose_cloudevents::resync::{ResyncParts, SpecResync, StatusResync};
use windrose_cloudevents::work::StatusReport;
use windrose_cloudevents::{Action, DataType, Event, OUTBOUND_SOURCE, Publisher, Subresource};

use super::OutboundSource;
use super::cluster_feed::{ClusterFeed, publish};
use super::received::ReceivedReports;
use super::reports::ReportWriter;
use crate::feed::Feed;
use crate::source::WorkSource;
use crate::subscriptions::Subscription;

/// How long an agent gets to list the works that it has, before it is sent everything.
const RESYNC_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// The feeds and the agents' state that last as long as one connection.
pub(super) struct OutboundSession<'a> {
    outbound: &'a OutboundSource,
    works: &'a Arc<dyn WorkSource>,
    reports: &'a Arc<ReportWriter>,
    publisher: Arc<Publisher>,
    subscriptions: HashMap<String, Arc<Subscription>>,
    agents: HashMap<String, AgentState>,
    /// The clusters that have been asked for their status. `None` if one broadcast has asked them all.
    status_requested: Option<HashSet<Arc<str>>>,
    /// Events are published only in these tasks, because publishing can block until the inbox is read.
    tasks: JoinSet<()>,
}

/// What one cluster's agent has sent over this connection.
#[derive(Default)]
struct AgentState {
    /// When it last asked for a resync, as it does on connecting, or else sent its first event.
    epoch: Option<i64>,
    request: ResyncParts,
    received: Arc<Mutex<ReceivedReports>>,
}

impl<'a> OutboundSession<'a> {
    /// Connects, and serves until the connection is lost.
    pub(super) async fn run(
        outbound: &'a OutboundSource,
        works: &'a Arc<dyn WorkSource>,
        reports: &'a Arc<ReportWriter>,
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
            agents: HashMap::new(),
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
        let agent = self.agents.entry(cluster.to_owned()).or_default();
        match (event.kind.data, event.kind.part, event.kind.action) {
            (DataType::Works, Subresource::Spec, Action::Resync) => {
                let Some(mut request) = agent.request.add(event)? else { return Ok(()) };
                let works = self.works.list_cached(cluster);
                let ours: HashSet<_> = works.iter().map(|desired| &*desired.version.uid).collect();
                if request.request_id.is_none() {
                    // The agent's list includes other sources' works, and an agent that is not Windrose's would
                    // delete any that we report as missing.
                    request.known.retain(|listed| ours.contains(listed.id.as_str()));
                }
                agent.epoch = Some(now());
                let lost = agent.received.lock().lost(&request, &ours);
                self.ensure_feed(cluster, Some(request));
                if let Some((lost, subscription)) = lost.zip(self.subscriptions.get(cluster)) {
                    subscription.respond(lost.event(OUTBOUND_SOURCE, cluster));
                }
            }
            (DataType::Works, Subresource::Status, Action::Update | Action::ResyncResponse) => {
                let report = StatusReport::of(event)?;
                agent.received.lock().add(&report);
                self.reports.add(cluster, report, *agent.epoch.get_or_insert_with(now));
                self.ensure_feed(cluster, None);
            }
            (DataType::Works, Subresource::Spec, Action::BundleRequest) => {
                let request = event.data()?;
                let bundles = self.outbound.bundles.clone();
                let Some(subscription) = self.subscriptions.get(cluster).cloned() else { return Ok(()) };
                self.tasks.spawn(async move {
                    let cluster = &*subscription.cluster;
                    match bundles.respond(cluster, request).await {
                        Ok(response) => subscription.respond(response.event(OUTBOUND_SOURCE, cluster)),
                        Err(refusal) => {
                            tracing::warn!(cluster, why = refusal.message(), "cannot send a bundle");
                        }
                    }
                });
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
        let feed = Feed::new(Some(self.works.clone()), OUTBOUND_SOURCE, guard);
        let delay = if request.is_some() { Duration::ZERO } else { RESYNC_GRACE_PERIOD };
        // An agent that has not asked for a resync may have missed anything. If it asks in time, its request replaces
        // this empty one.
        feed.subscription().resync(request.unwrap_or_default());
        self.subscriptions.insert(cluster.to_owned(), feed.subscription().clone());
        let cluster_feed = ClusterFeed {
            feed,
            works: self.works.clone(),
            publisher: self.publisher.clone(),
            reports: self.reports.clone(),
            received: self.agents.entry(cluster.to_owned()).or_default().received.clone(),
            oversized_since: HashMap::new(),
        };
        self.tasks.spawn(cluster_feed.run(delay));
    }
}
