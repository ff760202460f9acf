//! With public keys, only a version that one of them has signed rolls out.

use tempfile::TempDir;
use tokio::process::Command;
use windrose_sandbox::Tool;

use super::git_server::run;
use super::registry::{Registry, archive_of};
use super::{GitApp, assert_fails, config_map};

const REFUSAL: &str = "none of the source's publicKeys has a valid signature";

/// Ends the agent that `gpg` has started for a home of its own.
struct GpgHome(TempDir);

impl Drop for GpgHome {
    fn drop(&mut self) {
        let mut stop = std::process::Command::new("gpgconf");
        stop.args(["--kill", "gpg-agent"]).env("GNUPGHOME", self.0.path()).status().unwrap();
    }
}

#[tokio::test]
async fn a_commit_needs_an_ssh_or_a_gpg_signature() {
    let app = GitApp::new("git-signed").await;
    let home = GpgHome(TempDir::new().unwrap());
    let file = |name: &str| home.0.path().join(name).display().to_string();
    let command = |program| {
        let mut command = Command::new(program);
        command
            .env("GNUPGHOME", home.0.path())
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .current_dir(app.server.work_tree());
        command
    };
    for name in ["trusted", "other"] {
        run(command("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", &file(name)])).await;
        run(command("gpg").args(["--batch", "--passphrase", "", "--quick-generate-key", name, "ed25519"]))
            .await;
    }
    run(command("gpg").args(["--armor", "--output", &file("trusted.asc"), "--export", "trusted"])).await;
    let push = async |format: &str, key: &str| {
        app.server.commit(format, &[("app.yaml", &config_map(app.name, format))]).await;
        let settings =
            [format!("gpg.format={format}"), "user.name=Test".into(), "user.email=test@example.com".into()];
        let mut git = command("git");
        git.args(settings.iter().flat_map(|setting| ["-c", setting]));
        run(git.args(["commit", "--amend", "--allow-empty", "--no-edit", &format!("--gpg-sign={key}")]))
            .await;
    };
    app.server.commit("unsigned", &[("app.yaml", &config_map(app.name, "unsigned"))]).await;
    assert_fails(app.deploy(&format!("--public-key {}", file("trusted"))).await, "is a private key");
    let flags = format!("--public-key {} --public-key {}", file("trusted.pub"), file("trusted.asc"));
    assert_fails(app.deploy(&flags).await, REFUSAL);
    for (format, [other, trusted]) in
        [("ssh", ["other", "trusted"].map(file)), ("openpgp", ["other", "trusted"].map(String::from))]
    {
        push(format, &other).await;
        assert_fails(app.refresh().await, REFUSAL);
        push(format, &trusted).await;
        app.refresh().await.unwrap();
        app.until_value(format).await;
    }
    app.run("delete app APP").await.unwrap();
}

#[tokio::test]
async fn an_artifact_needs_a_cosign_signature_in_either_format() {
    let app = GitApp::new("oci-signed").await;
    let registry = Registry::start(app.sandbox).await;
    let keys = TempDir::new().unwrap();
    let cosign = async |args: &str| {
        let mut command = Command::new(Tool::Cosign.find().await.unwrap());
        command.env_clear().env("COSIGN_PASSWORD", "").env("HOME", keys.path()).current_dir(keys.path());
        // Whatever it might ask of Sigstore's public services then stays on loopback. The registry has no TLS.
        run(command.env("HTTPS_PROXY", format!("http://{}", registry.address)).args(args.split(' '))).await;
    };
    for name in ["trusted", "other"] {
        cosign(&format!("generate-key-pair --output-key-prefix {name}")).await;
    }
    let repository = format!("{}/shop", registry.address);
    let public_key = keys.path().join("trusted.pub");
    let deploy = format!(
        "deploy APP -l env=staging --timeout 3m --oci oci://{repository}:main --public-key {}",
        public_key.display()
    );
    for is_bundle in ["false", "true"] {
        app.server.commit("files", &[("app/a.yaml", &config_map(app.name, is_bundle))]).await;
        let digest = registry.push("shop", "main", &archive_of(&app.path("app")).await).await;
        let sign = async |key| {
            let offline = "--tlog-upload=false --use-signing-config=false --yes";
            cosign(&format!(
                "sign --key {key}.key --new-bundle-format={is_bundle} {offline} {repository}@{digest}"
            ))
            .await;
        };
        assert_fails(app.run(&deploy).await, REFUSAL);
        sign("other").await;
        assert_fails(app.refresh().await, REFUSAL);
        sign("trusted").await;
        app.refresh().await.unwrap();
        app.until_value(is_bundle).await;
    }
    app.run("delete app APP").await.unwrap();
}
