//! A hosted hub whose cluster has objects stored in a version that we do not have.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use windrose_api::crds;

use super::hosted::{CLUSTER_SETS_CRD, MANAGER};
use super::*;

const ADMISSION: &str = "admissionregistration.k8s.io/v1";
const CLUSTER: &str = "cluster.open-cluster-management.io";

/// The ManagedClusterSet CRD as an earlier hub left it.
pub(super) fn old_cluster_set_crd() -> CustomResourceDefinition {
    let mut crd =
        crds::hub().into_iter().find(|crd| crd.metadata.name.as_deref() == Some(CLUSTER_SETS_CRD)).unwrap();
    crd.spec.versions[0].name = "v1beta1".into();
    crd
}

pub(super) async fn create_a_cluster_set_that_cannot_be_rewritten(hub: &ControlPlane) -> Value {
    let old = |api_version: &str, kind: &str, spec: Value| {
        let metadata = json!({"name": "old"});
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
    };
    let rule = json!({"apiGroups": [CLUSTER], "apiVersions": ["*"], "resources": ["managedclustersets"],
                      "resourceNames": ["old"], "operations": ["UPDATE"]});
    let policy =
        json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false"}]});
    let binding = json!({"policyName": "old", "validationActions": ["Deny"]});
    let frozen = [
        old(ADMISSION, "ValidatingAdmissionPolicy", policy),
        old(ADMISSION, "ValidatingAdmissionPolicyBinding", binding),
    ];
    hub.apply(frozen).await.unwrap();
    let cluster_set = old(&format!("{CLUSTER}/v1beta1"), "ManagedClusterSet", json!({}));
    Rest::of(hub).create(&format!("/apis/{CLUSTER}/v1beta1/managedclustersets"), cluster_set).await
}

/// The first report is soon replaced, so it is looked for in the history from the version `since` on.
pub(super) async fn the_migration_is_announced(home: &ControlPlane, since: &Value) {
    let path = format!("{MANAGERS}?watch=true&timeoutSeconds=1&resourceVersion={}", since.as_str().unwrap());
    eventually(async || {
        let history = home.client()?.request_text(http::Request::get(&path).body(Vec::new())?).await?;
        ensure!(history.contains("StorageVersionMigrationProcessing"), "{history:.500}");
        Ok(())
    })
    .await;
}

pub(super) async fn old_objects_are_rewritten(at_home: &Rest, on_hub: &Rest, before: &Value) {
    let crd = format!("{CRDS}/{CLUSTER_SETS_CRD}");
    wait_for_condition(at_home, MANAGER, "MigrationSucceeded", "False StorageVersionMigrationFailed").await;
    assert_eq!(on_hub.get(&crd).await.unwrap()["status"]["storedVersions"], json!(["v1beta1", "v1beta2"]));

    on_hub.delete(&format!("/apis/{ADMISSION}/validatingadmissionpolicybindings/old")).await;
    wait_for_condition(at_home, MANAGER, "MigrationSucceeded", "True StorageVersionMigrationSucceed").await;
    let crd = wait_for_object(on_hub, &crd, |live| live["spec"]["versions"][1].is_null()).await;
    assert_eq!(crd["status"]["storedVersions"], json!(["v1beta2"]));
    // Had the cluster set not been rewritten, it could no longer be read.
    let after = on_hub.get(&format!("/apis/{CLUSTER}/v1beta2/managedclustersets/old")).await.unwrap();
    assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);
}
