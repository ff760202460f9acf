//! The hub as a source that dials out: it serves works to the agents behind an MQTT broker.
//!
//! MQTT shows no connections, so a cluster gets a feed once it has been heard from. Who may speak for a
//! cluster is for the MQTT broker's access rules to say.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use windrose_api::cluster::check_cluster_name;
use windrose_cloudevents::config::MqttConfig;
use windrose_cloudevents::resync::{SpecResync, StatusResync};
use windrose_cloudevents::work::Report;
use windrose_cloudevents::{Action, DataType, Driver, Event, Part, Publisher, RECONNECT, Role};
use windrose_controller::{Key, Next, Queue};

use crate::feed::Feed;
use crate::lines::{Line, Lines};
use crate::source::WorkSource;

const REPORTS_AT_ONCE: usize = 32;

pub(crate) struct Outpost {
    driver: Driver,
    source_id: String,
}

/// The latest report on each work that is not stored yet, by cluster and uid.
struct Reports {
    waiting: Mutex<HashMap<Key, Arc<Report>>>,
    queue: Queue<Key>,
}

/// What lasts as long as one connection.
struct Session<'a> {
    outpost: &'a Outpost,
    works: &'a Arc<dyn WorkSource>,
    lines: &'a Arc<Lines>,
    publisher: Arc<Publisher>,
    heard: HashMap<String, Arc<Line>>,
    feeds: JoinSet<()>,
}

impl Outpost {
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let config = MqttConfig::load(path)?;
        let source_id =
            config.topics.source().context("--mqtt-config: topics.agentEvents must name the source")?;
        ensure!(
            config.topics.has_source_broadcast(),
            "--mqtt-config: topics.sourceBroadcast is required, or agents would not hear that the hub is back"
        );
        Ok(Self { source_id: source_id.to_owned(), driver: Driver::Mqtt(config.into()) })
    }

    /// Runs for as long as it is polled.
    pub(crate) async fn run(&self, works: Arc<dyn WorkSource>, lines: &Arc<Lines>) {
        let (queue, runner) = Queue::new("mqtt-reports");
        let reports = Reports { waiting: Mutex::default(), queue };
        let connecting = async {
            let mut failures = 0;
            loop {
                let began = Instant::now();
                let Err(error) = self.serve(&works, lines, &reports).await;
                failures = if began.elapsed() > RECONNECT.limit { 1 } else { failures + 1 };
                tracing::warn!(error = format!("{error:#}"), "cannot use the MQTT broker; trying again");
                sleep(RECONNECT.after(failures)).await;
            }
        };
        tokio::join!(connecting, runner.run(REPORTS_AT_ONCE, |key| reports.store(&*works, key)));
    }

    async fn serve(
        &self,
        works: &Arc<dyn WorkSource>,
        lines: &Arc<Lines>,
        reports: &Reports,
    ) -> Result<Infallible> {
        let (publisher, mut inbox) =
            self.driver.connect(&Role::Source { id: self.source_id.clone() }).await?;
        publisher.publish(StatusResync::new([]).event(&self.source_id)).await?;
        tracing::info!(address = self.driver.address(), source = self.source_id, "serving through MQTT");
        let (publisher, heard, feeds) = (Arc::new(publisher), HashMap::new(), JoinSet::new());
        let mut session = Session { outpost: self, works, lines, publisher, heard, feeds };
        loop {
            let event = inbox.next().await?;
            if let Err(error) = session.receive(&event, reports) {
                tracing::warn!(?event, %error, "ignoring an event");
            }
        }
    }
}

impl Session<'_> {
    fn receive(&mut self, event: &Event, reports: &Reports) -> Result<()> {
        let cluster = event.cluster();
        check_cluster_name(cluster).map_err(|why| anyhow::anyhow!("the cluster's name {why}"))?;
        match (event.kind.data, event.kind.part, event.kind.action) {
            (DataType::Works, Part::Spec, Action::Resync) => {
                let request = SpecResync::of(event)?;
                self.line(cluster).resync(request);
            }
            (DataType::Works, Part::Status, Action::Update | Action::ResyncResponse) => {
                reports.add(cluster, Report::of(event)?);
                if !self.heard.contains_key(cluster) {
                    // It was there before we were, and may have missed anything.
                    self.line(cluster).resync(SpecResync::default());
                }
            }
            _ => anyhow::bail!("an agent cannot send that"),
        }
        Ok(())
    }

    fn line(&mut self, cluster: &str) -> &Line {
        self.heard.entry(cluster.to_owned()).or_insert_with(|| {
            let plug = self.lines.open(cluster, DataType::Works, None);
            let mut feed = Feed::new(Some(self.works.clone()), &self.outpost.source_id, plug);
            let (line, publisher) = (feed.line().clone(), self.publisher.clone());
            self.feeds.spawn(async move {
                loop {
                    // If the connection is lost, its inbox says so too, and the session ends.
                    if let Err(error) = publisher.publish(feed.next().await).await {
                        tracing::warn!(cluster = %feed.line().cluster, %error, "cannot send a work");
                    }
                }
            });
            line
        })
    }
}

impl Reports {
    fn add(&self, cluster: &str, report: Report) {
        let key = Key::new(cluster, report.uid.as_str());
        self.waiting.lock().insert(key.clone(), report.into());
        self.queue.add(key);
    }

    async fn store(&self, works: &dyn WorkSource, key: Key) -> Result<Next> {
        let Some(report) = self.waiting.lock().get(&key).cloned() else { return Ok(Next::Idle) };
        match works.report(&key.namespace, &report).await {
            Err(kube::Error::Api(status)) if [400, 413, 422].contains(&status.code) => {
                tracing::warn!(%key, error = status.message, "the hub refuses a status");
            }
            outcome => outcome.context("writing the status")?,
        }
        let mut waiting = self.waiting.lock();
        if waiting.get(&key).is_some_and(|latest| Arc::ptr_eq(latest, &report)) {
            waiting.remove(&key);
        }
        Ok(Next::Idle)
    }
}
