//! From bytes to text.

use std::borrow::Cow;

use crate::{Error, Problem, Result, limits};

/// Reads UTF-8 or UTF-16 of either byte order, with or without a byte order mark.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    limits::check_size(bytes.len())?;
    match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => Err(Problem::Encoding("UTF-8 or UTF-16").into()),
        [0xef, 0xbb, 0xbf, rest @ ..] => utf8(rest),
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        // YAML and JSON start with ASCII, so a zero beside the first character gives UTF-16 away.
        [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes),
        _ => utf8(bytes),
    }
}

/// Drops the byte order mark of each file that was joined to make `text`.
pub(crate) fn without_byte_order_marks(text: &str) -> Cow<'_, str> {
    let text = text.trim_start_matches('\u{feff}');
    if text.contains("\n\u{feff}") { text.replace("\n\u{feff}", "\n").into() } else { text.into() }
}

fn utf8(bytes: &[u8]) -> Result<Cow<'_, str>> {
    str::from_utf8(bytes).map(Cow::Borrowed).map_err(|error| invalid("UTF-8", &bytes[..error.valid_up_to()]))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<Cow<'static, str>> {
    let (pairs, odd) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(character.map_err(|_| invalid("UTF-16", text.as_bytes()))?);
    }
    if odd.is_empty() { Ok(text.into()) } else { Err(invalid("UTF-16", text.as_bytes())) }
}

fn invalid(encoding: &'static str, before: &[u8]) -> Error {
    Problem::Encoding(encoding).at(1 + before.iter().filter(|&&byte| byte == b'\n').count())
}
