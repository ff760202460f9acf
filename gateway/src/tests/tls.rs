//! TLS on both sides, with files that change while the gateway runs.

use std::fs;
use std::path::Path;

use tokio::sync::mpsc;
use tonic::transport::{Certificate, Channel, ClientTlsConfig};

use super::fixture::{FakeReplica, GatewayFixture, Server, wait_until};

/// Writes a new self-signed pair for `host`. Returns the certificate, and the flags that serve it.
fn issue(dir: &Path, name: &str, host: &str) -> (String, String) {
    let pair = rcgen::generate_simple_self_signed([host.to_owned()]).unwrap();
    let certificate = dir.join(format!("{name}.crt"));
    let key = dir.join(format!("{name}.key"));
    fs::write(&certificate, pair.cert.pem()).unwrap();
    fs::write(&key, pair.signing_key.serialize_pem()).unwrap();
    let flags = format!("--tls-cert-file={} --tls-private-key-file={}", certificate.display(), key.display());
    (pair.cert.pem(), flags)
}

fn trusting(gateway: &Server, certificate: &str) -> Channel {
    let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(certificate));
    Channel::from_shared(format!("https://{}", gateway.address))
        .unwrap()
        .tls_config(tls)
        .unwrap()
        .connect_lazy()
}

#[tokio::test]
async fn a_new_certificate_is_served_and_open_connections_stay() {
    let dir = tempfile::tempdir().unwrap();
    let (old, flags) = issue(dir.path(), "gateway", "127.0.0.1");
    let mut fixture = GatewayFixture::start(1, &flags).await;
    let before = trusting(&fixture.gateway, &old);
    fixture.channel = before.clone();
    fixture.probe().await.unwrap();

    let (new, _) = issue(dir.path(), "gateway", "127.0.0.1");
    fixture.channel = trusting(&fixture.gateway, &new);
    wait_until(async || fixture.probe().await.is_ok()).await;
    fixture.channel = trusting(&fixture.gateway, &old);
    fixture.probe().await.unwrap_err();
    fixture.channel = before;
    fixture.probe().await.unwrap();
}

#[tokio::test]
async fn a_replica_gets_calls_only_with_a_trusted_certificate_for_its_name() {
    let dir = tempfile::tempdir().unwrap();
    let (sender, received_calls) = mpsc::unbounded_channel();
    let (misnamed, flags) = issue(dir.path(), "status", "elsewhere.example");
    let replica = FakeReplica::start(0, sender, &flags);
    let ca_bundle = dir.path().join("ca.crt");
    fs::write(&ca_bundle, misnamed).unwrap();
    let address = replica.server.address;
    let file = ca_bundle.display();
    let gateway = Server::gateway(&format!("--backend=status=https://{address} --backend-ca-file={file}"));
    let channel = Channel::from_shared(format!("http://{}", gateway.address)).unwrap().connect_lazy();
    let fixture =
        GatewayFixture { gateway, replicas: vec![replica], received_calls, channel, token: "secret" };
    let refusal = fixture.probe().await.unwrap_err();
    assert!(refusal.message().contains("not valid for name"), "{refusal}");

    let (untrusted, _) = issue(dir.path(), "status", "127.0.0.1");
    wait_until(async || !fixture.probe().await.unwrap_err().message().contains("not valid for name")).await;
    fs::write(&ca_bundle, untrusted).unwrap();
    wait_until(async || fixture.probe().await.is_ok()).await;
}
