//! TLS for a listener, with a certificate that is read again when its files change.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{ServerConfig, SupportedCipherSuite};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

/// Open Cluster Management takes both spellings.
const VERSIONS: [&str; 8] = [
    "VersionTLS10",
    "VersionTLS11",
    "VersionTLS12",
    "VersionTLS13",
    "TLSv1.0",
    "TLSv1.1",
    "TLSv1.2",
    "TLSv1.3",
];

/// The least time between two readings of the files.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

/// Narrows what a listener offers. Nothing before TLS 1.2 is ever offered.
#[derive(Clone, Debug, clap::Args)]
pub(crate) struct Profile {
    /// The oldest version of TLS to serve
    #[arg(long, value_name = "VERSION", default_value = "VersionTLS12")]
    #[arg(value_parser = VERSIONS)]
    tls_min_version: String,
    /// The only cipher suites for TLS 1.2, by their IANA names
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    tls_cipher_suites: Vec<String>,
}

impl Profile {
    fn allows(&self, suite: SupportedCipherSuite) -> bool {
        let is_named = |name: &String| suite.suite().as_str() == Some(name);
        suite.tls13().is_some()
            || !self.tls_min_version.ends_with('3')
                && (self.tls_cipher_suites.is_empty() || self.tls_cipher_suites.iter().any(is_named))
    }
}

#[derive(Clone)]
pub(crate) struct Tls(TlsAcceptor);

impl Tls {
    pub(crate) fn load(certificate: &Path, key: &Path, profile: &Profile) -> anyhow::Result<Self> {
        let crypto = CryptoProvider::get_default().context("the process has no TLS provider")?.clone();
        let files =
            Files { certificate: certificate.to_owned(), key: key.to_owned(), crypto: crypto.clone() };
        let latest = Mutex::new((files.read()?, Instant::now()));
        let mut offered = CryptoProvider::clone(&crypto);
        offered.cipher_suites.retain(|&suite| profile.allows(suite));
        let mut config = ServerConfig::builder_with_provider(offered.into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(Reloading { files, latest }));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Self(Arc::new(config).into()))
    }

    /// `None` if the client fails it, or takes too long.
    pub(crate) async fn handshake(&self, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
        tokio::time::timeout(HANDSHAKE_DEADLINE, self.0.accept(stream)).await.ok()?.ok()
    }
}

#[derive(Debug)]
struct Files {
    certificate: PathBuf,
    key: PathBuf,
    crypto: Arc<CryptoProvider>,
}

impl Files {
    fn read(&self) -> anyhow::Result<Arc<CertifiedKey>> {
        let reading = |path: &Path| format!("reading {}", path.display());
        let chain = CertificateDer::pem_file_iter(&self.certificate).and_then(Iterator::collect);
        let chain = chain.with_context(|| reading(&self.certificate))?;
        let key = PrivateKeyDer::from_pem_file(&self.key).with_context(|| reading(&self.key))?;
        Ok(Arc::new(
            CertifiedKey::from_der(chain, key, &self.crypto).context("the key is not the certificate's")?,
        ))
    }
}

/// Keeps the last good pair while the files are being replaced.
#[derive(Debug)]
struct Reloading {
    files: Files,
    latest: Mutex<(Arc<CertifiedKey>, Instant)>,
}

impl ResolvesServerCert for Reloading {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let (certified, read) = &mut *self.latest.lock();
        if read.elapsed() >= RELOAD_INTERVAL {
            *read = Instant::now();
            match self.files.read() {
                Ok(new) => *certified = new,
                Err(error) => {
                    tracing::warn!(error = format!("{error:#}"), "serving the previous certificate");
                }
            }
        }
        Some(certified.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_narrows_tls_12_and_leaves_tls_13() {
        let named = "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256";
        for (version, suites, old) in [
            ("VersionTLS12", &[][..], 6),
            ("VersionTLS12", &[named, "UNKNOWN"], 1),
            ("VersionTLS13", &[named], 0),
            ("TLSv1.2", &[], 6),
            ("TLSv1.3", &[], 0),
        ] {
            assert!(VERSIONS.contains(&version));
            let tls_cipher_suites = suites.iter().map(|&it| it.to_owned()).collect();
            let profile = Profile { tls_min_version: version.to_owned(), tls_cipher_suites };
            let offered = rustls::crypto::ring::ALL_CIPHER_SUITES.iter().filter(|&&it| profile.allows(it));
            assert_eq!(offered.count(), 3 + old, "{version} {suites:?}");
        }
    }
}
