//! Turns an API server's error into one line for users.

use kube::core::Status;
use kube::core::response::StatusCause;

/// The most invalid fields that one message names.
const NAMED_FIELDS: usize = 3;
const MAX_MESSAGE_BYTES: usize = 1000;
/// How validation says that a field cannot be changed.
const IMMUTABLE: [&str; 5] =
    ["immutable", "are forbidden", "cannot change", "may not change", "may not be changed"];

pub(super) fn describe(status: &Status, is_secret: bool) -> String {
    let unknown = unknown_fields(&status.message);
    let invalid: Vec<_> = invalid_fields(status).collect();
    let mut message = if !unknown.is_empty() {
        format!("the cluster does not know the field {}", unknown.join(", "))
    } else if is_secret {
        without_values(status)
    } else if invalid.is_empty() {
        one_line(&status.message)
    } else {
        let named = invalid.iter().take(NAMED_FIELDS);
        let named = named.map(|cause| format!("{}: {}", cause.field, without_dump(&cause.message)));
        named.collect::<Vec<_>>().join("; ")
    };
    message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
    message
}

/// A server's message, on one line of limited length.
pub(crate) fn one_line(message: &str) -> String {
    let mut line = message.split_whitespace().collect::<Vec<_>>().join(" ");
    line.truncate(line.floor_char_boundary(MAX_MESSAGE_BYTES));
    line
}

/// The first field that validation calls immutable. A denial by an admission policy does not count, so that recreating
/// the object never bypasses the policy.
pub(super) fn immutable_field(status: &Status) -> Option<String> {
    let is_immutable = |cause: &&StatusCause| {
        let text = without_dump(&cause.message);
        IMMUTABLE.iter().any(|words| text.contains(words))
    };
    invalid_fields(status).find(is_immutable).map(|cause| cause.field.clone())
}

fn invalid_fields(status: &Status) -> impl Iterator<Item = &StatusCause> {
    let is_validation = status.code == 422 && !status.message.contains("denied");
    let causes = status.details.iter().flat_map(|details| &details.causes);
    causes.filter(move |cause| is_validation && !cause.field.is_empty())
}

/// The field names in `strict decoding error: unknown field "spec.sise", unknown field "dta"`.
fn unknown_fields(message: &str) -> Vec<&str> {
    let listed = message.split_once("strict decoding error: ").map_or("", |(_, listed)| listed);
    listed.split("unknown field \"").skip(1).filter_map(|rest| Some(rest.split_once('"')?.0)).collect()
}

/// Strips what validation dumps into a message: the whole of an invalid struct, or a diff on further lines.
fn without_dump(message: &str) -> String {
    let line = message.lines().next().unwrap_or_default();
    let Some((error_type, rest)) = line.split_once(": ") else { return line.to_owned() };
    let mut depth = 0_usize;
    let mut is_quoted = false;
    let mut is_struct = false;
    let mut characters = rest.char_indices();
    while let Some((at, character)) = characters.next() {
        match character {
            '\\' if is_quoted => drop(characters.next()),
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            '{' | '[' | '(' => {
                depth += 1;
                is_struct |= character == '{';
            }
            '}' | ']' | ')' => depth = depth.saturating_sub(1),
            ':' if depth == 0 => {
                return if is_struct { rest[at + 1..].trim().to_owned() } else { line.to_owned() };
            }
            _ => {}
        }
    }
    if is_struct && error_type.ends_with(" value") { error_type.to_owned() } else { line.to_owned() }
}

/// Describes an error about a Secret. Validation, decoding and admission may all quote the values that they reject.
fn without_values(status: &Status) -> String {
    if matches!(status.code, 403 | 404 | 409) && !status.message.contains("denied") {
        return status.message.clone();
    }
    let causes =
        status.details.iter().flat_map(|details| &details.causes).filter(|cause| !cause.field.is_empty());
    let fields: String = causes.map(|cause| format!(", {}: {}", cause.field, cause.reason)).collect();
    format!(
        "the cluster answered {} {}{fields} (its message may quote the Secret)",
        status.code, status.reason
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn invalid(field: &str, cause: &str, message: &str) -> Status {
        let causes = json!([{"field": field, "reason": "FieldValueInvalid", "message": cause}]);
        serde_json::from_value(json!({"code": 422, "message": message, "details": {"causes": causes}}))
            .unwrap()
    }

    #[test]
    fn structs_are_left_out_and_plain_values_stay() {
        for (cause, expected) in [
            (r#"Invalid value: {"matchLabels":{"a":"}: \""}}: field is immutable"#, "field is immutable"),
            (
                r#"Invalid value: v1.LabelSelector{Match:[]v1.R(nil)}: field is immutable"#,
                "field is immutable",
            ),
            (r#"Duplicate value: {"name":"a"}"#, "Duplicate value"),
            ("Invalid value: -1: must be at least 0", "Invalid value: -1: must be at least 0"),
            ("Forbidden: spec is immutable\n  core.Spec{\n- a", "Forbidden: spec is immutable"),
        ] {
            assert_eq!(describe(&invalid("spec", cause, ""), false), format!("spec: {expected}"));
        }
    }

    #[test]
    fn only_validation_makes_a_field_immutable() {
        let field = |cause, message| immutable_field(&invalid("type", cause, message));
        assert_eq!(field("Invalid value: \"a\": field is immutable", "").as_deref(), Some("type"));
        assert_eq!(field("field is immutable", "policy 'p' denied request"), None);
        assert_eq!(field(r#"Invalid value: {"name":"immutable"}: too long"#, ""), None);
    }

    #[test]
    fn unknown_fields_are_named_even_in_a_secret() {
        let message =
            r#"Secret cannot be handled: strict decoding error: unknown field "dta", unknown field "a.b""#;
        let status = serde_json::from_value(json!({"code": 400, "message": message})).unwrap();
        assert_eq!(describe(&status, true), "the cluster does not know the field dta, a.b");
    }
}
