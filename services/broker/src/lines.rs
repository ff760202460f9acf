//! Finds the feeds of a cluster, to wake them or to hand them something. Nothing here ever waits.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, LazyLock, OnceLock};

use parking_lot::Mutex;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Notify;
use windrose_cloudevents::resync::SpecResync;
use windrose_cloudevents::{DataType, Event};
use windrose_telemetry::metrics;

/// Answers that may wait for an agent that does not read. The oldest gives way.
const MAX_ANSWERS: usize = 64;

static STREAMS: LazyLock<Family<[(&str, &str); 1], Gauge>> =
    LazyLock::new(|| metrics::register("broker_streams", "Streams of events that are open to agents"));

#[derive(Default)]
pub(crate) struct Lines {
    open: Mutex<HashMap<Arc<str>, Vec<Arc<Line>>>>,
    overhearing: OnceLock<Listener>,
}

type Listener = Box<dyn Fn(&str) + Send + Sync>;

/// Who reads a feed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Reader {
    pub user: String,
    pub connection: u64,
}

pub(crate) struct Line {
    pub cluster: Arc<str>,
    pub data: DataType,
    /// Nobody can call a line without one but whoever opened it.
    reader: Option<Reader>,
    pub news: Notify,
    pub mail: Mutex<Mail>,
}

#[derive(Default)]
pub(crate) struct Mail {
    pub resync: Option<SpecResync>,
    /// The source has lost the status of some work.
    pub misses_status: bool,
    pub answers: VecDeque<Event>,
}

/// Keeps a line listed.
pub(crate) struct Plug {
    pub line: Arc<Line>,
    lines: Arc<Lines>,
}

impl Lines {
    pub(crate) fn open(self: &Arc<Self>, cluster: &str, data: DataType, reader: Option<Reader>) -> Plug {
        let (news, mail) = Default::default();
        let line = Arc::new(Line { cluster: cluster.into(), data, reader, news, mail });
        self.open.lock().entry(line.cluster.clone()).or_default().push(line.clone());
        STREAMS.get_or_create(&[("type", data.name())]).inc();
        Plug { line, lines: self.clone() }
    }

    /// Something of this type has changed for the cluster.
    pub(crate) fn wake(&self, cluster: &str, data: DataType) {
        let is_concerned =
            |it: DataType| it == data || (it, data) == (DataType::BetaAddons, DataType::Addons);
        for line in self.open.lock().get(cluster).into_iter().flatten().filter(|it| is_concerned(it.data)) {
            line.news.notify_one();
        }
        if let Some(listener) = self.overhearing.get().filter(|_| data == DataType::Works) {
            listener(cluster);
        }
    }

    /// Has the cluster's agent asked for each status that the source lacks.
    pub(crate) fn ask_status(&self, cluster: &str) {
        for line in
            self.open.lock().get(cluster).into_iter().flatten().filter(|it| it.data == DataType::Works)
        {
            line.mail.lock().misses_status = true;
            line.news.notify_one();
        }
    }

    /// Tells one listener of each cluster whose works change, whether it has a line or not.
    pub(crate) fn overhear_works(&self, listener: impl Fn(&str) + Send + Sync + 'static) {
        self.overhearing.get_or_init(|| Box::new(listener));
    }

    /// The lines that an answer to this reader belongs on: those of its connection, or else of its user.
    pub(crate) fn of(&self, reader: &Reader, cluster: &str, data: DataType) -> Vec<Arc<Line>> {
        let mut lines = self.open.lock().get(cluster).cloned().unwrap_or_default();
        lines.retain(|it| it.data == data && it.reader.as_ref().is_some_and(|it| it.user == reader.user));
        let is_same = |line: &Arc<Line>| line.reader.as_ref() == Some(reader);
        if lines.iter().any(is_same) {
            lines.retain(is_same);
        }
        lines
    }
}

impl Line {
    /// It takes the place of one that has not been answered yet.
    pub(crate) fn resync(&self, request: SpecResync) {
        self.mail.lock().resync = Some(request);
        self.news.notify_one();
    }

    pub(crate) fn answer(&self, event: Event) {
        let answers = &mut self.mail.lock().answers;
        if answers.len() == MAX_ANSWERS {
            answers.pop_front();
        }
        answers.push_back(event);
        self.news.notify_one();
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        STREAMS.get_or_create(&[("type", self.line.data.name())]).dec();
        let mut all = self.lines.open.lock();
        if let Some(lines) = all.get_mut(&self.line.cluster) {
            lines.retain(|it| !Arc::ptr_eq(it, &self.line));
            if lines.is_empty() {
                all.remove(&self.line.cluster);
            }
        }
    }
}
