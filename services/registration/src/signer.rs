//! Issues the certificates with which agents reach the broker. The broker itself never holds this key.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::Client;
use serde_json::json;
use windrose_api::cluster::GRPC_SIGNER;
use windrose_certs::{Authority, RequestState};
use windrose_controller::{Change, Guard, Key, Next, Objects, Queue, Watch};
use windrose_telemetry::Readiness;

#[derive(Clone, Debug)]
pub(crate) struct Signer {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub longest_lifetime: SignedDuration,
}

impl Signer {
    /// From the files as they are now, since they are rotated.
    pub(crate) fn authority(&self) -> Result<Authority> {
        let read =
            |path: &PathBuf| std::fs::read(path).with_context(|| format!("reading {}", path.display()));
        Authority::parse(&read(&self.certificate)?, &read(&self.key)?).context("--grpc-ca-file")
    }

    /// Signs each approved request, for as long as it is polled. Of several replicas, the first wins.
    pub(crate) async fn run(&self, client: &Client) {
        let (queue, runner) = Queue::new("broker-certificates");
        let watch =
            Watch::of::<CertificateSigningRequest>(client).fields(&format!("spec.signerName={GRPC_SIGNER}"));
        let watching = watch.feed(&Readiness::default(), |event| match event {
            Change::Seen(key, csr) if is_due(&csr) => queue.add(key.name),
            _ => {}
        });
        tokio::join!(watching, runner.run(crate::WORKERS, |name| self.sign(client, name)));
    }

    async fn sign(&self, client: &Client, name: Arc<str>) -> Result<Next> {
        let csrs = Objects::of::<CertificateSigningRequest>(client);
        let key = Key::new("", name);
        let Some(csr) = csrs.get(&key).await?.filter(is_due) else { return Ok(Next::Idle) };
        let requested = csr.spec.expiration_seconds.map(|seconds| SignedDuration::from_secs(seconds.into()));
        let lifetime = requested.unwrap_or(SignedDuration::MAX).min(self.longest_lifetime);
        let certificate =
            self.authority()?.issue_for(&csr.spec.request.0, &[], Timestamp::now(), lifetime)?;
        let status = json!({"certificate": ByteString(certificate.into_bytes())});
        let _ =
            csrs.merge_status(&key, Guard::of(&csr.metadata), status).await.context("issuing it")?;
        Ok(Next::Idle)
    }
}

fn is_due(csr: &CertificateSigningRequest) -> bool {
    csr.spec.signer_name == GRPC_SIGNER && RequestState::of(csr) == RequestState::Approved
}
