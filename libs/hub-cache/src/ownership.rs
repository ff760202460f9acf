//! The names, labels and annotations that tie a work to its replica set. All of them are stored.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Value, json};
use windrose_api::cluster::ADDON_NAME_LABEL;
use windrose_api::hash;
use windrose_api::selector::is_label_value;
use windrose_api::work::{REPLICA_SET_LABEL, WORK_PLACEMENT_LABEL, WORK_REVISION_LABEL};
use windrose_controller::Key;

/// `<namespace>/<name>` of the replica set.
pub const REPLICA_SET_ANNOTATION: &str = "windrose.dev/replica-set";
pub const REPLICA_SET_UID_ANNOTATION: &str = "windrose.dev/replica-set-uid";
/// The generation of the replica set that wrote the work. A lower one never overwrites it.
pub const REPLICA_SET_GENERATION_ANNOTATION: &str = "windrose.dev/replica-set-generation";
/// The revision, the hash of the spec where that differs, and the generation that the work had once it
/// was written.
pub const REVISION_ANNOTATION: &str = "windrose.dev/revision";
/// The cluster's start time: when the rollout of this revision reached it.
pub const STARTED_ANNOTATION: &str = "windrose.dev/started";
/// The work's cluster is being removed and keeps the work's objects, so no revision may overwrite the work. On a
/// ManagedCluster, the annotation asks the same for all of the cluster's directly delivered works.
pub const RELEASED_ANNOTATION: &str = "windrose.dev/released";
/// On a team's work: the hash of the grant in its spec.
pub const GRANT_ANNOTATION: &str = "windrose.dev/grant";

const CONTENT_SEPARATOR: &str = ";content=";
const GENERATION_SEPARATOR: &str = ";generation=";

/// The name of the replica set's work on every cluster. As the name is derived, the work cannot be created twice.
///
/// The hash tells apart replica sets of one name in different namespaces. The name is at most 63 bytes.
pub fn work_name(replica_set: &Key) -> String {
    let readable = replica_set.name[..replica_set.name.floor_char_boundary(46)].trim_end_matches(['.', '-']);
    format!("{readable}-{}", &hash::of_bytes(replica_set.to_string())[..16])
}

/// The value of the replica set label: `<namespace>.<name>`, or a hash where that is too long.
pub fn owner_label(replica_set: &Key) -> String {
    let plain = format!("{}.{}", replica_set.namespace, replica_set.name);
    if is_label_value(&plain) { plain } else { hash::of_bytes(plain) }
}

/// All the labels of a work. `inherited` are its replica set's labels. The add-on label is dropped from them, so that
/// the work cannot pose as an add-on's.
pub fn labels(
    replica_set: &Key,
    inherited: &BTreeMap<String, String>,
    placement: &str,
    revision: &str,
) -> BTreeMap<String, String> {
    let own = [
        (REPLICA_SET_LABEL, &*owner_label(replica_set)),
        (WORK_PLACEMENT_LABEL, placement),
        (WORK_REVISION_LABEL, revision),
    ]
    .map(|(key, value)| (key.to_owned(), value.to_owned()));
    inherited.clone().into_iter().filter(|(key, _)| key != ADDON_NAME_LABEL).chain(own).collect()
}

/// The replica set that a work's label names. A hashed label is resolved by [`REPLICA_SET_ANNOTATION`].
pub fn owner(label: &str, annotation: Option<&str>) -> Option<Key> {
    // A namespace has no dot, and a hash has none either.
    let (namespace, name) = label.split_once('.').or_else(|| annotation?.split_once('/'))?;
    Some(Key::new(namespace, name))
        .filter(|replica_set| !namespace.is_empty() && owner_label(replica_set) == label)
}

/// The merge patch that has a work leave its objects on its cluster, whatever its rollout's template says.
pub fn release_patch() -> Value {
    json!({
        "metadata": {"annotations": {RELEASED_ANNOTATION: "true"}},
        "spec": {"deleteOption": {"propagationPolicy": "Orphan", "selectivelyOrphans": null}},
    })
}

/// The hash of a work's spec, which is also the id of a uniform revision that it was made from.
pub fn revision(spec: &RawValue) -> String {
    windrose_render::content_hash(serde_json::from_str(spec.get()).unwrap_or_default())
}

/// The value of [`REVISION_ANNOTATION`].
pub fn revision_stamp(revision: &str, content: &str, work_generation: i64) -> String {
    match revision == content {
        true => format!("{revision}{GENERATION_SEPARATOR}{work_generation}"),
        false => format!("{revision}{CONTENT_SEPARATOR}{content}{GENERATION_SEPARATOR}{work_generation}"),
    }
}

/// The revision and content hash in [`REVISION_ANNOTATION`], unless the spec has been edited since. Trusting the
/// annotation saves hashing each work, and keeps a mutating webhook from making a work look outdated for ever.
pub(crate) fn stamped_revision(stamp: &str, work_generation: i64) -> Option<(&str, Option<&str>)> {
    let (hashes, written) = stamp.split_once(GENERATION_SEPARATOR)?;
    let hashes =
        hashes.split_once(CONTENT_SEPARATOR).map_or((hashes, None), |(id, content)| (id, Some(content)));
    (written.parse::<i64>().ok()? >= work_generation).then_some(hashes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn raw(json: &str) -> &RawValue {
        serde_json::from_str(json).unwrap()
    }

    #[test]
    fn stored_names_keep_their_form() {
        let replica_set = Key::new("shop", "web.v2");
        assert_eq!(work_name(&replica_set), format!("web.v2-{}", &hash::of_bytes("shop/web.v2")[..16]));
        assert_eq!(owner_label(&replica_set), "shop.web.v2");
        assert_eq!(owner("shop.web.v2", None), Some(replica_set));
    }

    #[test]
    fn any_valid_name_gives_a_valid_work_name_and_label() {
        let replica_set = Key::new("n".repeat(63), format!("{}.{}", "a".repeat(45), "b".repeat(207)));
        assert!(is_label_value(&work_name(&replica_set)) && !work_name(&replica_set).contains(".-"));
        assert!(is_label_value(&owner_label(&replica_set)));
        assert_eq!(
            owner(&owner_label(&replica_set), Some(&replica_set.to_string())),
            Some(replica_set.clone())
        );
        assert_eq!(owner(&owner_label(&replica_set), Some("other/set")), None);
    }

    #[test]
    fn a_revision_ignores_the_timestamps_that_servers_add() {
        let plain = r#"{"workload":{"manifests":[{"metadata":{},"spec":{"template":{"metadata":{}}}}]}}"#;
        let stored = plain.replace(r#""metadata":{}"#, r#""metadata":{"creationTimestamp":null}"#);
        assert_eq!(revision(raw(&stored)), hash::of_bytes(plain));
    }

    #[test]
    fn a_revision_ignores_the_empty_messages_that_go_adds() {
        let plain = r#"{"manifestConfigs":[{"conditionRules":[{"type":"CEL"}]}]}"#;
        let stored = plain.replace(r#""type""#, r#""message":"","messageExpression":"","type""#);
        assert_eq!(revision(raw(&stored)), hash::of_bytes(plain));
    }

    #[test]
    fn a_stamp_does_not_vouch_for_a_later_edit() {
        assert_eq!(stamped_revision(&revision_stamp("abc", "abc", 2), 2), Some(("abc", None)));
        assert_eq!(stamped_revision(&revision_stamp("abc", "def", 2), 2), Some(("abc", Some("def"))));
        assert_eq!(stamped_revision(&revision_stamp("abc", "abc", 2), 3), None);
    }
}
