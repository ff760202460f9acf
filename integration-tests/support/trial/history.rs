//! Records every write that the API servers store, and passes each to the checker as it comes.
//!
//! The recorder watches etcd, since a watch on an API server loses events when the server restarts.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt::Display;
use std::fs::File;
use std::io::Write as _;
use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use windrose_sandbox::{EtcdClient, EtcdWatch, EtcdWrite, Sandbox};
use windrose_simulator::Observer;

use super::agents::StatusSimulator;
use super::checker::{Checker, Event};
use super::{FLEET, SET_LABEL, sightings};

/// Records and checks events in the background, until it is dropped.
pub(crate) struct History {
    state: Arc<Mutex<HistoryState>>,
    agent_events: mpsc::UnboundedSender<Event>,
    _recorder: AbortOnDropHandle<()>,
}

/// The state that the recording task shares with the test.
struct HistoryState {
    checker: Checker,
    /// The etcd revision of the last write that was recorded.
    revision: i64,
    /// The last event of each etcd key, to skip the many writes that change nothing relevant.
    latest: HashMap<String, Event>,
    events: usize,
    violations: Vec<String>,
    log: File,
}

impl History {
    /// The events go to `history.log`, beside the logs of the processes. Without `agents` to report in the
    /// hub's ManifestWorks, the events about works are those of the real clusters and of the [`Self::observer`].
    pub(super) async fn record(sandbox: &Sandbox, checker: Checker, agents: Option<StatusSimulator>) -> Self {
        let store = sandbox.process_group().etcd_client().await.unwrap();
        let writes = store.watch().await.unwrap();
        let (sightings, agent_events) = mpsc::unbounded_channel();
        let log = File::create(sandbox.dir().join("logs/history.log")).unwrap();
        let state = HistoryState {
            checker,
            revision: 0,
            latest: HashMap::new(),
            events: 0,
            violations: Vec::new(),
            log,
        };
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        let recorder = tokio::spawn(async move {
            let Err(error) = follow(&shared, (store, writes), agent_events, agents).await;
            shared.lock().violations.push(format!("the history broke: {error:#}"));
        });
        Self { state, agent_events: sightings, _recorder: AbortOnDropHandle::new(recorder) }
    }

    /// Records the actions of simulated agents that are connected to the broker.
    pub(super) fn observer(&self) -> Observer {
        let recorder = self.agent_events.clone();
        Arc::new(move |cluster, deed| {
            drop(sightings::of_action(cluster, deed).map(|event| recorder.send(event)));
        })
    }

    /// The checker, with every event so far. Panics if an invariant has been violated.
    pub(crate) fn checked(&self) -> MappedMutexGuard<'_, Checker> {
        let state = self.state.lock();
        assert!(state.violations.is_empty(), "{}", state.violations.join("\n"));
        MutexGuard::map(state, |state| &mut state.checker)
    }

    pub(crate) fn revision(&self) -> i64 {
        self.state.lock().revision
    }

    /// How many events have been checked.
    pub(crate) fn events(&self) -> usize {
        self.state.lock().events
    }

    /// Writes a remark to `history.log`.
    pub(crate) fn note(&self, text: impl Display) {
        self.state.lock().note(text);
    }
}

async fn follow(
    state: &Mutex<HistoryState>,
    (store, mut writes): (EtcdClient, EtcdWatch),
    mut agent_events: mpsc::UnboundedReceiver<Event>,
    mut agents: Option<StatusSimulator>,
) -> anyhow::Result<Infallible> {
    let mut add = |writes: Vec<EtcdWrite>| {
        writes.into_iter().for_each(|write| state.lock().add(write, agents.as_mut()));
    };
    loop {
        let mut seen = Vec::new();
        tokio::select! {
            next = writes.next() => add(next?),
            1.. = agent_events.recv_many(&mut seen, usize::MAX) => {
                // Whatever an agent has acted on is stored by now, and must come before it.
                let stored = store.revision().await?;
                while state.lock().revision < stored {
                    add(writes.next().await?);
                }
                seen.into_iter().for_each(|event| state.lock().check(event));
            }
        }
    }
}

