//! Packs a rendered add-on into works.

use std::collections::{BTreeMap, HashMap};

use kube::ResourceExt;
use serde_json::{Value, json};
use windrose_api::cluster::ADDON_NAME_LABEL;
use windrose_api::work::{MAX_MANIFEST_BYTES, ManifestWork, ManifestWorkSpec, Workload};
use windrose_controller::Key;

use super::{RenderedAddon, resource_identifier};
use crate::view::RenderingStamp;

pub(crate) const HASHES_ANNOTATION: &str = "open-cluster-management.io/config-spec-hash";
/// Holds a [`RenderingStamp`].
pub(crate) const STAMP_ANNOTATION: &str = "windrose.dev/addon-rendering";
/// Where the add-on runs. Absent from the works of one that [was moved by default](super::RenderTarget::was_moved_by_default).
pub(crate) const NAMESPACE_ANNOTATION: &str = "windrose.dev/addon-namespace";
/// On the first work: the spec of the hook's work. So the hook that runs is that of the installed
/// version, and it runs even if the template has been deleted.
pub(crate) const HOOK_ANNOTATION: &str = "windrose.dev/pre-delete";

/// New manifests fill a work this far, which leaves room for them to grow.
const FILL_BYTES: usize = 400 << 10;

pub(crate) fn hook_work_name(addon: &str) -> String {
    format!("addon-{addon}-pre-delete")
}

/// The number in the name of a work that deploys the add-on. `None` for any other name.
pub(crate) fn deploy_work_index(addon: &str, work: &str) -> Option<usize> {
    work.strip_prefix("addon-")?.strip_prefix(addon)?.strip_prefix("-deploy-")?.parse().ok()
}

pub(crate) fn hook_work(instance: &Key, spec: ManifestWorkSpec) -> ManifestWork {
    work(instance, &hook_work_name(&instance.name), spec)
}

fn work(instance: &Key, name: &str, spec: ManifestWorkSpec) -> ManifestWork {
    let mut work = ManifestWork::new(name, spec);
    work.metadata.namespace = Some(instance.namespace.to_string());
    work.labels_mut().insert(ADDON_NAME_LABEL.to_owned(), instance.name.to_string());
    work
}

impl RenderedAddon {
    /// The works that should replace `existing`, each with the generation that it will have.
    ///
    /// A manifest stays in its work unless that work overflows. If it moved, the old work might delete the object
    /// before the new work has taken it over.
    pub(crate) fn works(&self, instance: &Key, existing: &[ManifestWork]) -> Vec<ManifestWork> {
        let prefix = format!("addon-{}-deploy-", instance.name);
        let existing = existing
            .iter()
            .filter_map(|work| Some((deploy_work_index(&instance.name, &work.name_any())?, work)));
        let existing: BTreeMap<usize, _> = existing.collect();
        let current_index = existing.iter().flat_map(|(&index, work)| {
            work.spec.workload.manifests.iter().map(move |manifest| (resource_identifier(manifest), index))
        });
        let current_index: HashMap<_, _> = current_index.collect();
        let manifests = &self.deploy.workload.manifests;

        let mut filled = HashMap::<usize, usize>::new();
        let mut reserve = |index, size, limit| {
            let bytes = filled.entry(index).or_default();
            let fits = *bytes == 0 || *bytes + size <= limit;
            *bytes += if fits { size } else { 0 };
            fits
        };
        let staying = manifests.iter().map(|manifest| {
            let size = manifest.to_string().len();
            (
                current_index
                    .get(&resource_identifier(manifest))
                    .copied()
                    .filter(|&index_before| reserve(index_before, size, MAX_MANIFEST_BYTES)),
                size,
            )
        });
        let mut packed = BTreeMap::<_, Vec<_>>::new();
        for (manifest, (index_before, size)) in manifests.iter().zip(staying.collect::<Vec<_>>()) {
            let index = index_before.or_else(|| (0..).find(|&index| reserve(index, size, FILL_BYTES)));
            packed.entry(index.unwrap_or_default()).or_default().push(manifest.clone());
        }

        let works = packed.len();
        let mut hook = self.hook.as_ref();
        let packed = packed.into_iter().map(|(index, manifests)| {
            let spec = ManifestWorkSpec { workload: Workload { manifests }, ..self.deploy.clone() };
            let adopted = existing.get(&index).filter(|old| self.can_adopt(old, &spec));
            let spec = adopted.map_or(spec, |old| old.spec.clone());
            let generation = existing
                .get(&index)
                .map_or(1, |old| old.metadata.generation.unwrap_or_default() + i64::from(old.spec != spec));
            let mut work = work(instance, &format!("{prefix}{index}"), spec);
            let stamp = RenderingStamp { hash: self.hash.as_str().into(), works, generation };
            let annotations = [
                (HASHES_ANNOTATION, json!(self.config_hashes).to_string()),
                (STAMP_ANNOTATION, stamp.to_string()),
            ];
            let annotations = annotations
                .into_iter()
                .chain((!self.is_moved_by_default).then(|| (NAMESPACE_ANNOTATION, self.namespace.clone())))
                .chain(hook.take().map(|hook| (HOOK_ANNOTATION, json!(hook).to_string())));
            work.annotations_mut().extend(annotations.map(|(key, value)| (key.to_owned(), value)));
            work.metadata.generation = Some(generation);
            work
        });
        packed.collect()
    }

