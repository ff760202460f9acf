//! Reads samples from the text that `/metrics` serves.

/// The sum of the samples of `name` that have each of `labels`, or `None` if there is no such sample.
pub(crate) fn sum(text: &str, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
    let value = |line: &str| {
        let (sample_labels, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
        let sample_labels = if sample_labels.is_empty() { "" } else { sample_labels.strip_prefix('{')? };
        let sample_labels = format!(",{sample_labels}");
        let matches =
            labels.iter().all(|(key, value)| sample_labels.contains(&format!(",{key}=\"{value}\"")));
        value.parse::<f64>().ok().filter(|_| matches)
    };
    text.lines().filter_map(value).reduce(|sum, value| sum + value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_names_and_labels_match() {
        let text = "# HELP a 8\na 1\na{k=\"x y\",l=\"z\"} 2\na{kk=\"x y\"} 4\na_b 16\n";
        assert_eq!(sum(text, "a", &[]), Some(7.0));
        assert_eq!(sum(text, "a", &[("k", "x y")]), Some(2.0));
        assert_eq!(sum(text, "a", &[("k", "x y"), ("l", "")]), None);
    }
}
