//! Our CRDs beside those that OCM's operators install. A takeover replaces theirs over stored objects, so
//! ours must keep each field, default it alike, and demand no more of it.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use windrose_api::crds;

use super::fleet::Fleet;
use super::items;
use crate::operator::CRDS;
use crate::support::upstream;

/// The schema keywords that say how a value is stored and merged.
const KEYWORDS: [&str; 5] = [
    "type",
    "default",
    "x-kubernetes-int-or-string",
    "x-kubernetes-list-map-keys",
    "x-kubernetes-preserve-unknown-fields",
];

#[tokio::test]
#[ignore = "needs OCM's programs, in WINDROSE_OCM_BINARIES"]
async fn our_crds_keep_all_that_theirs_do() {
    let ocm = upstream::binaries();
    if !upstream::is_in_closed_network().await {
        return;
    }
    let fleet = Box::pin(Fleet::start(&ocm)).await;
    Box::pin(fleet.join()).await;
    let ours = [crds::hub(), crds::with_conversion_webhook(&Default::default()), crds::agent()].concat();
    let ours: BTreeMap<_, _> =
        ours.iter().map(|crd| (crd.spec.names.kind.as_str(), json!(crd.spec))).collect();

    let mut compared = 0;
    let mut losses = Vec::new();
    for cluster in [&fleet.hub, &fleet.clusters[0]] {
        for theirs in cluster.rest.list(CRDS).await.unwrap().iter().map(|crd| &crd["spec"]) {
            // The operators did not install their own two CRDs.
            if theirs["group"] != "operator.open-cluster-management.io" {
                let kind = theirs["names"]["kind"].as_str().unwrap();
                losses.extend(losses_of(theirs, &ours[kind]).iter().map(|loss| format!("{kind} {loss}")));
                compared += 1;
            }
        }
    }
    assert!(compared >= 14 && losses.is_empty(), "of {compared} CRDs:\n{}", losses.join("\n"));
}

#[test]
fn each_kind_of_loss_is_found() {
    let crd = |spec: Value| {
        let schema = json!({"openAPIV3Schema": {"properties": {"spec": spec}}});
        json!({"versions": [{"name": "v1", "schema": schema}]})
    };
    let field = json!({"enum": [1]});
    let theirs = crd(json!({"type": "object", "properties": {"a": field}}));
    for (ours, loss) in [
        (json!({"type": "object", "properties": {"a": field, "b": {}}}), ""),
        (json!({"type": "string", "properties": {"a": field}}), r#"v1.spec type is "string", not "object""#),
        (json!({"type": "object"}), r#"v1.spec.a is null, not "present""#),
        (
            json!({"type": "object", "properties": {"a": {"enum": [2]}}}),
            r#"v1.spec.a = 1 is null, not "allowed""#,
        ),
        (json!({"type": "object", "properties": {"a": field}, "required": ["a"]}), r#"v1.spec needs "a""#),
    ] {
        assert_eq!(losses_of(&theirs, &crd(ours)).first().map_or("", String::as_str), loss);
    }
}

fn losses_of(theirs: &Value, ours: &Value) -> Vec<String> {
    let (facts, their_demands) = statements(theirs);
    let (our_facts, demands) = statements(ours);
    let changed = facts.iter().filter(|&(about, value)| our_facts.get(about) != Some(value));
    let changed =
        changed.map(|(about, value)| format!("{about} is {}, not {value}", json!(our_facts.get(about))));
    // We may demand anything of a field that only we have.
    let added =
        demands.iter().filter(|&demand| facts.contains_key(&demand.0) && !their_demands.contains(demand));
    changed.chain(added.map(|(path, field)| format!("{path} needs {field}"))).collect()
}

/// What a CRD says, by what it is about, and each object's fields that a writer must give.
fn statements(crd: &Value) -> (BTreeMap<String, Value>, Vec<(String, Value)>) {
    let mut facts = BTreeMap::from(
        ["/group", "/scope", "/names/plural"]
            .map(|pointer| (pointer.to_owned(), json!(crd.pointer(pointer)))),
    );
    facts.extend(
        items(&crd["names"]["shortNames"])
            .iter()
            .map(|short_name| (format!("short name {short_name}"), json!(true))),
    );
    let mut demands = Vec::new();
    let mut pending = Vec::new();
    for version in items(&crd["versions"]) {
        let name = version["name"].as_str().unwrap();
        let has_status = version["subresources"]["status"].is_object();
        facts.insert(
            format!("{name} served, stored, with status"),
            json!([version["served"], version["storage"], has_status]),
        );
        pending.push((name.to_owned(), &version["schema"]["openAPIV3Schema"]));
    }
    while let Some((path, schema)) = pending.pop() {
        facts.insert(path.clone(), json!("present"));
        let stated = KEYWORDS.iter().filter(|&&keyword| !schema[keyword].is_null());
        facts.extend(stated.map(|&keyword| (format!("{path} {keyword}"), schema[keyword].clone())));
        facts.extend(
            items(&schema["enum"]).iter().map(|variant| (format!("{path} = {variant}"), json!("allowed"))),
        );
        let has_no_default =
            |field: &&Value| schema["properties"][field.as_str().unwrap()]["default"].is_null();
        demands.extend(
            items(&schema["required"])
                .iter()
                .filter(has_no_default)
                .map(|field| (path.clone(), field.clone())),
        );

        // At the top, the API server has its own schema for these.
        let is_own = |name: &str| path.contains('.') || !["apiVersion", "kind", "metadata"].contains(&name);
        let fields = schema["properties"].as_object().into_iter().flatten().filter(|(name, _)| is_own(name));
        pending.extend(fields.map(|(name, property)| (format!("{path}.{name}"), property)));
        let elements = [&schema["items"], &schema["additionalProperties"]]
            .into_iter()
            .filter(|element| element.is_object());
        pending.extend(elements.map(|element| (format!("{path}[]"), element)));
    }
    (facts, demands)
}
