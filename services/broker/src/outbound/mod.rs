//! Publishes works to an external server: an MQTT broker, or a CloudEvents server that is not ours.
//!
//! One replica dials at a time, or their events would overtake each other. A replica that takes over starts as after
//! a restart: it asks the agents what they have. The external server decides who may publish for a cluster.

mod cluster_feed;
mod oversized;
mod received;
mod reports;
mod session;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use windrose_api::work::WorkDriver;
use windrose_cloudevents::{DriverConfig, OUTBOUND_SOURCE, PeerRole, RECONNECT};
use windrose_controller::Peers;

use self::reports::ReportWriter;
use self::session::OutboundSession;
use crate::bundles::BundleServer;
use crate::source::WorkSource;
use crate::subscriptions::Subscriptions;

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct OutboundOptions {
    /// With mqtt or grpc, also publish works to that server. With kube or broker, dial nothing
    #[arg(long, value_name = "DRIVER", default_value = "kube")]
    work_driver: WorkDriver,
    /// The file that describes that server
    #[arg(long, value_name = "FILE")]
    work_driver_config: Option<PathBuf>,
    /// The name to connect to an MQTT broker under [default: the source's id and a random suffix]
    #[arg(long, value_name = "ID")]
    cloudevents_client_id: Option<String>,
}

/// The hub as a CloudEvents source that dials out. It keeps one session with the external server open.
pub(crate) struct OutboundSource {
    driver: DriverConfig,
    role: PeerRole,
    peers: Peers,
    subscriptions: Arc<Subscriptions>,
    bundles: Arc<BundleServer>,
    clusters: Arc<KnownClusters>,
}

/// The clusters that have had works. The external server does not say which agents are connected, so there is no
/// other list of them.
#[derive(Default)]
struct KnownClusters {
    all: Mutex<HashSet<Arc<str>>>,
    /// The clusters whose works have changed since the session last checked.
    dirty: Mutex<HashSet<Arc<str>>>,
    notify: Notify,
}

impl OutboundOptions {
    /// `None` if nothing is to be dialled.
    pub(crate) fn driver(&self) -> Result<Option<DriverConfig>> {
        if !self.work_driver.uses_external_server() {
            return Ok(None);
        }
        let name = self.work_driver.name();
        let path = self.work_driver_config.as_deref();
        let path = path.with_context(|| format!("--work-driver {name} needs --work-driver-config"))?;
        let driver = DriverConfig::load(self.work_driver, path)?;
        if let DriverConfig::Mqtt(config) = &driver {
            ensure!(
                config.topics.source() == Some(OUTBOUND_SOURCE),
                "{}: the second level of topics.agentEvents must be the hub's source id, {OUTBOUND_SOURCE}",
                path.display()
            );
        }
        Ok(Some(driver))
    }
}

impl OutboundSource {
    /// Call this before any source runs, or changes to works are missed.
    pub(crate) fn new(
        options: &OutboundOptions,
        driver: DriverConfig,
        peers: Peers,
        subscriptions: &Arc<Subscriptions>,
        bundles: Arc<BundleServer>,
    ) -> Self {
        let client_id = options.cloudevents_client_id.clone().filter(|id| !id.is_empty());
        let client_id =
            client_id.unwrap_or_else(|| format!("{OUTBOUND_SOURCE}-{:012x}", fastrand::u64(..) >> 16));
        let clusters = Arc::<KnownClusters>::default();
        let listener_clusters = clusters.clone();
        subscriptions.on_works_changed(move |cluster| listener_clusters.mark_dirty(cluster));
        Self {
            driver,
            role: PeerRole::Source { id: OUTBOUND_SOURCE.to_owned(), client_id },
            peers,
            subscriptions: subscriptions.clone(),
            bundles,
            clusters,
        }
    }

    /// Dials whenever this replica owns the outbound source, for as long as the future is polled.
    pub(crate) async fn run(&self, works: Arc<dyn WorkSource>) {
        let mut peers = self.peers.clone();
        loop {
            wait_for_ownership(&mut peers, true).await;
            tokio::select! {
                biased;
                () = wait_for_ownership(&mut peers, false) => tracing::info!("leaving the dialling to another replica"),
                () = self.dial(&works) => {}
            }
        }
    }

    async fn dial(&self, works: &Arc<dyn WorkSource>) {
        let (reports, runner) = ReportWriter::new(works.clone());
        let reports = Arc::new(reports);
        let connecting = async {
            let mut failures = 0;
            loop {
                let began = Instant::now();
                let Err(error) = OutboundSession::run(self, works, &reports).await;
                failures = if began.elapsed() > RECONNECT.limit { 1 } else { failures + 1 };
                let address = self.driver.address();
                let error = format!("{error:#}");
                tracing::warn!(address, error, "cannot publish works; trying again");
                sleep(RECONNECT.after(failures)).await;
            }
        };
        tokio::join!(connecting, reports.run(runner));
    }
}

async fn wait_for_ownership(peers: &mut Peers, is_owner: bool) {
    while peers.owns(OUTBOUND_SOURCE) != is_owner {
        peers.changed().await;
    }
}

impl KnownClusters {
    fn mark_dirty(&self, cluster: &str) {
        let cluster: Arc<str> = cluster.into();
        self.all.lock().insert(cluster.clone());
        self.dirty.lock().insert(cluster);
        self.notify.notify_one();
    }

    /// Forgets the clusters that are not `wanted`, and marks the others dirty.
    fn restart(&self, wanted: impl Fn(&str) -> bool) {
        // `wanted` is called with no lock held, because a source may hold its own lock while it marks a cluster
        // dirty.
        let mut all = std::mem::take(&mut *self.all.lock());
        all.retain(|cluster| wanted(cluster));
        all.iter().for_each(|cluster| self.mark_dirty(cluster));
    }

    /// Waits for dirty clusters, and takes them. Cancel safe.
    async fn next_dirty(&self) -> HashSet<Arc<str>> {
        self.notify.notified().await;
        std::mem::take(&mut self.dirty.lock())
    }
}
