use serde_json::{Value, json};

use super::*;
use crate::registration::testing::{Server, identity, options};

#[tokio::test]
async fn a_hub_may_refuse_to_let_the_agent_create_its_cluster() {
    let options = options("--spoke-external-server-urls=https://a.invalid");
    for (code, goes_on) in [(201, true), (401, true), (403, true), (500, false)] {
        let hub = Server::new(move |_, _| Some(code));
        let outcome =
            hub.registration(&options).unwrap().create_managed_cluster(&hub.client, &identity()).await;
        assert_eq!(outcome.is_ok(), goes_on, "{code}");
        let spec = hub.calls("POST", "/managedclusters").remove(0).body["spec"].take();
        assert_eq!(spec["managedClusterClientConfigs"], json!([{"url": "https://a.invalid"}]));
    }
}

#[tokio::test]
async fn a_hub_that_refuses_the_bootstrap_credentials_is_passed_over() {
    let options = options("");
    let hub = Server::new(|_, _| Some(403));
    assert!(hub.registration(&options).unwrap().check_may_join(&hub.client, &identity()).await.is_err());
}

#[test]
fn the_stored_kubeconfig_has_the_way_to_the_hub_and_always_verifies_it() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("kubeconfig");
    let ca_file = dir.path().join("ca.crt");
    let endpoint =
        json!({"server": "https://hub.invalid", "proxy-url": "http://proxy.invalid", "tls-server-name": "n"});
    let mut given = endpoint.clone();
    let mut expected = endpoint;
    (given["certificate-authority"], given["insecure-skip-tls-verify"]) = (json!(ca_file), true.into());
    expected["certificate-authority-data"] = "Y2E=".into();
    let bootstrap = json!({"clusters": [{"name": "h", "cluster": given}], "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "h"}}]});
    std::fs::write(ca_file, "ca").unwrap();
    std::fs::write(&file, bootstrap.to_string()).unwrap();
    let stored: Value =
        serde_json::from_slice(&HubConfig::of_file(&file).unwrap().kubeconfig().unwrap()).unwrap();
    assert_eq!(stored["clusters"], json!([{"name": "h", "cluster": expected}]));
    let user = json!({"client-certificate": "tls.crt", "client-key": "tls.key"});
    assert_eq!(stored["users"], json!([{"name": "default-auth", "user": user}]));
    assert_eq!(stored["current-context"], "default-context");
}
