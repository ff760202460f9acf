//! Which objects outlive their work, unless the user asks for their deletion.

use serde_json::Value;

use super::{DeleteOption, Directives, PropagationPolicy};

/// What an agent does by default with an object that it owns, once the object is no longer in its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    Delete,
    /// A Namespace or a CRD. Deleting it deletes every object in it, so it is deleted only once it has none.
    KeepWhileInUse,
    /// The object holds data, or an annotation says to keep it.
    Keep,
}

impl Retention {
    pub fn of(group: &str, kind: &str, directives: &Directives) -> Self {
        if directives.keep { Self::Keep } else { Self::of_kind(group, kind) }
    }

    pub fn of_kind(group: &str, kind: &str) -> Self {
        match (group, kind) {
            ("", "PersistentVolumeClaim" | "PersistentVolume")
            | ("snapshot.storage.k8s.io", "VolumeSnapshot" | "VolumeSnapshotContent") => Self::Keep,
            ("", "Namespace") | ("apiextensions.k8s.io", "CustomResourceDefinition") => Self::KeepWhileInUse,
            _ => Self::Delete,
        }
    }

    pub fn of_manifest(manifest: &Value) -> Self {
        let api_version = manifest["apiVersion"].as_str().unwrap_or_default();
        let group = api_version.split_once('/').map_or("", |(group, _)| group);
        Self::of(group, manifest["kind"].as_str().unwrap_or_default(), &Directives::of_manifest(manifest))
    }
}

impl DeleteOption {
    /// Whether the option asks for every object to be deleted, whatever its [`Retention`]. With
    /// `ttlSecondsAfterFinished` set, `Foreground` may be no more than the CRD's default, so it does not count.
    pub fn deletes_data(&self) -> bool {
        self.propagation_policy == PropagationPolicy::Foreground && self.ttl_seconds_after_finished.is_none()
    }
}
