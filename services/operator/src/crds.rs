//! The CRDs of an installation. They hold users' data, so they are never pruned.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::ApiResource;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use windrose_api::object::Object;
use windrose_controller::{Key, Objects};

use crate::compare::{HASH_ANNOTATION, is_up_to_date, with_labels_and_hash};
use crate::installation::{StageError, StageResult};
use crate::target::InstallTarget;
use crate::untyped::{self, is_terminating, key, kind};

const VERSION_ANNOTATION: &str = "operator.open-cluster-management.io/version";
/// The value for [`VERSION_ANNOTATION`]. The suffix tells it from Open Cluster Management's versions, which cannot be
/// compared with Windrose's.
const OPERATOR_VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+windrose");

/// The CRDs that exist on a cluster, out of those that were asked for, by name.
pub(crate) struct LiveCrds {
    client: Client,
    pub live: BTreeMap<String, Value>,
}

impl LiveCrds {
    pub(crate) async fn read(client: &Client, crds: &[CustomResourceDefinition]) -> Result<Self> {
        let objects = Objects::of::<CustomResourceDefinition>(client);
        let get = async |name: String| {
            let found = objects.get::<Value>(&Key::new("", name.as_str())).await;
            anyhow::Ok(found.with_context(|| format!("reading the CRD {name}"))?.map(|crd| (name, crd)))
        };
        let live = try_join_all(crds.iter().map(ResourceExt::name_any).map(get)).await?;
        Ok(Self { client: client.clone(), live: live.into_iter().flatten().collect() })
    }

    pub(crate) fn use_a_webhook(&self) -> bool {
        self.live.values().any(uses_a_webhook)
    }

    pub(crate) fn has_foreign_webhook(&self, name: &str) -> bool {
        let is_foreign = |crd: &Value| crd["metadata"]["annotations"][HASH_ANNOTATION].is_null();
        self.live.get(name).is_some_and(|crd| uses_a_webhook(crd) && is_foreign(crd))
    }

    /// Creates or updates `crds`. Returns whether any was written.
    pub(crate) async fn install(
        &mut self,
        target: &mut InstallTarget,
        crds: &[CustomResourceDefinition],
        labels: &BTreeMap<String, String>,
    ) -> StageResult<bool> {
        let mut wrote = false;
        for mut object in crds.iter().map(Object::of) {
            target.desired.insert(untyped::id(&object.resource, &object.body));
            let live = self.live.get(object.name());
            if live.is_some_and(is_terminating) {
                return Err(StageError::Waiting(format!("the old {object} to be deleted")));
            }
            let Some(body) = plan_update(object.body.clone(), live, labels) else { continue };
            object.body = body;
            self.live
                .insert(object.name().to_owned(), untyped::server_side_apply(&self.client, &object).await?);
            wrote = true;
        }
        Ok(wrote)
    }

    /// Removes this version's annotation, so that any version may install over the CRDs, and removes `labels`.
    pub(crate) async fn disown(&self, labels: &[&str]) -> Result<()> {
        let labels: BTreeMap<_, _> = labels.iter().map(|&label| (label, Value::Null)).collect();
        let patch = json!({"metadata": {"annotations": {VERSION_ANNOTATION: null}, "labels": labels}});
        for (name, _) in self.live.iter().filter(|(_, crd)| is_from_this_version(crd)) {
            let api = kube::Api::<CustomResourceDefinition>::all(self.client.clone());
            let patched =
                api.patch_metadata(name, &Default::default(), &kube::api::Patch::Merge(&patch)).await;
            patched.with_context(|| format!("removing the version annotation from the CRD {name}"))?;
        }
        Ok(())
    }

    /// Deletes the CRDs that `should_delete` selects, with all their objects. The stage waits until they are gone.
    pub(crate) async fn remove(&self, should_delete: impl Fn(&Value) -> bool) -> StageResult {
        let mut remaining = Vec::new();
        for crd in self.live.values().filter(|crd| should_delete(crd)) {
            untyped::delete(&self.client, &kind::<CustomResourceDefinition>(), crd).await?;
            remaining.push(key(crd).to_string());
        }
        match remaining.join(", ").as_str() {
            "" => Ok(()),
            names => Err(StageError::Waiting(format!("these CRDs to go, with their objects: {names}"))),
        }
    }
}

fn uses_a_webhook(crd: &Value) -> bool {
    crd["spec"]["conversion"]["strategy"] == "Webhook"
}

