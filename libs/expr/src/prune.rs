//! Removes the parts of a value that a read-only search found.

use std::collections::HashSet;
use std::ptr;

use serde_json::Value;

/// The parts of one value that are to be removed. They are told apart by address, so that a search need not carry a
/// path to each thing it visits. The addresses are only compared. The value must not change between `mark` and
/// `remove_from`.
#[derive(Default)]
pub(crate) struct RemovalSet(HashSet<*const Value>);

impl RemovalSet {
    pub(crate) fn mark(&mut self, part: &Value) {
        self.0.insert(ptr::from_ref(part));
    }

    fn contains(&self, part: &Value) -> bool {
        self.0.contains(&ptr::from_ref(part))
    }

    /// Removing a child moves its siblings, so each collection is pruned after everything inside it.
    pub(crate) fn remove_from(&self, value: &mut Value) {
        match value {
            _ if self.0.is_empty() => {}
            Value::Array(items) => {
                items.iter_mut().for_each(|item| self.remove_from(item));
                let mut marked = items.iter().map(|item| self.contains(item)).collect::<Vec<_>>().into_iter();
                items.retain(|_| marked.next() != Some(true));
            }
            Value::Object(fields) => {
                fields.values_mut().for_each(|field| self.remove_from(field));
                let mut marked =
                    fields.values().map(|field| self.contains(field)).collect::<Vec<_>>().into_iter();
                fields.retain(|_, _| marked.next() != Some(true));
            }
            _ => {}
        }
    }
}
