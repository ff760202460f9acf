//! Apps that the hub fetches and renders.

mod charts;
mod git_server;
mod guards;
mod life;
mod passwords;
mod registry;
mod repositories;
mod signatures;
mod sshd;
pub(crate) mod variants;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::process::Command;
use windrose_sandbox::{Sandbox, Tool};

use self::git_server::GitServer;
use crate::support::{Cli, Rest, allow_reading, eventually, sandbox};

const REPLICA_SETS: &str =
    "/apis/work.open-cluster-management.io/v1alpha1/namespaces/default/manifestworkreplicasets";

/// An app on the staging cluster, with a repository of its own and a Secret for that, both of its name.
struct GitApp<'a> {
    sandbox: &'a Sandbox,
    name: &'static str,
    server: GitServer,
}

impl<'a> GitApp<'a> {
    async fn new(name: &'static str) -> Self {
        Self::on(sandbox().await, name).await
    }

    async fn on(sandbox: &'a Sandbox, name: &'static str) -> Self {
        allow_reading(sandbox, "default", "secrets").await;
        let app = Self { sandbox, name, server: GitServer::start(sandbox, name).await };
        app.create_secret(name, app.server.credentials()).await;
        app
    }

    async fn create_secret(&self, name: &str, data: Value) {
        let secret =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data});
        Rest::of(self.sandbox.hub()).create("/api/v1/namespaces/default/secrets", secret).await;
    }

    /// Runs a command in which `APP` is the app's name, and `URL` its repository.
    async fn run(&self, line: &str) -> Result<String, String> {
        let line = line.replace("APP", self.name).replace("URL", &self.server.url());
        Cli(self.sandbox).run(line.trim_end(), "").await
    }

    async fn deploy(&self, flags: &str) -> Result<String, String> {
        self.run(&format!("deploy APP -l env=staging --timeout 3m --git URL --source-secret APP {flags}"))
            .await
    }

    async fn refresh(&self) -> Result<String, String> {
        self.run("source refresh APP --timeout 3m").await
    }

    async fn replica_set(&self) -> Value {
        Rest::of(self.sandbox.hub()).get(&format!("{REPLICA_SETS}/{}", self.name)).await.unwrap()
    }

    /// The value in a ConfigMap on the cluster.
    async fn value_of(&self, name: &str) -> Result<Value> {
        let path = format!("/api/v1/namespaces/default/configmaps/{name}");
        Ok(Rest::of(&self.sandbox.clusters()[2]).get(&path).await?["data"]["value"].take())
    }

    /// Runs the command that a refusal has offered.
    async fn confirm(&self, refusal: &str) {
        self.run(refusal.split_once("`windrose ").unwrap().1.split_once('`').unwrap().0).await.unwrap();
    }

    /// The number of revisions in its history.
    async fn revisions(&self) -> usize {
        self.replica_set().await["status"]["history"].as_array().unwrap().len()
    }

    /// A path in the work tree, for a flag.
    fn path(&self, name: &str) -> String {
        self.server.work_tree().join(name).display().to_string()
    }

    /// Commits a chart in this folder, with one ConfigMap of the release's name whose value is this template.
    async fn commit_chart(&self, folder: &str, version: &str, value: &str) {
        let name = folder.rsplit('/').next().unwrap();
        let metadata = format!("apiVersion: v2\nname: {name}\nversion: {version}\n");
        let template = config_map("{{ .Release.Name }}", value);
        let [chart, config] = ["Chart.yaml", "templates/config.yaml"].map(|file| format!("{folder}/{file}"));
        self.server.commit(version, &[(&chart, &metadata), (&config, &template)]).await;
    }

    /// Runs the real `helm` in the work tree.
    async fn helm(&self, args: &str) -> String {
        let mut helm = Command::new(Tool::Helm.find().await.unwrap());
        let home = self.server.work_tree().with_file_name("home");
        git_server::run(
            helm.args(args.split(' ')).current_dir(self.server.work_tree()).env_clear().env("HOME", home),
        )
        .await
    }

    /// Waits for the ConfigMap that has the app's name.
    async fn until_value(&self, expected: &str) {
        eventually(async || {
            let value = self.value_of(self.name).await?;
            ensure!(value == expected, "the cluster has {value}, not {expected:?}");
            Ok(())
        })
        .await;
    }
}

fn config_map(name: &str, value: &str) -> String {
    format!("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\ndata:\n  value: {value:?}\n")
}

/// Returns the error.
#[track_caller]
fn assert_fails(outcome: Result<String, String>, expected: &str) -> String {
    let said = outcome.unwrap_err();
    assert!(said.contains(expected) && !said.contains(git_server::PASSWORD), "{said}");
    said
}
