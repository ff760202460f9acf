//! Reads the syntax of `helm --set`.

use serde_json::{Map, Value};

/// Helm has the same limit, since an index makes a list that long.
const MAX_INDEX: usize = 65_536;

/// A path to one of a chart's values, such as `hosts[0].name`. A dot in a key is written `\.`.
#[derive(Clone, Debug, PartialEq)]
pub struct ValuePath {
    text: String,
    steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq)]
enum Step {
    Key(String),
    Index(usize),
}

impl ValuePath {
    pub fn parse(text: &str) -> Result<Self, String> {
        let malformed = || format!("{text} is no path like image.tag or hosts[0].name");
        let mut steps = Vec::new();
        for part in split_unescaped(text, '.') {
            let mut pieces = split_unescaped(part, '[').into_iter();
            let key = pieces.next().filter(|key| !key.is_empty()).ok_or_else(malformed)?;
            steps.push(Step::Key(unescaped(key)));
            for piece in pieces {
                let index = piece.strip_suffix(']').and_then(|digits| digits.parse().ok());
                steps.push(Step::Index(index.filter(|index| *index <= MAX_INDEX).ok_or_else(malformed)?));
            }
        }
        let is_one_path = [',', '='].iter().all(|&separator| split_unescaped(text, separator).len() == 1);
        (is_one_path && steps.len() <= 30)
            .then(|| Self { text: text.to_owned(), steps })
            .ok_or_else(malformed)
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().filter_map(|step| if let Step::Key(key) = step { Some(key.as_str()) } else { None })
    }

    pub fn get<'a>(&self, values: &'a Value) -> &'a Value {
        self.steps.iter().fold(values, |value, step| match step {
            Step::Key(key) => &value[key],
            Step::Index(index) => &value[index],
        })
    }

    /// Makes the maps and the lists on the way, in place of anything else.
    pub fn set(&self, values: &mut Value, value: Value) {
        let mut place = values;
        for step in &self.steps {
            place = match step {
                Step::Key(key) => {
                    let fields = if let Value::Object(fields) = place.take() { fields } else { Map::new() };
                    *place = fields.into();
                    &mut place[key]
                }
                Step::Index(index) => {
                    let mut items = if let Value::Array(items) = place.take() { items } else { Vec::new() };
                    items.resize(items.len().max(index + 1), Value::Null);
                    *place = items.into();
                    &mut place[index]
                }
            };
        }
        *place = value;
    }
}

/// Each path in a flag like `a=1,b={c,d}`, with the text of its value. The error quotes no value.
pub fn assignments(flag: &str) -> Result<Vec<(&str, &str)>, String> {
    let mut all = Vec::new();
    let mut rest = flag;
    while !rest.is_empty() {
        let path = split_unescaped(rest, '=')[0];
        let after = rest.get(path.len() + 1..).filter(|_| split_unescaped(path, ',').len() == 1);
        let after = after.ok_or(r"write PATH=VALUE, such as image.tag=1.4, and a comma in a value as \,")?;
        let list_end = after.find('}').filter(|_| is_list(after)).map(|end| end + 1);
        let (text, later) = after.split_at(list_end.unwrap_or_else(|| split_unescaped(after, ',')[0].len()));
        all.push((path, text));
        rest = later.strip_prefix(',').unwrap_or(later);
    }
    Ok(all)
}

/// The value of one of the [`assignments`]. With `as_string`, as for `--set-string`.
pub fn typed(text: &str, as_string: bool) -> Value {
    if let Some(items) = text.strip_suffix('}').filter(|_| is_list(text)).map(|open| &open[1..]) {
        return split_unescaped(items, ',').into_iter().map(|item| scalar(item, as_string)).collect();
    }
    scalar(text, as_string)
}

fn scalar(text: &str, as_string: bool) -> Value {
    let number = text.parse::<i64>().ok().filter(|number| number.to_string() == text);
    match text.to_ascii_lowercase().as_str() {
        _ if as_string => unescaped(text).into(),
        "null" => Value::Null,
        "true" => true.into(),
        "false" => false.into(),
        _ => number.map_or_else(|| unescaped(text).into(), Value::from),
    }
}

/// Two braces begin a `{{values.NAME}}`.
fn is_list(text: &str) -> bool {
    text.starts_with('{') && !text.starts_with("{{")
}

/// Has at least one piece.
fn split_unescaped(text: &str, separator: char) -> Vec<&str> {
    let mut is_escaped = false;
    text.split(|character| {
        let separates = character == separator && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        separates
    })
    .collect()
}

fn unescaped(text: &str) -> String {
    text.split(r"\\").map(|piece| piece.replace('\\', "")).collect::<Vec<_>>().join("\\")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_flag_sets_what_helm_would() {
        let flag = r"a=12,b.c=012,d\.e=True,f={1,x\,y},g[1].h=null,i=j=k\\,l={{values.a}},m={},n=";
        let mut values = json!({"b": {"old": 1}, "g": [0], "f": {"old": 1}});
        for (path, text) in assignments(flag).unwrap() {
            ValuePath::parse(path).unwrap().set(&mut values, typed(text, false));
        }
        let expected = json!({
            "a": 12, "b": {"old": 1, "c": "012"}, "d.e": true, "f": [1, "x,y"], "g": [0, {"h": null}], "i": "j=k\\",
            "l": "{{values.a}}", "m": [""], "n": "",
        });
        assert_eq!(values, expected);
        assert_eq!(typed("12", true), "12");
        assert!(assignments("a=1,2").is_err() && assignments("a").is_err());
        for path in ["", "a..b", "[0]", "a[x]", "a[99999999]", "a=1,b"] {
            ValuePath::parse(path).unwrap_err();
        }
    }
}
