//! The spec of a work that names its bundle, and the spec with inline manifests that it stands for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use windrose_api::work::{
    BundleRef, ClusterValue, FieldError, Override, ReplicaSplit, SecretRef, check_manifests,
};
use windrose_bundle::{BundleContents, outline};

use crate::renderer::{EXECUTOR, SizeBudget, field_error};
use crate::secret_refs::is_secret;
use crate::selector::target_positions;
use crate::values::{DeclaredValues, ResolvedValues};
use crate::{RenderInputs, RenderedWork, Renderer, Revision};

/// `bundle.customization` in a work: the part of a revision that applies to one cluster.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Customization {
    overrides: Vec<Override>,
    cluster_values: Vec<ClusterValue>,
    /// The cluster's text for each of `cluster_values`.
    resolved_values: ResolvedValues,
    /// The agent leaves out the bundle's Secrets that these fill.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    secret_refs: Vec<SecretRef>,
    /// Its total is the cluster's share.
    #[serde(skip_serializing_if = "Option::is_none")]
    replica_split: Option<ReplicaSplit>,
}

/// A renderer for those objects of a bundle that a revision may change. The others are never parsed.
#[derive(Debug)]
pub(crate) struct VariableObjects {
    pub renderer: Renderer,
    /// The objects' positions in [`BundleContents::all`].
    positions: Vec<usize>,
}

/// The spec of a cluster's work, for a revision that names a bundle. It needs neither the bundle nor its key.
pub fn bundled_spec(revision: &Revision, work: &RenderedWork) -> Result<Value, String> {
    let RenderInputs { rules, values, share, variant } = &work.inputs;
    let mut spec: Value = serde_json::from_str(revision.template.get()).map_err(|error| error.to_string())?;
    let bundle = BundleRef::of(&spec).ok_or("the revision names no bundle")?;
    let mut bundle = bundle.to_variant(variant.as_deref().unwrap_or(&bundle.name));
    let declared = DeclaredValues::compile(&revision.values, &[]).map_err(describe)?;
    let mut budget = SizeBudget::default();
    for (_, field) in spec.as_object_mut().into_iter().flatten().filter(|(name, _)| *name != EXECUTOR) {
        declared.substitute(field, values, &mut budget)?;
    }
    let overrides = rules.iter().filter_map(|&position| revision.overrides.get(position));
    let customization = Customization {
        overrides: overrides.map(|rule| Override { cluster_selector: None, ..rule.clone() }).collect(),
        cluster_values: revision.values.clone(),
        resolved_values: values.clone(),
        secret_refs: revision.secret_refs.clone(),
        replica_split: revision.split.as_ref().map(|split| ReplicaSplit {
            total: share.cast_signed(),
            weights: Vec::new(),
            by_allocatable: None,
            ..split.clone()
        }),
    };
    bundle.customization = (!revision.is_uniform()).then(|| json!(customization));
    bundle.sealed_key = work.sealed_key().cloned();
    spec["bundle"] = json!(bundle);
    Ok(spec)
}

/// The JSON of a work's `spec` with all its objects inline, as they are for its cluster. `bundle` has the contents of
/// the bundle that it names, and `secrets` those of its `sealedSecrets`.
pub fn expand(
    spec: &Value,
    bundle: Option<BundleContents>,
    secrets: Option<BundleContents>,
) -> Result<String, String> {
    let mut contents =
        bundle.map_or_else(|| BundleContents::of_inline(spec), Ok).map_err(|error| error.to_string())?;
    if let Some(customization) = spec["bundle"].get("customization") {
        let customization = Customization::deserialize(customization);
        customize(&mut contents, customization.map_err(|_| "bundle.customization cannot be read")?)?;
    }
    if let Some(secrets) = secrets {
        for (list, added) in
            [(&mut contents.manifests, secrets.manifests), (&mut contents.hooks, secrets.hooks)]
        {
            list.retain(|manifest| !BundleRef::is_placeholder(&outline(manifest)));
            list.extend(added);
        }
    }
    let inline = || {
        let mut fields = raw_fields(spec)?;
        let mut lifecycle = raw_fields(&spec["lifecycle"])?;
        fields.remove("bundle");
        fields.remove("sealedSecrets");
        fields.insert("workload", to_raw_value(&BTreeMap::from([("manifests", &contents.manifests)]))?);
        if !contents.hooks.is_empty() {
            lifecycle.insert("hooks", to_raw_value(&contents.hooks)?);
            fields.insert("lifecycle", to_raw_value(&lifecycle)?);
        }
        serde_json::to_string(&fields)
    };
    inline().map_err(|error| error.to_string())
}

