//! Reads figures off a `/metrics` page.

/// The sum of the samples of `name` that have each of `labels`, or `None` if there is no such sample.
pub(crate) fn sum(page: &str, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
    let value = |line: &str| {
        let (its_labels, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
        let its_labels = if its_labels.is_empty() { "" } else { its_labels.strip_prefix('{')? };
        let its_labels = format!(",{its_labels}");
        let matches = labels.iter().all(|(key, value)| its_labels.contains(&format!(",{key}=\"{value}\"")));
        value.parse::<f64>().ok().filter(|_| matches)
    };
    page.lines().filter_map(value).reduce(|sum, value| sum + value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_names_and_labels_match() {
        let page = "# HELP a 8\na 1\na{k=\"x y\",l=\"z\"} 2\na{kk=\"x y\"} 4\na_b 16\n";
        assert_eq!(sum(page, "a", &[]), Some(7.0));
        assert_eq!(sum(page, "a", &[("k", "x y")]), Some(2.0));
        assert_eq!(sum(page, "a", &[("k", "x y"), ("l", "")]), None);
    }
}
