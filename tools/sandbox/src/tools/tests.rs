//! Installing, against a release server and a conda that the tests set up themselves.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use flate2::Compression;
use flate2::write::GzEncoder;
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::*;
use crate::ServingCertificate;

const ETCD_FOLDER: &str = "/etcd-io/etcd/releases/download/v3.5.21";
const ETCD_ARCHIVE: &str = "etcd-v3.5.21-linux-amd64.tar.gz";

/// An empty cache, and an HTTPS server that redirects every request once, as the real hosts do.
struct Fixture {
    installer: Installer,
    files: Arc<Mutex<HashMap<String, Vec<u8>>>>,
    served: Arc<Mutex<Vec<String>>>,
    dir: TempDir,
}

impl Fixture {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let tls = ServingCertificate::issue(dir.path(), "releases").unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let trusted = vec![CertificateDer::from_pem_file(&tls.ca_file).unwrap()];
        let installer = Installer {
            cache: dir.path().join("cache"),
            conda: None,
            hosts: Hosts { kubernetes: url.clone(), github: url.clone(), helm: url, trusted, proxy: None },
            platform: Platform { os: "linux", arch: "x86_64" },
        };
        let fixture = Self { installer, files: Arc::default(), served: Arc::default(), dir };
        fixture.serve(listener, &tls);
        fixture
    }

    fn serve(&self, listener: TcpListener, tls: &ServingCertificate) {
        let chain = vec![CertificateDer::from_pem_file(&tls.cert_file).unwrap()];
        let key = PrivateKeyDer::from_pem_file(&tls.key_file).unwrap();
        let config =
            ServerConfig::builder_with_provider(release::crypto()).with_safe_default_protocol_versions();
        let config = Arc::new(config.unwrap().with_no_client_auth().with_single_cert(chain, key).unwrap());
        let files = self.files.clone();
        let served = self.served.clone();
        thread::spawn(move || {
            for socket in listener.incoming() {
                let mut stream =
                    StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket.unwrap());
                let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { continue };
                let (status, body) = match path.strip_prefix("/storage") {
                    None => (format!("302 Found\r\nLocation: /storage{path}"), Vec::new()),
                    Some(path) => {
                        served.lock().push(path.to_owned());
                        let body = files.lock().get(path).cloned();
                        (
                            body.as_ref().map_or("404 Not Found", |_| "200 OK").to_owned(),
                            body.unwrap_or_default(),
                        )
                    }
                };
                let head = format!(
                    "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                    body.len()
                );
                let _ = stream.write_all(&[head.into_bytes(), body].concat());
            }
        });
    }

    fn publish(&self, path: String, content: impl Into<Vec<u8>>) {
        self.files.lock().insert(path, content.into());
    }

    fn publish_etcd(&self, version: &str) {
        let archive = archive(&[("etcd-v3/etcdctl", "other"), ("etcd-v3/etcd", &program(version))]);
        let sums = format!("{}  etcd-arm64.tar.gz\n{}  {ETCD_ARCHIVE}\n", sha256(b""), sha256(&archive));
        self.publish(format!("{ETCD_FOLDER}/{ETCD_ARCHIVE}"), archive);
        self.publish(format!("{ETCD_FOLDER}/SHA256SUMS"), sums);
    }

    fn with_conda(mut self, script: &str) -> Self {
        let conda = self.dir.path().join("conda");
        write_program(&conda, &format!("#!/bin/sh\n{script}"));
        self.installer.conda = Some(conda);
        self
    }

    fn failure(&self, package: Package) -> String {
        let message = self.installer.ensure_installed(package).unwrap_err().to_string();
        assert_eq!(self.cached(), ["lock"]);
        message
    }

    fn cached(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.installer.cache).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

fn program(version: &str) -> String {
    format!("#!/bin/sh\necho Version: v{version}\n")
}

fn write_program(path: &Path, text: &str) {
    fs::write(path, text).unwrap();
    fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
}

fn sha256(content: &[u8]) -> String {
    hex::encode(Sha256::digest(content))
}

fn archive(files: &[(&str, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, path, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap().finish().unwrap()
}

#[test]
fn concurrent_callers_download_a_release_once() {
    let fixture = Fixture::new();
    fixture.publish_etcd("3.5.21");
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let bin = fixture.installer.ensure_installed(Package::Etcd).unwrap();
                assert_eq!(fs::read_to_string(bin.join("etcd")).unwrap(), program("3.5.21"));
            });
        }
    });
    assert_eq!(fixture.served.lock().len(), 2, "one checksum file and one archive");
    assert_eq!(fixture.cached(), ["etcd-3", "lock"]);
}

#[test]
fn plain_programs_are_checked_against_their_lone_digests() {
    let fixture = Fixture::new();
    for name in Package::KubernetesServer.programs() {
        let path = format!("/release/v1.34.3/bin/linux/amd64/{name}");
        fixture.publish(format!("{path}.sha256"), sha256(program("1.34.3").as_bytes()));
        fixture.publish(path, program("1.34.3"));
    }
    let bin = fixture.installer.ensure_installed(Package::KubernetesServer).unwrap();
    assert!(bin.join("kube-apiserver").is_file() && bin.join("kube-controller-manager").is_file());
}

#[test]
fn a_download_that_does_not_match_its_checksum_is_not_installed() {
    let fixture = Fixture::new();
    fixture.publish_etcd("3.5.21");
    fixture.publish(format!("{ETCD_FOLDER}/{ETCD_ARCHIVE}"), archive(&[("etcd", &program("3.5.22"))]));
    assert!(fixture.failure(Package::Etcd).contains("not the published"));
}

