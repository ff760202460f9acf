mod safeguards;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::Value;
use windrose_api::addon::{NO_DEFAULT_CONFIG, PROGRESSING};
use windrose_api::cluster::PLACEMENT_LABEL;
use windrose_api::work::REMOVAL_BLOCKED;
use windrose_controller::WatchEvent;
use windrose_hub_cache::PlacementState;

use super::*;
use crate::cache::{Assignment, ConfigAction};
use crate::testing::{NOW, conditions, hub_that_answers, queues, read, settings, with_defaults};

/// A cache with placements in the namespace `n`, which are named after their clusters: one letter for each.
fn placed(placements: &[(&str, Value)], defaults: &[Value]) -> Cache {
    let mut cache = Cache::for_tests();
    let mut listed = Vec::new();
    let long_ago = Timestamp::UNIX_EPOCH;
    for (clusters, entry) in placements {
        let name = format!("p{clusters}");
        let decisions: Value =
            clusters.chars().map(|cluster| json!({"clusterName": cluster, "reason": ""})).collect();
        let decision =
            json!({"metadata": {"labels": {PLACEMENT_LABEL: name}}, "status": {"decisions": decisions}});
        let key = Key::new("n", &*name);
        let state = PlacementState::Count(clusters.len());
        cache.placements.selections.update_placement(WatchEvent::Seen(key.clone(), state), long_ago);
        cache.placements.selections.update_decision(WatchEvent::Seen(key, read(&decision)), long_ago);
        let mut entry = entry.clone();
        (entry["namespace"], entry["name"]) = ("n".into(), name.into());
        listed.push(entry);
    }
    let mut spec = with_defaults(defaults);
    spec["installStrategy"] = json!({"type": "Placements", "placements": listed});
    cache.put_addon(&spec);
    cache
}

fn decided(cache: &Cache) -> AddonDecision {
    decide(cache, &cache.addons["a"], NOW).unwrap()
}

fn clusters_with(decision: &AddonDecision, predicate: impl Fn(&Assignment) -> bool) -> String {
    decision
        .assignments
        .by_cluster
        .iter()
        .filter(|(_, assignment)| predicate(assignment))
        .map(|(name, _)| &**name)
        .collect()
}

fn may_start(assignment: &Assignment) -> bool {
    assignment.action.may_start()
}

/// An instance that has been given the deployment config `s`.
fn configured(condition_text: &str, is_applied: bool) -> Value {
    let mut reference = settings("s");
    let version = json!({"namespace": "n", "name": "s", "specHash": ""});
    reference["lastAppliedConfig"] = json!(is_applied.then_some(&version));
    reference["desiredConfig"] = version;
    json!({"status": {"configReferences": [reference], "conditions": conditions(condition_text)}})
}

#[test]
fn an_add_on_is_managed_unless_its_lifecycle_says_otherwise() {
    for (lifecycle, expected) in [(None, true), (Some("addon-manager"), true), (Some("self"), false)] {
        let annotations = lifecycle.map(|value| json!({"addon.open-cluster-management.io/lifecycle": value}));
        let addon: CachedAddon = read(&json!({"metadata": {"annotations": annotations}, "spec": {}}));
        assert_eq!(addon.is_managed, expected, "{lifecycle:?}");
    }
}

#[test]
fn placements_install_on_the_union_and_remove_the_rest_without_changing_it_first() {
    let mut cache = placed(&[("bc", json!({})), ("cd", json!({}))], &[]);
    cache.put_instance("e", json!({}));
    let decision = decided(&cache);
    assert_eq!(clusters_with(&decision, |assignment| assignment.install), "bcd");
    assert_eq!(clusters_with(&decision, may_start), "bcd");
    assert!(decision.removals.iter().map(|(name, _)| &**name).eq(["e"]));
    assert!(
        decision.status.install_progressions.iter().map(|progression| &progression.name).eq(["pbc", "pcd"])
    );
}

#[test]
fn a_large_removal_is_blocked_until_it_is_confirmed_and_a_restored_add_on_stays() {
    let confirmation = json!({"clusters": ["d", "e"], "expires": Timestamp::constant(1001, 0)});
    let restored = json!({"finalizers": [windrose_api::addon::KEEP_WORKS_FINALIZER]});
    for (selected, strategy, metadata, expected) in [
        ("bcd", json!({}), json!({}), "e"),
        ("bc", json!({}), json!({}), "TooManyClusters"),
        ("", json!({}), json!({}), "LastCopy"),
        ("bc", json!({"confirmRemoval": confirmation}), json!({}), "de"),
        ("", json!({"maxRemovals": "100%"}), json!({}), "bcde"),
        ("bcd", json!({"maxRemovals": 0}), json!({}), "MaxRemovals"),
        ("bcd", json!({}), restored, "Restored"),
    ] {
        let mut cache = placed(&[(selected, json!({}))], &[settings("s")]);
        let mut spec = json!(cache.addons["a"].spec);
        spec["installStrategy"].as_object_mut().unwrap().extend(strategy.as_object().unwrap().clone());
        cache.put_addon(&spec);
        for cluster in ["b", "c", "d", "e"] {
            cache.clusters.insert(cluster.into(), cache.clusters["c"].clone());
            let mut instance = configured("Progressing=False/Completed", true);
            instance["metadata"] = metadata.clone();
            cache.put_instance(cluster, instance);
        }
        let AddonDecision { removals, status, .. } = decided(&cache);
        let blocked = status.conditions.get(REMOVAL_BLOCKED).map(|condition| condition.reason.as_str());
        let outcome: String = removals.iter().map(|(name, _)| &**name).chain(blocked).collect();
        assert_eq!(outcome, expected, "{selected} with {strategy}");
    }
}

