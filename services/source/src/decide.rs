//! Whether a new version may replace what a replica set's clusters run. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use windrose_api::groups::{CLUSTER, WORK};
use windrose_api::message::truncated_list;
use windrose_api::work::Retention;
use windrose_app_files::{AppObject, AppObjectId};

use crate::helm::{CredentialValues, Generated};
use crate::rendering::{BundleSummary, Rendering, StoredRevision, Variant};
use crate::replica_set::Delivery;

const LOST: &str = "what the app has now is lost from the hub, so what this drops cannot be listed";
const NAMED_OBJECTS: usize = 5;
/// kustomize ends the name of a ConfigMap or a Secret that it generates with a dash and this many characters of a hash.
const HASH_SUFFIX_LENGTH: usize = 10;

/// Why the `new` version needs confirmation. `current` is the revision in the spec, `delivery` the source's last, and
/// `remembered` what its chart has ever generated.
///
/// Clusters may still run the `last_good` revision, as during a pause, so small losses add up against that too. What
/// the spec has lost already was checked when it did.
pub(crate) fn reasons_to_confirm(
    new: &Rendering,
    current: Option<&StoredRevision>,
    last_good: Option<&StoredRevision>,
    (delivery, remembered): (Option<&Delivery>, &CredentialValues),
) -> Vec<String> {
    let delivered = delivery.into_iter().flat_map(|delivery| &delivery.variants);
    let was_generated: Vec<_> = delivered.flat_map(|variant| &variant.generated).collect();
    let loss = |variant: &Variant| {
        let [current, last_good] = [current, last_good].map(|revision| {
            revision.map(|revision| revision.bundles_on(&variant.clusters)).unwrap_or_default()
        });
        let objects = &variant.summary.objects;
        let drops_more = current.is_empty()
            || current.iter().flatten().any(|old| !dropped(&old.objects, objects).is_empty());
        let mut compared = current.iter().chain(last_good.iter().filter(|_| drops_more));
        compared.find_map(|old| {
            old.map_or_else(|| Some(LOST.to_owned()), |old| reason_to_confirm(&old.objects, objects))
        })
    };
    let change = |variant: &Variant| {
        let running = current?.bundles_on(&variant.clusters);
        running
            .into_iter()
            .flatten()
            .find_map(|old| changed_credentials(old, variant, &was_generated, remembered))
    };
    let first_of = |reason: &dyn Fn(&Variant) -> Option<String>| {
        new.variants.iter().find_map(|variant| {
            let cluster = variant.clusters.first().filter(|_| new.variants.len() > 1);
            Some(format!(
                "{}{}",
                cluster.map(|(name, _)| format!("for {name} ")).unwrap_or_default(),
                reason(variant)?
            ))
        })
    };
    [first_of(&loss), first_of(&change).or_else(|| differing_credential(new))].into_iter().flatten().collect()
}

/// A database still has the password that it was created with.
fn changed_credentials(
    old: &BundleSummary,
    new: &Variant,
    was_generated: &[&Generated],
    remembered: &CredentialValues,
) -> Option<String> {
    let returning = remembered.keys().filter(|id| !old.credentials.contains_key(id)).map(|id| (id, None));
    let generated = was_generated.iter().copied().chain(&new.record.generated);
    let mut changed: BTreeMap<_, _> =
        returning.chain(generated.map(|Generated { id, value }| (id, value.as_ref()))).collect();
    changed.retain(|id, _| {
        let before = old.credentials.get(id).or(remembered.get(id));
        before.zip(new.summary.credentials.get(id)).is_some_and(|(before, after)| before != after)
    });
    let paths: Vec<_> = changed.values().flatten().collect();
    let advice = match paths.len() {
        count if count == changed.len() => {
            format!("pin {} to what the clusters have", truncated_list(paths, NAMED_OBJECTS, count))
        }
        _ => "give the chart a Secret of your own with what the clusters have".to_owned(),
    };
    let names = truncated_list(changed.keys(), NAMED_OBJECTS, changed.len());
    (!changed.is_empty()).then(|| format!("it would change the generated {names} (to keep that, {advice})"))
}

