//! A cluster's labels or claims, in one piece of memory.

use std::collections::BTreeMap;
use std::sync::Arc;

/// A read-only map of strings in one allocation: keys and values in turn, each after its length. A string apiece would
/// cost a cache miss apiece, for every cluster in every reconcile.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PackedMap(Arc<[u8]>);

impl PackedMap {
    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        let mut rest = &*self.0;
        loop {
            let name = take(&mut rest)?;
            let value = take(&mut rest)?;
            if name == key.as_bytes() {
                return str::from_utf8(value).ok();
            }
        }
    }
}

fn take<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (text, rest) = rest.split_at_checked(u32::from_ne_bytes(*length).try_into().ok()?)?;
    *bytes = rest;
    Some(text)
}

impl From<BTreeMap<String, String>> for PackedMap {
    fn from(pairs: BTreeMap<String, String>) -> Self {
        let mut bytes = Vec::new();
        for text in pairs.iter().flat_map(|(key, value)| [key, value]) {
            // No Kubernetes object comes near 4 GiB.
            bytes.extend(u32::try_from(text.len()).unwrap_or(u32::MAX).to_ne_bytes());
            bytes.extend(text.as_bytes());
        }
        Self(bytes.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_comes_back_and_a_value_is_no_key() {
        let given = [("", "empty"), ("a", ""), ("b", "c"), ("zone", "Zürich\0\n")];
        let pairs =
            PackedMap::from(BTreeMap::from(given.map(|(key, value)| (key.to_owned(), value.to_owned()))));
        for (key, value) in given {
            assert_eq!(pairs.get(key), Some(value));
        }
        assert_eq!((pairs.get("c"), pairs.get("zon"), PackedMap::default().get("")), (None, None, None));
    }
}
