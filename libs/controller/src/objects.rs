//! Live reads, and writes that are safe to repeat and to race.

use http::Request;
use http::header::{ACCEPT, HeaderValue};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{
    Api, ApiResource, DeleteParams, DynamicObject, GetParams, ListParams, ObjectMeta, Patch, PatchParams,
    PostParams, Preconditions,
};
use kube::core::{Status, request};
use kube::{Client, Error, Resource, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Key;

/// Spares the server from encoding, and us from reading, an object that we have just sent.
const METADATA_ONLY: HeaderValue =
    HeaderValue::from_static("application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json");

const LISTED_METADATA_ONLY: HeaderValue = HeaderValue::from_static(
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json",
);

/// The objects of one kind, in any namespace.
#[derive(Clone)]
pub struct Objects {
    client: Client,
    resource: ApiResource,
}

/// The version of an object that a write was decided on.
#[derive(Clone, Copy, Debug)]
pub struct Guard<'a> {
    pub uid: &'a str,
    pub resource_version: &'a str,
}

/// How a write ended, short of an error.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    Written {
        resource_version: String,
    },
    /// The object is not as the writer believed, and nothing was written. A watch on it is about to
    /// say how it is.
    Stale,
}

impl Objects {
    pub fn of<K: Resource<DynamicType = ()>>(client: &Client) -> Self {
        Self::of_resource(client, ApiResource::erase::<K>(&()))
    }

    pub fn of_resource(client: &Client, resource: ApiResource) -> Self {
        Self { client: client.clone(), resource }
    }

