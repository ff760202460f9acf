//! Patches to single manifests. They cannot reach the rest of a work, such as its executor.

use json_patch::PatchOperation;
use serde_json::{Value, json};
use windrose_api::work::{FieldError, Override};

use crate::renderer::{SizeBudget, field_error};
use crate::selector::{ClusterMatcher, describe, target_positions};

/// One entry of `spec.overrides`, validated and with its targets resolved.
#[derive(Debug)]
pub(crate) struct CompiledOverride {
    pub clusters: ClusterMatcher,
    pub is_for_every_cluster: bool,
    /// The positions of the manifests to patch.
    pub targets: Vec<usize>,
    merge: Option<Value>,
    operations: Vec<PatchOperation>,
}

impl CompiledOverride {
    pub(crate) fn compile(index: usize, spec: &Override, manifests: &[Value]) -> Result<Self, FieldError> {
        let at = |field: &str| field_error(format!("overrides[{index}]{field}"));
        if spec.merge_patch.is_none() && spec.json_patch.is_empty() {
            return Err(at("")("needs a mergePatch or a jsonPatch".to_owned()));
        }
        let operations = spec.json_patch.iter().enumerate().map(|(position, operation)| {
            serde_json::from_value(json!(operation))
                .map_err(|error| at(&format!(".jsonPatch[{position}]"))(error.to_string()))
        });
        Ok(Self {
            clusters: ClusterMatcher::compile(spec.cluster_selector.as_ref())
                .map_err(at(".clusterSelector"))?,
            is_for_every_cluster: spec.cluster_selector.is_none(),
            targets: target_positions(spec.target.as_ref(), manifests).map_err(at(".target"))?,
            merge: spec.merge_patch.clone(),
            operations: operations.collect::<Result<_, _>>()?,
        })
    }

    /// The error names a path and never a value, which may be secret.
    pub(crate) fn apply(&self, manifests: &mut [Value], budget: &mut SizeBudget) -> Result<(), String> {
        for &target in &self.targets {
            let Some(manifest) = manifests.get_mut(target) else { continue };
            if let Some(patch) = &self.merge {
                budget.charge(patch, 0)?;
                json_patch::merge(manifest, patch);
            }
            for operation in &self.operations {
                let placed = match operation {
                    PatchOperation::Add(add) => Some(&add.value),
                    PatchOperation::Replace(replace) => Some(&replace.value),
                    PatchOperation::Copy(copy) => manifest.pointer(copy.from.as_str()),
                    PatchOperation::Move(moved) => manifest.pointer(moved.from.as_str()),
                    PatchOperation::Remove(_) | PatchOperation::Test(_) => None,
                };
                budget.charge(placed.unwrap_or(&Value::Null), operation.path().count())?;
                json_patch::patch(manifest, std::slice::from_ref(operation))
                    .map_err(|error| format!("{}: {}: {}", describe(manifest), error.path, error.kind))?;
            }
        }
        Ok(())
    }
}
