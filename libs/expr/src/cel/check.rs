//! Finds the type errors that hold for every input.
//!
//! Fields have no declared types, so most checks wait for run time. These few matter because
//! `size(x) == "3"` would otherwise be false for ever, with no error to show why.

use super::ast::{Expr, Form, Macro, Operator};

/// What is wrong with `kind`, given that its parts are sound.
pub(super) fn type_error(kind: &Form) -> Option<String> {
    match kind {
        Form::Not(operand) | Form::Conditional { condition: operand, .. } => not_bool(operand),
        Form::Logic { terms, .. } => terms.iter().find_map(not_bool),
        Form::Macro { kind: Macro::All | Macro::Exists | Macro::ExistsOne | Macro::Filter, body, .. } => {
            not_bool(body)
        }
        Form::Macro { filter, .. } => filter.as_ref().and_then(not_bool),
        Form::Binary(Operator::In, ..) => None,
        Form::Binary(operator, left, right) => {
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
    match &*expr.form {
        Form::Literal(value) => Some(value.type_name()).filter(|&name| name != "null_type"),
        Form::Outcome | Form::Has { .. } | Form::Not(_) | Form::Logic { .. } => Some("bool"),
        Form::Binary(operator, ..) if operator.precedence() == 0 => Some("bool"),
        Form::Macro { kind: Macro::All | Macro::Exists | Macro::ExistsOne, .. } => Some("bool"),
        Form::Macro { kind: Macro::Filter | Macro::Map, .. } | Form::List(_) => Some("list"),
        Form::Subject | Form::Map(_) => Some("map"),
        Form::Access { optional: true, .. } => Some("optional_type"),
        Form::Call(function, _) => function.returns,
        _ => None,
    }
}