fn raw_fields(object: &Value) -> serde_json::Result<BTreeMap<&str, Box<RawValue>>> {
    let fields = object.as_object().into_iter().flatten();
    fields.map(|(name, value)| Ok((name.as_str(), to_raw_value(value)?))).collect()
}

fn customize(contents: &mut BundleContents, customization: Customization) -> Result<(), String> {
    let Customization { overrides, cluster_values, resolved_values, secret_refs, replica_split } =
        customization;
    let inputs = RenderInputs {
        rules: (0..overrides.len()).collect(),
        values: resolved_values,
        share: replica_split.as_ref().map_or(0, |split| split.total.unsigned_abs()),
        variant: None,
    };
    let template = RawValue::NULL.to_owned().into();
    let revision =
        Revision { template, overrides, values: cluster_values, secret_refs, split: replica_split };
    let VariableObjects { renderer, positions } =
        VariableObjects::new(&revision, contents).map_err(describe)?;
    let rendered = renderer.render(&inputs)?;
    let lists = [&rendered["workload"]["manifests"], &rendered["lifecycle"]["hooks"]];
    let mut rendered =
        positions.into_iter().zip(lists.into_iter().filter_map(Value::as_array).flatten()).peekable();
    for (position, manifest) in contents.manifests.iter_mut().chain(&mut contents.hooks).enumerate() {
        if let Some((_, changed)) = rendered.next_if(|(at, _)| *at == position) {
            *manifest = to_raw_value(changed).map_err(|error| error.to_string())?;
        }
    }
    // An override may have given an object the name of one that was not rendered.
    let mut outlines = json!({});
    contents.outline_into(&mut outlines);
    check_manifests(&outlines).map_err(describe)
}

impl VariableObjects {
    pub(crate) fn new(revision: &Revision, contents: &BundleContents) -> Result<Self, FieldError> {
        let unreadable = |_| field_error("manifestWorkTemplate")("its bundle cannot be read".to_owned());
        let outlines: Vec<_> = contents.all().map(outline).collect();
        let has_placeholder = |manifest: &RawValue| {
            !revision.values.is_empty() && manifest.get().contains("{{") && manifest.get().contains("values.")
        };
        let may_be_filled = |position: usize| revision.reads_secrets() && is_secret(&outlines[position]);
        // A work needs at least one manifest, so the first is always among them.
        let mut is_variable: Vec<_> = contents
            .all()
            .enumerate()
            .map(|(position, manifest)| position == 0 || has_placeholder(manifest) || may_be_filled(position))
            .collect();
        let targets = revision.overrides.iter().map(|rule| rule.target.as_ref());
        for target in targets.chain(revision.split.iter().map(|split| Some(&split.target))) {
            target_positions(target, &outlines)
                .into_iter()
                .flatten()
                .for_each(|position| is_variable[position] = true);
        }

        let mut positions = Vec::new();
        let [mut manifests, mut hooks] = [Vec::new(), Vec::new()];
        for (position, manifest) in contents.all().enumerate().filter(|&(position, _)| is_variable[position])
        {
            let list = if position < contents.manifests.len() { &mut manifests } else { &mut hooks };
            list.push(manifest.to_owned());
            positions.push(position);
        }
        let mut template: Value = serde_json::from_str(revision.template.get()).map_err(unreadable)?;
        template["bundle"] = json!({});
        let template = expand(&template, Some(BundleContents::new(manifests, hooks)), None)
            .map_err(field_error("manifestWorkTemplate"))?;
        let template = RawValue::from_string(template).map_err(unreadable)?.into();
        Ok(Self { renderer: Renderer::new(&Revision { template, ..revision.clone() })?, positions })
    }
}

impl Renderer {
    /// Like [`Renderer::new`], for a revision whose manifests are these `contents`. It renders only the objects that
    /// may differ between clusters.
    pub fn of_bundle(revision: &Revision, contents: &BundleContents) -> Result<Self, FieldError> {
        VariableObjects::new(revision, contents).map(|variable| variable.renderer)
    }
}

fn describe(FieldError { field, problem }: FieldError) -> String {
    format!("{field}: {problem}")
}

#[cfg(test)]
mod tests;
