//! Downloads programs from their makers' releases, and checks them against the published SHA-256 sums.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flate2::read::GzDecoder;
use indicatif::ProgressStyle;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use sha2::{Digest, Sha256};
use ureq::tls::{Certificate, TlsConfig};
use ureq::{Agent, Proxy};

use super::install::progress;
use super::package::{Package, Platform};

const KUBERNETES: &str = "1.34.3";
const ETCD: &str = "3.5.21";
const JAEGER: &str = "1.62.0";
const GRPCURL: &str = "1.9.3";
const HELM: &str = "3.19.0";
const KUSTOMIZE: &str = "5.8.1";
const PROMETHEUS: &str = "2.55.1";

/// Where releases are published, and how to reach them.
pub(super) struct Hosts {
    pub(super) kubernetes: String,
    pub(super) github: String,
    pub(super) helm: String,
    pub(super) trusted: Vec<CertificateDer<'static>>,
    pub(super) proxy: Option<Proxy>,
}

impl Hosts {
    pub(super) fn official() -> Self {
        Self {
            kubernetes: "https://dl.k8s.io".to_owned(),
            github: "https://github.com".to_owned(),
            helm: "https://get.helm.sh".to_owned(),
            trusted: rustls_native_certs::load_native_certs().certs,
            proxy: Proxy::try_from_env(),
        }
    }

    fn agent(&self) -> Agent {
        let roots = self.trusted.iter().map(|der| Certificate::from_der(der).to_owned());
        let tls = TlsConfig::builder().root_certs(roots.into()).unversioned_rustls_crypto_provider(crypto());
        Agent::config_builder()
            .https_only(true)
            .tls_config(tls.build())
            .proxy(self.proxy.clone())
            .timeout_connect(Some(Duration::from_secs(20)))
            .timeout_recv_response(Some(Duration::from_secs(60)))
            .timeout_recv_body(Some(Duration::from_secs(30 * 60)))
            .build()
            .into()
    }
}

#[allow(deprecated, reason = "ring is the one provider that this workspace builds")]
pub(super) fn crypto() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// One file of a release: the program itself, or a `.tar.gz` that holds it.
struct Asset {
    /// The URL of the folder with the file and its checksum.
    folder: String,
    file: String,
    checksums: String,
}

fn asset(package: Package, program: &str, platform: Platform, hosts: &Hosts) -> Option<Asset> {
    let (os, grpcurl_os) = match platform.os {
        "linux" => ("linux", "linux"),
        "macos" => ("darwin", "osx"),
        _ => return None,
    };
    let (arch, grpcurl_arch) = match platform.arch {
        "x86_64" => ("amd64", "x86_64"),
        "aarch64" => ("arm64", "arm64"),
        _ => return None,
    };
    let github = |repository, version| format!("{}/{repository}/releases/download/v{version}", hosts.github);
    Some(match package {
        // Kubernetes publishes its servers for Linux alone, and etcd is of no use without them.
        Package::KubernetesServer | Package::Etcd if os != "linux" => return None,
        Package::KubernetesServer | Package::Kubectl => Asset {
            folder: format!("{}/release/v{KUBERNETES}/bin/{os}/{arch}", hosts.kubernetes),
            file: program.to_owned(),
            checksums: format!("{program}.sha256"),
        },
        Package::Etcd => Asset {
            folder: github("etcd-io/etcd", ETCD),
            file: format!("etcd-v{ETCD}-{os}-{arch}.tar.gz"),
            checksums: "SHA256SUMS".to_owned(),
        },
        Package::Jaeger => Asset {
            folder: github("jaegertracing/jaeger", JAEGER),
            file: format!("jaeger-{JAEGER}-{os}-{arch}.tar.gz"),
            checksums: format!("jaeger-{JAEGER}.sha256sum.txt"),
        },
        Package::Grpcurl => Asset {
            folder: github("fullstorydev/grpcurl", GRPCURL),
            file: format!("grpcurl_{GRPCURL}_{grpcurl_os}_{grpcurl_arch}.tar.gz"),
            checksums: format!("grpcurl_{GRPCURL}_checksums.txt"),
        },
        Package::Helm => Asset {
            folder: hosts.helm.clone(),
            file: format!("helm-v{HELM}-{os}-{arch}.tar.gz"),
            checksums: format!("helm-v{HELM}-{os}-{arch}.tar.gz.sha256sum"),
        },
        Package::Kustomize => Asset {
            folder: format!(
                "{}/kubernetes-sigs/kustomize/releases/download/kustomize/v{KUSTOMIZE}",
                hosts.github
            ),
            file: format!("kustomize_v{KUSTOMIZE}_{os}_{arch}.tar.gz"),
            checksums: "checksums.txt".to_owned(),
        },
        Package::Prometheus | Package::Promtool => Asset {
            folder: github("prometheus/prometheus", PROMETHEUS),
            file: format!("prometheus-{PROMETHEUS}.{os}-{arch}.tar.gz"),
            checksums: "sha256sums.txt".to_owned(),
        },
        // Only the tests need these, and so conda-forge or Debian.
        Package::Cosign | Package::Mosquitto | Package::Registry | Package::Sshd => return None,
    })
}

