//! Reads Kubernetes resources from YAML and JSON files, as `kubectl` does.
//!
//! [`decode`] turns a file's bytes into text, and [`parse`] turns text into resources. Both syntaxes are
//! read into one tree that remembers lines, and the resources are picked from that. [`to_yaml`] goes the
//! other way. `docs/files.md` is the user's view.

mod elision;
mod encoding;
mod error;
mod hint;
mod json;
mod limits;
mod resource;
mod scalar;
#[cfg(test)]
mod tests;
mod tree;
mod write;
mod yaml;

pub use elision::without_elided;
pub use encoding::decode;
pub use error::{Error, Problem, Result};
pub use limits::MAX_BYTES;
pub use write::{acts_on_terminal, to_yaml};

/// One resource of a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Document {
    /// An object whose `apiVersion`, `kind` and `metadata.name` are non-empty strings.
    pub value: serde_json::Value,
    /// Where the object starts, counted from 1. An item of a list has its own line.
    pub line: usize,
    /// Set if a server has stored the object, as its `uid` or `resourceVersion` shows.
    pub export: Option<Export>,
}

/// What an export says of the fields that its author declared. It may say nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Export {
    /// The object as `kubectl apply` last sent it, or null.
    pub last_applied: serde_json::Value,
    /// The entries of `metadata.managedFields`.
    pub managed_fields: Vec<serde_json::Value>,
}

/// Reads every resource in `text`, in order, or none if anything is wrong with it.
///
/// Empty documents are skipped, lists are replaced by their items, and the fields that only a server sets
/// are dropped.
pub fn parse(text: &str) -> Result<Vec<Document>> {
    parse_as(text, |document| document)
}

/// Like [`parse`], but converts each resource as soon as it is read. A large file then takes the memory of the results,
/// and not that of all its values.
pub fn parse_as<T>(text: &str, convert: impl Fn(Document) -> T) -> Result<Vec<T>> {
    limits::check_size(text.len())?;
    let text = encoding::without_byte_order_marks(text);
    documents(&text, |(document, _)| convert(document)).map_err(|error| hint::explain(error, &text))
}

/// Reads every document in `text`, where they need not be resources, as in a chart's values. Empty ones are skipped.
pub fn parse_plain(text: &str) -> Result<Vec<serde_json::Value>> {
    limits::check_size(text.len())?;
    let text = encoding::without_byte_order_marks(text);
    let documents = read(&text, tree::Node::to_value).map_err(|error| hint::explain(error, &text))?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

/// The line of a field, such as `spec.ports[0].name`, in the resource that [`parse`] returns at `index`.
/// For a field that is missing, it is the line of what should hold it.
///
/// This reads `text` again, so that only an error pays for knowing the line of every field.
pub fn locate(text: &str, index: usize, field: &str) -> Option<usize> {
    let lines = documents(&encoding::without_byte_order_marks(text), |(_, node)| node.line_of(field)).ok()?;
    lines.get(index).copied()
}

/// A fault in the syntax comes before any in a resource, wherever it is.
fn documents<T>(text: &str, convert: impl Fn((Document, tree::Node)) -> T) -> Result<Vec<T>> {
    let resources = |root: &tree::Node| {
        let mut documents = Vec::new();
        resource::collect(root, &mut documents)?;
        Ok(documents.into_iter().map(&convert).collect::<Vec<_>>())
    };
    let by_root: Result<Vec<_>> = read(text, resources)?.into_iter().collect();
    Ok(by_root?.into_iter().flatten().collect())
}

/// Text that opens with a brace is JSON, unless it turns out to be YAML in flow style.
fn read<T>(text: &str, convert: impl Fn(&tree::Node) -> T) -> Result<Vec<T>> {
    let Some(inside) = text.trim_start().strip_prefix('{') else { return yaml::read(text, convert) };
    let as_json = match json::read(text, &convert) {
        Err(error @ Error { problem: Problem::Syntax(_), .. }) => error,
        outcome => return outcome,
    };
    // When neither syntax fits, report the one that the author meant.
    let looks_like_json = inside.trim_start().starts_with('"') && !text.contains("\n---");
    yaml::read(text, convert).map_err(|as_yaml| match as_yaml.problem {
        Problem::Syntax(_) if looks_like_json => as_json,
        _ if as_json.line > as_yaml.line => as_json,
        _ => as_yaml,
    })
}
