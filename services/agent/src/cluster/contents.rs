//! What deleting a Namespace or a CRD would delete with it.

use kube::api::{ApiResource, GroupVersionKind, ObjectMeta};
use serde_json::Value;
use windrose_controller::{Key, Objects, is_namespace_default, namespaced_kinds};

use super::{ClusterApi, Error, Result, TargetObject};
use crate::json;

impl ClusterApi {
    /// Names an object that lives in this Namespace or CRD, if there is one.
    pub(crate) async fn find_contained_object(
        &self,
        target: &TargetObject,
        object: &Value,
    ) -> Result<Option<String>> {
        let found = match target.kind.group_kind() {
            ("", "Namespace") => self.find_in_namespace(&target.key.name).await,
            _ => self.find_custom_resource(object).await,
        };
        found.map_err(|error| Error::new(error, None))
    }

    async fn find_in_namespace(&self, namespace: &str) -> kube::Result<Option<String>> {
        let kinds = namespaced_kinds(self.client()).await?;
        for kind in &kinds {
            let objects = Objects::of_resource(self.client(), kind.clone());
            let listed = objects.empty_if_unserved(objects.list_metadata(namespace, "").await).await?;
            if let Some(member) = listed.iter().find(|meta| blocks_namespace_deletion(kind, meta, &kinds)) {
                return Ok(Some(format!("{} {}", kind.kind, Key::of(member))));
            }
        }
        Ok(None)
    }

    async fn find_custom_resource(&self, crd: &Value) -> kube::Result<Option<String>> {
        let spec = &crd["spec"];
        let Some(version) = json::items(&spec["versions"]).iter().find(|version| version["served"] == true)
        else {
            return Ok(Some("objects that no served version lists".to_owned()));
        };
        let kind = json::text(&spec["names"]["kind"]);
        let gvk = GroupVersionKind::gvk(json::text(&spec["group"]), json::text(&version["name"]), kind);
        let resource = ApiResource::from_gvk_with_plural(&gvk, json::text(&spec["names"]["plural"]));
        let listed = Objects::of_resource(self.client(), resource).list_metadata("", "").await?;
        let remaining = listed.iter().find(|meta| meta.deletion_timestamp.is_none());
        Ok(remaining.map(|meta| format!("{kind} {}", Key::of(meta))))
    }
}

/// Whether an object keeps its namespace from being deleted. An object whose owners are all in the namespace too does
/// not: it is garbage collected with them, and each owner is checked separately.
fn blocks_namespace_deletion(kind: &ApiResource, meta: &ObjectMeta, namespaced: &[ApiResource]) -> bool {
    let owners = meta.owner_references.as_deref().unwrap_or_default();
    let is_dependent = !owners.is_empty()
        && owners.iter().all(|owner| {
            let group = owner.api_version.split_once('/').map_or("", |(group, _)| group);
            namespaced.iter().any(|kind| kind.group == group && kind.kind == owner.kind)
        });
    match (kind.group.as_str(), kind.kind.as_str()) {
        _ if meta.deletion_timestamp.is_some() || is_namespace_default(kind, meta) => false,
        ("", "PersistentVolumeClaim") => true,
        // Endpoints are deleted with their Service, though they have no owner reference.
        ("", "Endpoints") => false,
        _ => !is_dependent,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::apps::v1::ReplicaSet;
    use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod};
    use serde_json::json;

    use super::*;

    #[test]
    fn what_the_garbage_collector_is_about_to_take_keeps_no_namespace() {
        let owned_by = |api_version: &str, kind: &str| json!({"ownerReferences": [{"apiVersion": api_version, "kind": kind, "name": "a", "uid": "u"}]});
        let pod = ApiResource::erase::<Pod>(&());
        for (kind, meta, expected) in [
            (&pod, json!({}), true),
            (&pod, json!({"deletionTimestamp": "2026-01-01T00:00:00Z"}), false),
            (&pod, owned_by("apps/v1", "ReplicaSet"), false),
            (&pod, owned_by("work.open-cluster-management.io/v1", "AppliedManifestWork"), true),
            (&ApiResource::erase::<PersistentVolumeClaim>(&()), owned_by("apps/v1", "ReplicaSet"), true),
            (&ApiResource::erase::<ConfigMap>(&()), json!({"name": "kube-root-ca.crt"}), false),
        ] {
            let parsed = serde_json::from_value(meta.clone()).unwrap();
            assert_eq!(
                blocks_namespace_deletion(kind, &parsed, &[ApiResource::erase::<ReplicaSet>(&())]),
                expected,
                "{meta}"
            );
        }
    }
}
