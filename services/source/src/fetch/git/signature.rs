//! Verifies a commit's signature with `git verify-commit`, which runs `ssh-keygen` or `gpg`.

use std::path::Path;

use super::{GitRepository, LOCAL_TIMEOUT};
use crate::folder::{private_folder, write_file};
use crate::process::{Program, ProgramFailure};

const ALLOWED_SIGNERS: &str = "allowed_signers";
/// The keyring has only the given keys, so each is trusted.
const GPG_CONFIG: &str = "no-autostart\nno-auto-key-retrieve\ntrust-model always\n";

impl GitRepository {
    /// Fails unless one of the keys has signed the commit, which has been fetched.
    pub(in crate::fetch) async fn verify(&self, commit: &str, public_keys: &[String]) -> Result<(), String> {
        let home = private_folder()?;
        let is_gpg = |key: &&String| key.contains("BEGIN PGP PUBLIC KEY BLOCK");
        let (gpg_keys, ssh_keys): (Vec<_>, Vec<_>) = public_keys.iter().partition(is_gpg);
        write_file(home.path(), Path::new(ALLOWED_SIGNERS), allowed_signers(&ssh_keys)?.as_bytes())?;
        write_file(home.path(), Path::new("gpg.conf"), GPG_CONFIG.as_bytes())?;
        for key in gpg_keys {
            let mut gpg = Program::new("gpg", "gpg", LOCAL_TIMEOUT);
            gpg.command.args(["--batch", "--quiet", "--import"]).env("GNUPGHOME", home.path());
            gpg.command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
            gpg.run(key.as_bytes()).await.map_err(|failure| format!("publicKeys: {}", failure.message))?;
        }
        let signers = home.path().join(ALLOWED_SIGNERS).display().to_string();
        let mut git = self.git(
            &["verify-commit", commit],
            LOCAL_TIMEOUT,
            vec![("gpg.ssh.allowedSignersFile", signers)],
        );
        git.command.env("GNUPGHOME", home.path());
        match git.run(&[]).await {
            Ok(_) => Ok(()),
            Err(ProgramFailure { code: Some(1), message }) if !message.contains("cannot run") => {
                Err("none of the source's publicKeys has a valid signature on it".to_owned())
            }
            Err(failure) => Err(failure.into()),
        }
    }
}

/// Each text has a key on each line, as `id_ed25519.pub` and `authorized_keys` do.
fn allowed_signers(texts: &[&String]) -> Result<String, String> {
    let lines = texts.iter().flat_map(|text| text.lines()).map(str::trim);
    let keys = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    keys.map(|key| match ["ssh-", "ecdsa-", "sk-"].iter().any(|prefix| key.starts_with(prefix)) {
        true => Ok(format!("signer {key}\n")),
        false => Err("publicKeys: for Git, each must be an SSH public key or an armored GPG one".to_owned()),
    })
    .collect()
}
