//! The limits that all three languages share, and the meter that enforces the one on cost.

use crate::{Error, Limit, Result};

/// What one evaluation may cost. A unit pays for one step, one value, or [`BYTES_PER_UNIT`] of text.
pub(crate) const MAX_COST: usize = 1_000_000;
/// What compiling all the CEL of one object may cost. It stands for 32 MiB.
pub(crate) const MAX_COMPILE_COST: usize = 2 << 20;
const BYTES_PER_UNIT: usize = 16;
/// Parsers and evaluators recurse over the expression, so this bounds their stack.
pub(crate) const MAX_NESTING: usize = 100;
/// Comparing and dropping recurse over values. serde_json reads none deeper than 128.
pub(crate) const MAX_VALUE_DEPTH: usize = 160;
/// The longest JSONPath, JSON pointer or jq expression, in bytes.
pub(crate) const MAX_PATH_BYTES: usize = 4096;

pub(crate) fn check_length(source: &str, max: usize) -> Result<()> {
    if source.len() > max { Err(Error::Compile(format!("it is longer than {max} bytes"))) } else { Ok(()) }
}

pub(crate) fn too_nested() -> String {
    format!("it is nested or chained more than {MAX_NESTING} deep")
}

/// The cost of reading or writing `bytes` of text.
pub(crate) fn text_cost(bytes: usize) -> usize {
    1 + bytes / BYTES_PER_UNIT
}

/// What an evaluation has left to spend. Work that can outgrow its operands is charged before it is done.
pub(crate) struct Meter {
    left: usize,
    when_spent: Limit,
}

impl Meter {
    pub(crate) fn new() -> Self {
        Self::within(MAX_COST)
    }

    /// A meter that also stops at the end of a shared budget.
    pub(crate) fn within(budget: usize) -> Self {
        let when_spent = if budget < MAX_COST { Limit::Budget } else { Limit::Cost };
        Self { left: budget.min(MAX_COST), when_spent }
    }

    pub(crate) fn for_compiling() -> Self {
        Self { left: MAX_COMPILE_COST, when_spent: Limit::Size }
    }

    pub(crate) fn left(&self) -> usize {
        self.left
    }

    pub(crate) fn charge(&mut self, cost: usize) -> Result<()> {
        let left = self.left.checked_sub(cost);
        self.left = left.unwrap_or(0);
        left.map(drop).ok_or(Error::Limit(self.when_spent))
    }

    pub(crate) fn charge_text(&mut self, bytes: usize) -> Result<()> {
        self.charge(text_cost(bytes))
    }
}
