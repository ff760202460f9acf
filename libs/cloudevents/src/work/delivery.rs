//! The events that carry a work's spec to an agent.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use windrose_api::work::{BundleRef, Directives};

use super::{METADATA, metadata, with_metadata};
use crate::event::{DELETION, RESOURCE_ID, RESOURCE_VERSION};
use crate::{Action, DataType, Event, MalformedEvent};

const VANISHED: &str = "windrosevanished";

/// One version of a work, as a source sends it to an agent.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub uid: String,
    pub generation: i64,
    /// Any field may be missing, even the name.
    pub metadata: ObjectMeta,
    pub presence: WorkPresence,
    /// Sources other than Windrose send no spec with a deletion.
    pub spec: Option<Arc<WireSpec>>,
    /// The work's status as the source has it, for an agent that has lost its own. Only Windrose sends it.
    pub status: Option<Arc<RawValue>>,
}

/// Whether the source still has a work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkPresence {
    Live,
    /// Someone has deleted the work, and the source waits for the agent to remove its objects.
    Terminating,
    /// The source does not have the work, and cannot say why. The source may have lost its store.
    Vanished,
}

/// A work's spec, as it is on the wire. Open Cluster Management calls it a manifest bundle.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireSpec {
    manifests: Option<Vec<Box<RawValue>>>,
    #[serde(skip_serializing_if = "Value::is_null")]
    delete_option: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    manifest_configs: Option<Box<RawValue>>,
    #[serde(rename = "executer", skip_serializing_if = "Option::is_none")]
    executor: Option<Box<RawValue>>,
    #[serde(rename = "windroseLifecycle", skip_serializing_if = "Option::is_none")]
    lifecycle: Option<Box<RawValue>>,
    #[serde(rename = "windroseBundle", skip_serializing_if = "Option::is_none")]
    bundle: Option<Box<BundleRef>>,
    #[serde(rename = "windroseSealedSecrets", skip_serializing_if = "Option::is_none")]
    sealed_secrets: Option<Box<RawValue>>,
}

/// The fields of a [`WireSpec`], under the names that a ManifestWork's spec gives them.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RawWorkSpec {
    workload: Workload,
    delete_option: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    manifest_configs: Option<Box<RawValue>>,
    executor: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lifecycle: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bundle: Option<Box<BundleRef>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sealed_secrets: Option<Box<RawValue>>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Workload {
    manifests: Vec<Box<RawValue>>,
}

impl WireSpec {
    /// Parses the JSON of a ManifestWork's spec.
    pub fn of_spec(json: &str) -> serde_json::Result<Self> {
        let RawWorkSpec {
            workload,
            delete_option,
            manifest_configs,
            executor,
            lifecycle,
            bundle,
            sealed_secrets,
        } = serde_json::from_str(json)?;
        Ok(Self {
            manifests: Some(workload.manifests),
            delete_option,
            manifest_configs,
            executor,
            lifecycle,
            bundle,
            sealed_secrets,
        })
    }

    /// The JSON of a ManifestWork's spec.
    pub fn to_spec(&self) -> String {
        let Self {
            manifests,
            mut delete_option,
            manifest_configs,
            executor,
            lifecycle,
            bundle,
            sealed_secrets,
        } = self.clone();
        // A source with no API server behind it fills in no defaults, and sends an unset policy as "".
        if let Some(fields) = delete_option.as_object_mut() {
            fields.retain(|_, value| value != "");
        }
        let workload = Workload { manifests: manifests.unwrap_or_default() };
        serde_json::to_string(&RawWorkSpec {
            workload,
            delete_option,
            manifest_configs,
            executor,
            lifecycle,
            bundle,
            sealed_secrets,
        })
        .unwrap_or_default()
    }

    /// Drops the manifests that are not hooks of a deletion.
    #[must_use]
    pub fn with_only_delete_hooks(&self) -> Self {
        let is_hook = |manifest: &RawValue| {
            serde_json::from_str(manifest.get()).is_ok_and(|manifest| {
                Directives::of_manifest(&manifest).hook.is_some_and(|hook| hook.runs_on_delete())
            })
        };
        Self {
            manifests: Some(self.manifests().iter().filter(|manifest| is_hook(manifest)).cloned().collect()),
            ..self.clone()
        }
    }

    /// Whether the work's deletion is to leave some of its objects, or all.
    pub fn orphans_objects(&self) -> bool {
        matches!(self.delete_option["propagationPolicy"].as_str(), Some("Orphan" | "SelectivelyOrphan"))
    }

    pub fn bundle_name(&self) -> Option<&str> {
        Some(&self.bundle.as_ref()?.name)
    }

    pub fn manifests(&self) -> &[Box<RawValue>] {
        self.manifests.as_deref().unwrap_or_default()
    }
}

impl Delivery {
    /// A delivery which says that the source has no work with this uid.
    pub fn vanished(uid: &str, name: Option<&str>, generation: i64) -> Self {
        let metadata = ObjectMeta { name: name.map(str::to_owned), ..ObjectMeta::default() };
        let presence = WorkPresence::Vanished;
        Self { uid: uid.to_owned(), generation, metadata, presence, spec: None, status: None }
    }

    pub fn event(&self, action: Action, source: &str, cluster: &str) -> Event {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Data<'a> {
            #[serde(flatten)]
            spec: &'a WireSpec,
            #[serde(skip_serializing_if = "Option::is_none")]
            windrose_status: Option<&'a RawValue>,
        }

        let mut event =
            with_metadata(Event::new(DataType::Works.spec(action), source, cluster), &self.metadata)
                .with_text(RESOURCE_ID, &self.uid)
                .with_integer(RESOURCE_VERSION, self.generation);
        if let Some(spec) = &self.spec {
            event = event.with_data(&Data { spec, windrose_status: self.status.as_deref() });
        }
        let deleted = self.metadata.deletion_timestamp.as_ref().map_or_else(Timestamp::now, |time| time.0);
        match self.presence {
            WorkPresence::Live => event,
            WorkPresence::Terminating => event.with_time(DELETION, deleted),
            WorkPresence::Vanished => event.with_time(DELETION, deleted).with_text(VANISHED, "true"),
        }
    }

    pub fn of(event: &Event) -> Result<Self, MalformedEvent> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Extra {
            windrose_status: Option<Box<RawValue>>,
        }

        // This is how other sources respond to a resync that lists an id which they do not know.
        let is_bare = event.kind.action == Action::ResyncResponse && !event.has(METADATA);
        let presence = match event.is_deletion() {
            false => WorkPresence::Live,
            true if is_bare || event.has(VANISHED) => WorkPresence::Vanished,
            true => WorkPresence::Terminating,
        };
        let (spec, status) = match presence == WorkPresence::Live || event.data.is_some() {
            true => (Some(Arc::new(event.data()?)), event.data::<Extra>()?.windrose_status.map(Arc::from)),
            false => (None, None),
        };
        let generation = match event.integer(RESOURCE_VERSION) {
            Err(_) if presence == WorkPresence::Vanished => 0,
            generation => generation?,
        };
        let uid = event.resource_id()?.to_owned();
        Ok(Self { uid, generation, metadata: metadata(event)?, presence, spec, status })
    }
}
