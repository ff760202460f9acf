//! The file of saved contexts.

mod kubeconfig;

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use self::kubeconfig::KubeconfigSource;

/// Raise this when a field is added, so that an older client refuses the file and does not drop the field.
const FORMAT_VERSION: u64 = 1;

/// The content of `contexts.json`.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Contexts {
    version: u64,
    pub current: Option<String>,
    pub contexts: BTreeMap<String, HubContext>,
}

/// How to reach one hub's gateway.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct HubContext {
    pub server: String,
    /// In PEM. Without it, the system's CAs are trusted.
    pub ca: Option<String>,
    pub credential: Option<Credential>,
    /// The namespace for commands and files that name none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

/// Where a context's bearer token comes from.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Credential {
    Token(String),
    Kubeconfig(KubeconfigSource),
}

impl HubContext {
    pub(crate) async fn token(&self) -> Result<String> {
        match &self.credential {
            Some(Credential::Token(token)) => Ok(token.clone()),
            Some(Credential::Kubeconfig(source)) => source.token().await,
            None => bail!(
                "unauthenticated: set WINDROSE_TOKEN to a Kubernetes token for the hub, or run `windrose login` \
                 and unset WINDROSE_SERVER"
            ),
        }
    }
}

impl Contexts {
    pub(crate) fn load() -> Result<Self> {
        path().map_or_else(|| Ok(Self::default()), |path| Self::read(&path))
    }

    /// Changes the file as a whole or not at all, and leaves it readable by its owner alone.
    pub(crate) fn edit(change: impl FnOnce(&mut Self) -> Result<()>) -> Result<PathBuf> {
        let path = path().context("there is no home folder; set WINDROSE_CONFIG to a file for contexts")?;
        Self::edit_at(&path, change).map(|()| path)
    }

    pub(crate) fn current(&self) -> Option<&HubContext> {
        self.contexts.get(self.current.as_ref()?)
    }

    pub(crate) fn get(&self, name: &str) -> Result<&HubContext> {
        let missing = || format!("there is no context {name}; `windrose context list` shows the saved ones");
        self.contexts.get(name).with_context(missing)
    }

    fn read(path: &Path) -> Result<Self> {
        let contexts = match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            outcome => outcome.map_err(Into::into).and_then(|bytes| Self::parse(&bytes)),
        };
        contexts.with_context(|| format!("cannot read the contexts in {}", path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let text = windrose_document::decode(bytes)?;
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let version =
            serde_json::from_str::<Value>(&text)?["version"].as_u64().context("it has no version")?;
        ensure!(version <= FORMAT_VERSION, "its format is version {version}; upgrade windrose to read it");
        Ok(serde_json::from_str(&text)?)
    }

    fn edit_at(path: &Path, change: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        // Write to the target of a symlink, such as one into a folder of dotfiles, so that the link is not replaced.
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let cannot_write = || format!("cannot write {}", path.display());
        let folder = path.parent().with_context(cannot_write)?;
        let lock =
            DirBuilder::new().recursive(true).mode(0o700).create(folder).and_then(|()| File::open(folder));
        let lock = lock.with_context(cannot_write)?;
        // Two logins at once must not lose each other's context. Not every file system can lock a folder.
        let _ = lock.lock();

        let mut contexts = Self { version: FORMAT_VERSION, ..Self::read(&path)? };
        change(&mut contexts)?;
        let write = || {
            // `NamedTempFile` creates the file with mode 0600.
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            writeln!(file, "{}", serde_json::to_string_pretty(&contexts)?)?;
            file.as_file().sync_all()?;
            anyhow::Ok(file.persist(&path).map(drop)?)
        };
        write().with_context(cannot_write)
    }
}

fn path() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let folder = variable("XDG_CONFIG_HOME").or_else(|| Some(variable("HOME")?.join(".config")));
    variable("WINDROSE_CONFIG").or_else(|| Some(folder?.join("windrose/contexts.json")))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    /// Every later release must read this.
    const VERSION_1: &str = r#"{"version": 1, "current": "prod", "contexts": {
        "lab": {"server": "lab:443", "ca": null, "credential": {"token": "secret"}},
        "prod": {"server": "hub:443", "ca": "PEM", "namespace": "shop", "credential": {"kubeconfig": {
            "file": "/kube/config", "context": "admin", "apiServer": "https://hub:6443/",
            "serviceAccount": {"namespace": "default", "name": "deployer"}}}}}}"#;

    #[test]
    fn an_edit_keeps_everything_and_makes_the_file_private() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("contexts.json");
        std::fs::write(&path, format!("\u{feff}{VERSION_1}")).unwrap();
        Contexts::edit_at(&path, |_| Ok(())).unwrap();
        let saved: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        assert_eq!(saved, serde_json::from_str::<Value>(VERSION_1).unwrap());
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn a_file_that_is_not_understood_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("contexts.json");
        for (content, expected) in [(r#"{"version": 2, "new": 1}"#, "upgrade windrose"), ("{", "line 1")] {
            std::fs::write(&path, content).unwrap();
            let error = Contexts::edit_at(&path, |_| Ok(())).unwrap_err();
            assert!(format!("{error:#}").contains(expected), "{error:#}");
            assert_eq!(std::fs::read_to_string(&path).unwrap(), content);
        }
    }
}
