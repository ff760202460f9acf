//! Which server certificates a client trusts.

use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WantsClientCert, WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, Error, RootCertStore,
    SignatureScheme,
};

/// The CAs of the operating system, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`.
pub fn system_certificates() -> Vec<CertificateDer<'static>> {
    rustls_native_certs::load_native_certs().certs
}

/// Trusts a server whose certificate is signed by one of a list, or is itself in the list.
///
/// rustls alone refuses the second case, which Go accepts. Kubeconfigs rely on it: some hold the server's certificate
/// and not its CA, and `openssl req -x509` marks a server's self-signed certificate as a CA.
#[derive(Debug)]
pub struct TrustStore {
    certificates: Vec<CertificateDer<'static>>,
    chains: Arc<WebPkiServerVerifier>,
}

impl TrustStore {
    /// Fails unless at least one of the certificates can be read.
    pub fn new(certificates: Vec<CertificateDer<'static>>) -> Result<Arc<Self>> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
        Ok(Arc::new(Self { certificates, chains: chains.ok().context("there is no CA to trust")? }))
    }

    /// Trusts the system's CAs too.
    pub fn with_system(certificates: &[CertificateDer<'static>]) -> Result<Arc<Self>> {
        Self::new([certificates, &system_certificates()].concat())
    }

    /// A client's configuration, which lacks only its own certificate.
    pub fn client_config(self: Arc<Self>) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
        let builder =
            ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        Ok(builder.dangerous().with_custom_certificate_verifier(self))
    }
}

/// The provider of the process, which its TLS flags restrict.
fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring is the one provider that this workspace builds")]
    CryptoProvider::get_default().cloned().unwrap_or_else(|| rustls::crypto::ring::default_provider().into())
}

/// A certificate in the list needs no issuer. It must still be current, for a server, and for this name.
fn verify_listed(
    certificate: &CertificateDer<'_>,
    name: &ServerName<'_>,
    now: UnixTime,
) -> Result<(), Error> {
    let (_, parsed) =
        x509_parser::parse_x509_certificate(certificate).map_err(|_| CertificateError::BadEncoding)?;
    let now = i64::try_from(now.as_secs()).unwrap_or(i64::MAX);
    if now < parsed.validity().not_before.timestamp() {
        return Err(CertificateError::NotValidYet.into());
    }
    if now > parsed.validity().not_after.timestamp() {
        return Err(CertificateError::Expired.into());
    }
    let usage = parsed.extended_key_usage().map_err(|_| CertificateError::BadEncoding)?;
    if usage.is_some_and(|usage| !(usage.value.server_auth || usage.value.any)) {
        return Err(CertificateError::InvalidPurpose.into());
    }
    verify_server_name(&ParsedCertificate::try_from(certificate)?, name)
}

/// rustls refuses a CA's certificate as a server's before it looks for an issuer, with an error that has no text.
fn explain_ca_as_server(certificate: &CertificateDer<'_>) -> Option<Error> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
    parsed.is_ca().then(|| match parsed.issuer() == parsed.subject() {
        true => CertificateError::UnknownIssuer.into(),
        false => {
            Error::General("the server's certificate is marked as a CA, so it must itself be trusted".into())
        }
    })
}

impl ServerCertVerifier for TrustStore {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.certificates.iter().any(|listed| listed[..] == certificate[..]) {
            return verify_listed(certificate, name, now).map(|()| ServerCertVerified::assertion());
        }
        let verified = self.chains.verify_server_cert(certificate, intermediates, name, ocsp, now);
        verified.map_err(|error| explain_ca_as_server(certificate).unwrap_or(error))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{
        BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
        date_time_ymd,
    };

    use super::*;

    fn params(name: &str, change: impl Fn(&mut CertificateParams)) -> CertificateParams {
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        change(&mut params);
        params
    }

    fn verify(trusted: &CertificateDer<'static>, presented: &CertificateDer<'_>) -> Result<(), String> {
        let store = TrustStore::new(vec![trusted.clone()]).unwrap();
        let name = ServerName::try_from("hub").unwrap();
        let outcome = store.verify_server_cert(presented, &[], &name, &[], UnixTime::now());
        outcome.map(drop).map_err(|error| format!("{error:?}"))
    }

    #[test]
    fn a_listed_certificate_needs_no_issuer_and_is_checked_like_any_other() {
        let as_ca = |params: &mut CertificateParams| params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let key = || KeyPair::generate().unwrap();
        let ca = CertifiedIssuer::self_signed(params("ca", as_ca), key()).unwrap();
        let issue = |params: CertificateParams| params.signed_by(&key(), &ca).unwrap().der().clone();
        let server = issue(params("hub", |_| {}));
        let self_signed = params("hub", as_ca).self_signed(&key()).unwrap().der().clone();
        assert_eq!(verify(ca.der(), &server), Ok(()));
        assert_eq!(verify(&server, &server), Ok(()));
        assert_eq!(verify(&self_signed, &self_signed), Ok(()));
        assert!(verify(&server, &issue(params("hub", |_| {}))).unwrap_err().contains("UnknownIssuer"));
        assert!(verify(ca.der(), &self_signed).unwrap_err().contains("UnknownIssuer"));
        assert!(verify(ca.der(), &issue(params("hub", as_ca))).unwrap_err().contains("marked as a CA"));

        let for_clients = vec![ExtendedKeyUsagePurpose::ClientAuth];
        for (params, complaint) in [
            (params("other", |_| {}), "NotValidForName"),
            (params("hub", |params| params.not_after = date_time_ymd(2001, 1, 1)), "Expired"),
            (params("hub", |params| params.not_before = date_time_ymd(4000, 1, 1)), "NotValidYet"),
            (params("hub", |params| params.extended_key_usages.clone_from(&for_clients)), "InvalidPurpose"),
        ] {
            let listed = issue(params);
            assert!(verify(&listed, &listed).unwrap_err().contains(complaint), "{complaint}");
        }
    }
}
