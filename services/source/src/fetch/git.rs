//! A bare clone of one repository, which the real `git` fetches into a temporary folder.

mod refs;
mod signature;
mod url;

use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::fs;
use windrose_api::hash;

pub(super) use self::refs::Refs;
use self::refs::is_commit;
use self::url::{GitUrl, Transport};
use super::{Credentials, EntryKind, SourceVersion, TreeEntry, address};
use crate::folder::{private_folder, without_folder};
use crate::process::{Program, ProgramFailure};

const LIST_TIMEOUT: Duration = Duration::from_secs(30);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const LOCAL_TIMEOUT: Duration = Duration::from_secs(60);
const GIT_DIR: &str = "repository.git";
/// A Kustomization or a chart may use any file of its repository, so all of them are checked out.
const MAX_CHECKOUT_FILES: usize = 50_000;
const MAX_CHECKOUT_BYTES: usize = 256 << 20;

/// Its folder goes when it is dropped. Only one [`GitRepository::fetch`] may run at a time.
pub(crate) struct GitRepository {
    folder: TempDir,
    url: GitUrl,
    credentials: Credentials,
    allowed_networks: Arc<[IpNet]>,
    /// The last commit that was checked out. The repository's other apps will need the same.
    checkout: Mutex<Option<(String, Arc<TempDir>)>>,
    /// The last two commits that were compared, and the files in which they differ.
    changes: tokio::sync::Mutex<([String; 2], Vec<String>)>,
}

