//! A number of clusters, given as a count or as a percentage.

use std::str::FromStr;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

/// A parsed `IntOrString` like `3` or `25%`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CountOrPercent {
    Count(usize),
    /// At most 100.
    Percent(usize),
}

impl CountOrPercent {
    pub fn parse(amount: &IntOrString) -> Result<Self, String> {
        match amount {
            IntOrString::Int(count) => count.to_string().parse(),
            IntOrString::String(text) => text.parse(),
        }
    }

    /// The count that this stands for among `total`. A percentage is rounded up.
    pub fn resolve(self, total: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => total.saturating_mul(percent).div_ceil(100),
        }
    }

    /// Whether `count` of `total` is more than this. A percentage is not rounded.
    pub fn is_exceeded_by(self, count: usize, total: usize) -> bool {
        match self {
            Self::Count(limit) => count > limit,
            Self::Percent(percent) => count.saturating_mul(100) > total.saturating_mul(percent),
        }
    }
}

impl FromStr for CountOrPercent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let amount = match text.strip_suffix('%') {
            Some(percent) => percent.parse().ok().filter(|&percent| percent <= 100).map(Self::Percent),
            None => text.parse().ok().map(Self::Count),
        };
        amount.ok_or_else(|| format!("{text} is neither a count nor a percentage"))
    }
}
