//! What the source service takes: for a push, for many apps in one repository, and for a chart on many clusters.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use http::Request;
use serde_json::{Value, json};
use tokio::process::Command;
use windrose_api::work::WorkDriver;
use windrose_sandbox::{Options, Sandbox, Usage};

use crate::git_server::{GitServer, run as run_command};
use crate::meter::Meter;
use crate::{BINARY, setup, until};

const REPLICA_SETS: &str =
    "/apis/work.open-cluster-management.io/v1alpha1/namespaces/default/manifestworkreplicasets";
const TOKEN: &str = "the-token-of-the-webhook";
const PUSHES: usize = 11;
const APPS: usize = 1000;
/// More than the service has workers.
const HANGING_APPS: usize = 70;
const INTERVAL_SECONDS: u64 = 10;
const IDLE: Duration = Duration::from_secs(60);

/// A repository, and a Secret of its name that has its credentials and a webhook's token.
struct Repository<'a> {
    sandbox: &'a Sandbox,
    name: &'static str,
    server: GitServer,
}

pub(crate) async fn run(clusters: usize) -> Result<()> {
    let start = async |options| Sandbox::start(&Options { source: true, ..options }, |_| {}).await;
    let sandbox = start(Options { clusters: 1, ..Options::new(BINARY) }).await?;
    pushes(&sandbox).await?;
    many_apps(&sandbox).await?;
    drop(sandbox);
    let sandbox =
        start(Options { clusters: 0, work_driver: WorkDriver::Broker, ..Options::new(BINARY) }).await?;
    chart(&sandbox, clusters).await
}

async fn pushes(sandbox: &Sandbox) -> Result<()> {
    let placement = json!({"apiVersion": "cluster.open-cluster-management.io/v1beta1", "kind": "Placement",
                           "metadata": {"name": setup::PLACEMENT, "namespace": setup::NAMESPACE}, "spec": {}});
    sandbox.hub().apply([placement]).await?;
    let repository = Repository::new(sandbox, "pushes").await?;
    repository.server.commit("first", &[("0/app.yaml", &config_map(0, "first"))]).await;
    repository.add_apps(1, setup::PLACEMENT, json!({"intervalSeconds": 3600})).await?;
    let cluster = sandbox.clusters()[0].client()?;
    let has = async |value: &str| {
        let request = Request::get("/api/v1/namespaces/default/configmaps/app-0").body(Vec::new())?;
        Ok(cluster.request::<Value>(request).await.is_ok_and(|config| config["data"]["value"] == value))
    };
    until("the first commit", async || has("first").await).await?;
    let measure = async |case: &str| {
        let mut times = Vec::new();
        for value in (0..PUSHES).map(|number| format!("{case} {number}")) {
            repository.server.commit(&value, &[("0/app.yaml", &config_map(0, &value))]).await;
            let began = Instant::now();
            repository.call_webhook().await;
            until("the push", async || has(&value).await).await?;
            times.push(began.elapsed());
        }
        times.sort();
        println!("a push, {case}: median {:.2?}, longest {:.2?}", times[PUSHES / 2], times[PUSHES - 1]);
        anyhow::Ok(())
    };
    measure("alone").await?;
    let hanging = Repository::new(sandbox, "hanging").await?;
    hanging.server.traffic.hangs.store(true, Ordering::SeqCst);
    hanging.add_apps(HANGING_APPS, "none", json!({})).await?;
    measure("beside a repository that hangs").await?;
    sandbox.hub().kubectl(["delete", "manifestworkreplicasets", "--all"]).await.map(drop)
}

/// The apps select no cluster, so that only the source service has work.
async fn many_apps(sandbox: &Sandbox) -> Result<()> {
    let repository = Repository::new(sandbox, "many").await?;
    let files: Vec<_> =
        (0..APPS).map(|number| (format!("{number}/app.yaml"), config_map(number, "first"))).collect();
    let files: Vec<_> = files.iter().map(|(name, text)| (name.as_str(), text.as_str())).collect();
    let commit = repository.server.commit("first", &files).await;
    let began = Instant::now();
    repository.add_apps(APPS, "none", json!({"intervalSeconds": INTERVAL_SECONDS})).await?;
    repository.until_all_have(&commit).await?;
    println!("{APPS} apps are created and rendered after {:.1?}", began.elapsed());

    let sessions = || repository.server.traffic.sessions.load(Ordering::SeqCst);
    let idle = async {
        let before = sessions();
        tokio::time::sleep(IDLE).await;
        println!(
            "{} requests to Git in {IDLE:?}, with a poll every {INTERVAL_SECONDS} s",
            sessions() - before
        );
        Ok(())
    };
    Meter { sandbox, tally: Arc::default() }.phase("idle", idle).await?;

    let commit = repository.server.commit("second", &[("500/app.yaml", &config_map(500, "second"))]).await;
    let began = Instant::now();
    repository.call_webhook().await;
    until("the changed app", async || Ok(repository.app(500).await?["metadata"]["generation"] == 3)).await?;
    println!("a push that changes one of them: its template has changed after {:.2?}", began.elapsed());
    repository.until_all_have(&commit).await?;
    println!("all have seen it after {:.1?}", began.elapsed());
    print_peak(sandbox)
}

