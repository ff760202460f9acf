//! Reads the files that `-f` names.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use windrose_document::{Document, MAX_BYTES};

use crate::kind::Kind;
use crate::output;

/// Files that mark a folder as a chart or a kustomization, each with the command that renders it to manifests.
const RENDERERS: [(&str, &str); 4] = [
    ("Chart.yaml", "helm template NAME"),
    ("kustomization.yaml", "kubectl kustomize"),
    ("kustomization.yml", "kubectl kustomize"),
    ("Kustomization", "kubectl kustomize"),
];

/// One resource of a file.
#[derive(Debug)]
pub(crate) struct FileResource {
    pub kind: Kind,
    /// From the file, or else from `--namespace`, or else the default for its kind. Empty for a cluster-scoped kind.
    pub namespace: String,
    pub name: String,
    pub value: Value,
    /// Like `app.yaml:12`.
    pub origin: String,
    source: Arc<SourceFile>,
    /// The position among the resources of its file.
    index: usize,
}

impl fmt::Display for FileResource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kind.describe(&self.namespace, &self.name))
    }
}

impl FileResource {
    pub(crate) fn may_be_truncated(&self) -> bool {
        self.source.is_truncated
    }

    /// The file and line of a field: `app.yaml:15` for `spec.predicates[0]`, say.
    pub(crate) fn origin_of(&self, field: &str) -> String {
        match windrose_document::locate(&self.source.text, self.index, field) {
            Some(line) => format!("{}:{line}", self.source.name),
            None => self.origin.clone(),
        }
    }
}

/// A file's name for messages, and its content.
#[derive(Debug)]
pub(crate) struct SourceFile {
    pub name: String,
    pub text: String,
    /// A `...` line has ended a resource early, and the rest of that resource was dropped.
    is_truncated: bool,
}

type ParsedFile = (SourceFile, Vec<Document>);

impl SourceFile {
    fn new(name: String, bytes: &[u8]) -> Result<Self> {
        let text = windrose_document::decode(bytes).map_err(|error| anyhow!(error.in_file(&name)))?;
        Ok(Self { name, text: text.into_owned(), is_truncated: false })
    }

    /// `-` is standard input.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let bytes = read_bytes(path).with_context(|| format!("cannot read {}", display_name(path)))?;
        Self::new(display_name(path), &bytes)
    }

    pub(crate) fn parse_strict(self) -> Result<ParsedFile> {
        let documents = windrose_document::parse(&self.text);
        let documents = documents.map_err(|error| anyhow!(error.in_file(&self.name)))?;
        Ok((self, documents))
    }

    /// Like [`Self::parse_strict`], for a caller that sends the text on. The resources' values are dropped.
    pub(crate) fn check_strict(self) -> Result<ParsedFile> {
        let documents = windrose_document::parse_as(&self.text, |document| Document {
            value: Value::Null,
            export: None,
            ..document
        });
        let documents = documents.map_err(|error| anyhow!(error.in_file(&self.name)))?;
        Ok((self, documents))
    }

    /// Accepts a resource that `...` cuts short, as kubectl does, but prints a warning.
    fn parse_allowing_truncation(self) -> Result<ParsedFile> {
        let (text, cuts) = windrose_document::without_elided(&self.text);
        if cuts.is_empty() || windrose_document::parse(&self.text).is_ok() {
            return self.parse_strict();
        }
        for line in cuts {
            let name = &self.name;
            output::note(format!(
                "warning: {name}:{line}: `...` ends the resource, and the rest of it is ignored"
            ));
        }
        Self { text, is_truncated: true, ..self }.parse_strict()
    }
}

/// The namespaces to use for resources that name none.
#[derive(Debug, Default)]
pub(crate) struct NamespaceDefaults {
    /// From `--namespace`. No file may contradict it.
    pub from_flag: Option<String>,
    /// From the saved context.
    pub from_context: Option<String>,
}

impl NamespaceDefaults {
    pub(crate) fn of(&self, kind: Kind) -> &str {
        let from_context = self.from_context.as_deref().unwrap_or("default");
        self.from_flag.as_deref().unwrap_or(if kind.belongs_to_cluster() { "" } else { from_context })
    }
}

