//! Apps with default settings, under the other faults and their users' `mistakes`. `losses` checks the deletions.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use anyhow::{Result, ensure};
use fastrand::Rng;
use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use windrose_api::work::WorkDriver;
use windrose_sandbox::{Options, Sandbox};

use super::inject::{self, FaultContext};
use super::losses::{LossChecker, WORKLOAD};
use super::mistakes::{self, CLUSTER_API, LABEL, write_with_retry};
use super::{FAULTS_PER_ROUND, env_number, fault_count, is_long, schedule};
use crate::agent::objects::{cluster_scoped, with};
use crate::support::{BINARY, Rest, eventually};

/// An app as `deploy` stores it, a rollout in Open Cluster Management's YAML, and an add-on.
const APPS: [&str; 3] = ["app", "plain", "addon"];
const ADDON_API: &str = "addon.open-cluster-management.io/v1alpha1";

#[tokio::test]
async fn mistakes_cost_no_data_under_the_driver_kube() {
    no_mistake_costs_data(WorkDriver::Kube).await;
}

#[tokio::test]
async fn mistakes_cost_no_data_under_the_driver_broker() {
    no_mistake_costs_data(WorkDriver::Broker).await;
}

async fn no_mistake_costs_data(work_driver: WorkDriver) {
    let seed = env_number("WINDROSE_FAULT_SEED", 1);
    let count = fault_count();
    println!("WINDROSE_FAULT_SEED={seed} WINDROSE_FAULTS={count}");
    let options = Options {
        clusters: if is_long() { 3 } else { 2 },
        proxies: true,
        work_driver,
        ..Options::new(BINARY)
    };
    let sandbox = &Sandbox::start(&options, |_| {}).await.unwrap();
    let hub = Rest::of(sandbox.hub());
    let history = History::record(sandbox).await;
    install(sandbox).await;
    converge(sandbox, &history, 0).await;

    let victims: Vec<_> = sandbox.processes().collect();
    let context = FaultContext {
        sandbox,
        processes: &victims,
        simulated: &[],
        note: &|text| history.0.lock().note(&text),
        revision: &|| history.0.lock().revision,
    };
    let targets = schedule::Targets { placements: APPS.map(String::from).into(), ..context.targets() };
    let mut rng = Rng::with_seed(seed);
    let mut done = BTreeMap::new();
    for (round, before) in (1..).zip((0..count).step_by(FAULTS_PER_ROUND)) {
        let faults = schedule::round(&mut rng, FAULTS_PER_ROUND.min(count - before), &targets);
        let [during_faults, after_faults, after_restore] = [0, 1, 2].map(|step| 3 * round + step);
        let all_begun = CancellationToken::new();
        tokio::join!(inject::inject(&context, &faults, &all_begun), upgrade(&hub, during_faults));
        faults.iter().for_each(|fault| *done.entry(fault.kind).or_insert(0) += 1);
        // This version follows every removal that the faults have set off.
        upgrade(&hub, after_faults).await;
        converge(sandbox, &history, after_faults).await;

        let removals = history.0.lock().losses.removals;
        history.0.lock().note("FAULT restore");
        let deleted = mistakes::delete_crds_and_restore(&hub, &mut rng, round % 2 == 1).await;
        history.0.lock().note(&format!("OVER restore of {deleted:?}"));
        upgrade(&hub, after_restore).await;
        converge(sandbox, &history, after_restore).await;
        assert_eq!(
            history.0.lock().losses.removals,
            removals,
            "restoring {deleted:?} has deleted a workload"
        );
        println!("{} faults, {round} restores and {removals} removals so far", before + faults.len());
    }
    println!("{done:?}");
}

/// Beside the workload: a namespace and a claim of its own, and an object that the clusters had before.
fn template(app: &str, version: i32) -> Value {
    let inside = |kind, name, body| {
        with(&cluster_scoped("v1", kind, name, body), json!({"metadata": {"namespace": app}}))
    };
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let adopted = json!({"metadata": {"namespace": APPS[0]}, "data": {"value": "adopted"}});
    let manifests = [
        cluster_scoped("v1", "Namespace", app, json!({})),
        inside("ConfigMap", WORKLOAD, json!({"data": {"value": version.to_string()}})),
        inside("PersistentVolumeClaim", "data", json!({"spec": claim})),
        cluster_scoped("v1", "ConfigMap", "adopted", adopted),
    ];
    json!({"workload": {"manifests": manifests}})
}

/// The objects that hold the apps' templates, each with its collection.
fn templates(version: i32) -> [(String, Value); 3] {
    let rollout = |app: &str, labels: Value, strategy: Value| {
        let spec = json!({"placementRefs": [{"name": app, "rolloutStrategy": strategy}],
                          "manifestWorkTemplate": template(app, version)});
        let api = "work.open-cluster-management.io/v1alpha1";
        let body = json!({"metadata": {"labels": labels}, "spec": spec});
        let collection = format!("/apis/{api}/namespaces/default/manifestworkreplicasets");
        (collection, cluster_scoped(api, "ManifestWorkReplicaSet", app, body))
    };
    let [app, plain, addon] = APPS;
    let spec = json!({"spec": {"addonName": addon, "agentSpec": template(addon, version)}});
    [
        rollout(app, json!({"windrose.dev/app": app}), json!({"type": "All"})),
        rollout(plain, json!({}), json!({"type": "Progressive", "progressive": {"maxConcurrency": 1}})),
        (
            format!("/apis/{ADDON_API}/addontemplates"),
            cluster_scoped(ADDON_API, "AddOnTemplate", addon, spec),
        ),
    ]
}