    /// Reads past every cache. `T` is any view of the object's JSON.
    pub async fn get<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        let request = self.collection(&key.namespace).get(&key.name, &GetParams::default());
        match self.client.request(request.map_err(Error::BuildRequest)?).await {
            Err(Error::Api(status)) if is_absent(&status) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Lists past every cache, a page at a time. An empty namespace means all of them.
    pub async fn list<T: DeserializeOwned>(&self, namespace: &str, labels: &str) -> Result<Vec<T>> {
        self.pages(namespace, labels, HeaderValue::from_static("application/json")).await
    }

    /// The same, but no Secret's content leaves the API server.
    pub async fn list_metadata(&self, namespace: &str, labels: &str) -> Result<Vec<ObjectMeta>> {
        #[derive(Deserialize)]
        struct Named {
            metadata: ObjectMeta,
        }

        let all = self.pages::<Named>(namespace, labels, LISTED_METADATA_ONLY).await?;
        Ok(all.into_iter().map(|it| it.metadata).collect())
    }

    /// Takes a listing's 404 for an empty list if discovery confirms that the kind is not served. A proxy
    /// may answer 404 to anything.
    pub async fn or_unserved<T>(&self, listed: Result<Vec<T>>) -> Result<Vec<T>> {
        match listed {
            Err(Error::Api(status)) if status.code == 404 && !self.is_served().await? => Ok(Vec::new()),
            listed => listed,
        }
    }

    /// Whether the kind's CRD or this namespace is being deleted, or is gone. Kubernetes then deletes every
    /// object in it, and nobody has asked for the deletion of any one of them.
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
            if !groups.iter().flat_map(|it| &it.versions).any(|it| it.group_version == *api_version) {
                return Ok(false);
            }
            self.client.list_api_group_resources(api_version).await?
        };
        Ok(served.resources.iter().any(|it| it.name == *plural))
    }

    async fn pages<T: DeserializeOwned>(
        &self,
        namespace: &str,
        labels: &str,
        accept: HeaderValue,
    ) -> Result<Vec<T>> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: kube::api::ListMeta,
            /// An empty list of metadata has a null here.
            items: Option<Vec<T>>,
        }

        let mut all = Vec::new();
        let mut params = ListParams::default().labels(labels).limit(250);
        loop {
            let mut request = self.collection(namespace).list(&params).map_err(Error::BuildRequest)?;
            request.headers_mut().insert(ACCEPT, accept.clone());
            let page: Page<T> = self.client.request(request).await?;
            all.extend(page.items.unwrap_or_default());
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    /// Stale if an object of that name exists.
    pub async fn create(&self, namespace: &str, object: &impl Serialize) -> Result<Outcome> {
        let body = serde_json::to_vec(object).map_err(Error::SerdeError)?;
        self.write(self.collection(namespace).create(&PostParams::default(), body), Status::is_already_exists)
            .await
    }

    /// Creates the object or brings it up to date, by server-side apply as `manager`. For objects
    /// that are wholly ours: it takes fields from anyone who has changed them.
    pub async fn apply(&self, key: &Key, manager: &str, object: &Value) -> Result<()> {
        let patch = Patch::Apply(object);
        let params = PatchParams::apply(manager).force();
        self.write(self.collection(&key.namespace).patch(&key.name, &params, &patch), |_| false)
            .await
            .map(drop)
    }

    /// Sends a JSON merge patch, which leaves the fields that it does not name.
    pub async fn merge(&self, key: &Key, guard: Guard<'_>, patch: Value) -> Result<Outcome> {
        let request =
            self.collection(&key.namespace).patch(&key.name, &PatchParams::default(), &guard.on(patch));
        self.write(request, has_moved_on).await
    }

    /// Merges fields into the status.
    pub async fn merge_status(&self, key: &Key, guard: Guard<'_>, status: Value) -> Result<Outcome> {
        let patch = guard.on(json!({"status": status}));
        let params = PatchParams::default();
        let request = self.collection(&key.namespace).patch_subresource("status", &key.name, &params, &patch);
        self.write(request, has_moved_on).await
    }

    /// Sends a JSON patch, which its own `test` operations guard. Stale if one of them fails.
    pub async fn patch(&self, key: &Key, operations: &impl Serialize) -> Result<Outcome> {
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
        let does_not_apply = |status: &Status| {
            status.code == 422 && status.details.as_ref().is_none_or(|d| d.causes.is_empty())
        };
        self.write(request, |status| has_moved_on(status) || does_not_apply(status)).await
    }

    /// Deletes the object if it still has this uid and, where one is given, this resource version.
    /// Returns whether it did.
    pub async fn delete(&self, key: &Key, uid: &str, resource_version: Option<&str>) -> Result<bool> {
        let preconditions = Preconditions {
            uid: Some(uid.to_owned()),
            resource_version: resource_version.map(str::to_owned),
        };
        let params = DeleteParams::background().preconditions(preconditions);
        let outcome =
            self.write(self.collection(&key.namespace).delete(&key.name, &params), has_moved_on).await?;
        Ok(outcome != Outcome::Stale)
    }

    fn collection(&self, namespace: &str) -> request::Request {
        request::Request::new(DynamicObject::url_path(
            &self.resource,
            Some(namespace).filter(|ns| !ns.is_empty()),
        ))
    }

    async fn write(
        &self,
        request: Result<Request<Vec<u8>>, request::Error>,
        is_stale: impl Fn(&Status) -> bool,
    ) -> Result<Outcome> {
        #[derive(Deserialize)]
        struct Answer {
            #[serde(default)]
            metadata: Version,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Version {
            resource_version: String,
        }

        let mut request = request.map_err(Error::BuildRequest)?;
        request.headers_mut().insert(ACCEPT, METADATA_ONLY);
        match self.client.request::<Answer>(request).await {
            Ok(answer) => Ok(Outcome::Written { resource_version: answer.metadata.resource_version }),
            Err(Error::Api(status)) if is_stale(&status) => Ok(Outcome::Stale),
            Err(error) => Err(error),
        }
    }
}

impl<'a> Guard<'a> {
    pub fn of(meta: &'a ObjectMeta) -> Self {
        let [uid, resource_version] =
            [&meta.uid, &meta.resource_version].map(|it| it.as_deref().unwrap_or_default());
        Self { uid, resource_version }
    }

    fn on(self, mut patch: Value) -> Patch<Value> {
        let guard = json!({"metadata": {"uid": self.uid, "resourceVersion": self.resource_version}});
        json_patch::merge(&mut patch, &guard);
        Patch::Merge(patch)
    }
}

/// A 404 that names the object. A proxy, or a server that does not serve the kind at the moment,
/// answers 404 too, and that is no evidence that the object is gone.
fn is_absent(status: &Status) -> bool {
    status.is_not_found() && status.details.as_ref().is_some_and(|details| !details.name.is_empty())
}

fn has_moved_on(status: &Status) -> bool {
    status.is_conflict() || is_absent(status)
}

fn is_deleted<K>(found: Option<kube::core::PartialObjectMeta<K>>) -> bool {
    found.is_none_or(|found| found.metadata.deletion_timestamp.is_some())
}

#[cfg(test)]
mod tests;
