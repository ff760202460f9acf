//! Issues client and server certificates from a CA with an RSA, ECDSA or Ed25519 key.

use std::net::IpAddr;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::{SignedDuration, Timestamp};
use rustls::SignatureScheme;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::Signer;
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::prelude::FromDer;
use yasna::{DERWriter, Tag, tags};

use crate::SigningRequest;
use crate::key::{write_entry, write_oid, write_subject};
use crate::subject::first_pem_block;

/// How long before its issue a certificate becomes valid, to allow for clocks that are behind.
const BACKDATING: SignedDuration = SignedDuration::from_mins(5);
const CLIENT_AND_SERVER: [&[u64]; 2] = [&[1, 3, 6, 1, 5, 5, 7, 3, 2], &[1, 3, 6, 1, 5, 5, 7, 3, 1]];
const ALGORITHMS: [(SignatureScheme, &[u64]); 4] = [
    (SignatureScheme::RSA_PKCS1_SHA256, &[1, 2, 840, 113_549, 1, 1, 11]),
    (SignatureScheme::ECDSA_NISTP256_SHA256, &[1, 2, 840, 10_045, 4, 3, 2]),
    (SignatureScheme::ECDSA_NISTP384_SHA384, &[1, 2, 840, 10_045, 4, 3, 3]),
    (SignatureScheme::ED25519, &[1, 3, 101, 112]),
];

/// A CA's certificate and private key, ready to sign.
pub struct CertificateAuthority {
    /// The CA's subject, as DER.
    name: Vec<u8>,
    key_id: Option<Vec<u8>>,
    not_after: Timestamp,
    signer: Box<dyn Signer>,
}

