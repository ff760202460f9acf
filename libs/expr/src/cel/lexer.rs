//! Splits an expression into tokens.

use super::value::Value;
use crate::error::quote;
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(super) enum Token<'a> {
    Word(&'a str),
    /// A field's name in backticks.
    Field(&'a str),
    Symbol(&'static str),
    /// Without its sign, which decides whether it is in range.
    Int(u64),
    Literal(Value),
    End,
}

/// Longest first, so that `<=` is not read as `<`.
const SYMBOLS: [&str; 25] = [
    "==", "!=", "<=", ">=", "&&", "||", "<", ">", "+", "-", "*", "/", "%", "!", "?", ":", ".", ",", "(", ")",
    "[", "]", "{", "}", "=",
];

/// A token and the length of its text, or what is wrong with it.
type Scanned<'a> = Result<(Token<'a>, usize), String>;

/// The tokens of `source` with their byte offsets. The last is `End`.
pub(super) fn tokenize(source: &str) -> Result<Vec<(Token<'_>, usize)>> {
    let mut tokens = Vec::new();
    let mut rest = source;
    loop {
        rest = rest.trim_ascii_start();
        let offset = source.len() - rest.len();
        if rest.starts_with("//") {
            rest = rest.split_once('\n').map_or("", |(_, next_line)| next_line);
        } else if rest.is_empty() {
            tokens.push((Token::End, offset));
            return Ok(tokens);
        } else {
            let (token, length) = scan(rest).map_err(|message| Error::at(source, offset, message))?;
            tokens.push((token, offset));
            rest = &rest[length..];
        }
    }
}

fn scan(text: &str) -> Scanned<'_> {
    // Numbers come first: measuring a word at each number of `1u1u1u...` would take quadratic time.
    if let [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] = text.as_bytes() {
        return number(text);
    }
    let (word, after) = text.split_at(span(text, |c| c.is_ascii_alphanumeric() || c == '_'));
    match text.as_bytes() {
        _ if after.starts_with(['"', '\''])
            && ["", "r", "b", "br"].iter().any(|p| p.eq_ignore_ascii_case(word)) =>
        {
            let (value, length) = quoted(after, word.contains(['r', 'R']), word.contains(['b', 'B']))?;
            Ok((Token::Literal(value), word.len() + length))
        }
        [b'`', ..] => match text[1..].split_once('`') {
            Some((name, _)) => Ok((Token::Field(name), name.len() + 2)),
            None => Err("a backtick is not closed".into()),
        },
        _ if word.is_empty() => match SYMBOLS.iter().find(|symbol| text.starts_with(**symbol)) {
            Some(symbol) => Ok((Token::Symbol(symbol), symbol.len())),
            None => Err(format!("unexpected {}", quote(&text[..text.ceil_char_boundary(1)]))),
        },
        _ => {
            let token = match word {
                "true" => Token::Literal(true.into()),
                "false" => Token::Literal(false.into()),
                "null" => Token::Literal(Value::Null),
                "in" => Token::Symbol("in"),
                _ => Token::Word(word),
            };
            Ok((token, word.len()))
        }
    }
}

fn span(text: &str, accept: impl Fn(char) -> bool) -> usize {
    text.len() - text.trim_start_matches(accept).len()
}

fn number(text: &str) -> Scanned<'_> {
    let (radix, start) = if text.starts_with("0x") { (16, 2) } else { (10, 0) };
    let end = start + span(&text[start..], |c| c.is_digit(radix));
    let double_end = if radix == 10 { end_of_double(text, end) } else { end };
    if double_end > end {
        let double = text[..double_end].parse().ok().filter(|double: &f64| double.is_finite());
        return Ok((Token::Literal(Value::Double(double.ok_or("a number is out of range")?)), double_end));
    }
    let integer = u64::from_str_radix(&text[start..end], radix).map_err(|_| "a number is out of range")?;
    if text[end..].starts_with(['u', 'U']) {
        Ok((Token::Literal(Value::Uint(integer)), end + 1))
    } else {
        Ok((Token::Int(integer), end))
    }
}

/// Extends a number's whole part, which stops at `end`, by its fraction and exponent.
fn end_of_double(text: &str, mut end: usize) -> usize {
    let digits = |from: usize| span(&text[from..], |c| c.is_ascii_digit());
    if text[end..].starts_with('.') && digits(end + 1) > 0 {
        end += 1 + digits(end + 1);
    }
    if text[end..].starts_with(['e', 'E']) {
        let exponent = end + 1 + usize::from(text[end + 1..].starts_with(['+', '-']));
        if digits(exponent) > 0 {
            end = exponent + digits(exponent);
        }
    }
    end
}

/// Reads a string or bytes literal from its opening quote on.
fn quoted(text: &str, raw: bool, bytes: bool) -> Result<(Value, usize), String> {
    let multiline = text.starts_with("'''") || text.starts_with("\"\"\"");
    let (delimiter, mut rest) = text.split_at(if multiline { 3 } else { 1 });
    let mut content = Vec::new();
    while !rest.starts_with(delimiter) {
        let mut chars = rest.chars();
        let next = chars.next().filter(|&c| multiline || !matches!(c, '\n' | '\r'));
        rest = chars.as_str();
        let character = match next.ok_or("a string is not closed")? {
            '\\' if !raw => {
                let (code, length) = escape(rest).ok_or("a string has an invalid escape")?;
                let is_byte = bytes && !rest.starts_with(['u', 'U']);
                rest = &rest[length..];
                if is_byte && let Ok(byte) = u8::try_from(code) {
                    content.push(byte);
                    continue;
                }
                code
            }
            other => other,
        };
        content.extend(character.encode_utf8(&mut [0; 4]).bytes());
    }
    let value =
        if bytes { Value::Bytes(content.into()) } else { (*String::from_utf8_lossy(&content)).into() };
    Ok((value, text.len() - rest.len() + delimiter.len()))
}

/// The character that `text` stands for after a backslash, and how much of `text` that takes.
fn escape(text: &str) -> Option<(char, usize)> {
    let code = |start: usize, end: usize, radix: u32| {
        let digits = text.get(start..end).filter(|digits| !digits.starts_with('+'))?;
        Some((char::from_u32(u32::from_str_radix(digits, radix).ok()?)?, end))
    };
    let character = match text.chars().next()? {
        'x' | 'X' => return code(1, 3, 16),
        'u' => return code(1, 5, 16),
        'U' => return code(1, 9, 16),
        '0'..='3' => return code(0, 3, 8),
        'a' => '\x07',
        'b' => '\x08',
        'f' => '\x0c',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'v' => '\x0b',
        same @ ('\\' | '\'' | '"' | '`' | '?') => same,
        _ => return None,
    };
    Some((character, 1))
}
