//! Live reads, and writes that are safe to repeat and to race.

use futures::future::BoxFuture;
use http::Request;
use http::header::{ACCEPT, HeaderValue};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{
    Api, ApiResource, DeleteParams, DynamicObject, GetParams, ListParams, ObjectMeta, Patch, PatchParams,
    PostParams,
};
use kube::core::{Status, request};
use kube::{Client, Error, Resource, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Key;

/// An `Accept` header that spares the server from encoding, and us from parsing, the object that we have just
/// written.
const METADATA_ONLY: HeaderValue =
    HeaderValue::from_static("application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json");

const LISTED_METADATA_ONLY: HeaderValue = HeaderValue::from_static(
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json",
);

/// An API client for one kind, in any namespace. Its writes return a lost race as [`WriteOutcome::Stale`], not as an
/// error.
#[derive(Clone)]
pub struct Objects {
    client: Client,
    resource: ApiResource,
}

/// The version of an object that a write was decided on. The write fails if the object has changed since.
#[derive(Clone, Copy, Debug)]
pub struct Preconditions<'a> {
    pub uid: &'a str,
    pub resource_version: &'a str,
}

/// The result of a write that did not fail with an error.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum WriteOutcome {
    Written {
        resource_version: String,
    },
    /// The writer's view of the object was out of date, and nothing was written. A watch on the object is about to
    /// deliver its current state.
    Stale,
}

impl WriteOutcome {
    pub fn is_written(&self) -> bool {
        *self != Self::Stale
    }
}

impl Objects {
    pub fn of<K: Resource<DynamicType = ()>>(client: &Client) -> Self {
        Self::of_resource(client, ApiResource::erase::<K>(&()))
    }

    pub fn of_resource(client: &Client, resource: ApiResource) -> Self {
        Self { client: client.clone(), resource }
    }

