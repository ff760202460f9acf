//! TLS for a listener, with files that are read again when they change.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::version::{TLS12, TLS13};
use rustls::{CipherSuite, ConfigBuilder, ServerConfig, WantsVerifier};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

/// The least time between two readings of the files.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Restricts the TLS versions and cipher suites that a listener or a client offers. Nothing before TLS 1.2 is ever
/// offered, and an empty string counts as unset.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(about = None, long_about = None)]
pub struct TlsProfile {
    /// The oldest version of TLS to use [default: VersionTLS12]
    #[arg(long = "tls-min-version", value_name = "VERSION")]
    pub min_version: Option<String>,
    #[arg(skip)]
    pub max_version: Option<String>,
    /// The only cipher suites to use, by their IANA names. TLS 1.3 keeps all its own unless one is listed
    #[arg(long = "tls-cipher-suites", value_name = "NAMES")]
    pub cipher_suites: Option<String>,
}

impl TlsProfile {
    /// Takes from `other` what is not set here.
    #[must_use]
    pub fn or(&self, other: Self) -> Self {
        let either = |own: &Option<String>, other| own.clone().filter(|value| !value.is_empty()).or(other);
        Self {
            min_version: either(&self.min_version, other.min_version),
            max_version: either(&self.max_version, other.max_version),
            cipher_suites: either(&self.cipher_suites, other.cipher_suites),
        }
    }

    pub fn is_set(&self) -> bool {
        [&self.min_version, &self.max_version, &self.cipher_suites]
            .into_iter()
            .flatten()
            .any(|setting| !setting.trim().is_empty())
    }

    /// Fails if a setting names a version or a cipher suite that does not exist, or leaves none to use.
    pub fn check(&self) -> Result<()> {
        #[allow(deprecated, reason = "ring is the one provider that this workspace builds")]
        self.restrict(&mut rustls::crypto::ring::default_provider())
    }

    /// The allowed minor versions: the x of TLS 1.x.
    pub fn versions(&self) -> Result<RangeInclusive<u8>> {
        let versions = minor_version(self.min_version.as_deref(), 2)?.max(2)
            ..=minor_version(self.max_version.as_deref(), 3)?;
        ensure!(
            !versions.is_empty(),
            "tls_max_version must be at least VersionTLS12, and the oldest version"
        );
        Ok(versions)
    }

    fn suites(&self) -> Result<Vec<CipherSuite>> {
        let names = self.cipher_suites.iter().flat_map(|list| list.split(',')).map(str::trim);
        names.filter(|name| !name.is_empty()).map(cipher_suite).collect()
    }

    /// Keeps only the cipher suites that the profile allows. rustls offers no version for which it has no suite.
    pub fn restrict(&self, crypto: &mut CryptoProvider) -> Result<()> {
        let listed = self.suites()?;
        let versions = self.versions()?;
        // Lists written for Go programs often leave TLS 1.3 out, since Go always offers all its suites.
        let lists_tls13 = listed.iter().any(|&suite| is_tls13(suite));
        crypto.cipher_suites.retain(|suite| match suite.tls13() {
            Some(_) => versions.contains(&3) && (!lists_tls13 || listed.contains(&suite.suite())),
            None => versions.contains(&2) && (listed.is_empty() || listed.contains(&suite.suite())),
        });
        ensure!(
            listed.is_empty() || crypto.cipher_suites.iter().any(|suite| listed.contains(&suite.suite())),
            "none of the listed cipher suites can be used; list one of TLS 1.3, or an ECDHE suite with GCM or \
             CHACHA20 if TLS 1.2 is allowed"
        );
        Ok(())
    }

    /// A server configuration that offers what the profile allows. A suite that the provider lacks is left out.
    pub fn server(&self) -> Result<ConfigBuilder<ServerConfig, WantsVerifier>> {
        let mut crypto =
            CryptoProvider::clone(CryptoProvider::get_default().context("the process has no TLS provider")?);
        self.restrict(&mut crypto)?;
        let versions: Vec<_> =
            self.versions()?.map(|minor| if minor == 2 { &TLS12 } else { &TLS13 }).collect();
        let server = ServerConfig::builder_with_provider(crypto.into()).with_protocol_versions(&versions);
        server.context("none of the cipher suites can be served")
    }
}

