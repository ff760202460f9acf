//! A private key, and an agent's requests for a certificate.

use anyhow::{Context, Result, ensure};
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, PublicKeyData, SigningKey};
use windrose_api::hash;
use yasna::models::ObjectIdentifier;
use yasna::{DERWriter, Tag};

use crate::Subject;

const COMMON_NAME: &[u64] = &[2, 5, 4, 3];
const ORGANIZATION: &[u64] = &[2, 5, 4, 10];
const UNIT: &[u64] = &[2, 5, 4, 11];
const ALTERNATIVE_NAMES: &[u64] = &[2, 5, 29, 17];
const EXTENSION_REQUEST: &[u64] = &[1, 2, 840, 113_549, 1, 9, 14];
const ECDSA_WITH_SHA256: &[u64] = &[1, 2, 840, 10_045, 4, 3, 2];

/// A P-256 key. The broker checks several signatures for each agent that connects, and P-384 costs many
/// times as much.
pub struct PrivateKey(KeyPair);

impl From<PrivateKey> for KeyPair {
    fn from(key: PrivateKey) -> Self {
        key.0
    }
}

impl PrivateKey {
    pub fn generate() -> Result<Self> {
        KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).map(Self).context("generating a key")
    }

    /// Reads what [`Self::to_pem`] wrote.
    pub fn parse(pem: &[u8]) -> Result<Self> {
        let key = KeyPair::from_pem_and_sign_algo(&String::from_utf8_lossy(pem), &PKCS_ECDSA_P256_SHA256);
        key.map(Self).context("the private key is not a P-256 key in PKCS #8")
    }

    pub fn to_pem(&self) -> String {
        self.0.serialize_pem()
    }

    /// A hash of the public key, in hex.
    pub fn fingerprint(&self) -> String {
        hash::of_bytes(self.0.subject_public_key_info())
    }

    /// A PKCS #10 signing request, as PEM. It is encoded here because rcgen allows only one organization in a subject,
    /// and each group needs one.
    pub fn request(&self, subject: &Subject, dns_names: &[String]) -> Result<String> {
        for name in dns_names {
            ensure!(name.is_ascii(), "the DNS name {name} is not ASCII");
        }
        let info = yasna::construct_der(|der| {
            der.write_sequence(|info| {
                info.next().write_u8(0);
                write_subject(info.next(), subject);
                info.next().write_der(&self.0.subject_public_key_info());
                info.next().write_tagged_implicit(Tag::context(0), |der| write_attributes(der, dns_names));
            });
        });
        let signature = self.0.sign(&info)?;
        let request = yasna::construct_der(|der| {
            der.write_sequence(|request| {
                request.next().write_der(&info);
                request.next().write_sequence(|algorithm| write_oid(algorithm.next(), ECDSA_WITH_SHA256));
                request.next().write_bitvec_bytes(&signature, signature.len() * 8);
            });
        });
        Ok(crate::encoding::block("CERTIFICATE REQUEST", &request))
    }
}

pub(crate) fn write_subject(der: DERWriter<'_>, Subject { user, groups, units }: &Subject) {
    let parts = [(ORGANIZATION, &groups[..]), (UNIT, units), (COMMON_NAME, std::slice::from_ref(user))];
    der.write_sequence(|name| {
        for (oid, value) in
            parts.into_iter().flat_map(|(oid, values)| values.iter().map(move |value| (oid, value)))
        {
            name.next().write_set(|set| write_entry(set.next(), oid, |der| der.write_utf8_string(value)));
        }
    });
}

fn write_attributes(der: DERWriter<'_>, dns_names: &[String]) {
    let names = yasna::construct_der(|der| {
        der.write_sequence(|names| {
            for name in dns_names {
                names.next().write_tagged_implicit(Tag::context(2), |der| der.write_ia5_string(name));
            }
        });
    });
    let extensions = |der: DERWriter<'_>| {
        der.write_sequence(|sequence| {
            write_entry(sequence.next(), ALTERNATIVE_NAMES, |der| der.write_bytes(&names));
        });
    };
    der.write_set(|attributes| {
        if !dns_names.is_empty() {
            write_entry(attributes.next(), EXTENSION_REQUEST, |der| {
                der.write_set(|set| extensions(set.next()));
            });
        }
    });
}

/// Writes a sequence of an object identifier and its value.
pub(crate) fn write_entry(der: DERWriter<'_>, oid: &[u64], value: impl FnOnce(DERWriter<'_>)) {
    der.write_sequence(|entry| {
        write_oid(entry.next(), oid);
        value(entry.next());
    });
}

pub(crate) fn write_oid(der: DERWriter<'_>, oid: &[u64]) {
    der.write_oid(&ObjectIdentifier::from_slice(oid));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SigningRequest;

    #[test]
    fn a_request_keeps_every_group_and_names_its_key() {
        let key = PrivateKey::parse(PrivateKey::generate().unwrap().to_pem().as_bytes()).unwrap();
        let groups = ["a", "b", "é"].map(String::from).to_vec();
        let subject = Subject { user: "me".into(), groups, units: vec!["unit".into()] };
        let pem = key.request(&subject, &["example.com".into()]).unwrap();
        let expected = SigningRequest { subject, fingerprint: key.fingerprint() };
        assert_eq!(SigningRequest::parse(pem.as_bytes()).unwrap(), expected);
        for bad in [pem.repeat(2), pem.replace('M', "N"), String::new()] {
            assert!(SigningRequest::parse(bad.as_bytes()).is_err());
        }
    }
}
