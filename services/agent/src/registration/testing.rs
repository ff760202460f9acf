//! A fake API server for the hub and the cluster, for tests on a paused clock.

use std::convert::Infallible;
use std::sync::Arc;

use clap::{Args, FromArgMatches};
use http::{Request, Response};
use kube::client::Body;
use kube::{Client, Config};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;
use windrose_certs::JoinToken;

use super::member::ObservedCluster;
use super::{JoinIdentity, Membership, Registration};
use crate::Options;

pub(super) struct Call {
    /// Seconds since the server was made.
    pub at: u64,
    pub body: Value,
}

pub(super) struct Server {
    pub client: Client,
    calls: Arc<Mutex<Vec<(String, Call)>>>,
}

impl Server {
    /// `answer` gets the path and the second, and gives a status code or else no answer at all.
    pub(super) fn new(answer: impl Fn(&str, u64) -> Option<u16> + Send + 'static) -> Self {
        let calls = Arc::new(Mutex::new(Vec::new()));
        let began = Instant::now();
        let log = calls.clone();
        let service = tower::service_fn(move |request: Request<Body>| {
            let log = log.clone();
            let at = began.elapsed().as_secs();
            let path = request.uri().path();
            let code = answer(path, at);
            let what = format!("{} {path}", request.method());
            async move {
                let body = request.into_body().collect_bytes().await.unwrap();
                log.lock().push((what, Call { at, body: serde_json::from_slice(&body).unwrap_or_default() }));
                let Some(code) = code else { return std::future::pending().await };
                let body = json!({"code": code, "message": "as told"}).to_string().into_bytes();
                Ok::<_, Infallible>(Response::builder().status(code).body(Body::from(body)).unwrap())
            }
        });
        Self { client: Client::new(service, "default"), calls }
    }

    /// Takes the calls with this method whose paths end with `end`.
    pub(super) fn calls(&self, method: &str, end: &str) -> Vec<Call> {
        let mut calls = self.calls.lock();
        let taken = calls.extract_if(.., |(what, _)| what.starts_with(method) && what.ends_with(end));
        taken.map(|(_, call)| call).collect()
    }

    pub(super) fn registration<'a>(&self, options: &'a Options) -> anyhow::Result<Registration<'a>> {
        let cluster = (self.client.clone(), Config::new("https://cluster.invalid".parse()?));
        Registration::new(&options.registration, &options.work, cluster, &self.client, "default")
    }

    /// A membership of the cluster `a`, and the sender with which a test changes its ManagedCluster.
    pub(super) fn member(&self, cluster: ObservedCluster) -> (Membership, watch::Sender<ObservedCluster>) {
        let (seen, cluster) = watch::channel(cluster);
        let identity = identity();
        let hub = super::hub::tests::hub();
        (Membership { identity, hub, client: self.client.clone(), cluster }, seen)
    }
}

pub(super) fn identity() -> JoinIdentity {
    JoinIdentity { cluster: "a".into(), agent: "x".into() }
}

/// Parses the flags, and adds a join token unless they name a bootstrap file.
pub(super) fn options(flags: &str) -> Options {
    let join_token =
        JoinToken { server: "https://hub.invalid".into(), ca: "c".into(), token: "t".into(), broker: None };
    let join = (!flags.contains("--bootstrap")).then(|| format!("--join={}", join_token.encode()));
    let command = Options::augment_args(clap::Command::new("").no_binary_name(true));
    let matches = command.try_get_matches_from(flags.split_whitespace().chain(join.as_deref()));
    Options::from_arg_matches(&matches.unwrap()).unwrap()
}

/// A ManagedCluster with conditions like `HubAcceptedManagedCluster=True`.
pub(super) fn cluster(spec: &Value, conditions: &str) -> ObservedCluster {
    let condition = |(r#type, status)| {
        json!({"type": r#type, "status": status, "reason": "Why", "message": "",
            "lastTransitionTime": jiff::Timestamp::UNIX_EPOCH})
    };
    let conditions: Value =
        conditions.split(' ').filter_map(|pair| pair.split_once('=')).map(condition).collect();
    let object =
        json!({"metadata": {"resourceVersion": "7"}, "spec": spec, "status": {"conditions": conditions}});
    Some(serde_json::from_value(object).unwrap())
}