    /// Reads the object from the API server, not from a cache. `T` is any view of its JSON.
    pub async fn get<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        let request = self.collection(&key.namespace).get(&key.name, &GetParams::default());
        match self.send(request.map_err(Error::BuildRequest)?).await {
            Err(Error::Api(status)) if is_absent(&status) => Ok(None),
            found => parse(&found?).map(Some),
        }
    }

    /// Lists from the API server, a page at a time. An empty namespace means all namespaces.
    pub async fn list<T: DeserializeOwned>(&self, namespace: &str, labels: &str) -> Result<Vec<T>> {
        self.list_pages(namespace, labels, HeaderValue::from_static("application/json")).await
    }

    /// Like [`Objects::list`], but metadata only, so no Secret's content leaves the API server.
    pub async fn list_metadata(&self, namespace: &str, labels: &str) -> Result<Vec<ObjectMeta>> {
        self.list_metadata_as(namespace, labels).await
    }

    /// Like [`Objects::list_metadata`]. `T` is any view of the metadata's JSON.
    pub async fn list_metadata_as<T: DeserializeOwned>(
        &self,
        namespace: &str,
        labels: &str,
    ) -> Result<Vec<T>> {
        #[derive(Deserialize)]
        struct MetadataOnly<T> {
            metadata: T,
        }

        let all = self.list_pages::<MetadataOnly<T>>(namespace, labels, LISTED_METADATA_ONLY).await?;
        Ok(all.into_iter().map(|object| object.metadata).collect())
    }

    /// Turns a list's 404 into an empty list if discovery confirms that the kind is not served. The 404 alone proves
    /// nothing, as a proxy may answer 404 to anything.
    pub async fn empty_if_unserved<T>(&self, listed: Result<Vec<T>>) -> Result<Vec<T>> {
        match listed {
            Err(Error::Api(status)) if status.code == 404 && !self.is_served().await? => Ok(Vec::new()),
            listed => listed,
        }
    }

    /// Whether the kind's CRD or this namespace is being deleted, or is gone. Kubernetes then deletes all of their
    /// objects, although nobody has asked for the deletion of any single one.
    pub async fn are_deleted_in_bulk(&self, namespace: &str) -> Result<bool> {
        let namespaces = Api::<Namespace>::all(self.client.clone());
        let is_namespace_deleted = async { namespaces.get_metadata_opt(namespace).await.map(is_deleted) };
        match tokio::join!(self.is_crd_deleted(), is_namespace_deleted) {
            (Ok(true), _) | (_, Ok(true)) => Ok(true),
            (crd, namespace) => crd.and(namespace),
        }
    }

    /// Whether the kind's CRD is being deleted, or is gone.
    pub async fn is_crd_deleted(&self) -> Result<bool> {
        let name = format!("{}.{}", self.resource.plural, self.resource.group);
        Api::<CustomResourceDefinition>::all(self.client.clone())
            .get_metadata_opt(&name)
            .await
            .map(is_deleted)
    }

    async fn is_served(&self) -> Result<bool> {
        let ApiResource { group, api_version, plural, .. } = &self.resource;
        let served = if group.is_empty() {
            self.client.list_core_api_resources(api_version).await?
        } else {
            let groups = self.client.list_api_groups().await?.groups;
            if !groups
                .iter()
                .flat_map(|served_group| &served_group.versions)
                .any(|version| version.group_version == *api_version)
            {
                return Ok(false);
            }
            self.client.list_api_group_resources(api_version).await?
        };
        Ok(served.resources.iter().any(|resource| resource.name == *plural))
    }

    async fn list_pages<T: DeserializeOwned>(
        &self,
        namespace: &str,
        labels: &str,
        accept: HeaderValue,
    ) -> Result<Vec<T>> {
        #[derive(Deserialize)]
        struct ListPage<T> {
            metadata: kube::api::ListMeta,
            /// Null in an empty metadata-only list.
            items: Option<Vec<T>>,
        }

        let mut all = Vec::new();
        let mut params = ListParams::default().labels(labels).limit(250);
        loop {
            let mut request = self.collection(namespace).list(&params).map_err(Error::BuildRequest)?;
            request.headers_mut().insert(ACCEPT, accept.clone());
            let page: ListPage<T> = parse(&self.send(request).await?)?;
            all.extend(page.items.unwrap_or_default());
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    /// Returns [`WriteOutcome::Stale`] if an object of that name exists.
    pub async fn create(&self, namespace: &str, object: &impl Serialize) -> Result<WriteOutcome> {
        let body = serde_json::to_vec(object).map_err(Error::SerdeError)?;
        self.write(self.collection(namespace).create(&PostParams::default(), body), Status::is_already_exists)
            .await
    }

    /// Creates or updates the object by server-side apply as `manager`. Only for objects that are wholly ours,
    /// because it forces conflicts with other field managers.
    pub async fn apply(&self, key: &Key, manager: &str, object: &Value) -> Result<()> {
        let patch = Patch::Apply(object);
        let params = PatchParams::apply(manager).force();
        self.write(self.collection(&key.namespace).patch(&key.name, &params, &patch), |_| false)
            .await
            .map(drop)
    }

    /// Sends a JSON merge patch, which leaves the fields that it does not name.
    pub async fn merge(
        &self,
        key: &Key,
        preconditions: Preconditions<'_>,
        patch: Value,
    ) -> Result<WriteOutcome> {
        let request = self.collection(&key.namespace).patch(
            &key.name,
            &PatchParams::default(),
            &preconditions.add_to(patch),
        );
        self.write(request, is_conflict_or_absent).await
    }

    /// Like [`Objects::merge`], whatever the object's version. Only for content that its name determines.
    pub async fn overwrite(&self, key: &Key, patch: Value) -> Result<WriteOutcome> {
        let request =
            self.collection(&key.namespace).patch(&key.name, &PatchParams::default(), &Patch::Merge(patch));
        self.write(request, is_conflict_or_absent).await
    }

    /// Merges fields into the status.
    pub async fn merge_status(
        &self,
        key: &Key,
        preconditions: Preconditions<'_>,
        status: Value,
    ) -> Result<WriteOutcome> {
        let patch = preconditions.add_to(json!({"status": status}));
        let params = PatchParams::default();
        let request = self.collection(&key.namespace).patch_subresource("status", &key.name, &params, &patch);
        self.write(request, is_conflict_or_absent).await
    }

    /// Sends a JSON patch, whose `test` operations are its preconditions. Returns [`WriteOutcome::Stale`] if one of
    /// them fails.
    pub async fn patch(&self, key: &Key, operations: &impl Serialize) -> Result<WriteOutcome> {
        let request = self.collection(&key.namespace).patch(
            &key.name,
            &PatchParams::default(),
            &Patch::Merge(operations),
        );
        let request = request.map(|mut request| {
            let json_patch = HeaderValue::from_static("application/json-patch+json");
            request.headers_mut().insert(http::header::CONTENT_TYPE, json_patch);
            request
        });
        // A patch that does not apply is refused like an invalid object, but with no field named.
        fn does_not_apply(status: &Status) -> bool {
            status.code == 422 && status.details.as_ref().is_none_or(|details| details.causes.is_empty())
        }
        self.write(request, |status| is_conflict_or_absent(status) || does_not_apply(status)).await
    }

    /// Deletes the object if it still has this uid and, where one is given, this resource version. Returns whether it
    /// was deleted.
    pub async fn delete(&self, key: &Key, uid: &str, resource_version: Option<&str>) -> Result<bool> {
        let preconditions = kube::api::Preconditions {
            uid: Some(uid.to_owned()),
            resource_version: resource_version.map(str::to_owned),
        };
        let params = DeleteParams::background().preconditions(preconditions);
        let outcome = self
            .write(self.collection(&key.namespace).delete(&key.name, &params), is_conflict_or_absent)
            .await?;
        Ok(outcome != WriteOutcome::Stale)
    }

    fn collection(&self, namespace: &str) -> request::Request {
        request::Request::new(DynamicObject::url_path(
            &self.resource,
            Some(namespace).filter(|ns| !ns.is_empty()),
        ))
    }

    fn send(&self, request: Request<Vec<u8>>) -> BoxFuture<'_, Result<String>> {
        Box::pin(self.client.request_text(request))
    }

    async fn write(
        &self,
        request: Result<Request<Vec<u8>>, request::Error>,
        is_stale: fn(&Status) -> bool,
    ) -> Result<WriteOutcome> {
        let mut request = request.map_err(Error::BuildRequest)?;
        request.headers_mut().insert(ACCEPT, METADATA_ONLY);
        match self.send(request).await {
            Ok(response) => written(&response),
            Err(Error::Api(status)) if is_stale(&status) => Ok(WriteOutcome::Stale),
            Err(error) => Err(error),
        }
    }
}

