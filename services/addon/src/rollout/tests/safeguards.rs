//! Pause and rollout gates. The cluster `b` is the first decision group, and `c` the second.

use windrose_api::addon::ROLLOUT_SUSPENDED;
use windrose_api::cluster::{ADDON_NAME_LABEL, GROUP_INDEX_LABEL};

use super::*;
use crate::render::HASHES_ANNOTATION;

/// An add-on with a manager of its own, which has hashed the config `s` as `hash`.
fn gated(mut gate: Value, hash: &str) -> Cache {
    gate["name"] = "g".into();
    gate["after"] = json!({"groupIndex": 0});
    let entry = json!({"rolloutStrategy": {"type": "ProgressivePerGroup", "gates": [gate]}});
    let mut cache = placed(&[("bc", entry)], &[settings("s")]);
    for (name, cluster, index) in [("pbc", "b", "0"), ("pbc-2", "c", "1")] {
        let decision = json!({"metadata": {"labels": {PLACEMENT_LABEL: "pbc", GROUP_INDEX_LABEL: index}},
            "status": {"decisions": [{"clusterName": cluster, "reason": ""}]}});
        let change = WatchEvent::Seen(Key::new("n", name), read(&decision));
        cache.placements.selections.update_decision(change, Timestamp::UNIX_EPOCH);
    }
    complete_canary(&mut cache, hash);
    cache
}

/// Changes the config's content, and has `b` run it.
fn complete_canary(cache: &mut Cache, hash: &str) {
    let version = json!({"namespace": "n", "name": "s", "specHash": hash});
    let mut reference = settings("s");
    reference["desiredConfig"] = version.clone();
    let status = &mut addon(cache).status;
    status.default_config_references = vec![read(&reference)];
    status.install_progressions.iter_mut().for_each(|progression| progression.config_references.clear());
    reference["lastAppliedConfig"] = version;
    let conditions = conditions("Progressing=False/Completed");
    cache.put_instance("b", json!({"status": {"configReferences": [reference], "conditions": conditions}}));
}

fn addon(cache: &mut Cache) -> &mut CachedAddon {
    Arc::make_mut(cache.addons.get_mut("a").unwrap())
}

/// Reconciles once. Returns the clusters that may start, and the placement's condition without its counts.
fn reconcile(cache: &mut Cache, now: Timestamp) -> String {
    let decision = decide(cache, &cache.addons["a"], now).unwrap();
    let condition = decision.status.install_progressions[0].conditions.get(PROGRESSING).unwrap();
    let cause = condition.message.rsplit("completed").next().unwrap();
    let outcome = format!("[{}] {} {cause}", clusters_with(&decision, may_start), condition.reason);
    addon(cache).status = decision.status;
    outcome.replace(" ; ", " ").trim().to_owned()
}

#[test]
fn an_approval_opens_a_gate_for_the_configs_that_it_names_and_no_others() {
    let mut cache = gated(json!({"approval": true}), "1");
    assert_eq!(reconcile(&mut cache, NOW), "[] Waiting gate g is shut: it needs approval");
    assert_eq!(clusters_with(&decided(&cache), |assignment| assignment.install), "b");

    let revision = addon(&mut cache).status.install_progressions[0].revision().unwrap().to_owned();
    let approval = json!({"revision": revision, "gate": "g", "approvedBy": "approver"});
    addon(&mut cache).spec.install.approvals = vec![read(&approval)];
    assert_eq!(reconcile(&mut cache, NOW), "[c] Progressing");
    let gate = &addon(&mut cache).status.install_progressions[0].gates[0];
    assert_eq!((gate.approved_by.as_deref(), gate.passed_time.is_some()), (Some("approver"), true));

    complete_canary(&mut cache, "2");
    assert_eq!(reconcile(&mut cache, NOW), "[] Waiting gate g is shut: it needs approval");
}

#[test]
fn a_wait_counts_from_the_recorded_time_and_a_timeout_fails_the_rollout() {
    let at = |second| Timestamp::constant(second, 0);
    let mut cache = gated(json!({"wait": "1m"}), "1");
    assert_eq!(decided(&cache).recheck, Some(at(1060)));
    assert!(reconcile(&mut cache, NOW).starts_with("[] Waiting gate g waits until"));
    assert_eq!(reconcile(&mut cache, at(1060)), "[c] Progressing");

    let mut cache = gated(json!({"approval": true, "timeout": "1m"}), "1");
    reconcile(&mut cache, NOW);
    assert_eq!(reconcile(&mut cache, at(1060)), "[] Failed gate g has timed out: it needs approval");
}

