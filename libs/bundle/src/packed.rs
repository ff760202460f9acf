//! A bundle as it is stored and sent: one byte for the format's version, and then gzipped JSON under
//! ChaCha20-Poly1305.

use std::io::{BufReader, BufWriter, Read};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};

use crate::{BundleContents, BundleKey, NamingKey};

/// The most JSON that the objects of a bundle may come to.
pub const MAX_BUNDLE_BYTES: usize = 64 << 20;
/// The size of every chunk but the last, which is shorter. A ConfigMap holds 1 MiB.
pub const CHUNK_BYTES: usize = 768 << 10;

const VERSION: u8 = 1;
/// Leaves room for the JSON around the objects, and for contents that grow when they are compressed.
const MAX_ENCODED_BYTES: usize = MAX_BUNDLE_BYTES + (1 << 20);

/// Why a bundle cannot be used. Each message follows the bundle's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BundleError {
    #[error("is missing from the hub; deploy the app's files again")]
    Missing,
    #[error("is damaged; deploy the app's files again")]
    Damaged,
    #[error("has the format {0}, which needs a later Windrose")]
    UnknownVersion(u8),
    #[error("has its key sealed to another agent")]
    SealedToAnother,
}

/// An encrypted bundle, with its name and its key.
pub struct PackedBundle {
    pub name: String,
    pub key: BundleKey,
    bytes: Vec<u8>,
}

/// Some of a packed bundle's bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BundleSlice {
    pub bytes: Vec<u8>,
    /// The bundle ends with these bytes.
    pub is_last: bool,
}

/// The bytes of a packed bundle that have been read so far.
#[derive(Default)]
pub struct BundleDownload {
    bytes: Vec<u8>,
    is_complete: bool,
}

/// The name of the ConfigMap that has a bundle's chunk.
pub fn chunk_name(bundle: &str, index: usize) -> String {
    format!("windrose-bundle-{bundle}-{index}")
}

/// A key is derived from the only plaintext that it encrypts, so the nonce can be fixed. Two replicas that store one
/// bundle at once then write the same bytes.
fn cipher(key: &BundleKey) -> Option<(LessSafeKey, Nonce)> {
    let key = UnboundKey::new(&CHACHA20_POLY1305, &key.0).ok()?;
    Some((LessSafeKey::new(key), Nonce::assume_unique_for_key([0; 12])))
}

impl PackedBundle {
    /// `namespace` is the hub namespace whose rollouts may use the bundle.
    pub fn new(contents: &BundleContents, namespace: &str, naming_key: &NamingKey) -> std::io::Result<Self> {
        let mut writer = BufWriter::new(GzEncoder::new(Vec::new(), Compression::new(3)));
        serde_json::to_writer(&mut writer, contents)?;
        let mut bytes = writer.into_inner()?.finish()?;
        let name = naming_key.name_of(namespace, &bytes);
        let key = naming_key.key_of(namespace, &name);
        cipher(&key)
            .and_then(|(cipher, nonce)| {
                cipher.seal_in_place_append_tag(nonce, Aad::from(&name), &mut bytes).ok()
            })
            .ok_or_else(|| std::io::Error::other("the bundle is too large to encrypt"))?;
        bytes.insert(0, VERSION);
        Ok(Self { name, key, bytes })
    }

    /// The whole bundle, for one that is small enough to go inside a work.
    pub fn to_base64(&self) -> String {
        BASE64.encode(&self.bytes)
    }

    /// The last chunk is shorter than [`CHUNK_BYTES`], and may be empty.
    pub fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        let whole = self.bytes.chunks_exact(CHUNK_BYTES);
        let rest = whole.remainder();
        whole.chain([rest])
    }
}

impl BundleSlice {
    /// Up to `limit` bytes from the bundle's `offset` on. `chunk` is the one that has that offset.
    pub fn of_chunk(chunk: &[u8], offset: usize, limit: usize) -> Self {
        let rest = chunk.get(offset % CHUNK_BYTES..).unwrap_or_default();
        let is_last = chunk.len() < CHUNK_BYTES && rest.len() <= limit;
        Self { bytes: rest[..rest.len().min(limit)].to_vec(), is_last }
    }
}

