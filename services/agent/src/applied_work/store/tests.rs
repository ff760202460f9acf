use std::collections::BTreeMap;

use super::*;
use crate::testing::{echo, server};

fn work() -> Work {
    Work {
        name: "app".into(),
        uid: "w".to_owned(),
        generation: 1,
        version: WorkVersion::default(),
        labels: BTreeMap::new(),
        trace: None,
        deleting: false,
        hub_namespace: None,
        has_finalizer: true,
        source: None,
        spec: Err(String::new()),
    }
}

#[tokio::test]
async fn the_agent_id_defaults_to_the_hub_hash() {
    for (agent_id, expected) in [(None, "hash"), (Some(""), "hash"), (Some("mine"), "mine")] {
        let applied_works =
            AppliedWorkStore::new(ClusterApi::new(server(echo).0), "hash".to_owned(), agent_id);
        assert_eq!(applied_works.ensure(&work(), &[]).await.unwrap().spec.agent_id, expected);
    }
}

#[tokio::test]
async fn objects_are_listed_by_group_version_resource_namespace_and_name() {
    let (client, requests) = server(echo);
    let applied_works = AppliedWorkStore::new(ClusterApi::new(client), "hash".to_owned(), None);
    let sorted = [
        ("v1 Secret", "z", "z"),
        ("a.io/v1 Zebra", "z", "z"),
        ("a.io/v2 Ant", "z", "z"),
        ("a.io/v2 Bee", "a", "z"),
        ("a.io/v2 Bee", "b", "a"),
        ("a.io/v2 Bee", "b", "b"),
    ]
    .map(|(kind, namespace, name)| {
        TargetObject::new(Kind::named(kind), namespace, name).inventory_entry("u")
    });
    let applied_work = applied_works.ensure(&work(), &[]).await.unwrap();
    applied_works
        .save_inventory(applied_work, &inventory_of(sorted.iter().rev().cloned()), None)
        .await
        .unwrap();
    assert_eq!(requests.take()[1].body()["status"]["appliedResources"], json!(sorted));
}
