//! The history of works as their agents saw it, for when the hub stores no object for each.

use std::collections::BTreeMap;

use prost::Message;
use serde_json::Value;
use windrose_cloudevents::work::WireSpec;
use windrose_sandbox::EtcdWrite;
use windrose_simulator::AgentEvent;

use super::checker::Event;
use super::history::content;

/// The event for a simulated agent's action, if there is one.
pub(super) fn of_action(cluster: &str, deed: AgentEvent) -> Option<Event> {
    let cluster = cluster.to_owned();
    let work = |cluster, name, spec: &WireSpec, healthy| {
        let (rollout, version) = content(&serde_json::from_str::<Value>(&spec.to_spec()).unwrap());
        Event::Work { cluster, name, rollout, version, healthy }
    };
    match deed {
        AgentEvent::Applied(name, spec) => Some(work(cluster, name, &spec, false)),
        AgentEvent::BecameHealthy(name, spec) => Some(work(cluster, name, &spec, true)),
        AgentEvent::Removed(name) => Some(Event::WorkRemoved { cluster, name }),
        _ => None,
    }
}

/// What a real agent has done to a rollout's ConfigMap, which is healthy as soon as it is stored.
pub(super) fn of_object(cluster: &str, rollout: &str, write: &EtcdWrite) -> Event {
    let cluster = cluster.to_owned();
    let name = rollout.to_owned();
    let Some(stored) = &write.value else { return Event::WorkRemoved { cluster, name } };
    let envelope = Envelope::decode(stored.strip_prefix(b"k8s\0").unwrap()).unwrap();
    let version = ConfigMap::decode(&envelope.raw[..]).unwrap().data["value"].parse().unwrap();
    Event::Work { cluster, name, rollout: rollout.to_owned(), version, healthy: true }
}

/// The protobuf envelope in which an API server stores built-in kinds.
#[derive(Message)]
struct Envelope {
    #[prost(bytes = "vec", tag = "2")]
    raw: Vec<u8>,
}

#[derive(Message)]
struct ConfigMap {
    #[prost(btree_map = "string, string", tag = "2")]
    data: BTreeMap<String, String>,
}
