//! A real OCI registry on loopback.

use std::net::SocketAddr;
use std::process::Stdio;

use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use windrose_sandbox::{Sandbox, Tool};

use super::git_server::run;
use crate::support::eventually;

/// It has no TLS and asks for no credentials.
pub(super) struct Registry {
    pub address: SocketAddr,
    folder: TempDir,
    process: Child,
}

impl Registry {
    pub(super) async fn start(sandbox: &Sandbox) -> Self {
        Self::start_with(sandbox, json!({}), None).await
    }

    /// `settings` are further ones of its configuration. With `data`, it serves what that other registry has.
    pub(super) async fn start_with(
        sandbox: &Sandbox,
        mut settings: serde_json::Value,
        data: Option<&Self>,
    ) -> Self {
        let address = sandbox.process_group().reserve_address().unwrap();
        let folder = TempDir::new().unwrap();
        let root = data.map_or(&folder, |other| &other.folder).path();
        settings["version"] = "0.1".into();
        settings["storage"] = json!({"filesystem": {"rootdirectory": root}});
        settings["http"]["addr"] = address.to_string().into();
        let config = folder.path().join("config.json");
        std::fs::write(&config, settings.to_string()).unwrap();
        let mut command = Command::new(Tool::Registry.find().await.unwrap());
        command.arg("serve").arg(config).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        let process = command.spawn().unwrap();
        eventually(async || Ok(TcpStream::connect(address).await?)).await;
        Self { address, folder, process }
    }

    pub(super) async fn stop(&mut self) {
        self.process.kill().await.unwrap();
    }

    /// Pushes an artifact with one layer, and returns its digest.
    pub(super) async fn push(&self, repository: &str, tag: &str, layer: &[u8]) -> String {
        let base = format!("http://{}/v2/{repository}", self.address);
        let mut descriptors = Vec::new();
        for (media_type, bytes) in [("config.v1+json", &b"{}"[..]), ("content.v1.tar+gzip", layer)] {
            let upload = curl(&[
                "--request",
                "POST",
                "--write-out",
                "%header{location}",
                &format!("{base}/blobs/uploads/"),
            ])
            .await;
            self.put(&format!("{upload}&digest={}", digest_of(bytes)), "application/octet-stream", bytes)
                .await;
            let media_type = format!("application/vnd.cncf.flux.{media_type}");
            descriptors
                .push(json!({"mediaType": media_type, "digest": digest_of(bytes), "size": bytes.len()}));
        }
        let media_type = "application/vnd.oci.image.manifest.v1+json";
        let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": descriptors[0], "layers": [descriptors[1]]});
        self.put(&format!("{base}/manifests/{tag}"), media_type, manifest.to_string().as_bytes()).await;
        digest_of(manifest.to_string().as_bytes())
    }

    async fn put(&self, url: &str, media_type: &str, bytes: &[u8]) {
        let file = self.folder.path().join("upload");
        std::fs::write(&file, bytes).unwrap();
        curl(&[
            "--header",
            &format!("Content-Type: {media_type}"),
            "--upload-file",
            file.to_str().unwrap(),
            url,
        ])
        .await;
    }
}

/// What `flux push artifact` makes of a folder.
pub(super) async fn archive_of(folder: &str) -> Vec<u8> {
    Command::new("tar").args(["-czf", "-", "-C", folder, "."]).output().await.unwrap().stdout
}

async fn curl(args: &[&str]) -> String {
    run(Command::new("curl").args(["--silent", "--fail", "--noproxy", "*"]).args(args)).await
}

fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}
