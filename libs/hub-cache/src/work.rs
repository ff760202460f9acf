//! A work without its manifests, and how a ManifestWork is read as one.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use windrose_api::TRACE_ANNOTATION;
use windrose_api::work::{
    BUNDLE_LABEL, BundleRef, DeliveryMode, ManifestWorkStatus, REPLICA_SET_LABEL, SEALED_SECRETS_LABEL,
    SealedContent, SealedSecrets, WORK_PLACEMENT_LABEL,
};
use windrose_controller::Key;
use windrose_rollout::Progress;
use windrose_telemetry::TraceParent;

use crate::{Cause, Feedback, ObjectFeedbackValue, TrueConditions, WorkOutcome, has_health_rule, ownership};

/// A work that is created longer than this after its start time is taken to be from a backup. Fan-out creates a work
/// within moments of starting its cluster.
const MAX_CREATION_DELAY: SignedDuration = SignedDuration::from_mins(5);

/// What the hub's services keep of a ManifestWork, or of a directly delivered work: no manifests, and only a summary of
/// the status.
#[derive(Clone, Debug, PartialEq)]
pub struct CachedWork {
    pub uid: Box<str>,
    pub resource_version: Box<str>,
    pub generation: i64,
    pub terminating: bool,
    /// When its deletion began.
    pub deletion_time: Option<Timestamp>,
    /// The replica set that its labels name.
    pub owner: Option<Key>,
    /// The value of its placement label.
    pub placement: Arc<str>,
    /// The revision of its spec. Empty for a work of no replica set.
    pub revision: Arc<str>,
    /// The hash of its spec. This equals `revision`, unless the revision is rendered for each cluster.
    pub content_hash: Arc<str>,
    /// The hash of its grant, if it is a team's work.
    pub grant_hash: Option<Box<str>>,
    /// Set if it names a bundle in place of manifests.
    pub bundle: Option<Box<SealedBundle>>,
    /// Set if it has `sealedSecrets`.
    pub secrets: Option<Box<SealedBundle>>,
    /// The uid and generation of the replica set that wrote it, unless it was merely adopted.
    pub written_by: Option<(Box<str>, i64)>,
    /// It was created long after it was written, as when a hub is restored from a backup.
    pub is_from_backup: bool,
    /// It has [`ownership::RELEASED_ANNOTATION`], and must not be changed until it is deleted.
    pub is_released: bool,
    /// The form in which it is stored.
    pub delivery: DeliveryMode,
    pub has_annotations: bool,
    pub started: Timestamp,
    pub progress: Progress,
    pub cause: Option<Box<Cause>>,
    pub flags: TrueConditions,
    /// For rollout gates: a JSON list of the objects that have feedback values, kept as text to save memory. `None` for
    /// a work of no replica set, and in a [`WorkReport`].
    pub feedback: Option<Box<str>>,
}

/// A bundle that a work has the key of.
#[derive(Clone, Debug, PartialEq)]
pub struct SealedBundle {
    pub name: Box<str>,
    /// The public key to which the work's copy of the bundle's key is sealed.
    pub recipient: Box<str>,
}

/// A work, with what only the status service keeps.
#[derive(Clone, Debug)]
pub struct WorkReport {
    pub work: CachedWork,
    pub feedback: Box<[ObjectFeedbackValue]>,
    /// The span in which the agent applied it or, failing that, the one in which it was written.
    pub trace: TraceParent,
}

impl CachedWork {
    pub fn is_from_backup(created: Timestamp, started: Timestamp) -> bool {
        created.duration_since(started) > MAX_CREATION_DELAY
    }

    /// Each bundle that the work has a sealed key for.
    pub fn sealed(&self) -> impl Iterator<Item = (SealedContent, &SealedBundle)> {
        let both = [(SealedContent::Bundle, &self.bundle), (SealedContent::Secrets, &self.secrets)];
        both.into_iter().filter_map(|(content, bundle)| Some((content, bundle.as_deref()?)))
    }

    /// Whether the work was written for an earlier uid of its replica set, as after a restore from a backup.
    pub fn is_restored(&self, replica_set_uid: &str) -> bool {
        self.written_by.as_ref().is_some_and(|(uid, _)| **uid != *replica_set_uid)
    }
}

impl AsRef<CachedWork> for CachedWork {
    fn as_ref(&self) -> &CachedWork {
        self
    }
}

impl AsRef<CachedWork> for WorkReport {
    fn as_ref(&self) -> &CachedWork {
        &self.work
    }
}

impl<'de> Deserialize<'de> for CachedWork {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = RawWork::deserialize(deserializer)?;
        let status = raw.status();
        let work = raw.work(&status);
        // Until the agent has reported on this generation, the feedback values are those of an earlier one.
        let feedback = status
            .ok()
            .filter(|_| work.owner.is_some() && work.flags.reported)
            .and_then(|status| Feedback::json_list(&Feedback::of(&status)));
        Ok(Self { feedback, ..work })
    }
}

impl<'de> Deserialize<'de> for WorkReport {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = RawWork::deserialize(deserializer)?;
        let meta = &raw.metadata;
        let status = raw.status();
        let work = raw.work(&status);
        let status = status.unwrap_or_default();
        let applied_in =
            status.traceparent.as_deref().and_then(|stamp| TraceParent::from_stamp(stamp, meta.generation));
        let trace = applied_in.unwrap_or_else(|| {
            TraceParent::of_generation(meta.annotation(TRACE_ANNOTATION), meta.uid, meta.generation)
        });
        Ok(Self { work, feedback: Feedback::readings(&Feedback::of(&status)), trace })
    }
}

