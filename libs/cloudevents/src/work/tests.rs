use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use windrose_api::work::ManifestWorkStatus;

use super::*;
use crate::event::{DELETION, RESOURCE_ID, RESOURCE_VERSION};
use crate::{Action, DataType};

fn delivery(annotations: &Value) -> Delivery {
    let spec = json!({
        "workload": {"manifests": [{"kind": "A"}]},
        "deleteOption": {"propagationPolicy": "Orphan"},
        "manifestConfigs": [{}],
        "executor": {"subject": {}},
    });
    Delivery {
        metadata: serde_json::from_value(json!({"name": "web", "annotations": annotations})).unwrap(),
        presence: WorkPresence::Live,
        spec: Some(Arc::new(WireSpec::of_spec(&spec.to_string()).unwrap())),
        ..Delivery::vanished("u", None, 3)
    }
}

#[test]
fn a_spec_travels_under_the_names_of_the_wire() {
    let event = delivery(&json!({"logging.open-cluster-management.io/id": "1", "other": "2"})).event(
        Action::Create,
        "kube",
        "edge",
    );
    let data = json!({
        "manifests": [{"kind": "A"}], "deleteOption": {"propagationPolicy": "Orphan"},
        "manifestConfigs": [{}], "executer": {"subject": {}},
    });
    assert_eq!(event.data::<Value>().unwrap(), data);
    assert_eq!(event.text(LOG_TRACING), Some(r#"{"logging.open-cluster-management.io/id":"1"}"#));
    let read = Delivery::of(&event).unwrap();
    assert_eq!((&*read.uid, read.generation, read.metadata.name.as_deref()), ("u", 3, Some("web")));
    let spec: Value = serde_json::from_str(&read.spec.unwrap().to_spec()).unwrap();
    assert_eq!((&spec["executor"], &spec["workload"]["manifests"]), (&data["executer"], &data["manifests"]));
}

#[test]
fn long_annotations_give_way_to_the_limit_of_mqtt() {
    let event = delivery(&json!({"long": "x".repeat(70_000), "short": "1"})).event(Action::Create, "s", "c");
    assert!(Delivery::of(&event).unwrap().metadata.annotations.unwrap().keys().eq(["short"]));
}

#[test]
fn a_deletion_is_told_from_a_work_that_the_source_merely_lacks() {
    let presence = |event: Event| Delivery::of(&event).map(|delivery| delivery.presence).ok();
    let bare = |action| {
        Event::new(DataType::Works.spec(action), "source", "c")
            .with_text(RESOURCE_ID, "u")
            .with_time(DELETION, Timestamp::now())
    };
    assert_eq!(presence(bare(Action::ResyncResponse)), Some(WorkPresence::Vanished));
    assert_eq!(presence(bare(Action::Delete)), None, "it has no version");
    assert_eq!(
        presence(bare(Action::Update).with_text(RESOURCE_VERSION, "1")),
        Some(WorkPresence::Terminating)
    );
    for sent in [WorkPresence::Live, WorkPresence::Terminating, WorkPresence::Vanished] {
        let delivery = Delivery { presence: sent, ..delivery(&json!({})) };
        assert_eq!(presence(delivery.event(Action::ResyncResponse, "s", "c")), Some(sent));
    }
}

#[test]
fn a_status_is_read_as_go_writes_it_and_hashed_likewise() {
    let condition = concat!(
        r#"{"lastTransitionTime":"2026-01-01T00:00:00Z","message":"a \u003c b \u0026 c \u003e d","#,
        r#""reason":"R","status":"True","type":"Applied"}"#
    );
    let manifest = concat!(
        r#"{"conditions":null,"resourceMeta":{"group":"","kind":"A","name":"n","namespace":"","ordinal":0,"#,
        r#""resource":"as","version":"v1"},"statusFeedback":{}}"#
    );
    let data: Value =
        serde_json::from_str(&format!(r#"{{"conditions":[{condition}],"resourceStatus":[{manifest}]}}"#))
            .unwrap();
    let event = Event::new(DataType::Works.status(Action::Update), "agent", "c")
        .with_text(RESOURCE_ID, "u")
        .with_text(RESOURCE_VERSION, "2")
        .with_data(&data);
    assert!(StatusReport::of(&event).is_err(), "it has no sequence id");
    let report = StatusReport::of(&event.with_text("sequenceid", "1744192291015626752")).unwrap();

    let by_go = format!(r#"{{"conditions":[{condition}],"resourceStatus":{{"manifests":[{manifest}]}}}}"#);
    assert_eq!(status_hash(&report.status), hex::encode(Sha256::digest(by_go)));
    assert_eq!(StatusReport::of(&report.event(Action::Update, "agent", "c")).unwrap(), report);

    let sent = StatusReport { source: "kube".into(), ..report.clone() }.event(Action::Update, "agent", "c");
    assert_eq!(sent.text("statushash"), Some(&*status_hash(&report.status)));
    assert_eq!(
        ["sequenceid", "originalsource"].map(|name| sent.text(name)),
        ["1744192291015626752", "kube"].map(Some)
    );
    let mut data: Value = sent.data().unwrap();
    assert!(data.as_object().unwrap().len() == 2 && data["resourceStatus"][0]["resourceMeta"]["kind"] == "A");
    data["manifestBundle"] = json!({"manifests": []});
    assert_eq!(StatusReport::of(&sent.with_data(&data)).unwrap().status, report.status);
    assert_eq!(
        status_hash(&ManifestWorkStatus::default()),
        hex::encode(Sha256::digest(r#"{"resourceStatus":{}}"#))
    );
}

#[test]
fn a_spec_needs_an_id_a_version_and_data_and_may_bring_annotations_for_logs() {
    let event = |id, version| {
        Event::new(DataType::Works.spec(Action::Create), "s", "c")
            .with_text(RESOURCE_ID, id)
            .with_text(RESOURCE_VERSION, version)
    };
    let data = json!({"manifests": null, "deleteOption": {"propagationPolicy": ""}});
    for wrong in [event("", "1").with_data(&data), event("u", "").with_data(&data), event("u", "1")] {
        assert!(Delivery::of(&wrong).is_err(), "{wrong:?}");
    }
    let logging = json!({"logging.open-cluster-management.io/id": "1", "other": "2"}).to_string();
    let read = Delivery::of(&event("u", "1").with_data(&data).with_text(LOG_TRACING, logging)).unwrap();
    assert!(read.metadata.annotations.unwrap().keys().eq(["logging.open-cluster-management.io/id"]));
    assert!(!read.spec.unwrap().to_spec().contains("propagationPolicy"));
}

#[test]
fn a_denial_has_the_version_and_the_name_that_other_agents_need() {
    let event = Delivery::vanished("u", Some("web"), 3).event(Action::ResyncResponse, "s", "c");
    assert_eq!((event.integer(RESOURCE_VERSION), event.text(METADATA)), (Ok(3), Some(r#"{"name":"web"}"#)));
}

#[test]
fn sequence_ids_rise_and_are_snowflakes_of_node_one() {
    let ids: Vec<_> = (0..10_000).map(|_| StatusReport::next_sequence()).collect();
    assert!(ids.is_sorted_by(|a, b| a < b) && ids.iter().all(|id| id >> 12 & 0x3ff == 1));
    let age = Timestamp::now().as_millisecond() - ((ids[0] >> 22) + 1_288_834_974_657);
    assert!((0..600_000).contains(&age), "{age}");
}

#[test]
fn a_derived_uid_never_changes() {
    assert_eq!(derived_uid("mwrsctrl", "edge", "web"), "2dc447c4-fc1e-5a4e-913f-6d760e8d23f8");
}
