//! What real agents do for add-ons, and the two versions of the API, in the sandbox.

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use rustls::pki_types::CertificateSigningRequestDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use windrose_certs::{Certificate, CertificateAuthority, PrivateKey};
use windrose_sandbox::ControlPlane;

use super::permissions::{REQUESTS, current_cluster_permission, role};
use super::{Addon, CLUSTERS, GROUP, new_condition};
use crate::support::{Cli, Rest, config_map, consistently, eventually, sandbox};

/// One entry of a secret.
async fn entry(cluster: &ControlPlane, secret: &str, key: &str) -> Result<Vec<u8>> {
    let secret: Secret = serde_json::from_value(Rest::of(cluster).get(secret).await?)?;
    Ok(secret.data.unwrap_or_default().remove(key).with_context(|| format!("there is no {key}"))?.0)
}

/// Lists ConfigMaps on the hub as a pod that mounts the secret would. Returns the HTTP status.
pub(super) async fn list_on_hub(cluster: &ControlPlane, secret: &str, namespace: &str) -> Result<u16> {
    let mount = tempfile::tempdir()?;
    let secret: Secret = serde_json::from_value(Rest::of(cluster).get(secret).await?)?;
    for (name, content) in secret.data.unwrap_or_default() {
        std::fs::write(mount.path().join(name), content.0)?;
    }
    let client = windrose_controller::connect(Some(&mount.path().join("kubeconfig"))).await?;
    let request = http::Request::get(format!("/api/v1/namespaces/{namespace}/configmaps")).body(Vec::new())?;
    match client.request::<Value>(request).await {
        Ok(_) => Ok(200),
        Err(kube::Error::Api(status)) => Ok(status.code),
        Err(error) => Err(error.into()),
    }
}

#[tokio::test]
async fn a_custom_signer_issues_a_certificate_that_goes_with_the_add_on() {
    let sandbox = sandbox().await;
    let addon = Addon::new(sandbox.hub(), "custom");
    let cluster = &sandbox.clusters()[0];
    let key = KeyPair::generate().unwrap();
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let root = params.self_signed(&key).unwrap().pem();
    let key = key.serialize_pem();
    let data = json!({"tls.crt": root, "tls.key": key});
    let ca = json!({"metadata": {"name": "custom-ca"}, "stringData": data});
    addon.hub.create("/api/v1/namespaces/windrose-system/secrets", ca).await;
    let subject = json!({"user": "u", "groups": ["a", "b", "c"], "organizationUnit": ["d"]});
    let signer =
        json!({"signerName": "example.com/custom", "signingCA": {"name": "custom-ca"}, "subject": subject});
    let template = addon
        .template(
            "1",
            &[config_map("custom", "1")],
            json!([{"type": "CustomSigner", "customSigner": signer}]),
        )
        .await;
    addon
        .define(
            &[template, addon.settings("all", json!({"agentInstallNamespace": "default"})).await],
            json!({}),
        )
        .await;
    let said = Cli(sandbox).ok("addon enable custom --clusters cluster1").await;
    super::example::reaches_an_agent(sandbox, &said).await;

    let secret = "/api/v1/namespaces/default/secrets/custom-example.com-custom-client-cert";
    let issued = eventually(async || Certificate::parse(&entry(cluster, secret, "tls.crt").await?)).await;
    assert_eq!(
        (issued.subject.user.as_str(), issued.subject.groups.len(), issued.subject.units.len()),
        ("u", 3, 1)
    );
    assert_eq!(issued.not_after.duration_since(issued.not_before).as_hours(), 24);
    assert!(entry(cluster, secret, "kubeconfig").await.is_err());
    Rest::of(cluster).delete(secret).await;
    eventually(async || entry(cluster, secret, "tls.crt").await).await;

    // With its backdating this certificate lasts 5 minutes, and is due for renewal 60 to 75 s before it expires.
    let request = PrivateKey::generate().unwrap().request(&issued.subject, &[]).unwrap();
    let end = Timestamp::now() + SignedDuration::from_secs(78);
    let ca = CertificateAuthority::parse(root.as_bytes(), key.as_bytes()).unwrap();
    let ageing = ca.issue(request.as_bytes(), "custom", end, SignedDuration::ZERO).unwrap();
    Rest::of(cluster).merge(secret, json!({"stringData": {"tls.crt": ageing}})).await;
    eventually(async || {
        let stored = Certificate::parse(&entry(cluster, secret, "tls.crt").await?)?;
        ensure!(stored.not_after > end && stored.subject == issued.subject, "it is not renewed: {stored:?}");
        Ok(())
    })
    .await;

    // The hub loses the add-on, and its work runs on.
    let orphan = ["delete", "managedclusteraddon", "custom", "--namespace=cluster1", "--cascade=orphan"];
    sandbox.hub().kubectl(orphan).await.unwrap();
    consistently(async || entry(cluster, secret, "tls.crt").await.map(drop)).await;
    Cli(sandbox).ok("addon enable custom --clusters cluster1").await;
    let instance =
        addon.until_field(&addon.on("cluster1"), "/metadata/ownerReferences/0/name", "custom").await;
    let owner = instance["metadata"]["uid"].clone();
    addon.until_field(&addon.work("cluster1", "deploy-0"), "/metadata/ownerReferences/0/uid", owner).await;

    Cli(sandbox).ok("addon disable custom --clusters cluster1").await;
    eventually(async || Rest::of(cluster).ensure_absent(secret).await).await;
}

