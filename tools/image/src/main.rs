//! The command that builds Windrose's image.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use windrose_image::{Extras, ImageSpec, Reference};

/// The image that the manifests in `k8s/` ask for.
const DEFAULT_TAG: &str = concat!("localhost/windrose:", env!("CARGO_PKG_VERSION"));
const DEFAULT_SOURCE_TAG: &str = concat!("localhost/windrose-source:", env!("CARGO_PKG_VERSION"));
/// Where Debian and Alpine, and then Fedora, keep their CA bundle.
const SYSTEM_BUNDLES: [&str; 2] = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];

/// Packs a windrose binary, and the libraries that it loads, into an OCI tarball.
#[derive(Debug, Parser)]
#[command(version)]
struct Options {
    /// The windrose binary, built for Linux
    binary: PathBuf,
    /// The image's name
    #[arg(long, value_name = "NAME:TAG", default_value = DEFAULT_TAG, default_value_if("source", "true", DEFAULT_SOURCE_TAG))]
    tag: Reference,
    /// Build the source service's image, with the git, ssh, ssh-keygen, gpg, helm and kustomize on the PATH
    #[arg(long)]
    source: bool,
    /// The tarball to write
    #[arg(long, short, value_name = "FILE", default_value = "windrose.tar")]
    output: PathBuf,
    /// The PEM certificates that the image trusts by default. Without it: this machine's
    #[arg(long, value_name = "FILE")]
    ca_bundle: Option<PathBuf>,
}

fn main() -> ExitCode {
    match build(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn build(Options { binary, tag, source, output, ca_bundle }: Options) -> anyhow::Result<()> {
    let system = || SYSTEM_BUNDLES.into_iter().map(Path::new).find(|path| path.is_file()).map(Path::to_owned);
    let folders: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    let image = ImageSpec {
        reference: tag,
        program: binary,
        command: "windrose".to_owned(),
        args: Vec::new(),
        ca_bundle: ca_bundle.or_else(system),
        extras: if source { Extras::for_source_service(&folders)? } else { Extras::default() },
    };
    let digest = image.write(&output)?;
    println!("{} holds {}@{digest}", output.display(), image.reference);
    Ok(())
}
