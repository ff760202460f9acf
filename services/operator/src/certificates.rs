//! The hub's own CA (the signer), and the serving certificates that it issues. No I/O.
//!
//! Rotation needs no restart and fails no call. A new signer enters the CA bundle at once, an old one stays in it until
//! it expires, and no certificate is renewed by a signer that some pod may not trust yet.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use pem::{EncodeConfig, LineEnding};
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyPair, KeyUsagePurpose};
use windrose_certs::{CertificateAuthority, PrivateKey, Subject, to_pem};
use x509_parser::extensions::{GeneralName, ParsedExtension};

const SIGNER_LIFETIME: SignedDuration = SignedDuration::from_hours(365 * 24);
const SERVING_LIFETIME: SignedDuration = SignedDuration::from_hours(30 * 24);
/// Clients follow no more than six intermediate certificates.
const MAX_CHAIN: usize = 5;
const CHAIN_LIFETIME: SignedDuration = SignedDuration::from_hours(5 * 365 * 24);
/// How far `notBefore` is set back, for clients whose clocks are behind.
const BACKDATING: SignedDuration = SignedDuration::from_mins(5);
/// How long pods get to see a new bundle. A kubelet updates a mounted ConfigMap in far less.
const BUNDLE_MOUNT_DELAY: SignedDuration = SignedDuration::from_mins(15);
/// How long agents get to fetch a new bundle from the broker, unless a certificate has under a day left.
const BUNDLE_FETCH_DELAY: SignedDuration = SignedDuration::from_hours(5 * 24);
const DAY: SignedDuration = SignedDuration::from_hours(24);

/// A certificate and its key, as PEM.
#[derive(Clone, PartialEq)]
pub(crate) struct CertAndKey {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

/// The fields of a certificate that decide whether to renew it.
struct CertificateInfo {
    not_before: Timestamp,
    not_after: Timestamp,
    is_ca: bool,
    /// The distinguished name, and the key identifier if there is one.
    subject: (Vec<u8>, Option<Vec<u8>>),
    issuer: (Vec<u8>, Option<Vec<u8>>),
    hosts: BTreeSet<String>,
}

impl CertificateInfo {
    fn of(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let mut info = Self {
            not_before: Timestamp::from_second(certificate.validity().not_before.timestamp()).ok()?,
            not_after: Timestamp::from_second(certificate.validity().not_after.timestamp()).ok()?,
            is_ca: certificate.is_ca(),
            subject: (certificate.subject().as_raw().to_vec(), None),
            issuer: (certificate.issuer().as_raw().to_vec(), None),
            hosts: BTreeSet::new(),
        };
        for extension in certificate.iter_extensions() {
            match extension.parsed_extension() {
                ParsedExtension::SubjectKeyIdentifier(id) => info.subject.1 = Some(id.0.to_vec()),
                ParsedExtension::AuthorityKeyIdentifier(id) => {
                    info.issuer.1 = id.key_identifier.as_ref().map(|key_id| key_id.0.to_vec());
                }
                ParsedExtension::SubjectAlternativeName(names) => {
                    info.hosts = names.general_names.iter().filter_map(host).collect();
                }
                _ => {}
            }
        }
        Some(info)
    }

    /// `None` unless the key is the certificate's.
    fn of_pair(pair: &CertAndKey) -> Option<Self> {
        CertificateAuthority::parse(&pair.certificate, &pair.key).ok()?;
        Self::of(pem::parse(&pair.certificate).ok()?.contents())
    }

    fn is_in_last_fifth(&self, now: Timestamp) -> bool {
        self.not_after.duration_since(now) <= self.not_after.duration_since(self.not_before) / 5
    }
}

fn host(name: &GeneralName<'_>) -> Option<String> {
    match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(bytes) => {
            let four = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            four.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
                .ok()
                .map(|address| address.to_string())
        }
        _ => None,
    }
}

/// Looks only at the first certificate in the PEM.
pub(crate) fn is_unexpired(certificate: &[u8], now: Timestamp) -> bool {
    pem::parse(certificate)
        .ok()
        .and_then(|block| CertificateInfo::of(block.contents()))
        .is_some_and(|info| now < info.not_after)
}

