//! The CAs that backends must be signed by.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// Verifies server certificates against a CA bundle that is read again for each connection. Connections are few and
/// long-lived.
#[derive(Debug)]
pub(crate) struct CaBundleVerifier {
    path: PathBuf,
    /// The last good verifier, which is used while the file cannot be read.
    latest: Mutex<Arc<WebPkiServerVerifier>>,
}

impl CaBundleVerifier {
    pub(crate) fn open(path: &Path) -> anyhow::Result<Self> {
        Ok(Self { path: path.to_owned(), latest: Mutex::new(read(path)?) })
    }
}

fn read(path: &Path) -> anyhow::Result<Arc<WebPkiServerVerifier>> {
    let read = || {
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_file_iter(path)? {
            roots.add(certificate?)?;
        }
        let crypto = CryptoProvider::get_default().context("the process has no TLS provider")?.clone();
        anyhow::Ok(WebPkiServerVerifier::builder_with_provider(roots.into(), crypto).build()?)
    };
    read().with_context(|| format!("reading the certificates in --backend-ca-file {}", path.display()))
}

impl ServerCertVerifier for CaBundleVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let mut latest = self.latest.lock();
        match read(&self.path) {
            Ok(new) => *latest = new,
            Err(error) => tracing::warn!(error = format!("{error:#}"), "keeping the previous CA bundle"),
        }
        latest.verify_server_cert(certificate, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.latest.lock().verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.latest.lock().verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.latest.lock().supported_verify_schemes()
    }
}
