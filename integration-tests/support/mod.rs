//! What the tests share.

mod client;
mod fleet;
mod proxy;
mod rest;
pub(crate) mod snapshot;
pub(crate) mod trial;
pub(crate) mod upstream;

use std::time::{Duration, Instant};

use anyhow::Result;
pub(crate) use client::{Cli, Grpc};
pub(crate) use fleet::{FAILED, Fleet, HEALTHY, Rollout, config_map, deployment, joined_status};
pub(crate) use proxy::ForwardProxy;
pub(crate) use rest::{Rest, condition};
use serde_json::json;
use tokio::sync::OnceCell;
use windrose_sandbox::{Options, SYSTEM_NAMESPACE, Sandbox};

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_windrose");

/// Generous, because other tests may be starting API servers on the same two cores.
pub(crate) const WAIT_TIMEOUT: Duration = Duration::from_secs(180);

/// One sandbox for every test that stops none of its components. Each test keeps to names of its own.
pub(crate) async fn sandbox() -> &'static Sandbox {
    static SHARED: OnceCell<Sandbox> = OnceCell::const_new();
    SHARED
        .get_or_init(async || {
            Sandbox::start(&Options { source: true, ..Options::new(BINARY) }, |_| {}).await.unwrap()
        })
        .await
}

/// Lets the sandbox's token refer to the `resource`, such as `secrets`, in a hub namespace.
pub(crate) async fn allow_reading(sandbox: &Sandbox, namespace: &str, resource: &str) {
    const RBAC: &str = "rbac.authorization.k8s.io";
    const USER: &str = "sandbox-user";
    let name = format!("{resource}-reader");
    let metadata = json!({"name": name, "namespace": namespace});
    let role = json!({"apiVersion": format!("{RBAC}/v1"), "kind": "Role", "metadata": metadata,
                      "rules": [{"apiGroups": [""], "resources": [resource], "verbs": ["get"]}]});
    let binding = json!({"apiVersion": format!("{RBAC}/v1"), "kind": "RoleBinding", "metadata": metadata,
                         "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": name},
                         "subjects": [{"kind": "ServiceAccount", "namespace": SYSTEM_NAMESPACE, "name": USER}]});
    sandbox.hub().apply([role, binding]).await.unwrap();
    let question = format!(
        "auth can-i get {resource} -n {namespace} --as=system:serviceaccount:{SYSTEM_NAMESPACE}:{USER}"
    );
    eventually(async || sandbox.hub().kubectl(question.split(' ')).await).await;
}

/// Repeats `check` until it passes. On timeout, panics with the last failure.
pub(crate) async fn eventually<T>(check: impl AsyncFn() -> Result<T>) -> T {
    let started = Instant::now();
    loop {
        match check().await {
            Ok(value) => return value,
            Err(error) if started.elapsed() > WAIT_TIMEOUT => panic!("gave up waiting: {error:#}"),
            Err(_) => tokio::time::sleep((started.elapsed() / 10).clamp(POLL.0, POLL.1)).await,
        }
    }
}

/// Repeats `check` for long enough that a controller would have acted. It must pass each time.
pub(crate) async fn consistently(check: impl AsyncFn() -> Result<()>) {
    let started = Instant::now();
    while started.elapsed() < REACTION_TIME {
        check().await.unwrap();
        tokio::time::sleep(POLL.0 * 5).await;
    }
    check().await.unwrap();
}

/// Many times what a controller takes to act on a change, also beside other tests.
const REACTION_TIME: Duration = Duration::from_secs(2);
const POLL: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(500));
