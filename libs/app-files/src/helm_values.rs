//! Reads and merges a chart's values as Helm does, and finds those that are likely to be credentials.

use serde_json::{Map, Value, json};

use crate::helm_set::ValuePath;

/// The values in a file. An error begins with its `name`.
pub fn read(name: &str, text: &str) -> Result<Value, String> {
    let mut values = json!({});
    for document in windrose_document::parse_plain(text).map_err(|error| error.in_file(name))? {
        if !document.is_object() {
            return Err(format!("{name}: a chart's values must be a map, like `replicas: 2`"));
        }
        merge(&mut values, document);
    }
    Ok(values)
}

/// Maps are merged, and anything else is replaced. A null stays, since it removes the chart's default.
pub fn merge(values: &mut Value, later: Value) {
    match (values, later) {
        (Value::Object(fields), Value::Object(later)) => {
            later.into_iter().for_each(|(key, value)| merge(fields.entry(key).or_insert(Value::Null), value));
        }
        (values, later) => *values = later,
    }
}

/// Whether the value at the path is likely to be a credential, by its own key or by one above it.
pub fn is_credential_path(path: &ValuePath) -> bool {
    path.keys().any(is_credential_key)
}

/// Whether a value with this key is likely to be a credential, and not the name of a Secret that has one.
pub fn is_credential_key(key: &str) -> bool {
    const WORDS: &str = "password passwd passphrase secret token credential cookie salt dsn dockerconfig";
    const ENDINGS: [&str; 4] = ["key", "pass", "pw", "pwd"];
    const REFERENCES: &str =
        "name ref file path dir keys passwordkey topologykey pullsecrets ttl timeout seconds length";
    let key = key.to_ascii_lowercase().replace(['_', '-'], "");
    let is_reference =
        key == "key" || key.contains("existing") || REFERENCES.split(' ').any(|ending| key.ends_with(ending));
    !is_reference
        && (WORDS.split(' ').any(|word| key.contains(word)) || ENDINGS.iter().any(|end| key.ends_with(end)))
}

/// Each text in the values that is likely to be a credential. If they `are_all_secret`, that is every one.
pub fn credentials(values: &Value, are_all_secret: bool) -> Vec<String> {
    match values {
        Value::Object(fields) => {
            let is_secret = |key: &str| are_all_secret || holds_credential(key, fields);
            fields.iter().flat_map(|(key, value)| credentials(value, is_secret(key))).collect()
        }
        Value::Array(items) => items.iter().flat_map(|item| credentials(item, are_all_secret)).collect(),
        Value::String(text) if are_all_secret && !text.is_empty() => vec![text.clone()],
        Value::String(text) if text.contains("PRIVATE KEY") => vec![text.clone()],
        Value::String(text) => text.lines().filter_map(credential_in_line).map(str::to_owned).collect(),
        Value::Number(number) if are_all_secret => vec![number.to_string()],
        _ => Vec::new(),
    }
}

/// In a URL with a password, a flag, or a line of an embedded configuration file.
fn credential_in_line(line: &str) -> Option<&str> {
    let in_url = || Some(line.split_once("://")?.1.split('/').next()?.rsplit_once('@')?.0.split_once(':')?.1);
    let two_words = line.trim().split_once(' ').filter(|(_, value)| !value.contains(' '));
    let assigned = line
        .split_once([':', '='])
        .or(two_words)
        .filter(|(key, _)| is_credential_key(key.trim().trim_matches('"')));
    let found = in_url().or(assigned.map(|(_, value)| value.trim().trim_matches(['"', '\'', ','])));
    found.filter(|text| !text.is_empty())
}

/// Takes out of `values` all that has [`credentials`], and returns it. Merging that back gives the same values.
pub fn split_off_credentials(values: &mut Map<String, Value>) -> Map<String, Value> {
    let mut secret = Map::new();
    for (key, mut value) in std::mem::take(values) {
        let is_secret = holds_credential(&key, values);
        if let Some(fields) = value.as_object_mut().filter(|_| !is_secret) {
            let inner = split_off_credentials(fields);
            secret.extend((!inner.is_empty()).then(|| (key.clone(), inner.into())));
        }
        if credentials(&value, is_secret).is_empty() { &mut *values } else { &mut secret }.insert(key, value);
    }
    secret
}

/// By its key or, as in a container's `env`, by the `name` beside it.
fn holds_credential(key: &str, siblings: &Map<String, Value>) -> bool {
    let name = siblings.get("name").and_then(Value::as_str).filter(|_| key == "value");
    is_credential_key(name.unwrap_or(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_document_is_merged_in() {
        let values =
            read("v.yaml", "\u{feff}a: {b: 1, c: [1]}\r\n---\r\n# none\r\n---\r\na: {c: null, d: yes}");
        assert_eq!(values.unwrap(), json!({"a": {"b": 1, "c": null, "d": true}}));
        assert!(read("v.yaml", "a: 1\n a: [").unwrap_err().starts_with("v.yaml:2: "));
        assert!(read("v.yaml", "a=1").unwrap_err().contains("must be a map"));
    }

    #[test]
    fn credentials_are_split_off_and_references_to_secrets_stay() {
        let open = json!({
            "auth": {"existingSecret": "db", "secretName": "db", "password": "", "usePassword": true},
            "tolerations": [{"key": "gpu"}], "imagePullSecrets": [{"name": "pull"}], "url": "https://a:1/b@c",
        });
        let secret = json!({
            "auth": {"postgresPassword": "hunter2", "API_KEY": 2222},
            "secrets": {"db": "hunter2"},
            "env": [{"name": "LEVEL", "value": "info"}, {"name": "SMTP_PASS", "value": "hunter2"}],
            "args": ["--token=hunter2"], "db": "postgres://app:hunter2@db/app", "ini": "a = b\npassword = \"hunter2\"",
        });
        let mut values = open.clone();
        merge(&mut values, secret.clone());
        assert_eq!(credentials(&values, false).iter().filter(|text| *text == "hunter2").count(), 6);
        assert_eq!(json!(split_off_credentials(values.as_object_mut().unwrap())), secret);
        assert_eq!(values, open);
    }
}
