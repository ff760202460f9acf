//! A simulated scheduler. It goes by nodes' labels and by claims, and knows no resources or taints.

mod node_affinity;

use k8s_openapi::api::core::v1::{Node, PersistentVolumeClaim, Pod, PodSpec};
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::{Controller, watcher};
use kube::{Api, Client, ResourceExt};
use serde::de::IgnoredAny;
use serde_json::json;

/// On a claim that waits for its first consumer, this lets provisioning begin.
const SELECTED_NODE_ANNOTATION: &str = "volume.kubernetes.io/selected-node";

enum SchedulingResult {
    Node(String),
    /// Until a provisioner has made a volume for the chosen node.
    Provisioning,
    Unschedulable(String),
}

pub(super) fn is_unscheduled(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_none())
}

/// Has unscheduled pods tried again whenever a node or a claim changes.
pub(super) fn with_triggers(pods: Controller<Pod>, client: &Client) -> Controller<Pod> {
    fn unscheduled<K>(store: Store<Pod>) -> impl Fn(K) -> Vec<ObjectRef<Pod>> {
        move |_| {
            let pods = store.state().into_iter().filter(|pod| is_unscheduled(pod));
            pods.map(|pod| ObjectRef::from_obj(&*pod)).collect()
        }
    }
    let store = pods.store();
    let claims = Api::<PersistentVolumeClaim>::all(client.clone());
    pods.watches(Api::<Node>::all(client.clone()), watcher::Config::default(), unscheduled(store.clone()))
        .watches(claims, watcher::Config::default(), unscheduled(store))
}

/// Binds the pod to a node, or says in its status why there is none.
pub(super) async fn schedule(pod: &Pod, client: &Client) -> kube::Result<()> {
    let Some(spec) = &pod.spec else { return Ok(()) };
    if pod.metadata.deletion_timestamp.is_some() || spec.scheduling_gates.iter().flatten().next().is_some() {
        return Ok(());
    }
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    let nodes = Api::<Node>::all(client.clone()).list(&ListParams::default()).await?.items;
    let outcome = match nodes.iter().find(|node| node_affinity::allows(spec, node)) {
        Some(node) => prepare_claims(pod, spec, node.name_any(), client).await?,
        None => SchedulingResult::Unschedulable(format!(
            "{} node(s) didn't match Pod's node affinity/selector",
            nodes.len()
        )),
    };
    match outcome {
        SchedulingResult::Node(node) => {
            let metadata = json!({"name": pod.name_any(), "uid": pod.uid()});
            let binding = json!({"metadata": metadata, "target": {"kind": "Node", "name": node}});
            let _: IgnoredAny =
                pods.create_subresource("binding", &pod.name_any(), &PostParams::default(), &binding).await?;
            Ok(())
        }
        SchedulingResult::Provisioning => Ok(()),
        SchedulingResult::Unschedulable(cause) => {
            report_unschedulable(&pods, pod, format!("0/{} nodes are available: {cause}.", nodes.len())).await
        }
    }
}

async fn prepare_claims(
    pod: &Pod,
    spec: &PodSpec,
    node: String,
    client: &Client,
) -> kube::Result<SchedulingResult> {
    let claims =
        Api::<PersistentVolumeClaim>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    let mut is_provisioning = false;
    for name in claim_names(&pod.name_any(), spec) {
        let Some(claim) = claims.get_opt(&name).await? else {
            return Ok(SchedulingResult::Unschedulable(format!("persistentvolumeclaim {name:?} not found")));
        };
        if claim.metadata.deletion_timestamp.is_some() {
            return Ok(SchedulingResult::Unschedulable(format!(
                "persistentvolumeclaim {name:?} is being deleted"
            )));
        }
        if claim.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Bound") {
            continue;
        }
        let class = match claim.spec.as_ref().and_then(|spec| spec.storage_class_name.as_deref()) {
            None | Some("") => None,
            Some(class) => Api::<StorageClass>::all(client.clone()).get_opt(class).await?,
        };
        let mode = class.as_ref().and_then(|class| class.volume_binding_mode.as_deref());
        if mode == Some("WaitForFirstConsumer") {
            if !claim.annotations().contains_key(SELECTED_NODE_ANNOTATION) {
                let patch = json!({"metadata": {"annotations": {SELECTED_NODE_ANNOTATION: node}}});
                claims.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;
            }
        } else if !class.as_ref().is_some_and(super::provisioner::serves) {
            return Ok(SchedulingResult::Unschedulable(
                "pod has unbound immediate PersistentVolumeClaims".to_owned(),
            ));
        }
        is_provisioning = true;
    }
    Ok(if is_provisioning { SchedulingResult::Provisioning } else { SchedulingResult::Node(node) })
}

fn claim_names(pod: &str, spec: &PodSpec) -> Vec<String> {
    let volumes = spec.volumes.iter().flatten();
    volumes
        .filter_map(|volume| match &volume.persistent_volume_claim {
            Some(source) => Some(source.claim_name.clone()),
            None => volume.ephemeral.as_ref().map(|_| format!("{pod}-{}", volume.name)),
        })
        .collect()
}

async fn report_unschedulable(pods: &Api<Pod>, pod: &Pod, message: String) -> kube::Result<()> {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    if conditions.any(|condition| condition.message.as_ref() == Some(&message)) {
        return Ok(());
    }
    let condition = json!({
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "message": message,
        "lastTransitionTime": Time(Timestamp::now()),
    });
    let patch = json!({"metadata": {"resourceVersion": pod.resource_version()}, "status": {"conditions": [condition]}});
    pods.patch_status(&pod.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
}
