//! Files of CA certificates that flags name.

use std::path::Path;

use anyhow::{Context, Result};

/// The file's certificates, as PEM with nothing around it.
pub(crate) fn read(flag: &str, path: &Path) -> Result<String> {
    let read = || windrose_certs::ca_bundle(&windrose_document::decode(&std::fs::read(path)?)?);
    read().with_context(|| format!("{flag} {}", path.display()))
}
