//! How a shard is stored in a ConfigMap, and a revision in a Secret: the name, the labels and the format version.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use windrose_api::SHARD_LABEL;
use windrose_controller::{Key, Preconditions};
use windrose_hub_cache::ownership::REPLICA_SET_ANNOTATION;

use crate::{PlanShard, RevisionTemplate, ShardKey, StatusShard, work_name};

/// The label that ties a shard to its replica set. Its value is the name of the replica set's works.
pub(crate) const WORK_LABEL: &str = "windrose.dev/work";
/// The label that holds a shard's bucket number, or a revision Secret's revision id.
pub(crate) const PART_LABEL: &str = "windrose.dev/part";
/// The format version, which covers the number of buckets. A reader refuses a shard of any other version, and then
/// changes none of the works in it.
const VERSION: &str = "1";

/// The content of one kind of shard: a plan, a status or a revision.
pub trait ShardContent: Serialize + DeserializeOwned {
    const KIND: &'static str;

    /// `None` if the shard is of another kind.
    fn from_shard(shard: Shard) -> Option<Arc<StoredShard<Self>>>;

    /// Fails if this content is too large to replace `old`.
    fn check_size(&self, _old: &Self) -> Result<(), String> {
        Ok(())
    }
}

/// A parsed plan shard, status shard or revision Secret.
///
/// Parsing fails for an object whose name does not match its labels, such as a copy of a shard.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "ConfigMap")]
pub enum Shard {
    Plan(ShardKey, Arc<StoredShard<PlanShard>>),
    Status(ShardKey, Arc<StoredShard<StatusShard>>),
    /// A revision Secret, with its replica set and the revision's id.
    Revision(Key, Arc<str>, Arc<StoredShard<RevisionTemplate>>),
    /// A shard of which only the replica set is known.
    Unreadable(Key, Arc<UnreadableShard>),
}

/// A [`Shard`] that is parsed from a Secret.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Secret")]
pub(crate) struct SecretShard(pub Shard);

/// A shard whose kind or format version is unknown, or whose content does not parse.
#[derive(Debug)]
pub struct UnreadableShard {
    pub message: String,
    pub(crate) key: Key,
    /// The bucket, if this is a plan shard.
    pub(crate) plan_bucket: Option<u8>,
}

/// A shard's content at one resource version.
#[derive(Debug)]
pub struct StoredShard<T> {
    pub content: T,
    pub created: Timestamp,
    pub(crate) key: Key,
    pub(crate) uid: String,
    pub(crate) resource_version: String,
}

impl<T> StoredShard<T> {
    pub(crate) fn preconditions(&self) -> Preconditions<'_> {
        Preconditions { uid: &self.uid, resource_version: &self.resource_version }
    }
}

impl Shard {
    pub(crate) fn replica_set(&self) -> &Key {
        match self {
            Self::Plan(ShardKey { replica_set, .. }, _)
            | Self::Status(ShardKey { replica_set, .. }, _)
            | Self::Revision(replica_set, ..)
            | Self::Unreadable(replica_set, _) => replica_set,
        }
    }

    pub(crate) fn key(&self) -> &Key {
        match self {
            Self::Plan(_, stored) => &stored.key,
            Self::Status(_, stored) => &stored.key,
            Self::Revision(_, _, stored) => &stored.key,
            Self::Unreadable(_, unreadable) => &unreadable.key,
        }
    }
}

impl TryFrom<ConfigMap> for Shard {
    type Error = String;

