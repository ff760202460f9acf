//! Certificates, tokens and kubeconfigs.

use std::fs::OpenOptions;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::json;
use windrose_certs::PrivateKey;

/// Writes a file that only its owner can read, from its first byte on.
pub(crate) fn write_private(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(content.as_ref()))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub(crate) fn random_token() -> Result<String> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("no source of randomness: {error}"))?;
    Ok(hex::encode(bytes))
}

pub(crate) fn new_key() -> Result<KeyPair> {
    PrivateKey::generate().map(KeyPair::from)
}

/// PEM files for one server on loopback, signed by a CA that signs nothing else.
#[derive(Clone, Debug)]
pub struct ServingCertificate {
    /// The CA, for clients to trust. Its key is not kept.
    pub ca_file: PathBuf,
    /// Valid for `127.0.0.1` and `localhost`.
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

impl ServingCertificate {
    pub(crate) fn issue(dir: &Path, name: &str) -> Result<Self> {
        let ca = CertifiedIssuer::self_signed(ca_params(name), new_key()?)?;
        let mut server = CertificateParams::new(["127.0.0.1".to_owned(), "localhost".to_owned()])?;
        server.distinguished_name.push(DnType::CommonName, name);
        server.use_authority_key_identifier_extension = true;
        server.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = new_key()?;

        let files = Self {
            ca_file: dir.join(format!("{name}-ca.crt")),
            cert_file: dir.join(format!("{name}.crt")),
            key_file: dir.join(format!("{name}.key")),
        };
        write_private(&files.ca_file, ca.pem())?;
        write_private(&files.cert_file, server.signed_by(&key, &ca)?.pem())?;
        write_private(&files.key_file, key.serialize_pem())?;
        Ok(files)
    }
}

fn ca_params(name: &str) -> CertificateParams {
    let mut ca = CertificateParams::default();
    ca.distinguished_name.push(DnType::CommonName, format!("windrose sandbox CA for {name}"));
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    ca
}

/// A new CA for client certificates, and its key, as PEM.
pub(crate) fn client_ca_pem(name: &str) -> Result<(String, String)> {
    let key = new_key()?;
    Ok((ca_params(&format!("the clients of {name}")).self_signed(&key)?.pem(), key.serialize_pem()))
}

/// An identity on one control plane.
#[derive(Clone)]
pub struct Credentials {
    token: String,
    kubeconfig: PathBuf,
    config: kube::Config,
}

impl Credentials {
    pub(crate) fn write(
        server: &ApiEndpoint,
        user: &str,
        token: String,
        kubeconfig: PathBuf,
    ) -> Result<Self> {
        let name = &server.name;
        let url = format!("https://{}", server.address);
        let document = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": user}}],
            "clusters": [{"name": name, "cluster": {
                "server": url,
                "certificate-authority-data": BASE64_STANDARD.encode(&server.ca_pem),
            }}],
            "users": [{"name": user, "user": {"token": token}}],
        });
        write_private(&kubeconfig, format!("{document:#}\n"))?;

        // Not read back from the file: that would also pick up the environment's proxy.
        let mut config = kube::Config::new(url.parse()?);
        config.root_cert = Some(vec![CertificateDer::from_pem_slice(server.ca_pem.as_bytes())?.to_vec()]);
        config.auth_info.token = Some(token.clone().into());
        Ok(Self { token, kubeconfig, config })
    }

    /// The bearer token.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// A kubeconfig that needs no other file.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// A new client. It works only as long as the current runtime, so keep none in a static.
    pub fn client(&self) -> Result<kube::Client> {
        Ok(self.config.clone().try_into()?)
    }
}

/// An API server's name, address and CA.
pub(crate) struct ApiEndpoint {
    pub(crate) name: String,
    pub(crate) address: SocketAddr,
    pub(crate) ca_pem: String,
}
