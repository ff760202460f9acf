//! Verifies what `cosign sign --key` has stored beside an artifact, in the format of cosign 2 or of cosign 3.

use std::io::Read;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ring::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};
use serde_json::Value;

use super::reference::is_digest;
use super::{Descriptor, OciRepository};

const SIGNATURE_ANNOTATION: &str = "dev.cosignproject.cosign/signature";
const BUNDLE_LAYER: &str = "application/vnd.dev.sigstore.bundle";
/// Tells a signature from an attestation, such as a scan's report.
const SIGNATURE_PREDICATE: &str = "https://sigstore.dev/cosign/sign/v1";
/// A P-256 key in DER is a fixed header and then this many bytes of its point.
const POINT_BYTES: usize = 65;
const DER_BYTES: usize = 91;
/// The most layers, and the most referrers, that are looked at.
const MAX_CANDIDATES: usize = 30;
const MAX_PAYLOAD_BYTES: u64 = 1 << 20;

/// A signature, with the bytes that it should cover.
struct Signed {
    message: Vec<u8>,
    signature: Vec<u8>,
}

impl OciRepository {
    /// Fails unless one of the keys has signed the digest.
    pub(in crate::fetch) async fn verify(&self, digest: &str, public_keys: &[String]) -> Result<(), String> {
        let keys: Vec<_> = public_keys.iter().map(|text| parse_key(text)).collect::<Result<_, _>>()?;
        let is_valid = |Signed { message, signature }: Signed| {
            keys.iter().any(|key| key.verify(&message, &signature).is_ok())
        };
        for layer in self.signature_layers(digest).await?.iter().take(MAX_CANDIDATES) {
            let mut bytes = Vec::new();
            self.blob(layer)
                .await?
                .take(MAX_PAYLOAD_BYTES)
                .read_to_end(&mut bytes)
                .map_err(|error| error.to_string())?;
            let signed = match layer.annotations.get(SIGNATURE_ANNOTATION) {
                Some(signature) => of_simple_signing(bytes, signature, digest),
                None => of_bundle(&bytes, digest),
            };
            if signed.is_some_and(is_valid) {
                return Ok(());
            }
        }
        Err("none of the source's publicKeys has a valid signature on it".to_owned())
    }

    async fn signature_layers(&self, digest: &str) -> Result<Vec<Descriptor>, String> {
        let tag = digest.replace(':', "-");
        let mut layers = self.manifest(&format!("manifests/{tag}.sig")).await?.unwrap_or_default().layers;
        // A registry that has no API for referrers has their index under a tag.
        let index = match self.manifest(&format!("referrers/{digest}")).await {
            Ok(Some(index)) => index,
            Ok(None) | Err(_) => self.manifest(&format!("manifests/{tag}")).await?.unwrap_or_default(),
        };
        for referrer in
            index.manifests.iter().filter(|referrer| is_digest(&referrer.digest)).take(MAX_CANDIDATES)
        {
            layers.extend(
                self.manifest(&format!("manifests/{}", referrer.digest)).await?.unwrap_or_default().layers,
            );
        }
        layers.retain(|layer| {
            layer.annotations.contains_key(SIGNATURE_ANNOTATION) || layer.media_type.starts_with(BUNDLE_LAYER)
        });
        Ok(layers)
    }
}

fn parse_key(text: &str) -> Result<UnparsedPublicKey<Vec<u8>>, String> {
    let block = pem::parse(text)
        .ok()
        .filter(|block| block.tag() == "PUBLIC KEY" && block.contents().len() == DER_BYTES);
    let block = block.ok_or(
        "publicKeys: for OCI, each must be a P-256 key in PEM, like the cosign.pub that cosign writes",
    )?;
    Ok(UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, block.contents()[DER_BYTES - POINT_BYTES..].to_vec()))
}

/// `None` unless the payload is about the digest.
fn of_simple_signing(payload: Vec<u8>, signature: &str, digest: &str) -> Option<Signed> {
    let claims: Value = serde_json::from_slice(&payload).ok()?;
    let signature = BASE64.decode(signature).ok()?;
    (claims["critical"]["image"]["docker-manifest-digest"] == digest)
        .then_some(Signed { message: payload, signature })
}

/// A Sigstore bundle has an in-toto statement in a DSSE envelope. `None` unless that is about the digest.
fn of_bundle(bundle: &[u8], digest: &str) -> Option<Signed> {
    let bundle: Value = serde_json::from_slice(bundle).ok()?;
    let envelope = &bundle["dsseEnvelope"];
    let payload = BASE64.decode(envelope["payload"].as_str()?).ok()?;
    let statement: Value = serde_json::from_slice(&payload).ok()?;
    let is_subject = |subject: &Value| subject["digest"]["sha256"].as_str() == digest.strip_prefix("sha256:");
    if statement["predicateType"] != SIGNATURE_PREDICATE
        || !statement["subject"].as_array()?.iter().any(is_subject)
    {
        return None;
    }
    let payload_type = envelope["payloadType"].as_str()?;
    let header = format!("DSSEv1 {} {payload_type} {} ", payload_type.len(), payload.len());
    let signature = BASE64.decode(envelope["signatures"][0]["sig"].as_str()?).ok()?;
    Some(Signed { message: [header.as_bytes(), &payload].concat(), signature })
}