/// Fan-out moves a cluster to another variant as soon as its labels change.
fn differing_credential(new: &Rendering) -> Option<String> {
    let generated = new.variants.iter().flat_map(|variant| &variant.record.generated);
    let texts = |id| {
        new.variants.iter().filter_map(|variant| variant.summary.credentials.get(id)).collect::<BTreeSet<_>>()
    };
    let id = generated
        .filter(|generated| generated.value.is_none())
        .map(|generated| &generated.id)
        .find(|id| texts(id).len() > 1)?;
    Some(format!(
        "the generated {id} differs between its variants, so a cluster that is relabelled would get another"
    ))
}

/// Why going from the `current` objects to the `new` ones needs confirmation, if it does.
///
/// Our own agents keep the objects that hold data. The hub cannot rely on that, since a cluster may have another agent,
/// and a template may say to delete them.
fn reason_to_confirm(current: &[AppObject], new: &[AppObject]) -> Option<String> {
    let dropped = dropped(current, new);
    let count = current.iter().filter(|object| object.directives.hook.is_none()).count();
    let named = |objects: &[&AppObject]| {
        let names: Vec<_> = objects.iter().map(|object| object.identity.to_string()).collect();
        truncated_list(&names, NAMED_OBJECTS, names.len())
    };
    let holds_data = |object: &&AppObject| {
        let AppObjectId([group, kind, ..]) = &object.identity;
        // A rollout that was delivered to the hub takes its app off every cluster when it goes.
        Retention::of_kind(group, kind) != Retention::Delete || [WORK, CLUSTER].contains(&group.as_str())
    };
    let with_data: Vec<_> = dropped.iter().copied().filter(holds_data).collect();
    if dropped.len() * 2 > count {
        Some(format!("it drops {} of the app's {count} objects: {}", dropped.len(), named(&dropped)))
    } else {
        (!with_data.is_empty()).then(|| format!("it drops what may hold data: {}", named(&with_data)))
    }
}

fn dropped<'a>(current: &'a [AppObject], new: &[AppObject]) -> Vec<&'a AppObject> {
    let staying: HashSet<_> = new.iter().map(|object| without_hash(&object.identity)).collect();
    let is_dropped = |object: &&AppObject| {
        object.directives.hook.is_none() && !staying.contains(&without_hash(&object.identity))
    };
    current.iter().filter(is_dropped).collect()
}

/// A generated object that only gets a new hash does not count as dropped.
fn without_hash(AppObjectId([group, kind, namespace, name]): &AppObjectId) -> [&str; 4] {
    let is_generated = |(_, suffix): &(&str, &str)| {
        group.is_empty()
            && matches!(kind.as_str(), "ConfigMap" | "Secret")
            && suffix.len() == HASH_SUFFIX_LENGTH
    };
    [group, kind, namespace, name.rsplit_once('-').filter(is_generated).map_or(name, |(stem, _)| stem)]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Words like `Service/web`.
    fn objects(words: &str) -> Vec<AppObject> {
        let object = |(kind, name)| {
            let api_version =
                if kind == "Placement" { format!("{CLUSTER}/v1beta1") } else { "v1".to_owned() };
            AppObject::new(json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}}))
        };
        words.split_whitespace().map(|word| object(word.split_once('/').unwrap())).collect()
    }

    #[test]
    fn dropping_most_objects_or_any_data_needs_confirmation() {
        for (current, new, expected) in [
            ("", "Pod/a", None),
            ("Pod/a Pod/b", "Pod/a", None),
            ("Pod/a Placement/b", "Pod/a", Some("it drops what may hold data: Placement b")),
            (
                "Pod/a Pod/b Pod/c",
                "Pod/a Pod/x Pod/y Pod/z",
                Some("it drops 2 of the app's 3 objects: Pod b, Pod c"),
            ),
            (
                "Pod/a Secret/s-2t5ck9g4hb ConfigMap/c-2t5ck9g4hb",
                "Pod/a Secret/s-7bm8f9hk66 ConfigMap/c-7bm8f9hk66",
                None,
            ),
            (
                "Pod/a Pod/b PersistentVolumeClaim/db",
                "Pod/a Pod/b",
                Some("it drops what may hold data: PersistentVolumeClaim db"),
            ),
        ] {
            assert_eq!(reason_to_confirm(&objects(current), &objects(new)).as_deref(), expected);
        }
    }
}
