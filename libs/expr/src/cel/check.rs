//! Finds the type errors that hold for every input.
//!
//! Fields have no declared types, so most checks wait for run time. These few matter because
//! `size(x) == "3"` would otherwise be false for ever, with no error to show why.

use super::ast::{Expr, ExprKind, Macro, Operator};

/// What is wrong with `kind`, given that its parts are sound.
pub(super) fn type_error(kind: &ExprKind) -> Option<String> {
    match kind {
        ExprKind::Not(operand) | ExprKind::Conditional { condition: operand, .. } => not_bool(operand),
        ExprKind::Logic { terms, .. } => terms.iter().find_map(not_bool),
        ExprKind::Macro {
            kind: Macro::All | Macro::Exists | Macro::ExistsOne | Macro::Filter, body, ..
        } => not_bool(body),
        ExprKind::Macro { filter, .. } => filter.as_ref().and_then(not_bool),
        ExprKind::Binary(Operator::In, ..) => None,
        ExprKind::Binary(operator, left, right) => {
            let left = known_type(left)?;
            let right = known_type(right)?;
            let is_number = |name| matches!(name, "int" | "uint" | "double");
            let comparable = operator.precedence() == 0 && is_number(left) && is_number(right);
            (left != right && !comparable).then(|| operator.undefined_for(left, right))
        }
        _ => None,
    }
}

fn not_bool(expr: &Expr) -> Option<String> {
    known_type(expr).filter(|&name| name != "bool").map(|name| format!("expected a bool, found {name}"))
}

fn known_type(expr: &Expr) -> Option<&'static str> {
    match &*expr.kind {
        ExprKind::Literal(value) => Some(value.type_name()).filter(|&name| name != "null_type"),
        ExprKind::ResultVariable | ExprKind::Has { .. } | ExprKind::Not(_) | ExprKind::Logic { .. } => {
            Some("bool")
        }
        ExprKind::Binary(operator, ..) if operator.precedence() == 0 => Some("bool"),
        ExprKind::Macro { kind: Macro::All | Macro::Exists | Macro::ExistsOne, .. } => Some("bool"),
        ExprKind::Macro { kind: Macro::Filter | Macro::Map, .. } | ExprKind::List(_) => Some("list"),
        ExprKind::InputVariable | ExprKind::Map(_) => Some("map"),
        ExprKind::Access { optional: true, .. } => Some("optional_type"),
        ExprKind::Call(function, _) => function.returns,
        _ => None,
    }
}