/// A ManifestWork with its spec and status left as JSON text. The spec is rarely needed.
#[derive(Deserialize)]
struct RawWork<'a> {
    #[serde(borrow)]
    metadata: Metadata<'a>,
    spec: Option<&'a RawValue>,
    status: Option<&'a RawValue>,
}

/// The metadata of a [`RawWork`], borrowed from its JSON.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata<'a> {
    uid: &'a str,
    resource_version: &'a str,
    generation: i64,
    creation_timestamp: Timestamp,
    deletion_timestamp: Option<Timestamp>,
    /// Keys and label values have no character that JSON escapes, so they can be borrowed.
    #[serde(default)]
    labels: HashMap<&'a str, &'a str>,
    #[serde(default)]
    annotations: HashMap<&'a str, &'a RawValue>,
}

impl Metadata<'_> {
    /// `None` for a value with escapes, which none of ours has.
    fn annotation(&self, key: &str) -> Option<&str> {
        serde_json::from_str(self.annotations.get(key)?.get()).ok()
    }
}

impl RawWork<'_> {
    fn status(&self) -> serde_json::Result<ManifestWorkStatus> {
        self.status
            .map_or_else(|| Ok(ManifestWorkStatus::default()), |status| serde_json::from_str(status.get()))
    }

    /// A status that cannot be read is no error, so that the work can still be updated and deleted.
    fn work(&self, status: &serde_json::Result<ManifestWorkStatus>) -> CachedWork {
        let meta = &self.metadata;
        let owner = meta.labels.get(REPLICA_SET_LABEL);
        let owner = owner
            .and_then(|label| ownership::owner(label, meta.annotation(ownership::REPLICA_SET_ANNOTATION)));
        let started = meta.annotation(ownership::STARTED_ANNOTATION).and_then(|time| time.parse().ok());
        let started = started.unwrap_or(meta.creation_timestamp);
        let WorkOutcome { flags, progress, cause } = match status {
            Ok(status) => {
                WorkOutcome::of(status, meta.generation, started, || self.spec.is_some_and(has_health_rule))
            }
            Err(error) => WorkOutcome {
                flags: TrueConditions::default(),
                progress: Progress::Running { since: started },
                cause: Some(Cause::new(None, &format!("the work's status cannot be read: {error}"))),
            },
        };
        let owner_generation = meta
            .annotation(ownership::REPLICA_SET_GENERATION_ANNOTATION)
            .and_then(|generation| generation.parse().ok());
        let (revision, content) = if owner.is_some() { self.hashes() } else { Default::default() };
        CachedWork {
            uid: meta.uid.into(),
            resource_version: meta.resource_version.into(),
            generation: meta.generation,
            terminating: meta.deletion_timestamp.is_some(),
            deletion_time: meta.deletion_timestamp,
            placement: meta.labels.get(WORK_PLACEMENT_LABEL).copied().unwrap_or_default().into(),
            revision,
            content_hash: content,
            owner,
            grant_hash: meta
                .annotation(ownership::GRANT_ANNOTATION)
                .filter(|hash| !hash.is_empty())
                .map(Box::from),
            bundle: self.bundle().map(Box::new),
            secrets: self.secrets().map(Box::new),
            written_by: meta
                .annotation(ownership::REPLICA_SET_UID_ANNOTATION)
                .map(Box::from)
                .zip(owner_generation),
            is_from_backup: CachedWork::is_from_backup(meta.creation_timestamp, started),
            is_released: meta.annotations.contains_key(ownership::RELEASED_ANNOTATION),
            delivery: DeliveryMode::ManifestWorks,
            has_annotations: !meta.annotations.is_empty(),
            started,
            progress,
            cause: cause.map(Box::new),
            flags,
            feedback: None,
        }
    }

    /// The label saves parsing the large specs, which name no bundle.
    fn bundle(&self) -> Option<SealedBundle> {
        self.metadata.labels.get(BUNDLE_LABEL)?;
        let BundleRef { name, sealed_key, .. } = BundleRef::of(&self.spec?.get().parse().ok()?)?;
        Some(SealedBundle { name: name.into(), recipient: sealed_key?.recipient.into() })
    }

    fn secrets(&self) -> Option<SealedBundle> {
        self.metadata.labels.get(SEALED_SECRETS_LABEL)?;
        let SealedSecrets { name, sealed_key, .. } = SealedSecrets::of(&self.spec?.get().parse().ok()?)?;
        Some(SealedBundle { name: name.into(), recipient: sealed_key.recipient.into() })
    }

    /// The revision and the content hash.
    fn hashes(&self) -> (Arc<str>, Arc<str>) {
        let stamp = self.metadata.annotation(ownership::REVISION_ANNOTATION);
        let (revision, content): (Arc<str>, _) =
            match stamp.and_then(|stamp| ownership::stamped_revision(stamp, self.metadata.generation)) {
                Some((revision, content)) => (revision.into(), content),
                None => (ownership::revision(self.spec.unwrap_or(RawValue::NULL)).into(), None),
            };
        (revision.clone(), content.map_or(revision, Arc::from))
    }
}
