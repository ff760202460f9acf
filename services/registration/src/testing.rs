//! A fake API server, which records what one reconcile writes and can be made to fail, and test fixtures.

use std::convert::Infallible;
use std::sync::Arc;

use http::{Method, Request, Response};
use kube::client::Body;
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use windrose_api::cluster::{ManagedCluster, ManagedClusterSet};
use windrose_controller::Queue;
use windrose_hub_cache::ClusterSetRule;

use crate::cache::{Cache, Queues};
use crate::cluster_sets::ClusterSetEntry;

/// The cluster `a`, with conditions like `ManagedClusterJoined=True`.
pub(crate) fn cluster(accepted: bool, conditions: &str) -> ManagedCluster {
    let condition = |(r#type, status)| {
        json!({"type": r#type, "status": status, "reason": "Why", "message": "because",
            "lastTransitionTime": jiff::Timestamp::UNIX_EPOCH})
    };
    let conditions = conditions.split_whitespace().filter_map(|text| text.split_once('=')).map(condition);
    let object = json!({"metadata": {"name": "a", "resourceVersion": "7"},
        "spec": {"hubAcceptsClient": accepted}, "status": {"conditions": conditions.collect::<Value>()}});
    serde_json::from_value(object).unwrap()
}

pub(crate) fn cluster_set(name: &str, spec: &Value) -> (Arc<str>, ClusterSetEntry) {
    let object: ManagedClusterSet =
        serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap();
    (
        name.into(),
        ClusterSetEntry { rule: ClusterSetRule::of(&name.into(), &object), object: Arc::new(object) },
    )
}

pub(crate) fn cache_of(cluster: ManagedCluster) -> Mutex<Cache> {
    let [clusters, heartbeats, csrs, cluster_sets] = [(); 4].map(|()| Queue::new("").0);
    let bindings = Queue::new("").0;
    let mut cache = Cache::new(Queues { clusters, heartbeats, csrs, cluster_sets, bindings, profiles: None });
    cache.clusters.insert(cluster.name_any().into(), Arc::new(cluster));
    Mutex::new(cache)
}

#[derive(Debug)]
pub(crate) struct RecordedWrite {
    /// The method and the last two parts of the path, like `DELETE rolebindings/name`.
    pub summary: String,
    pub body: Value,
}

impl RecordedWrite {
    /// The last condition in the body, like `Type True Reason`.
    pub(crate) fn last_condition(&self) -> String {
        let condition = self.body["status"]["conditions"].as_array().unwrap().last().unwrap();
        ["type", "status", "reason"].map(|field| condition[field].as_str().unwrap()).join(" ")
    }
}

pub(crate) struct FakeHub {
    pub client: Client,
    writes: Arc<Mutex<Vec<RecordedWrite>>>,
}

impl FakeHub {
    /// `respond` gets the method and the path. It returns null for a 404, and a string for a 500 with that message.
    pub(crate) fn new(respond: impl Fn(&Method, &str) -> Value + Send + Sync + 'static) -> Self {
        let writes = Arc::new(Mutex::new(Vec::new()));
        let respond = Arc::new(respond);
        let log = writes.clone();
        let service = tower::service_fn(move |request: Request<Body>| {
            let log = log.clone();
            let respond = respond.clone();
            async move {
                let (head, body) = request.into_parts();
                let parts: Vec<_> = head.uri.path().split('/').collect();
                if let Ok(body) = serde_json::from_slice(&body.collect_bytes().await.unwrap()) {
                    let summary = format!("{} {}", head.method, parts[parts.len() - 2..].join("/"));
                    log.lock().push(RecordedWrite { summary, body });
                }
                let (code, body) = match respond(&head.method, head.uri.path()) {
                    Value::Null => {
                        (404, json!({"code": 404, "reason": "NotFound", "details": {"name": "it"}}))
                    }
                    Value::String(why) => (500, json!({"code": 500, "message": why})),
                    found => (200, found),
                };
                let body = Body::from(body.to_string().into_bytes());
                Ok::<_, Infallible>(Response::builder().status(code).body(body).unwrap())
            }
        });
        Self { client: Client::new(service, "default"), writes }
    }

    /// Accepts every write.
    pub(crate) fn writable() -> Self {
        Self::new(|_, _| json!({}))
    }

    /// Answers reads by their path, and fails every write.
    pub(crate) fn read_only(read: fn(&str) -> Value) -> Self {
        Self::new(move |method, path| if method == Method::GET { read(path) } else { "no space".into() })
    }

    /// The writes that were attempted since the last call.
    pub(crate) fn writes(&self) -> Vec<RecordedWrite> {
        std::mem::take(&mut self.writes.lock())
    }
}
