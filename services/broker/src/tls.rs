//! The listener's TLS. A client certificate is optional.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::RootCertStore;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use tokio_rustls::TlsAcceptor;
use windrose_certs::to_pem;
use windrose_grpc_server::tls::{Reloading, TlsProfile, read_certificates, read_key_pair};

/// The CA bundle is sent in a header, and a client accepts 16 KiB of headers.
const MAX_BUNDLE_BYTES: usize = 10_000;

#[derive(Clone, Debug)]
pub(crate) struct TlsSettings {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub client_ca: PathBuf,
    pub profile: TlsProfile,
}

/// The TLS configuration from one read of the files.
pub(crate) struct ListenerTls {
    pub acceptor: TlsAcceptor,
    /// The client CA bundle as PEM, if one of its CAs has also signed the serving certificate. The CA of the next
    /// serving certificate will then appear in the bundle before it is used.
    pub ca_bundle: Option<Arc<[u8]>>,
}

impl TlsSettings {
    pub(crate) fn watch(self) -> Result<Reloading<ListenerTls>> {
        Reloading::new(move || self.read())
    }

    fn read(&self) -> Result<ListenerTls> {
        let server = self.profile.server()?;
        let crypto = server.crypto_provider().clone();
        let pair = read_key_pair(&self.certificate, &self.key, &crypto)?;
        let mut roots = RootCertStore::empty();
        let client_cas = read_certificates(&self.client_ca)?;
        // The bundle is encoded anew, so that nothing else in the file, such as a key, is ever sent.
        let bundle = to_pem(&client_cas);
        roots.add_parsable_certificates(client_cas);
        let is_sent = bundle.len() <= MAX_BUNDLE_BYTES && is_signed_by(&pair.cert, &roots, &crypto);
        let clients =
            WebPkiClientVerifier::builder_with_provider(roots.into(), crypto).allow_unauthenticated();
        let clients = clients.build().with_context(|| format!("reading {}", self.client_ca.display()))?;
        let mut config = server
            .with_client_cert_verifier(clients)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(pair)));
        config.alpn_protocols = vec![b"h2".to_vec()];
        // No session resumption, so that each connection presents its certificate.
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        let ca_bundle = is_sent.then(|| bundle.into_bytes().into());
        Ok(ListenerTls { acceptor: Arc::new(config).into(), ca_bundle })
    }
}

fn is_signed_by(chain: &[CertificateDer<'_>], roots: &RootCertStore, crypto: &CryptoProvider) -> bool {
    let [own, intermediates @ ..] = chain else { return false };
    let algorithms = crypto.signature_verification_algorithms.all;
    ParsedCertificate::try_from(own)
        .and_then(|own| {
            verify_server_cert_signed_by_trust_anchor(&own, roots, intermediates, UnixTime::now(), algorithms)
        })
        .is_ok()
}
