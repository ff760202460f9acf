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
use windrose_certs::{CertificateAuthority, CsrState};
use windrose_controller::{Key, Objects, Preconditions, Queue, Requeue, Watch, WatchEvent};
use windrose_telemetry::Readiness;

/// Signs the approved CSRs of the registration driver `grpc`.
#[derive(Clone, Debug)]
pub(crate) struct GrpcSigner {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub max_lifetime: SignedDuration,
}

impl GrpcSigner {
    /// Reads the files on each call, since the CA is rotated.
    pub(crate) fn load_ca(&self) -> Result<CertificateAuthority> {
        let read =
            |path: &PathBuf| std::fs::read(path).with_context(|| format!("reading {}", path.display()));
        CertificateAuthority::parse(&read(&self.certificate)?, &read(&self.key)?).context("--grpc-ca-file")
    }

    /// Signs each approved CSR, for as long as the future is polled. Among replicas, the first write wins.
    pub(crate) async fn run(&self, client: &Client) {
        let (queue, runner) = Queue::new("broker-certificates");
        let watch =
            Watch::of::<CertificateSigningRequest>(client).fields(&format!("spec.signerName={GRPC_SIGNER}"));
        let watching = watch.feed(&Readiness::default(), |event| match event {
            WatchEvent::Seen(key, csr) if needs_signing(&csr) => queue.add(key.name),
            _ => {}
        });
        tokio::join!(watching, runner.run(crate::WORKERS, |name| self.sign(client, name)));
    }

    async fn sign(&self, client: &Client, name: Arc<str>) -> Result<Requeue> {
        let csrs = Objects::of::<CertificateSigningRequest>(client);
        let key = Key::new("", name);
        let Some(csr) = csrs.get(&key).await?.filter(needs_signing) else { return Ok(Requeue::OnChange) };
        let requested = csr.spec.expiration_seconds.map(|seconds| SignedDuration::from_secs(seconds.into()));
        let lifetime = requested.unwrap_or(SignedDuration::MAX).min(self.max_lifetime);
        let certificate = self.load_ca()?.issue_for(&csr.spec.request.0, &[], Timestamp::now(), lifetime)?;
        let status = json!({"certificate": ByteString(certificate.into_bytes())});
        let _ = csrs
            .merge_status(&key, Preconditions::of(&csr.metadata), status)
            .await
            .context("writing the certificate to the CSR")?;
        Ok(Requeue::OnChange)
    }
}

fn needs_signing(csr: &CertificateSigningRequest) -> bool {
    csr.spec.signer_name == GRPC_SIGNER && CsrState::of(csr) == CsrState::Approved
}
