//! Writes YAML that `kubectl` reads back to the same value.

use serde::{Serialize, Serializer};
use serde_json::Value;
use serde_saphyr::{DoubleQuoted, SerializerOptions};

use crate::{Problem, Result, scalar};

/// One YAML document with sorted keys and no anchors. It ends in a line break and has no `---`.
pub fn to_yaml(value: &impl Serialize) -> Result<String> {
    let value = serde_json::to_value(value).map_err(|error| Problem::Unwritable(error.to_string()))?;
    // The YAML writer cannot be made to quote a key, and JSON is YAML too.
    if has_reordering_key(&value) {
        return Ok(format!("{value:#}\n"));
    }
    let mut options = SerializerOptions::default();
    // A long line stays one line, so that it can be searched for and compared.
    options.folded_wrap_chars = usize::MAX;
    serde_saphyr::to_string_with_options(&Unambiguous(&value), options)
        .map_err(|error| Problem::Unwritable(error.to_string()).into())
}

/// Whether a terminal would obey the character instead of showing it: control characters other than tab
/// and line feed, and those that reorder text. [`to_yaml`] writes them only between double quotes.
pub fn acts_on_terminal(character: char) -> bool {
    matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        || (character.is_control() && !matches!(character, '\t' | '\n'))
}

fn has_reordering_key(value: &Value) -> bool {
    let reorders = |character| matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    match value {
        Value::Array(items) => items.iter().any(has_reordering_key),
        Value::Object(fields) => {
            fields.iter().any(|(key, child)| key.contains(reorders) || has_reordering_key(child))
        }
        _ => false,
    }
}

/// Serializes a value with each of its strings as a [`Text`].
struct Unambiguous<'a>(&'a Value);

impl Serialize for Unambiguous<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::String(text) => Text(text).serialize(serializer),
            Value::Array(items) => serializer.collect_seq(items.iter().map(Unambiguous)),
            Value::Object(entries) => {
                serializer.collect_map(entries.iter().map(|(key, value)| (Text(key), Unambiguous(value))))
            }
            other => other.serialize(serializer),
        }
    }
}

/// A string, in quotes wherever `kubectl` would take it for something else.
struct Text<'a>(&'a str);

impl Serialize for Text<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // kubectl refuses a block scalar that opens with a tab, and reads YAML 1.1's further line breaks.
        let awkward = self.0.starts_with(char::is_whitespace) || self.0.contains(acts_on_terminal);
        if !awkward && matches!(scalar::plain(self.0), Ok(Value::String(_))) {
            serializer.serialize_str(self.0)
        } else {
            DoubleQuoted(self.0).serialize(serializer)
        }
    }
}
