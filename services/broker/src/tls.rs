//! The listener's TLS, which follows its files. A client certificate is welcome, and not required.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pem::{EncodeConfig, LineEnding, Pem};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier};
use rustls::version::{TLS12, TLS13};
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

/// The least time between two readings of the files.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// It travels in a header, of which a client takes 16 KiB.
const MAX_BUNDLE_BYTES: usize = 10_000;

#[derive(Clone, Debug)]
pub(crate) struct TlsSettings {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub client_ca: PathBuf,
    /// The x of TLS 1.x. Nothing before 1.2 is ever offered.
    pub minor_versions: RangeInclusive<u8>,
    /// For TLS 1.2. Empty means all.
    pub suites: Vec<String>,
}

pub(crate) struct Tls {
    settings: TlsSettings,
    current: Arc<Credentials>,
    read: Instant,
}

/// What the files held at one time.
pub(crate) struct Credentials {
    pub acceptor: TlsAcceptor,
    /// The clients' authorities as PEM, if one of them has signed our certificate too. The next one
    /// to do so will then be among them first.
    pub authorities: Option<Arc<[u8]>>,
}

impl Tls {
    pub(crate) fn load(settings: TlsSettings) -> Result<Self> {
        Ok(Self { current: settings.read()?, settings, read: Instant::now() })
    }

    /// Keeps the last good set while the files are being replaced.
    pub(crate) fn credentials(&mut self) -> Arc<Credentials> {
        if self.read.elapsed() >= RELOAD_INTERVAL {
            self.read = Instant::now();
            match self.settings.read() {
                Ok(current) => self.current = current,
                Err(error) => {
                    tracing::warn!(error = format!("{error:#}"), "serving the previous certificate");
                }
            }
        }
        self.current.clone()
    }
}

impl TlsSettings {
    fn read(&self) -> Result<Arc<Credentials>> {
        let reading = |path: &PathBuf| format!("reading {}", path.display());
        let certificates = |path: &PathBuf| -> Result<Vec<_>> {
            CertificateDer::pem_file_iter(path).and_then(Iterator::collect).with_context(|| reading(path))
        };
        let mut crypto =
            CryptoProvider::clone(CryptoProvider::get_default().context("there is no TLS provider")?);
        crypto.cipher_suites.retain(|suite| {
            let is_named = |name: &String| suite.suite().as_str() == Some(name);
            suite.tls13().is_some() || self.suites.is_empty() || self.suites.iter().any(is_named)
        });
        let crypto = Arc::new(crypto);
        let chain = certificates(&self.certificate)?;
        let key = PrivateKeyDer::from_pem_file(&self.key).with_context(|| reading(&self.key))?;
        let mut roots = RootCertStore::empty();
        let authorities = certificates(&self.client_ca)?;
        // Written anew, so that nothing else in the file, such as a key, is ever sent.
        let blocks: Vec<_> = authorities.iter().map(|it| Pem::new("CERTIFICATE", it.to_vec())).collect();
        let bundle = pem::encode_many_config(&blocks, EncodeConfig::new().set_line_ending(LineEnding::LF));
        roots.add_parsable_certificates(authorities);
        let is_sent = bundle.len() <= MAX_BUNDLE_BYTES && is_signed_by(&chain, &roots, &crypto);
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto.clone());
        let clients = clients.allow_unauthenticated().build().with_context(|| reading(&self.client_ca))?;
        let versions =
            [(2, &TLS12), (3, &TLS13)].into_iter().filter(|(it, _)| self.minor_versions.contains(it));
        let mut config = ServerConfig::builder_with_provider(crypto)
            .with_protocol_versions(&versions.map(|(_, version)| version).collect::<Vec<_>>())?
            .with_client_cert_verifier(clients)
            .with_single_cert(chain, key)
            .context("the key is not the certificate's")?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        // Each connection shows its certificate anew.
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        let authorities = is_sent.then(|| bundle.into_bytes().into());
        Ok(Arc::new(Credentials { acceptor: Arc::new(config).into(), authorities }))
    }
}

fn is_signed_by(chain: &[CertificateDer<'_>], roots: &RootCertStore, crypto: &CryptoProvider) -> bool {
    let [own, between @ ..] = chain else { return false };
    let algorithms = crypto.signature_verification_algorithms.all;
    ParsedCertificate::try_from(own)
        .and_then(|own| {
            verify_server_cert_signed_by_trust_anchor(&own, roots, between, UnixTime::now(), algorithms)
        })
        .is_ok()
}

#[cfg(test)]
mod tests {
    use rustls::ClientConfig;
    use tokio_rustls::TlsConnector;

    use super::*;

    #[tokio::test]
    async fn only_the_versions_and_suites_that_are_set_are_served() {
        const CHACHA: &str = "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256";
        #[allow(deprecated, reason = "ring is the one provider that this workspace builds")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let _ = CryptoProvider::clone(&crypto).install_default();
        let (dir, own) =
            (tempfile::tempdir().unwrap(), rcgen::generate_simple_self_signed(["hub".into()]).unwrap());
        let [certificate, key] = ["crt", "key"].map(|it| dir.path().join(it));
        std::fs::write(&certificate, own.cert.pem()).unwrap();
        std::fs::write(&key, own.signing_key.serialize_pem()).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(own.cert.der().clone()).unwrap();
        for (minor_versions, suites, offered, agreed) in [
            (2..=3, &[CHACHA, "UNKNOWN"][..], &TLS12, Some(CHACHA)),
            (2..=3, &[CHACHA], &TLS13, Some("TLS13_")),
            (2..=3, &["UNKNOWN"], &TLS12, None),
            (3..=3, &[], &TLS12, None),
            (0..=2, &[], &TLS13, None),
        ] {
            let (certificate, client_ca, key) = (certificate.clone(), certificate.clone(), key.clone());
            let suites = suites.iter().map(|&it| it.to_owned()).collect();
            let settings = TlsSettings { certificate, key, client_ca, minor_versions, suites };
            let client = ClientConfig::builder_with_provider(crypto.clone())
                .with_protocol_versions(&[offered])
                .unwrap();
            let client = TlsConnector::from(Arc::new(
                client.with_root_certificates(roots.clone()).with_no_client_auth(),
            ));
            let ((near, far), server) = (tokio::io::duplex(1 << 16), settings.read().unwrap());
            let (_, accepted) =
                tokio::join!(client.connect("hub".try_into().unwrap(), near), server.acceptor.accept(far));
            let suite =
                accepted.ok().and_then(|it| it.get_ref().1.negotiated_cipher_suite()?.suite().as_str());
            assert_eq!(
                suite.map(|it| agreed.is_some_and(|start| it.starts_with(start))),
                agreed.map(|_| true),
                "{settings:?}"
            );
        }
    }
}