    fn try_from(config_map: ConfigMap) -> Result<Self, String> {
        let meta = &config_map.metadata;
        let name = meta.name.as_deref().unwrap_or_default();
        let label = |key| meta.labels.as_ref().and_then(|labels| labels.get(key)).map_or("", String::as_str);
        let replica_set = meta
            .annotations
            .as_ref()
            .and_then(|annotations| annotations.get(REPLICA_SET_ANNOTATION)?.split_once('/'));
        let kind = label(SHARD_LABEL);
        let part = label(PART_LABEL);
        let replica_set = replica_set.map(|(namespace, name)| Key::new(namespace, name));
        let replica_set = replica_set.filter(|replica_set| name == name_of(kind, replica_set, part));
        let replica_set = replica_set.ok_or_else(|| {
            format!("{name} is labelled as a shard, but its name does not match its labels")
        })?;
        let shard_key = |bucket| ShardKey { replica_set: replica_set.clone(), bucket };
        let shard = match (kind, part.parse()) {
            (PlanShard::KIND, Ok(bucket)) => {
                parse_content(&config_map).map(|stored| Self::Plan(shard_key(bucket), stored))
            }
            (StatusShard::KIND, Ok(bucket)) => {
                parse_content(&config_map).map(|stored| Self::Status(shard_key(bucket), stored))
            }
            (RevisionTemplate::KIND, _) => parse_content(&config_map)
                .map(|stored| Self::Revision(replica_set.clone(), part.into(), stored)),
            _ => Err(format!("its kind {kind:?} or its part {part:?} is unknown")),
        };
        Ok(shard.unwrap_or_else(|why| {
            let key = Key::of(meta);
            let plan_bucket = part.parse().ok().filter(|_| kind == PlanShard::KIND);
            let why = format!("the shard {name} cannot be read: {why}");
            Self::Unreadable(replica_set, Arc::new(UnreadableShard { message: why, key, plan_bucket }))
        }))
    }
}

impl TryFrom<Secret> for SecretShard {
    type Error = String;

    fn try_from(Secret { metadata, data, .. }: Secret) -> Result<Self, String> {
        let text = |(key, ByteString(bytes))| (key, String::from_utf8(bytes).unwrap_or_default());
        let data = data.map(|data| data.into_iter().map(text).collect());
        Shard::try_from(ConfigMap { metadata, data, ..ConfigMap::default() }).map(Self)
    }
}

/// Converts a shard's ConfigMap into a Secret with the same name, labels and data.
pub(crate) fn into_secret(ConfigMap { metadata, data, .. }: ConfigMap) -> Secret {
    let ObjectMeta { name, labels, annotations, .. } = metadata;
    let bytes = data.into_iter().flatten().map(|(key, text)| (key, ByteString(text.into_bytes())));
    Secret {
        metadata: ObjectMeta { name, labels, annotations, ..ObjectMeta::default() },
        data: Some(bytes.collect()),
        ..Secret::default()
    }
}

fn parse_content<T: ShardContent>(config_map: &ConfigMap) -> Result<Arc<StoredShard<T>>, String> {
    let field = |key| config_map.data.as_ref().and_then(|data| data.get(key)).map_or("", String::as_str);
    if field("version") != VERSION {
        return Err(format!(
            "its format is version {:?}, and this Windrose knows {VERSION}",
            field("version")
        ));
    }
    // The parser's error message could quote a Secret.
    let content = serde_json::from_str(field("content"))
        .map_err(|error| format!("its content is damaged at column {}", error.column()))?;
    let Preconditions { uid, resource_version } = Preconditions::of(&config_map.metadata);
    Ok(Arc::new(StoredShard {
        content,
        created: config_map.metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default(),
        key: Key::of(&config_map.metadata),
        uid: uid.to_owned(),
        resource_version: resource_version.to_owned(),
    }))
}

pub(crate) fn name_of(kind: &str, replica_set: &Key, part: &str) -> String {
    format!("windrose-{kind}-{}-{part}", work_name(replica_set))
}

pub(crate) fn to_config_map<T: ShardContent>(
    replica_set: &Key,
    part: &str,
    content: &T,
) -> serde_json::Result<ConfigMap> {
    let labels = [(SHARD_LABEL, T::KIND), (WORK_LABEL, &work_name(replica_set)), (PART_LABEL, part)];
    let metadata = ObjectMeta {
        name: Some(name_of(T::KIND, replica_set, part)),
        labels: Some(string_map(&labels)),
        annotations: Some(string_map(&[(REPLICA_SET_ANNOTATION, &replica_set.to_string())])),
        ..ObjectMeta::default()
    };
    let data = string_map(&[("version", VERSION), ("content", &serde_json::to_string(content)?)]);
    Ok(ConfigMap { metadata, data: Some(data), ..ConfigMap::default() })
}

fn string_map(entries: &[(&str, &str)]) -> BTreeMap<String, String> {
    entries.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
}

/// The size of the value as JSON, in bytes.
pub(crate) fn json_size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}