impl HistoryState {
    fn add(&mut self, write: EtcdWrite, agents: Option<&mut StatusSimulator>) {
        self.revision = write.revision;
        let Some(event) = read(&write, agents) else { return };
        if self.latest.insert(write.key, event.clone()).as_ref() == Some(&event) && write.value.is_some() {
            return;
        }
        self.check(event);
    }

    fn check(&mut self, event: Event) {
        self.events += 1;
        self.note(format!("{event:?}"));
        if let Err(violation) = self.checker.observe(event) {
            self.note(format!("VIOLATION: {violation}"));
            self.violations.push(format!("at revision {}: {violation}", self.revision));
        }
    }

    fn note(&mut self, text: impl Display) {
        let line = format!("{:.3} {} {text}\n", jiff::Timestamp::now(), self.revision);
        self.log.write_all(line.as_bytes()).unwrap();
    }
}

/// What a write means, if anything. The agents are shown each write to a work.
fn read(write: &EtcdWrite, agents: Option<&mut StatusSimulator>) -> Option<Event> {
    let living = || {
        let object: Value = serde_json::from_slice(write.value.as_deref()?).unwrap();
        object["metadata"]["deletionTimestamp"].is_null().then_some(object)
    };
    let path: Vec<_> = write.key.split('/').skip(1).collect();
    Some(match path[..] {
        [cluster, _, "configmaps", "default", rollout] if agents.is_none() => {
            sightings::of_object(cluster, rollout, write)
        }
        [cluster, _, "configmaps", "default", rollout] if write.value.is_none() => {
            Event::ObjectRemoved { cluster: cluster.into(), rollout: rollout.into() }
        }
        ["hub", _, _, "managedclusters", cluster] => Event::Selection {
            cluster: cluster.into(),
            selected: living().is_some_and(|object| object["metadata"]["labels"][SET_LABEL] == FLEET),
        },
        ["hub", _, _, "manifestworkreplicasets", _, rollout] => match living() {
            Some(replica_set) => wanted(&replica_set["spec"]["manifestWorkTemplate"]),
            None => Event::Withdrawn { rollout: rollout.into() },
        },
        ["hub", _, _, "addontemplates", _] => wanted(&living()?["spec"]["agentSpec"]),
        ["hub", _, _, "clustermanagementaddons", rollout] if living().is_none() => {
            Event::Withdrawn { rollout: rollout.into() }
        }
        ["hub", _, _, "manifestworks", cluster, name] => {
            let work = living();
            let healthy = work.as_ref().is_some_and(is_healthy);
            agents?.observe_write(cluster, name, write.revision, work.as_ref().filter(|_| !healthy));
            let cluster = cluster.into();
            let name = name.into();
            match work.map(|work| content(&work["spec"])) {
                Some((rollout, version)) => Event::Work { cluster, name, rollout, version, healthy },
                None => Event::WorkRemoved { cluster, name },
            }
        }
        _ => return None,
    })
}

fn wanted(template: &Value) -> Event {
    let (rollout, version) = content(template);
    Event::Wanted { rollout, version }
}

/// Each template is one ConfigMap, which has the name of its rollout and holds its version. One that names a bundle
/// repeats both in its `manifestConfigs`.
pub(super) fn content(spec: &Value) -> (String, u32) {
    let [name, version] = match spec.get("bundle") {
        None => ["/workload/manifests/0/metadata/name", "/workload/manifests/0/data/value"],
        Some(_) => {
            ["/manifestConfigs/0/resourceIdentifier/namespace", "/manifestConfigs/0/resourceIdentifier/name"]
        }
    }
    .map(|pointer| spec.pointer(pointer).and_then(Value::as_str).unwrap_or_default());
    (name.to_owned(), version.parse().unwrap_or_default())
}

fn is_healthy(work: &Value) -> bool {
    let conditions = work["status"]["conditions"].as_array().into_iter().flatten();
    let current =
        conditions.filter(|condition| condition["observedGeneration"] == work["metadata"]["generation"]);
    current
        .filter(|condition| {
            condition["status"] == "True"
                && (condition["type"] == "Applied" || condition["type"] == "Available")
        })
        .count()
        == 2
}
