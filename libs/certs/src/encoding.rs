//! PEM as Kubernetes writes it.

use anyhow::{Result, ensure};
use pem::{EncodeConfig, LineEnding, Pem};

/// Encodes DER certificates as one PEM bundle.
pub fn to_pem(certificates: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    certificates.into_iter().map(|der| block("CERTIFICATE", der.as_ref())).collect()
}

/// The certificates in a user's text, as one PEM bundle. A key is refused, since the bundle will be handed out.
pub fn ca_bundle(text: &str) -> Result<String> {
    let blocks = pem::parse_many(text).unwrap_or_default();
    let is_certificate = |block: &Pem| {
        block.tag() == "CERTIFICATE" && x509_parser::parse_x509_certificate(block.contents()).is_ok()
    };
    ensure!(
        !blocks.is_empty() && blocks.iter().all(is_certificate),
        "it must hold PEM certificates, and no key"
    );
    Ok(to_pem(blocks.iter().map(Pem::contents)))
}

pub(crate) fn block(tag: &str, der: &[u8]) -> String {
    pem::encode_config(&Pem::new(tag, der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_keeps_only_certificates_and_refuses_a_key() {
        let pair = rcgen::generate_simple_self_signed(["hub".to_owned()]).unwrap();
        let pem = to_pem([pair.cert.der()]);
        let saved = format!("subject=hub\r\n{}", pem.trim_end().replace('\n', "\r\n"));
        assert_eq!(ca_bundle(&saved).unwrap(), pem);
        for text in [String::new(), to_pem([b"junk"]), pem + &pair.signing_key.serialize_pem()] {
            assert!(ca_bundle(&text).is_err(), "{text}");
        }
    }
}
