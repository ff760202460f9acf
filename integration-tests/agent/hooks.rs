//! Hooks and sync waves. `chart` compares a whole chart's with Helm's own.

use serde_json::{Value, json};

use super::case::Case;
use super::drivers::{Driver, under_each_driver};
use super::jobs::{resume, suspended};
use super::objects::*;
use crate::support::condition;

under_each_driver!(
    a_restart_neither_repeats_nor_skips_a_hook,
    delete_hooks_run_around_the_removal_and_not_before,
);

fn helm(object: &Value, events: &str, weight: i32) -> Value {
    annotated(object, json!({"helm.sh/hook": events, "helm.sh/hook-weight": weight.to_string()}))
}

fn argo(object: &Value, event: &str) -> Value {
    annotated(object, json!({"argocd.argoproj.io/hook": event}))
}

fn in_wave(object: &Value, wave: i32) -> Value {
    annotated(object, json!({"argocd.argoproj.io/sync-wave": wave.to_string()}))
}

async fn a_restart_neither_repeats_nor_skips_a_hook(driver: Driver) {
    let (case, agent) = Case::start(driver, "restarted").await;
    let brief = |name| with(&case.job(name), json!({"spec": {"ttlSecondsAfterFinished": 0}}));
    let hooks = [
        helm(&brief("first"), "pre-install", -1),
        helm(&suspended(&brief("second")), "pre-install", 0),
        helm(&suspended(&brief("third")), "post-install", 0),
    ];
    let work = case.app(&[&hooks[2], &case.map("a", "1"), &hooks[1], &hooks[0]], json!({})).await;
    for (hook, value) in [(&hooks[1], ""), (&hooks[2], "1")] {
        case.cluster.until(hook, Value::is_object).await;
        work.until("Progressing", "True").await;
        assert_eq!(case.value("a").await, value);
        agent.kill();
        resume(&case, hook).await;
        case.cluster.until(hook, |job| job["metadata"]["deletionTimestamp"].is_string()).await;
        agent.restart().await.unwrap();
    }
    case.cluster.until(&hooks[2], Value::is_null).await;
    agent.restart().await.unwrap();
    work.bump_generation().await;
    work.until("Applied", "True").await;
    case.until_runs("first second third").await;
    for hook in &hooks {
        assert!(case.cluster.get(hook).await.is_null());
    }
}

async fn delete_hooks_run_around_the_removal_and_not_before(driver: Driver) {
    let (case, _agent) = Case::start(driver, "delete-hooks").await;
    let before = helm(&suspended(&case.job("before")), "pre-delete", 0);
    let after = argo(&suspended(&case.job("after")), "PostDelete");
    let work = case.app(&[&case.map("a", "1")], json!({"lifecycle": {"hooks": [before, after]}})).await;
    work.until("Applied", "True").await;
    assert!(case.cluster.get(&before).await.is_null() && case.cluster.get(&after).await.is_null());

    case.hub.delete(&work.object).await;
    for (hook, says, value) in
        [(&before, "before: the pre-delete", "1"), (&after, "after: the PostDelete", "")]
    {
        work.until("Deleting", &format!("True WorkDeleting: Job {}/{says} hook is running", case.name)).await;
        assert_eq!(case.value("a").await, value);
        let finished = case.cluster.get(hook).await;
        // The agent would suspend the Job again, so the Job is finished before the agent can look.
        finish(&case, &finished).await;
    }
    work.until_matches(Value::is_null).await;
    assert!(case.cluster.get(&before).await.is_null() && case.cluster.get(&after).await.is_null());
}

/// Gives a suspended Job the status of one that has succeeded.
async fn finish(case: &Case, job: &Value) {
    let time = &job["metadata"]["creationTimestamp"];
    let conditions = ["SuccessCriteriaMet", "Complete"].map(|name| json!({"type": name, "status": "True"}));
    case.cluster
        .set_status(job, json!({"startTime": time, "completionTime": time, "conditions": conditions}))
        .await;
}

#[tokio::test]
async fn a_failed_pre_hook_leaves_the_running_version_until_it_is_retried() {
    let (case, agent) = Case::start(Driver::Kube, "failed-hook").await;
    let policy = json!({"helm.sh/hook-delete-policy": "hook-succeeded"});
    let account = annotated(&helm(&case.map("hook-settings", "1"), "pre-upgrade", 0), policy);
    let migrate = |tag: &str| helm(&with(&case.job("migrate"), image(tag)), "pre-upgrade", 0);
    let alert = argo(&case.job("alert"), "SyncFail");
    let first = [&account, &migrate("job:1"), &case.map("a", "1"), &case.map("old", "1")];
    let work = case.app(&first, json!({"lifecycle": {"hooks": [alert]}})).await;
    work.until("Applied", "True").await;

    work.set_manifests(&[&account, &migrate("job:broken"), &case.map("a", "2")]).await;
    let failure = condition(&work.until("Applied", "False").await, "Applied");
    assert!(failure.contains("/migrate: the pre-upgrade hook failed: Job has reached"), "{failure}");
    assert!(
        failure.contains("container app of pod migrate-") && failure.contains("exit code 1"),
        "{failure}"
    );
    case.until_runs("migrate alert").await;
    agent.restart().await.unwrap();
    assert_eq!(condition(&work.bump_generation().await, "Applied"), failure);
    assert_eq!(
        [case.value("a").await, case.value("old").await, case.value("hook-settings").await],
        ["1", "1", ""]
    );

    work.set(json!({"lifecycle": {"retry": 1}})).await;
    case.until_runs("migrate alert migrate").await;
    work.until("Applied", "False").await;
    work.apply(&[&account, &migrate("job:2"), &case.map("a", "2")]).await;
    assert_eq!(
        [case.value("a").await, case.value("old").await, case.value("hook-settings").await],
        ["2", "", ""]
    );
}

