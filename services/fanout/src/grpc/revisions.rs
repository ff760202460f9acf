//! Reads the revisions in a rollout's history, and compares two of them.

use serde_json::{Value, json};
use tonic::Status;
use windrose_api::work::{BundleRef, BundleVariant, RevisionHistoryEntry};
use windrose_controller::{ErrorExt, Key};
use windrose_grpc_server::Caller;
use windrose_hub_cache::CachedReplicaSet;
use windrose_proto::v1;

use super::RolloutApi;
use super::bundles::SpecExpander;
use super::diff::compare;
use super::edit::SpecEditor;

impl RolloutApi {
    /// The spec's `REVISION_FIELDS` as they were in a revision. The caller must have read the replica set.
    pub(super) async fn revision_fields(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
        entry: &RevisionHistoryEntry,
    ) -> Result<Value, Status> {
        let number = entry.number;
        let stored = self.archive.load((key, &replica_set.uid), entry).await;
        let stored = stored.map_err(|error| {
            Status::unavailable(format!("cannot read revision {number}: {}", error.one_line()))
        })?;
        let stored = stored.ok_or_else(|| Status::not_found(format!("revision {number} is lost")))?;
        serde_json::to_value(stored).map_err(|error| Status::internal(error.to_string()))
    }

    pub(super) async fn diff_revisions(
        &self,
        caller: &Caller,
        request: &v1::DiffRolloutRevisionsRequest,
    ) -> Result<v1::DiffRolloutRevisionsResponse, Status> {
        let replica_set = SpecEditor::new(caller, &request.namespace, &request.name, false)?.read().await?;
        let key = Key::new(request.namespace.as_str(), request.name.as_str());
        let to = find(&replica_set.status.history, request.to_number, i64::MAX)?;
        let from = find(&replica_set.status.history, request.from_number, to.number)?;
        let expander = SpecExpander::new(&self.bundles, &key.namespace);
        let read = async |entry| {
            let mut fields = self.revision_fields(&key, &replica_set, entry).await?;
            // With a bundle in the template's place, every override that may patch a Secret is masked.
            let template = std::mem::replace(&mut fields["manifestWorkTemplate"], json!({"bundle": {}}));
            Ok::<_, Status>((template, fields))
        };
        let (old_template, old_fields) = read(from).await?;
        let (new_template, new_fields) = read(to).await?;
        let mut objects = Vec::new();
        for [old, new] in variant_pairs(&old_template, &new_template) {
            for diff in compare::objects(&expander.expand(&old).await?, &expander.expand(&new).await?) {
                if !objects.contains(&diff) {
                    objects.push(diff);
                }
            }
        }
        objects.extend(compare::settings(&old_fields, &new_fields));
        Ok(v1::DiffRolloutRevisionsResponse { from_number: from.number, to_number: to.number, objects })
    }
}

/// The two templates, or a pair for each variant of the new one, with the old variant that is closest to it.
fn variant_pairs(old: &Value, new: &Value) -> Vec<[Value; 2]> {
    let variants =
        |template| BundleRef::of(template).and_then(|bundle| bundle.variants).unwrap_or_default().bundles;
    let with_bundle = |template: &Value, name: Option<&str>| {
        let mut template = template.clone();
        name.into_iter().for_each(|name| template["bundle"]["name"] = name.into());
        template
    };
    let old_variants = variants(old);
    let pair = |BundleVariant { input, name, .. }: &BundleVariant| {
        let closest = old_variants.iter().max_by_key(|old| {
            (old.input.selectors == input.selectors, old.input.values == input.values, old.input == *input)
        });
        [with_bundle(old, closest.map(|old| &*old.name)), with_bundle(new, Some(name))]
    };
    match (&variants(new)[..], &old_variants[..]) {
        ([], []) => vec![[old.clone(), new.clone()]],
        ([], all) => all.iter().map(|variant| [with_bundle(old, Some(&variant.name)), new.clone()]).collect(),
        (all, _) => all.iter().map(pair).collect(),
    }
}

/// The entry with this number or, for 0, the latest one before `before`.
fn find(history: &[RevisionHistoryEntry], number: i64, before: i64) -> Result<&RevisionHistoryEntry, Status> {
    let found = history
        .iter()
        .rfind(|entry| if number == 0 { entry.number < before } else { entry.number == number });
    found.ok_or_else(|| match number {
        0 => Status::not_found("the history has no earlier revision"),
        _ => Status::not_found(format!(
            "revision {number} is not in the history; see `windrose rollout history`"
        )),
    })
}
