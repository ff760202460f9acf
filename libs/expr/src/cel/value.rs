//! Values at run time. Cloning one never copies its content.

use std::cmp::Ordering;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use semver::Version;
use serde_json::{Number, Value as Json};

use super::library::{NamedFormat, ParsedQuantity};
use crate::limits::text_cost;
use crate::pattern::Pattern;
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(super) enum Value {
    Null,
    Bool(bool),
    Int(i64),
    Uint(u64),
    Double(f64),
    String(Arc<str>),
    Bytes(Arc<[u8]>),
    List(Arc<Items<Value>>),
    /// Sorted by key.
    Map(Arc<Items<(Value, Value)>>),
    Optional(Option<Arc<Value>>),
    Timestamp(Timestamp),
    Duration(SignedDuration),
    Type(&'static str),
    Quantity(ParsedQuantity),
    /// Text that is known to be a URL.
    Url(Arc<str>),
    Ip(IpAddr),
    Cidr(IpNet),
    Version(Arc<Version>),
    Format(&'static NamedFormat),
    /// A string literal that was compiled ahead, because it is the pattern argument of a function.
    Pattern(Arc<Pattern>),
}

/// A collection that knows its full size. Collections share their parts, so a few steps can build one that
/// would take years to traverse; its weight lets us refuse before starting.
#[derive(Debug)]
pub(super) struct Items<T> {
    items: Box<[T]>,
    weight: usize,
    depth: usize,
}

impl<T> Deref for Items<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items
    }
}

impl Items<(Value, Value)> {
    pub(super) fn find(&self, key: &Value) -> Option<&Value> {
        let key = Key::of(key)?;
        let index = self.items.binary_search_by(|(other, _)| Key::of(other).cmp(&Some(key))).ok()?;
        Some(&self.items[index].1)
    }
}

/// A map's key. Numbers that are equal are the same key, whatever their types.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key<'a> {
    Bool(bool),
    Number(i128),
    String(&'a str),
}

impl<'a> Key<'a> {
    fn of(value: &'a Value) -> Option<Self> {
        match value {
            Value::Bool(key) => Some(Self::Bool(*key)),
            Value::String(key) => Some(Self::String(key)),
            _ => value.whole_number().map(Self::Number),
        }
    }
}

impl Value {
    pub(super) fn list(items: Vec<Value>) -> Self {
        let (weight, depth) = measure(items.iter());
        Self::List(Arc::new(Items { items: items.into(), weight, depth }))
    }

    pub(super) fn map(entries: Vec<(Value, Value)>) -> Result<Self> {
        let is_key =
            |key: &Value| matches!(key, Self::Bool(_) | Self::Int(_) | Self::Uint(_) | Self::String(_));
        if let Some((key, _)) = entries.iter().find(|(key, _)| !is_key(key)) {
            return Err(Error::Runtime(format!("a map's key cannot be of type {}", key.type_name())));
        }
        let map = sorted(entries);
        if map.windows(2).any(|pair| pair[0].0.equals(&pair[1].0)) {
            return Err(Error::runtime("a map has the same key twice"));
        }
        Ok(Self::Map(map))
    }

    pub(super) fn optional(value: Option<Value>) -> Self {
        Self::Optional(value.map(Arc::new))
    }

    /// `as_int` picks the numbers that become `int`.
    pub(super) fn from_json(json: &Json, as_int: fn(&Number) -> Option<i64>) -> Self {
        match json {
            Json::Null => Self::Null,
            Json::Bool(value) => Self::Bool(*value),
            Json::Number(number) => {
                as_int(number).map_or_else(|| Self::Double(number.as_f64().unwrap_or(f64::NAN)), Self::Int)
            }
            Json::String(text) => text.as_str().into(),
            Json::Array(items) => {
                Self::list(items.iter().map(|item| Self::from_json(item, as_int)).collect())
            }
            Json::Object(fields) => Self::Map(sorted(
                fields
                    .iter()
                    .map(|(key, field)| (key.as_str().into(), Self::from_json(field, as_int)))
                    .collect(),
            )),
        }
    }

    /// The cost of visiting all of the value.
    pub(super) fn weight(&self) -> usize {
        match self {
            Self::String(text) | Self::Url(text) => text_cost(text.len()),
            Self::Bytes(bytes) => text_cost(bytes.len()),
            Self::List(list) => list.weight,
            Self::Map(map) => map.weight,
            Self::Optional(Some(inner)) => inner.weight().saturating_add(1),
            Self::Version(version) => text_cost(version.pre.len()),
            _ => 1,
        }
    }