impl<'a> Preconditions<'a> {
    pub fn of(meta: &'a ObjectMeta) -> Self {
        let [uid, resource_version] =
            [&meta.uid, &meta.resource_version].map(|field| field.as_deref().unwrap_or_default());
        Self { uid, resource_version }
    }

    fn add_to(self, mut patch: Value) -> Patch<Value> {
        let preconditions = json!({"metadata": {"uid": self.uid, "resourceVersion": self.resource_version}});
        json_patch::merge(&mut patch, &preconditions);
        Patch::Merge(patch)
    }
}

fn parse<T: DeserializeOwned>(response: &str) -> Result<T> {
    serde_json::from_str(response).map_err(Error::SerdeError)
}

fn written(response: &str) -> Result<WriteOutcome> {
    #[derive(Deserialize)]
    struct WriteResponse {
        #[serde(default)]
        metadata: WrittenMeta,
    }
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct WrittenMeta {
        resource_version: String,
    }

    let WriteResponse { metadata } = parse(response)?;
    Ok(WriteOutcome::Written { resource_version: metadata.resource_version })
}

/// A 404 that names the object. A proxy, or a server that does not serve the kind at the moment,
/// answers 404 too, and that is no evidence that the object is gone.
fn is_absent(status: &Status) -> bool {
    status.is_not_found() && status.details.as_ref().is_some_and(|details| !details.name.is_empty())
}

fn is_conflict_or_absent(status: &Status) -> bool {
    status.is_conflict() || is_absent(status)
}

fn is_deleted<K>(found: Option<kube::core::PartialObjectMeta<K>>) -> bool {
    found.is_none_or(|found| found.metadata.deletion_timestamp.is_some())
}

#[cfg(test)]
mod tests;
