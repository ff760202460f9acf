//! Which objects a change removes from which clusters, which objects stay, and the data losses that are refused. No
//! I/O.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use kube::api::{ApiResource, GroupVersionKind};
use serde::Deserialize;
use serde_json::Value;
use tonic::Status;
use windrose_api::message::truncated_list;
use windrose_api::work::{DeleteOption, Grant, Retention};
use windrose_app_files::{AppObject, AppObjectId};
use windrose_grpc_server::convert::count;
use windrose_proto::v1::{ClusterList, ObjectFate, ObjectGroup, ObjectName, Removal, ResourceName};

use crate::json::items;
use crate::stored::manifests;

/// The most clusters, or objects, in one list of a response.
const MAX_LISTED: usize = 100;
/// The most clusters, or objects, that one message names.
const MAX_NAMED: usize = 5;

pub type ClusterNames = BTreeSet<String>;

/// The clusters that run a rollout, and how a change alters them.
#[derive(Debug, Default)]
pub struct ClusterImpact {
    /// The clusters that have a copy, and lose it.
    pub leaving: ClusterNames,
    /// The clusters that have a copy, and stay selected.
    pub staying: ClusterNames,
    /// The clusters that are selected, and have no copy yet.
    pub arriving: ClusterNames,
    /// The leaving clusters whose removal the hub blocks.
    pub blocked: ClusterNames,
    pub block_message: String,
    /// The block comes from an explicit `maxRemovals`, so it takes an approval and not a confirmation.
    pub needs_approval: bool,
    /// The clusters with a copy whose agent is not known to follow [`Retention`].
    pub unprotected: ClusterNames,
    /// The templates before the stored one whose objects clusters may still have, as after a failed canary.
    pub earlier_templates: Vec<Value>,
    /// By cluster, what its agent says of objects that it has and a restored rollout lacks.
    pub extra_objects: BTreeMap<String, String>,
    /// What the rollout may touch, if it runs as a team. The agent leaves any other object.
    pub grant: Option<Grant>,
}

impl ClusterImpact {
    /// Describes the `extra_objects` on these clusters. No revision on the hub has those objects, so they cannot be
    /// listed.
    pub(crate) fn extra_objects_on(&self, clusters: &ClusterNames) -> Option<String> {
        let reports: Vec<_> =
            self.extra_objects.iter().filter(|(cluster, _)| clusters.contains(*cluster)).collect();
        let (first, report) = reports.first()?;
        let clusters = abbreviate(reports.iter().map(|(cluster, _)| cluster));
        Some(format!("objects from before a restore, on {clusters}; {first} says: {report}"))
    }

    pub(crate) fn earlier_objects(&self) -> Vec<AppObject> {
        self.earlier_templates.iter().flat_map(manifests).cloned().map(AppObject::new).collect()
    }

    /// Describes removing the `objects` from the clusters that are leaving.
    pub fn removal(&self, rollout: ResourceName, objects: &RemovedObjects) -> Removal {
        Removal {
            blocked: Some(list(&self.blocked)),
            block_message: self.block_message.clone(),
            unlisted_message: self.extra_objects_on(&self.leaving).unwrap_or_default(),
            ..self.removal_from(&self.leaving, rollout, objects)
        }
    }

    /// Describes pruning the `objects` from the clusters that stay.
    pub fn pruning(&self, rollout: ResourceName, objects: &RemovedObjects) -> Removal {
        self.removal_from(&self.staying, rollout, objects)
    }

    fn removal_from(
        &self,
        clusters: &ClusterNames,
        rollout: ResourceName,
        objects: &RemovedObjects,
    ) -> Removal {
        let objects = objects.confined_to(self.grant.as_ref());
        Removal {
            rollout: Some(rollout),
            clusters: Some(list(clusters)),
            remaining: Some(list(&(&self.staying | &self.arriving))),
            unprotected: Some(list(&(clusters & &self.unprotected))),
            objects: objects.0.iter().map(|(fate, objects)| fate.group(objects)).collect(),
            ..Removal::default()
        }
    }

