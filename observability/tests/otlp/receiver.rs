//! Runs `receiver.py`, and installs what it needs.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, mpsc};
use std::{fs, thread};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::Value;
use tempfile::TempDir;

use crate::DEADLINE;

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/otlp");

static PYTHON: LazyLock<PathBuf> = LazyLock::new(|| {
    let venv = Path::new(env!("CARGO_TARGET_TMPDIR")).join("otlp-receiver");
    let lock = fs::File::create(venv.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    let wanted = Path::new(HERE).join("requirements.txt");
    let installed = venv.join("requirements.txt");
    if fs::read(&installed).ok() != fs::read(&wanted).ok() {
        let run = |command: &mut Command| assert!(command.status().unwrap().success(), "{command:?} failed");
        run(Command::new("python3").args(["-m", "venv"]).arg(&venv));
        let install = ["install", "--quiet", "--disable-pip-version-check", "--requirement"];
        run(Command::new(venv.join("bin/pip")).args(install).arg(&wanted));
        fs::copy(wanted, installed).unwrap();
    }
    venv.join("bin/python")
});

pub(crate) struct Receiver {
    /// Holds `ca.crt`, and `.crt` and `.key` files for `server` and `client`.
    pub(crate) folder: TempDir,
    pub(crate) ports: HashMap<String, u16>,
    exports: mpsc::Receiver<Value>,
    process: Child,
}

impl Receiver {
    pub(crate) fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        write_certificates(folder.path());
        let mut command = Command::new(&*PYTHON);
        command.arg(Path::new(HERE).join("receiver.py")).arg(folder.path()).env("GRPC_VERBOSITY", "NONE");
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(process.stdout.take().unwrap()).lines();
        let ports = serde_json::from_str(&output.next().unwrap().unwrap()).unwrap();
        let (sender, exports) = mpsc::channel();
        thread::spawn(move || {
            output.try_for_each(|line| sender.send(serde_json::from_str(&line.unwrap()).unwrap()))
        });
        Self { folder, ports, exports, process }
    }

    pub(crate) fn next_export(&self) -> Option<Value> {
        self.exports.recv_timeout(DEADLINE).ok()
    }

    /// Stops the receiver, and returns the exports that have not been taken.
    pub(crate) fn stop(mut self) -> Vec<Value> {
        drop(self.process.stdin.take());
        let exports = self.exports.iter().collect();
        assert!(self.process.wait().unwrap().success());
        exports
    }
}

fn write_certificates(folder: &Path) {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "ca");
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    fs::write(folder.join("ca.crt"), ca.pem()).unwrap();
    for name in ["server", "client"] {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &ca);
        fs::write(folder.join(format!("{name}.crt")), certificate.unwrap().pem()).unwrap();
        fs::write(folder.join(format!("{name}.key")), key.serialize_pem()).unwrap();
    }
}