/// The stored signer, or a new one if that is missing, unreadable or old.
pub(crate) fn ensure_signer(stored: Option<CertAndKey>, now: Timestamp) -> Result<CertAndKey> {
    let is_reusable = |pair: &CertAndKey| {
        CertificateInfo::of_pair(pair).is_some_and(|info| info.is_ca && !info.is_in_last_fifth(now))
    };
    if let Some(stored) = stored.filter(is_reusable) {
        return Ok(stored);
    }
    let key = KeyPair::from(PrivateKey::generate()?);
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, format!("cluster-manager-webhook@{}", now.as_second()));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    let today = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(now.as_second().try_into()?);
    (params.not_before, params.not_after) =
        (today - BACKDATING.unsigned_abs(), today + SIGNER_LIFETIME.unsigned_abs());
    Ok(CertAndKey { certificate: params.self_signed(&key)?.pem().into(), key: key.serialize_pem().into() })
}

/// The cross-signed certificates that lead from each earlier signer to the current one, newest first. The gateway sends
/// them, so a client that was given the bundle once keeps trusting the gateway. Deleting the signer, as after a leak,
/// ends the chain.
pub(crate) fn chain(
    previous: Option<&CertAndKey>,
    signer: &CertAndKey,
    stored: &[u8],
    now: Timestamp,
) -> Result<Vec<u8>> {
    let link = match previous.map(|pair| CertificateAuthority::parse(&pair.certificate, &pair.key)) {
        _ if previous == Some(signer) => return Ok(stored.to_vec()),
        Some(Ok(ca)) => ca.cross_sign(&signer.certificate, now, CHAIN_LIFETIME)?,
        _ => return Ok(Vec::new()),
    };
    let older = pem::parse_many(stored).unwrap_or_default().into_iter().take(MAX_CHAIN - 1);
    Ok((link + &to_pem(older.map(pem::Pem::into_contents))).into_bytes())
}

/// The CA bundle: the signer first, then each earlier one that has not expired.
pub(crate) fn bundle(signer: &CertAndKey, stored: &str, now: Timestamp) -> String {
    let mut blocks = Vec::new();
    for block in [&signer.certificate[..], stored.as_bytes()].into_iter().flat_map(pem::parse_many).flatten()
    {
        if CertificateInfo::of(block.contents()).is_some_and(|info| now < info.not_after)
            && !blocks.contains(&block)
        {
            blocks.push(block);
        }
    }
    let layout = EncodeConfig::new().set_line_ending(LineEnding::LF);
    blocks.iter().map(|block| pem::encode_config(block, layout)).collect()
}

/// The stored certificate for `hosts`, or a new one if that is unreadable, untrusted, old or for other hosts.
pub(crate) fn ensure_serving_cert(
    stored: Option<CertAndKey>,
    hosts: &[String],
    signer: &CertAndKey,
    bundle: &str,
    now: Timestamp,
) -> Result<CertAndKey> {
    let normalize = |host: &String| host.parse::<IpAddr>().map_or_else(|_| host.clone(), |ip| ip.to_string());
    let hosts: BTreeSet<_> = hosts.iter().map(normalize).collect();
    let trusted = pem::parse_many(bundle).unwrap_or_default();
    let signer_age =
        CertificateInfo::of_pair(signer).map(|info| now.duration_since(info.not_before) - BACKDATING);
    let is_reusable = |info: CertificateInfo| {
        let left = info.not_after.duration_since(now);
        let can_wait = signer_age.is_some_and(|age| {
            age < BUNDLE_MOUNT_DELAY && left > BUNDLE_MOUNT_DELAY || age < BUNDLE_FETCH_DELAY && left > DAY
        });
        info.hosts == hosts
            && trusted
                .iter()
                .filter_map(|block| CertificateInfo::of(block.contents()))
                .any(|ca| ca.subject == info.issuer)
            && (can_wait || !info.is_in_last_fifth(now))
    };
    if let Some(stored) = stored.filter(|pair| CertificateInfo::of_pair(pair).is_some_and(is_reusable)) {
        return Ok(stored);
    }
    let key = PrivateKey::generate()?;
    let hosts = hosts.iter().map(String::as_str).collect::<Vec<_>>();
    let request = key.request(&Subject { user: "windrose".to_owned(), ..Subject::default() }, &[])?;
    let issuer = CertificateAuthority::parse(&signer.certificate, &signer.key)?;
    let certificate = issuer.issue_for(request.as_bytes(), &hosts, now, SERVING_LIFETIME)?;
    Ok(CertAndKey { certificate: certificate.into(), key: key.to_pem().into() })
}