/// Takes an IANA name, or Go's shorter one for a ChaCha20 suite. The suite need not be one that is supported.
fn cipher_suite(name: &str) -> Result<CipherSuite> {
    let is_named = |suite: &CipherSuite| {
        let iana = suite.as_str().map(|known| known.replacen("TLS13_", "TLS_", 1));
        iana.is_some_and(|iana| {
            iana == name || (name.ends_with("POLY1305") && iana == format!("{name}_SHA256"))
        })
    };
    (0..=u16::MAX).map(CipherSuite::from).find(is_named).with_context(|| {
        format!("{name} is not the IANA name of a cipher suite, like TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256")
    })
}

fn is_tls13(suite: CipherSuite) -> bool {
    suite.as_str().is_some_and(|name| name.starts_with("TLS13_"))
}

/// The last digit of a name like VersionTLS12 or TLSv1.2.
fn minor_version(name: Option<&str>, default: u8) -> Result<u8> {
    let Some(name) = name.map(str::trim).filter(|name| !name.is_empty()) else { return Ok(default) };
    match ["VersionTLS1", "TLSv1."].iter().find_map(|prefix| name.strip_prefix(prefix)?.parse().ok()) {
        Some(minor @ 0..=3) => Ok(minor),
        _ => bail!("{name} is not a version like VersionTLS12"),
    }
}

pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    certificates.with_context(|| format!("reading {}", path.display()))
}

/// A certificate chain, and the key that belongs to it.
pub fn read_key_pair(certificate: &Path, key: &Path, crypto: &CryptoProvider) -> Result<CertifiedKey> {
    let chain = read_certificates(certificate)?;
    let private_key =
        PrivateKeyDer::from_pem_file(key).with_context(|| format!("reading {}", key.display()))?;
    CertifiedKey::from_der(chain, private_key, crypto).with_context(|| {
        format!("the key in {} does not match the certificate in {}", key.display(), certificate.display())
    })
}

/// A value that is read from files, and reloaded at most once in `RELOAD_INTERVAL`. The last good value is kept while
/// the files are being replaced.
pub struct Reloading<T> {
    read: Box<dyn Fn() -> Result<T> + Send + Sync>,
    latest: Mutex<(Arc<T>, Instant)>,
}

impl<T> Reloading<T> {
    pub fn new(read: impl Fn() -> Result<T> + Send + Sync + 'static) -> Result<Self> {
        Ok(Self { latest: Mutex::new((read()?.into(), Instant::now())), read: Box::new(read) })
    }

    pub fn get(&self) -> Arc<T> {
        let (current, read) = &mut *self.latest.lock();
        if read.elapsed() >= RELOAD_INTERVAL {
            *read = Instant::now();
            match (self.read)() {
                Ok(new) => *current = new.into(),
                Err(error) => {
                    tracing::warn!(error = format!("{error:#}"), "serving the previous certificate");
                }
            }
        }
        current.clone()
    }
}

impl<T> fmt::Debug for Reloading<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reloading").finish_non_exhaustive()
    }
}

impl ResolvesServerCert for Reloading<CertifiedKey> {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.get())
    }
}

/// The TLS acceptor of a listener. It asks for no client certificate.
#[derive(Clone)]
pub(crate) struct ServerTls(TlsAcceptor);

impl ServerTls {
    pub(crate) fn load(certificate: &Path, key: &Path, profile: &TlsProfile) -> Result<Self> {
        let server = profile.server()?;
        let certificate = certificate.to_owned();
        let key = key.to_owned();
        let crypto = server.crypto_provider().clone();
        let pair = Reloading::new(move || read_key_pair(&certificate, &key, &crypto))?;
        let mut config = server.with_no_client_auth().with_cert_resolver(Arc::new(pair));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Self(Arc::new(config).into()))
    }

    /// `None` if the handshake fails or times out.
    pub(crate) async fn handshake(&self, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
        tokio::time::timeout(HANDSHAKE_TIMEOUT, self.0.accept(stream)).await.ok()?.ok()
    }
}

