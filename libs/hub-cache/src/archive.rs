//! Keeps the content of each revision in a Secret. A replica set's `status.history` is the index.
//!
//! The Secrets are not in the replica set's namespace, where its author could plant a template that admission has not
//! seen.

use std::collections::HashSet;
use std::io::{BufReader, Write};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use k8s_openapi::ByteString;
use k8s_openapi::api::apps::v1::ControllerRevision;
use k8s_openapi::api::core::v1::Secret;
use kube::api::ObjectMeta;
use kube::{Client, Error};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use windrose_api::selector::is_label_value;
use windrose_api::work::RevisionHistoryEntry;
use windrose_controller::{Key, Objects, Preconditions, Watch};
use windrose_render::Revision;

use crate::ownership::{REPLICA_SET_ANNOTATION, REPLICA_SET_UID_ANNOTATION};
use crate::{Checkpoint, RevisionSecrets};

const NUMBER_LABEL: &str = "windrose.dev/revision-number";
/// The key in the Secret's data. A Secret holds less than a replica set does, so the content is compressed.
const CONTENT_KEY: &str = "content.json.gz";

/// Stores and loads the revisions in replica sets' histories.
#[derive(Clone)]
pub struct RevisionArchive {
    client: Client,
    namespace: String,
    secrets: RevisionSecrets,
}

impl RevisionArchive {
    /// `namespace` is the one that Windrose runs in.
    pub fn new(client: &Client, namespace: &str) -> Self {
        Self {
            client: client.clone(),
            namespace: namespace.to_owned(),
            secrets: RevisionSecrets::new(client, namespace),
        }
    }

    /// Stores the content of the revision that `entry` names. Safe to repeat.
    pub async fn store(
        &self,
        (replica_set, uid): (&Key, &str),
        entry: &RevisionHistoryEntry,
        data: &Revision,
    ) -> kube::Result<()> {
        let mut metadata = metadata(replica_set, uid, name_of(uid, entry));
        if let Some(bundle) = data.bundle() {
            bundle.mark_as_needed_by(&mut metadata);
        }
        self.create(metadata, entry.number, data).await
    }

    /// `None` if the Secret is missing, or holds another revision than `entry` names.
    pub async fn load(
        &self,
        (replica_set, uid): (&Key, &str),
        entry: &RevisionHistoryEntry,
    ) -> kube::Result<Option<Revision>> {
        let stored: Option<Revision> = self.get(replica_set, &name_of(uid, entry)).await?;
        Ok(stored.filter(|data| data.id() == entry.revision))
    }

    /// For a replica set that is deleted with its CRD, and may come back from Git with no checkpoint annotation. The
    /// Secret's revision number is 0, so the recreated replica set's first [`RevisionArchive::prune`] deletes it.
    pub async fn store_checkpoint(
        &self,
        (replica_set, uid): (&Key, &str),
        checkpoint: &Checkpoint,
    ) -> kube::Result<()> {
        self.create(metadata(replica_set, uid, checkpoint_name(uid)), 0, checkpoint).await
    }

    pub async fn load_checkpoint(
        &self,
        (replica_set, uid): (&Key, &str),
    ) -> kube::Result<Option<Checkpoint>> {
        if is_label_value(uid) { self.get(replica_set, &checkpoint_name(uid)).await } else { Ok(None) }
    }

    /// Deletes the revisions that are not in `history`, which is all of them if it is empty. `earlier` is the history
    /// before the change. A revision number is never reused, so this cannot delete a revision of a later history.
    pub async fn prune(
        &self,
        (replica_set, uid): (&Key, &str),
        earlier: &[RevisionHistoryEntry],
        history: &[RevisionHistoryEntry],
    ) -> kube::Result<()> {
        let kept: HashSet<_> = history.iter().map(|entry| name_of(uid, entry)).collect();
        let latest = history.last().map_or(i64::MAX, |entry| entry.number);
        let uids: HashSet<_> = earlier.iter().map(|entry| stored_under(uid, entry)).chain([uid]).collect();
        for uid in uids {
            for stored in self.secrets.list(&format!("{REPLICA_SET_UID_ANNOTATION}={uid}")).await? {
                let name = Key::of(&stored).name;
                if number_of(&stored) <= Some(latest)
                    && !kept.contains(&*name)
                    && belongs_to(&stored, replica_set)
                {
                    self.secrets.delete(&name, Preconditions::of(&stored).uid).await?;
                }
            }
        }
        Ok(())
    }

