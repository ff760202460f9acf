use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use windrose_api::work::ManifestWorkStatus;
use windrose_controller::{Key, WatchEvent};
use windrose_hub_cache::{CachedWork, WorkReport};
use windrose_render::{ClusterFacts, RenderedWorks, Renderer, Revision};
use windrose_rollout::Progress;

use super::*;

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
/// The generation that `NOW` gives.
const FIRST: i64 = 64_310_400;

fn replica_set() -> Key {
    Key::new("shop", "web.v2")
}

fn name(cluster: &str) -> Arc<str> {
    cluster.into()
}

fn assignment(revision: &str) -> WorkAssignment {
    WorkAssignment {
        revision: revision.into(),
        started: NOW,
        set_uid: "set".into(),
        ..WorkAssignment::default()
    }
}

fn plan_of(clusters: &[&str]) -> PlanShard {
    let mut plan = PlanShard::default();
    let mut editor = plan.edit(0, NOW);
    clusters.iter().for_each(|cluster| editor.start(&name(cluster), assignment("r1"), None));
    plan
}

fn stored(mut object: Value) -> Result<Shard, String> {
    object["metadata"]["creationTimestamp"] = json!(NOW);
    serde_json::from_value(object).map_err(|error| error.to_string())
}

fn shard<T: ShardContent>(part: impl std::fmt::Display, content: &T) -> Shard {
    stored(json!(shard::to_config_map(&replica_set(), &part.to_string(), content).unwrap())).unwrap()
}

/// `conditions` is like `Applied=True Available=False`.
fn status(conditions: &str, generation: i64, feedback: &str) -> ManifestWorkStatus {
    let condition = |text: &str| {
        let (r#type, status) = text.split_once('=').unwrap();
        json!({"type": r#type, "status": status, "reason": "Why", "message": format!("{text}!"),
               "observedGeneration": generation, "lastTransitionTime": NOW + SignedDuration::from_secs(7)})
    };
    let conditions: Vec<_> = conditions.split_whitespace().map(condition).collect();
    let values = json!([{"name": "text", "fieldValue": {"type": "String", "string": feedback}}]);
    let manifest = json!({"resourceMeta": {"ordinal": 0, "kind": "Job", "namespace": "ns", "name": "j"},
                          "conditions": conditions, "statusFeedback": {"values": values}});
    serde_json::from_value(json!({"conditions": conditions, "resourceStatus": {"manifests": [manifest]}}))
        .unwrap()
}

fn cluster_report(conditions: &str, generation: i64, (epoch, sequence): (i64, i64)) -> ClusterReport {
    ClusterReport::of(
        &status(conditions, generation, "x"),
        generation,
        false,
        ReportOrder::new(Some(epoch), sequence),
    )
}

fn work(cluster: &str, plan: &PlanShard, status_shard: &StatusShard) -> PlannedWork {
    let index =
        ShardIndex::from_iter([shard(bucket_of(cluster), plan), shard(bucket_of(cluster), status_shard)]);
    index.on_cluster(cluster).next().unwrap()
}

#[test]
fn shards_of_version_1_open_whole() {
    let plan = r#"{"highest":9,"works":[{"shared":{"generation":9,"revision":"r1","placement":"all",
        "started":"2027-01-15T08:00:00Z","setUid":"set","setGeneration":2,"labels":{"team":"a"},"trace":"t",
        "released":true,"deleted":"2027-01-15T08:00:01Z"},"clusters":{"a":null,
        "b":{"inputs":{"rules":[1],"values":["eu",null],"share":3},"content":"c1"}}}]}"#;
    let status_shard = r#"{"works":[{"shared":{"generation":9,"state":"Failed","flags":{"reported":true,
        "applied":false,"available":false,"progressing":false,"degraded":false},"cause":{"object":{"group":"",
        "kind":"Job","namespace":"ns","name":"j"},"message":"no"},"feedback":[{"object":{"group":"",
        "kind":"Job","namespace":"ns","name":"j"},"values":[{"name":"n","fieldValue":{"type":"Integer",
        "integer":1}}]}],"trace":"t"},"clusters":{"a":[1,2,3]}}]}"#;
    let revision = r#"{"manifestWorkTemplate":{"workload":{"manifests":[{"kind":"Job"}]}}}"#;
    let work = "web-v2-4305ac7db21e625f";
    assert_eq!((work_name(&replica_set()).as_str(), bucket_of("a"), bucket_of("cluster1")), (work, 10, 1));
    for (kind, part, content) in
        [("plan", "10", plan), ("status", "10", status_shard), ("revision", "r1", revision)]
    {
        let object = json!({
            "apiVersion": "v1", "kind": "ConfigMap",
            "metadata": {
                "name": format!("windrose-{kind}-{work}-{part}"),
                "labels": {"windrose.dev/page": kind, "windrose.dev/work": work, "windrose.dev/part": part},
                "annotations": {"windrose.dev/replica-set": "shop/web.v2"},
            },
            "data": {"version": "1", "content": content.split_whitespace().collect::<String>()},
        });
        let written = match stored(object.clone()).unwrap() {
            Shard::Plan(key, shard) => shard::to_config_map(&key.replica_set, part, &shard.content),
            Shard::Status(key, shard) => shard::to_config_map(&key.replica_set, part, &shard.content),
            Shard::Revision(replica_set, _, shard) => {
                shard::to_config_map(&replica_set, part, &shard.content)
            }
            Shard::Unreadable(_, unreadable) => panic!("{}", unreadable.message),
        };
        assert_eq!(json!(written.unwrap()), object);
    }
}

