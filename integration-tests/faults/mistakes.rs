//! What a user does to the hub by accident, and later puts right.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use http::Method;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::schedule::{Fault, FaultKind};
use crate::support::{Rest, eventually};

pub(super) const CLUSTER_API: &str = "/apis/cluster.open-cluster-management.io";
/// Every placement selects the clusters on which this label is `yes`.
pub(super) const LABEL: &str = "serves";
const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

pub(super) async fn make(hub: &Rest, Fault { kind: harm, target, duration: lasts, .. }: &Fault) {
    let cluster = format!("{CLUSTER_API}/v1/managedclusters/{target}");
    let placement = format!("{CLUSTER_API}/v1beta1/namespaces/default/placements/{target}");
    let label = |value: &str| json!({"metadata": {"labels": {LABEL: value}}});
    match harm {
        FaultKind::MisspellLabel => edit(hub, &cluster, [label("yse"), label("yes")], *lasts).await,
        FaultKind::MisspellSelector => {
            edit(
                hub,
                &placement,
                [json!({"spec": selecting("yse")}), json!({"spec": selecting("yes")})],
                *lasts,
            )
            .await;
        }
        FaultKind::DeletePlacement => delete_for(hub, &placement, *lasts).await,
        FaultKind::DeleteBinding => {
            let binding =
                format!("{CLUSTER_API}/v1beta2/namespaces/default/managedclustersetbindings/{target}");
            delete_for(hub, &binding, *lasts).await;
        }
        FaultKind::DeleteSet => {
            delete_for(hub, &format!("{CLUSTER_API}/v1beta2/managedclustersets/{target}"), *lasts).await;
        }
        FaultKind::DeleteClusterNamespace => {
            write_with_retry(hub, Method::DELETE, &format!("/api/v1/namespaces/{target}"), None).await;
        }
        _ => unreachable!("{harm:?} is no mistake of a user's"),
    }
}

/// The spec of a placement.
pub(super) fn selecting(value: &str) -> Value {
    json!({"predicates": [{"requiredClusterSelector": {"labelSelector": {"matchLabels": {LABEL: value}}}}]})
}

async fn edit(hub: &Rest, path: &str, [wrong, right]: [Value; 2], lasts: Duration) {
    write_with_retry(hub, Method::PATCH, path, Some(wrong)).await;
    sleep(lasts).await;
    write_with_retry(hub, Method::PATCH, path, Some(right)).await;
}

async fn delete_for(hub: &Rest, path: &str, lasts: Duration) {
    let object = eventually(async || hub.get(path).await).await;
    write_with_retry(hub, Method::DELETE, path, None).await;
    eventually(async || hub.ensure_absent(path).await).await;
    sleep(lasts).await;
    write_with_retry(hub, Method::POST, path.rsplit_once('/').unwrap().0, Some(as_restored(object))).await;
}

/// Backs up Windrose's resources, deletes their CRDs or some of them, and restores what is missing as Velero does:
/// in any order, with new uids and no status. Returns the plurals of the deleted CRDs.
pub(super) async fn delete_crds_and_restore(hub: &Rest, rng: &mut Rng, all: bool) -> Vec<String> {
    let mut crds = hub.list(CRDS).await.unwrap();
    crds.retain(|crd| crd["spec"]["group"].as_str().unwrap().ends_with(".open-cluster-management.io"));
    let mut backup = Vec::new();
    let mut used = Vec::new();
    for crd in crds {
        let objects = hub.list(&collection(&crd, "")).await.unwrap();
        for object in &objects {
            let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
            backup.push((collection(&crd, namespace), as_restored(object.clone())));
        }
        used.extend((!objects.is_empty()).then_some(crd));
    }
    rng.shuffle(&mut used);
    used.truncate(if all { used.len() } else { rng.usize(1..=3) });

    let path = |crd: &Value| format!("{CRDS}/{}", crd["metadata"]["name"].as_str().unwrap());
    for crd in &used {
        write_with_retry(hub, Method::DELETE, &path(crd), None).await;
    }
    for crd in &used {
        eventually(async || hub.ensure_absent(&path(crd)).await).await;
    }
    for crd in &used {
        write_with_retry(hub, Method::POST, CRDS, Some(as_restored(crd.clone()))).await;
    }
    rng.shuffle(&mut backup);
    for (collection, object) in backup {
        write_with_retry(hub, Method::POST, &collection, Some(object)).await;
        sleep(Duration::from_millis(rng.u64(..300))).await;
    }
    used.iter().map(|crd| crd["spec"]["names"]["plural"].as_str().unwrap().to_owned()).collect()
}

fn collection(crd: &Value, namespace: &str) -> String {
    let spec = &crd["spec"];
    let stored =
        spec["versions"].as_array().unwrap().iter().find(|version| version["storage"] == true).unwrap();
    let [group, version, plural] =
        [&spec["group"], &stored["name"], &spec["names"]["plural"]].map(|text| text.as_str().unwrap());
    let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
    format!("/apis/{group}/{version}{scope}/{plural}")
}

fn as_restored(mut object: Value) -> Value {
    let metadata = object["metadata"].as_object_mut().unwrap();
    metadata.retain(|key, _| {
        ["name", "namespace", "labels", "annotations", "finalizers"].contains(&key.as_str())
    });
    object.as_object_mut().unwrap().remove("status");
    object
}

/// Repeats a write until it is known to have happened. The API server or the webhook may be down.
pub(super) async fn write_with_retry(hub: &Rest, method: Method, path: &str, body: Option<Value>) {
    let done_before: &[_] =
        if method == Method::DELETE { &["NotFound", "Conflict"] } else { &["AlreadyExists"] };
    eventually(async || -> Result<()> {
        let Err(error) = hub.send(method.clone(), path, body.clone()).await else { return Ok(()) };
        let Some(kube::Error::Api(status)) = error.downcast_ref() else {
            bail!("{method} {path}: {error:#}")
        };
        // A cluster's namespace may finish terminating during a restore, which then creates it, as Velero does.
        if let Some(missing) = status.details.as_ref().filter(|details| details.kind == "namespaces")
            && method == Method::POST
            && status.is_not_found()
        {
            let namespace = json!({"metadata": {"name": missing.name}});
            hub.send(Method::POST, "/api/v1/namespaces", Some(namespace)).await?;
        }
        ensure!(done_before.contains(&status.reason.as_str()), "{method} {path}: {}", status.message);
        Ok(())
    })
    .await;
}