#[test]
fn a_download_without_a_checksum_is_not_installed() {
    let fixture = Fixture::new();
    fixture.publish_etcd("3.5.21");
    fixture.publish(format!("{ETCD_FOLDER}/SHA256SUMS"), "<html>Sign in</html>");
    assert!(fixture.failure(Package::Etcd).contains("has no checksum for etcd-v3.5.21"));
}

#[test]
fn a_server_that_is_not_trusted_is_not_asked() {
    let mut fixture = Fixture::new();
    fixture.publish_etcd("3.5.21");
    fixture.installer.hosts.trusted.clear();
    assert!(fixture.failure(Package::Etcd).contains("certificate"));
    assert!(fixture.served.lock().is_empty());
}

#[test]
fn a_damaged_cache_and_an_interrupted_install_are_replaced() {
    let fixture = Fixture::new();
    fixture.publish_etcd("3.5.21");
    for leftover in ["etcd-3/bin", "partial/release/bin"] {
        let folder = fixture.installer.cache.join(leftover);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("etcd"), "half").unwrap();
    }
    check(Package::Etcd, &fixture.installer.ensure_installed(Package::Etcd).unwrap()).unwrap();
    assert_eq!(fixture.cached(), ["etcd-3", "lock"]);
}

#[test]
fn conda_comes_first_and_uses_only_one_channel() {
    let script = r#"mkdir -p "$8/bin"; echo "$@" > "$8/args"
printf '#!/bin/sh\necho 3.4.16' > "$8/bin/etcd"; chmod +x "$8/bin/etcd""#;
    let fixture = Fixture::new().with_conda(script);
    let bin = fixture.installer.ensure_installed(Package::Etcd).unwrap();
    let args = fs::read_to_string(bin.with_file_name("args")).unwrap();
    assert!(args.contains(" --override-channels -c conda-forge ") && args.ends_with(" etcd=3\n"), "{args}");
    assert!(fixture.served.lock().is_empty());
}

#[test]
fn a_failing_conda_falls_back_to_the_release() {
    let fixture = Fixture::new().with_conda("exit 1");
    fixture.publish_etcd("3.5.21");
    fixture.installer.ensure_installed(Package::Etcd).unwrap();
    assert_eq!(fixture.served.lock().len(), 2);
}

#[test]
fn where_no_source_has_a_program_the_message_says_what_to_install() {
    let mut fixture = Fixture::new().with_conda("echo nothing provides it >&2; exit 1");
    fixture.installer.platform = Platform { os: "macos", arch: "aarch64" };
    let message = fixture.failure(Package::KubernetesServer);
    for part in [
        "needs kube-apiserver and kube-controller-manager 1.33 to 1.35",
        "KUBEBUILDER_ASSETS",
        "nothing provides it",
        "no release for macos on aarch64",
    ] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn a_folder_is_unsuitable_if_a_program_is_missing_or_too_old() {
    let dir = tempfile::tempdir().unwrap();
    let result = || check(Package::KubernetesServer, dir.path()).map_err(|error| error.to_string());
    write_program(&dir.path().join("kube-apiserver"), &program("1.34.0"));
    assert_eq!(result(), Err("cannot run kube-controller-manager".to_owned()));
    write_program(&dir.path().join("kube-controller-manager"), &program("1.29.5"));
    assert_eq!(result(), Err("kube-controller-manager is version 1.29".to_owned()));
    write_program(&dir.path().join("kube-controller-manager"), &program("1.34.0"));
    assert_eq!(result(), Ok(()));
}

#[test]
fn versions_are_read_from_what_the_programs_print() {
    for (text, version) in [
        ("Kubernetes v1.34.3", Some(Version(1, 34))),
        ("Client Version: v1.35.0-rc.1\nKustomize Version: v5.7.1", Some(Version(1, 35))),
        ("etcd Version: 3.4.16\nGo Version: go1.13.15", Some(Version(3, 4))),
        (r#"{"gitCommit":"4b7446","gitVersion":"v1.62.0"}"#, Some(Version(1, 62))),
        ("grpcurl dev build <no version set>", None),
    ] {
        assert_eq!(Version::find(text), version, "{text}");
    }
}

#[test]
fn checksum_files_may_mark_binary_mode_and_end_lines_as_windows_does() {
    let other = "a".repeat(64);
    let wanted = "b".repeat(64);
    let listing = format!("{other} *tools-x.tar.gz\r\n{wanted} *x.tar.gz\r\n");
    assert_eq!(release::published_checksum(&listing, "x.tar.gz"), Some(&*wanted));
}

#[test]
fn only_a_jaeger_of_version_2_is_taken_for_jaeger_2() {
    let root = tempfile::tempdir().unwrap();
    let folders = ["none", "v1.62.0", "v2.20.0"].map(|name| root.path().join(name));
    for folder in &folders[1..] {
        let version = folder.file_name().unwrap().display();
        let script = format!("#!/bin/sh\necho '{{\"gitCommit\":\"12ab\",\"gitVersion\":\"{version}\"}}'\n");
        fs::create_dir(folder).unwrap();
        fs::write(folder.join("jaeger"), script).unwrap();
        fs::set_permissions(folder.join("jaeger"), PermissionsExt::from_mode(0o755)).unwrap();
    }
    assert_eq!(find_jaeger_2(&folders[..2]), None);
    assert_eq!(find_jaeger_2(&folders), Some(folders[2].join("jaeger")));
}