#[test]
fn a_shard_that_cannot_be_trusted_is_refused_with_the_reason() {
    for (pointer, value, expected) in [
        ("/data/version", "2", r#"version "2""#),
        ("/data/content", r#"{"highest":"hunter2"}"#, "damaged at column"),
        ("/metadata/name", "a-copy", "a-copy is labelled as a shard"),
    ] {
        let mut object = json!(shard::to_config_map(&replica_set(), "3", &plan_of(&["a"])).unwrap());
        *object.pointer_mut(pointer).unwrap() = value.into();
        let error = match stored(object) {
            Ok(shard) => {
                ShardIndex::from_iter([shard]).of(&replica_set()).unwrap().read_error().unwrap().to_owned()
            }
            Err(error) => error,
        };
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn generations_only_rise_and_move_only_with_the_spec() {
    let mut plan = plan_of(&["a"]);
    let a = name("a");
    let mut step = |change: &dyn Fn(&mut PlanEditor<'_>)| {
        // The clock stands still, or is even set back.
        change(&mut plan.edit(0, NOW - SignedDuration::from_hours(1)));
        plan.get("a").map(|entry| entry.assignment.generation - FIRST)
    };
    assert_eq!(step(&|editor| editor.start(&a, assignment("r1"), None)), Some(0));
    assert_eq!(step(&|editor| editor.relabel(&a, &name("other"), "set")), Some(0));
    assert_eq!(step(&|editor| editor.start(&a, assignment("r2"), None)), Some(1));
    assert_eq!(step(&|editor| editor.start(&a, assignment("r1"), None)), Some(2), "a rollback");
    assert_eq!(step(&|editor| editor.remove_tombstone("a")), Some(2), "only a tombstone is forgotten");
    assert_eq!(step(&|editor| editor.set_released(&a, true)), Some(3));
    assert_eq!(step(&|editor| editor.delete(&a, None)), Some(4));
    assert_eq!(step(&|editor| editor.set_released(&a, false)), Some(4), "a tombstone stays as it is");
    assert_eq!(step(&|editor| editor.bump_generation(&a)), Some(5));
    assert_eq!(step(&|editor| editor.remove_tombstone("a")), None);
    assert_eq!(step(&|editor| editor.start(&a, assignment("r1"), None)), Some(6));

    let empty = PlanShard { highest: FIRST, ..PlanShard::default() };
    assert!(!empty.can_be_deleted(NOW) && empty.can_be_deleted(NOW + SignedDuration::from_secs(1)));
}

#[test]
fn a_planned_work_reads_as_the_manifest_work_with_the_same_status() {
    let plan = plan_of(&["a"]);
    for conditions in ["", "Applied=False", "Applied=True", "Applied=True Available=True Progressing=True"]
        .into_iter()
        .chain(["Applied=True Available=True", "Applied=True Available=True Degraded=True"])
    {
        for generation in [FIRST, FIRST - 1] {
            let mut status_shard = StatusShard::default();
            status_shard.insert_if_newer(&name("a"), cluster_report(conditions, generation, (1, 1)));
            let planned = work("a", &plan, &status_shard);
            let object = json!({
                "metadata": {"uid": "", "resourceVersion": "", "generation": FIRST, "creationTimestamp": NOW,
                             "labels": {windrose_api::work::REPLICA_SET_LABEL: "shop.web.v2"}},
                "status": status(conditions, generation, "x"),
            });
            let state = |cached: CachedWork| {
                (cached.progress, cached.flags, cached.cause, cached.feedback, cached.owner)
            };
            assert_eq!(state(planned.to_work()), state(serde_json::from_str(&object.to_string()).unwrap()));
            let report: WorkReport = serde_json::from_str(&object.to_string()).unwrap();
            assert_eq!(planned.to_report().feedback, report.feedback);
        }
    }
}

#[test]
fn the_latest_report_wins_in_whatever_order_they_are_stored() {
    let plan = plan_of(&["a"]);
    for (generation, report_order, wins) in [
        (FIRST, (5, 6), true),
        (FIRST, (5, 5), false),
        // From an earlier connection, delayed in a paused broker.
        (FIRST, (4, 4), false),
        // The agent's clock was set back, or the new broker's is behind.
        (FIRST, (6, 1), true),
        (FIRST, (4, 6), true),
        (FIRST - 1, (9, 9), false),
    ] {
        let mut status_shard = StatusShard::default();
        status_shard.insert_if_newer(&name("a"), cluster_report("Applied=True", FIRST, (5, 5)));
        status_shard.insert_if_newer(&name("a"), cluster_report("Applied=False", generation, report_order));
        assert_eq!(
            work("a", &plan, &status_shard).to_work().progress == Progress::Failed,
            wins,
            "{report_order:?}"
        );
    }
}

#[test]
fn a_stale_plan_drops_no_report_of_a_cluster_that_it_has_yet_to_see() {
    let mut status_shard = StatusShard::default();
    for (cluster, generation) in [("stays", FIRST), ("left", FIRST), ("new", FIRST + 1)] {
        status_shard.insert_if_newer(&name(cluster), cluster_report("Applied=True", generation, (1, 1)));
    }
    status_shard.merge(&StatusShard::default(), &plan_of(&["stays"]));
    assert_eq!(Vec::from_iter(status_shard.works.0.keys().map(|cluster| &**cluster)), ["new", "stays"]);
}

#[test]
fn feedback_that_overflows_a_shard_costs_only_its_own_cluster_its_success() {
    let plan = plan_of(&["loud", "quiet"]);
    let mut batch = StatusShard::default();
    let mut status_shard = StatusShard::default();
    for (cluster, size) in [("loud", 2 << 20), ("quiet", 1000)] {
        let status = status("Applied=True Available=True", FIRST, &"\"".repeat(size));
        batch.insert_if_newer(
            &name(cluster),
            ClusterReport::of(&status, FIRST, false, ReportOrder::default()),
        );
    }
    status_shard.merge(&batch, &plan);
    assert!(serde_json::to_string(&status_shard).unwrap().len() < 10_000);
    let [loud, quiet] = ["loud", "quiet"].map(|cluster| work(cluster, &plan, &status_shard).to_work());
    assert!(
        matches!(loud.progress, Progress::Running { .. }) && loud.cause.unwrap().text().contains("large")
    );
    assert!(matches!(quiet.progress, Progress::Succeeded { .. }) && quiet.feedback.is_some());
}

#[test]
fn a_change_concerns_only_the_clusters_that_it_changes() {
    let mut index = ShardIndex::default();
    let mut plan = plan_of(&["a", "b"]);
    let mut see = |shard: Shard, exists: bool| {
        let key = shard.key().clone();
        let change = index.update(if exists { WatchEvent::Seen(key, shard) } else { WatchEvent::Gone(key) });
        change.unwrap().clusters.join(" ")
    };
    assert_eq!(see(shard(0, &plan), true), "a b");
    assert_eq!(see(shard(0, &plan), true), "");
    plan.edit(0, NOW).start(&name("b"), assignment("r2"), None);
    assert_eq!(see(shard(0, &plan), true), "b");
    let revision =
        shard("r2", &serde_json::from_str::<RevisionTemplate>(r#"{"manifestWorkTemplate":{}}"#).unwrap());
    assert_eq!(
        [see(revision.clone(), true), see(revision.clone(), true), see(revision, false)],
        ["b", "", "b"]
    );
    assert_eq!(see(shard(0, &plan), false), "a b");
    assert_eq!(index.replica_sets().count(), 0);
}

#[test]
fn a_change_of_status_names_the_clusters_whose_report_it_loses() {
    let mut index = ShardIndex::from_iter([shard(3, &plan_of(&["a", "b"]))]);
    let mut status_shard = StatusShard::default();
    let mut see = |status_shard: &StatusShard, exists: bool| {
        let key = shard(3, status_shard).key().clone();
        let shard = shard(3, status_shard);
        let change =
            index.update(if exists { WatchEvent::Seen(key, shard) } else { WatchEvent::Gone(key) }).unwrap();
        assert!(change.is_status());
        Vec::from_iter(index.unreported(&change).cloned()).join(" ")
    };
    for (cluster, generation) in [("a", FIRST), ("b", FIRST - 1), ("unplanned", FIRST)] {
        status_shard.insert_if_newer(&name(cluster), cluster_report("Applied=True", generation, (1, 1)));
    }
    assert_eq!(
        [see(&status_shard, true), see(&status_shard, true), see(&status_shard, false)],
        ["b", "", "a b"]
    );
}

#[test]
fn a_spec_is_rendered_as_it_was_planned_or_not_at_all() {
    let manifest = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "{{values.me}}"}});
    let revision = json!({"manifestWorkTemplate": {"workload": {"manifests": [manifest]}},
                          "clusterValues": [{"name": "me", "from": "Name"}]});
    let revision: Revision = serde_json::from_str(&revision.to_string()).unwrap();
    let clusters = [(name("a"), Arc::new(ClusterFacts::default()))];
    let rendered_works =
        Renderer::new(&revision).unwrap().render_all("shop/web", &clusters, &RenderedWorks::default());
    let template = RevisionTemplate::new(revision.into());
    let rendered = rendered_works.of("a").unwrap().clone();
    let spec = |released, rendered| {
        let entry = PlanEntry {
            assignment: WorkAssignment { released, ..assignment("r1") }.into(),
            rendered: Some(rendered),
            secrets: None,
        };
        template.spec(&entry).map(|spec| serde_json::from_str::<Value>(spec.get()).unwrap())
    };
    assert_eq!(spec(false, rendered.clone()).unwrap()["workload"]["manifests"][0]["metadata"]["name"], "a");
    assert_eq!(spec(true, rendered.clone()).unwrap()["deleteOption"]["propagationPolicy"], "Orphan");
    let other = windrose_render::RenderedWork {
        inputs: rendered.inputs.clone(),
        content: "other".into(),
        bundle: None,
        secrets: None,
    };
    assert!(spec(false, other.into()).is_err());
}

#[test]
fn a_plan_stores_shared_secrets_once_and_only_while_a_work_has_them() {
    let mut plan = PlanShard::default();
    let mut start = |cluster: &str, name: &str| {
        let secrets = json!({"name": name, "sealedKey": {"recipient": cluster, "ciphertext": ""}});
        let inputs = json!({"rules": [], "values": [], "share": 0});
        let work =
            serde_json::from_value(json!({"inputs": inputs, "content": name, "secrets": secrets})).unwrap();
        let mut editor = plan.edit(0, Timestamp::UNIX_EPOCH);
        editor.start(&cluster.into(), assignment("r1"), Some(work));
        editor.add_secrets(&name.into(), &format!("data of {name}").into());
        let stored = serde_json::to_string(&plan).unwrap();
        ["data of old", "data of new"].map(|data| stored.matches(data).count())
    };
    start("a", "old");
    assert_eq!([start("b", "old"), start("a", "new"), start("b", "new")], [[1, 0], [1, 1], [0, 1]]);
}

#[test]
fn an_unreadable_plan_affects_only_its_own_work_and_bucket() {
    let mut object = json!(shard::to_config_map(&replica_set(), "10", &plan_of(&["a"])).unwrap());
    let readable = stored(object.clone()).unwrap();
    let mut index = ShardIndex::default();
    object["data"]["version"] = "2".into();
    for (shard, is_readable) in [(readable.clone(), true), (stored(object).unwrap(), false), (readable, true)]
    {
        assert_eq!(index.update(WatchEvent::Seen(shard.key().clone(), shard)).unwrap().clusters, [name("a")]);
        assert_eq!(index.on_cluster("a").count(), usize::from(is_readable));
        assert_eq!(index.unreadable_plans_on("a").count(), usize::from(!is_readable));
        assert_eq!(index.unreadable_plans_on("cluster1").count(), 0);
    }
}

#[test]
fn a_full_plan_starts_no_more_and_can_still_be_deleted() {
    let clusters: Vec<_> = (0..5000).map(|number| name(&format!("edge-{number}"))).collect();
    let mut plan = PlanShard::default();
    let mut rest = clusters.chunks(100);
    let refusal = loop {
        let mut next = plan.clone();
        for cluster in rest.next().unwrap() {
            // Each cluster starts in a write of its own, and so shares no assignment.
            next.edit(0, NOW).start(
                cluster,
                WorkAssignment { trace: Some("t".repeat(55)), ..assignment(&"r".repeat(32)) },
                None,
            );
        }
        match next.check_size(&plan) {
            Ok(()) => plan = next,
            Err(refusal) => break refusal,
        }
    };
    assert!(refusal.contains("640 KiB"), "{refusal}");
    let mut deleted = plan.clone();
    let mut editor = deleted.edit(0, NOW + SignedDuration::from_nanos(123_456_789));
    clusters.iter().for_each(|cluster| editor.delete(cluster, Some("t".repeat(55))));
    assert!(deleted.check_size(&plan).is_ok() && shard::json_size(&deleted) < 1 << 20);
}