#[tokio::test]
async fn an_agent_with_the_token_driver_gets_a_token_for_its_cluster_alone() {
    let sandbox = sandbox().await;
    let addon = Addon::new(sandbox.hub(), "tokens");
    let cluster = &sandbox.clusters()[1];
    let name = "token-user";
    let agent = sandbox.agent(name, cluster, Some("registration")).await.unwrap();
    let host = &sandbox.clusters()[2];
    Rest::of(host).create("/api/v1/namespaces", json!({"metadata": {"name": name}})).await;
    let agent = agent.flag("--kubeconfig", host.kubeconfig());
    let _agent = agent.flag("--addon-kubeclient-registration-auth", "token").spawn().unwrap();
    eventually(async || {
        Cli(sandbox).run(&format!("cluster accept {name}"), "").await.map_err(anyhow::Error::msg)?;
        let joined = super::describe(
            &addon.hub.get(&format!("{CLUSTERS}/{name}")).await?["status"],
            "ManagedClusterJoined",
        );
        ensure!(joined.starts_with("True"), "{name} has not joined");
        Ok(())
    })
    .await;
    sandbox.hub().apply([role("tokens", "configmaps")]).await.unwrap();
    let registration = json!([{"type": "KubeClient", "kubeClient": {"hubPermissions": [current_cluster_permission("tokens")]}}]);
    let template = addon.template("1", &[config_map("tokens", "1")], registration).await;
    addon
        .define(
            &[template, addon.settings("all", json!({"agentInstallNamespace": "default"})).await],
            json!({}),
        )
        .await;
    addon.enable(name).await;

    let secret = "/api/v1/namespaces/default/secrets/tokens-hub-kubeconfig";
    let works_with_other_than = async |old: &[u8]| {
        let token = entry(cluster, secret, "token").await?;
        ensure!(
            token != old && list_on_hub(cluster, secret, name).await? == 200,
            "the token is old or refused"
        );
        Ok(token)
    };
    let first = eventually(async || works_with_other_than(b"").await).await;
    addon.until_condition(name, "TokenRefreshed", "True").await;
    assert_eq!(list_on_hub(cluster, secret, "cluster1").await.unwrap(), 403);
    let account = format!("/api/v1/namespaces/{name}/serviceaccounts/tokens-agent");
    addon.hub.delete(&account).await;
    eventually(async || works_with_other_than(&first).await).await;

    // A hosted add-on has its secret where the agent runs.
    let hosted = json!({"annotations": {format!("{GROUP}/hosting-cluster-name"): "cluster3"}});
    addon.hub.merge(&addon.on(name), json!({"metadata": hosted})).await;
    assert_eq!(eventually(async || list_on_hub(host, secret, name).await).await, 200);
    eventually(async || Rest::of(cluster).ensure_absent(secret).await).await;

    addon.hub.delete(&addon.on(name)).await;
    addon.is_gone(&account).await;
    eventually(async || Rest::of(host).ensure_absent(secret).await).await;
}

