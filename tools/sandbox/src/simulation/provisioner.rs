//! A simulated provisioner. Kubernetes' own controller binds its volumes to their claims.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec,
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::runtime::controller::Action;
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};

const PROVISIONER: &str = "sandbox.windrose.dev";
/// Kubernetes sets this on a claim when it is time to provision it.
const REQUEST_ANNOTATION: &str = "volume.kubernetes.io/storage-provisioner";
const PROVISIONED_BY_ANNOTATION: &str = "pv.kubernetes.io/provisioned-by";

pub(super) fn default_class() -> Value {
    json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": "standard", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
        "provisioner": PROVISIONER,
    })
}

pub(super) fn serves(class: &StorageClass) -> bool {
    class.provisioner == PROVISIONER
}

pub(super) async fn provision(
    claim: Arc<PersistentVolumeClaim>,
    client: Arc<Client>,
) -> kube::Result<Action> {
    if let Some(spec) = claim.spec.clone()
        && let Some(class) = &spec.storage_class_name
        && spec.volume_name.is_none()
        && claim.metadata.deletion_timestamp.is_none()
        && names_this_provisioner(&*claim, REQUEST_ANNOTATION)
    {
        let class = Api::<StorageClass>::all(Client::clone(&client)).get(class).await?;
        let name = format!("pvc-{}", claim.uid().unwrap_or_default());
        let volume = PersistentVolume {
            metadata: ObjectMeta {
                name: Some(name.clone()),
                annotations: Some([(PROVISIONED_BY_ANNOTATION.to_owned(), PROVISIONER.to_owned())].into()),
                ..ObjectMeta::default()
            },
            spec: Some(PersistentVolumeSpec {
                claim_ref: Some(claim.object_ref(&())),
                access_modes: spec.access_modes,
                capacity: spec.resources.and_then(|resources| resources.requests),
                volume_mode: spec.volume_mode,
                storage_class_name: spec.storage_class_name,
                persistent_volume_reclaim_policy: class.reclaim_policy,
                csi: Some(CSIPersistentVolumeSource {
                    driver: PROVISIONER.to_owned(),
                    volume_handle: name,
                    ..CSIPersistentVolumeSource::default()
                }),
                ..PersistentVolumeSpec::default()
            }),
            status: None,
        };
        Api::all(Client::clone(&client)).create(&PostParams::default(), &volume).await?;
    }
    Ok(Action::await_change())
}

/// Deletes a volume whose claim has gone, unless it is to be retained.
pub(super) async fn reclaim(volume: Arc<PersistentVolume>, client: Arc<Client>) -> kube::Result<Action> {
    let phase = volume.status.as_ref().and_then(|status| status.phase.as_deref());
    let policy = volume.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref());
    if phase == Some("Released")
        && policy == Some("Delete")
        && names_this_provisioner(&*volume, PROVISIONED_BY_ANNOTATION)
    {
        let volumes = Api::<PersistentVolume>::all(Client::clone(&client));
        volumes.delete(&volume.name_any(), &DeleteParams::default()).await?;
    }
    Ok(Action::await_change())
}

fn names_this_provisioner(object: &impl ResourceExt, annotation: &str) -> bool {
    object.annotations().get(annotation).is_some_and(|name| name == PROVISIONER)
}