/// Puts `package`'s programs in `prefix/bin`. Nothing is unpacked before its checksum has matched.
pub(super) fn install(package: Package, platform: Platform, hosts: &Hosts, prefix: &Path) -> Result<()> {
    let agent = hosts.agent();
    let bin = prefix.join("bin");
    fs::create_dir_all(&bin)?;
    for program in package.programs() {
        let asset = asset(package, program, platform, hosts)
            .with_context(|| format!("there is no release for {} on {}", platform.os, platform.arch))?;
        let mut download = tempfile::tempfile_in(prefix)?;
        fetch_verified(&agent, &asset, &mut download)?;

        let mut target = File::create(bin.join(program))?;
        if asset.file.ends_with(".tar.gz") {
            extract(download, program, &mut target)
                .with_context(|| format!("cannot unpack {}", asset.file))?;
        } else {
            io::copy(&mut download, &mut target)?;
        }
        target.set_permissions(PermissionsExt::from_mode(0o755))?;
        target.sync_all()?;
    }
    Ok(())
}

/// Fills `target` with the asset and rewinds it.
fn fetch_verified(agent: &Agent, asset: &Asset, target: &mut File) -> Result<()> {
    let bar = progress(format!("Downloading {}", asset.file));
    let url = format!("{}/{}", asset.folder, asset.checksums);
    let listing = agent.get(&url).call().and_then(|mut response| response.body_mut().read_to_string());
    let listing = listing.with_context(|| format!("cannot download {url}"))?;
    let expected = published_checksum(&listing, &asset.file)
        .with_context(|| format!("{url} has no checksum for {}", asset.file))?;

    let url = format!("{}/{}", asset.folder, asset.file);
    let body = agent.get(&url).call().with_context(|| format!("cannot download {url}"))?.into_body();
    if let Some(length) = body.content_length() {
        bar.set_length(length);
        bar.set_style(ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?);
    }
    io::copy(&mut bar.wrap_read(body.into_reader()), target)
        .with_context(|| format!("cannot download {url}"))?;

    let mut digest = Sha256::new();
    target.rewind()?;
    io::copy(target, &mut digest)?;
    let actual = hex::encode(digest.finalize());
    ensure!(
        actual.eq_ignore_ascii_case(expected),
        "{url} has the checksum {actual}, not the published {expected}"
    );
    Ok(target.rewind()?)
}

/// Reads the output of `sha256sum`, or a lone digest.
pub(super) fn published_checksum<'a>(listing: &'a str, file: &str) -> Option<&'a str> {
    listing.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let digest = words.next().filter(|word| word.len() == 64)?;
        words.next().is_none_or(|name| name.trim_start_matches('*') == file).then_some(digest)
    })
}

/// Copies out the one file named `program`. No path in the archive decides where anything is written.
fn extract(archive: impl Read, program: &str, target: &mut File) -> Result<()> {
    for entry in tar::Archive::new(GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() && entry.path()?.ends_with(program) {
            io::copy(&mut entry, target)?;
            return Ok(());
        }
    }
    bail!("the archive has no file named {program}")
}
