//! A page as a ConfigMap or, for a revision, a Secret: its name, its labels and the version of its format.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use windrose_api::PAGE_LABEL;
use windrose_controller::{Guard, Key};
use windrose_hub_cache::ownership::SET_ANNOTATION;

use crate::{Plan, Reports, Slot, Template, work_name};

pub(crate) const WORK_LABEL: &str = "windrose.dev/work";
/// A bucket's number, or a revision's id.
pub(crate) const PART_LABEL: &str = "windrose.dev/part";
/// A reader refuses any other, and then changes nothing that the page is about. The number of buckets is
/// part of it.
const VERSION: &str = "1";

/// What one kind of page holds.
pub trait Content: Serialize + DeserializeOwned {
    const KIND: &'static str;

    fn of(page: Page) -> Option<Arc<Stored<Self>>>;

    /// Whether it may take the place of `old`.
    fn check_room(&self, _old: &Self) -> Result<(), String> {
        Ok(())
    }
}

/// A ConfigMap that is not named as its labels say, such as a copy of a page, is none.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "ConfigMap")]
pub enum Page {
    Plan(Slot, Arc<Stored<Plan>>),
    Reports(Slot, Arc<Stored<Reports>>),
    /// With its set and its id.
    Revision(Key, Arc<str>, Arc<Stored<Template>>),
    /// It is known only whose it is.
    Unreadable(Key, Arc<Damage>),
}

/// A page that is read from a Secret.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Secret")]
pub(crate) struct SecretPage(pub Page);

#[derive(Debug)]
pub struct Damage {
    pub why: String,
    pub(crate) key: Key,
    /// The bucket, if it is a plan.
    pub(crate) plan: Option<u8>,
}

/// One version of a page.
#[derive(Debug)]
pub struct Stored<T> {
    pub content: T,
    pub created: Timestamp,
    pub(crate) key: Key,
    pub(crate) uid: String,
    pub(crate) resource_version: String,
}

impl<T> Stored<T> {
    pub(crate) fn guard(&self) -> Guard<'_> {
        Guard { uid: &self.uid, resource_version: &self.resource_version }
    }
}

impl Page {
    pub(crate) fn set(&self) -> &Key {
        match self {
            Self::Plan(Slot { set, .. }, _)
            | Self::Reports(Slot { set, .. }, _)
            | Self::Revision(set, ..)
            | Self::Unreadable(set, _) => set,
        }
    }

    pub(crate) fn key(&self) -> &Key {
        match self {
            Self::Plan(_, stored) => &stored.key,
            Self::Reports(_, stored) => &stored.key,
            Self::Revision(_, _, stored) => &stored.key,
            Self::Unreadable(_, damage) => &damage.key,
        }
    }
}

impl TryFrom<ConfigMap> for Page {
    type Error = String;

    fn try_from(map: ConfigMap) -> Result<Self, String> {
        let meta = &map.metadata;
        let name = meta.name.as_deref().unwrap_or_default();
        let label = |key| meta.labels.as_ref().and_then(|it| it.get(key)).map_or("", String::as_str);
        let set = meta.annotations.as_ref().and_then(|it| it.get(SET_ANNOTATION)?.split_once('/'));
        let kind = label(PAGE_LABEL);
        let part = label(PART_LABEL);
        let set = set.map(|(namespace, name)| Key::new(namespace, name));
        let set = set.filter(|set| name == name_of(kind, set, part));
        let set =
            set.ok_or_else(|| format!("{name} is labelled as a page, but not named as that page is"))?;
        let slot = |bucket| Slot { set: set.clone(), bucket };
        let page = match (kind, part.parse()) {
            (Plan::KIND, Ok(bucket)) => read(&map).map(|it| Self::Plan(slot(bucket), it)),
            (Reports::KIND, Ok(bucket)) => read(&map).map(|it| Self::Reports(slot(bucket), it)),
            (Template::KIND, _) => read(&map).map(|it| Self::Revision(set.clone(), part.into(), it)),
            _ => Err("it is of no known kind".to_owned()),
        };
        Ok(page.unwrap_or_else(|why| {
            let key = Key::of(meta);
            let plan = part.parse().ok().filter(|_| kind == Plan::KIND);
            let why = format!("the page {name} cannot be read: {why}");
            Self::Unreadable(set, Arc::new(Damage { why, key, plan }))
        }))
    }
}

impl TryFrom<Secret> for SecretPage {
    type Error = String;

    fn try_from(Secret { metadata, data, .. }: Secret) -> Result<Self, String> {
        let text = |(key, ByteString(bytes))| (key, String::from_utf8(bytes).unwrap_or_default());
        let data = data.map(|data| data.into_iter().map(text).collect());
        Page::try_from(ConfigMap { metadata, data, ..ConfigMap::default() }).map(Self)
    }
}

/// The Secret that holds the same page.
pub(crate) fn into_secret(ConfigMap { metadata, data, .. }: ConfigMap) -> Secret {
    let ObjectMeta { name, labels, annotations, .. } = metadata;
    let bytes = data.into_iter().flatten().map(|(key, text)| (key, ByteString(text.into_bytes())));
    Secret {
        metadata: ObjectMeta { name, labels, annotations, ..ObjectMeta::default() },
        data: Some(bytes.collect()),
        ..Secret::default()
    }
}

fn read<T: Content>(map: &ConfigMap) -> Result<Arc<Stored<T>>, String> {
    let field = |key| map.data.as_ref().and_then(|it| it.get(key)).map_or("", String::as_str);
    if field("version") != VERSION {
        return Err(format!(
            "its format is version {:?}, and this Windrose knows {VERSION}",
            field("version")
        ));
    }
    // The parser's own words could quote a Secret.
    let content = serde_json::from_str(field("content"))
        .map_err(|error| format!("its content is damaged at column {}", error.column()))?;
    let Guard { uid, resource_version } = Guard::of(&map.metadata);
    Ok(Arc::new(Stored {
        content,
        created: map.metadata.creation_timestamp.as_ref().map(|it| it.0).unwrap_or_default(),
        key: Key::of(&map.metadata),
        uid: uid.to_owned(),
        resource_version: resource_version.to_owned(),
    }))
}

pub(crate) fn name_of(kind: &str, set: &Key, part: &str) -> String {
    format!("windrose-{kind}-{}-{part}", work_name(set))
}

pub(crate) fn object<T: Content>(set: &Key, part: &str, content: &T) -> serde_json::Result<ConfigMap> {
    let labels = [(PAGE_LABEL, T::KIND), (WORK_LABEL, &work_name(set)), (PART_LABEL, part)];
    let metadata = ObjectMeta {
        name: Some(name_of(T::KIND, set, part)),
        labels: Some(map(&labels)),
        annotations: Some(map(&[(SET_ANNOTATION, &set.to_string())])),
        ..ObjectMeta::default()
    };
    let data = map(&[("version", VERSION), ("content", &serde_json::to_string(content)?)]);
    Ok(ConfigMap { metadata, data: Some(data), ..ConfigMap::default() })
}

fn map(entries: &[(&str, &str)]) -> BTreeMap<String, String> {
    entries.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
}

/// Of its JSON, in bytes.
pub(crate) fn size_of(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}