    /// Watches the revisions that version 0.1.0 has stored in ControllerRevisions.
    pub fn watch_unmigrated(&self) -> Watch {
        Watch::of::<ControllerRevision>(&self.client)
            .namespace(&self.namespace)
            .labels(REPLICA_SET_UID_ANNOTATION)
    }

    /// Moves a revision from its ControllerRevision into a Secret. Safe to repeat.
    pub async fn migrate(&self, key: &Key) -> kube::Result<()> {
        #[derive(Deserialize)]
        struct Unmigrated {
            metadata: ObjectMeta,
            revision: i64,
            data: Box<RawValue>,
        }
        let revisions = Objects::of::<ControllerRevision>(&self.client);
        let Some(Unmigrated { metadata, revision, data }) = revisions.get(key).await? else { return Ok(()) };
        let ObjectMeta { name, labels, annotations, uid, .. } = metadata;
        self.create(ObjectMeta { name, labels, annotations, ..ObjectMeta::default() }, revision, &data)
            .await?;
        revisions.delete(key, &uid.unwrap_or_default(), None).await.map(drop)
    }

    async fn create(
        &self,
        mut metadata: ObjectMeta,
        number: i64,
        content: &impl Serialize,
    ) -> kube::Result<()> {
        metadata.labels.get_or_insert_default().insert(NUMBER_LABEL.to_owned(), number.to_string());
        let data = [(CONTENT_KEY.to_owned(), compress(content).map_err(Error::SerdeError)?)];
        let secret = Secret { metadata, data: Some(data.into()), immutable: Some(true), ..Secret::default() };
        self.secrets.create(&secret).await
    }

    async fn get<T: DeserializeOwned>(&self, replica_set: &Key, name: &str) -> kube::Result<Option<T>> {
        let mut stored = self.secrets.get(name).await?;
        // The revision may be needed before the migration has reached it.
        if stored.is_none() {
            self.migrate(&Key::new(self.namespace.as_str(), name)).await?;
            stored = self.secrets.get(name).await?;
        }
        let own = stored.filter(|secret| belongs_to(&secret.metadata, replica_set));
        // A parser's error could quote the content, so a damaged revision counts as missing.
        Ok(own.and_then(|secret| {
            serde_json::from_reader(BufReader::new(GzDecoder::new(&*secret.data?.get(CONTENT_KEY)?.0))).ok()
        }))
    }
}

fn metadata(replica_set: &Key, uid: &str, name: String) -> ObjectMeta {
    ObjectMeta {
        name: Some(name),
        labels: Some([(REPLICA_SET_UID_ANNOTATION.to_owned(), uid.to_owned())].into()),
        annotations: Some([(REPLICA_SET_ANNOTATION.to_owned(), replica_set.to_string())].into()),
        ..ObjectMeta::default()
    }
}

fn compress(content: &impl Serialize) -> serde_json::Result<ByteString> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    let written = encoder.write_all(&serde_json::to_vec(content)?).and_then(|()| encoder.finish());
    written.map(ByteString).map_err(serde_json::Error::io)
}

fn number_of(revision: &ObjectMeta) -> Option<i64> {
    revision.labels.as_ref()?.get(NUMBER_LABEL)?.parse().ok()
}

/// Whether the Secret was stored for this replica set. A history entry may come from an annotation that the replica
/// set's author wrote, and name another team's revision.
fn belongs_to(revision: &ObjectMeta, replica_set: &Key) -> bool {
    revision.annotations.as_ref().and_then(|annotations| annotations.get(REPLICA_SET_ANNOTATION))
        == Some(&replica_set.to_string())
}

fn stored_under<'a>(uid: &'a str, entry: &'a RevisionHistoryEntry) -> &'a str {
    entry.stored_under.as_deref().filter(|uid| is_label_value(uid)).unwrap_or(uid)
}

fn checkpoint_name(uid: &str) -> String {
    format!("rollout-{uid}-checkpoint")
}

fn name_of(uid: &str, entry: &RevisionHistoryEntry) -> String {
    let hash: String = entry.revision.chars().filter(char::is_ascii_alphanumeric).take(10).collect();
    format!("rollout-{}-{}-{hash}", stored_under(uid, entry), entry.number)
}
