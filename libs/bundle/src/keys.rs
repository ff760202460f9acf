//! The three keys: the hub's that names bundles, each bundle's own, and each agent's.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use crypto_box::aead::OsRng;
use crypto_box::aead::rand_core::RngCore;
use crypto_box::{PublicKey, SecretKey};
use ring::hmac;
use windrose_api::work::SealedKey;

use crate::BundleError;

const KEY_BYTES: usize = 32;
/// A name has twice as many hex digits.
const NAME_BYTES: usize = 16;

/// The hub's secret, from which the name and the key of a bundle are derived. The same contents always get the same
/// name, and nobody without this key can test a guess at the contents against it.
#[derive(Clone)]
pub struct NamingKey(hmac::Key);

/// The key of one bundle. It encrypts nothing else.
#[derive(Clone)]
pub struct BundleKey(pub(crate) [u8; KEY_BYTES]);

/// An agent's private key, to which the keys of its bundles are sealed.
pub struct AgentKey(SecretKey);

fn random_key() -> [u8; KEY_BYTES] {
    let mut bytes = [0; KEY_BYTES];
    OsRng.fill_bytes(&mut bytes);
    bytes
}

impl NamingKey {
    /// The bytes of a new key.
    pub fn generate() -> Vec<u8> {
        random_key().into()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        (bytes.len() == KEY_BYTES).then(|| Self(hmac::Key::new(hmac::HMAC_SHA256, bytes)))
    }

    /// The name for these bytes in this hub namespace.
    pub fn name_of(&self, namespace: &str, plaintext: &[u8]) -> String {
        hex::encode(&self.tag("name", namespace, plaintext).as_ref()[..NAME_BYTES])
    }

    /// The key of the bundle that has this name in this hub namespace.
    pub fn key_of(&self, namespace: &str, name: &str) -> BundleKey {
        let mut key = [0; KEY_BYTES];
        key.copy_from_slice(self.tag("key", namespace, name.as_bytes()).as_ref());
        BundleKey(key)
    }

    fn tag(&self, purpose: &str, namespace: &str, bytes: &[u8]) -> hmac::Tag {
        let mut context = hmac::Context::with_key(&self.0);
        context.update(format!("{purpose}/{namespace}/").as_bytes());
        context.update(bytes);
        context.sign()
    }
}

impl BundleKey {
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// A NaCl sealed box for the agent that has published `recipient`. `None` if that is no public key.
    pub fn seal_to(&self, recipient: &str) -> Option<SealedKey> {
        let public_key = PublicKey::from_slice(&BASE64.decode(recipient).ok()?).ok()?;
        let sealed = public_key.seal(&mut OsRng, &self.0).ok()?;
        Some(SealedKey { recipient: recipient.to_owned(), ciphertext: BASE64.encode(sealed) })
    }
}

impl std::fmt::Debug for BundleKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("BundleKey")
    }
}

impl AgentKey {
    /// The bytes of a new key.
    pub fn generate() -> Vec<u8> {
        random_key().into()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        SecretKey::from_slice(bytes).ok().map(Self)
    }

    /// The X25519 public key, in base64.
    pub fn public_key(&self) -> String {
        BASE64.encode(self.0.public_key().as_bytes())
    }

    pub fn unseal(&self, sealed: &SealedKey) -> Result<BundleKey, BundleError> {
        let opened =
            BASE64.decode(&sealed.ciphertext).ok().and_then(|ciphertext| self.0.unseal(&ciphertext).ok());
        opened.and_then(|bytes| BundleKey::from_bytes(&bytes)).ok_or(BundleError::SealedToAnother)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_recipient_opens_a_sealed_key() {
        let [ours, theirs] = [(); 2].map(|()| AgentKey::from_bytes(&AgentKey::generate()).unwrap());
        let key = BundleKey(random_key());
        let sealed = key.seal_to(&ours.public_key()).unwrap();
        assert_eq!(ours.unseal(&sealed).unwrap().0, key.0);
        assert_eq!(theirs.unseal(&sealed).unwrap_err(), BundleError::SealedToAnother);
        assert!(key.seal_to("no key").is_none() && key.seal_to("c2hvcnQ=").is_none());
    }
}