    /// Refuses to remove the objects from `clusters` if an agent there would delete one that should stay.
    pub fn check_agents(
        &self,
        clusters: &ClusterNames,
        objects: &RemovedObjects,
        remedy: &str,
    ) -> Result<(), Status> {
        let unprotected = clusters & &self.unprotected;
        let at_risk = objects.with_fates(&[
            RemovalFate::HoldsData,
            RemovalFate::DeletedIfEmpty,
            RemovalFate::InUse,
            RemovalFate::Annotated,
        ]);
        if unprotected.is_empty() || at_risk.is_empty() {
            return Ok(());
        }
        Err(Status::failed_precondition(format!(
            "this would delete {}, with all the data inside, from {}, where the agent does not keep data; upgrade \
             the agent, or {remedy}",
            abbreviate(at_risk),
            abbreviate(&unprotected)
        )))
    }
}

/// What becomes of an object that leaves a cluster's work. The most destructive come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum RemovalFate {
    DeletedWithData,
    Deleted,
    DeletedIfEmpty,
    /// The Namespace or the CRD of an object that stays in the app.
    InUse,
    HoldsData,
    Annotated,
    Orphaned,
    ReadOnly,
    NotGranted,
}

impl RemovalFate {
    /// Predicts what an agent does with `object` when it leaves a work whose spec is `template`.
    fn of(object: &AppObject, template: &Value, allows_data_loss: bool) -> Self {
        let option = &template["deleteOption"];
        let is_read_only = items(&template["manifestConfigs"]).iter().any(|config| {
            config["updateStrategy"]["type"] == "ReadOnly"
                && identifies(&config["resourceIdentifier"], object)
        });
        let orphaning_rules = items(&option["selectivelyOrphans"]["orphaningRules"]);
        let is_orphaned = match option["propagationPolicy"].as_str() {
            Some("Orphan") => true,
            Some("SelectivelyOrphan") => orphaning_rules.iter().any(|rule| identifies(rule, object)),
            _ => false,
        };
        let asks_for_deletion = DeleteOption::deserialize(option).is_ok_and(|option| option.deletes_data());
        match object.retention() {
            _ if is_read_only => Self::ReadOnly,
            _ if is_orphaned => Self::Orphaned,
            Retention::Delete => Self::Deleted,
            _ if allows_data_loss || asks_for_deletion => Self::DeletedWithData,
            _ if object.directives.keep => Self::Annotated,
            Retention::KeepWhileInUse => Self::DeletedIfEmpty,
            Retention::Keep => Self::HoldsData,
        }
    }

    fn group(self, objects: &[AppObjectId]) -> ObjectGroup {
        let (fate, reason) = match self {
            Self::DeletedWithData => (ObjectFate::Deleted, "with all data"),
            Self::Deleted => (ObjectFate::Deleted, ""),
            Self::DeletedIfEmpty => (ObjectFate::DeletedIfEmpty, ""),
            Self::InUse => (ObjectFate::Kept, "the app still has objects in it"),
            Self::HoldsData => (ObjectFate::Kept, "holds data"),
            Self::Annotated => (ObjectFate::Kept, "has a keep annotation"),
            Self::Orphaned => (ObjectFate::Kept, "orphaned"),
            Self::ReadOnly => (ObjectFate::Kept, "read-only"),
            Self::NotGranted => (ObjectFate::Kept, "not granted to the team"),
        };
        let name = |AppObjectId(fields): &AppObjectId| {
            let [group, kind, namespace, name] = fields.clone();
            ObjectName { group, kind, namespace, name }
        };
        ObjectGroup {
            fate: fate.into(),
            reason: reason.to_owned(),
            count: count(objects.len()),
            objects: objects.iter().take(MAX_LISTED).map(name).collect(),
        }
    }
}

/// Objects that leave their work, by what becomes of them.
#[derive(Debug, Default)]
pub struct RemovedObjects(BTreeMap<RemovalFate, Vec<AppObjectId>>);

impl RemovedObjects {
    /// Every object of a work that has this spec, when the work is deleted.
    pub fn of_template(template: &Value) -> Self {
        let objects: Vec<_> = manifests(template).iter().cloned().map(AppObject::new).collect();
        Self::new(&objects, template, false)
    }

