//! Validates a revision, and renders one cluster's work from it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::to_raw_value;
use windrose_api::work::{FieldError, SecretRef, check_manifests};
use windrose_bundle::BundleContents;

use crate::overrides::CompiledOverride;
use crate::secret_refs::{SecretInputs, SecretRefs, secret_texts};
use crate::split::CompiledSplit;
use crate::values::{DeclaredValues, ResolvedValues};
use crate::{ClusterFacts, HubSecrets, Revision, VariantChooser};

const MANIFESTS: &str = "/workload/manifests";
/// The JSON pointer to a template's hooks. Overrides apply to hooks too, as if they came after the manifests.
const HOOKS: &str = "/lifecycle/hooks";
/// Values are not substituted in the executor, because admission has authorized it as it is written.
pub(crate) const EXECUTOR: &str = "executor";
/// The limit on the targets of all overrides together. An override that names no target counts every manifest.
const MAX_TARGETS: usize = 100_000;

/// A validated revision, ready to render the work of any cluster.
#[derive(Debug)]
pub struct Renderer {
    template: Value,
    overrides: Vec<CompiledOverride>,
    values: DeclaredValues,
    /// `None` unless the revision refers to Secrets.
    secrets: Option<SecretRefs>,
    pub(crate) split: Option<CompiledSplit>,
    /// Set if clusters get different bundles. It has the renderer of each, by the bundle's name.
    variants: Option<(VariantChooser, BTreeMap<Box<str>, Self>)>,
}

/// All that one cluster's work depends on. Clusters with equal inputs get equal works.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RenderInputs {
    /// The positions of the overrides that apply to the cluster.
    pub(crate) rules: Vec<usize>,
    pub(crate) values: ResolvedValues,
    /// The cluster's part of the replicas, if the revision splits them among clusters.
    pub(crate) share: u32,
    /// The name of the cluster's bundle, if the revision has variants.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) variant: Option<Box<str>>,
}

impl RenderInputs {
    pub(crate) fn with_share(&self, share: u32) -> Self {
        Self { share, ..self.clone() }
    }
}

impl Renderer {
    /// Validates and compiles a revision. An error's `field` is a path in the replica set's spec.
    pub fn new(revision: &Revision) -> Result<Self, FieldError> {
        let template: Value = serde_json::from_str(revision.template.get())
            .map_err(|error| field_error("manifestWorkTemplate")(error.to_string()))?;
        let targets = override_targets(&template);
        let mut rules = Vec::new();
        let mut target_count = 0;
        for (index, spec) in revision.overrides.iter().enumerate() {
            let rule = CompiledOverride::compile(index, spec, &targets)?;
            target_count += rule.targets.len();
            if target_count > MAX_TARGETS {
                let problem =
                    format!("together they have more than {MAX_TARGETS} targets; give each a narrower one");
                return Err(field_error("overrides")(problem));
            }
            rules.push(rule);
        }
        let patched = revision.overrides.iter().flat_map(|spec| {
            spec.merge_patch
                .iter()
                .chain(spec.json_patch.iter().filter_map(|operation| operation.value.as_ref()))
        });
        let uses: Vec<_> = patched.chain([&template]).collect();
        let values = DeclaredValues::compile(&revision.values, &uses)?;
        let secrets = revision.reads_secrets().then(|| SecretRefs::compile(&revision.secret_refs, &values));
        if revision.reads_secrets() && !revision.values.is_empty() {
            let mut texts = targets.iter().flat_map(secret_texts);
            texts
                .try_for_each(|(_, text)| values.check_names(&text.into()))
                .map_err(field_error("clusterValues"))?;
        }
        Ok(Self {
            overrides: rules,
            values,
            secrets: secrets.transpose()?,
            split: revision
                .split
                .as_ref()
                .map(|split| CompiledSplit::compile(split, list_at(&template, MANIFESTS)))
                .transpose()?,
            template,
            variants: None,
        })
    }

