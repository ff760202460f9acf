//! Finds secret values in what a chart has made of them, so that nothing shows them. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::json;
use windrose_api::work::mask_texts;
use windrose_bundle::{BundleContents, outline};

/// Masking a shorter text would make all else unreadable.
const MIN_BYTES: usize = 4;

/// The forms of the `secrets` that are in an object other than a Secret, the longest first.
pub(super) fn outside_secrets(secrets: &[String], contents: &BundleContents) -> Vec<String> {
    let mut texts = longest_first(secrets.iter().flat_map(|secret| forms(secret)));
    texts.retain(|text| {
        let escaped = in_json(text);
        contents
            .all()
            .any(|manifest| manifest.get().contains(&escaped) && outline(manifest)["kind"] != "Secret")
    });
    texts
}

/// Masks each word of a secret too. An error may have cut it short, or escaped it in any way.
pub(super) fn masked(message: &str, secrets: &[String]) -> String {
    let words =
        secrets.iter().flat_map(|secret| secret.split(|c: char| !c.is_alphanumeric())).map(str::to_owned);
    mask_texts(message, &longest_first(secrets.iter().flat_map(|secret| forms(secret)).chain(words)))
}

/// As `indent`, `b64enc`, `quote`, `toJson`, `squote`, `urlquery` and `html` write it.
fn forms(secret: &str) -> Vec<String> {
    if secret.len() < MIN_BYTES {
        return Vec::new();
    }
    let quoted = in_json(secret);
    let in_query = form_urlencoded::byte_serialize(secret.as_bytes())
        .collect::<String>()
        .replace('*', "%2A")
        .replace("%7E", "~");
    let replaced = |text: &str, pairs: &[(char, &str)]| {
        pairs.iter().fold(text.to_owned(), |text, (from, to)| text.replace(*from, to))
    };
    let escaped = [
        in_json(&quoted),
        replaced(&quoted, &[('<', r"\u003c"), ('>', r"\u003e"), ('&', r"\u0026")]),
        secret.replace('\'', "''"),
        in_query.replace('+', "%20"),
        replaced(secret, &[('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")]),
    ];
    // Inside a longer text, only the groups of three bytes that are all the secret's are encoded as by themselves.
    let in_base64 = (0..3)
        .filter_map(|skipped| secret.as_bytes().get(skipped..))
        .map(|rest| BASE64.encode(&rest[..rest.len() / 3 * 3]));
    let long_words = secret
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| word.len() >= 2 * MIN_BYTES)
        .map(str::to_owned);
    // Go prints a large number from a file like 1.2345678e+07.
    let digits = secret
        .get(1..)
        .filter(|_| secret.bytes().all(|byte| byte.is_ascii_digit()))
        .map(|rest| rest.trim_end_matches('0').to_owned());
    let others = in_base64.chain(long_words).chain(digits).chain([BASE64.encode(secret)]);
    secret
        .lines()
        .map(|line| line.trim().to_owned())
        .chain(escaped)
        .chain(others)
        .chain([quoted, in_query])
        .collect()
}

fn in_json(text: &str) -> String {
    let quoted = json!(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

fn longest_first(texts: impl Iterator<Item = String>) -> Vec<String> {
    let mut texts = Vec::from_iter(texts.filter(|text| text.len() >= MIN_BYTES).collect::<BTreeSet<_>>());
    texts.sort_by_key(|text| Reverse(text.len()));
    texts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_found_however_a_template_has_escaped_it() {
        let secrets = [r#"hunter"2/<b c"#.to_owned()];
        for written in
            [r#"hunter"2/<b c"#, r#"hunter\"2/\u003cb c"#, "hunter%222%2F%3Cb+c", "aHVudGVyIjIvPGIgYw=="]
        {
            let manifests = json!([{"kind": "ConfigMap", "data": {"url": format!("db://app:{written}@db")}}]);
            let contents = BundleContents::of_inline(&json!({"workload": {"manifests": manifests}})).unwrap();
            assert_eq!(outside_secrets(&secrets, &contents)[0], written);
        }
        for user in ["a:", "ab:", "abc:"] {
            let header = BASE64.encode(format!("{user}{}", secrets[0]));
            assert!(masked(&header, &secrets).replace("(secret)", "").len() <= 12, "{header}");
        }
        assert_eq!(masked(r#"at "hunter\\\"2"#, &secrets), r#"at "(secret)\\\"2"#);
    }
}