async fn chart(sandbox: &Sandbox, clusters: usize) -> Result<()> {
    setup::create_clusters(sandbox, clusters, WorkDriver::Broker, false).await?;
    let repository = Repository::new(sandbox, "chart").await?;
    let template = config_map(0, "{{ .Values.size }}");
    let files =
        [("0/Chart.yaml", "apiVersion: v2\nname: shop\nversion: 1.0.0"), ("0/templates/app.yaml", &template)];
    let commit = repository.server.commit("first", &files).await;
    let values = ["0", "1", "2"].map(|tier| {
        json!({"clusterSelector": {"labelSelector": {"matchLabels": {setup::TIER_LABEL: tier}}}, "inline": format!("size: {tier}")})
    });
    let began = Instant::now();
    repository.add_apps(1, setup::PLACEMENT, json!({"helm": {"values": values}})).await?;
    repository.until_all_have(&commit).await?;
    let took = began.elapsed();
    let renders = sandbox
        .process("source")
        .context("no source service")?
        .metric("windrose_source_renders_total", &[])
        .await?;
    println!(
        "a chart with three sets of values for {clusters} clusters: rendered for {renders} inputs, after {took:.2?}"
    );
    print_peak(sandbox)
}

impl<'a> Repository<'a> {
    async fn new(sandbox: &'a Sandbox, name: &'static str) -> Result<Self> {
        let server = GitServer::start(sandbox, name).await;
        let mut data = server.credentials();
        data["token"] = TOKEN.into();
        let metadata = json!({"name": name, "namespace": setup::NAMESPACE});
        sandbox
            .hub()
            .apply([json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})])
            .await?;
        Ok(Self { sandbox, name, server })
    }

    /// Each has the folder of its number. `source` has their further fields.
    async fn add_apps(&self, count: usize, placement: &str, source: Value) -> Result<()> {
        let hub = self.sandbox.hub().client()?;
        let add = async |number: usize| {
            let mut source = source.clone();
            source["git"] =
                json!({"url": self.server.url(), "secretName": self.name, "path": number.to_string()});
            source["webhookSecretName"] = self.name.into();
            let app = json!({"apiVersion": "work.open-cluster-management.io/v1alpha1", "kind": "ManifestWorkReplicaSet",
                             "metadata": {"name": format!("{}-{number}", self.name)},
                             "spec": {"source": source, "placementRefs": [{"name": placement}]}});
            let request = Request::post(REPLICA_SETS).header("content-type", "application/json");
            hub.request::<Value>(request.body(serde_json::to_vec(&app)?)?).await?;
            anyhow::Ok(())
        };
        stream::iter(0..count).map(Ok).try_for_each_concurrent(8, &add).await
    }

    async fn get(&self, path: &str) -> Result<Value> {
        Ok(self.sandbox.hub().client()?.request(Request::get(path).body(Vec::new())?).await?)
    }

    async fn app(&self, number: usize) -> Result<Value> {
        self.get(&format!("{REPLICA_SETS}/{}-{number}", self.name)).await
    }

    async fn until_all_have(&self, commit: &str) -> Result<()> {
        let have_it = async || {
            let began = Instant::now();
            let listed = self.get(REPLICA_SETS).await?;
            let statuses =
                listed["items"].as_array().into_iter().flatten().map(|app| &app["status"]["source"]);
            ensure!(statuses.clone().all(|status| status["phase"] != "Failed"), "a source has failed");
            let is_done = statuses.into_iter().all(|status| status["latest"] == format!("main@{commit}"));
            // Listing so many must leave the processor to the service.
            tokio::time::sleep(began.elapsed() * if is_done { 0 } else { 5 }).await;
            Ok(is_done)
        };
        until("every app to have the commit", have_it).await
    }

    async fn call_webhook(&self) {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--fail",
            "--noproxy",
            "*",
            "--data",
            "{}",
            "--header",
            &format!("X-Gitlab-Token: {TOKEN}"),
        ]);
        let url =
            format!("https://{}/webhooks/{}/{}", self.sandbox.gateway_address(), setup::NAMESPACE, self.name);
        run_command(curl.arg("--cacert").arg(self.sandbox.ca_file()).arg(url)).await;
    }
}

fn config_map(number: usize, value: &str) -> String {
    format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: app-{number}}}\ndata: {{value: {value:?}}}\n")
}

fn print_peak(sandbox: &Sandbox) -> Result<()> {
    let source = sandbox.process("source").context("no source service")?;
    println!("peak memory of source: {} MiB", Usage::of(source.pid())?.peak >> 20);
    Ok(())
}
