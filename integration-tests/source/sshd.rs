//! Serves a [`GitServer`]'s repository through a real `sshd`.

use std::path::Path;

use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use windrose_sandbox::{Sandbox, Tool};

use super::git_server::{GitServer, run};
use crate::support::eventually;

impl GitServer {
    /// A command that runs the program as another user than root, with that user's name. As root, sshd would need an
    /// account and a folder of its own on this machine, so it gets namespaces in which it is the user `git`.
    async fn unprivileged(&self, program: &Path) -> (Command, String) {
        if !rustix::process::geteuid().is_root() {
            return (Command::new(program), run(Command::new("id").arg("-un")).await);
        }
        let passwd = self.work_tree().with_file_name("passwd");
        std::fs::write(&passwd, "git:x:1000:1000::/:/bin/sh\n").unwrap();
        let script = r#"mount --bind "$0" /etc/passwd && exec unshare --map-user=1000 --map-group=1000 "$@""#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "--map-root-user", "sh", "-c", script]).arg(passwd).arg(program);
        (command, "git".to_owned())
    }

    /// Serves the repository over SSH too. Returns the server, the URL and the `stringData` of a Secret for it.
    pub(super) async fn start_sshd(&self, sandbox: &Sandbox) -> (Child, String, Value) {
        let file = |name: &str| self.work_tree().with_file_name(name);
        for key in ["host", "client"] {
            run(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(file(key)))
                .await;
        }
        let address = sandbox.process_group().reserve_address().unwrap();
        let program = Tool::Sshd.find().await.unwrap();
        let (mut sshd, user) = self.unprivileged(&program).await;
        // One in the tools' cache has been moved from where it expects its helpers.
        for (option, helper) in [("SshdSessionPath", "sshd-session"), ("SshdAuthPath", "sshd-auth")] {
            let helper = program.with_file_name(format!("../libexec/{helper}"));
            sshd.args(helper.exists().then(|| format!("-o{option}={}", helper.display())));
        }
        sshd.args(["-D", "-f", "/dev/null", "-o", "StrictModes=no", "-o", "PidFile=none", "-h"])
            .arg(file("host"));
        sshd.arg(format!("-oListenAddress={address}"))
            .arg(format!("-oAuthorizedKeysFile={}", file("client.pub").display()));
        let sshd = sshd.kill_on_drop(true).spawn().unwrap();
        eventually(async || Ok(TcpStream::connect(address).await?)).await;
        let read = |name| std::fs::read_to_string(file(name)).unwrap();
        let known_hosts = format!("[127.0.0.1]:{} {}", address.port(), read("host.pub"));
        let url = format!("ssh://{user}@{address}{}", self.work_tree().display());
        // As an editor on Windows saves it.
        (
            sshd,
            url,
            json!({"identity": read("client").trim().replace('\n', "\r\n"), "known_hosts": known_hosts}),
        )
    }
}