impl BundleDownload {
    /// Reads what [`PackedBundle::to_base64`] has written. Other text gives a damaged bundle.
    pub fn from_base64(text: &str) -> Self {
        Self { bytes: BASE64.decode(text).unwrap_or_default(), is_complete: true }
    }

    /// Where the next slice must begin. `None` once the last has been added.
    pub fn next_offset(&self) -> Option<usize> {
        (!self.is_complete).then_some(self.bytes.len())
    }

    /// `None` stands for a slice that the hub does not have.
    pub fn add(&mut self, slice: Option<BundleSlice>) -> Result<(), BundleError> {
        let BundleSlice { bytes, is_last } = slice.ok_or(BundleError::Missing)?;
        if (bytes.is_empty() && !is_last) || self.bytes.len() + bytes.len() > MAX_ENCODED_BYTES {
            return Err(BundleError::Damaged);
        }
        self.bytes.extend(bytes);
        self.is_complete = is_last;
        Ok(())
    }

    /// Succeeds only for the very bytes that were packed under this name and key.
    pub fn open(&self, name: &str, key: &BundleKey) -> Result<BundleContents, BundleError> {
        let mut ciphertext = match self.bytes.split_first() {
            Some((&VERSION, ciphertext)) => ciphertext.to_vec(),
            Some((&other, _)) => return Err(BundleError::UnknownVersion(other)),
            None => return Err(BundleError::Damaged),
        };
        let (cipher, nonce) = cipher(key).ok_or(BundleError::Damaged)?;
        let compressed = cipher.open_in_place(nonce, Aad::from(name), &mut ciphertext);
        let decoder = GzDecoder::new(&*compressed.map_err(|_| BundleError::Damaged)?);
        let mut json = Vec::new();
        let read = BufReader::new(decoder).take(MAX_ENCODED_BYTES as u64).read_to_end(&mut json);
        // A parser's error could quote a Secret.
        read.ok().and_then(|_| serde_json::from_slice(&json).ok()).ok_or(BundleError::Damaged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn naming_key(byte: u8) -> NamingKey {
        NamingKey::from_bytes(&[byte; 32]).unwrap()
    }

    fn download(chunks: &[&[u8]], limit: usize) -> Result<BundleDownload, BundleError> {
        let mut download = BundleDownload::default();
        while let Some(offset) = download.next_offset() {
            download.add(
                chunks.get(offset / CHUNK_BYTES).map(|chunk| BundleSlice::of_chunk(chunk, offset, limit)),
            )?;
        }
        Ok(download)
    }

    #[test]
    fn a_name_follows_the_contents_the_namespace_and_the_hub() {
        let name = |value, namespace, hub| {
            PackedBundle::new(&BundleContents::of_text(value), namespace, &naming_key(hub)).unwrap().name
        };
        assert_eq!(name("a", "shop", 1), name("a", "shop", 1));
        for other in [name("b", "shop", 1), name("a", "bank", 1), name("a", "shop", 2)] {
            assert_ne!(other, name("a", "shop", 1));
        }
    }

    #[test]
    fn any_changed_byte_and_any_other_name_is_refused() {
        let PackedBundle { name, key, bytes } =
            PackedBundle::new(&BundleContents::of_text("a"), "shop", &naming_key(1)).unwrap();
        let open = |bytes: &[u8], name| download(&[bytes], 7)?.open(name, &key);
        assert_eq!(open(&bytes, &name), Ok(BundleContents::of_text("a")));
        assert_eq!(open(&bytes, "another"), Err(BundleError::Damaged));
        for position in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[position] ^= 2;
            let expected = if position == 0 { BundleError::UnknownVersion(3) } else { BundleError::Damaged };
            assert_eq!(open(&changed, &name), Err(expected));
            assert_eq!(open(&bytes[..position], &name), Err(BundleError::Damaged));
        }
    }

    #[test]
    fn a_bundle_that_fills_its_chunks_has_an_end_and_a_lost_chunk_is_noticed() {
        for length in [CHUNK_BYTES - 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 1] {
            let packed =
                PackedBundle { name: String::new(), key: BundleKey([0; 32]), bytes: vec![1; length] };
            let chunks: Vec<_> = packed.chunks().collect();
            assert_eq!(download(&chunks, 100_000).unwrap().bytes, packed.bytes);
            assert_eq!(download(&chunks[..chunks.len() - 1], 100_000).err(), Some(BundleError::Missing));
        }
    }
}