    pub(super) fn depth(&self) -> usize {
        match self {
            Self::List(list) => list.depth,
            Self::Map(map) => map.depth,
            Self::Optional(Some(inner)) => inner.depth() + 1,
            _ => 0,
        }
    }

    pub(super) fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "null_type",
            Self::Bool(_) => "bool",
            Self::Int(_) => "int",
            Self::Uint(_) => "uint",
            Self::Double(_) => "double",
            Self::String(_) | Self::Pattern(_) => "string",
            Self::Bytes(_) => "bytes",
            Self::List(_) => "list",
            Self::Map(_) => "map",
            Self::Optional(_) => "optional_type",
            Self::Timestamp(_) => "google.protobuf.Timestamp",
            Self::Duration(_) => "google.protobuf.Duration",
            Self::Type(_) => "type",
            Self::Quantity(_) => "kubernetes.Quantity",
            Self::Url(_) => "kubernetes.URL",
            Self::Ip(_) => "net.IP",
            Self::Cidr(_) => "net.CIDR",
            Self::Version(_) => "kubernetes.Semver",
            Self::Format(_) => "kubernetes.NamedFormat",
        }
    }

    pub(super) fn as_double(&self) -> Option<f64> {
        match *self {
            Self::Int(number) => Some(number as f64),
            Self::Uint(number) => Some(number as f64),
            Self::Double(number) => Some(number),
            _ => None,
        }
    }

    #[expect(clippy::cast_possible_truncation, reason = "the double is whole, and a huge one saturates")]
    pub(super) fn whole_number(&self) -> Option<i128> {
        match *self {
            Self::Int(number) => Some(number.into()),
            Self::Uint(number) => Some(number.into()),
            Self::Double(number) if number.fract() == 0.0 => Some(number as i128),
            _ => None,
        }
    }

    /// Takes time in proportion to the lesser of the two weights.
    pub(super) fn equals(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Null, Self::Null) | (Self::Optional(None), Self::Optional(None)) => true,
            (Self::Optional(Some(a)), Self::Optional(Some(b))) => a.equals(b),
            (Self::List(a), Self::List(b)) => {
                a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| a.equals(b))
            }
            (Self::Map(a), Self::Map(b)) => {
                a.len() == b.len()
                    && a.iter().zip(b.iter()).all(|(a, b)| a.0.equals(&b.0) && a.1.equals(&b.1))
            }
            (Self::Type(a), Self::Type(b)) => a == b,
            (Self::Quantity(a), Self::Quantity(b)) => a == b,
            (Self::Url(a), Self::Url(b)) => a == b,
            (Self::Ip(a), Self::Ip(b)) => a == b,
            (Self::Cidr(a), Self::Cidr(b)) => a == b,
            (Self::Version(a), Self::Version(b)) => a == b,
            (Self::Format(a), Self::Format(b)) => a.name == b.name,
            _ => self.order(other) == Some(Ordering::Equal),
        }
    }

    /// `None` for NaN, and for types that have no order or none between them.
    pub(super) fn order(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Bool(a), Self::Bool(b)) => Some(a.cmp(b)),
            (Self::String(a), Self::String(b)) => Some(a.cmp(b)),
            (Self::Bytes(a), Self::Bytes(b)) => Some(a.cmp(b)),
            (Self::Timestamp(a), Self::Timestamp(b)) => Some(a.cmp(b)),
            (Self::Duration(a), Self::Duration(b)) => Some(a.cmp(b)),
            (Self::Double(_), _) | (_, Self::Double(_)) => self.as_double()?.partial_cmp(&other.as_double()?),
            _ => Some(self.whole_number()?.cmp(&other.whole_number()?)),
        }
    }
}

fn sorted(mut entries: Vec<(Value, Value)>) -> Arc<Items<(Value, Value)>> {
    entries.sort_by(|(a, _), (b, _)| Key::of(a).cmp(&Key::of(b)));
    let (weight, depth) = measure(entries.iter().flat_map(|(key, value)| [key, value]));
    Arc::new(Items { items: entries.into(), weight, depth })
}

/// The weight and depth of a collection of `parts`.
fn measure<'a>(parts: impl Iterator<Item = &'a Value>) -> (usize, usize) {
    parts.fold((1, 1), |(weight, depth), part| {
        (part.weight().saturating_add(weight), depth.max(part.depth() + 1))
    })
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::String(text.into())
    }
}

/// A size or a position.
impl From<usize> for Value {
    fn from(count: usize) -> Self {
        Self::Int(i64::try_from(count).unwrap_or(i64::MAX))
    }
}
