//! What a work looks like once it is written.

use windrose_api::work::WORK_REVISION_LABEL;
use windrose_work_store::payload::DesiredWork;

use super::*;

fn labels(snapshot: &Snapshot) -> Value {
    json!({"team": "web", REPLICA_SET_LABEL: "shop.web", WORK_PLACEMENT_LABEL: "all",
           WORK_REVISION_LABEL: snapshot.replica_set.revision_id})
}

#[test]
fn a_new_work_has_a_derived_name_the_template_the_labels_and_no_owner() {
    let snapshot = selecting("east", &[]);
    let key = decision(&snapshot).writes.remove(0).work;
    assert_eq!(key, Key::new("east", ownership::work_name(&snapshot.key)));
    let mut work = json!(
        DesiredWork::new(
            snapshot.desired_state(),
            snapshot.desired.as_ref().unwrap(),
            "east",
            ("all", NOW),
            None
        )
        .unwrap()
        .new_work(&key.name)
    );
    work["metadata"].as_object_mut().unwrap().remove("annotations");
    assert_eq!(work["metadata"], json!({"name": key.name, "labels": labels(&snapshot)}));
    assert_eq!(work["spec"], template("new"));
}

#[test]
fn an_update_resets_the_labels_and_keeps_the_annotations_and_owners_of_others() {
    let snapshot = selecting("east", &[]);
    let mut work = work("east/web");
    let theirs = json!({"labels": {"a": "1"}, "annotations": {"a": "1"}, "ownerReferences": [{"uid": "a"}]});
    json_patch::merge(&mut work["metadata"], &theirs);
    let desired = DesiredWork::new(
        snapshot.desired_state(),
        snapshot.desired.as_ref().unwrap(),
        "east",
        ("all", NOW),
        None,
    )
    .unwrap();
    let patch: json_patch::Patch = serde_json::from_value(json!(desired.update(&parse(&work)))).unwrap();
    json_patch::patch(&mut work, &patch).unwrap();
    let metadata = &work["metadata"];
    assert_eq!((&work["spec"], &metadata["labels"]), (&template("new"), &labels(&snapshot)));
    assert!(metadata["annotations"]["a"] == "1" && metadata["ownerReferences"] == theirs["ownerReferences"]);
}