#[tokio::test]
async fn a_manager_that_speaks_v1beta1_gets_credentials_and_health_from_the_agent() {
    let sandbox = sandbox().await;
    let addon = Addon::new(sandbox.hub(), "leased");
    let cluster = &sandbox.clusters()[2];
    let collection = format!("/apis/{GROUP}/v1beta1/namespaces/cluster3/managedclusteraddons");
    let annotations = json!({format!("{GROUP}/v1alpha1-install-namespace"): "default"});
    let object = json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": "ManagedClusterAddOn",
        "metadata": {"name": "leased", "annotations": annotations}, "spec": {}});
    addon.hub.create(&collection, object).await;
    let alpha = addon.on("cluster3");
    let beta = format!("{collection}/leased");
    addon
        .hub
        .merge(&format!("{alpha}/status"), json!({"status": {"addOnConfiguration": {"crName": "kept"}}}))
        .await;
    let status = json!({"registrations": [{"type": "kubeClient", "kubeClient": {}}],
        "conditions": [new_condition("Own", "True", "Test")]});
    addon.hub.merge(&format!("{beta}/status"), json!({"status": status})).await;
    addon.until_field(&beta, "/status/registrations/0/kubeClient/driver", "csr").await;
    let stored = addon.until_field(&alpha, "/spec/installNamespace", "default").await;
    assert_eq!(
        (&stored["status"]["addOnConfiguration"]["crName"], &stored["metadata"]["annotations"]),
        (&json!("kept"), &Value::Null)
    );

    // Approving is the business of the add-on's own manager.
    let selector = "--selector=open-cluster-management.io/addon-name=leased";
    let request = eventually(async || {
        let found = sandbox.hub().kubectl(["get", "csr", selector, "-o", "name"]).await?;
        found.lines().next().map(str::to_owned).context("there is no request")
    });
    let request = request.await;
    let name = request.rsplit('/').next().unwrap();
    let asked = addon.hub.get(&format!("{REQUESTS}/{name}")).await.unwrap();
    assert!(name.starts_with("addon-cluster3-leased-"), "{name}");
    assert_eq!(asked["metadata"]["labels"]["open-cluster-management.io/cluster-name"], "cluster3");
    let pem: ByteString = serde_json::from_value(asked["spec"]["request"].clone()).unwrap();
    let der = CertificateSigningRequestDer::from_pem_slice(&pem.0).unwrap();
    assert!(String::from_utf8_lossy(&der).contains("leased.addon.open-cluster-management.io"));
    sandbox.hub().kubectl(["certificate", "approve", name]).await.unwrap();
    let secret = "/api/v1/namespaces/default/secrets/leased-hub-kubeconfig";
    assert_eq!(eventually(async || list_on_hub(cluster, secret, "cluster3").await).await, 403);

    addon.until_condition("cluster3", "Available", "Unknown ManagedClusterAddOnLeaseNotFound").await;
    let renewed = |time: Timestamp| {
        json!({"metadata": {"name": "leased"},
        "spec": {"renewTime": format!("{time:.6}")}})
    };
    let leases = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
    let now = Timestamp::now();
    Rest::of(cluster).create(leases, renewed(now)).await;
    addon.until_condition("cluster3", "Available", "True ManagedClusterAddOnLeaseUpdated").await;
    // The certificate expires after this last event, so only the agent's own timer can notice.
    let nearly_over = renewed(Timestamp::now() - SignedDuration::from_secs(290));
    Rest::of(cluster).merge(&format!("{leases}/leased"), nearly_over).await;
    addon.until_condition("cluster3", "Available", "False ManagedClusterAddOnLeaseUpdateStopped").await;
    let label = "/metadata/labels/feature.open-cluster-management.io~1addon-leased";
    addon.until_field(&format!("{CLUSTERS}/cluster3"), label, "unhealthy").await;
    addon.hub.merge(&format!("{beta}/status"), json!({"status": {"registrations": []}})).await;
    eventually(async || Rest::of(cluster).ensure_absent(secret).await).await;
    addon.hub.delete(&beta).await;
}

#[tokio::test]
async fn each_kind_stores_alpha_and_serves_beta() {
    let hub = Rest::of(sandbox().await.hub());
    for (plural, conversion) in [
        ("clustermanagementaddons", "Webhook"),
        ("managedclusteraddons", "Webhook"),
        ("addontemplates", "None"),
        ("addondeploymentconfigs", "None"),
    ] {
        let path = format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{plural}.{GROUP}");
        let crd = hub.get(&path).await.unwrap();
        assert_eq!(crd["status"]["storedVersions"], json!(["v1alpha1"]), "{plural}");
        assert_eq!(crd["spec"]["conversion"]["strategy"], conversion, "{plural}");
        hub.list(&format!("/apis/{GROUP}/v1beta1/{plural}")).await.unwrap();
    }
}