impl CertificateAuthority {
    /// `certificate` and `key` are PEM. No error quotes any of the key.
    pub fn parse(certificate: &[u8], key: &[u8]) -> Result<Self> {
        let der = first_pem_block(certificate).context("reading the CA certificate")?;
        let (_, certificate) =
            x509_parser::parse_x509_certificate(&der).context("the CA certificate cannot be parsed")?;
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| anyhow!("the CA key is not PEM"))?;
        let key =
            rustls::crypto::ring::sign::any_supported_type(&key).context("the CA key cannot be used")?;
        let key_matches = key.public_key().is_none_or(|public| *public == *certificate.public_key().raw);
        ensure!(key_matches, "the CA key does not belong to the CA certificate");
        let key_id = certificate.iter_extensions().find_map(|extension| match extension.parsed_extension() {
            x509_parser::extensions::ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
            _ => None,
        });
        Ok(Self {
            name: certificate.subject().as_raw().to_vec(),
            key_id,
            not_after: Timestamp::from_second(certificate.validity().not_after.timestamp())?,
            signer: key
                .choose_scheme(&ALGORITHMS.map(|algorithm| algorithm.0))
                .context("the CA key cannot sign certificates")?,
        })
    }

    /// Issues a PEM certificate that does not outlive the CA. Only the subject and the public key are taken from the
    /// CSR, so the requester chooses neither the host names nor the key usages.
    pub fn issue(
        &self,
        request: &[u8],
        dns_name: &str,
        now: Timestamp,
        lifetime: SignedDuration,
    ) -> Result<String> {
        self.issue_for(request, &[dns_name], now, lifetime)
    }

    /// Like [`Self::issue`], for several DNS names or IP addresses. A client certificate needs none.
    pub fn issue_for(
        &self,
        request: &[u8],
        hosts: &[&str],
        now: Timestamp,
        lifetime: SignedDuration,
    ) -> Result<String> {
        ensure!(now < self.not_after, "the CA expired at {}", self.not_after);
        for host in hosts {
            ensure!(host.is_ascii(), "the DNS name {host} is not ASCII");
        }
        let subject = SigningRequest::parse(request)?.subject;
        let der = first_pem_block(request)?;
        let (_, request) =
            X509CertificationRequest::from_der(&der).context("the PEM block is not a signing request")?;
        let public_key = request.certification_request_info.subject_pki.raw;
        let validity = [now.checked_sub(BACKDATING)?, now.checked_add(lifetime)?.min(self.not_after)];
        let name = yasna::construct_der(|der| write_subject(der, &subject));
        self.sign(&name, public_key, validity, |der| self.write_extensions(der, hosts))
    }

    /// Issues a certificate for the subject and key of the CA that replaces this one. Whoever trusts this CA can then
    /// verify what the successor issues.
    pub fn cross_sign(&self, successor: &[u8], now: Timestamp, lifetime: SignedDuration) -> Result<String> {
        let der = first_pem_block(successor)?;
        let (_, successor) =
            x509_parser::parse_x509_certificate(&der).context("the new CA is not a certificate")?;
        let is_ca = yasna::construct_der(|der| der.write_sequence(|fields| fields.next().write_bool(true)));
        let extensions = |der: DERWriter<'_>| {
            der.write_sequence(|sequence| {
                write_entry(sequence.next(), &[2, 5, 29, 19], |der| der.write_bytes(&is_ca));
            });
        };
        let validity = [now.checked_sub(BACKDATING)?, now.checked_add(lifetime)?];
        self.sign(successor.subject().as_raw(), successor.public_key().raw, validity, extensions)
    }

    /// Signs a certificate, and returns it as PEM. The subject's `name` and `public_key` are DER.
    fn sign(
        &self,
        name: &[u8],
        public_key: &[u8],
        validity: [Timestamp; 2],
        extensions: impl FnOnce(DERWriter<'_>),
    ) -> Result<String> {
        // A serial number need only be unique, and no two certificates share both a key and a start time.
        let serial = windrose_api::hash::of_bytes([public_key, validity[0].to_string().as_bytes()].concat());
        let serial = u128::from_str_radix(&serial, 16)? >> 2 | 1 << 126;
        let body = yasna::construct_der(|der| {
            der.write_sequence(|body| {
                body.next().write_tagged(Tag::context(0), |version| version.write_u8(2));
                body.next()
                    .write_tagged_implicit(tags::TAG_INTEGER, |der| der.write_bytes(&serial.to_be_bytes()));
                self.write_algorithm(body.next());
                body.next().write_der(&self.name);
                body.next()
                    .write_sequence(|times| validity.iter().for_each(|&time| write_time(times.next(), time)));
                body.next().write_der(name);
                body.next().write_der(public_key);
                body.next().write_tagged(Tag::context(3), extensions);
            });
        });
        let signature = self.signer.sign(&body).context("signing the certificate")?;
        let certificate = yasna::construct_der(|der| {
            der.write_sequence(|certificate| {
                certificate.next().write_der(&body);
                self.write_algorithm(certificate.next());
                certificate.next().write_bitvec_bytes(&signature, signature.len() * 8);
            });
        });
        Ok(crate::to_pem([certificate]))
    }

    fn write_algorithm(&self, der: DERWriter<'_>) {
        der.write_sequence(|algorithm| {
            for (scheme, oid) in ALGORITHMS.iter().filter(|algorithm| algorithm.0 == self.signer.scheme()) {
                write_oid(algorithm.next(), oid);
                if *scheme == SignatureScheme::RSA_PKCS1_SHA256 {
                    algorithm.next().write_null();
                }
            }
        });
    }

    fn write_extensions(&self, der: DERWriter<'_>, hosts: &[&str]) {
        let tagged = |entries: &[(u64, Vec<u8>)]| {
            yasna::construct_der(|der| {
                der.write_sequence(|sequence| {
                    for (tag, bytes) in entries {
                        sequence
                            .next()
                            .write_tagged_implicit(Tag::context(*tag), |der| der.write_bytes(bytes));
                    }
                });
            })
        };
        let names = hosts.iter().map(|host| match host.parse() {
            Ok(IpAddr::V4(ip)) => (7, ip.octets().into()),
            Ok(IpAddr::V6(ip)) => (7, ip.octets().into()),
            Err(_) => (2, host.as_bytes().into()),
        });
        let signature_and_encipherment =
            yasna::construct_der(|der| der.write_bitvec_bytes(&[0b1010_0000], 3));
        let purposes = yasna::construct_der(|der| {
            der.write_sequence(|sequence| {
                CLIENT_AND_SERVER.iter().for_each(|purpose| write_oid(sequence.next(), purpose));
            });
        });
        let not_a_ca = yasna::construct_der(|der| der.write_sequence(|_| {}));
        let extensions = [
            (15, signature_and_encipherment),
            (17, tagged(&names.collect::<Vec<_>>())),
            (19, not_a_ca),
            (37, purposes),
        ];
        // The subjectAltName extension (17) may not be empty.
        let extensions = extensions.into_iter().filter(|(id, _)| *id != 17 || !hosts.is_empty());
        der.write_sequence(|sequence| {
            for (id, value) in
                extensions.chain(self.key_id.as_ref().map(|key_id| (35, tagged(&[(0, key_id.clone())]))))
            {
                write_entry(sequence.next(), &[2, 5, 29, id], |der| der.write_bytes(&value));
            }
        });
    }
}