/// Every resource in the files, in the order in which to apply them. Fails if any is invalid.
pub(crate) fn read(
    paths: &[PathBuf],
    is_recursive: bool,
    namespaces: &NamespaceDefaults,
) -> Result<Vec<FileResource>> {
    let mut resources = Vec::new();
    for (source, documents) in load(paths, is_recursive, SourceFile::parse_allowing_truncation)? {
        resources.extend(identify_all(source, documents, namespaces)?);
    }
    let mut seen = HashMap::new();
    for resource in &resources {
        if let Some(first) = seen.insert(resource.to_string(), &resource.origin) {
            bail!("{}: {resource} is given at {first} too", resource.origin);
        }
    }
    resources.sort_by_key(|resource| resource.kind);
    Ok(resources)
}

/// Every resource in the files, of any kind, each with its origin.
pub(crate) fn read_any(paths: &[PathBuf]) -> Result<Vec<(String, Value)>> {
    let resources =
        load(paths, false, SourceFile::parse_strict)?.into_iter().flat_map(|(source, documents)| {
            documents
                .into_iter()
                .map(move |document| (format!("{}:{}", source.name, document.line), document.value))
        });
    Ok(resources.collect())
}

#[cfg(any(test, feature = "sandbox"))]
pub(crate) fn parse(file: &str, bytes: &[u8], namespace: Option<&str>) -> Result<Vec<FileResource>> {
    let (source, documents) = SourceFile::new(file.to_owned(), bytes)?.parse_strict()?;
    identify_all(
        source,
        documents,
        &NamespaceDefaults { from_flag: namespace.map(String::from), from_context: None },
    )
}

/// Each file with its documents. Every path must yield a resource: an empty pipe means that the tool before it failed.
pub(crate) fn load(
    paths: &[PathBuf],
    is_recursive: bool,
    read: fn(SourceFile) -> Result<ParsedFile>,
) -> Result<Vec<ParsedFile>> {
    let mut files = Vec::new();
    let mut size = 0;
    for path in paths {
        let mut count = 0;
        for file in if path != Path::new("-") && path.is_dir() {
            list(path, is_recursive)?
        } else {
            vec![path.clone()]
        } {
            let source = SourceFile::read(&file)?;
            size += source.text.len();
            ensure!(
                size <= MAX_BYTES,
                "the files come to more than {} MiB; give fewer at a time",
                MAX_BYTES >> 20
            );
            let (source, documents) = read(source)?;
            count += documents.len();
            files.push((source, documents));
        }
        ensure!(count > 0, "{} holds no resource", display_name(path));
    }
    Ok(files)
}

/// What messages call the file at `path`.
pub(crate) fn display_name(path: &Path) -> String {
    if path == "-" { "standard input".to_owned() } else { path.display().to_string() }
}

/// The YAML and JSON files of a folder, sorted by name. Hidden entries and symlinks to folders are left out.
fn list(folder: &Path, is_recursive: bool) -> Result<Vec<PathBuf>> {
    let shown = folder.display();
    for (marker, renderer) in RENDERERS {
        ensure!(
            !folder.join(marker).exists(),
            "{shown} has a {marker}; pipe `{renderer} {shown}` into this command, with -f -"
        );
    }
    let entries = std::fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let mut paths: Vec<_> = (entries.with_context(|| format!("cannot read {shown}"))?.into_iter())
        .filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    let mut files = Vec::new();
    for path in paths {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        if !path.is_dir() {
            files.extend(["yaml", "yml", "json"].contains(&extension.as_str()).then_some(path));
        } else if is_recursive && !path.is_symlink() {
            files.extend(list(&path, true)?);
        } else {
            output::note(format!("The folder {} is not read.", path.display()));
        }
    }
    Ok(files)
}