#[tokio::test]
async fn a_wave_waits_for_the_health_of_the_one_before() {
    let (case, _agent) = Case::start(Driver::Kube, "waves").await;
    let database = |tag: &str| in_wave(&with(&case.deployment("database"), image(tag)), -1);
    let hooks = [argo(&case.job("beside"), "Sync"), argo(&case.job("after"), "PostSync")];
    let late = in_wave(&case.map("late", "1"), 1);
    let work = case.app(&[&late, &hooks[1], &hooks[0], &database("db:broken")], json!({})).await;
    let status = work.until("Degraded", "True").await;
    let waits = format!("Unknown AppliedManifestWaiting: waits for Deployment {}/database", case.name);
    assert_eq!(manifest_condition(&status, 0, "Applied"), waits);
    assert!(case.cluster.get(&late).await.is_null() && case.cluster.get(&hooks[0]).await.is_null());

    work.apply(&[&late, &hooks[1], &hooks[0], &database("db:1")]).await;
    work.until("Progressing", "False").await;
    case.until_runs("beside after").await;
    assert_eq!(case.value("late").await, "1");
}

#[tokio::test]
async fn a_hook_finds_the_namespace_of_its_app_and_a_created_one_stays() {
    let (case, _agent) = Case::start(Driver::Kube, "homes").await;
    let [declared, created] = ["declared", "created"]
        .map(|name| cluster_scoped("v1", "Namespace", &format!("homes-{name}"), json!({})));
    let hook_in = |namespace: &Value| {
        with(
            &helm(&case.map("hook", "1"), "pre-install", 0),
            json!({"metadata": {"namespace": namespace["metadata"]["name"]}}),
        )
    };
    let lifecycle = json!({"lifecycle": {"createNamespace": "homes-created"}});
    let work = case.app(&[&hook_in(&declared), &hook_in(&created), &declared], lifecycle).await;
    let first_report = work.until_matches(|work| !work["status"].is_null()).await;
    assert!(condition(&first_report, "Applied").starts_with("True"), "{first_report}");
    work.remove().await;
    let stays = case.cluster.get(&created).await;
    assert_eq!((owners(&stays), &stays["status"]["phase"]), (0, &json!("Active")));
}

#[tokio::test]
async fn a_first_hook_runs_and_neither_a_new_hub_address_nor_a_new_name_runs_any() {
    let (case, agent) = Case::start(Driver::Kube, "moving").await;
    let brief = |name| with(&case.job(name), json!({"spec": {"ttlSecondsAfterFinished": 0}}));
    let web = case.deployment("web");
    let work = case.app(&[&web, &brief("plain")], json!({})).await;
    work.until("Progressing", "False").await;
    let uninstall = helm(&case.job("uninstall"), "pre-delete", 0);
    let manifests = [web.clone(), brief("plain"), helm(&brief("added"), "pre-upgrade", 0)];
    work.set(json!({"workload": {"manifests": manifests}, "lifecycle": {"hooks": [uninstall]}})).await;
    work.until("Applied", "True").await;
    case.until_runs("plain added").await;

    agent.kill();
    let (_link, route) = case.proxy();
    let _agent = case.without_leader_election(&route).start().await.unwrap();
    work.bump_generation().await;
    work.until("Progressing", "False").await;
    case.app(&[&web], json!({})).await.until("Applied", "True").await;
    work.remove().await;
    case.until_runs("plain added").await;
}

#[tokio::test]
async fn correcting_an_install_keeps_what_its_hooks_generated_and_still_finishes_it() {
    let (case, _agent) = Case::start(Driver::Kube, "corrected").await;
    let hooks = [helm(&case.job("seed"), "post-install", 0), helm(&case.job("migrate"), "pre-upgrade", 0)];
    let password = |value| helm(&case.map("password", value), "pre-install", 0);
    let web = |tag: &str| with(&case.deployment("web"), image(tag));
    let work = case.app(&[&hooks[0], &hooks[1], &password("first"), &web("app:broken")], json!({})).await;
    work.until("Degraded", "True").await;
    work.apply(&[&hooks[0], &hooks[1], &password("second"), &web("app:1")]).await;
    case.until_runs("migrate seed").await;
    assert_eq!(case.value("password").await, "first");
}

#[tokio::test]
async fn backing_out_of_a_failed_adoption_runs_no_delete_hook() {
    let (case, _agent) = Case::start(Driver::Kube, "backing-out").await;
    let release = case.cluster.create(&case.deployment("web")).await;
    let migrate = helm(&with(&case.job("migrate"), image("job:broken")), "pre-upgrade", 0);
    let uninstall = helm(&suspended(&case.job("uninstall")), "pre-delete", 0);
    let work =
        case.app(&[&case.deployment("web"), &migrate], json!({"lifecycle": {"hooks": [uninstall]}})).await;
    work.until("Applied", "False").await;
    // The hook would block the work for ever.
    work.remove().await;
    assert_eq!(case.cluster.get(&release).await["metadata"]["generation"], 1);
}

#[tokio::test]
async fn outside_an_app_a_hook_is_an_ordinary_object() {
    let (case, _agent) = Case::start(Driver::Kube, "no-app").await;
    case.applied(&[&helm(&case.map("a", "1"), "pre-upgrade", 0)], json!({})).await;
    assert_eq!(case.value("a").await, "1");
}
