//! Label selectors that can say why they did not match.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Chooses objects by their labels. Every part must hold; an empty selector chooses everything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct LabelSelector {
    /// Labels that must be present with exactly these values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub match_labels: BTreeMap<String, String>,
    /// Further tests on labels.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<Requirement>,
}

/// A test on one key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Requirement {
    /// The key to look up.
    pub key: String,
    /// In, NotIn, Exists or DoesNotExist.
    pub operator: String,
    /// The values for In and NotIn. The other operators take none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

/// A selector that has been checked, ready to match.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Matcher(Vec<(String, LabelTest)>);

/// The operator and the values of a validated [`Requirement`].
#[derive(Clone, Debug, PartialEq)]
enum LabelTest {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    DoesNotExist,
}

/// The first test that failed. Reads like "env is dev, not prod".
#[derive(Debug)]
pub struct Mismatch<'a> {
    key: &'a str,
    test: &'a LabelTest,
    found: Option<&'a str>,
}

impl LabelSelector {
    /// Fails with a message about the first invalid requirement.
    pub fn compile(&self) -> Result<Matcher, String> {
        let exact =
            self.match_labels.iter().map(|(key, value)| (key.clone(), LabelTest::In(vec![value.clone()])));
        let Matcher(rest) = Matcher::new(&self.match_expressions)?;
        let tests: Vec<_> = exact.chain(rest).collect();
        for (key, test) in &tests {
            check_label_syntax(key, test)?;
        }
        Ok(Matcher(tests))
    }
}

/// Refuses a key or a value that no label can have. Such a selector is a typo, and must not count as selecting
/// nothing.
fn check_label_syntax(key: &str, test: &LabelTest) -> Result<(), String> {
    if !is_label_key(key) {
        return Err(format!("{key:?} is not a valid label key"));
    }
    let (LabelTest::In(values) | LabelTest::NotIn(values)) = test else { return Ok(()) };
    match values.iter().find(|value| !is_label_value(value)) {
        Some(value) => Err(format!("{value:?} is not a valid value for the label {key}")),
        None => Ok(()),
    }
}

/// Whether Kubernetes accepts the text as the key of a label.
pub fn is_label_key(key: &str) -> bool {
    let (prefix, name) = key.rsplit_once('/').unwrap_or(("x", key));
    let in_domain = |c: u8| c.is_ascii_lowercase() || c.is_ascii_digit() || b"-.".contains(&c);
    !prefix.is_empty() && prefix.bytes().all(in_domain) && !name.is_empty() && is_label_value(name)
}

/// Whether Kubernetes accepts the text as the value of a label.
pub fn is_label_value(text: &str) -> bool {
    let bytes = text.as_bytes();
    bytes.len() <= 63
        && bytes.iter().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(c))
        && [bytes.first(), bytes.last()].into_iter().flatten().all(u8::is_ascii_alphanumeric)
}

impl Matcher {
    /// Fails with a message about the first invalid requirement.
    pub fn new(requirements: &[Requirement]) -> Result<Self, String> {
        let compile = |Requirement { key, operator, values }: &Requirement| {
            let test = match (operator.as_str(), values.is_empty()) {
                ("In", false) => LabelTest::In(values.clone()),
                ("NotIn", false) => LabelTest::NotIn(values.clone()),
                ("Exists", true) => LabelTest::Exists,
                ("DoesNotExist", true) => LabelTest::DoesNotExist,
                ("In" | "NotIn", true) => return Err(format!("{key}: {operator} needs at least one value")),
                ("Exists" | "DoesNotExist", false) => {
                    return Err(format!("{key}: {operator} takes no values"));
                }
                _ => return Err(format!("{key}: {operator:?} is not In, NotIn, Exists or DoesNotExist")),
            };
            Ok((key.clone(), test))
        };
        requirements.iter().map(compile).collect::<Result<_, _>>().map(Self)
    }

    /// Tests the values that `lookup` gives for each key.
    pub fn check<'a>(&'a self, lookup: impl Fn(&str) -> Option<&'a str>) -> Result<(), Mismatch<'a>> {
        for (key, test) in &self.0 {
            let found = lookup(key);
            let among = |values: &[String]| found.is_some_and(|found| values.iter().any(|v| v == found));
            let holds = match test {
                LabelTest::In(values) => among(values),
                LabelTest::NotIn(values) => !among(values),
                LabelTest::Exists => found.is_some(),
                LabelTest::DoesNotExist => found.is_none(),
            };
            if !holds {
                return Err(Mismatch { key, test, found });
            }
        }
        Ok(())
    }

    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.check(|key| labels.get(key).map(String::as_str)).is_ok()
    }
}

impl fmt::Display for Mismatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.key;
        match (self.found, self.test) {
            (None, _) => write!(f, "{key} is missing"),
            (Some(found), LabelTest::In(values)) => {
                write!(f, "{key} is {found}, not {}", values.join(" or "))
            }
            (Some(found), LabelTest::NotIn(_)) => write!(f, "{key} is {found}, which is excluded"),
            (Some(_), _) => write!(f, "{key} is present and must not be"),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn compile(selector: Value) -> Result<Matcher, String> {
        serde_json::from_value::<LabelSelector>(selector).unwrap().compile()
    }

    fn expression(key: &str, operator: &str, values: &[&str]) -> Value {
        json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]})
    }

    #[test]
    fn a_mismatch_names_the_label_and_the_cause() {
        for (selector, expected) in [
            (json!({}), None),
            (json!({"matchLabels": {"env": "dev"}}), None),
            (json!({"matchLabels": {"canary": "yes"}}), Some("canary is missing")),
            (expression("env", "In", &["a", "b"]), Some("env is dev, not a or b")),
            (expression("env", "NotIn", &["dev"]), Some("env is dev, which is excluded")),
            (expression("zone", "NotIn", &["a"]), None),
            (expression("env", "Exists", &[]), None),
            (expression("env", "DoesNotExist", &[]), Some("env is present and must not be")),
        ] {
            let matcher = compile(selector).unwrap();
            let outcome = matcher.check(|key| (key == "env").then_some("dev"));
            assert_eq!(outcome.err().map(|mismatch| mismatch.to_string()).as_deref(), expected);
        }
    }

    #[test]
    fn a_senseless_selector_is_an_error_and_not_an_empty_match() {
        for (selector, expected) in [
            (expression("env", "in", &["a"]), "is not In, NotIn"),
            (expression("env", "In", &[]), "needs at least one value"),
            (expression("env", "Exists", &["a"]), "takes no values"),
            (expression("env=prod", "Exists", &[]), "not a valid label key"),
            (json!({"matchLabels": {"env": "prod "}}), "not a valid value"),
        ] {
            let error = compile(selector).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