    /// Whether another manager has rendered an equivalent spec from the same configs. Open Cluster Management's manager
    /// orders manifests differently and writes empty fields, and rewriting its works would touch every cluster.
    fn can_adopt(&self, old: &ManifestWork, spec: &ManifestWorkSpec) -> bool {
        let hashes = old.annotations().get(HASHES_ANNOTATION).and_then(|text| text.parse::<Value>().ok());
        !old.annotations().contains_key(STAMP_ANNOTATION)
            && hashes == Some(json!(self.config_hashes))
            && normalized(&old.spec) == normalized(spec)
    }
}

fn normalized(spec: &ManifestWorkSpec) -> Value {
    let mut spec = spec.clone();
    spec.workload.manifests.sort_by_cached_key(|manifest| json!(resource_identifier(manifest)).to_string());
    let mut spec = json!(spec);
    drop_empty_fields(&mut spec);
    spec
}

fn drop_empty_fields(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_empty_fields),
        Value::Object(fields) => fields.retain(|_, field| {
            drop_empty_fields(field);
            !field.is_null() && field.as_object().is_none_or(|object| !object.is_empty())
        }),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_managers_work_stays_as_it_is_if_it_means_the_same() {
        let spec = |manifests| ManifestWorkSpec { workload: Workload { manifests }, ..Default::default() };
        let named = |name, spec: Value| json!({"kind": "K", "metadata": {"name": name}, "spec": spec});
        let deploy = spec(vec![named("a", json!({"n": 1})), named("b", Value::Null)]);
        let hashes = [("config".to_owned(), "1".to_owned())].into();
        let rendering = RenderedAddon {
            is_moved_by_default: false,
            undefined_variables: [].into(),
            namespace: "n".into(),
            deploy,
            hook: None,
            config_hashes: hashes,
            hash: "d".into(),
        };
        let key = Key::new("cluster", "addon");
        for (n, hash, generation) in [(1, "1", 1), (2, "1", 2), (1, "2", 2)] {
            let manifests = vec![named("b", json!({})), named("a", json!({"n": n, "strategy": {}}))];
            let mut old = work(&key, "addon-addon-deploy-0", spec(manifests));
            old.metadata.generation = Some(1);
            old.annotations_mut().insert(HASHES_ANNOTATION.into(), json!({"config": hash}).to_string());
            assert_eq!(rendering.works(&key, &[old])[0].metadata.generation, Some(generation), "{n} {hash}");
        }
    }
}
