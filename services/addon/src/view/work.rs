//! A ManifestWork of an add-on, whoever rendered it.

use std::fmt;

use kube::ResourceExt;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use windrose_api::addon::ConfigKind;
use windrose_api::cluster::ADDON_NAME_LABEL;
use windrose_api::condition::Condition;
use windrose_api::hash;
use windrose_api::work::{APPLIED, AVAILABLE, FieldValue, ManifestStatus, ManifestWork};
use windrose_controller::Key;
use windrose_hub_cache::{CachedWork, Feedback, TrueConditions};
use windrose_rollout::Progress;

use super::{AddonInstance, CachedAddon, StringMap};
use crate::render::{
    HASHES_ANNOTATION, NAMESPACE_ANNOTATION, STAMP_ANNOTATION, WorkloadKind, deploy_work_index,
    hook_work_name,
};

/// On a work in a hosting cluster: the cluster that it serves.
const SERVED_CLUSTER_LABEL: &str = "open-cluster-management.io/addon-namespace";

/// What is kept of an add-on's ManifestWork.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Box<RawValue>")]
pub(crate) struct AddonWork {
    /// Its ManagedClusterAddOn.
    pub instance: Key,
    pub uid: Box<str>,
    pub terminating: bool,
    /// The uid of the ManagedClusterAddOn that owns it.
    pub owner: Option<Box<str>>,
    pub is_hook: bool,
    /// `None` if we did not write it, or if someone has changed its spec since.
    pub stamp: Option<RenderingStamp>,
    /// A hash of the config hashes that the work was rendered from.
    pub hashes: Box<str>,
    /// It was rendered with a deployment config, by a manager that took the default namespace in one for a choice.
    pub follows_default_namespace: bool,
    pub flags: TrueConditions,
    /// The agent has said that it could not apply this generation.
    pub refused: bool,
    /// Whether the `Available` condition is True, whichever generation it is about.
    pub present: Option<bool>,
    pub progress: Progress,
    pub cause: Box<str>,
    pub probe: ProbeResult,
    /// Each Job and Pod in it has succeeded.
    pub has_run: bool,
    /// For rollout gates: a JSON list of the objects that have feedback values about this generation.
    pub feedback: Option<Box<str>>,
}

impl AddonWork {
    /// Whether this work, stored as `key`, runs the add-on for its instance. Labels alone prove nothing: any cluster's
    /// agent can put them on its own works.
    pub(crate) fn is_deployed_for(&self, key: &Key, addon: &CachedAddon, instance: &AddonInstance) -> bool {
        !self.is_hook
            && match key.namespace == self.instance.namespace {
                true => !addon.is_template() || deploy_work_index(&self.instance.name, &key.name).is_some(),
                false => instance.hosting_cluster(addon) == Some(&key.namespace),
            }
    }
}

/// The annotation that says which rendered add-on a work belongs to.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RenderingStamp {
    pub hash: Box<str>,
    /// How many works the rendered add-on was packed into.
    pub works: usize,
    /// The generation that the work had once it was written, or one more.
    pub generation: i64,
}

impl RenderingStamp {
    fn parse(text: &str) -> Option<Self> {
        let [hash, works, generation] = text.split('/').collect::<Vec<_>>()[..] else { return None };
        Some(Self { hash: hash.into(), works: works.parse().ok()?, generation: generation.parse().ok()? })
    }
}

impl fmt::Display for RenderingStamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.hash, self.works, self.generation)
    }
}

/// The readiness of a work's Deployments and DaemonSets according to its feedback, ordered from best to worst.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ProbeResult {
    NoWorkload,
    /// A DaemonSet that has no node to run on.
    NoPod,
    Ready,
    /// Some pods are ready and some are not, as in the middle of an upgrade.
    Partial(Box<str>),
    Unreported(Box<str>),
    Unready(Box<str>),
}

impl TryFrom<Box<RawValue>> for AddonWork {
    type Error = serde_json::Error;

