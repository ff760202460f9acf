//! One connection to the other server.
//!
//! A cluster gets a feed once it has been heard from or has a planned work. ManifestWorks alone are no
//! reason: their agent may read them from the Kubernetes API, and they should not leave the hub then.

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
use windrose_cloudevents::work::Report;
use windrose_cloudevents::{Action, DataType, Event, OUTBOUND_SOURCE, Part, Publisher, RECONNECT};

use super::Outpost;
use super::reports::Reports;
use crate::feed::Feed;
use crate::lines::Line;
use crate::source::WorkSource;

/// How long an agent gets to say what it holds, before it is sent everything.
const INTRODUCTION: Duration = Duration::from_secs(2);
/// Of one event, before the cluster's other works get their turn.
const ATTEMPTS: u32 = 4;

pub(super) struct Session<'a> {
    outpost: &'a Outpost,
    works: &'a Arc<dyn WorkSource>,
    reports: &'a Reports,
    publisher: Arc<Publisher>,
    served: HashMap<String, Arc<Line>>,
    /// When each agent last asked for a resync, as it does on connecting, or else was first heard.
    epochs: HashMap<String, i64>,
    /// The clusters that have been asked for their status, unless one broadcast has asked them all.
    hailed: Option<HashSet<Arc<str>>>,
    /// Publishing happens only here, as it can wait for the inbox to be read.
    tasks: JoinSet<()>,
}

impl<'a> Session<'a> {
    /// Connects, and serves until the connection is lost.
    pub(super) async fn hold(
        outpost: &'a Outpost,
        works: &'a Arc<dyn WorkSource>,
        reports: &'a Reports,
    ) -> Result<Infallible> {
        let (publisher, mut inbox) = outpost.driver.connect(&outpost.role).await?;
        let broadcast = publisher.publish(StatusResync::new([]).event(OUTBOUND_SOURCE, "")).await;
        tracing::info!(address = outpost.driver.address(), broadcast = broadcast.is_ok(), "publishing works");
        outpost.roll.restart(|cluster| !works.offers(cluster).is_empty());
        let mut session = Self {
            outpost,
            works,
            reports,
            publisher: Arc::new(publisher),
            served: HashMap::new(),
            epochs: HashMap::new(),
            hailed: broadcast.is_err().then(HashSet::new),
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
                changed = outpost.roll.next_changed() => changed.iter().for_each(|it| session.seek(it)),
                Some(_) = session.tasks.join_next() => {}
            }
        }
    }

    fn receive(&mut self, event: &Event) -> Result<()> {
        let cluster = event.cluster();
        let now = || Timestamp::now().as_millisecond();
        check_cluster_name(cluster).map_err(|why| anyhow!("the cluster's name {why}"))?;
        match (event.kind.data, event.kind.part, event.kind.action) {
            (DataType::Works, Part::Spec, Action::Resync) => {
                let mut request = SpecResync::of(event)?;
                if request.ticket.is_none() {
                    // The list has other sources' works too, and this agent would drop any that we denied.
                    let ours: HashSet<_> =
                        self.works.offers(cluster).iter().map(|it| it.stamp.uid.clone()).collect();
                    request.held.retain(|it| ours.contains(it.id.as_str()));
                }
                self.epochs.insert(cluster.to_owned(), now());
                self.serve(cluster, Some(request));
            }
            (DataType::Works, Part::Status, Action::Update | Action::ResyncResponse) => {
                let epoch = *self.epochs.entry(cluster.to_owned()).or_insert_with(now);
                self.reports.add(cluster, Report::of(event)?, epoch);
                self.serve(cluster, None);
            }
            _ => bail!("an agent cannot send that"),
        }
        Ok(())
    }

    /// Looks for the agent of a cluster whose works have changed.
    fn seek(&mut self, cluster: &Arc<str>) {
        if check_cluster_name(cluster).is_err() {
            return;
        }
        if self.hailed.as_mut().is_some_and(|hailed| hailed.insert(cluster.clone())) {
            let publisher = self.publisher.clone();
            let event = StatusResync::new([]).event(OUTBOUND_SOURCE, cluster);
            self.tasks.spawn(async move { drop(publish(&publisher, event).await) });
        }
        let is_planned = || self.works.offers(cluster).iter().any(|it| it.is_planned());
        if !self.served.contains_key(&**cluster) && is_planned() {
            self.serve(cluster, None);
        }
    }

    /// Starts the cluster's feed, unless it has one, and hands it the agent's request.
    fn serve(&mut self, cluster: &str, request: Option<SpecResync>) {
        if let Some(line) = self.served.get(cluster) {
            return request.into_iter().for_each(|it| line.resync(it));
        }
        let plug = self.outpost.lines.open(cluster, DataType::Works, None);
        let mut feed = Feed::new(Some(self.works.clone()), OUTBOUND_SOURCE, plug);
        let delay = if request.is_some() { Duration::ZERO } else { INTRODUCTION };
        let publisher = self.publisher.clone();
        // An agent that has not asked may have missed anything. If it asks in time, its request wins.
        feed.line().resync(request.unwrap_or_default());
        self.served.insert(cluster.to_owned(), feed.line().clone());
        self.tasks.spawn(async move {
            sleep(delay).await;
            loop {
                if publish(&publisher, feed.next().await).await.is_err() {
                    feed.line().resync(SpecResync::default());
                }
            }
        });
    }
}

/// Tries a few times. If the connection is lost, its inbox says so too, and the session ends.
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
