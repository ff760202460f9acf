use windrose_api::addon::DEFAULT_INSTALL_NAMESPACE;
use windrose_api::cluster::CLIENT_SIGNER;

use super::*;

fn addon(spec: &Value, status: &Value) -> ManagedClusterAddOn {
    let metadata = json!({"name": "a", "namespace": "c"});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
}

#[test]
fn a_lease_is_looked_for_where_the_add_on_runs_unless_its_manager_reports() {
    let asked = json!({"installNamespace": "asked"});
    for (spec, status, expected) in [
        (&json!({}), json!({}), Some(DEFAULT_INSTALL_NAMESPACE)),
        (&asked, json!({}), Some("asked")),
        (&asked, json!({"namespace": "stated"}), Some("stated")),
        (&asked, json!({"healthCheck": {"mode": "Customized"}}), None),
    ] {
        let namespace = lease::location_of(&addon(spec, &status)).map(|(location, _)| location.namespace);
        assert_eq!(namespace.as_deref(), expected, "{spec} {status}");
    }
}

#[test]
fn the_token_driver_names_itself_and_its_account_once() {
    let asking = addon(&json!({}), &json!({"registrations": [{"signerName": CLIENT_SIGNER}]}));
    let status = token::driver_patch(&asking, KubeClientDriver::Token).unwrap();
    assert_eq!(status["kubeClientDriver"], "token");
    assert_eq!(status["registrations"][0]["subject"], json!({"user": "system:serviceaccount:c:a-agent"}));
    assert_eq!(token::driver_patch(&addon(&json!({}), &status), KubeClientDriver::Token), None);
}
