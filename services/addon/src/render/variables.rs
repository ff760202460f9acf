//! Variables, replaced inside the strings of a parsed manifest so that a value can only be a value.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::view::StringMap;

/// How much variables may add to one rendered add-on. A template can name a long value many thousands of times.
const MAX_ADDED_BYTES: usize = 1 << 20;

/// Replaces the variables in the manifests of one rendering.
pub(super) struct Substitution<'a> {
    variables: &'a StringMap,
    /// A variable that is not defined is an error. Otherwise it is empty, as in Open Cluster Management.
    is_strict: bool,
    added_bytes: usize,
    /// The variables that were left empty.
    pub undefined: BTreeSet<String>,
}

impl<'a> Substitution<'a> {
    pub(super) fn new(variables: &'a StringMap, is_strict: bool) -> Self {
        Self { variables, is_strict, added_bytes: 0, undefined: BTreeSet::new() }
    }

    /// Replaces each `{{NAME}}`. A string that is all `{{NAME:integer}}` or `{{NAME:boolean}}` becomes a
    /// value of that type. Values are not searched for further variables.
    pub(super) fn apply(&mut self, value: &Value) -> Result<Value, String> {
        Ok(match value {
            Value::String(text) => match reference(text) {
                Some((VariableReference { name, r#type: Some(r#type) }, "")) => {
                    parse_typed(name, r#type, self.variables)?
                }
                _ => self.in_text(text)?.into(),
            },
            Value::Array(items) => items.iter().map(|item| self.apply(item)).collect::<Result<_, _>>()?,
            Value::Object(fields) => {
                let field = |(name, value): (&String, _)| Ok((self.in_text(name)?, self.apply(value)?));
                Value::Object(fields.iter().map(field).collect::<Result<_, String>>()?)
            }
            other => other.clone(),
        })
    }

    pub(super) fn in_text(&mut self, mut text: &str) -> Result<String, String> {
        let mut done = String::new();
        while let Some(start) = text.find("{{") {
            let (before, from) = text.split_at(start);
            done.push_str(before);
            text = match reference(from) {
                Some((VariableReference { name, r#type: Some(r#type) }, _)) => {
                    return Err(format!("{{{{{name}:{type}}}}} has a type, so it must be the whole value"));
                }
                Some((VariableReference { name, .. }, rest)) => {
                    let value = match look_up(name, self.variables) {
                        Err(_) if !self.is_strict => {
                            self.undefined.insert(name.to_owned());
                            ""
                        }
                        value => value?,
                    };
                    self.added_bytes += value.len();
                    if self.added_bytes > MAX_ADDED_BYTES {
                        return Err("the variables add more than 1 MiB to the template".to_owned());
                    }
                    done.push_str(value);
                    rest
                }
                None => {
                    done.push('{');
                    &from[1..]
                }
            };
        }
        Ok(done + text)
    }
}

/// A `{{NAME}}` or a `{{NAME:type}}`.
struct VariableReference<'a> {
    name: &'a str,
    r#type: Option<&'a str>,
}

/// The reference that `text` starts with, and what follows it. Braces around anything but a name are
/// text, which lets the templates of other programs through.
fn reference(text: &str) -> Option<(VariableReference<'_>, &str)> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let inside = text.strip_prefix("{{")?;
    let (inside, rest) = inside.split_at(inside.find(|c| !is_word(c) && c != ' ' && c != ':')?);
    let (name, r#type) =
        inside.split_once(':').map_or((inside, None), |(name, type_name)| (name, Some(type_name)));
    let word = name.trim();
    let is_name = word.starts_with(|c: char| !c.is_ascii_digit()) && word.chars().all(is_word);
    Some((VariableReference { name, r#type }, rest.strip_prefix("}}")?)).filter(|_| is_name)
}

fn look_up<'a>(name: &str, variables: &'a StringMap) -> Result<&'a str, String> {
    variables.get(name).map(String::as_str).ok_or_else(|| match name.trim() {
        word if word != name => format!("{{{{{name}}}}} must be written without spaces"),
        _ => format!("the variable {name} is not defined"),
    })
}

fn parse_typed(name: &str, r#type: &str, variables: &StringMap) -> Result<Value, String> {
    let text = look_up(name, variables)?;
    let value = match r#type {
        "integer" => text.parse::<i64>().ok().map(Value::from),
        "boolean" => text.parse::<bool>().ok().map(Value::from),
        _ => {
            return Err(format!(
                "the variable {name} has the type {type:?}, which is neither integer nor boolean"
            ));
        }
    };
    // The value is left out: a config may hold what the readers of a condition should not see.
    value.ok_or_else(|| format!("the value of the variable {name} is not a valid {type}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_stays_a_value_and_a_mistake_is_named() {
        let quoted = "a\", \"privileged\": true,\n\"b\": \"{{N}}\\";
        let variables = [("Q", quoted), ("N", "3"), ("B", "true"), ("E", "")];
        let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        for (manifest, expected) in [
            (json!({"{{N}}": ["{{Q}}", 1]}), Ok(json!({"3": [quoted, 1]}))),
            (json!("é{{N}}-{{E}}{{{N}}}"), Ok(json!("é3-{3}"))),
            (json!(["{{N:integer}}", "{{B:boolean}}", "{{N}}"]), Ok(json!([3, true, "3"]))),
            (json!("{{ $labels.job }} {{.A}} {{}} {{N"), Ok(json!("{{ $labels.job }} {{.A}} {{}} {{N"))),
            (json!(vec!["{{Q}}"; 40_000]), Err("the variables add more than 1 MiB to the template")),
            (json!("{{X}}"), Err("the variable X is not defined")),
            (json!("{{ N }}"), Err("{{ N }} must be written without spaces")),
            (json!("{{Q:integer}}"), Err("the value of the variable Q is not a valid integer")),
            (json!("{{N:integer}}s"), Err("{{N:integer}} has a type, so it must be the whole value")),
        ] {
            assert_eq!(Substitution::new(&variables, true).apply(&manifest), expected.map_err(str::to_owned));
        }
    }
}
