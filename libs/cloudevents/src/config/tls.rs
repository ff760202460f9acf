//! The TLS settings that both drivers share.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::Deserialize;
use windrose_dial::{TrustStore, is_loopback, system_certificates};

/// The CA and the client certificate of a connection. Each is PEM, given as a file or as base64 data. Data wins.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClientTls {
    pub ca_file: Option<PathBuf>,
    pub ca_data: Option<String>,
    /// A Windrose extension: a file of further CAs to trust. It need not exist yet.
    #[serde(rename = "windroseFetchedCAFile")]
    pub fetched_ca_file: Option<PathBuf>,
    pub client_cert_file: Option<PathBuf>,
    pub client_cert_data: Option<String>,
    pub client_key_file: Option<PathBuf>,
    pub client_key_data: Option<String>,
    /// Allows plain text to a server that is not on loopback.
    pub insecure: bool,
}

impl ClientTls {
    /// The setting that `key` would be but for its case and separators. Ignoring such a key could turn TLS off.
    pub(super) fn misspelt_key(key: &str) -> Option<&'static str> {
        let keys = ["caFile", "caData", "clientCertFile", "clientCertData", "clientKeyFile", "clientKeyData"];
        keys.into_iter()
            .find(|known| *known != key && known.eq_ignore_ascii_case(&key.replace(['-', '_'], "")))
    }

    fn has_ca(&self) -> bool {
        self.ca_file.is_some() || self.ca_data.is_some()
    }

    fn has_certificate(&self) -> bool {
        self.client_cert_file.is_some() || self.client_cert_data.is_some()
    }

    pub(crate) fn is_enabled_for(&self, host: &str) -> bool {
        self.has_ca() || self.has_certificate() || !(self.insecure || is_loopback(host))
    }

    pub(super) fn check(&self) -> Result<()> {
        let has_key = self.client_key_file.is_some() || self.client_key_data.is_some();
        ensure!(has_key == self.has_certificate(), "a client certificate and its key must be given together");
        ensure!(
            !(self.insecure && (self.has_ca() || has_key)),
            "insecure means plain text, and contradicts a CA or a client certificate"
        );
        self.ca_pem().map(drop)
    }

    /// The CA as base64, whether it was given as a file or as data.
    pub fn ca_base64(&self) -> Result<Option<String>> {
        Ok(self.ca_pem()?.map(|pem| BASE64_STANDARD.encode(pem)))
    }

    fn ca_pem(&self) -> Result<Option<Vec<u8>>> {
        read(self.ca_data.as_deref(), self.ca_file.as_ref()).context("the CA")
    }

    /// Reads the files again, so each connection uses the latest certificates. `None` means plain text.
    pub(crate) fn client_config(&self, host: &str) -> Result<Option<ClientConfig>> {
        if !self.is_enabled_for(host) {
            return Ok(None);
        }
        let mut trusted = match self.ca_pem()? {
            Some(pem) => chain(&pem).context("the CA")?,
            None => system_certificates(),
        };
        trusted
            .extend(self.fetched_ca_file.iter().flat_map(CertificateDer::pem_file_iter).flatten().flatten());
        let builder = TrustStore::new(trusted)
            .map_err(|error| anyhow!("{error}; give caFile or caData"))?
            .client_config()?;
        let certificate = read(self.client_cert_data.as_deref(), self.client_cert_file.as_ref());
        let key = read(self.client_key_data.as_deref(), self.client_key_file.as_ref());
        let pair = certificate.context("the client certificate")?.zip(key.context("the client key")?);
        let Some((certificate, key)) = pair else { return Ok(Some(builder.with_no_client_auth())) };
        let key = PrivateKeyDer::from_pem_slice(&key).map_err(|_| anyhow!("the client key is not PEM"))?;
        let config =
            builder.with_client_auth_cert(chain(&certificate).context("the client certificate")?, key);
        config.map(Some).context("the client certificate and its key")
    }
}

pub(super) fn chain(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    Ok(CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>()?)
}

pub(super) fn read(data: Option<&str>, file: Option<&PathBuf>) -> Result<Option<Vec<u8>>> {
    match (data, file) {
        (Some(data), _) => {
            let word: String = data.split_whitespace().collect();
            BASE64_STANDARD.decode(word).map(Some).map_err(|_| anyhow!("the data is not base64"))
        }
        (None, Some(file)) => {
            std::fs::read(file).map(Some).with_context(|| format!("reading {}", file.display()))
        }
        (None, None) => Ok(None),
    }
}