    /// Makes this the renderer of all of a revision's variants.
    pub(crate) fn with_variants(self, chooser: VariantChooser, renderers: BTreeMap<Box<str>, Self>) -> Self {
        Self { variants: Some((chooser, renderers)), ..self }
    }

    /// Fails if an override, or the values' defaults, would exceed the [`SizeBudget`] on any cluster that gets them. A
    /// combination of overrides that only some clusters get is checked when their work is rendered.
    pub fn check_growth(&self) -> Result<(), FieldError> {
        let all = 0..self.overrides.len();
        if let Some((suspect, _)) = self.first_over_budget(all.clone()) {
            let applied_together =
                all.filter(|&position| position == suspect || self.overrides[position].is_for_every_cluster);
            if let Some((position, problem)) = self.first_over_budget(applied_together) {
                return Err(field_error(format!("overrides[{position}]"))(problem));
            }
        }
        let mut template = self.template.clone();
        self.withhold_secrets(&mut template);
        let substituted =
            self.values.substitute(&mut template, &self.values.defaults(), &mut SizeBudget::default());
        substituted.map_err(field_error("clusterValues"))
    }

    /// Applies the overrides at these positions, and returns the first that exceeds the [`SizeBudget`], with its error.
    /// Any other failure may depend on which overrides come together, and is left to rendering.
    fn first_over_budget(&self, mut positions: impl Iterator<Item = usize>) -> Option<(usize, String)> {
        let mut manifests = override_targets(&self.template);
        let mut budget = SizeBudget::default();
        positions.find_map(|position| {
            let problem = self.overrides[position].apply(&mut manifests, &mut budget).err()?;
            budget.is_spent().then_some((position, problem))
        })
    }

    /// Resolves the variant, the overrides and the values for one cluster, which has no replicas yet.
    pub fn inputs(&self, cluster: &str, facts: &ClusterFacts) -> Result<RenderInputs, String> {
        let rules =
            self.overrides.iter().enumerate().filter(|(_, rule)| rule.clusters.matches(cluster, facts));
        let variant = self.variants.as_ref().map(|(chooser, _)| chooser.bundle_of(cluster, facts));
        Ok(RenderInputs {
            rules: rules.map(|(position, _)| position).collect(),
            values: self.values.resolve(cluster, facts),
            share: 0,
            variant: variant.transpose()?.map(Box::from),
        })
    }

    /// The spec of the work, or why it cannot be rendered. It lacks the [`Self::render_secrets`].
    pub fn render(&self, inputs: &RenderInputs) -> Result<Value, String> {
        let mut budget = SizeBudget::default();
        let mut spec = self.patched(inputs, &mut budget)?;
        self.withhold_secrets(&mut spec);
        for (_, part) in spec.as_object_mut().into_iter().flatten().filter(|(name, _)| *name != EXECUTOR) {
            self.values.substitute(part, &inputs.values, &mut budget)?;
        }
        check_manifests(&spec).map_err(|FieldError { field, problem }| format!("{field}: {problem}"))?;
        Ok(spec)
    }

    /// The work's Secrets that get data from those of the `hub`.
    pub(crate) fn render_secrets(
        &self,
        inputs: &RenderInputs,
        hub: &HubSecrets,
    ) -> Result<BundleContents, String> {
        let Some(secrets) = &self.secrets else { return Ok(BundleContents::default()) };
        let mut budget = SizeBudget::default();
        let spec = self.patched(inputs, &mut budget)?;
        let [manifests, hooks] = [MANIFESTS, HOOKS].map(|pointer| list_at(&spec, pointer));
        let new_targets = SecretRef::missing_targets(&secrets.0, manifests.iter().chain(hooks));
        let inputs = SecretInputs { declared: &self.values, resolved: &inputs.values, hub };
        let mut render = |lists: &[&[Value]]| {
            let filled =
                lists.iter().copied().flatten().filter(|manifest| secrets.fill(manifest, &self.values));
            let rendered = filled.map(|secret| secrets.render(secret.clone(), &inputs, &mut budget));
            rendered
                .map(|secret| to_raw_value(&secret?).map_err(|error| error.to_string()))
                .collect::<Result<_, String>>()
        };
        Ok(BundleContents::new(render(&[manifests, &new_targets])?, render(&[hooks])?))
    }