impl GitRepository {
    pub(super) fn new(
        url: &str,
        credentials: Credentials,
        allowed_networks: Arc<[IpNet]>,
    ) -> Result<Self, String> {
        let url = GitUrl::parse(url)?;
        if url.transport == Transport::Ssh
            && (credentials.identity.is_none() || credentials.known_hosts.is_none())
        {
            return Err("SSH needs a Secret with the keys identity and known_hosts".to_owned());
        }
        let folder = private_folder()?;
        let files = [
            ("ca.crt", &credentials.ca),
            ("identity", &credentials.identity),
            ("known_hosts", &credentials.known_hosts),
        ];
        for (name, text) in files.into_iter().filter_map(|(name, text)| Some((name, text.as_ref()?))) {
            let path = folder.path().join(name);
            // ssh refuses a key that others could read.
            std::fs::write(&path, text)
                .and_then(|()| std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o600)))
                .map_err(|error| format!("cannot write a temporary file: {error}"))?;
        }
        Ok(Self {
            folder,
            url,
            credentials,
            allowed_networks,
            checkout: Mutex::default(),
            changes: tokio::sync::Mutex::default(),
        })
    }

    pub(super) async fn list_refs(&self) -> Result<Refs, String> {
        if !fs::try_exists(self.folder.path().join(GIT_DIR)).await.unwrap_or_default() {
            self.local(&["init", "--bare", "--quiet", "--template="]).run(&[]).await?;
        }
        let args = ["ls-remote", "--symref", "--", &self.url.text, "HEAD", "refs/heads/*", "refs/tags/*"];
        let listed = self.remote(&args, LIST_TIMEOUT).await?;
        Ok(Refs::parse(&String::from_utf8_lossy(&listed)))
    }

    /// Fetches the commit with all its ancestors.
    pub(super) async fn fetch(&self, SourceVersion { r#ref, digest }: &SourceVersion) -> Result<(), String> {
        let wanted = r#ref.as_ref().unwrap_or(digest);
        // A local name tells the server what the next fetch already has.
        let refspec = format!("+{wanted}:refs/fetched/{}", hash::of_bytes(wanted));
        let args =
            ["fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--", &self.url.text, &refspec];
        if let Err(problem) = self.remote(&args, FETCH_TIMEOUT).await {
            // Git leaves the part of a pack that it has received.
            let _ = self.local(&["prune", "--expire=now"]).run(&[]).await;
            return Err(problem);
        }
        Ok(())
    }

    /// Whether `earlier` is `commit`, which has been fetched, or one of its ancestors.
    pub(super) async fn is_ancestor(&self, earlier: &str, commit: &str) -> Result<bool, String> {
        // `earlier` comes from an annotation.
        if !is_commit(earlier) {
            return Ok(false);
        }
        match self.local(&["merge-base", "--is-ancestor", earlier, commit]).run(&[]).await {
            Ok(_) => Ok(true),
            // 128 says that `earlier` has not come with the fetch.
            Err(ProgramFailure { code: Some(1 | 128), .. }) => Ok(false),
            Err(failure) => Err(failure.into()),
        }
    }

    /// Whether two commits that have been fetched have the same files at and below `path`.
    pub(super) async fn are_same_at(&self, commits: [&str; 2], path: &str) -> Result<bool, String> {
        let (compared, changed) = &mut *self.changes.lock().await;
        if *compared != commits {
            let args = ["diff-tree", "-r", "--name-only", "--no-renames", "-z", commits[0], commits[1]];
            let listed = self.local(&args).run(&[]).await?;
            *changed = String::from_utf8_lossy(&listed).split_terminator('\0').map(str::to_owned).collect();
            *compared = commits.map(str::to_owned);
        }
        Ok(!changed.iter().any(|file| Path::new(file).starts_with(path)))
    }

    /// The first line of the commit's message.
    pub(super) async fn subject(&self, commit: &str) -> Result<String, String> {
        let printed = self.local(&["show", "--no-patch", "--format=%s", commit]).run(&[]).await?;
        Ok(String::from_utf8_lossy(&printed).trim().replace(char::is_control, " "))
    }

    /// The files at or below `path`. An empty one is the top of the repository.
    pub(super) async fn entries(&self, commit: &str, path: &str) -> Result<Vec<TreeEntry>, String> {
        let path = if path.is_empty() { "." } else { path };
        let listed = self.local(&["ls-tree", "-r", "-l", "-z", commit, "--", path]).run(&[]).await?;
        Ok(String::from_utf8_lossy(&listed).split('\0').filter_map(parse_entry).collect())
    }

    /// The contents of these files, in their order.
    pub(super) async fn read(&self, entries: &[&TreeEntry]) -> Result<Vec<Vec<u8>>, String> {
        let hashes: String = entries.iter().flat_map(|entry| [&entry.hash, "\n"]).collect();
        // With an empty format, each file comes between two newlines.
        let printed = self.local(&["cat-file", "--batch="]).run(hashes.as_bytes()).await?;
        let mut rest = printed.as_slice();
        let mut next = |entry: &&TreeEntry| {
            let (framed, later) = rest.split_at_checked(entry.bytes + 2)?;
            rest = later;
            Some(framed[1..=entry.bytes].to_vec())
        };
        entries
            .iter()
            .map(&mut next)
            .collect::<Option<_>>()
            .ok_or_else(|| "git has not printed every file".to_owned())
    }

    /// A folder that has the commit's files and nothing else.
    pub(super) async fn check_out(&self, commit: &str) -> Result<Arc<TempDir>, String> {
        if let Some((_, checkout)) = self.checkout.lock().as_ref().filter(|(last, _)| last == commit) {
            return Ok(checkout.clone());
        }
        let all = self.entries(commit, "").await?;
        if all.len() > MAX_CHECKOUT_FILES
            || all.iter().map(|entry| entry.bytes).sum::<usize>() > MAX_CHECKOUT_BYTES
        {
            return Err(format!(
                "a repository with a Kustomization or a chart may have {MAX_CHECKOUT_FILES} files and {} MiB",
                MAX_CHECKOUT_BYTES >> 20
            ));
        }
        let checkout = Arc::new(private_folder()?);
        let index = private_folder()?;
        let mut git = self.local(&["read-tree", "--reset", "-u", commit]);
        git.command.env("GIT_WORK_TREE", checkout.path()).env("GIT_INDEX_FILE", index.path().join("index"));
        git.run(&[]).await?;
        *self.checkout.lock() = Some((commit.to_owned(), checkout.clone()));
        Ok(checkout)
    }

    fn local(&self, args: &[&str]) -> Program {
        self.git(args, LOCAL_TIMEOUT, Vec::new())
    }

    async fn remote(&self, args: &[&str], timeout: Duration) -> Result<Vec<u8>, String> {
        let GitUrl { transport, host, .. } = &self.url;
        let addresses = address::resolve(host, *transport != Transport::Http, &self.allowed_networks).await?;
        let config = match transport {
            Transport::Ssh => {
                self.ssh_config(*addresses.first().ok_or_else(|| format!("{host} has no address"))?)
            }
            Transport::Https | Transport::Http => self.http_config(&addresses),
        };
        self.git(args, timeout, config).run(&[]).await.map_err(|failure| self.explain(&failure.message))
    }

    /// A redirect is not followed, since it would take the credentials to another host, or the fetch to any address.
    fn http_config(&self, addresses: &[IpAddr]) -> Vec<(&'static str, String)> {
        let for_curl =
            |address: &IpAddr| if address.is_ipv6() { format!("[{address}]") } else { address.to_string() };
        let addresses: Vec<_> = addresses.iter().map(for_curl).collect();
        let mut config = vec![
            ("protocol.https.allow", "always".to_owned()),
            ("protocol.http.allow", "always".to_owned()),
            ("http.followRedirects", "false".to_owned()),
            ("http.curloptResolve", format!("*:{}:{}", self.url.port, addresses.join(","))),
        ];
        let Credentials { authorization, ca, .. } = &self.credentials;
        config.extend(
            authorization.as_ref().map(|value| ("http.extraHeader", format!("Authorization: {value}"))),
        );
        config.extend(
            ca.as_ref().map(|_| ("http.sslCAInfo", self.folder.path().join("ca.crt").display().to_string())),
        );
        config
    }

    /// A shell runs the command, in the clone's folder. The host has only the characters of a name or an address.
    fn ssh_config(&self, address: IpAddr) -> Vec<(&'static str, String)> {
        let GitUrl { host, port, .. } = &self.url;
        let known_as = if *port == 22 { host.clone() } else { format!("[{host}]:{port}") };
        let command = format!(
            "ssh -F none -i identity -o IdentitiesOnly=yes -o BatchMode=yes -o StrictHostKeyChecking=yes \
             -o UserKnownHostsFile=known_hosts -o GlobalKnownHostsFile=none -o UpdateHostKeys=no \
             -o HostName={address} -o 'HostKeyAlias={known_as}'"
        );
        vec![("protocol.ssh.allow", "always".to_owned()), ("core.sshCommand", command)]
    }

    /// The configuration goes through the environment, since anyone on the node can read the arguments.
    fn git(&self, args: &[&str], timeout: Duration, config: Vec<(&'static str, String)>) -> Program {
        let mut git = Program::new("git", "git", timeout);
        let command = git.command.args(args).current_dir(self.folder.path());
        command.envs(
            ["PATH", "SSL_CERT_FILE"]
                .map(|name| Some(name).zip(std::env::var_os(name)))
                .into_iter()
                .flatten(),
        );
        command.env("GIT_DIR", self.folder.path().join(GIT_DIR)).env("GIT_CONFIG_NOSYSTEM", "1");
        command
            .env("GIT_TERMINAL_PROMPT", "0")
            .env("GIT_LITERAL_PATHSPECS", "1")
            .env("GIT_NO_REPLACE_OBJECTS", "1");
        // A fetch stays one file, to which the limit on a file's size applies.
        let common = [
            ("protocol.allow", "never"),
            ("fetch.unpackLimit", "1"),
            ("maintenance.autoDetach", "false"),
            ("gc.autoDetach", "false"),
        ];
        let all: Vec<_> =
            common.map(|(key, value)| (key, value.to_owned())).into_iter().chain(config).collect();
        command.env("GIT_CONFIG_COUNT", all.len().to_string());
        for (index, (key, value)) in all.iter().enumerate() {
            command
                .env(format!("GIT_CONFIG_KEY_{index}"), key)
                .env(format!("GIT_CONFIG_VALUE_{index}"), value);
        }
        git
    }

    /// Rewords what git says where that would mislead.
    fn explain(&self, message: &str) -> String {
        let host = &self.url.host;
        match &self.credentials.authorization {
            Some(_) if message.contains("could not read Username") => {
                format!("{host} refuses the Secret's credentials")
            }
            None if message.contains("could not read Username") => {
                format!(
                    "{host} asks for credentials, or has no such repository; give a Secret with a password"
                )
            }
            _ if message.contains("returned error: 30") => {
                format!(
                    "{host} redirects, which is not followed; give the URL that it redirects to, often with .git"
                )
            }
            _ => without_folder(message, self.folder.path()),
        }
    }
}

/// Reads `MODE TYPE HASH SIZE\tPATH`.
fn parse_entry(line: &str) -> Option<TreeEntry> {
    let (fields, path) = line.split_once('\t')?;
    let [mode, _, hash, size] = fields.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let kind = match mode {
        "120000" => EntryKind::Link,
        "160000" => EntryKind::Submodule,
        _ => EntryKind::File,
    };
    Some(TreeEntry { path: path.to_owned(), kind, bytes: size.parse().unwrap_or(0), hash: hash.to_owned() })
}
