use std::collections::BTreeMap;

use serde_json::json;

use super::*;

const LIMIT: usize = 100;

/// Like `d1:40`: a CRD (d), ConfigMap (c) or Deployment (w), and its size.
fn object(text: &str) -> AppObject {
    let (name, bytes) = text.split_once(':').unwrap();
    let (api_version, kind) = match &name[..1] {
        "d" => ("apiextensions.k8s.io/v1", "CustomResourceDefinition"),
        "c" => ("v1", "ConfigMap"),
        _ => ("apps/v1", "Deployment"),
    };
    let manifest = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
    AppObject { bytes: bytes.parse().unwrap(), ..AppObject::new(manifest) }
}

fn name(object: &AppObject) -> &str {
    &object.identity.0[3]
}

/// Deploys each app in order, with `true` if the one before has become complete, and describes the last plan.
fn after(history: &[(&str, bool)]) -> String {
    let mut parts = Vec::new();
    for (app, is_complete) in history {
        parts = plan("app", app.split(' ').map(object).collect(), &parts, *is_complete, LIMIT).parts;
    }
    let spell = |object: &AppObject| {
        if object.is_leftover { format!("({})", name(object)) } else { name(object).to_owned() }
    };
    let parts = parts.iter().map(|part| part.objects.iter().map(spell).collect::<Vec<_>>().join(" "));
    parts.collect::<Vec<_>>().join(" | ")
}

#[test]
fn an_app_that_fits_is_one_part_and_a_larger_one_has_its_crds_first() {
    assert_eq!(after(&[("w1:30 c1:30 d1:40", true)]), "d1 c1 w1");
    assert_eq!(after(&[("w1:30 c1:30 d1:60 d2:60", true)]), "d1 | d2 | c1 w1");
}

#[test]
fn an_object_stays_in_its_part_when_the_app_shrinks() {
    assert_eq!(after(&[("w1:30 d1:90", true), ("w1:10 d1:10", true)]), "d1 | w1");
}

#[test]
fn what_leaves_an_earlier_part_stays_until_the_app_is_complete() {
    let old = "w1:50 c1:90";
    let new = "w1:50 c2:20";
    assert_eq!(after(&[(old, true), (new, true)]), "(c1) | c2 w1");
    assert_eq!(after(&[(old, true), (new, true), (new, false)]), "(c1) | c2 w1");
    assert_eq!(after(&[(old, true), (new, true), (new, true)]), "c2 w1");
    assert_eq!(after(&[(old, true), (new, true), (old, true)]), "c1 | w1");
}

#[test]
fn a_new_config_goes_before_the_workloads_that_may_need_it() {
    assert_eq!(after(&[("w1:60 w2:60", true), ("w1:60 w2:60 c1:10", true)]), "c1 w1 | w2");
}

#[test]
fn the_last_part_is_never_empty() {
    assert_eq!(after(&[("w1:30 d1:90", true), ("d1:90", true)]), "d1 | d1");
}

#[test]
fn in_any_history_objects_only_move_to_the_front_and_every_part_fits() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..300 {
        let mut stored = Vec::<Part>::new();
        let mut sizes = BTreeMap::new();
        for _ in 0..12 {
            for _ in 0..random.usize(1..6) {
                let name = format!("{}{}", random.choice(["d", "c", "w"]).unwrap(), random.u8(..4));
                if sizes.len() < 2 || sizes.remove(&name).is_none() || random.bool() {
                    sizes.insert(name, random.usize(1..=LIMIT).min(random.usize(1..=LIMIT)));
                }
            }
            let wanted: Vec<_> = sizes.iter().map(|(name, size)| object(&format!("{name}:{size}"))).collect();
            let is_complete = random.bool();
            let next = plan("app", wanted.clone(), &stored, is_complete, LIMIT);
            check(&wanted, &stored, is_complete, &next);

            let tidied = plan("app", wanted.clone(), &next.parts, true, LIMIT);
            assert!(!tidied.has_leftovers, "{tidied:?}");
            assert_eq!(tidied.parts != next.parts, next.has_leftovers, "{next:?} then {tidied:?}");
            stored = next.parts;
        }
    }
}

fn check(wanted: &[AppObject], stored: &[Part], is_complete: bool, next: &PartPlan) {
    let holds = |part: &Part, object: &AppObject| {
        part.objects.iter().any(|member| member.identity == object.identity)
    };
    let home = |object: &AppObject| next.parts.iter().position(|part| holds(part, object)).unwrap();
    assert_eq!(next.parts.last().unwrap().name, "app");
    assert!(next.parts.iter().all(|part| (1..=LIMIT).contains(&part.bytes())), "{next:?}");
    assert!(is_complete || next.obsolete.is_empty());
    for object in wanted {
        assert!(next.parts[home(object)].objects.contains(object));
        assert!(
            wanted.iter().all(|other| other.stage() <= object.stage() || home(other) >= home(object)),
            "{next:?}"
        );
        let Some(old) = stored.iter().find(|part| holds(part, object)) else { continue };
        let still_there = next.parts.iter().position(|part| part.name == old.name);
        assert!(still_there.is_some_and(|old| home(object) <= old), "{} in {next:?}", name(object));
    }
}
