//! A ManifestWork of an add-on, whoever rendered it.

use std::fmt;

use kube::ResourceExt;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use windrose_api::cluster::ADDON_NAME_LABEL;
use windrose_api::condition::Condition;
use windrose_api::digest;
use windrose_api::work::{APPLIED, AVAILABLE, FieldValue, ManifestStatus, ManifestWork};
use windrose_controller::Key;
use windrose_hub_cache::{Flags, Work};
use windrose_rollout::Progress;

use super::Texts;
use crate::render::{HASHES_ANNOTATION, STAMP_ANNOTATION, Workload, hook_work_name};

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
    pub stamp: Option<Stamp>,
    /// A hash of the config hashes that the work was rendered from.
    pub hashes: Box<str>,
    pub flags: Flags,
    /// The agent has said that it could not apply this generation.
    pub refused: bool,
    /// Whether the `Available` condition is True, whichever generation it is about.
    pub present: Option<bool>,
    pub progress: Progress,
    pub cause: Box<str>,
    pub probe: Probe,
    /// Each Job and Pod in it has succeeded.
    pub has_run: bool,
}

/// The annotation that says which rendered add-on a work belongs to.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stamp {
    pub digest: Box<str>,
    /// How many works the rendered add-on was packed into.
    pub works: usize,
    /// The generation that the work had once it was written, or one more.
    pub generation: i64,
}

impl Stamp {
    fn parse(text: &str) -> Option<Self> {
        let [digest, works, generation] = text.split('/').collect::<Vec<_>>()[..] else { return None };
        Some(Self { digest: digest.into(), works: works.parse().ok()?, generation: generation.parse().ok()? })
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.digest, self.works, self.generation)
    }
}

/// The readiness of a work's Deployments and DaemonSets according to its feedback, ordered from best to worst.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Probe {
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
        let Work { uid, generation, terminating, progress, cause, flags, .. } =
            serde_json::from_str(json.get())?;
        let mut work: ManifestWork = serde_json::from_str(json.get())?;
        let status = work.status.take().unwrap_or_default();
        let labels = work.labels();
        let annotations = work.annotations();
        let addon = labels.get(ADDON_NAME_LABEL).map_or("", String::as_str);
        let cluster =
            labels.get(SERVED_CLUSTER_LABEL).cloned().or_else(|| work.namespace()).unwrap_or_default();
        let hashes =
            annotations.get(HASHES_ANNOTATION).and_then(|text| serde_json::from_str::<Texts>(text).ok());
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
            stamp: (annotations.get(STAMP_ANNOTATION).and_then(|text| Stamp::parse(text)))
                .filter(|stamp| stamp.generation >= generation),
            hashes: digest::of_json(serde_json::json!(hashes.unwrap_or_default())).into(),
            flags,
            refused: status.conditions.current(APPLIED, generation).is_some_and(Condition::is_false),
            present: status.conditions.get(AVAILABLE).map(Condition::is_true),
            progress,
            cause: cause.map(|cause| cause.text().into()).unwrap_or_default(),
            probe: reports
                .clone()
                .map(|(manifest, report)| probe(manifest, report))
                .max()
                .unwrap_or(Probe::NoWorkload),
            has_run: flags.available && reports.clone().all(|(manifest, report)| has_run(manifest, report)),
        })
    }
}

fn reading<'a>(report: Option<&'a ManifestStatus>, name: &str) -> Option<&'a FieldValue> {
    report?.status_feedback.values.iter().find(|value| value.name == name).map(|value| &value.field_value)
}

fn probe(manifest: &Value, report: Option<&ManifestStatus>) -> Probe {
    let (workload, ready, wanted) = match Workload::of(manifest) {
        Some(Workload::Deployment) if manifest["spec"]["replicas"] == 0 => return Probe::NoWorkload,
        Some(kind @ Workload::Deployment) => (kind, "ReadyReplicas", "Replicas"),
        Some(kind @ Workload::DaemonSet) => (kind, "NumberReady", "DesiredNumberScheduled"),
        _ => return Probe::NoWorkload,
    };
    let name = || format!("{workload:?} {}", manifest["metadata"]["name"].as_str().unwrap_or_default());
    let [ready, wanted] = [ready, wanted].map(|name| reading(report, name).and_then(|value| value.integer));
    if ready.or(wanted).is_none() {
        return Probe::Unreported(format!("{} has not reported its pods", name()).into());
    }
    let ready = ready.unwrap_or(0);
    let wanted = wanted.unwrap_or(0);
    let counts = || format!("{}: {ready} of {wanted} pods are ready", name()).into();
    match workload {
        Workload::Deployment if ready == 0 => Probe::Unready(counts()),
        Workload::Deployment if ready < wanted => Probe::Partial(counts()),
        _ if ready < wanted => Probe::Unready(counts()),
        _ if ready == 0 => Probe::NoPod,
        _ => Probe::Ready,
    }
}

fn has_run(manifest: &Value, report: Option<&ManifestStatus>) -> bool {
    let says =
        |name, expected| reading(report, name).and_then(|value| value.string.as_deref()) == Some(expected);
    match Workload::of(manifest) {
        Some(Workload::Job) => says("JobComplete", "True"),
        Some(Workload::Pod) => says("PodPhase", "Succeeded"),
        _ => true,
    }
}
