//! The hub as a source that dials out, to an MQTT broker or to another's CloudEvents server.
//!
//! One replica dials at a time, or their events would overtake each other. The next one starts as after
//! a restart: it asks the agents what they have. Who may speak for a cluster is for that server to say.

mod reports;
mod session;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use windrose_cloudevents::{Driver, OUTBOUND_SOURCE, RECONNECT, Role};
use windrose_controller::Peers;

use self::reports::Reports;
use self::session::Session;
use crate::lines::Lines;
use crate::source::WorkSource;

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct OutpostOptions {
    /// With mqtt or grpc, also publish works to that server. With kube or broker, dial nothing
    #[arg(long, value_name = "DRIVER", default_value = "kube")]
    work_driver: String,
    /// The file that describes that server
    #[arg(long, value_name = "FILE")]
    work_driver_config: Option<PathBuf>,
    /// The name to connect to an MQTT broker under [default: the source's id and a random suffix]
    #[arg(long, value_name = "ID")]
    cloudevents_client_id: Option<String>,
}

pub(crate) struct Outpost {
    driver: Driver,
    role: Role,
    peers: Peers,
    lines: Arc<Lines>,
    roll: Arc<Roll>,
}

/// The clusters that have had works. The other server shows no connections, so nothing else names them.
#[derive(Default)]
struct Roll {
    all: Mutex<HashSet<Arc<str>>>,
    /// Those whose works have changed since the session last looked.
    changed: Mutex<HashSet<Arc<str>>>,
    news: Notify,
}

impl OutpostOptions {
    /// `None` if nothing is to be dialled.
    pub(crate) fn driver(&self) -> Result<Option<Driver>> {
        let name = self.work_driver.as_str();
        if ["kube", "broker"].contains(&name) {
            return Ok(None);
        }
        Driver::check_name(name).context("--work-driver")?;
        let path = self.work_driver_config.as_deref();
        let path = path.with_context(|| format!("--work-driver {name} needs --work-driver-config"))?;
        let driver = Driver::load(name, path)?;
        if let Driver::Mqtt(config) = &driver {
            ensure!(
                config.topics.source() == Some(OUTBOUND_SOURCE),
                "{}: the second level of topics.agentEvents must be the hub's source id, {OUTBOUND_SOURCE}",
                path.display()
            );
        }
        Ok(Some(driver))
    }
}

impl Outpost {
    /// Call it before any source runs.
    pub(crate) fn new(options: &OutpostOptions, driver: Driver, peers: Peers, lines: &Arc<Lines>) -> Self {
        let client_id = options.cloudevents_client_id.clone().filter(|it| !it.is_empty());
        let client_id =
            client_id.unwrap_or_else(|| format!("{OUTBOUND_SOURCE}-{:012x}", fastrand::u64(..) >> 16));
        let roll = Arc::<Roll>::default();
        let noted = roll.clone();
        lines.overhear_works(move |cluster| noted.note(cluster));
        Self {
            driver,
            role: Role::Source { id: OUTBOUND_SOURCE.to_owned(), client_id },
            peers,
            lines: lines.clone(),
            roll,
        }
    }

    /// Dials whenever it is this replica's turn, for as long as it is polled.
    pub(crate) async fn run(&self, works: Arc<dyn WorkSource>) {
        let mut peers = self.peers.clone();
        loop {
            until_turn(&mut peers, true).await;
            tokio::select! {
                biased;
                () = until_turn(&mut peers, false) => tracing::info!("leaving the dialling to another replica"),
                () = self.dial(&works) => {}
            }
        }
    }

    async fn dial(&self, works: &Arc<dyn WorkSource>) {
        let (reports, runner) = Reports::new(works.clone());
        let connecting = async {
            let mut failures = 0;
            loop {
                let began = Instant::now();
                let Err(error) = Session::hold(self, works, &reports).await;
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

async fn until_turn(peers: &mut Peers, is_ours: bool) {
    while peers.owns(OUTBOUND_SOURCE) != is_ours {
        peers.changed().await;
    }
}

impl Roll {
    fn note(&self, cluster: &str) {
        let cluster: Arc<str> = cluster.into();
        self.all.lock().insert(cluster.clone());
        self.changed.lock().insert(cluster);
        self.news.notify_one();
    }

    /// Forgets the clusters that are not `wanted`, and counts the others as changed.
    fn restart(&self, wanted: impl Fn(&str) -> bool) {
        // Asked with no lock held, as a source may hold its own while it notes a cluster.
        let mut all = std::mem::take(&mut *self.all.lock());
        all.retain(|it| wanted(it));
        all.iter().for_each(|it| self.note(it));
    }

    /// Cancelling it loses nothing.
    async fn next_changed(&self) -> HashSet<Arc<str>> {
        self.news.notified().await;
        std::mem::take(&mut self.changed.lock())
    }
}