    pub(crate) fn new<'a>(
        objects: impl IntoIterator<Item = &'a AppObject>,
        template: &Value,
        allows_data_loss: bool,
    ) -> Self {
        let mut by_fate = BTreeMap::<_, Vec<_>>::new();
        for object in objects.into_iter().filter(|object| !object.is_deferred_hook()) {
            by_fate
                .entry(RemovalFate::of(object, template, allows_data_loss))
                .or_default()
                .push(object.identity.clone());
        }
        Self(by_fate)
    }

    /// The objects of `before` that are not `wanted`, when a work's spec changes.
    pub(crate) fn pruned<'a>(
        before: impl IntoIterator<Item = &'a AppObject>,
        wanted: &[AppObject],
        template: &Value,
        allows_data_loss: bool,
    ) -> Self {
        let mut seen: HashSet<_> = wanted.iter().map(|object| object.identity.clone()).collect();
        let removed = before.into_iter().filter(|object| seen.insert(object.identity.clone()));
        let (in_use, unused): (Vec<_>, Vec<_>) =
            removed.partition(|object| wanted.iter().any(|member| object.contains(member)));
        let mut objects = Self::new(unused, template, allows_data_loss);
        for object in in_use {
            let fate = match RemovalFate::of(object, template, false) {
                fate @ (RemovalFate::Orphaned | RemovalFate::ReadOnly) => fate,
                _ => RemovalFate::InUse,
            };
            objects.0.entry(fate).or_default().push(object.identity.clone());
        }
        objects
    }

    /// The same objects, with those outside a team's `grant` marked as kept, since the agent may not delete them.
    fn confined_to(&self, grant: Option<&Grant>) -> Self {
        let mut by_fate = BTreeMap::<_, Vec<_>>::new();
        for (&fate, objects) in &self.0 {
            for object in objects {
                let is_granted = grant.is_none_or(|grant| grant.check(&object.reference(), false).is_ok());
                by_fate
                    .entry(if is_granted { fate } else { RemovalFate::NotGranted })
                    .or_default()
                    .push(object.clone());
            }
        }
        Self(by_fate)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn all(&self) -> Vec<&AppObjectId> {
        self.0.values().flatten().collect()
    }

    /// What becomes of the objects, as clauses to append to a message: `; it deletes a, b; it keeps c`.
    pub(crate) fn summary(&self) -> String {
        let clauses = [
            ("deletes", self.with_fates(&[RemovalFate::DeletedWithData, RemovalFate::Deleted])),
            ("deletes, if empty,", self.with_fates(&[RemovalFate::DeletedIfEmpty])),
            (
                "keeps",
                self.with_fates(&[
                    RemovalFate::InUse,
                    RemovalFate::HoldsData,
                    RemovalFate::Annotated,
                    RemovalFate::Orphaned,
                    RemovalFate::ReadOnly,
                ]),
            ),
        ];
        let clauses = clauses.into_iter().filter(|(_, objects)| !objects.is_empty());
        clauses
            .map(|(verb, objects)| format!("; it {verb} {}", abbreviate(objects)))
            .collect::<Vec<_>>()
            .concat()
    }

    /// The Namespaces and CRDs that the app still uses, which no flag may delete.
    pub(crate) fn in_use(&self) -> Self {
        Self(
            self.0
                .get(&RemovalFate::InUse)
                .map(|objects| (RemovalFate::InUse, objects.clone()))
                .into_iter()
                .collect(),
        )
    }

    /// The objects that would be kept by default, and are deleted with their data.
    pub(crate) fn deleted_with_data(&self) -> Vec<&AppObjectId> {
        self.with_fates(&[RemovalFate::DeletedWithData])
    }

    fn with_fates(&self, fates: &[RemovalFate]) -> Vec<&AppObjectId> {
        fates.iter().filter_map(|fate| self.0.get(fate)).flatten().collect()
    }
}

/// Whether a `ResourceIdentifier` names the object. The hub does not know a cluster's plurals, so an
/// irregular one, like a pattern, does not match: the list then says that an object goes which in fact stays.
fn identifies(identifier: &Value, object: &AppObject) -> bool {
    let AppObjectId([group, kind, namespace, name]) = &object.identity;
    let plural = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "", kind)).plural;
    [("group", group), ("resource", &plural), ("namespace", namespace), ("name", name)]
        .into_iter()
        .all(|(field, value)| identifier[field].as_str().unwrap_or_default() == value)
}

fn list(clusters: &ClusterNames) -> ClusterList {
    ClusterList { count: count(clusters.len()), names: clusters.iter().take(MAX_LISTED).cloned().collect() }
}

/// Lists names for a message, and counts those past [`MAX_NAMED`]: `a, b, c, d, e and 7 more`.
pub(crate) fn abbreviate(
    all: impl IntoIterator<Item = impl ToString, IntoIter: ExactSizeIterator>,
) -> String {
    let all = all.into_iter();
    let total = all.len();
    truncated_list(all, MAX_NAMED, total)
}
