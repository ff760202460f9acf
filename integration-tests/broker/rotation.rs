//! The hub's CA is replaced under an agent whose cluster was accepted automatically.

use std::fs;

use anyhow::{Context, ensure};
use jiff::{SignedDuration, Timestamp};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair};
use serde_json::json;
use windrose_certs::{CertificateAuthority, PrivateKey, Subject};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{Credentials, SYSTEM_NAMESPACE, Sandbox};

use super::{agent_of, client};
use crate::agent::case::cluster_grant;
use crate::agent::drivers::Brokers;
use crate::agent::objects::{Server, WORK_API, cluster_scoped};
use crate::support::{BINARY, Rest, condition, config_map, eventually};

/// The account whose clusters the signing service accepts by itself.
pub(super) const TRUSTED: &str = "trusted";
const NAME: &str = "rotating";

pub(super) async fn an_agent_outlives_its_ca(sandbox: &Sandbox, brokers: &Brokers, broker: &Credentials) {
    let process_group = sandbox.process_group();
    let hub = Server(Rest::of(sandbox.hub()));
    let [certificate, key, bundle] =
        ["crt", "key", "ca"].map(|extension| process_group.scratch().join(format!("{NAME}.{extension}")));
    let serve_by = |ca: &str, ca_key: &str| {
        let own = PrivateKey::generate().unwrap();
        let lifetime = SignedDuration::from_hours(1);
        let request = own.request(&Subject { user: "broker".into(), ..Subject::default() }, &[]).unwrap();
        let ca = CertificateAuthority::parse(ca.as_bytes(), ca_key.as_bytes()).unwrap();
        let issued = ca.issue(request.as_bytes(), "127.0.0.1", Timestamp::now(), lifetime).unwrap();
        fs::write(&key, own.to_pem()).and_then(|()| fs::write(&certificate, issued)).unwrap();
    };
    let [old, old_key] = brokers.signer.each_ref().map(|path| fs::read_to_string(path).unwrap());
    serve_by(&old, &old_key);
    fs::write(&bundle, &old).unwrap();
    let address = process_group.reserve_address().unwrap();
    let replica = process_group.windrose("rotating-broker", BINARY, ["serve", "broker"]).unwrap();
    let replica = (replica.flag("--kubeconfig", broker.kubeconfig()).flag("--listen", address.to_string()))
        .flag("--namespace", SYSTEM_NAMESPACE)
        .flag("--tls-cert-file", &certificate)
        .flag("--tls-private-key-file", &key)
        .flag("--client-ca-file", &bundle);
    let _replica = replica.start().await.unwrap();

    let trusted = sandbox.hub().service_account(SYSTEM_NAMESPACE, TRUSTED).await.unwrap();
    let (role, _) = ServiceIdentity::of_bootstrap(SYSTEM_NAMESPACE).cluster_wide.unwrap();
    sandbox
        .hub()
        .apply(cluster_grant(TRUSTED, (SYSTEM_NAMESPACE, TRUSTED), &json!(role.rules)))
        .await
        .unwrap();
    let config = |ca: &str| {
        brokers
            .file(&json!({"url": address, "caFile": brokers.file(ca), "token": trusted.token()}).to_string())
    };
    let mut identity = ServiceIdentity::of_agent_on_cluster(NAME);
    identity.cluster_wide.as_mut().unwrap().1.metadata.name = Some(format!("windrose-agent-{NAME}"));
    let on_cluster = sandbox.clusters()[0].install_identity(&identity).await.unwrap();
    let dir = process_group.scratch().join(NAME);
    let agent =
        (process_group.windrose("rotating-agent", BINARY, ["agent", "--disable-leader-election"]).unwrap())
            .args(["--cluster-name", NAME, "--namespace", NAME, "--registration-auth=grpc"])
            .flag("--grpc-bootstrap-config", config(&old))
            .flag("--spoke-kubeconfig", on_cluster.kubeconfig())
            .flag("--hub-kubeconfig-dir", &dir);
    let agent = agent.start().await.unwrap();

    let new_key = KeyPair::generate().unwrap();
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.distinguished_name.push(DnType::CommonName, "the next signer");
    let new = params.self_signed(&new_key).unwrap().pem();
    fs::write(&bundle, format!("{new}{old}")).unwrap();
    let with_old_ca = client(&config(&old));
    eventually(async || {
        let sent = client(&config(&old)).fetch_ca_bundle(NAME).await?.context("it sends no bundle")?;
        ensure!(sent.starts_with(new.as_bytes()), "it sends the old bundle");
        Ok(())
    })
    .await;
    // In place of the hour that it would wait.
    agent.restart().await.unwrap();
    eventually(async || {
        ensure!(fs::read_to_string(dir.join("broker-ca.crt"))?.contains(&new), "it has the old bundle");
        Ok(())
    })
    .await;

    serve_by(&new, &new_key.serialize_pem());
    eventually(async || Ok(client(&config(&new)).fetch_ca_bundle(NAME).await?)).await;
    let stranded = with_old_ca.subscribe(&agent_of(NAME), windrose_cloudevents::DataType::Clusters).await;
    assert!(stranded.is_err(), "the old CA alone still serves");
    // As in a new pod, with nothing but its Secret.
    agent.kill();
    fs::remove_dir_all(&dir).unwrap();
    agent.restart().await.unwrap();
    let spec = json!({"workload": {"manifests": [config_map(NAME, "1")]}});
    let work = cluster_scoped(
        WORK_API,
        "ManifestWork",
        NAME,
        json!({"metadata": {"namespace": NAME}, "spec": spec}),
    );
    hub.create(&work).await;
    hub.until(&work, |live| condition(live, "Applied").starts_with("True")).await;
}