#[cfg(test)]
mod tests {
    use rustls::ClientConfig;
    use rustls::sign::SingleCertAndKey;
    use tokio_rustls::TlsConnector;

    use super::*;

    #[test]
    fn a_misspelt_cipher_suite_is_refused() {
        for name in ["TLS_ECDHE_RSA_WITH_AES_128_GCM", "ECDHE-RSA-AES128-GCM-SHA256"] {
            let cipher_suites = Some(format!("TLS_AES_128_GCM_SHA256,{name}"));
            let error = TlsProfile { cipher_suites, ..TlsProfile::default() }.check().unwrap_err();
            assert!(error.to_string().starts_with(name), "{error}");
        }
    }

    #[test]
    fn a_list_of_cipher_suites_that_has_no_effect_is_refused() {
        for settings in [
            ["", "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256"],
            ["VersionTLS13", "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"],
        ] {
            let [min_version, cipher_suites] = settings.map(|setting| Some(setting.to_owned()));
            let error = TlsProfile { min_version, cipher_suites, max_version: None }.check().unwrap_err();
            assert!(error.to_string().starts_with("none of the listed"), "{error}");
        }
    }

    #[tokio::test]
    async fn only_the_versions_and_suites_of_the_profile_are_served() {
        const CHACHA: &str = "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256";
        #[allow(deprecated, reason = "ring is the one provider that this workspace builds")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let _ = CryptoProvider::clone(&crypto).install_default();
        let own = rcgen::generate_simple_self_signed(["hub".into()]).unwrap();
        let key = PrivateKeyDer::try_from(own.signing_key.serialize_der()).unwrap();
        let pair = Arc::new(CertifiedKey::from_der(vec![own.cert.der().clone()], key, &crypto).unwrap());
        let mut roots = rustls::RootCertStore::empty();
        roots.add(own.cert.der().clone()).unwrap();
        const UNSUPPORTED: &str = "TLS_RSA_WITH_AES_128_CBC_SHA";
        let listed = format!("{UNSUPPORTED}, {CHACHA}");
        for (settings, offered, agreed) in [
            (["", "", ""], &TLS12, "TLS_ECDHE_"),
            (["VersionTLS10", "", &listed], &TLS12, CHACHA),
            (["TLSv1.2", "", &listed], &TLS13, "TLS13_"),
            (["", "", "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305"], &TLS12, CHACHA),
            (["", "", "TLS_CHACHA20_POLY1305_SHA256"], &TLS13, "TLS13_CHACHA20"),
            (["VersionTLS13", "", ""], &TLS12, "none"),
            (["TLSv1.3", "", ""], &TLS12, "none"),
            (["", "VersionTLS12", ""], &TLS13, "none"),
        ] {
            let [min_version, max_version, cipher_suites] = settings.map(|setting| Some(setting.to_owned()));
            let server = TlsProfile { min_version, max_version, cipher_suites }
                .server()
                .unwrap()
                .with_no_client_auth();
            let server = server.with_cert_resolver(Arc::new(SingleCertAndKey::from(pair.clone())));
            let client =
                ClientConfig::builder_with_provider(crypto.clone()).with_protocol_versions(&[offered]);
            let client = client.unwrap().with_root_certificates(roots.clone()).with_no_client_auth();
            let (near, far) = tokio::io::duplex(1 << 16);
            let (_, accepted) = tokio::join!(
                TlsConnector::from(Arc::new(client)).connect("hub".try_into().unwrap(), near),
                TlsAcceptor::from(Arc::new(server)).accept(far)
            );
            let suite = accepted
                .ok()
                .and_then(|stream| stream.get_ref().1.negotiated_cipher_suite()?.suite().as_str());
            assert!(suite.unwrap_or("none").starts_with(agreed), "{settings:?}: {suite:?}");
        }
    }
}
