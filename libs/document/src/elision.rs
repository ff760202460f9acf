//! A `...` line that stands for lines left out, as in examples. To YAML it ends the document.

/// `text` with blanks for the indented rest of each such document, which `kubectl` never looks at, and the
/// lines of their `...`. A further document stays: one that follows at once, or begins with `apiVersion`.
pub fn without_elided(text: &str) -> (String, Vec<usize>) {
    let mut kept = String::with_capacity(text.len());
    let mut cuts = Vec::new();
    let mut end = None;
    let mut is_cutting = false;
    for (line, number) in text.split_inclusive('\n').zip(1..) {
        match line.trim() {
            _ if line.starts_with("---") || line.starts_with("apiVersion:") => {
                end = None;
                is_cutting = false;
            }
            _ if is_cutting => {}
            _ if line.trim_end() == "..." => end = Some(number),
            content if content.is_empty() || content.starts_with('#') => {}
            _ => {
                let cut = end.take().filter(|_| line.starts_with(' '));
                is_cutting = cut.is_some();
                cuts.extend(cut);
            }
        }
        kept.push_str(if is_cutting { "\n" } else { line });
    }
    (kept, cuts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_rest_of_a_document_is_cut_and_lines_keep_their_numbers() {
        let cut = without_elided("a:\n...\n  b: 1\nc: 2\n---\nd: 3\n");
        assert_eq!(cut, ("a:\n...\n\n\n---\nd: 3\n".to_owned(), vec![2]));
        assert_eq!(without_elided("a:\n...\n  b: 1\napiVersion: v1\n").0, "a:\n...\n\napiVersion: v1\n");
        for whole in ["a: 1\n...\n # next\nb:\n  c: 2\n", "a: |\n  ...\n  b\n", "a: 1\n...\n---\n  b: 2"] {
            assert_eq!(without_elided(whole), (whole.to_owned(), Vec::new()));
        }
    }
}
