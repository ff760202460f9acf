//! Apps that are stored as bundles. The cases that take a sandbox also run under direct delivery.

mod life;
pub(crate) mod losses;
mod readers;
mod secret_refs;

use anyhow::{Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use windrose_sandbox::{ControlPlane, Sandbox};

use crate::support::{Cli, Rest, config_map, eventually};

const REPLICA_SETS: &str =
    "/apis/work.open-cluster-management.io/v1alpha1/namespaces/default/manifestworkreplicasets";
const STORAGE: &str = "/api/v1/namespaces/windrose-system-revisions";

/// For a sandbox whose first cluster has the label `canary=yes`.
pub(crate) async fn run_under_direct_delivery(sandbox: &Sandbox) {
    tokio::join!(
        Box::pin(life::a_large_app_stops_at_its_canary_and_goes_back(sandbox, "canary=yes", 0)),
        Box::pin(secret_refs::a_secret_rolls_out_by_the_strategy_and_outlives_an_undo(
            sandbox,
            "canary=yes",
            0
        )),
    );
}

/// An app in the hub namespace `default`.
#[derive(Clone, Copy)]
struct App<'a> {
    sandbox: &'a Sandbox,
    name: &'a str,
}

impl App<'_> {
    async fn deploy(self, flags: &str, objects: &[Value]) -> Result<String, String> {
        let files: String = objects.iter().map(|object| format!("{object}\n")).collect();
        let line = format!("deploy {} -f - --timeout 3m {flags}", self.name);
        Cli(self.sandbox).run(line.trim_end(), &files).await
    }

    /// Runs a command in which `APP` is the app's name.
    async fn run(self, line: &str) -> String {
        Cli(self.sandbox).ok(&line.replace("APP", self.name)).await
    }

    async fn replica_set(self) -> Value {
        Rest::of(self.sandbox.hub()).get(&format!("{REPLICA_SETS}/{}", self.name)).await.unwrap()
    }

    async fn bundle(self) -> String {
        self.replica_set().await["spec"]["manifestWorkTemplate"]["bundle"]["name"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    /// The ConfigMap that has the app's name.
    async fn config(self, cluster: &ControlPlane) -> Result<Value> {
        Rest::of(cluster).get(&format!("/api/v1/namespaces/default/configmaps/{}", self.name)).await
    }

    async fn until_value(self, cluster: &ControlPlane, expected: &str) {
        eventually(async || {
            let value = self.config(cluster).await?["data"]["value"].take();
            ensure!(value == expected, "{} has {value}, not {expected:?}", cluster.name());
            Ok(())
        })
        .await;
    }

    async fn until_described(self, text: &str) {
        eventually(async || {
            let described = self.run("describe app APP").await;
            ensure!(described.contains(text), "{text:?} is not in: {described}");
            Ok(())
        })
        .await;
    }

    /// The smallest app that needs a bundle.
    fn with_secret(self, value: &str) -> [Value; 2] {
        [config_map(self.name, value), secret(self.name, "hunter2")]
    }
}

fn secret(name: &str, password: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": "default"},
           "stringData": {"password": password}})
}

/// Text of which compression leaves `kilobytes`.
fn incompressible(kilobytes: usize) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    BASE64_STANDARD.encode((0..kilobytes * 1000).map(|_| random.u8(..)).collect::<Vec<_>>())
}
