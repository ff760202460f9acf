//! A compiled expression: names are resolved, and macros have node kinds of their own.

use super::library::Function;
use super::value::Value;

#[derive(Debug)]
pub(super) struct Expr {
    pub kind: Box<ExprKind>,
    /// The height of this subtree, which is how deep its evaluation recurses.
    pub height: usize,
}

#[derive(Debug)]
pub(super) enum ExprKind {
    Literal(Value),
    /// `object` or `managedCluster`.
    InputVariable,
    /// `result`.
    ResultVariable,
    /// The variable of an enclosing macro, counted from the outermost.
    Local(usize),
    /// `operand.key`, `operand[key]`, and with `optional` their `?` forms.
    Access {
        operand: Expr,
        key: Expr,
        optional: bool,
        dotted: bool,
    },
    Has {
        operand: Expr,
        key: Expr,
    },
    List(Vec<Element>),
    Map(Vec<(Expr, Element)>),
    Not(Expr),
    Negate(Expr),
    Binary(Operator, Expr, Expr),
    /// A chain of `||`, where true is decisive, or of `&&`, where false is.
    Logic {
        decisive: bool,
        terms: Vec<Expr>,
    },
    Conditional {
        condition: Expr,
        then: Expr,
        otherwise: Expr,
    },
    /// `or` and, with `unwrap`, `orValue`. Unlike a function's argument, the fallback may not be evaluated.
    Fallback {
        optional: Expr,
        fallback: Expr,
        unwrap: bool,
    },
    Macro {
        kind: Macro,
        range: Expr,
        filter: Option<Expr>,
        body: Expr,
    },
    /// A method's receiver is its first argument.
    Call(&'static Function, Vec<Expr>),
}

/// A list's item or a map's value. An optional one is left out if it is empty.
#[derive(Debug)]
pub(super) struct Element {
    pub value: Expr,
    pub optional: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Macro {
    All,
    Exists,
    ExistsOne,
    Filter,
    Map,
    OptMap,
    OptFlatMap,
}

impl Macro {
    pub(super) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "all" => Self::All,
            "exists" => Self::Exists,
            "exists_one" => Self::ExistsOne,
            "filter" => Self::Filter,
            "map" => Self::Map,
            "optMap" => Self::OptMap,
            "optFlatMap" => Self::OptFlatMap,
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operator {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    In,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Operator {
    pub(super) const ALL: [Self; 12] = [
        Self::Equal,
        Self::NotEqual,
        Self::Less,
        Self::LessOrEqual,
        Self::Greater,
        Self::GreaterOrEqual,
        Self::In,
        Self::Add,
        Self::Subtract,
        Self::Multiply,
        Self::Divide,
        Self::Remainder,
    ];

    pub(super) fn symbol(self) -> &'static str {
        match self {
            Self::Equal => "==",
            Self::NotEqual => "!=",
            Self::Less => "<",
            Self::LessOrEqual => "<=",
            Self::Greater => ">",
            Self::GreaterOrEqual => ">=",
            Self::In => "in",
            Self::Add => "+",
            Self::Subtract => "-",
            Self::Multiply => "*",
            Self::Divide => "/",
            Self::Remainder => "%",
        }
    }

    /// The higher, the tighter the operator binds. Relations have 0.
    pub(super) fn precedence(self) -> u8 {
        match self {
            Self::Multiply | Self::Divide | Self::Remainder => 2,
            Self::Add | Self::Subtract => 1,
            _ => 0,
        }
    }

    pub(super) fn undefined_for(self, left: &str, right: &str) -> String {
        format!("{left} {} {right} is not defined", self.symbol())
    }
}

impl Expr {
    pub(super) fn new(kind: ExprKind) -> Self {
        let below = match &kind {
            ExprKind::Literal(_)
            | ExprKind::InputVariable
            | ExprKind::ResultVariable
            | ExprKind::Local(_) => 0,
            ExprKind::Not(operand) | ExprKind::Negate(operand) => operand.height,
            ExprKind::Access { operand: a, key: b, .. }
            | ExprKind::Has { operand: a, key: b }
            | ExprKind::Binary(_, a, b)
            | ExprKind::Fallback { optional: a, fallback: b, .. } => max_height([a, b]),
            ExprKind::List(items) => max_height(items.iter().map(|item| &item.value)),
            ExprKind::Map(entries) => max_height(entries.iter().flat_map(|(key, entry)| [key, &entry.value])),
            ExprKind::Logic { terms, .. } | ExprKind::Call(_, terms) => max_height(terms),
            ExprKind::Conditional { condition, then, otherwise } => max_height([condition, then, otherwise]),
            ExprKind::Macro { range, filter, body, .. } => {
                max_height([range, body].into_iter().chain(filter))
            }
        };
        Self { kind: Box::new(kind), height: below + 1 }
    }

    pub(super) fn literal(value: impl Into<Value>) -> Self {
        Self::new(ExprKind::Literal(value.into()))
    }
}

fn max_height<'a>(parts: impl IntoIterator<Item = &'a Expr>) -> usize {
    parts.into_iter().map(|part| part.height).max().unwrap_or(0)
}