async fn install(sandbox: &Sandbox) {
    let hub = Rest::of(sandbox.hub());
    for cluster in sandbox.clusters() {
        let api = Rest::of(cluster);
        api.create("/api/v1/namespaces", json!({"metadata": {"name": APPS[0]}})).await;
        for name in ["adopted", "theirs"] {
            let path = format!("/api/v1/namespaces/{}/configmaps", APPS[0]);
            api.create(&path, json!({"metadata": {"name": name}})).await;
        }
        let path = format!("{CLUSTER_API}/v1/managedclusters/{}", cluster.name());
        hub.merge(&path, json!({"metadata": {"labels": {LABEL: "yes"}}})).await;
    }
    for app in APPS {
        let api = "cluster.open-cluster-management.io/v1beta1";
        let placement = cluster_scoped(api, "Placement", app, json!({"spec": mistakes::selecting("yes")}));
        hub.create(&format!("/apis/{api}/namespaces/default/placements"), placement).await;
    }
    for (collection, object) in templates(0) {
        hub.create(&collection, object).await;
    }
    let name = APPS[2];
    let config = json!({"group": "addon.open-cluster-management.io", "resource": "addontemplates",
                        "defaultConfig": {"name": name}});
    let strategy = json!({"type": "Placements", "placements": [{"namespace": "default", "name": name}]});
    let spec = json!({"spec": {"supportedConfigs": [config], "installStrategy": strategy}});
    let addon = cluster_scoped(ADDON_API, "ClusterManagementAddOn", name, spec);
    hub.create(&format!("/apis/{ADDON_API}/clustermanagementaddons"), addon).await;
}

async fn upgrade(hub: &Rest, version: i32) {
    for (collection, object) in templates(version) {
        let path = format!("{collection}/{}", object["metadata"]["name"].as_str().unwrap());
        write_with_retry(hub, Method::PATCH, &path, Some(json!({"spec": object["spec"]}))).await;
    }
}

/// Waits until every cluster runs this version of every app. Fails at once if the history has broken a promise.
async fn converge(sandbox: &Sandbox, history: &History, version: i32) {
    for (cluster, app) in sandbox.clusters().iter().flat_map(|cluster| APPS.map(|app| (cluster, app))) {
        let api = Rest::of(cluster);
        eventually(async || -> Result<()> {
            let violations = history.0.lock().violations.join("\n");
            assert!(violations.is_empty(), "{violations}");
            let found =
                api.get(&format!("/api/v1/namespaces/{app}/configmaps/{WORKLOAD}")).await?["data"].take();
            ensure!(
                found["value"] == version.to_string().as_str(),
                "{} has {found} of {app}, not {version}",
                cluster.name()
            );
            Ok(())
        })
        .await;
    }
}

/// Follows etcd, since a watch on an API server loses events when that restarts.
struct History(
    Arc<Mutex<ObservedHistory>>,
    #[expect(dead_code, reason = "dropping it ends the task")] AbortOnDropHandle<()>,
);

/// What the [`History`] has seen so far.
struct ObservedHistory {
    losses: LossChecker,
    revision: i64,
    violations: Vec<String>,
    log: File,
}

impl History {
    async fn record(sandbox: &Sandbox) -> Self {
        let mut writes = sandbox.process_group().etcd_client().await.unwrap().watch().await.unwrap();
        let log = File::create(sandbox.dir().join("logs/history.log")).unwrap();
        let state = Arc::new(Mutex::new(ObservedHistory {
            losses: LossChecker::of(&APPS),
            revision: 0,
            violations: Vec::new(),
            log,
        }));
        let shared = state.clone();
        let recorder = tokio::spawn(async move {
            let error = loop {
                match writes.next().await {
                    Ok(batch) => batch.iter().for_each(|write| shared.lock().add(write)),
                    Err(error) => break error,
                }
            };
            shared.lock().violations.push(format!("the history broke: {error:#}"));
        });
        Self(state, AbortOnDropHandle::new(recorder))
    }
}

impl ObservedHistory {
    fn add(&mut self, write: &windrose_sandbox::EtcdWrite) {
        self.revision = write.revision;
        if write.value.is_none() && !write.key.contains("/leases/") {
            self.note(&format!("deleted {}", write.key));
        }
        if let Err(violation) = self.losses.observe(&write.key, write.value.is_some()) {
            self.note(&format!("VIOLATION: {violation}"));
            self.violations.push(violation);
        }
    }

    fn note(&mut self, text: &str) {
        writeln!(self.log, "{:.3} {} {text}", jiff::Timestamp::now(), self.revision).unwrap();
    }
}
