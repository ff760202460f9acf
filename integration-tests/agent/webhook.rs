//! A mutating webhook that never gives the same answer twice.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use anyhow::{Result, ensure};
use k8s_openapi::ByteString;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use super::case::Case;
use super::objects::cluster_scoped;
use crate::support::eventually;

/// From now on, each write to a Widget in the case's namespace gives it another size.
pub(super) async fn resize_widgets(case: &Case) {
    let tls = case.world.process_group.issue_certificate(case.name).unwrap();
    let chain = vec![CertificateDer::from_pem_file(tls.cert_file).unwrap()];
    let key = PrivateKeyDer::from_pem_file(tls.key_file).unwrap();
    #[allow(deprecated, reason = "ring is the provider of the whole project")]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let config = ServerConfig::builder_with_provider(crypto).with_safe_default_protocol_versions().unwrap();
    let config = Arc::new(config.with_no_client_auth().with_single_cert(chain, key).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let config = config.clone();
            std::thread::spawn(|| answer(config, stream));
        }
    });

    let widgets = json!({
        "apiGroups": ["example.com"], "apiVersions": ["*"], "resources": ["widgets"],
        "operations": ["CREATE", "UPDATE"],
    });
    let webhooks = json!({"webhooks": [{
        "name": "resize.example.com",
        "clientConfig": {"url": url, "caBundle": ByteString(std::fs::read(tls.ca_file).unwrap())},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": case.name}},
        "rules": [widgets],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }]});
    let kind = "MutatingWebhookConfiguration";
    case.cluster.create(&cluster_scoped("admissionregistration.k8s.io/v1", kind, case.name, webhooks)).await;
    let rehearsal = format!("/apis/example.com/v1/namespaces/{}/widgets?dryRun=All", case.name);
    eventually(async || {
        let widget = case.cluster.0.create(&rehearsal, case.widget("probe")).await;
        ensure!(widget["spec"]["size"] != 1, "the webhook is not called yet");
        Ok(())
    })
    .await;
}

fn answer(config: Arc<ServerConfig>, stream: TcpStream) -> Result<()> {
    let mut stream = BufReader::new(StreamOwned::new(ServerConnection::new(config)?, stream));
    let mut length = 0;
    for line in stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()) {
        length = line.strip_prefix("Content-Length: ").map_or(Ok(length), str::parse)?;
    }
    let review: Value = serde_json::from_reader(stream.by_ref().take(length))?;
    let patch = json!([{"op": "replace", "path": "/spec/size", "value": fastrand::u32(2..)}]).to_string();
    let response = json!({
        "uid": review["request"]["uid"], "allowed": true, "patchType": "JSONPatch",
        "patch": ByteString(patch.into()),
    });
    let body =
        json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}).to_string();
    let head = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: application/json";
    write!(stream.get_mut(), "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len())?;
    Ok(stream.get_mut().flush()?)
}
