//! Keeps the content of each revision in a ControllerRevision. A set's `status.history` is the index.
//!
//! They lie in Windrose's own namespace and not in the set's. A template may hold Secrets, which
//! Kubernetes' `view` role would show there, and nobody may plant a template that admission has not seen.

use std::collections::HashSet;

use k8s_openapi::api::apps::v1::ControllerRevision;
use kube::Client;
use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use windrose_api::selector::is_label_value;
use windrose_api::work::RevisionRecord;
use windrose_controller::{Key, Objects};
use windrose_fleet::Checkpoint;
use windrose_fleet::ownership::{SET_ANNOTATION, SET_UID_ANNOTATION};
use windrose_tailor::Revision;

pub(crate) struct Archive {
    revisions: Objects,
    namespace: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct New<'a, T> {
    api_version: &'static str,
    kind: &'static str,
    metadata: Value,
    revision: i64,
    data: &'a T,
}

impl Archive {
    pub(crate) fn new(client: &Client, namespace: &str) -> Self {
        Self { revisions: Objects::of::<ControllerRevision>(client), namespace: namespace.to_owned() }
    }

    /// Safe to repeat.
    pub(crate) async fn store(
        &self,
        (set, uid): (&Key, &str),
        record: &RevisionRecord,
        data: &Revision,
    ) -> kube::Result<()> {
        self.create((set, uid), name_of(uid, record), record.number, data).await
    }

    /// `None` if it is gone, or is not what the record says.
    pub(crate) async fn load(
        &self,
        (set, uid): (&Key, &str),
        record: &RevisionRecord,
    ) -> kube::Result<Option<Revision>> {
        let stored: Option<Revision> = self.get(set, name_of(uid, record)).await?;
        Ok(stored.filter(|data| data.id() == record.revision))
    }

    /// For a set that goes with its CRD, and may come back from Git with no annotation. Its number is 0, so the
    /// successor's first [`Archive::prune`] deletes it.
    pub(crate) async fn store_checkpoint(
        &self,
        (set, uid): (&Key, &str),
        checkpoint: &Checkpoint,
    ) -> kube::Result<()> {
        self.create((set, uid), checkpoint_name(uid), 0, checkpoint).await
    }

    pub(crate) async fn load_checkpoint(&self, (set, uid): (&Key, &str)) -> kube::Result<Option<Checkpoint>> {
        if is_label_value(uid) { self.get(set, checkpoint_name(uid)).await } else { Ok(None) }
    }

    async fn create(
        &self,
        (set, uid): (&Key, &str),
        name: String,
        revision: i64,
        data: &impl Serialize,
    ) -> kube::Result<()> {
        let metadata = json!({
            "name": name,
            "labels": {SET_UID_ANNOTATION: uid},
            "annotations": {SET_ANNOTATION: set.to_string()},
        });
        let new = New { api_version: "apps/v1", kind: "ControllerRevision", metadata, revision, data };
        self.revisions.create(&self.namespace, &new).await.map(drop)
    }

    async fn get<T: DeserializeOwned>(&self, set: &Key, name: String) -> kube::Result<Option<T>> {
        #[derive(Deserialize)]
        struct Stored<T> {
            metadata: ObjectMeta,
            data: T,
        }
        let stored = self.revisions.get::<Stored<T>>(&Key::new(self.namespace.as_str(), name)).await?;
        Ok(stored.filter(|stored| belongs_to(&stored.metadata, set)).map(|stored| stored.data))
    }

    /// Deletes what a recorded history has dropped since it was `earlier`, and everything for an empty one. A
    /// number is never used again, so this cannot hit what a later history holds.
    pub(crate) async fn prune(
        &self,
        (set, uid): (&Key, &str),
        earlier: &[RevisionRecord],
        history: &[RevisionRecord],
    ) -> kube::Result<()> {
        #[derive(Deserialize)]
        struct Listed {
            metadata: ObjectMeta,
            revision: i64,
        }
        let kept: HashSet<_> = history.iter().map(|record| name_of(uid, record)).collect();
        let latest = history.last().map_or(i64::MAX, |record| record.number);
        let uids: HashSet<_> = earlier.iter().map(|record| stored_under(uid, record)).chain([uid]).collect();
        for uid in uids {
            let all = self.revisions.list(&self.namespace, &format!("{SET_UID_ANNOTATION}={uid}")).await?;
            for Listed { metadata, revision } in all {
                let key = Key::of(&metadata);
                if revision <= latest && !kept.contains(&*key.name) && belongs_to(&metadata, set) {
                    self.revisions.delete(&key, &metadata.uid.unwrap_or_default(), None).await?;
                }
            }
        }
        Ok(())
    }
}

/// A record may come from an annotation that the set's author wrote, and name the revision of another team.
fn belongs_to(revision: &ObjectMeta, set: &Key) -> bool {
    revision.annotations.as_ref().and_then(|all| all.get(SET_ANNOTATION)) == Some(&set.to_string())
}

fn stored_under<'a>(uid: &'a str, record: &'a RevisionRecord) -> &'a str {
    record.stored_under.as_deref().filter(|uid| is_label_value(uid)).unwrap_or(uid)
}

fn checkpoint_name(uid: &str) -> String {
    format!("rollout-{uid}-checkpoint")
}

fn name_of(uid: &str, record: &RevisionRecord) -> String {
    let hash: String = record.revision.chars().filter(char::is_ascii_alphanumeric).take(10).collect();
    format!("rollout-{}-{}-{hash}", stored_under(uid, record), record.number)
}
