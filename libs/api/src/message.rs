//! Pieces of the messages in conditions, Events, errors and the command line's output.

/// Like `a, b and 7 more`: at most `limit` of the `names`, which are the first of `total`.
pub fn truncated_list(names: impl IntoIterator<Item = impl ToString>, limit: usize, total: usize) -> String {
    let names: Vec<_> = names.into_iter().take(limit).map(|name| name.to_string()).collect();
    match total.saturating_sub(names.len()) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_that_are_left_out_are_counted() {
        for (limit, total, expected) in [(3, 2, "a, b"), (1, 2, "a and 1 more"), (3, 9, "a, b and 7 more")] {
            assert_eq!(truncated_list(["a", "b"], limit, total), expected);
        }
    }
}
