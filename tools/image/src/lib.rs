//! Packs a program into an OCI image, with no container engine.
//!
//! The image holds the program, the shared libraries that it loads on this machine, and any [`Extras`].
//! The same files give the same bytes.

mod archive;
mod layer;
mod program;
mod reference;
mod source_tools;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::layer::Layer;
use crate::program::Program;
pub use crate::reference::Reference;

/// The image's user and group. They are numeric, because `runAsNonRoot` cannot verify a name.
const USER: &str = "65532:65532";
const BIN_DIR: &str = "/usr/local/bin";
const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// What goes into an image.
#[derive(Clone, Debug)]
pub struct ImageSpec {
    pub reference: Reference,
    /// A Linux executable: the entry point.
    pub program: PathBuf,
    /// The program's name in the image.
    pub command: String,
    /// Its arguments, unless a container gives its own.
    pub args: Vec<String>,
    /// The PEM certificates that the image trusts where no CA is configured.
    pub ca_bundle: Option<PathBuf>,
    pub extras: Extras,
}

/// Further files, each by its path in the image. The default has none.
#[derive(Clone, Debug, Default)]
pub struct Extras {
    /// Each with its path on this machine. Their libraries come along.
    programs: Vec<(PathBuf, PathBuf)>,
    texts: Vec<(PathBuf, String)>,
}

impl ImageSpec {
    /// Writes the image as a tarball and returns its digest. A failure leaves `output` as it was.
    pub fn write(&self, output: &Path) -> Result<String> {
        // The tarball is renamed into place, which would replace a device or a pipe.
        ensure!(output.is_file() || !output.exists(), "{} is not a file", output.display());
        let program = Program::read(&self.program)?;
        let entry_point = format!("{BIN_DIR}/{}", self.command);

        // Apart from the program, so that a node fetches these once for many versions.
        let mut base = Layer::default();
        let mut libraries = program.libraries.clone();
        for (path, origin) in &self.extras.programs {
            let extra = Program::read(origin)?;
            libraries.extend(extra.libraries);
            base.add(path, extra.bytes, 0o755);
        }
        for (path, text) in &self.extras.texts {
            base.add(path, text.clone().into_bytes(), 0o644);
        }
        for library in &libraries {
            base.add(library, read(library)?, 0o755);
        }
        if let Some(bundle) = &self.ca_bundle {
            base.add(CA_BUNDLE, read(bundle)?, 0o644);
        }
        let mut env = vec![format!("PATH={BIN_DIR}")];
        env.extend(program.library_path().map(|folders| format!("LD_LIBRARY_PATH={folders}")));
        let mut top = Layer::default();
        top.add(&entry_point, program.bytes, 0o755);

        let config = json!({
            "User": USER,
            "Env": env,
            "Entrypoint": [entry_point],
            "Cmd": self.args,
            "WorkingDir": "/",
            "Labels": {"org.opencontainers.image.version": self.reference.tag()},
        });
        let layers = [base.into_tar()?, top.into_tar()?];
        archive::write(output, &self.reference, program.architecture, &config, layers)
            .with_context(|| format!("cannot write {}", output.display()))
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

#[cfg(test)]
mod tests;