    fn try_from(json: Box<RawValue>) -> Result<Self, Self::Error> {
        let CachedWork { uid, generation, terminating, progress, cause, flags, .. } =
            serde_json::from_str(json.get())?;
        let mut work: ManifestWork = serde_json::from_str(json.get())?;
        let status = work.status.take().unwrap_or_default();
        let labels = work.labels();
        let annotations = work.annotations();
        let addon = labels.get(ADDON_NAME_LABEL).map_or("", String::as_str);
        let cluster =
            labels.get(SERVED_CLUSTER_LABEL).cloned().or_else(|| work.namespace()).unwrap_or_default();
        let hashes =
            annotations.get(HASHES_ANNOTATION).and_then(|text| serde_json::from_str::<StringMap>(text).ok());
        let manifests = work.spec.workload.manifests.iter().enumerate();
        let reports = manifests.map(|(index, manifest)| {
            let mut all = status.resource_status.manifests.iter();
            (manifest, all.find(|report| report.resource_meta.ordinal.try_into() == Ok(index)))
        });
        Ok(Self {
            instance: Key::new(cluster, addon),
            uid,
            terminating,
            owner: (work.owner_references().iter())
                .find(|owner| owner.kind == "ManagedClusterAddOn")
                .map(|owner| owner.uid.as_str().into()),
            is_hook: work.name_any().starts_with(&hook_work_name(addon)),
            stamp: (annotations.get(STAMP_ANNOTATION).and_then(|text| RenderingStamp::parse(text)))
                .filter(|stamp| stamp.generation >= generation),
            follows_default_namespace: !annotations.contains_key(NAMESPACE_ANNOTATION)
                && hashes
                    .iter()
                    .flatten()
                    .any(|(config, _)| config.starts_with(ConfigKind::DEPLOYMENT_CONFIGS)),
            hashes: hash::of_json(serde_json::json!(hashes.unwrap_or_default())).into(),
            flags,
            refused: status.conditions.current(APPLIED, generation).is_some_and(Condition::is_false),
            present: status.conditions.get(AVAILABLE).map(Condition::is_true),
            progress,
            cause: cause.map(|cause| cause.text().into()).unwrap_or_default(),
            probe: reports
                .clone()
                .map(|(manifest, report)| probe(manifest, report))
                .max()
                .unwrap_or(ProbeResult::NoWorkload),
            has_run: flags.available && reports.clone().all(|(manifest, report)| has_run(manifest, report)),
            feedback: flags.reported.then(|| Feedback::json_list(&Feedback::of(&status))).flatten(),
        })
    }
}

fn feedback_value<'a>(report: Option<&'a ManifestStatus>, name: &str) -> Option<&'a FieldValue> {
    report?.status_feedback.values.iter().find(|value| value.name == name).map(|value| &value.field_value)
}

fn probe(manifest: &Value, report: Option<&ManifestStatus>) -> ProbeResult {
    let (workload, ready, wanted) = match WorkloadKind::of(manifest) {
        Some(WorkloadKind::Deployment) if manifest["spec"]["replicas"] == 0 => {
            return ProbeResult::NoWorkload;
        }
        Some(kind @ WorkloadKind::Deployment) => (kind, "ReadyReplicas", "Replicas"),
        Some(kind @ WorkloadKind::DaemonSet) => (kind, "NumberReady", "DesiredNumberScheduled"),
        _ => return ProbeResult::NoWorkload,
    };
    let name = || format!("{workload:?} {}", manifest["metadata"]["name"].as_str().unwrap_or_default());
    let [ready, wanted] =
        [ready, wanted].map(|name| feedback_value(report, name).and_then(|value| value.integer));
    if ready.or(wanted).is_none() {
        return ProbeResult::Unreported(format!("{} has not reported its pods", name()).into());
    }
    let ready = ready.unwrap_or(0);
    let wanted = wanted.unwrap_or(0);
    let counts = || format!("{}: {ready} of {wanted} pods are ready", name()).into();
    match workload {
        WorkloadKind::Deployment if ready == 0 => ProbeResult::Unready(counts()),
        WorkloadKind::Deployment if ready < wanted => ProbeResult::Partial(counts()),
        _ if ready < wanted => ProbeResult::Unready(counts()),
        _ if ready == 0 => ProbeResult::NoPod,
        _ => ProbeResult::Ready,
    }
}

fn has_run(manifest: &Value, report: Option<&ManifestStatus>) -> bool {
    let says = |name, expected| {
        feedback_value(report, name).and_then(|value| value.string.as_deref()) == Some(expected)
    };
    match WorkloadKind::of(manifest) {
        Some(WorkloadKind::Job) => says("JobComplete", "True"),
        Some(WorkloadKind::Pod) => says("PodPhase", "Succeeded"),
        _ => true,
    }
}
