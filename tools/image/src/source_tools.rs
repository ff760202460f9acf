//! What the source service's image has beside `windrose`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{BIN_DIR, Extras};

const ON_PATH: [&str; 6] = ["git", "ssh", "ssh-keygen", "gpg", "helm", "kustomize"];
/// git runs these from a folder that was fixed when it was built.
const GIT_HELPERS: [&str; 2] = ["git-remote-http", "git-remote-https"];
/// ssh refuses to run as a user who has no name.
const PASSWD: &str = "windrose:x:65532:65532::/nonexistent:/bin/sh\n";

impl Extras {
    /// This machine's programs, from the first of the `folders` that has each.
    pub fn for_source_service(folders: &[PathBuf]) -> Result<Self> {
        let find = |name: &str| {
            let found = folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
            found.with_context(|| format!("{name} is not on the PATH"))
        };
        let asked = Command::new(find("git")?).arg("--exec-path").output().context("cannot run git")?;
        ensure!(asked.status.success(), "git does not say where its helpers are");
        let helpers = PathBuf::from(String::from_utf8(asked.stdout)?.trim());
        // git starts ssh through a shell.
        let mut programs = vec![("/bin/sh".into(), "/bin/sh".into())];
        programs.extend(GIT_HELPERS.map(|name| (helpers.join(name), helpers.join(name))));
        for name in ON_PATH {
            programs.push((format!("{BIN_DIR}/{name}").into(), find(name)?));
        }
        Ok(Self { programs, texts: vec![("/etc/passwd".into(), PASSWD.to_owned())] })
    }
}