#[test]
fn a_check_reads_the_feedback_of_the_clusters_own_works_with_the_current_configs() {
    for (namespace, hash, errors, expected) in [
        ("b", "1", 0, "[c] Progressing"),
        ("b", "1", 9, "[] Waiting gate g is shut: its check is false"),
        ("b", "0", 0, "[] Waiting gate g is shut: its check cannot be evaluated"),
        ("c", "1", 0, "[] Waiting gate g is shut: its check cannot be evaluated"),
    ] {
        let mut cache = gated(json!({"check": "clusters.all(c, c.healthy && c.feedback.errors < 5)"}), "1");
        let hashes = json!({"addondeploymentconfigs.addon.open-cluster-management.io/n/s": hash}).to_string();
        let values = json!([{"name": "errors", "fieldValue": {"type": "Integer", "integer": errors}}]);
        let manifest = json!({"resourceMeta": {"ordinal": 0}, "statusFeedback": {"values": values}});
        let work = json!({
            "metadata": {"namespace": namespace, "name": "w", "uid": "w", "resourceVersion": "1", "generation": 1,
                "creationTimestamp": NOW,
                "labels": {ADDON_NAME_LABEL: "a", "open-cluster-management.io/addon-namespace": "b"},
                "annotations": {HASHES_ANNOTATION: hashes}},
            "spec": {},
            "status": {"conditions": conditions("Applied=True Available=True"),
                "resourceStatus": {"manifests": [manifest]}}});
        cache.works.set(Key::new(namespace, "w"), Some((Key::new("b", "a"), read(&work))));
        let outcome = reconcile(&mut cache, NOW);
        assert!(outcome.starts_with(expected), "{namespace} {hash} {errors}: {outcome}");
    }
}

#[test]
fn a_gate_that_cannot_be_honoured_blocks_the_rollout() {
    let outcome = reconcile(&mut gated(json!({"approval": true}), ""), NOW);
    assert!(outcome.starts_with("[] Blocked the gates need the hash of AddOnDeploymentConfig"), "{outcome}");

    let gates = json!([{"name": "g", "approval": true}]);
    for (r#type, defaults, problem) in
        [("All", vec![settings("s")], "need the type"), ("ProgressivePerGroup", vec![], "need a config")]
    {
        let cache = placed(&[("b", json!({"rolloutStrategy": {"type": r#type, "gates": gates}}))], &defaults);
        assert_eq!(clusters_with(&decided(&cache), may_start), "");
        let object = json!({"spec": cache.addons["a"].spec});
        assert!(
            crate::lint::check(&object).unwrap_err().contains(&format!("rolloutStrategy.gates: {problem}"))
        );
    }

    let mut cache = gated(json!({"approval": true}), "1");
    addon(&mut cache).spec.install.install_strategy.r#type = windrose_api::addon::InstallType::Manual;
    let decision = decided(&cache);
    assert_eq!(clusters_with(&decision, may_start), "");
    assert_eq!(decision.status.conditions.get(ROLLOUT_SUSPENDED).unwrap().reason, "Blocked");
}

#[test]
fn a_pause_starts_no_cluster_under_any_strategy_and_lets_a_started_one_go_on() {
    let one_by_one =
        json!({"rolloutStrategy": {"type": "Progressive", "progressive": {"maxConcurrency": 1}}});
    for (entry, resumed) in [(json!({}), "[bc] Progressing"), (one_by_one, "[b] Progressing")] {
        let mut cache = placed(&[("bc", entry)], &[settings("s")]);
        addon(&mut cache).spec.install.paused = Some(true);
        assert_eq!(reconcile(&mut cache, NOW), "[] Paused the add-on is paused");
        assert!(addon(&mut cache).status.conditions.is_true(ROLLOUT_SUSPENDED));
        addon(&mut cache).spec.install.paused = None;
        assert_eq!(reconcile(&mut cache, NOW), resumed);
        assert!(addon(&mut cache).status.conditions.is_empty());
    }

    let mut cache = gated(json!({"wait": "0s"}), "1");
    reconcile(&mut cache, NOW);
    addon(&mut cache).spec.install.paused = Some(true);
    assert_eq!(reconcile(&mut cache, NOW), "[c] Progressing");

    cache.put_addon(&json!({"paused": true}));
    assert_eq!(clusters_with(&decided(&cache), may_start), "");
}

#[test]
fn a_pause_puts_off_a_removal() {
    let mut cache = placed(&[("bcd", json!({}))], &[settings("s")]);
    for cluster in ["b", "c", "d", "e"] {
        cache.clusters.insert(cluster.into(), cache.clusters["c"].clone());
        cache.put_instance(cluster, configured("Progressing=False/Completed", true));
    }
    for (paused, removals) in [(true, 0), (false, 1)] {
        addon(&mut cache).spec.install.paused = Some(paused);
        assert_eq!(decided(&cache).removals.len(), removals);
    }
}
