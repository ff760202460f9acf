//! PEM as Kubernetes writes it.

use pem::{EncodeConfig, LineEnding, Pem};

/// Encodes DER certificates as one PEM bundle.
pub fn to_pem(certificates: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    certificates.into_iter().map(|der| block("CERTIFICATE", der.as_ref())).collect()
}

pub(crate) fn block(tag: &str, der: &[u8]) -> String {
    pem::encode_config(&Pem::new(tag, der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}