    fn withhold_secrets(&self, spec: &mut Value) {
        let Some(secrets) = &self.secrets else { return };
        for pointer in [MANIFESTS, HOOKS] {
            let manifests = spec.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten();
            manifests.for_each(|manifest| secrets.withhold(manifest, &self.values));
        }
    }

    /// The template with the cluster's overrides and its share of the replicas.
    fn patched(&self, inputs: &RenderInputs, budget: &mut SizeBudget) -> Result<Value, String> {
        if let Some(((_, renderers), name)) = self.variants.as_ref().zip(inputs.variant.as_ref()) {
            return renderers.get(name).ok_or("its bundle has not been read")?.patched(inputs, budget);
        }
        let mut spec = self.template.clone();
        let mut hooks =
            spec.pointer_mut(HOOKS).and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default();
        if let Some(Value::Array(manifests)) = spec.pointer_mut(MANIFESTS) {
            let count = manifests.len();
            manifests.append(&mut hooks);
            for (position, rule) in
                inputs.rules.iter().filter_map(|&position| Some((position, self.overrides.get(position)?)))
            {
                rule.apply(manifests, budget).map_err(|why| format!("overrides[{position}]: {why}"))?;
            }
            hooks = manifests.split_off(count);
            self.split.iter().try_for_each(|split| split.assign(manifests, inputs.share))?;
        }
        if let Some(place) = spec.pointer_mut(HOOKS) {
            *place = hooks.into();
        }
        Ok(spec)
    }
}

fn list_at<'a>(template: &'a Value, pointer: &str) -> &'a [Value] {
    template.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

fn override_targets(template: &Value) -> Vec<Value> {
    [list_at(template, MANIFESTS), list_at(template, HOOKS)].concat()
}

/// Makes a function that turns a problem into an error about `field`, for `map_err`.
pub(crate) fn field_error(field: impl Into<String>) -> impl FnOnce(String) -> FieldError {
    let field = field.into();
    |problem| FieldError { field, problem }
}

/// Limits how much overrides and values add to one work. A few `copy` operations could otherwise fill the memory.
#[derive(Default)]
pub(crate) struct SizeBudget {
    spent: usize,
}

impl SizeBudget {
    const BYTES: usize = 1 << 20;
    /// The deepest nesting within a manifest. Our own JSON reader stops at 128, and a manifest lies a few levels inside
    /// its work.
    const DEPTH: usize = 100;

    fn is_spent(&self) -> bool {
        self.spent > Self::BYTES
    }

    pub(crate) fn spend(&mut self, bytes: usize) -> Result<(), String> {
        self.spent = self.spent.saturating_add(bytes);
        (!self.is_spent())
            .then_some(())
            .ok_or_else(|| "overrides and values add more than 1 MiB to the work".to_owned())
    }

    /// Accounts for a value that is put `depth` levels inside a manifest.
    pub(crate) fn charge(&mut self, value: &Value, depth: usize) -> Result<(), String> {
        match value {
            _ if depth > Self::DEPTH => Err(format!("a manifest nests deeper than {} levels", Self::DEPTH)),
            Value::String(text) => self.spend(text.len() + 2),
            Value::Array(items) => {
                self.spend(2)?;
                items.iter().try_for_each(|item| self.charge(item, depth + 1))
            }
            Value::Object(fields) => {
                self.spend(fields.keys().map(String::len).sum::<usize>() + 2)?;
                fields.values().try_for_each(|field| self.charge(field, depth + 1))
            }
            _ => self.spend(4),
        }
    }
}