#[test]
fn a_manual_add_on_is_neither_installed_nor_removed_nor_rolled_out() {
    let mut cache = placed(&[("bc", json!({}))], &[]);
    cache.put_addon(&json!({"installStrategy": {"placements": [{"namespace": "n", "name": "pbc"}]}}));
    cache.put_instance("d", json!({}));
    cache.put_instance("e", json!({}));
    let decision = decided(&cache);
    assert_eq!(
        [clusters_with(&decision, |assignment| assignment.install), clusters_with(&decision, may_start)],
        ["", "de"]
    );
    assert!(decision.removals.is_empty() && decision.status.install_progressions.is_empty());
}

#[test]
fn the_status_lists_the_defaults_with_the_hashes_of_those_that_exist() {
    let mut cache = Cache::for_tests();
    let none = json!({"group": "", "resource": "secrets", "namespace": "", "name": NO_DEFAULT_CONFIG});
    let defaults = [cache.put_template("t", &[], &json!([])), settings("missing"), none];
    cache.put_addon(&with_defaults(&defaults));
    let references = decided(&cache).status.default_config_references;
    let listed = references.iter().flat_map(|reference| &reference.desired_config);
    assert!(
        listed.map(|version| (&*version.name.name, version.spec_hash.len())).eq([("missing", 0), ("t", 64)])
    );
}

#[test]
fn a_level_replaces_the_whole_list_of_a_kind_and_no_other_kind() {
    let other = json!({"group": "", "resource": "secrets", "namespace": "n", "name": "kept"});
    let first = [settings("1"), settings("2")];
    let last = [settings("4"), settings("3"), settings("4")];
    let placements = [("bc", json!({"configs": first})), ("c", json!({"configs": last}))];
    let decision = decided(&placed(&placements, &[settings("default"), other]));
    for (cluster, expected) in [("b", ["kept", "1", "2"]), ("c", ["kept", "4", "3"])] {
        let ConfigAction::Apply { configs, .. } = &decision.assignments.by_cluster[cluster].action else {
            panic!("{cluster} keeps its configs")
        };
        assert!(configs.iter().map(|config| &config.version.name.name).eq(expected), "{configs:?}");
    }
}

#[test]
fn max_concurrency_defaults_to_the_placements_group_size() {
    let progressive = |settings| json!({"rolloutStrategy": {"type": "Progressive", "progressive": settings}});
    for (entry, group_size, expected) in [
        (json!({}), Some(2), "bcd"),
        (progressive(json!({})), None, "bcd"),
        (progressive(json!({})), Some(2), "bc"),
        (progressive(json!({"maxConcurrency": 1})), Some(2), "b"),
    ] {
        let mut cache = placed(&[("bcd", entry.clone())], &[settings("s")]);
        cache
            .placements
            .group_sizes
            .extend(group_size.map(|size| (Key::new("n", "pbcd"), IntOrString::Int(size))));
        assert_eq!(clusters_with(&decided(&cache), may_start), expected, "{entry}");
    }
}

#[test]
fn a_clusters_condition_decides_the_rollout_and_starts_its_timers() {
    let strategy = json!({"maxConcurrency": 1, "progressDeadline": "45s", "minSuccessTime": "30s"});
    let entry = json!({"rolloutStrategy": {"type": "Progressive", "progressive": strategy}});
    for (condition_text, is_applied, reason, recheck) in [
        ("Progressing=True/Progressing", false, "Progressing", Some(1025)),
        ("Progressing=False/Completed", false, "Progressing", Some(1025)),
        ("Progressing=False/Completed", true, "Progressing", Some(1010)),
        ("Progressing=False/Failed", false, "Failed", None),
    ] {
        let mut cache = placed(&[("bc", entry.clone())], &[settings("s")]);
        cache.put_instance("b", configured(condition_text, is_applied));
        let decision = decided(&cache);
        let condition = decision.status.install_progressions[0].conditions.get(PROGRESSING).unwrap();
        assert_eq!(
            (&*condition.reason, decision.recheck.map(|time| time.as_second())),
            (reason, recheck),
            "{condition_text}"
        );
        assert!(!clusters_with(&decision, may_start).contains('c'), "{condition_text}");
    }
}

#[test]
fn a_rollout_completes_with_its_last_cluster_and_never_with_none() {
    for (clusters, expected) in [
        ("", "true Progressing: 0 of 0 clusters have completed"),
        ("bc", "true Progressing: 1 of 2 clusters have completed"),
        ("b", "false Completed: 1 of 1 clusters have completed"),
    ] {
        let mut cache = placed(&[(clusters, json!({}))], &[settings("s")]);
        cache.put_instance("b", configured("Progressing=False/Completed", true));
        let progression = decided(&cache).status.install_progressions.remove(0);
        let condition = progression.conditions.get(PROGRESSING).unwrap();
        let config = &progression.config_references[0];
        assert_eq!(format!("{} {}: {}", condition.is_true(), condition.reason, condition.message), expected);
        let reached = config.desired_config.clone().filter(|_| !condition.is_true());
        assert_eq!([&config.last_applied_config, &config.last_known_good_config], [&reached; 2]);
    }
}

#[tokio::test]
async fn a_replica_that_takes_over_assigns_nothing_from_a_stale_cache() {
    let cache = Mutex::new(Cache::for_tests());
    cache.lock().put_addon(&json!({}));
    for (hub, assigns) in [(hub_that_answers(409, "Conflict"), false), (hub_that_answers(200, ""), true)] {
        AddonReconciler::new(&hub, &cache, &queues()).reconcile("a".into()).await.unwrap();
        assert_eq!(cache.lock().assignments.contains("a"), assigns);
    }
}
