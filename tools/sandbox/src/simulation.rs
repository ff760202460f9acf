//! Stands in for the parts of a cluster that need machines. No container runs, and no volume holds data.

mod kubelet;
mod namespaces;
mod provisioner;
mod scheduler;

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::controller::Action;
use kube::runtime::{Controller, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Credentials;

const NODE: &str = "simulated";
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// What a simulated cluster starts with.
pub(crate) fn objects() -> [Value; 2] {
    let ready = json!({"type": "Ready", "status": "True", "reason": "KubeletReady"});
    let labels =
        json!({"kubernetes.io/hostname": NODE, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"});
    let node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": NODE, "labels": labels},
        "status": {"conditions": [ready]},
    });
    [node, provisioner::default_class()]
}

pub(crate) async fn run(admin: Credentials) -> anyhow::Result<()> {
    let client = admin.client()?;
    tokio::join!(
        run_controller(scheduler::with_triggers(controller(&client), &client), &client, kubelet::reconcile),
        run_controller(controller(&client), &client, provisioner::provision),
        run_controller(controller(&client), &client, provisioner::reclaim),
        run_controller(controller(&client), &client, namespaces::finalize),
    );
    Ok(())
}

fn controller<K>(client: &Client) -> Controller<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    Controller::new(Api::all(client.clone()), watcher::Config::default())
}

async fn run_controller<K, F>(
    controller: Controller<K>,
    client: &Client,
    reconcile: fn(Arc<K>, Arc<Client>) -> F,
) where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
    F: Future<Output = kube::Result<Action>> + Send + 'static,
{
    let retry = |_, _: &_, _| Action::requeue(RETRY_INTERVAL);
    let results = controller.run(reconcile, retry, Arc::new(client.clone()));
    results
        .for_each(|result| async {
            if let Err(error) = result {
                tracing::debug!(%error, kind = %K::kind(&()), "the simulation will try again");
            }
        })
        .await;
}
