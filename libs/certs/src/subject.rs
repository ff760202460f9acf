//! Reads whom a signing request or a certificate is for.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use windrose_api::hash;
use x509_parser::pem::parse_x509_pem;
use x509_parser::prelude::{FromDer, X509CertificationRequest};
use x509_parser::x509::{AttributeTypeAndValue, X509Name};

/// An identity, as Kubernetes reads it from a client certificate.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subject {
    /// The common name.
    pub user: String,
    /// The organizations.
    pub groups: Vec<String>,
    /// The organizational units, which Kubernetes ignores.
    pub units: Vec<String>,
}

/// Who a PKCS #10 request is for, and with which key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SigningRequest {
    pub subject: Subject,
    /// The [`PrivateKey::fingerprint`](crate::PrivateKey::fingerprint) of the request's key.
    pub fingerprint: String,
}

/// Who an X.509 certificate is for, with which key, and for how long.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    pub subject: Subject,
    pub fingerprint: String,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

impl Subject {
    /// A value that we cannot read is an error, since the API server might read a group in it.
    fn of(name: &X509Name<'_>) -> Result<Self> {
        fn texts<'a>(values: impl Iterator<Item = &'a AttributeTypeAndValue<'a>>) -> Result<Vec<String>> {
            values.map(|value| Ok(value.as_str().context("the subject is not text")?.to_owned())).collect()
        }
        let mut users = texts(name.iter_common_name())?;
        ensure!(users.len() <= 1, "the subject has {} common names", users.len());
        Ok(Self {
            user: users.pop().unwrap_or_default(),
            groups: texts(name.iter_organization())?,
            units: texts(name.iter_organizational_unit())?,
        })
    }
}

impl SigningRequest {
    /// Does not verify the signature. The API server does that before it stores the request.
    pub fn parse(pem: &[u8]) -> Result<Self> {
        // PEM readers differ in which malformed blocks they skip, and the signer must read what we did.
        ensure!(
            String::from_utf8_lossy(pem).matches("-----BEGIN").count() <= 1,
            "the signing request has several PEM blocks"
        );
        let der = first_pem_block(pem)?;
        let (_, request) =
            X509CertificationRequest::from_der(&der).context("the PEM block is not a signing request")?;
        let info = &request.certification_request_info;
        Ok(Self { subject: Subject::of(&info.subject)?, fingerprint: hash::of_bytes(info.subject_pki.raw) })
    }
}

impl Certificate {
    /// Reads the first certificate of a chain.
    pub fn parse(pem: &[u8]) -> Result<Self> {
        Self::of_der(&first_pem_block(pem)?)
    }

    pub fn of_der(der: &[u8]) -> Result<Self> {
        let (_, certificate) =
            x509_parser::parse_x509_certificate(der).context("the data is not a certificate")?;
        Ok(Self {
            subject: Subject::of(certificate.subject())?,
            fingerprint: hash::of_bytes(certificate.public_key().raw),
            not_before: Timestamp::from_second(certificate.validity().not_before.timestamp())?,
            not_after: Timestamp::from_second(certificate.validity().not_after.timestamp())?,
        })
    }

    /// The time when between 20 and 25% of the certificate's lifetime is left. The key determines the exact point, so
    /// clusters that joined together renew at different times, and a restart does not change it.
    pub fn renew_at(&self) -> Timestamp {
        let draw = self.fingerprint.get(..2).and_then(|hex| u8::from_str_radix(hex, 16).ok()).unwrap_or(0);
        let left =
            self.not_after.duration_since(self.not_before).mul_f64(0.20 + 0.05 * f64::from(draw) / 255.0);
        self.not_after.checked_sub(left).unwrap_or(self.not_before)
    }
}

pub(crate) fn first_pem_block(pem: &[u8]) -> Result<Vec<u8>> {
    Ok(parse_x509_pem(pem).context("the data is not PEM")?.1.contents)
}
