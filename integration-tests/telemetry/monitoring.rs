//! The scrape configuration, the alerts and the dashboard, against a real Prometheus.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::process::Command;
use windrose_sandbox::{Process, ProcessGroup, Sandbox, Tool};

use super::{items, text};
use crate::deploy::{application, label};
use crate::support::{Cli, Rest, config_map, eventually, sandbox};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../observability");

#[tokio::test]
async fn promtool_accepts_the_rules_and_each_alert_fires_when_it_should() {
    let promtool = Tool::Promtool.find().await.unwrap();
    for args in ["check rules alerts.yaml", "test rules alerts.test.yaml"] {
        let output =
            Command::new(&promtool).args(args.split(' ')).current_dir(FOLDER).output().await.unwrap();
        assert!(output.status.success(), "promtool {args}: {output:?}");
    }
    let tests = read("alerts.test.yaml");
    for alert in read("alerts.yaml").lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("alertname: {alert}\n")), "{alert} has no test");
    }
}

#[tokio::test]
async fn every_query_names_metrics_and_labels_that_the_services_expose() {
    let sandbox = sandbox().await;
    let process_group = ProcessGroup::new().unwrap();
    label(sandbox, "cluster1", "watched=yes").await;
    Cli(sandbox).run("apply -f -", &application("watched", &[config_map("watched", "1")])).await.unwrap();
    Cli(sandbox).ok("rollout status watched --timeout 3m").await;
    let prometheus = Prometheus::watching(sandbox, &process_group).await;

    let dashboard: Value = serde_json::from_str(&read("dashboard.json")).unwrap();
    let targets = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    let panels = targets.map(|target| {
        (text(&target["expr"]).replace("$__rate_interval", "5m"), text(&target["legendFormat"]))
    });
    let rules = eventually(async || prometheus.get("rules", &[]).await).await;
    let rules = items(&rules["groups"]).flat_map(|group| items(&group["rules"]));
    let alerts = rules.map(|rule| (text(&rule["query"]).to_owned(), text(&rule["annotations"]["summary"])));
    let panels: Vec<_> = panels.collect();
    let alerts: Vec<_> = alerts.collect();
    assert!(!panels.is_empty() && !alerts.is_empty());

    for (query, caption) in panels.iter().chain(&alerts) {
        let metrics: Vec<_> =
            words(query).filter(|word| word.starts_with("windrose_") || *word == "up").collect();
        assert!(!metrics.is_empty(), "{query} names no metric");
        for metric in metrics {
            eventually(async || {
                let series = prometheus.get("series", &[("match[]", metric)]).await?;
                ensure!(series[0].is_object(), "nothing exposes {metric}");
                for label in labels_in(query, caption) {
                    ensure!(
                        items(&series).any(|labels| labels[label].is_string()),
                        "{metric} has no label {label}"
                    );
                }
                Ok(())
            })
            .await;
        }
        prometheus.get("query", &[("query", query)]).await.unwrap();
    }

    let count = sandbox.processes().count().to_string();
    eventually(async || {
        let answer = prometheus.get("query", &[("query", "count(windrose_build_info)")]).await?;
        ensure!(answer["result"][0]["value"][1] == count, "{answer}, of {count} processes");
        Ok(())
    })
    .await;
    for process in sandbox.processes() {
        let exposition = process.admin_get("/metrics").await.unwrap();
        assert!(!exposition.contains("cluster1") && !exposition.contains("watched"), "{exposition}");
    }
}

/// The labels in `by (…)`, `on (…)` and `{…}` of a query, and in `{{…}}` of its caption.
fn labels_in<'a>(query: &'a str, caption: &'a str) -> BTreeSet<&'a str> {
    let between = |text: &'a str, open: &'static str, close: char| {
        text.split(open).skip(1).filter_map(move |rest| rest.split(close).next())
    };
    let grouped = ["by (", "by(", "on (", "on("].into_iter().flat_map(|open| between(query, open, ')'));
    let matched = between(query, "{", '}')
        .flat_map(|matchers| matchers.split(','))
        .filter_map(|matcher| words(matcher).next());
    let shown = between(caption, "{{", '}').filter_map(|placeholder| words(placeholder).last());
    grouped.flat_map(words).chain(matched).chain(shown).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

struct Prometheus {
    client: kube::Client,
    _process: Process,
}

impl Prometheus {
    /// Gives each process a pod on the hub, as the operator labels them, for Prometheus to discover.
    async fn watching(sandbox: &Sandbox, process_group: &ProcessGroup) -> Self {
        let hub = Rest::of(sandbox.hub());
        let pods = "/api/v1/namespaces/monitored/pods";
        hub.create("/api/v1/namespaces", json!({"metadata": {"name": "monitored"}})).await;
        for process in sandbox.processes() {
            let name = process.name();
            let admin = process.admin_address().unwrap();
            let labels = json!({"app.kubernetes.io/name": name, "app.kubernetes.io/part-of": "windrose"});
            let ports = json!([{"name": "admin", "containerPort": admin.port()}]);
            let spec = json!({"containers": [{"name": "windrose", "image": "windrose", "ports": ports}]});
            hub.create(pods, json!({"metadata": {"name": name, "labels": labels}, "spec": spec})).await;
            let status = json!({"phase": "Running", "podIP": admin.ip(), "podIPs": [{"ip": admin.ip()}]});
            hub.merge(&format!("{pods}/{name}/status"), json!({"status": status})).await;
        }
        let from_outside =
            format!("- kubeconfig_file: {}\n        role: pod", sandbox.hub().kubeconfig().display());
        let config = read("prometheus.yaml").replacen("- role: pod", &from_outside, 1).replace("30s", "2s");
        fs::write(process_group.scratch().join("prometheus.yaml"), config).unwrap();
        fs::write(process_group.scratch().join("alerts.yaml"), read("alerts.yaml")).unwrap();

        let address = process_group.reserve_address().unwrap();
        let process_spec = (process_group.program("prometheus", Tool::Prometheus.find().await.unwrap()))
            .flag("--config.file", "prometheus.yaml")
            .flag("--storage.tsdb.path", "data")
            .flag("--web.listen-address", address.to_string());
        let config = kube::Config::new(format!("http://{address}").parse().unwrap());
        Self { client: config.try_into().unwrap(), _process: process_spec.spawn().unwrap() }
    }

    async fn get(&self, what: &str, parameters: &[(&str, &str)]) -> Result<Value> {
        let escape = |text: &str| text.bytes().map(|byte| format!("%{byte:02X}")).collect::<String>();
        let pairs: Vec<_> =
            parameters.iter().map(|(key, value)| format!("{}={}", escape(key), escape(value))).collect();
        let request = http::Request::get(format!("/api/v1/{what}?{}", pairs.join("&"))).body(Vec::new())?;
        Ok(self.client.request::<Value>(request).await?["data"].take())
    }
}

fn read(file: &str) -> String {
    fs::read_to_string(Path::new(FOLDER).join(file)).unwrap()
}
