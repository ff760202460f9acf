//! Publishes one cluster's feed to a server that may drop an event, or refuse one for its size.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{sleep, sleep_until};
use windrose_cloudevents::resync::{ResyncSchedule, SpecResync, StatusResync};
use windrose_cloudevents::work::{Delivery, SliceResponse};
use windrose_cloudevents::{Action, Event, EventTooLarge, OUTBOUND_SOURCE, Publisher, RECONNECT};

use super::oversized;
use super::received::ReceivedReports;
use super::reports::ReportWriter;
use crate::feed::Feed;
use crate::source::WorkSource;

/// How often one event is tried before the feed goes on to the cluster's other works.
const ATTEMPTS: u32 = 4;

pub(super) struct ClusterFeed {
    pub feed: Feed,
    pub works: Arc<dyn WorkSource>,
    pub publisher: Arc<Publisher>,
    pub reports: Arc<ReportWriter>,
    pub received: Arc<Mutex<ReceivedReports>>,
    /// When each work was first too large, by uid. Each resync tries it again, and must not change its condition.
    pub oversized_since: HashMap<String, Timestamp>,
}

impl ClusterFeed {
    pub(super) async fn run(mut self, delay: Duration) {
        sleep(delay).await;
        let mut schedule = ResyncSchedule::default();
        loop {
            tokio::select! {
                event = self.feed.next() => {
                    let action = event.kind.action;
                    if action == Action::Resync {
                        self.received.lock().forget(&event.data().unwrap_or_default());
                    }
                    if self.send(event).await.is_err() {
                        self.feed.subscription().resync(SpecResync::default());
                    }
                    if matches!(action, Action::Create | Action::Update | Action::Delete) {
                        schedule.record_activity();
                    }
                }
                () = sleep_until(schedule.due()) => {
                    self.repair_losses().await;
                    schedule.record_resync();
                }
            }
        }
    }

    /// Windrose's agent answers a request for status by listing what it has. For any other, its reports stand in for
    /// that list.
    async fn repair_losses(&mut self) {
        let subscription = self.feed.subscription().clone();
        let works = self.works.list_cached(&subscription.cluster);
        self.oversized_since.retain(|uid, _| works.iter().any(|work| *work.version.uid == **uid));
        let request = {
            let mut received = self.received.lock();
            received.retain(&works);
            if !received.has_heard_agent() {
                return;
            }
            if self.feed.is_for_windrose() {
                received.unreported(&works)
            } else {
                subscription.resync(received.as_spec_resync());
                received.as_status_resync()
            }
        };
        if let Some(request) = request {
            // A failure is logged, and the next resync asks again.
            let _ = self.send(request.event(OUTBOUND_SOURCE, &subscription.cluster)).await;
        }
    }

    async fn send(&mut self, event: Event) -> Result<()> {
        let Err(error) = publish(&self.publisher, event.clone()).await else { return Ok(()) };
        let mut why: EventTooLarge = error.downcast()?;
        let cluster = event.cluster();
        if event.kind.action == Action::Resync {
            return publish(&self.publisher, StatusResync::new([]).event(OUTBOUND_SOURCE, cluster)).await;
        }
        if event.kind.action == Action::BundleResponse {
            let smaller = event.data::<SliceResponse>()?.halved().ok_or(why)?;
            return Box::pin(self.send(smaller.event(OUTBOUND_SOURCE, cluster))).await;
        }
        if let Some(smaller) = oversized::smaller(&event, self.feed.is_for_windrose()) {
            let Err(error) = publish(&self.publisher, smaller).await else { return Ok(()) };
            why = error.downcast()?;
        }
        tracing::warn!(cluster, ?event, %why, "cannot publish an event");
        if let Ok(work) = Delivery::of(&event) {
            let now = Timestamp::now();
            let since = *self.oversized_since.entry(work.uid.clone()).or_insert(now);
            self.reports.add(cluster, oversized::failure(work, &why, since), now.as_millisecond());
        }
        Ok(())
    }
}

/// Publishes the event, with a few retries. If the connection is lost, the inbox fails too, which ends the session.
pub(super) async fn publish(publisher: &Publisher, event: Event) -> Result<()> {
    let mut attempts = 1;
    while let Err(error) = Box::pin(publisher.publish(event.clone())).await {
        if error.is::<EventTooLarge>() {
            return Err(error);
        }
        tracing::warn!(cluster = event.cluster(), ?event, %error, "cannot publish an event");
        if attempts == ATTEMPTS {
            return Err(error);
        }
        sleep(RECONNECT.after(attempts)).await;
        attempts += 1;
    }
    Ok(())
}
