//! Short content hashes. They are stored in objects, so their bytes must never change.

use serde_json::Value;
use sha2::{Digest, Sha256};

/// The first 128 bits of a SHA-256, in hex.
pub fn of_bytes(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(bytes)[..16])
}

/// A hash of JSON that ignores spacing and the order of keys.
pub fn of_json(mut value: Value) -> String {
    value.sort_all_objects();
    of_bytes(value.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_their_last_digit() {
        for text in ["1.602176634e-19", "0.9859154929577465"] {
            assert_eq!(of_json(serde_json::from_str(text).unwrap()), of_bytes(text));
        }
    }

    #[test]
    fn stored_hashes_keep_their_bytes() {
        assert_eq!(of_bytes("abc"), "ba7816bf8f01cfea414140de5dae2223");
        let spaced = serde_json::from_str(r#"{ "b": [1, {"d": 1, "c": 2}], "a": "x" }"#).unwrap();
        assert_eq!(of_json(spaced), of_bytes(r#"{"a":"x","b":[1,{"c":2,"d":1}]}"#));
    }
}