/// Whether a Windrose operator installed the CRD, and the last installation that used it is gone.
pub fn is_abandoned(crd: &CustomResourceDefinition) -> bool {
    crd.annotations().contains_key(HASH_ANNOTATION) && !crd.annotations().contains_key(VERSION_ANNOTATION)
}

/// Whether this exact version of the operator wrote the CRD last.
pub(crate) fn is_from_this_version(crd: &Value) -> bool {
    crd["metadata"]["annotations"][VERSION_ANNOTATION] == OPERATOR_VERSION
}

/// The resource that the CRD defines, in its storage version.
pub(crate) fn storage_resource(crd: &Value) -> ApiResource {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let stored = as_list(&crd["spec"]["versions"]).iter().find(|version| version["storage"] == true);
    let group = text(&crd["spec"]["group"]);
    let version = stored.map(|version| text(&version["name"])).unwrap_or_default();
    let [kind, plural] = ["kind", "plural"].map(|field| text(&crd["spec"]["names"][field]));
    ApiResource { api_version: format!("{group}/{version}"), group, version, kind, plural }
}

pub(crate) fn as_list(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// What to write in place of `live`, if anything.
fn plan_update(mut desired: Value, live: Option<&Value>, labels: &BTreeMap<String, String>) -> Option<Value> {
    desired["metadata"]["annotations"][VERSION_ANNOTATION] = OPERATOR_VERSION.into();
    let Some(live) = live else { return Some(with_labels_and_hash(desired, labels)) };
    let annotations = &live["metadata"]["annotations"];
    // A Kubernetes SIG's CRD may have been installed by another product, which then keeps it.
    let is_foreign = live["spec"]["group"].as_str().is_some_and(|group| group.ends_with("k8s.io"))
        && annotations[VERSION_ANNOTATION].is_null()
        && annotations[HASH_ANNOTATION].is_null();
    if is_foreign
        || annotations[VERSION_ANNOTATION].as_str().and_then(parse_version) > parse_version(OPERATOR_VERSION)
    {
        return None;
    }
    // A version must stay for as long as objects may be stored in it.
    let versions = desired["spec"]["versions"].as_array_mut()?;
    for old in as_list(&live["spec"]["versions"]) {
        let is_stored = as_list(&live["status"]["storedVersions"]).contains(&old["name"]);
        if is_stored && versions.iter().all(|version| version["name"] != old["name"]) {
            let mut old = old.clone();
            old["storage"] = false.into();
            versions.push(old);
        }
    }
    let mut desired =
        Some(with_labels_and_hash(desired, labels)).filter(|desired| !is_up_to_date(live, desired))?;
    // A newer operator may write between our read and our write.
    desired["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
    Some(desired)
}

/// The numbers of a value like [`OPERATOR_VERSION`]. `None` for a version that is not Windrose's.
fn parse_version(version: &str) -> Option<Vec<u64>> {
    version
        .strip_suffix("+windrose")?
        .split('-')
        .next()?
        .split('.')
        .map(|number| number.parse().ok())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crd(group: &str, version: &str) -> Value {
        json!({"spec": {"group": group, "versions": [{"name": version, "storage": true}]}})
    }

    #[test]
    fn only_a_newer_stamp_of_ours_or_another_products_crd_is_left_alone() {
        for (group, stamp, writes) in [
            ("ours.io", None, true),
            ("ours.io", Some("0.0.9+windrose"), true),
            ("ours.io", Some(OPERATOR_VERSION), true),
            ("ours.io", Some("v999.0.0"), true),
            ("ours.io", Some("999.0.0+windrose"), false),
            ("about.k8s.io", None, false),
            ("about.k8s.io", Some("v1.0.0"), true),
        ] {
            let mut live = crd(group, "v1");
            live["metadata"]["annotations"][VERSION_ANNOTATION] = json!(stamp);
            assert_eq!(
                plan_update(crd(group, "v1"), Some(&live), &BTreeMap::new()).is_some(),
                writes,
                "{stamp:?}"
            );
        }
    }

    #[test]
    fn an_old_version_stays_until_nothing_is_stored_in_it() {
        let next = |mut live: Value, stored: &[&str]| {
            live["status"]["storedVersions"] = json!(stored);
            plan_update(crd("ours.io", "v2"), Some(&live), &BTreeMap::new())
        };
        let both = next(crd("ours.io", "v1"), &["v1"]).unwrap();
        assert_eq!(both["spec"]["versions"][1], json!({"name": "v1", "storage": false}));
        assert_eq!(next(both.clone(), &["v1", "v2"]), None);
        assert_eq!(next(both, &["v2"]).unwrap()["spec"], crd("ours.io", "v2")["spec"]);
    }
}
