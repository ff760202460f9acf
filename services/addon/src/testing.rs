//! A cache that is filled from JSON, for the add-on `a`.

use std::convert::Infallible;
use std::sync::Arc;

use http::{Request, Response};
use jiff::Timestamp;
use kube::Client;
use kube::client::Body;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use windrose_api::addon::GROUP;
use windrose_controller::{Key, Queue};

use crate::cache::{Assignment, Assignments, Cache, ConfigAction, StartTime};
use crate::queues::Queues;
use crate::rollout::PlacementConfigs;

pub(crate) const NOW: Timestamp = Timestamp::constant(1000, 0);

pub(crate) fn read<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_str(&value.to_string()).unwrap()
}

/// From a text like `Applied=True Progressing=False/Completed`. Each changed 20 s ago.
pub(crate) fn conditions(text: &str) -> Value {
    let condition = |(r#type, rest): (&str, &str)| {
        let (status, reason) = rest.split_once('/').unwrap_or((rest, "Why"));
        json!({"type": r#type, "status": status, "reason": reason, "message": "", "observedGeneration": 1,
            "lastTransitionTime": Timestamp::constant(980, 0)})
    };
    text.split_whitespace().filter_map(|pair| pair.split_once('=')).map(condition).collect()
}

pub(crate) fn hub_that_answers(code: u16, reason: &'static str) -> Client {
    let answer = move |_: Request<Body>| {
        let body = json!({"status": "Failure", "code": code, "reason": reason}).to_string().into_bytes();
        let response = Response::builder().status(code).body(Body::from(body));
        std::future::ready(Ok::<_, Infallible>(response.unwrap()))
    };
    Client::new(tower::service_fn(answer), "default")
}

/// The path and the body of each request, in order.
type Requests = Arc<Mutex<Vec<(String, Value)>>>;

pub(crate) fn hub_that_records(code: u16) -> (Client, Requests) {
    let requests = Requests::default();
    let record = requests.clone();
    let answer = move |request: Request<Body>| {
        let record = record.clone();
        async move {
            let path = request.uri().path().to_owned();
            let body = request.into_body().collect_bytes().await;
            record.lock().push((path, serde_json::from_slice(&body.unwrap()).unwrap_or_default()));
            let body = json!({"code": code, "metadata": {"resourceVersion": "2"}}).to_string().into_bytes();
            Response::builder().status(code).body(Body::from(body))
        }
    };
    (Client::new(tower::service_fn(answer), "default"), requests)
}

/// The add-on on the cluster `c`.
pub(crate) fn key() -> Key {
    Key::new("c", "a")
}

/// The spec of an add-on that has these configs by default.
pub(crate) fn with_defaults(configs: &[Value]) -> Value {
    let supported = |config: &Value| {
        let default = json!({"name": config["name"], "namespace": config["namespace"]});
        json!({"group": config["group"], "resource": config["resource"], "defaultConfig": default})
    };
    json!({"supportedConfigs": configs.iter().map(supported).collect::<Value>()})
}

/// A reference to a deployment config.
pub(crate) fn settings(name: &str) -> Value {
    json!({"group": GROUP, "resource": "addondeploymentconfigs", "namespace": "n", "name": name})
}

/// Queues that nobody runs.
pub(crate) fn queues() -> Queues {
    let [addons, requests, clusters] = [(); 3].map(|()| Queue::new("").0);
    Queues { addons, instances: Queue::new("").0, requests, clusters }
}

impl Cache {
    /// A cache with the accepted cluster `c`.
    pub(crate) fn for_tests() -> Self {
        let mut cache = Self::new("hub");
        cache.put_cluster(&json!({}), "");
        cache
    }

    pub(crate) fn put_cluster(&mut self, metadata: &Value, condition_text: &str) {
        let status = json!({"conditions": conditions(condition_text)});
        let cluster = json!({"metadata": metadata, "spec": {"hubAcceptsClient": true}, "status": status});
        self.clusters.insert("c".into(), read(&cluster));
    }

    /// Returns a config reference to the template.
    pub(crate) fn put_template(&mut self, name: &str, manifests: &[Value], registration: &Value) -> Value {
        let agent = json!({"workload": {"manifests": manifests}});
        let spec = json!({"addonName": "a", "agentSpec": agent, "registration": registration});
        let object = json!({"metadata": {"generation": 3}, "spec": spec});
        self.configs.templates.insert(Key::new("", name), read(&object));
        json!({"group": GROUP, "resource": "addontemplates", "namespace": "", "name": name})
    }

    /// Returns a config reference to the deployment config.
    pub(crate) fn put_settings(&mut self, name: &str, spec: &Value) -> Value {
        let object = json!({"metadata": {"generation": 4}, "spec": spec});
        self.configs.deployment_configs.insert(Key::new("n", name), read(&object));
        settings(name)
    }

    pub(crate) fn put_addon(&mut self, spec: &Value) {
        let metadata = json!({"name": "a", "uid": "addon", "generation": 1, "resourceVersion": "1"});
        self.addons.insert("a".into(), Arc::new(read(&json!({"metadata": metadata, "spec": spec}))));
    }

    /// `object` needs only the parts that matter.
    pub(crate) fn put_instance(&mut self, cluster: &str, mut object: Value) {
        object["metadata"]["uid"] = "instance".into();
        object.as_object_mut().unwrap().entry("spec").or_insert(json!({}));
        self.instances.set(&Key::new(cluster, "a"), Some(read(&object)));
    }

    /// Assigns the add-on's default configs to the cluster `c`.
    pub(crate) fn assign(&mut self, install: bool, start: StartTime) {
        let addon = self.addons["a"].clone();
        let action = ConfigAction::Apply { configs: PlacementConfigs::of(self, &addon).defaults, start };
        let by_cluster = [("c".into(), Assignment { install, traced: false, action })].into();
        self.assignments.set(&"a".into(), Some(Assignments { addon, by_cluster }));
    }
}