/// X.509 writes years before 2050 with two digits.
fn write_time(der: DERWriter<'_>, time: Timestamp) {
    let text = time.strftime("%Y%m%d%H%M%SZ").to_string();
    match text.strip_prefix("20").filter(|short| *short < "50") {
        Some(short) => der.write_tagged_implicit(tags::TAG_UTCTIME, |der| der.write_bytes(short.as_bytes())),
        None => der.write_tagged_implicit(tags::TAG_GENERALIZEDTIME, |der| der.write_bytes(text.as_bytes())),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
    use rustls::pki_types::{CertificateDer, UnixTime};
    use rustls::server::WebPkiClientVerifier;

    use super::*;
    use crate::{Certificate, PrivateKey, Subject};

    #[test]
    #[allow(deprecated, reason = "the provider that the binary installs")]
    fn a_tls_server_accepts_what_it_issues() {
        let subject = Subject {
            user: "u".into(),
            groups: vec!["a".into(), "b".into(), "c".into()],
            units: vec!["d".into()],
        };
        let request = PrivateKey::generate().unwrap().request(&subject, &["asked.example".into()]).unwrap();
        let generated =
            [&rcgen::PKCS_ECDSA_P256_SHA256, &rcgen::PKCS_ECDSA_P384_SHA384, &rcgen::PKCS_ED25519]
                .map(|algorithm| KeyPair::generate_for(algorithm).unwrap());
        // ring cannot generate an RSA key.
        let rsa = std::process::Command::new("openssl").args(["genpkey", "-algorithm", "RSA"]).output();
        let rsa =
            KeyPair::from_pem(&String::from_utf8(rsa.expect("openssl is needed").stdout).unwrap()).unwrap();
        for key in generated.into_iter().chain([rsa]) {
            let mut params = CertificateParams::default();
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params.not_after = rcgen::date_time_ymd(2100, 1, 1);
            let root = params.self_signed(&key).unwrap();
            let ca =
                CertificateAuthority::parse(root.pem().as_bytes(), key.serialize_pem().as_bytes()).unwrap();
            let centuries = SignedDuration::from_hours(2_000_000);
            let issued = ca.issue(request.as_bytes(), "given.example", Timestamp::now(), centuries).unwrap();

            let read = Certificate::parse(issued.as_bytes()).unwrap();
            assert_eq!(
                (&read.subject, read.not_after.to_string().as_str()),
                (&subject, "2100-01-01T00:00:00Z")
            );
            let der = CertificateDer::from_pem_slice(issued.as_bytes()).unwrap();
            let mut roots = rustls::RootCertStore::empty();
            let text = String::from_utf8_lossy(&der);
            assert!(text.contains("given.example") && !text.contains("asked.example"));
            let (_, parsed) = x509_parser::parse_x509_certificate(&der).unwrap();
            let uses = parsed.extended_key_usage().unwrap().unwrap().value;
            assert!(uses.client_auth && uses.server_auth);
            roots.add(root.der().clone()).unwrap();
            let verifier = WebPkiClientVerifier::builder_with_provider(
                roots.into(),
                Arc::new(rustls::crypto::ring::default_provider()),
            );
            verifier.build().unwrap().verify_client_cert(&der, &[], UnixTime::now()).unwrap();

            let other = KeyPair::generate().unwrap().serialize_pem();
            assert!(CertificateAuthority::parse(root.pem().as_bytes(), other.as_bytes()).is_err());
        }
    }
}
