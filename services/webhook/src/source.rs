//! Keeps what a source has delivered to a replica set through a write that leaves it out. No I/O.
//!
//! The file of such a replica set has no manifests. `kubectl replace` would remove those that it has, as would applying
//! it over a file that had some. The source's next commit would then be compared with nothing.

use serde_json::{Value, json};
use windrose_api::work::{DELIVERY_ANNOTATION, MESSAGE_ANNOTATION, SOURCE_ANNOTATION, awaits_source};

/// The record of a delivery goes with the source. If the source came back, it would pass for one that has been undone.
pub(crate) fn keep_delivered(new: &mut Value, old: &Value) {
    if new["spec"]["source"].is_null()
        && let Some(Value::Object(annotations)) = new.pointer_mut("/metadata/annotations")
    {
        annotations.remove(DELIVERY_ANNOTATION);
    }
    let old_template = &old["spec"]["manifestWorkTemplate"];
    if !awaits_source(&new["spec"]) || old_template["workload"]["manifests"][0].is_null() {
        return;
    }
    let annotations = [DELIVERY_ANNOTATION, SOURCE_ANNOTATION, MESSAGE_ANNOTATION];
    let annotations: Value =
        annotations.map(|key| (key, old["metadata"]["annotations"][key].clone())).into_iter().collect();
    // A merge patch takes a list whole, and so keeps the nulls in a manifest.
    let template = json!({"workload": old_template["workload"], "bundle": old_template["bundle"]});
    json_patch::merge(
        new,
        &json!({"metadata": {"annotations": annotations}, "spec": {"manifestWorkTemplate": template}}),
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_replica_set_with_a_source_and_no_manifests_gets_its_old_ones() {
        let template = json!({"workload": {"manifests": [{"kind": "A"}]}, "bundle": {"name": "1"}});
        let metadata = json!({"annotations": {DELIVERY_ANNOTATION: "commit"}});
        let old = json!({"metadata": metadata, "spec": {"source": {}, "manifestWorkTemplate": template}});
        let own = json!({"workload": {"manifests": [{"kind": "B"}]}});
        for (spec, is_kept) in [
            (json!({"source": {}}), true),
            (json!({"source": {}, "manifestWorkTemplate": {"bundle": null}}), true),
            (json!({"source": {}, "manifestWorkTemplate": own}), false),
            (json!({}), false),
        ] {
            let written = json!({"metadata": {}, "spec": spec});
            let mut new = written.clone();
            keep_delivered(&mut new, &old);
            assert_eq!(&new, if is_kept { &old } else { &written });
        }
        let mut without_source = json!({"metadata": metadata, "spec": {}});
        keep_delivered(&mut without_source, &old);
        assert_eq!(without_source["metadata"]["annotations"], json!({}));
    }
}
