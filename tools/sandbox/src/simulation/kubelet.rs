//! A simulated kubelet for every node. It runs no container; it reports what a node would.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::runtime::controller::Action;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::scheduler;

mod status;

pub(super) async fn reconcile(pod: Arc<Pod>, client: Arc<Client>) -> kube::Result<Action> {
    let pods = Api::<Pod>::namespaced(Client::clone(&client), &pod.namespace().unwrap_or_default());
    if pod.metadata.deletion_grace_period_seconds.is_some_and(|seconds| seconds > 0) {
        // A pod that names a node stays until that node confirms that it has stopped.
        let this_pod = Preconditions { uid: pod.uid(), resource_version: None };
        pods.delete(&pod.name_any(), &DeleteParams::default().grace_period(0).preconditions(this_pod))
            .await?;
    } else if scheduler::is_unscheduled(&pod) {
        scheduler::schedule(&pod, &client).await?;
    } else if let Some(status) = status::next(&pod, Timestamp::now()) {
        let patch = json!({"metadata": {"resourceVersion": pod.resource_version()}, "status": status});
        pods.patch_status(&pod.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
    }
    Ok(Action::await_change())
}