/// Stops just past the size limit, which is enough for the caller to refuse the file.
fn read_bytes(path: &Path) -> std::io::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn identify_all(
    source: SourceFile,
    documents: Vec<Document>,
    namespaces: &NamespaceDefaults,
) -> Result<Vec<FileResource>> {
    let source = Arc::new(source);
    let resources = documents.into_iter().enumerate().map(|(index, Document { value, line, .. })| {
        let origin = format!("{}:{line}", source.name);
        let (kind, namespace) = identify(&value, namespaces).with_context(|| origin.clone())?;
        let name = value["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        Ok(FileResource { kind, namespace, name, value, origin, source: source.clone(), index })
    });
    resources.collect()
}

/// The resource's kind and namespace.
fn identify(value: &Value, namespaces: &NamespaceDefaults) -> Result<(Kind, String)> {
    let text = |pointer| value.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let kind = Kind::of_document(text("/kind")).with_context(|| match text("/kind") {
        kind @ ("Klusterlet" | "ClusterClaim") => {
            format!("a {kind} belongs on a managed cluster; apply it there with kubectl")
        }
        kind => format!(
            "the kind {kind} is not one of Windrose's. To run it on clusters, use `windrose deploy`; to put it \
             on the hub, use kubectl"
        ),
    })?;
    if !kind.has_namespace() {
        return Ok((kind, String::new()));
    }
    let stated = &value["metadata"]["namespace"];
    ensure!(
        stated.is_null() || stated.is_string(),
        "metadata.namespace must be a string; put {stated} in quotes"
    );
    let namespace = match (text("/metadata/namespace"), namespaces.from_flag.as_deref()) {
        ("", _) => namespaces.of(kind),
        (stated, Some(from_flag)) if stated != from_flag => {
            bail!("metadata.namespace is {stated}, but --namespace is {from_flag}")
        }
        (stated, _) => stated,
    };
    ensure!(!namespace.is_empty(), "name the {kind}'s cluster, in metadata.namespace or with --namespace");
    Ok((kind, namespace.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(kind: &str, metadata: &str, from_flag: Option<&str>) -> String {
        let text = format!("# a comment\napiVersion: v1\nkind: {kind}\nmetadata: {{name: a, {metadata}}}");
        parse("app.yaml", text.as_bytes(), from_flag)
            .map_or_else(|error| format!("{error:#}"), |all| all[0].to_string())
    }

    #[test]
    fn a_resource_never_lands_in_a_namespace_that_nobody_meant() {
        for (kind, metadata, from_flag, expected) in [
            ("Placement", "", None, "placement default/a"),
            ("Placement", "", Some("shop"), "placement shop/a"),
            ("ManifestWorkReplicaSet", "namespace: shop", None, "rollout shop/a"),
            ("Placement", "namespace: shop", Some("other"), "app.yaml:2: metadata.namespace is shop, but"),
            ("Placement", "namespace: 2024", None, "app.yaml:2: metadata.namespace must be a string"),
            ("ManifestWork", "", None, "app.yaml:2: name the work's cluster"),
            ("Deployment", "", None, "app.yaml:2: the kind Deployment is not"),
        ] {
            let outcome = outcome(kind, metadata, from_flag);
            assert!(outcome.starts_with(expected), "{outcome}");
        }
    }

    #[test]
    fn a_folder_is_read_as_kubectl_reads_it() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("inner")).unwrap();
        let placement = |name| format!("{{apiVersion: v1, kind: Placement, metadata: {{name: {name}}}}}");
        for (file, content) in [
            ("b.YML", placement("b")),
            ("a.json", placement("a")),
            ("empty.yaml", "# nothing yet".to_owned()),
            ("README.md", "text".to_owned()),
            ("._a.yaml", "\0".to_owned()),
            ("inner/c.yaml", placement("c")),
        ] {
            std::fs::write(folder.path().join(file), content).unwrap();
        }
        let names = |is_recursive| match read(
            &[folder.path().to_owned()],
            is_recursive,
            &NamespaceDefaults::default(),
        ) {
            Ok(resources) => resources.into_iter().map(|resource| resource.name).collect(),
            Err(error) => error.to_string(),
        };
        assert_eq!((names(false), names(true)), ("ab".to_owned(), "abc".to_owned()));
        std::fs::write(folder.path().join("kustomization.yaml"), "").unwrap();
        assert!(names(false).contains("pipe `kubectl kustomize "));
    }
}
